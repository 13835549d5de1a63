//! Which generation each process listed, so that a name it has just seen still resolves.
//!
//! Terraform lists every directory of the cache and then `lstat`s each entry. One ENOENT voids the
//! whole scan, so removing any package could fail any `init`. Scans go depth first: the directories
//! from the root to the latest listing are all that a process can still be working through.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lru::LruCache;
use parking_lot::Mutex;

use crate::store::Generation;
use crate::sys::process::Process;

/// How long a process may pause between listings and still count as scanning.
const GRACE: Duration = Duration::from_secs(60);
const PROCESSES: NonZeroUsize = NonZeroUsize::new(512).unwrap();
const OUTSIDER_GENERATIONS: usize = 32;

struct Trail {
    process: Arc<Process>,
    is_client: bool,
    directories: Vec<(Arc<str>, Arc<Generation>)>,
    latest: Instant,
}

pub struct Listings {
    trails: Mutex<LruCache<u32, Trail>>,
    /// Callers in another PID namespace cannot be told apart, so all of them get the grace.
    outsiders: Mutex<VecDeque<(Instant, Arc<Generation>)>>,
}

impl Default for Listings {
    fn default() -> Self {
        Self { trails: Mutex::new(LruCache::new(PROCESSES)), outsiders: Mutex::default() }
    }
}

fn is_above(directory: &str, path: &str) -> bool {
    super::ancestors(path).any(|ancestor| ancestor == directory)
}

/// The trail under a process's id may be that of an earlier holder of the id.
fn trail_of<'a>(trails: &'a LruCache<u32, Trail>, process: &Arc<Process>) -> Option<&'a Trail> {
    trails.peek(&process.pid).filter(|trail| Arc::ptr_eq(&trail.process, process))
}

impl Listings {
    pub fn record(
        &self,
        process: Arc<Process>,
        directory: Arc<str>,
        generation: Arc<Generation>,
        is_client: impl FnOnce(&Process) -> bool,
    ) {
        let mut trails = self.trails.lock();
        let earlier: Option<Trail> = trails.pop(&process.pid).filter(|trail| Arc::ptr_eq(&trail.process, &process));
        let (is_client, mut directories) =
            earlier.map_or_else(|| (is_client(&process), Vec::new()), |trail| (trail.is_client, trail.directories));
        directories.retain(|(listed, _)| is_above(listed, &directory));
        directories.push((directory, generation));
        trails.put(process.pid, Trail { process, is_client, directories, latest: Instant::now() });
    }

    /// Whether it is a client, and this is the last directory that it listed.
    pub fn is_client_in(&self, process: &Arc<Process>, directory: &str) -> bool {
        let trails = self.trails.lock();
        let trail: Option<&Trail> = trail_of(&trails, process).filter(|trail| trail.is_client);
        trail.and_then(|trail| trail.directories.last()).is_some_and(|(listed, _)| **listed == *directory)
    }

    pub fn remember_for_outsiders(&self, generation: &Arc<Generation>) {
        let mut outsiders = self.outsiders.lock();
        outsiders.truncate(OUTSIDER_GENERATIONS - 1);
        outsiders.push_front((Instant::now(), Arc::clone(generation)));
    }

    /// The generations in which this process may have seen `path`.
    pub fn seen_by(&self, process: Option<&Arc<Process>>, path: &str) -> Vec<Arc<Generation>> {
        let Some(process) = process else {
            return self.outsiders.lock().iter().map(|(_, generation)| Arc::clone(generation)).collect();
        };
        let trails = self.trails.lock();
        let nearest = trail_of(&trails, process)
            .and_then(|trail| trail.directories.iter().rfind(|(listed, _)| is_above(listed, path)));
        nearest.map(|(_, generation)| Arc::clone(generation)).into_iter().collect()
    }

    pub fn expire(&self) {
        self.outsiders.lock().retain(|(withdrawn, _)| withdrawn.elapsed() < GRACE);
        let mut trails = self.trails.lock();
        let is_over = |trail: &Trail| trail.latest.elapsed() > GRACE || !trail.process.is_alive();
        let over: Vec<u32> = trails.iter().filter(|(_, trail)| is_over(trail)).map(|(pid, _)| *pid).collect();
        over.iter().for_each(|pid| drop(trails.pop(pid)));
    }
}
