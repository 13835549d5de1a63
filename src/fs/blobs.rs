//! Access to published bytes. An open file holds a lease, which keeps its blob in the store. Descriptors come from a
//! small cache, so their number does not grow with the open files.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::num::NonZeroUsize;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use lru::LruCache;
use parking_lot::Mutex;

use super::error::Reason;
use super::host::{Blocking, Host, Queue};
use super::path::PublishedFile;
use crate::package::digest::Digest;
use crate::package::{FileEntry, Package, PackageId};
use crate::store::{Lease, Leases, Store, User};
use crate::sys;

const DESCRIPTORS: NonZeroUsize = NonZeroUsize::new(64).unwrap();
const RECENT_USES: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
/// Last use is recorded to this precision, so that a storm of opens writes little.
const USE_PRECISION: Duration = Duration::from_secs(1);

pub struct OpenBlob {
    pub file: PublishedFile,
    lease: Arc<Lease>,
    /// Whether this open counts as a use of the package, for `gc`. A mere copy does not.
    is_use: bool,
    /// An executable's descriptor, kept so that a running provider survives even the deletion of the whole store.
    spare: Option<Arc<File>>,
}

impl OpenBlob {
    /// Ends the lease. Returns the spare descriptor if this was its last user, because closing it may be slow.
    pub fn close(self) -> Option<File> {
        self.spare.and_then(Arc::into_inner)
    }
}

pub struct Blobs {
    host: Arc<dyn Host>,
    store: Store,
    leases: Arc<Leases>,
    descriptors: Mutex<LruCache<Digest, Arc<File>>>,
    spares: Mutex<HashMap<Digest, Weak<File>>>,
    uses: Mutex<LruCache<(PackageId, Option<User>), Instant>>,
    /// The blobs that the server has read, each with its size and whether that was since the last sweep.
    reads: Mutex<HashMap<Digest, (u64, bool)>>,
}

/// Clamps a read of `size` bytes at `offset` to the end of the file.
fn length_within(entry: &FileEntry, offset: u64, size: usize) -> usize {
    entry.size.saturating_sub(offset).min(size as u64) as usize
}

impl Blobs {
    pub fn new(host: Arc<dyn Host>, store: Store, leases: Arc<Leases>) -> Self {
        let (descriptors, uses) = (Mutex::new(LruCache::new(DESCRIPTORS)), Mutex::new(LruCache::new(RECENT_USES)));
        Self { host, store, leases, descriptors, spares: Mutex::default(), uses, reads: Mutex::default() }
    }

    pub fn open(&self, blocking: Blocking, file: &PublishedFile) -> Result<(OpenBlob, Arc<File>), Reason> {
        let lease: Lease = self.leases.hold_blob(file.entry.blob)?;
        let descriptor: Arc<File> = self.open_descriptor(blocking, file)?;
        let spare: Option<Arc<File>> = self.spare_for(file, &descriptor);
        Ok((OpenBlob { file: file.clone(), lease: Arc::new(lease), is_use: false, spare }, descriptor))
    }

    /// The descriptor that all opens of an executable share. `None` for other files, or if too many are held already.
    fn spare_for(&self, PublishedFile { package, entry }: &PublishedFile, descriptor: &Arc<File>) -> Option<Arc<File>> {
        if !package.id.is_executable(&entry.path) {
            return None;
        }
        let mut spares = self.spares.lock();
        spares.retain(|_, spare| spare.strong_count() > 0);
        if spares.len() < DESCRIPTORS.get() {
            spares.entry(entry.blob).or_insert_with(|| Arc::downgrade(descriptor));
        }
        spares.get(&entry.blob)?.upgrade()
    }

    /// Keeps a package's blobs in the store, except any that a collection is deleting at this moment.
    pub fn lease(&self, _: Blocking, package: &Package) -> Vec<Lease> {
        let blobs: HashSet<Digest> = package.files.iter().map(|file| file.blob).collect();
        blobs.into_iter().filter_map(|blob| self.leases.hold_blob(blob).ok()).collect()
    }

    /// Leases a package's executable without opening it, so that `gc` keeps the package.
    pub fn lease_executable(&self, package: &Package) -> Option<Lease> {
        self.leases.hold_package(package).ok()?
    }

    fn cached_descriptor(&self, blob: Digest) -> Option<Arc<File>> {
        self.descriptors.lock().get(&blob).cloned()
    }

    fn descriptor(&self, blocking: Blocking, blob: &OpenBlob) -> Result<Arc<File>, Reason> {
        self.cached_descriptor(blob.file.entry.blob).map_or_else(
            || self.open_descriptor(blocking, &blob.file).or_else(|error| blob.spare.clone().ok_or(error)),
            Ok,
        )
    }

    fn open_descriptor(
        &self,
        _: Blocking,
        PublishedFile { package, entry }: &PublishedFile,
    ) -> Result<Arc<File>, Reason> {
        let opened = self.store.open_blob(entry.blob, entry.size);
        let file: Arc<File> = Arc::new(opened.map_err(|error| Reason::unreadable(&package.id, error))?);
        // Closing a deleted blob frees its space, so that happens after the lock is released.
        let _evicted = self.descriptors.lock().push(entry.blob, Arc::clone(&file));
        Ok(file)
    }

    /// The result is shorter than `size` only at the end of the file.
    pub fn read(&self, blocking: Blocking, blob: &OpenBlob, offset: u64, size: usize) -> Result<Vec<u8>, Reason> {
        let PublishedFile { package, entry } = &blob.file;
        let mut bytes: Vec<u8> = vec![0; length_within(entry, offset, size)];
        let read = self.descriptor(blocking, blob)?.read_exact_at(&mut bytes, offset);
        read.map_err(|error| Reason::unreadable(&package.id, format!("cannot read blob {}: {error}", entry.blob)))?;
        self.reads.lock().insert(entry.blob, (entry.size, true));
        Ok(bytes)
    }

    /// Like [`Self::read`], but only if the descriptor and the pages are cached. Safe on a request thread.
    pub fn read_from_memory(&self, entry: &FileEntry, offset: u64, size: usize) -> Option<Vec<u8>> {
        let file: Arc<File> = self.cached_descriptor(entry.blob)?;
        let bytes: Vec<u8> = sys::daemon::read_from_page_cache(&file, offset, length_within(entry, offset, size))?;
        self.reads.lock().insert(entry.blob, (entry.size, true));
        Some(bytes)
    }

    pub fn begin_use(&self, blob: &mut OpenBlob, user: Option<User>) {
        blob.is_use = true;
        self.record_use(blob, user);
    }

    /// Records the use again at close, so that a provider that ran for a day does not look a day idle.
    pub fn end_use(&self, blob: &OpenBlob) {
        if blob.is_use {
            self.record_use(blob, None);
        }
    }

    /// Records the package's last use in the background. The lease keeps `gc` away until the record is written.
    fn record_use(&self, blob: &OpenBlob, user: Option<User>) {
        let (key, now) = ((blob.file.package.id.clone(), user), self.host.now());
        let mut uses = self.uses.lock();
        if uses.get(&key).is_some_and(|last| now - *last < USE_PRECISION) {
            return;
        }
        uses.put(key.clone(), now);
        let (id, user) = key;
        uses.put((id.clone(), None), now);
        drop(uses);
        let (store, lease) = (self.store.clone(), Arc::clone(&blob.lease));
        let record = move |_: Blocking| {
            // A full or read-only store must still serve.
            if let Err(error) = store.record_use(&id, user.as_ref()) {
                tracing::debug!("the use of {id} was not recorded: {error}");
            }
            drop(lease);
        };
        self.host.spawn(Queue::Background, 0, Box::new(record));
    }

    /// Evicts from the page cache the blobs that have not been read since the last sweep, if `are_copies`. Without
    /// passthrough the mount's own inode caches the same bytes.
    pub fn sweep_pages(&self, _: Blocking, are_copies: bool) {
        let idle: Vec<_> = self.reads.lock().extract_if(|_, (_, is_recent)| !std::mem::take(is_recent)).collect();
        let copies = idle.into_iter().filter(|_| are_copies);
        for file in copies.filter_map(|(blob, (size, _))| self.store.open_blob(blob, size).ok()) {
            sys::daemon::drop_cached_pages(&file);
        }
    }

    /// Empties the descriptor cache, because an open descriptor keeps a deleted blob's disk space in use.
    pub fn close_descriptors(&self, _: Blocking) {
        let _closed_after_unlocking = std::mem::replace(&mut *self.descriptors.lock(), LruCache::new(DESCRIPTORS));
    }
}
