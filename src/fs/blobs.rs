//! Access to published bytes. An open file holds a lease, which keeps its blob in the store, and no
//! descriptor: those come from a small cache, so their number does not grow with the open files.

use std::collections::HashMap;
use std::fs::File;
use std::num::NonZeroUsize;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lru::LruCache;
use parking_lot::Mutex;

use super::error::Reason;
use super::nodes::PublishedFile;
use crate::digest::Digest;
use crate::package::PackageId;
use crate::store::{Lease, Leases, Store};
use crate::sys;

const DESCRIPTORS: NonZeroUsize = NonZeroUsize::new(64).unwrap();
const RECENT_USES: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
/// Last use is recorded to this precision, so that a storm of opens writes little.
const USE_PRECISION: Duration = Duration::from_secs(1);

pub struct OpenBlob {
    pub file: PublishedFile,
    _lease: Lease,
}

pub struct Blobs {
    store: Store,
    leases: Arc<Leases>,
    descriptors: Mutex<LruCache<Digest, Arc<File>>>,
    uses: Mutex<LruCache<PackageId, Instant>>,
    /// The blobs that the daemon has read, each with its size and whether that was since the last sweep.
    cached: Mutex<HashMap<Digest, (u64, bool)>>,
}

impl Blobs {
    pub fn new(store: Store, leases: Arc<Leases>) -> Self {
        Self {
            store,
            leases,
            descriptors: Mutex::new(LruCache::new(DESCRIPTORS)),
            uses: Mutex::new(LruCache::new(RECENT_USES)),
            cached: Mutex::default(),
        }
    }

    pub fn open(&self, file: PublishedFile) -> Result<OpenBlob, Reason> {
        let lease: Lease = self.leases.hold_blob(file.entry.blob)?;
        // Opened afresh under the lease: a cached descriptor would not prove that it still exists.
        self.descriptors.lock().pop(&file.entry.blob);
        let blob: OpenBlob = OpenBlob { file, _lease: lease };
        self.descriptor(&blob)?;
        self.record_use(&blob);
        Ok(blob)
    }

    pub fn descriptor(&self, blob: &OpenBlob) -> Result<Arc<File>, Reason> {
        let PublishedFile { package, entry } = &blob.file;
        if let Some(file) = self.descriptors.lock().get(&entry.blob) {
            return Ok(Arc::clone(file));
        }
        let file: File =
            self.store.open_blob(entry.blob, entry.size).map_err(|error| Reason::unreadable(&package.id, error))?;
        let file: Arc<File> = Arc::new(file);
        self.descriptors.lock().put(entry.blob, Arc::clone(&file));
        Ok(file)
    }

    /// Shorter than `size` only at the end of the file.
    pub fn read(&self, blob: &OpenBlob, offset: u64, size: usize) -> Result<Vec<u8>, Reason> {
        let mut bytes: Vec<u8> = vec![0; blob.file.entry.size.saturating_sub(offset).min(size as u64) as usize];
        self.descriptor(blob)?.read_exact_at(&mut bytes, offset).map_err(|error| {
            Reason::unreadable(&blob.file.package.id, format!("cannot read blob {}: {error}", blob.file.entry.blob))
        })?;
        self.cached.lock().insert(blob.file.entry.blob, (blob.file.entry.size, true));
        Ok(bytes)
    }

    pub fn record_use(&self, blob: &OpenBlob) {
        let id: &PackageId = &blob.file.package.id;
        let mut uses = self.uses.lock();
        if uses.get(id).is_some_and(|last| last.elapsed() < USE_PRECISION) {
            return;
        }
        uses.put(id.clone(), Instant::now());
        drop(uses);
        // A full or read-only store must still serve.
        if let Err(error) = self.store.record_use(id) {
            tracing::debug!("the use of {id} was not recorded: {error}");
        }
    }

    /// Without passthrough the mount's own inode has the pages, so those of a blob that the daemon has
    /// stopped reading are a second copy.
    pub fn sweep_pages(&self, are_copies: bool) {
        let is_idle = |_: &Digest, (_, is_recent): &mut (u64, bool)| !std::mem::take(is_recent);
        let idle: Vec<(Digest, (u64, bool))> = self.cached.lock().extract_if(is_idle).collect();
        for (blob, (size, _)) in idle.into_iter().filter(|_| are_copies) {
            let _ = self.store.open_blob(blob, size).inspect(sys::daemon::drop_cached_pages);
        }
    }

    /// An idle descriptor would keep a deleted blob's space.
    pub fn close_descriptors(&self) {
        self.descriptors.lock().clear();
    }
}
