//! The record of which blobs are open, which generations are mounted and what is being downloaded.
//!
//! A lease is a shared lock on one byte of the empty file `leases`. It needs one descriptor however many blobs are
//! open, writes nothing, works on a full disk, and ends when its holder dies. A mount's leases are on an open file that
//! its supervisor has too, so they outlast the server.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use super::identity::id_of;
use super::{Context, Store, StoreError, StoreLock};
use crate::package::Package;
use crate::package::digest::Digest;
use crate::sys;
use crate::sys::files::{ByteLock, byte_is_locked, lock_byte};

/// Blobs take the offsets below this, and generations those above.
const GENERATIONS: i64 = 1 << 62;
/// Claims take the upper half of the generations' range.
const CLAIMS: i64 = GENERATIONS | 1 << 61;

/// Held while a mount is between two servers whose leases are not on one open file.
const HANDOVER: i64 = CLAIMS - 1;

pub struct Leases {
    path: PathBuf,
    state: Mutex<State>,
}

struct State {
    file: File,
    store_id: String,
    counts: HashMap<i64, usize>,
}

impl State {
    fn open(path: &Path) -> Result<Self, StoreError> {
        Self::of(File::open(path).context("open", path)?, path)
    }

    fn of(file: File, path: &Path) -> Result<Self, StoreError> {
        Ok(Self { store_id: id_of(&file.metadata().context("read", path)?), file, counts: HashMap::new() })
    }
}

pub struct Lease {
    leases: Arc<Leases>,
    offset: i64,
}

fn blob_offset(blob: Digest) -> i64 {
    (blob.prefix() >> 2) as i64
}

fn generation_offset(number: u64) -> i64 {
    GENERATIONS | (number as i64 & !CLAIMS & i64::MAX)
}

impl Store {
    /// Leases a generation against collection, and waits for any collection that began too early to see the lease.
    pub fn keep_generation(&self, number: u64) -> Result<Lease, StoreError> {
        let lease: Lease = self.leases()?.hold_generation(number)?;
        // Ignore a failure: nobody collects a store that cannot be locked.
        drop(self.lock());
        Ok(lease)
    }

    /// Opens `leases`, so that a mount's successive servers can hold their leases on one open file.
    pub fn open_leases(&self) -> Result<File, StoreError> {
        State::open(&self.root.join("leases")).map(|state| state.file)
    }

    /// Whether `file`, from [`Self::open_leases`], is still this store's `leases`.
    pub fn has_leases(&self, file: &File) -> bool {
        file.metadata().ok().as_ref().map(id_of) == Self::id_at(&self.root)
    }

    pub fn leases(&self) -> Result<Arc<Leases>, StoreError> {
        let path: PathBuf = self.root.join("leases");
        Ok(Arc::new(Leases { state: Mutex::new(State::open(&path)?), path }))
    }
}

impl Leases {
    /// Returns the id of the store that holds these leases. This never waits for the disk.
    pub fn store_id(&self) -> String {
        self.state.lock().store_id.clone()
    }

    /// Whether the store that holds these leases is still at its path.
    pub fn is_in_place(&self) -> bool {
        self.path.metadata().is_ok_and(|file| id_of(&file) == self.store_id())
    }

    /// Moves every lease to the store that is at the path now.
    pub fn follow(&self) -> Result<(), StoreError> {
        self.move_to(State::open(&self.path)?)
    }

    /// Moves every lease to an open file from [`Store::open_leases`], and releases those that its last user left there.
    /// Does nothing if the file is another store's.
    pub fn take_over(&self, file: File) -> Result<(), StoreError> {
        let shared: State = State::of(file, &self.path)?;
        if shared.store_id == self.store_id() { self.move_to(shared) } else { Ok(()) }
    }

    fn move_to(&self, mut new: State) -> Result<(), StoreError> {
        let mut state = self.state.lock();
        // Clear the new file's stale locks. The old file still holds our leases meanwhile.
        sys::files::unlock_all_bytes(&new.file).context("unlock", &self.path)?;
        for offset in state.counts.keys() {
            lock_byte(&new.file, *offset, ByteLock::Shared).context("lock", &self.path)?;
        }
        new.counts = std::mem::take(&mut state.counts);
        // Close the old file only after the mutex is released, because closing a deleted file can wait for the disk.
        std::mem::swap(&mut *state, &mut new);
        drop(state);
        Ok(())
    }

    pub fn hold_blob(self: &Arc<Self>, blob: Digest) -> Result<Lease, StoreError> {
        self.hold(blob_offset(blob))
    }

    /// Leases the package's executable. Returns `None` if there is none, or a collection is deleting it right now.
    pub fn hold_package(self: &Arc<Self>, package: &Package) -> Result<Option<Lease>, StoreError> {
        let Ok(executable) = package.executable() else { return Ok(None) };
        match self.hold_blob(executable.blob) {
            Err(StoreError::Io { error, .. }) if error.kind() == std::io::ErrorKind::WouldBlock => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// Lets the leases survive `exec`. They then last until the new program and all its children have exited.
    pub fn keep_across_exec(&self) -> Result<(), StoreError> {
        sys::files::keep_across_exec(&self.state.lock().file).context("pass on the locks on", &self.path)
    }

    pub fn hold_generation(self: &Arc<Self>, number: u64) -> Result<Lease, StoreError> {
        self.hold(generation_offset(number))
    }

    /// Takes a lease that makes every blob count as open.
    pub fn hold_everything(self: &Arc<Self>) -> Result<Lease, StoreError> {
        self.hold(HANDOVER)
    }

    fn hold(self: &Arc<Self>, offset: i64) -> Result<Lease, StoreError> {
        let State { file, counts, .. } = &mut *self.state.lock();
        if !counts.contains_key(&offset) {
            lock_byte(file, offset, ByteLock::Shared).context("lock", &self.path)?;
        }
        *counts.entry(offset).or_default() += 1;
        Ok(Lease { leases: Arc::clone(self), offset })
    }

    pub fn generation_is_held(&self, number: u64) -> Result<bool, StoreError> {
        self.is_locked(generation_offset(number))
    }

    fn is_locked(&self, offset: i64) -> Result<bool, StoreError> {
        byte_is_locked(&self.state.lock().file, offset).context("read the locks on", &self.path)
    }

    /// Whether the package's executable is leased. Other files prove nothing: packages share some, such as a licence.
    pub fn runs(&self, package: &Package) -> Result<bool, StoreError> {
        package.executable().map_or(Ok(false), |file| self.blob_is_held(file.blob))
    }

    /// Whether anybody but this set of leases holds the blob.
    pub fn blob_is_held(&self, blob: Digest) -> Result<bool, StoreError> {
        Ok(self.is_locked(HANDOVER)? || self.is_locked(blob_offset(blob))?)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let State { file, counts, .. } = &mut *self.leases.state.lock();
        match counts.get_mut(&self.offset) {
            Some(count) if *count > 1 => *count -= 1,
            _ => {
                counts.remove(&self.offset);
                let _ = lock_byte(file, self.offset, ByteLock::Unlocked);
            }
        }
    }
}

/// An open `leases` file for taking exclusive byte locks, which last until it is dropped.
pub(super) struct Exclusive {
    path: PathBuf,
    file: File,
}

pub(super) fn claim_offset(job: &str) -> i64 {
    CLAIMS | (Digest::of(job.as_bytes()).prefix() >> 3) as i64
}

impl Store {
    /// Deletes a blob unless it is leased, and returns false if it is. A lock keeps anybody from leasing it meanwhile.
    pub(super) fn delete_idle_blob(&self, _lock: &StoreLock, blob: Digest) -> Result<bool, StoreError> {
        let (locks, path): (Exclusive, PathBuf) = (self.exclusive()?, self.blob_path(blob));
        let is_idle: bool = !self.leases()?.blob_is_held(blob)? && locks.try_lock(blob_offset(blob))?;
        if is_idle && path.exists() {
            std::fs::remove_file(&path).context("delete", &path)?;
        }
        Ok(is_idle)
    }

    pub(super) fn exclusive(&self) -> Result<Exclusive, StoreError> {
        self.require_owner()?;
        let path: PathBuf = self.root.join("leases");
        Ok(Exclusive { file: super::private_file().open(&path).context("open", &path)?, path })
    }
}

impl Exclusive {
    /// Locks the byte at `offset`. Returns false if another open file has a lock there.
    pub fn try_lock(&self, offset: i64) -> Result<bool, StoreError> {
        match lock_byte(&self.file, offset, ByteLock::Exclusive) {
            Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => Ok(false),
            outcome => outcome.map(|()| true).context("lock", &self.path),
        }
    }

    pub fn unlock(&self, offset: i64) {
        let _it_ends_with_the_file_anyway = lock_byte(&self.file, offset, ByteLock::Unlocked);
    }

    pub fn is_locked_by_another(&self, offset: i64) -> Result<bool, StoreError> {
        byte_is_locked(&self.file, offset).context("read the locks on", &self.path)
    }
}
