//! The sockets on which a supervisor or `hold` offers its [`Handover`].
//!
//! They are in the store, which only its owner can enter, and both ends check the other's uid too. A request is a line with one word and
//! the mount's device.
//! `take` is answered with the files. `reload`, which root may ask too, is answered with a line of JSON when it has ended.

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

/// `on_reload` gets the connection on which to [`answer_reload`].
pub fn offer(handover: &Arc<Handover>, role: &str, on_reload: impl Fn(UnixStream) + Send + Sync + 'static) -> Listener {
    let sockets: Sockets = Sockets::of_mount(&handover.params.store, &handover.params.mountpoint, role);
    // The listener's thread may outlive it for a moment, and must not keep the connection open.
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

/// How many processes with this role have it, which may include this one.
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

/// Whether a supervisor or a holder has the connection. Of two that end at once, at least one finds that nobody does, provided
/// that each withdraws its own offer before it asks.
pub fn is_offered(store: &Path, point: &Path, device: &str) -> bool {
    [SUPERVISOR, HOLDER].into_iter().any(|role| take(store, point, device, role).is_some())
}

/// Has the supervisor replace its server, and returns when that has ended. `None` if no supervisor answers.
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
