//! The bridge to the kernel, and the only user of `fuser`.

mod adapter;
mod backings;
mod keeper;

use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use fuser::{Config, INodeNo, MountOption, Notifier, Session, SessionACL};

use crate::fs::{Fs, Kernel, NodeId};
use crate::store::Store;
use crate::sys::mounts::SUBTYPE;
use adapter::Adapter;
use keeper::Keeper;

pub struct Options {
    pub read_only: bool,
    pub allow_other: bool,
    pub passthrough: bool,
}

/// A mount that does not answer yet.
pub struct Connection {
    session: Session<Adapter>,
    /// Counts lookups, to tell whether anybody still uses a detached mount.
    pub traffic: Arc<AtomicU64>,
}

struct Link {
    notifier: Notifier,
    keeper: Keeper,
    passthrough: Result<(), String>,
}

impl Kernel for Link {
    fn expire(&self, directory: NodeId) {
        // A negative offset leaves the pages alone. Unlike dropping an entry, this takes no lock
        // that a waiting request could hold. It fails only if the inode is forgotten already.
        let _ = self.notifier.inval_inode(INodeNo(directory), -1, 0);
    }

    fn keep(&self, alias: String) {
        self.keeper.look_up(alias);
    }

    fn passthrough(&self) -> Result<(), &str> {
        self.passthrough.as_ref().copied().map_err(String::as_str)
    }
}

pub fn mount(fs: &Arc<Fs>, store: &Store, point: &Path, options: &Options) -> io::Result<Connection> {
    let keeper: Keeper = Keeper::start(point)?;
    let mut config: Config = Config::default();
    // No `default_permissions`: the kernel would refuse the rewrite of a read-only file.
    config.mount_options = vec![
        MountOption::FSName(store.root().to_string_lossy().into_owned()),
        // `MountOption::Subtype` reaches only fusermount3, and root mounts without it.
        MountOption::CUSTOM(format!("subtype={SUBTYPE}")),
        if options.read_only { MountOption::RO } else { MountOption::RW },
        MountOption::NoAtime,
    ];
    config.acl = if options.allow_other { SessionACL::All } else { SessionACL::Owner };
    config.n_threads = Some(std::thread::available_parallelism().map_or(4, |cores| (2 * cores.get()).clamp(4, 12)));

    let negotiated: Arc<AtomicBool> = Arc::new(AtomicBool::new(options.passthrough));
    let traffic: Arc<AtomicU64> = Arc::default();
    let adapter: Adapter = Adapter::new(Arc::clone(fs), Arc::clone(&negotiated), Arc::clone(&traffic));
    let session: Session<Adapter> = Session::new(adapter, point, &config)?;
    let passthrough: Result<(), String> = match (options.passthrough, negotiated.load(Ordering::Relaxed)) {
        (false, _) => Err("--no-passthrough is set".to_owned()),
        (true, false) => Err("this kernel has no FUSE passthrough, which came with Linux 6.9".to_owned()),
        (true, true) => backings::probe(session.as_fd(), store),
    };
    fs.attach(Box::new(Link { notifier: session.notifier(), keeper, passthrough }));
    Ok(Connection { session, traffic })
}

impl Connection {
    /// Answers requests until the connection ends.
    pub fn serve(self) -> io::Result<()> {
        self.session.run()
    }
}
