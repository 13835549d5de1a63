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

#[derive(Default)]
pub struct Marks(Mutex<HashMap<u32, (NodeId, Instant)>>);

impl Marks {
    pub fn set(&self, thread: u32, shared: NodeId) {
        self.0.lock().insert(thread, (shared, Instant::now()));
    }

    pub fn redirects(&self, thread: u32, shared: NodeId) -> bool {
        self.0.lock().get(&thread).is_some_and(|(node, set)| *node == shared && set.elapsed() < REDIRECTS_FOR)
    }

    /// Returns whether the thread was marked.
    pub fn clear(&self, thread: u32) -> bool {
        self.0.lock().remove(&thread).is_some()
    }

    pub fn expire(&self) {
        self.0.lock().retain(|_, (_, set)| set.elapsed() < KEPT_FOR);
    }
}
