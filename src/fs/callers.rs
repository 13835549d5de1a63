//! From the thread id in a request to its process. Go moves a goroutine between threads in the
//! middle of a file, so all state belongs to the process.
//!
//! One process has one `Arc` for as long as anything refers to it: compare them by pointer.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::sync::{Arc, Weak};

use lru::LruCache;
use parking_lot::Mutex;

use crate::sys::process::Process;

const REMEMBERED_THREADS: NonZeroUsize = NonZeroUsize::new(256).unwrap();

#[derive(Clone, Copy, Debug)]
pub struct Caller {
    /// 0 for a caller outside the daemon's PID namespace.
    pub thread: u32,
    pub uid: u32,
}

impl Caller {
    pub fn belongs_to(self, process: &Process) -> bool {
        self.thread != 0 && process.has_thread(self.thread)
    }
}

pub struct Callers {
    threads: Mutex<LruCache<u32, Arc<Process>>>,
    processes: Mutex<HashMap<u32, Weak<Process>>>,
}

impl Default for Callers {
    fn default() -> Self {
        Self { threads: Mutex::new(LruCache::new(REMEMBERED_THREADS)), processes: Mutex::default() }
    }
}

impl Callers {
    pub fn identify(&self, caller: Caller) -> Option<Arc<Process>> {
        let thread: u32 = Some(caller.thread).filter(|thread| *thread != 0)?;
        let remembered: Option<Arc<Process>> = self.threads.lock().get(&thread).cloned();
        if let Some(process) = remembered.filter(|process| process.has_thread(thread)) {
            return Some(process);
        }
        // The thread waits for this request, so neither its id nor its process's can be reused now.
        let pid: u32 = Process::id_of_thread(thread)?;
        let mut processes = self.processes.lock();
        let process: Arc<Process> = match processes.get(&pid).and_then(Weak::upgrade) {
            Some(process) if process.has_thread(thread) => process,
            _ => Arc::new(Process::open(pid).ok()?),
        };
        processes.insert(pid, Arc::downgrade(&process));
        drop(processes);
        self.threads.lock().put(thread, Arc::clone(&process));
        Some(process)
    }

    pub fn forget_unused(&self) {
        self.threads.lock().clear();
        self.processes.lock().retain(|_, process| process.strong_count() > 0);
    }
}
