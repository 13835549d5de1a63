//! A limit on how many things of one kind each uid may hold, so that no user can exhaust the server for the others.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::error::Reason;

pub struct Quota {
    limit: usize,
    things: &'static str,
    /// Each permit is a clone of its uid's `Arc`, so the reference count is the usage.
    uids: Mutex<HashMap<u32, Arc<()>>>,
}

/// One unit of a uid's quota, given back when it is dropped.
pub struct Permit {
    _count: Arc<()>,
}

impl Quota {
    pub fn new(limit: usize, things: &'static str) -> Self {
        Self { limit, things, uids: Mutex::default() }
    }

    pub fn take(&self, uid: u32) -> Result<Permit, Reason> {
        let mut uids = self.uids.lock();
        if !uids.contains_key(&uid) {
            uids.retain(|_, count| Arc::strong_count(count) > 1);
        }
        let count: &Arc<()> = uids.entry(uid).or_default();
        if Arc::strong_count(count) > self.limit {
            return Err(Reason::Limit(format!("uid {uid}"), self.limit, self.things));
        }
        Ok(Permit { _count: Arc::clone(count) })
    }
}
