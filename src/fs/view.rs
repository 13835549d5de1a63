//! What the mount shows to everybody: the current generation, and the empty directories beside it.

mod empty_dirs;
mod follow;

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};

use super::host::Blocking;
use super::journal::{self, Journal, Record, ServerRecord};
use super::path::{ancestors, is_published};
use crate::package::PackageId;
use crate::store::{Generation, Leases, Store, StoreError};

pub use empty_dirs::{EmptyDirs, Visibility};
use follow::Follower;

/// How long a name goes on resolving for a process that has listed it, although it has been withdrawn.
pub const LISTING_GRACE: Duration = Duration::from_secs(60);
const OUTSIDER_GENERATIONS: usize = 32;

pub struct View {
    pub empty_dirs: EmptyDirs,
    pub follower: Follower,
    journal: Arc<Journal>,
    epoch: u64,
    current: RwLock<Arc<Generation>>,
    /// Held for a whole swap, so that generations are shown in the order in which they were read, and a second swap
    /// does not return before the kernel has heard of the first.
    swapping: Mutex<()>,
    /// The generations that have lately lost a package. Callers in another PID namespace cannot be told apart, so
    /// each of them is taken to have listed all of these.
    replaced: Mutex<VecDeque<(Instant, Arc<Generation>)>>,
}

impl View {
    /// Starts at generation `first`. With `is_fixed`, the view never moves on from it.
    pub fn new(
        store: Store,
        leases: Arc<Leases>,
        first: Arc<Generation>,
        is_fixed: bool,
        epoch: u64,
        journal: Arc<Journal>,
    ) -> Result<Self, StoreError> {
        let follower: Follower = Follower::new(store, leases, is_fixed.then_some(first.number))?;
        let (swapping, replaced) = Default::default();
        let (empty_dirs, current) = (EmptyDirs::new(Arc::clone(&journal)), RwLock::new(first));
        let view = Self { empty_dirs, follower, journal, epoch, current, swapping, replaced };
        view.record();
        Ok(view)
    }

    fn record(&self) {
        let generation: u64 = self.current().number;
        self.journal.put(&Record::Server(ServerRecord { version: journal::VERSION, epoch: self.epoch, generation }));
    }

    pub fn current(&self) -> Arc<Generation> {
        Arc::clone(&self.current.read())
    }

    /// Switches to the store's current generation, and calls `changed` with each directory that differs. Returns
    /// whether the generation changed. `known` is any loaded generation: the newer it is, the less must be read.
    pub fn swap(&self, blocking: Blocking, known: &Arc<Generation>, now: Instant, changed: impl FnMut(&str)) -> bool {
        let _swapping = self.swapping.lock();
        let old: Arc<Generation> = self.current();
        let next: Arc<Generation> =
            self.follower.next(blocking, &old, if known.number > old.number { known } else { &old });
        if Arc::ptr_eq(&next, &old) {
            return false;
        }
        let withdrawn: Vec<&PackageId> = old.not_in(&next).collect();
        if !withdrawn.is_empty() {
            let mut replaced = self.replaced.lock();
            replaced.truncate(OUTSIDER_GENERATIONS - 1);
            replaced.push_front((now, Arc::clone(&old)));
        }
        let packages = withdrawn.iter().copied().chain(next.not_in(&old));
        let directories: BTreeSet<&str> = packages.flat_map(|id| ancestors(id.path()).chain([id.path()])).collect();
        for directory in withdrawn.iter().flat_map(|id| ancestors(id.path())) {
            if !is_published(&next, directory) {
                self.empty_dirs.add_unlisted(directory, now);
            }
        }
        *self.current.write() = Arc::clone(&next);
        directories.into_iter().for_each(changed);
        self.record();
        true
    }

    /// An earlier generation in which a caller from another PID namespace may have just seen this path.
    pub fn seen_by_outsiders(&self, path: &str) -> Option<Arc<Generation>> {
        let replaced = self.replaced.lock();
        replaced.iter().map(|(_, generation)| generation).find(|generation| is_published(generation, path)).cloned()
    }

    pub fn sweep(&self, _: Blocking, now: Instant) {
        self.replaced.lock().retain(|(since, _)| now - *since < LISTING_GRACE);
        let _swapping = self.swapping.lock();
        self.empty_dirs.sweep(&self.current(), now);
    }
}
