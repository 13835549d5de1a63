//! What the mount shows to everybody: the current generation, and the empty directories beside it.

mod empty_dirs;

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};

use super::host::Blocking;
use super::path::{ancestors, is_published};
use crate::store::{Generation, Lease, Store, StoreError};

pub use empty_dirs::{EmptyDirs, Visibility};

/// How long a name goes on resolving for a process that has listed it, although it has been withdrawn.
pub const LISTING_GRACE: Duration = Duration::from_secs(60);
const OUTSIDER_GENERATIONS: usize = 32;

pub struct View {
    pub empty_dirs: EmptyDirs,
    current: RwLock<Arc<Generation>>,
    /// Held for a whole swap, so that a second one does not return before the kernel has heard of the first.
    swapping: Mutex<()>,
    /// The generations that have lately lost a package. Callers in another PID namespace cannot be told apart, so
    /// each of them is taken to have listed all of these.
    replaced: Mutex<VecDeque<(Instant, Arc<Generation>)>>,
    /// Held by a mount of one fixed generation.
    fixed_generation: Option<Lease>,
    is_failing: AtomicBool,
}

impl View {
    pub fn new(store: &Store, fixed: Option<u64>) -> Result<Self, StoreError> {
        let fixed_generation = fixed.map(|number| store.leases()?.hold_generation(number)).transpose()?;
        Ok(Self {
            empty_dirs: EmptyDirs::default(),
            current: RwLock::new(fixed.map_or_else(|| store.current(), |number| store.generation(number))?),
            swapping: Mutex::default(),
            replaced: Mutex::default(),
            fixed_generation,
            is_failing: AtomicBool::new(false),
        })
    }

    pub fn current(&self) -> Arc<Generation> {
        Arc::clone(&self.current.read())
    }

    /// The generation that this mount should show. If that cannot be read, the last good one goes on being served.
    pub fn latest(&self, _: Blocking, store: &Store) -> Arc<Generation> {
        let current: Arc<Generation> = self.current();
        if self.fixed_generation.is_some() {
            return current;
        }
        let outcome = store.advance(&current);
        let was_failing: bool = self.is_failing.swap(outcome.is_err(), Ordering::Relaxed);
        if let (Err(error), false) = (&outcome, was_failing) {
            tracing::error!("still serving generation {}: {error}", current.number);
        }
        outcome.unwrap_or(current)
    }

    /// Shows `next` if it is later, and then calls `changed` with each directory that differs. Returns whether it was.
    pub fn swap(&self, _: Blocking, next: Arc<Generation>, now: Instant, changed: impl FnMut(&str)) -> bool {
        let _swapping = self.swapping.lock();
        let old: Arc<Generation> = self.current();
        if next.number <= old.number {
            return false;
        }
        if old.not_in(&next).next().is_some() {
            let mut replaced = self.replaced.lock();
            replaced.truncate(OUTSIDER_GENERATIONS - 1);
            replaced.push_front((now, Arc::clone(&old)));
        }
        let packages = old.not_in(&next).chain(next.not_in(&old));
        let directories: BTreeSet<&str> = packages.flat_map(|id| ancestors(id.path()).chain([id.path()])).collect();
        for directory in old.not_in(&next).flat_map(|id| ancestors(id.path())) {
            if !is_published(&next, directory) {
                self.empty_dirs.add_unlisted(directory, now);
            }
        }
        *self.current.write() = Arc::clone(&next);
        directories.into_iter().for_each(changed);
        true
    }

    /// An earlier generation in which a caller from another PID namespace may have just seen this path.
    pub fn seen_by_outsiders(&self, path: &str) -> Option<Arc<Generation>> {
        let replaced = self.replaced.lock();
        replaced.iter().map(|(_, generation)| generation).find(|generation| is_published(generation, path)).cloned()
    }

    pub fn sweep(&self, now: Instant) {
        self.replaced.lock().retain(|(since, _)| now - *since < LISTING_GRACE);
        self.empty_dirs.sweep(now);
    }
}
