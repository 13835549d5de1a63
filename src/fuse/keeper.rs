//! The one thread of the daemons that uses the mount, to change what the kernel has cached.
//!
//! A thread that waits for an answer cannot die until it has one or the connection closes. So it runs
//! in the supervisor, which answers nothing, and it takes a descriptor table of its own before
//! `/dev/fuse` is opened, which would otherwise stay open with it.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{SyncSender, sync_channel};

use serde::{Deserialize, Serialize};

use crate::sys;

/// What a server asks of the keeper, as a line of its output. The supervisor may be of an earlier release,
/// and ignores what it does not know.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Errand {
    LookUp(String),
    Open(String),
}

impl Errand {
    pub fn send(&self) {
        let _ = writeln!(io::stdout(), "{}", serde_json::json!(self));
    }

    fn run(self, point: &Path) {
        match self {
            Self::LookUp(name) => drop(point.join(name).symlink_metadata()),
            Self::Open(path) => drop(File::open(point.join(path))),
        }
    }
}

#[derive(Clone)]
pub struct Keeper(SyncSender<Errand>);

impl Keeper {
    pub fn start(point: &Path) -> io::Result<Self> {
        let point: PathBuf = point.to_owned();
        let (errands, queue) = sync_channel::<Errand>(1024);
        let (started, has_started) = sync_channel::<()>(1);
        std::thread::Builder::new().name("keeper".to_owned()).spawn(move || {
            let unshared: io::Result<()> = sys::daemon::unshare_descriptors();
            let _ = started.send(());
            match unshared {
                Ok(()) => queue.iter().for_each(|errand| errand.run(&point)),
                Err(error) => tracing::info!("files will stay cached only while they are open: unshare gave {error}"),
            }
        })?;
        let _ = has_started.recv();
        Ok(Self(errands))
    }

    /// Takes a line of the server's output. It never waits, so a full queue loses the errand.
    pub fn hear(&self, line: &str) {
        let _ = serde_json::from_str(line).map(|errand| self.0.try_send(errand));
    }
}
