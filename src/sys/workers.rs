//! A pool of threads for jobs that may block for a long time.
//!
//! A job never waits for a job of another work queue: if no thread is idle, a new one starts. Jobs wait only in a queue
//! that has reached its own thread limit. Idle threads exit after a while, except for the last.

use std::collections::{HashMap, VecDeque};
use std::hash::Hash;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

pub const THREADS_FOR_EACH_QUEUE: usize = 32;
const IDLE_LIFETIME: Duration = Duration::from_secs(2);

pub type Job = Box<dyn FnOnce() + Send>;

pub struct Workers<K>(Mutex<State<K>>);

struct State<K> {
    queues: HashMap<K, Queue>,
    /// The queues that have been promised a thread which has not yet woken or started.
    unclaimed: VecDeque<K>,
    /// The idle threads. The last to become idle is woken first, so that the others can time out.
    idle: Vec<Arc<Condvar>>,
    running: usize,
}

#[derive(Default)]
struct Queue {
    threads: usize,
    jobs: VecDeque<Job>,
}

impl<K: Copy + Eq + Hash + Send + 'static> Workers<K> {
    pub fn start() -> io::Result<Arc<Self>> {
        let state = State { queues: HashMap::new(), unclaimed: VecDeque::new(), idle: Vec::new(), running: 0 };
        let workers = Arc::new(Self(Mutex::new(state)));
        workers.start_thread().map(|()| workers)
    }

    pub fn run(self: &Arc<Self>, key: K, job: Job) {
        let mut state = self.0.lock();
        let queue: &mut Queue = state.queues.entry(key).or_default();
        queue.jobs.push_back(job);
        if queue.threads >= THREADS_FOR_EACH_QUEUE {
            return;
        }
        queue.threads += 1;
        state.unclaimed.push_back(key);
        let idle: Option<Arc<Condvar>> = state.idle.pop();
        drop(state);
        if let Some(thread) = idle {
            thread.notify_one();
            return;
        }
        // If no thread can start, as at the limit on processes, the next one that is free takes the queue.
        let _ = self.start_thread();
    }

    fn start_thread(self: &Arc<Self>) -> io::Result<()> {
        let workers: Arc<Self> = Arc::clone(self);
        std::thread::Builder::new().name("worker".to_owned()).spawn(move || workers.work()).map(drop)
    }

    fn work(&self) {
        let wake: Arc<Condvar> = Arc::default();
        let mut state = self.0.lock();
        state.running += 1;
        loop {
            while let Some(key) = state.unclaimed.pop_front() {
                while let Some(job) = state.queues.get_mut(&key).and_then(|queue| queue.jobs.pop_front()) {
                    drop(state);
                    job();
                    state = self.0.lock();
                }
                state.leave(key);
            }
            state.idle.push(Arc::clone(&wake));
            wake.wait_for(&mut state, IDLE_LIFETIME);
            // Still being on the idle list means that the wait timed out.
            if let Some(index) = state.idle.iter().position(|idle| Arc::ptr_eq(idle, &wake)) {
                state.idle.remove(index);
                if state.running > 1 && state.unclaimed.is_empty() {
                    state.running -= 1;
                    return;
                }
            }
        }
    }
}

impl<K: Eq + Hash> State<K> {
    fn leave(&mut self, key: K) {
        match self.queues.get_mut(&key) {
            Some(queue) if queue.threads > 1 => queue.threads -= 1,
            _ => drop(self.queues.remove(&key)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use super::*;

    #[test]
    fn a_blocked_lane_holds_up_only_its_own_jobs() {
        let workers = Workers::start().unwrap();
        let (gate, (sender, receiver)) = (Arc::new(parking_lot::RwLock::new(())), channel());
        let closed = gate.write();
        for (queue, count) in [("blocked", 2 * THREADS_FOR_EACH_QUEUE), ("free", 1)] {
            for _ in 0..count {
                let (gate, sender) = (gate.clone(), sender.clone());
                let job = move || {
                    sender.send(queue).unwrap();
                    drop((queue == "blocked").then(|| gate.read()));
                };
                workers.run(queue, Box::new(job));
            }
        }
        let next = || receiver.recv_timeout(Duration::from_secs(60)).unwrap();
        assert_eq!((0..=THREADS_FOR_EACH_QUEUE).filter(|_| next() == "free").count(), 1);
        assert_eq!(workers.0.lock().queues["blocked"].jobs.len(), THREADS_FOR_EACH_QUEUE);
        drop(closed);
        assert!((0..THREADS_FOR_EACH_QUEUE).all(|_| next() == "blocked"));
    }
}
