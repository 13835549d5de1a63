//! The sockets on which a supervisor or `hold` offers its [`Handover`].
//!
//! The sockets are in the store, which only its owner can enter. A request is one line: a verb and the mount's device.
//! `take` is answered with the files, and both ends check the other's uid. `reload`, which root may send too, is
//! answered with a line of JSON when the reload has ended.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};

use super::Handover;
use crate::mount::listener::Listener;
use crate::store::Sockets;
use crate::sys;
use crate::sys::passing::peer_uid;

pub const SUPERVISOR: &str = "supervisor";
pub const HOLDER: &str = "holder";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(1);

/// Makes the listener that offers `handover`. `on_reload` gets the connection on which to [`answer_reload`].
pub fn offer(handover: &Arc<Handover>, role: &str, on_reload: impl Fn(UnixStream) + Send + Sync + 'static) -> Listener {
    let sockets: Sockets = Sockets::of_mount(&handover.params.store, &handover.params.mountpoint, role);
    // Weak, because the accepting thread may briefly outlive the listener, and must not keep `/dev/fuse` open.
    let handover = Arc::downgrade(handover);
    Listener::new(sockets, move |connection| {
        let (mut request, uid): (String, Option<u32>) = (String::new(), peer_uid(&connection).ok());
        let _ = connection.set_read_timeout(Some(REQUEST_TIMEOUT));
        let _ = BufReader::new((&connection).take(256)).read_line(&mut request);
        let (is_owner, Some(handover)) = (uid == Some(sys::user::uid()), handover.upgrade()) else { return };
        // A mount that has been detached may still have a supervisor, so each request names the mount's device.
        match request.trim_end().split_once(' ').filter(|(_, device)| *device == handover.params.device) {
            Some(("take", _)) if is_owner => drop(handover.send(&connection)),
            Some(("reload", _)) if is_owner || uid == Some(0) => on_reload(connection),
            _ => {}
        }
    })
}

/// The handover of the mount with this device, from a process with this role.
pub fn take(store: &Path, point: &Path, device: &str, role: &str) -> Option<Result<Handover>> {
    take_all(&Sockets::of_mount(store, point, role), device).next()
}

/// Counts the processes with this role that offer the handover, which may include this process.
#[cfg(feature = "csi")]
pub fn count(store: &Path, point: &Path, device: &str, role: &str) -> usize {
    take_all(&Sockets::of_mount(store, point, role), device).count()
}

fn take_all(sockets: &Sockets, device: &str) -> impl Iterator<Item = Result<Handover>> {
    let trusted = sockets.connect().filter(|connection| peer_uid(connection).ok() == Some(sys::user::uid()));
    trusted.filter_map(move |mut connection| {
        writeln!(connection, "take {device}").ok()?;
        let files = sys::passing::receive_files(&connection).ok().filter(|files| !files.is_empty())?;
        Some(Handover::from_files(files))
    })
}

/// Whether a supervisor or a holder offers the connection. If two exit at once, and each withdraws its own offer before
/// it asks, at least one of them gets `false`.
pub fn is_offered(store: &Path, point: &Path, device: &str) -> bool {
    [SUPERVISOR, HOLDER].into_iter().any(|role| take(store, point, device, role).is_some())
}

/// Asks the supervisor to replace its server, and waits for the outcome. Returns `None` if no supervisor answers.
pub fn reload(store: &Path, point: &Path, device: &str, timeout: Duration) -> Option<Result<()>> {
    Sockets::of_mount(store, point, SUPERVISOR).connect().find_map(|mut connection| {
        connection.set_read_timeout(Some(timeout)).and_then(|()| writeln!(connection, "reload {device}")).ok()?;
        let mut answer: String = String::new();
        match BufReader::new(connection).read_line(&mut answer).context("its supervisor does not answer") {
            Ok(_) => Some(serde_json::from_str::<Result<(), String>>(&answer).ok()?.map_err(|cause| anyhow!(cause))),
            Err(error) => Some(Err(error)),
        }
    })
}

pub fn answer_reload(mut connection: UnixStream, outcome: &Result<(), String>) {
    let _ = writeln!(connection, "{}", serde_json::json!(outcome));
}
