//! The thread that pins shared inodes in the kernel's cache, by looking up the names that the server sends it.
//!
//! The pinner is the only thread of a mount's processes that uses the mount. A thread that waits for a FUSE answer
//! cannot die until it has one or the connection closes. So the pinner runs in the supervisor, which answers no
//! requests, and has an empty descriptor table of its own, so as not to keep the connection open itself.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{SyncSender, sync_channel};

use serde::{Deserialize, Serialize};

use crate::sys;

/// A line of the server's output. The supervisor may be of another release, and ignores a line that it does not know.
#[derive(Serialize, Deserialize)]
struct Message {
    lookup: String,
}

/// Called in the server: asks the supervisor to look up `name`. Blocks if the pipe to the supervisor is full.
pub(super) fn ask_to_pin(name: String) {
    let _ = writeln!(io::stdout(), "{}", serde_json::json!(Message { lookup: name }));
}

pub struct Pinner(SyncSender<String>);

impl Pinner {
    pub fn start(point: &Path) -> io::Result<Self> {
        let point: PathBuf = point.to_owned();
        let (names, queue) = sync_channel::<String>(1024);
        let (started, has_started) = sync_channel::<()>(1);
        std::thread::Builder::new().name("pinner".to_owned()).spawn(move || {
            let unshared: io::Result<()> = sys::daemon::unshare_descriptors();
            let _ = started.send(());
            if let Err(error) = unshared {
                return tracing::info!("files will stay cached only while they are open: unshare gave {error}");
            }
            for name in queue {
                let _ = point.join(name).symlink_metadata();
            }
        })?;
        let _ = has_started.recv();
        Ok(Self(names))
    }

    /// Queues the name in a line of the server's output, if any. Never blocks: a full queue drops the name.
    pub fn hear(&self, line: &str) {
        if let Ok(Message { lookup }) = serde_json::from_str(line) {
            let _ = self.0.try_send(lookup);
        }
    }
}
