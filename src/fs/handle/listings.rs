//! The listings of open directories. Equal listings share their memory, so that a user cannot exhaust the server by
//! opening a large directory many times.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::fs::ids::InodeNo;

#[derive(Hash)]
pub struct DirEntry {
    pub name: String,
    pub inode: InodeNo,
    pub is_directory: bool,
}

pub type Listing = Arc<Vec<DirEntry>>;

#[derive(Default)]
pub struct Listings {
    hasher: RandomState,
    by_hash: Mutex<HashMap<u64, Weak<Vec<DirEntry>>>>,
}

impl Listings {
    pub fn share(&self, entries: Vec<DirEntry>) -> Listing {
        let hash: u64 = self.hasher.hash_one(&entries);
        let mut by_hash = self.by_hash.lock();
        let listing: Listing = by_hash.get(&hash).and_then(Weak::upgrade).unwrap_or_else(|| Arc::new(entries));
        by_hash.insert(hash, Arc::downgrade(&listing));
        listing
    }

    pub(super) fn sweep(&self) {
        let mut by_hash = self.by_hash.lock();
        by_hash.retain(|_, listing| listing.strong_count() > 0);
        by_hash.shrink_to_fit();
    }
}
