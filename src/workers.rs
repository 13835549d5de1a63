//! A pool of threads for jobs that may block for a long time.
//!
//! A job never waits for a job of another lane: if no thread is idle, a new one starts. Only a lane that has reached
//! its own limit queues. Threads that stay idle end, so the pool shrinks back to nothing.

use std::collections::{HashMap, VecDeque};
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

pub const THREADS_FOR_EACH_LANE: usize = 32;
const IDLE_LIFETIME: Duration = Duration::from_secs(2);

pub type Job = Box<dyn FnOnce() + Send>;

pub struct Workers<K>(Mutex<State<K>>);

struct State<K> {
    lanes: HashMap<K, Lane>,
    /// The lanes that have been promised a thread which has not yet woken or started.
    unclaimed: VecDeque<K>,
    /// The last to become idle is woken first, so that the others can end.
    idle: Vec<Arc<Condvar>>,
}

#[derive(Default)]
struct Lane {
    threads: usize,
    jobs: VecDeque<Job>,
}

impl<K> Default for Workers<K> {
    fn default() -> Self {
        Self(Mutex::new(State { lanes: HashMap::new(), unclaimed: VecDeque::new(), idle: Vec::new() }))
    }
}

impl<K: Copy + Eq + Hash + Send + 'static> Workers<K> {
    pub fn run(self: &Arc<Self>, key: K, job: Job) {
        let mut state = self.0.lock();
        let lane: &mut Lane = state.lanes.entry(key).or_default();
        lane.jobs.push_back(job);
        if lane.threads >= THREADS_FOR_EACH_LANE {
            return;
        }
        lane.threads += 1;
        state.unclaimed.push_back(key);
        let idle: Option<Arc<Condvar>> = state.idle.pop();
        drop(state);
        if let Some(thread) = idle {
            thread.notify_one();
            return;
        }
        let workers: Arc<Self> = Arc::clone(self);
        let started = std::thread::Builder::new().name("worker".to_owned()).spawn(move || workers.work(IDLE_LIFETIME));
        // At the limit on processes, holding up this thread is better than leaving the job undone.
        if started.is_err() {
            self.work(Duration::ZERO);
        }
    }

    fn work(&self, idle_lifetime: Duration) {
        let wake: Arc<Condvar> = Arc::default();
        let mut state = self.0.lock();
        loop {
            while let Some(key) = state.unclaimed.pop_front() {
                while let Some(job) = state.lanes.get_mut(&key).and_then(|lane| lane.jobs.pop_front()) {
                    drop(state);
                    job();
                    state = self.0.lock();
                }
                state.leave(key);
            }
            state.idle.push(Arc::clone(&wake));
            wake.wait_for(&mut state, idle_lifetime);
            // A thread that is still on the list has not been called for.
            if let Some(index) = state.idle.iter().position(|idle| Arc::ptr_eq(idle, &wake)) {
                state.idle.remove(index);
                return;
            }
        }
    }
}

impl<K: Eq + Hash> State<K> {
    fn leave(&mut self, key: K) {
        match self.lanes.get_mut(&key) {
            Some(lane) if lane.threads > 1 => lane.threads -= 1,
            _ => drop(self.lanes.remove(&key)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use super::*;

    #[test]
    fn a_blocked_lane_holds_up_only_its_own_jobs() {
        let workers = Arc::new(Workers::default());
        let (gate, (sender, receiver)) = (Arc::new(parking_lot::RwLock::new(())), channel());
        let closed = gate.write();
        for (lane, count) in [("blocked", 2 * THREADS_FOR_EACH_LANE), ("free", 1)] {
            for _ in 0..count {
                let (gate, sender) = (gate.clone(), sender.clone());
                let job = move || {
                    sender.send(lane).unwrap();
                    drop((lane == "blocked").then(|| gate.read()));
                };
                workers.run(lane, Box::new(job));
            }
        }
        let next = || receiver.recv_timeout(Duration::from_secs(60)).unwrap();
        assert_eq!((0..=THREADS_FOR_EACH_LANE).filter(|_| next() == "free").count(), 1);
        assert_eq!(workers.0.lock().lanes["blocked"].jobs.len(), THREADS_FOR_EACH_LANE);
        drop(closed);
        assert!((0..THREADS_FOR_EACH_LANE).all(|_| next() == "blocked"));
    }
}
