//! The listings of open directories, and which of them the kernel has cached.
//!
//! The kernel's cache saves two of the three requests that a scan makes for a directory. But everybody who opens the
//! directory shares it, and callers may be due different listings. So it holds one listing at a time, changes only while
//! nobody is reading it, and is bypassed by those who are due another.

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

/// What the kernel is to do with its cached listing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caching {
    Bypass,
    Replace,
    Reuse,
}

pub struct OpenDirectory {
    pub inode: InodeNo,
    pub listing: Listing,
    pub caching: Caching,
}

#[derive(Default)]
pub struct Listings {
    hasher: RandomState,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    cached: HashMap<InodeNo, Cached>,
    /// By fingerprint, so that all handles with the same listing share its memory.
    open: HashMap<u64, Weak<Vec<DirEntry>>>,
}

struct Cached {
    fingerprint: u64,
    readers: usize,
    /// A reader has come and gone, so the kernel has surely dropped the listing before this one.
    has_replaced: bool,
}

impl Listings {
    pub fn open(&self, inode: InodeNo, entries: Vec<DirEntry>) -> OpenDirectory {
        let fingerprint: u64 = self.hasher.hash_one(&entries);
        let mut state = self.state.lock();
        let listing: Listing =
            state.open.get(&fingerprint).and_then(Weak::upgrade).unwrap_or_else(|| Arc::new(entries));
        state.open.insert(fingerprint, Arc::downgrade(&listing));

        let fresh = || Cached { fingerprint, readers: 0, has_replaced: false };
        let cached: &mut Cached = state.cached.entry(inode).or_insert_with(fresh);
        if cached.fingerprint != fingerprint {
            if cached.readers > 0 {
                return OpenDirectory { inode, listing, caching: Caching::Bypass };
            }
            *cached = fresh();
        }
        cached.readers += 1;
        OpenDirectory { inode, listing, caching: if cached.has_replaced { Caching::Reuse } else { Caching::Replace } }
    }

    /// An open whose reply never reached the kernel has not replaced anything.
    pub fn close(&self, directory: &OpenDirectory, was_delivered: bool) {
        let mut state = self.state.lock();
        if let Some(cached) = state.cached.get_mut(&directory.inode).filter(|_| directory.caching != Caching::Bypass) {
            cached.readers = cached.readers.saturating_sub(1);
            cached.has_replaced |= was_delivered;
        }
    }

    /// The kernel may have dropped the inode, and its cached listing with it.
    pub fn forget(&self, inode: InodeNo) {
        let cached = &mut self.state.lock().cached;
        if cached.get(&inode).is_some_and(|cached| cached.readers == 0) {
            cached.remove(&inode);
        }
    }

    pub(super) fn sweep(&self) {
        let mut state = self.state.lock();
        state.open.retain(|_, listing| listing.strong_count() > 0);
        state.open.shrink_to_fit();
        state.cached.shrink_to_fit();
    }
}
