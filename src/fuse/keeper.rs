//! The one thread of the daemons that uses the mount: it looks up the aliases of shared inodes.
//!
//! A thread that waits for an answer cannot die until it has one or the connection closes. So it runs
//! in the supervisor, which answers nothing, and it takes a descriptor table of its own before
//! `/dev/fuse` is opened, which would otherwise stay open with it.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{SyncSender, sync_channel};

use crate::sys;

#[derive(Clone)]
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
