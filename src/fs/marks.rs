//! The threads that were answered ESTALE, so that their retry finds a file's shared inode.
//!
//! The kernel retries an open once. A second ESTALE would reach the application, so a mark outlives
//! by far the time in which it redirects lookups.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::nodes::NodeId;

const REDIRECTS_FOR: Duration = Duration::from_secs(5);
/// Covers a container that is frozen in the middle of the call.
const KEPT_FOR: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Copy, Default)]
pub struct Mark {
    /// The inode whose open was refused, if it was an open.
    pub refused: NodeId,
    /// The shared inode that the retry is to find.
    pub shared: Option<NodeId>,
}

pub struct Marks {
    threads: Mutex<HashMap<u32, (Mark, Instant)>>,
    /// When this server took over from another, whose marks are lost.
    took_over: Option<Instant>,
}

impl Marks {
    pub fn new(took_over: bool) -> Self {
        Self { threads: Mutex::default(), took_over: took_over.then(Instant::now) }
    }

    /// Whether an open may be a retry although its thread has no mark.
    pub fn may_be_lost(&self) -> bool {
        self.took_over.is_some_and(|since| since.elapsed() < REDIRECTS_FOR)
    }

    pub fn set(&self, thread: u32, mark: Mark) {
        self.threads.lock().insert(thread, (mark, Instant::now()));
    }

    pub fn is_set(&self, thread: u32) -> bool {
        self.threads.lock().contains_key(&thread)
    }

    pub fn redirects(&self, thread: u32, shared: NodeId) -> bool {
        self.threads
            .lock()
            .get(&thread)
            .is_some_and(|(mark, set)| mark.shared == Some(shared) && set.elapsed() < REDIRECTS_FOR)
    }

    pub fn take(&self, thread: u32) -> Option<Mark> {
        self.threads.lock().remove(&thread).map(|(mark, _)| mark)
    }

    pub fn expire(&self) {
        self.threads.lock().retain(|_, (_, set)| set.elapsed() < KEPT_FOR);
    }
}
