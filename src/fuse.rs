//! The bridge to the kernel. The supervisor holds the [`Connection`], and lends it to one server at a time.

mod adapter;
mod backings;
mod connection;
mod keeper;

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use fuser::{Config, INodeNo, Notifier, Session};

use crate::fs::{Backing, Fs, Kernel, NodeId};
use crate::sys;
use adapter::Adapter;
use backings::Backings;
use keeper::Errand;

pub use connection::{Connection, Options, Terms};
pub use keeper::Keeper;

/// A server that does not answer yet.
pub struct Server {
    session: Session<Adapter>,
    /// Counts lookups, to tell whether anybody still uses a detached mount.
    pub traffic: Arc<AtomicU64>,
}

struct Link {
    notifier: Notifier,
    fallback_reason: Option<String>,
}

impl Kernel for Link {
    fn expire(&self, node: NodeId) {
        // A negative offset leaves the pages alone. Unlike dropping an entry, this takes no lock
        // that a waiting request could hold. It fails only if the inode is forgotten already.
        let _ = self.notifier.inval_inode(INodeNo(node), -1, 0);
    }

    fn keep(&self, alias: String) {
        Errand::LookUp(alias).send();
    }

    fn displace(&self, path: String) {
        Errand::Open(path).send();
    }

    fn passthrough(&self) -> Result<(), &str> {
        self.fallback_reason.as_deref().map_or(Ok(()), Err)
    }
}

impl Server {
    /// Joins a connection whose terms have been agreed already. `fuser` starts every session with the
    /// kernel's greeting, so it is played that greeting on a socket, and then given the device.
    pub fn join(fs: &Arc<Fs>, device: File, terms: &Terms, inherited: Vec<Backing>) -> io::Result<Self> {
        let (kernel, socket) = UnixDatagram::pair()?;
        kernel.send(&terms.greeting())?;
        let mut config: Config = Config::default();
        config.n_threads = Some(std::thread::available_parallelism().map_or(4, |cores| (2 * cores.get()).clamp(4, 12)));
        let traffic: Arc<AtomicU64> = Arc::default();
        let adapter: Adapter =
            Adapter::new(Arc::clone(fs), Backings::new(device.try_clone()?, inherited), Arc::clone(&traffic));
        // The kernel keeps other users out by itself.
        let session: Session<Adapter> = Session::from_fd(adapter, socket.into(), fuser::SessionACL::All, config)?;
        sys::fuse::redirect(session.as_fd(), device)?;
        fs.attach(Box::new(Link { notifier: session.notifier(), fallback_reason: terms.fallback_reason.clone() }));
        Ok(Self { session, traffic })
    }

    /// Answers requests until the connection ends.
    pub fn serve(self) -> io::Result<()> {
        self.session.run()
    }
}
