//! Doing a slow job once, such as a download, without letting one process's trouble hold up the others.
//!
//! One process takes the job's *claim*, and the others wait for its result, but only while its *heartbeat* shows
//! progress. So a holder that is stopped, stalled or retrying costs the others a few seconds, and they then do the job
//! themselves. A claim is a lock on one byte of `leases`, and a beat flips the lock on the next byte.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::leases::{Exclusive, claim_offset};
use super::{Store, StoreError};
use crate::text::progress::{Progress, Task};

const BEAT_EVERY: Duration = Duration::from_secs(1);
/// A beat needs this much progress. So a download below about 150 KiB/s is not waited for.
const BYTES_FOR_A_BEAT: u64 = 1 << 20;
const LONGEST_SILENCE: Duration = Duration::from_secs(7);
const LONGEST_POLL: Duration = Duration::from_millis(200);
/// The timeout for a holder that keeps beating, as one whose disk has stalled can.
const LONGEST_WAIT: Duration = Duration::from_secs(900);

/// Set once a wait has timed out. This process then waits for no other claim, since one stopped process can hold many.
static HAS_GIVEN_UP: AtomicBool = AtomicBool::new(false);

pub enum Attempt {
    Taken,
    /// Another process has the claim. `pulse` flips at each of that process's beats.
    Busy {
        pulse: bool,
    },
}

/// A handle on one job's claim, either directly in the store or through a mount. Dropping it releases the claim.
pub trait Claim: Send + 'static {
    type Error;
    fn try_take(&self) -> Result<Attempt, Self::Error>;
    fn beat(&self);
}

pub struct StoreClaim {
    locks: Exclusive,
    offset: i64,
    pulse: AtomicBool,
}

impl Store {
    /// Returns a handle on the claim of the job with this name, without taking the claim.
    pub fn claim(&self, job: &str) -> Result<StoreClaim, StoreError> {
        Ok(StoreClaim { locks: self.exclusive()?, offset: claim_offset(job) & !1, pulse: AtomicBool::new(false) })
    }
}

impl Claim for StoreClaim {
    type Error = StoreError;

    fn try_take(&self) -> Result<Attempt, StoreError> {
        if self.locks.try_lock(self.offset)? {
            return Ok(Attempt::Taken);
        }
        Ok(Attempt::Busy { pulse: self.locks.is_locked_by_another(self.offset + 1)? })
    }

    fn beat(&self) {
        if self.pulse.fetch_not(Relaxed) {
            self.locks.unlock(self.offset + 1)
        } else {
            _ = self.locks.try_lock(self.offset + 1)
        }
    }
}

/// Waits for a job's claim. Returns `None` once `is_done` says that another process has done the job. Otherwise returns
/// a heartbeat, which the caller keeps while it does the job itself.
pub fn wait_for<C: Claim>(
    claim: C,
    what: &str,
    mut is_done: impl FnMut() -> bool,
) -> Result<Option<Heartbeat>, C::Error> {
    let (start, mut silence, mut last): (Instant, Duration, Option<bool>) = (Instant::now(), Duration::ZERO, None);
    let mut has_told: bool = false;
    loop {
        let attempt: Attempt = claim.try_take()?;
        match attempt {
            _ if is_done() => return Ok(None),
            Attempt::Taken if last.is_none() => return Ok(Some(Heartbeat::start(vec![claim]))),
            // The last holder failed. Send no beats, or the waiters could each wait for another's failure in turn.
            Attempt::Taken => return Ok(Some(Heartbeat::silent(claim))),
            Attempt::Busy { pulse } if last.replace(pulse) != Some(pulse) => silence = Duration::ZERO,
            Attempt::Busy { .. } => {}
        }
        if silence > LONGEST_SILENCE || start.elapsed() > LONGEST_WAIT || HAS_GIVEN_UP.load(Relaxed) {
            HAS_GIVEN_UP.store(true, Relaxed);
            return Ok(Some(Heartbeat::silent(claim)));
        }
        if !has_told && start.elapsed() > 2 * BEAT_EVERY {
            tracing::info!("waiting for another process that is {what}");
            has_told = true;
        }
        // Count only the sleeps as silence, because a busy mount can be slow to answer the holder too.
        let pause: Duration = (start.elapsed() / 8).clamp(Duration::from_millis(10), LONGEST_POLL);
        std::thread::sleep(pause);
        silence += pause;
    }
}

#[derive(Default)]
struct Activity {
    bytes: AtomicU64,
    /// How many threads are inside [`Heartbeat::during`], doing local work that reports no bytes.
    local: AtomicUsize,
}

/// Holds claims, and beats for them while there is progress.
#[derive(Default)]
pub struct Heartbeat {
    activity: Arc<Activity>,
    thread: Option<(Sender<()>, JoinHandle<()>)>,
    _silent: Option<Box<dyn Send>>,
}

impl Heartbeat {
    pub fn start<C: Claim>(claims: Vec<C>) -> Self {
        let (activity, (stop, stopped)): (Arc<Activity>, _) = (Arc::default(), channel::<()>());
        let seen: Arc<Activity> = Arc::clone(&activity);
        let beat = move || {
            while stopped.recv_timeout(BEAT_EVERY) == Err(RecvTimeoutError::Timeout) {
                if seen.local.load(Relaxed) > 0 || seen.bytes.load(Relaxed) >= BYTES_FOR_A_BEAT {
                    seen.bytes.store(0, Relaxed);
                    claims.iter().for_each(C::beat);
                }
            }
        };
        // If the thread cannot start, the claims are released, which only costs a second download.
        Self {
            activity,
            thread: std::thread::Builder::new().spawn(beat).ok().map(|thread| (stop, thread)),
            _silent: None,
        }
    }

    fn silent(claim: impl Claim) -> Self {
        Self { activity: Arc::default(), thread: None, _silent: Some(Box::new(claim)) }
    }

    /// Runs `work` and beats throughout. Use it for local work, which has no download to measure.
    pub fn during<T>(&self, work: impl FnOnce() -> T) -> T {
        self.activity.local.fetch_add(1, Relaxed);
        let outcome: T = work();
        self.activity.local.fetch_sub(1, Relaxed);
        outcome
    }

    /// Wraps `progress`, so that the bytes reported to it also drive the heartbeat.
    pub fn watching<'a>(&self, progress: &'a dyn Progress) -> impl Progress + use<'a> {
        Watched(progress, Arc::clone(&self.activity))
    }
}

impl Drop for Heartbeat {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.thread.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

struct Watched<T>(T, Arc<Activity>);

impl Progress for Watched<&dyn Progress> {
    fn begin(&self, label: &str, bytes: u64) -> Box<dyn Task> {
        Box::new(Watched(self.0.begin(label, bytes), Arc::clone(&self.1)))
    }

    fn download(&self, label: &str, bytes: Option<u64>) -> Box<dyn Task> {
        Box::new(Watched(self.0.download(label, bytes), Arc::clone(&self.1)))
    }
}

impl Task for Watched<Box<dyn Task>> {
    fn advance(&self, bytes: u64) {
        self.1.bytes.fetch_add(bytes, Relaxed);
        self.0.advance(bytes);
    }
}
