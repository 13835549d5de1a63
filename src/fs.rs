//! The filesystem's behaviour, free of FUSE types. `docs/architecture.md` gives the reasons.
//!
//! Every name is resolved for its caller: an installer sees its own draft of a package, everybody
//! else sees the current generation. The operations are in `names`, `scans`, `directories`, `reading`,
//! `writing`, `locking`, `settling` and `uploads`; the other modules each keep one kind of state.
//!
//! Lock order: `locks`, then `installs`, then one install or the journal. Every other lock is taken alone.

mod absences;
mod blobs;
mod callers;
mod directories;
mod error;
mod handles;
mod install;
mod installs;
mod journal;
mod kernel_listings;
mod listings;
mod locking;
mod locks;
mod marks;
mod names;
mod nodes;
mod policy;
mod reading;
mod recovery;
mod scaffold;
mod scans;
mod settling;
mod sink;
mod status;
mod uploads;
mod writing;

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::RwLock;

use crate::inbox::Inbox;
use crate::package::{self, PackageId};
use crate::status::{MountInfo, STATUS_FILE};
use crate::store::{Generation, Lease, Staging, Store, StoreError};
use crate::sys;

pub use callers::Caller;
pub use error::FsError;
pub use handles::HandleId;
pub use install::Install;
pub use kernel_listings::Caching;
pub use locks::LockRequest;
pub use names::{Attributes, Entry};
pub use nodes::NodeId;
pub use policy::Policy;
pub use reading::{Io, OpenFile, Opened};
pub use recovery::{Backing, Lineage};
pub use writing::Changes;

/// What the filesystem needs from the kernel's side of the mount.
pub trait Kernel: Send + Sync {
    /// Makes the kernel ask for an inode's attributes again. Must not wait for a request.
    fn expire(&self, node: NodeId);
    /// Has this name in the root looked up, so that its inode stays cached. Must not wait.
    fn keep(&self, alias: String);
    /// Has this path opened, so that the kernel drops its cached entry. Must not wait.
    fn displace(&self, path: String);
    /// `Err` says why the kernel cannot read blobs itself.
    fn passthrough(&self) -> Result<(), &str>;
}

pub struct Fs {
    store: Store,
    staging: Staging,
    inbox: Arc<Inbox>,
    info: MountInfo,
    policy: Policy,
    generation: RwLock<Arc<Generation>>,
    /// Held by a mount of one fixed generation.
    pin: Option<Lease>,
    kernel: OnceLock<Box<dyn Kernel>>,
    /// Before Linux 5.11, `mkdir` trusts a cached entry and would fail on a hidden directory.
    cache_directory_entries: bool,
    refresh_failing: AtomicBool,
    absences: absences::Absences,
    activity: status::Activity,
    blobs: blobs::Blobs,
    callers: callers::Callers,
    handles: handles::Handles,
    installs: installs::Installs,
    elders: recovery::Elders,
    journal: journal::Journal,
    kernel_listings: kernel_listings::KernelListings,
    listings: listings::Listings,
    locks: locks::Locks,
    marks: marks::Marks,
    nodes: nodes::Nodes,
    scaffold: scaffold::Scaffold,
}

impl Fs {
    /// Also returns the passthrough files that an earlier server left open.
    pub fn new(
        store: Store,
        info: MountInfo,
        policy: Policy,
        fixed: Option<u64>,
        lineage: Lineage,
    ) -> Result<(Self, Vec<Backing>), StoreError> {
        let leases = store.leases()?;
        let pin: Option<Lease> = fixed.map(|number| leases.hold_generation(number)).transpose()?;
        let generation: Arc<Generation> = fixed.map_or_else(|| store.current(), |number| store.generation(number))?;
        let (journal, records) = journal::Journal::open(lineage.journal);
        let fs: Self = Self {
            journal,
            elders: recovery::Elders::new(lineage.mounted),
            staging: store.staging(),
            inbox: Inbox::new(store.clone()),
            blobs: blobs::Blobs::new(store.clone(), leases),
            store,
            info,
            policy,
            generation: RwLock::new(generation),
            pin,
            kernel: OnceLock::new(),
            cache_directory_entries: sys::daemon::kernel_version() >= Some((5, 11)),
            refresh_failing: AtomicBool::new(false),
            absences: absences::Absences::default(),
            activity: status::Activity::default(),
            callers: callers::Callers::default(),
            handles: handles::Handles::new(lineage.epoch),
            installs: installs::Installs::default(),
            kernel_listings: kernel_listings::KernelListings::default(),
            listings: listings::Listings::default(),
            locks: locks::Locks::default(),
            marks: marks::Marks::new(lineage.epoch > 0),
            nodes: nodes::Nodes::new(lineage.seed, lineage.epoch),
            scaffold: scaffold::Scaffold::default(),
        };
        let backings: Vec<Backing> = if lineage.epoch > 0 { fs.recover(records) } else { Vec::new() };
        Ok((fs, backings))
    }

    /// Must be called before the first request.
    pub fn attach(&self, kernel: Box<dyn Kernel>) {
        let _ = self.kernel.set(kernel);
    }

    fn generation(&self) -> Arc<Generation> {
        Arc::clone(&self.generation.read())
    }

    fn has_passthrough(&self) -> bool {
        self.kernel.get().is_some_and(|kernel| kernel.passthrough().is_ok())
    }

    /// Catches up with the store. On failure the last good generation goes on being served.
    pub fn refresh(&self) {
        if self.pin.is_some() {
            return;
        }
        let outcome: Result<Arc<Generation>, StoreError> = self.store.advance(&self.generation());
        let was_failing: bool = self.refresh_failing.swap(outcome.is_err(), Ordering::Relaxed);
        match outcome {
            Ok(next) => self.swap_to(next),
            Err(error) if !was_failing => {
                tracing::error!("still serving generation {}: {error}", self.generation().number)
            }
            Err(_) => {}
        }
    }

    fn swap_to(&self, next: Arc<Generation>) {
        // One swap at a time, and none returns before the kernel has been told. Readers wait only
        // for the assignment.
        let slot = self.generation.upgradable_read();
        let old: Arc<Generation> = Arc::clone(&slot);
        if next.number <= old.number {
            return;
        }
        let withdrawn: Vec<&PackageId> = old.not_in(&next).collect();
        if !withdrawn.is_empty() {
            self.listings.remember_for_outsiders(&old);
        }
        for directory in withdrawn.iter().flat_map(|id| ancestors(id.path())) {
            if next.entries(directory).next().is_none() {
                self.scaffold.vacate(directory);
            }
        }
        let mut slot = parking_lot::RwLockUpgradableReadGuard::upgrade(slot);
        *slot = Arc::clone(&next);
        let _slot = parking_lot::RwLockWriteGuard::downgrade_to_upgradable(slot);

        self.blobs.close_descriptors();
        withdrawn.iter().filter_map(|id| old.packages.get(*id)).for_each(|package| self.expire_scanned(package));
        let changed = withdrawn.into_iter().chain(next.not_in(&old));
        let directories: BTreeSet<&str> = changed.flat_map(|id| ancestors(id.path()).chain([id.path()])).collect();
        for node in directories.into_iter().filter_map(|path| self.nodes.known_directory(path)) {
            self.expire(node);
        }
    }

    fn expire(&self, node: NodeId) {
        self.kernel.get().inspect(|kernel| kernel.expire(node));
    }

    /// Quick upkeep, for a few times a second: what dead installers hold is let go.
    pub fn tick(&self) {
        self.discard_abandoned_installs();
        self.end_cancelled_waits();
        self.locks.advance();
        self.refresh();
    }

    /// Slow upkeep, for every few seconds: the caches shrink back.
    pub fn tidy(&self) {
        self.blobs.close_descriptors();
        self.blobs.sweep_pages(!self.has_passthrough());
        self.absences.expire();
        self.callers.forget_unused();
        self.elders.forget_the_dead();
        self.listings.expire();
        self.marks.expire();
        self.nodes.sweep();
        self.scaffold.age();
        self.activity.reset_log_budget();
    }

    pub fn open_files(&self) -> usize {
        self.handles.len()
    }

    pub fn is_installing(&self) -> bool {
        self.installs.all().iter().any(|install| install.is_pending()) || !self.locks.is_empty() || self.inbox.is_busy()
    }

    pub fn space(&self) -> Result<sys::files::Space, FsError> {
        sys::files::space(self.store.root()).map_err(|error| FsError::Plain(error.raw_os_error().unwrap_or(libc::EIO)))
    }
}

/// The directories above a path, nearest first and the root last.
fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(package::parent(path), |path| package::parent(path))
}
