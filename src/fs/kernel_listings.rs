//! Which listing the kernel has cached for each directory.
//!
//! That cache saves two of the three requests that a scan makes for a directory. But it is shared by all
//! who open the directory, and they may be due different listings. So it holds one listing at a time,
//! changes only while nobody has it open, and is bypassed by those who are due another.

use std::collections::HashMap;

use parking_lot::Mutex;

use super::handles::HandleId;
use super::nodes::NodeId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caching {
    Bypass,
    /// Drop what is cached, and cache this listing.
    Replace,
    Reuse,
}

struct Cached {
    fingerprint: u64,
    readers: usize,
    /// A reader has come and gone, so the kernel has surely dropped the listing before this one.
    is_settled: bool,
}

#[derive(Default)]
struct Table {
    directories: HashMap<NodeId, Cached>,
    readers: HashMap<HandleId, NodeId>,
}

#[derive(Default)]
pub struct KernelListings(Mutex<Table>);

impl KernelListings {
    pub fn open(&self, directory: NodeId, handle: HandleId, fingerprint: u64) -> Caching {
        let Table { directories, readers } = &mut *self.0.lock();
        let fresh = || Cached { fingerprint, readers: 0, is_settled: false };
        let cached: &mut Cached = directories.entry(directory).or_insert_with(fresh);
        if cached.fingerprint != fingerprint {
            if cached.readers > 0 {
                return Caching::Bypass;
            }
            *cached = fresh();
        }
        cached.readers += 1;
        readers.insert(handle, directory);
        if cached.is_settled { Caching::Reuse } else { Caching::Replace }
    }

    pub fn close(&self, handle: HandleId) {
        let Table { directories, readers } = &mut *self.0.lock();
        if let Some(cached) = readers.remove(&handle).and_then(|directory| directories.get_mut(&directory)) {
            (cached.readers, cached.is_settled) = (cached.readers.saturating_sub(1), true);
        }
    }

    /// The kernel has dropped the inode, and its cache with it.
    pub fn forget(&self, directory: NodeId) {
        let directories = &mut self.0.lock().directories;
        if directories.get(&directory).is_some_and(|cached| cached.readers == 0) {
            directories.remove(&directory);
        }
    }
}
