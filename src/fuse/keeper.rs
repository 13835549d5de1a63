//! The one thread of the daemon that uses the mount: it looks up the aliases of shared inodes.
//!
//! If the daemon were killed while this thread waits for an answer, the thread could not die until
//! the connection closed, and the connection would not close while the thread shared its
//! descriptor. So the thread takes a descriptor table of its own before `/dev/fuse` is opened.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{SyncSender, sync_channel};

use crate::sys;

pub struct Keeper(SyncSender<String>);

impl Keeper {
    pub fn start(point: &Path) -> io::Result<Self> {
        let point: PathBuf = point.to_owned();
        let (aliases, queue) = sync_channel::<String>(1024);
        let (started, has_started) = sync_channel::<()>(1);
        std::thread::Builder::new().name("keeper".to_owned()).spawn(move || {
            let unshared: io::Result<()> = sys::daemon::unshare_descriptors();
            let _ = started.send(());
            match unshared {
                Ok(()) => queue.iter().for_each(|alias| drop(point.join(alias).symlink_metadata())),
                Err(error) => tracing::info!("files will stay cached only while they are open: unshare gave {error}"),
            }
        })?;
        let _ = has_started.recv();
        Ok(Self(aliases))
    }

    /// Best effort: without it the file is only slower to read the next time.
    pub fn look_up(&self, alias: String) {
        let _ = self.0.try_send(alias);
    }
}
