//! Counts the requests that pass through the request threads, and stops those threads when the server makes way.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use super::pinner;

/// Reached only if no wake-up lookups arrive, as when the supervisor has gone or the mount is hidden.
const CLOSING_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Gate {
    threads: u64,
    lookups: AtomicU64,
    entered: AtomicU64,
    left: AtomicU64,
    is_closed: AtomicBool,
    parked: AtomicU64,
}

impl Gate {
    pub(super) fn new(threads: usize) -> Self {
        Self { threads: threads as u64, ..Self::default() }
    }

    /// Handles a request on the calling request thread. Once the gate is closed, that thread then never reads another.
    pub(super) fn pass(&self, is_lookup: bool, handle: impl FnOnce()) {
        self.lookups.fetch_add(is_lookup.into(), Ordering::Relaxed);
        self.entered.fetch_add(1, Ordering::Relaxed);
        handle();
        self.left.fetch_add(1, Ordering::Relaxed);
        if self.is_closed.load(Ordering::Relaxed) {
            self.parked.fetch_add(1, Ordering::Release);
            loop {
                std::thread::park();
            }
        }
    }

    /// Parks the request threads. Only a request wakes an idle one, so this asks the supervisor to make lookups.
    pub fn close(&self) {
        self.is_closed.store(true, Ordering::Relaxed);
        let start: Instant = Instant::now();
        while self.parked.load(Ordering::Acquire) < self.threads && start.elapsed() < CLOSING_TIMEOUT {
            pinner::ask_to_pin(".providerfs-wake".to_owned());
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// The number of lookups so far, which shows whether anybody still uses a detached mount.
    pub fn lookups(&self) -> u64 {
        self.lookups.load(Ordering::Relaxed)
    }

    /// Whether every thread is in a request, and none has finished one since the last call with this `progress`.
    pub fn is_stuck(&self, progress: &mut u64) -> bool {
        let left: u64 = self.left.load(Ordering::Relaxed);
        std::mem::replace(progress, left) == left && self.entered.load(Ordering::Relaxed) >= left + self.threads
    }
}
