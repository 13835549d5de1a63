//! The filesystem's core: all its behaviour, with no FUSE types. `docs/architecture.md` has a map and a glossary.
//!
//! [`Fs`] only joins the parts. A request goes from [`Fs::run`] through `dispatch` to one of the [`operations`].
//!
//! # Layers
//!
//! A module imports only from lower layers. `tests/it/layers.rs` reads this table.
//!
//! ```text
//! 10 sim
//! 9 dispatch
//! 8 operations
//! 7 request resume upkeep
//! 6 parts
//! 5 client handle inode locks storage
//! 4 install view
//! 3 blobs quota
//! 2 error journal report
//! 1 host path
//! 0 choice ids
//! ```
//!
//! # Lock order
//!
//! A thread that holds one of these takes only locks from further down the list.
//!
//! 1. One install's `sinks`, or one inbox session: held while the disk is written and the package is published.
//! 2. The store's lock, then the locks inside `store` other than the leases' and the block rules'. All are released
//!    before `swapping` is taken.
//! 3. The view's `swapping`, which is held while the next generation is read and the kernel is told of it.
//! 4. **One** of the other locks: a client's, a draft's, a table's, the inbox's tables', the leases', the block rules'
//!    or the worker pool's. None is held while waiting for the disk or the log.
//! 5. The journal's, which writes to a file in memory.
//!
//! Request threads wait only for 4 and 5, and send no reply under either. A write also try-locks its install's `sinks`,
//! to compare bytes in memory. Any operation, even a lookup, may move to a worker and take the others there. A read of
//! the status file moves only when its uid has too many of them open, and never takes 1 to 3.

mod blobs;
mod choice;
mod client;
mod dispatch;
mod error;
mod handle;
mod host;
mod ids;
mod inode;
mod install;
mod journal;
mod locks;
pub mod operations;
mod parts;
mod path;
mod quota;
mod report;
mod request;
mod resume;
#[cfg(test)]
mod sim;
mod storage;
mod upkeep;
mod view;

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use crate::control::status::Status;
use crate::store::{Generation, Store, StoreError};

pub use client::Policy;
pub use dispatch::{Operation, Reply, Work};
pub use error::FsError;
pub use handle::Listing;
pub use host::{Blocking, Host, Kernel, Linux};
pub use ids::{BackingId, Caller, HandleId, InodeNo, LockOwner, ProcessId, RequestId, ThreadId};
pub use journal::{VERSION as JOURNAL_VERSION, journal_version, last_server, unfinished_installs};
pub use locks::{LockHolder, LockRequest};
pub use parts::Setup;
pub use request::Request;

/// The generation that a server starts from: `fixed`, else the previous server's, else the current one. Starting from
/// the previous server's lets the kernel be told of every change since. May be called while that server still runs.
pub fn first_generation(store: &Store, fixed: Option<u64>, journal: &File) -> Result<Arc<Generation>, StoreError> {
    let shown = || store.generation_once_current(last_server(journal)?.generation).ok();
    fixed.map_or_else(|| shown().map_or_else(|| store.current(), Ok), |number| store.generation(number))
}

#[derive(Clone)]
pub struct Fs {
    dispatcher: Arc<dispatch::Dispatcher>,
    journal: Arc<journal::Journal>,
}

impl Fs {
    pub fn new(blocking: Blocking, mut setup: Setup) -> Result<Self, StoreError> {
        let (store, leases_file, is_first) = (setup.store.clone(), setup.leases.take(), setup.epoch == 0);
        let (leases, (journal, records)) = (store.leases()?, journal::Journal::open(&setup.journal));
        let journal = Arc::new(journal);
        let parts = parts::Parts::new(setup, &leases, &journal, &records)?;
        if !is_first {
            resume::resume(&parts, &store, &journal, blocking, records);
        }
        if let Some(Err(error)) = leases_file.map(|file| leases.take_over(file)) {
            tracing::warn!("the leases will end with this server: {error}");
        }
        Ok(Self { dispatcher: Arc::new(dispatch::Dispatcher::new(parts)), journal })
    }

    fn parts(&self) -> &parts::Parts {
        &self.dispatcher.parts
    }

    /// Carries out one of the [`operations`], and passes its result to `reply`, perhaps later and on another thread.
    pub fn run<T: 'static>(&self, caller: Caller, operation: Operation, work: impl Work<T>, reply: impl Reply<T>) {
        self.dispatcher.run(caller, operation, work, reply);
    }

    /// Takes an `fcntl` lock. A caller that must wait is put in a queue, and holds no thread.
    pub fn lock(&self, caller: Caller, asker: LockHolder, wanted: LockRequest, reply: impl Reply<()>) {
        let dispatcher = Arc::downgrade(&self.dispatcher);
        let prepare = move |request: &Request| operations::prepare_lock(request, asker.handle, wanted.is_exclusive);
        self.run(caller, Operation::ByHandle("lock"), prepare, move |path: Result<Option<String>, i32>| {
            match (path, dispatcher.upgrade()) {
                (Ok(Some(path)), Some(core)) => {
                    core.parts.locks().lock(&path, caller, asker, wanted.may_wait, Box::new(reply))
                }
                (other, _) => reply(other.map(drop)),
            }
        });
    }

    /// Handles `FUSE_INTERRUPT`. Returns whether the request has been answered; if not, call this again later.
    pub fn interrupt(&self, request: RequestId) -> bool {
        self.dispatcher.interrupt(request)
    }

    pub fn forget(&self, inode: InodeNo, lookups: u64) {
        self.parts().inodes().forget(inode, lookups);
    }

    /// Switches the mount to the store's current generation.
    pub fn refresh(&self, blocking: Blocking) {
        let parts = self.parts();
        parts.catch_up(blocking, &parts.view().current());
    }

    /// Cleans up after installers that have exited, and wakes lock waiters. Call this a few times a second.
    pub fn watch_processes(&self, blocking: Blocking) {
        upkeep::watch_processes(self.parts(), blocking);
    }

    /// Drops expired state and frees its memory. Call this every few seconds.
    pub fn sweep(&self, blocking: Blocking) {
        upkeep::sweep(self.parts(), blocking);
        self.journal.trim();
    }

    /// Fails the unfinished installs and frees their staged files. Call this once the mount has gone.
    pub fn abandon_installs(&self, blocking: Blocking) {
        for install in self.parts().installs() {
            install.draft().abandon();
            install.free(blocking, Duration::from_millis(200));
        }
    }

    pub fn is_installing(&self) -> bool {
        self.parts().installs().iter().any(|install| install.draft().is_pending())
    }

    /// Whether a wrapper is uploading a zip to the inbox. A restart would make it download the zip again.
    pub fn is_downloading(&self) -> bool {
        self.parts().storage().inbox().is_busy()
    }

    pub fn has_lock_waiters(&self) -> bool {
        !self.parts().locks().waiters().is_empty()
    }

    /// Grants OpenTofu's locks to all waiters. Call this before a handover if the kernel cannot resend their requests.
    pub fn let_installers_through(&self) {
        self.parts().locks().let_installers_through();
    }

    /// Whether any request is still with a worker. Requests that wait for an `fcntl` lock do not count.
    pub fn is_working(&self) -> bool {
        self.dispatcher.is_working()
    }

    pub fn open_files(&self) -> usize {
        self.parts().handles().len()
    }

    pub fn count_collected(&self, packages: usize) {
        self.parts().report().count(|counters| counters.collected += packages as u64);
    }

    pub fn status(&self) -> Status {
        self.parts().status()
    }
}
