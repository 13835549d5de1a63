//! The record of which blobs are open, which generations are mounted and what is being downloaded.
//!
//! A lease is a shared lock on one byte of the empty file `leases`. It needs one descriptor however
//! many blobs are open, writes nothing, works on a full disk, and ends when its holder dies.

use std::collections::HashMap;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Context, Store, StoreError};
use crate::digest::Digest;
use crate::package::PackageId;
use crate::sys::files::{ByteLock, byte_is_locked, lock_byte};

/// Blobs take the offsets below this, and generations those above.
const GENERATIONS: i64 = 1 << 62;
/// Claims take the upper half of the generations' range.
const CLAIMS: i64 = GENERATIONS | 1 << 61;

pub struct Leases {
    path: PathBuf,
    file: File,
    counts: Mutex<HashMap<i64, usize>>,
}

pub struct Lease {
    leases: Arc<Leases>,
    offset: i64,
}

fn blob_offset(blob: Digest) -> i64 {
    (blob.prefix() >> 2) as i64
}

impl Store {
    pub fn leases(&self) -> Result<Arc<Leases>, StoreError> {
        let path: PathBuf = self.root.join("leases");
        let file: File = File::open(&path).context("open", &path)?;
        Ok(Arc::new(Leases { path, file, counts: Mutex::default() }))
    }
}

impl Leases {
    pub fn hold_blob(self: &Arc<Self>, blob: Digest) -> Result<Lease, StoreError> {
        self.hold(blob_offset(blob))
    }

    pub fn hold_generation(self: &Arc<Self>, number: u64) -> Result<Lease, StoreError> {
        self.hold(GENERATIONS | (number as i64 & !CLAIMS & i64::MAX))
    }

    fn hold(self: &Arc<Self>, offset: i64) -> Result<Lease, StoreError> {
        let mut counts = self.counts.lock();
        if !counts.contains_key(&offset) {
            lock_byte(&self.file, offset, ByteLock::Shared).context("lock", &self.path)?;
        }
        *counts.entry(offset).or_default() += 1;
        Ok(Lease { leases: Arc::clone(self), offset })
    }

    /// Whether anybody but this set of leases holds the blob.
    pub fn blob_is_held(&self, blob: Digest) -> Result<bool, StoreError> {
        byte_is_locked(&self.file, blob_offset(blob)).context("read the locks on", &self.path)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut counts = self.leases.counts.lock();
        match counts.get_mut(&self.offset) {
            Some(count) if *count > 1 => *count -= 1,
            _ => {
                counts.remove(&self.offset);
                let _ = lock_byte(&self.leases.file, self.offset, ByteLock::Unlocked);
            }
        }
    }
}

/// The packages that this process is downloading. Others wait for those, until this is dropped.
pub struct Claims {
    path: PathBuf,
    file: File,
}

fn claim_offset(id: &PackageId) -> i64 {
    CLAIMS | (Digest::of(id.path().as_bytes()).prefix() >> 3) as i64
}

impl Store {
    pub fn claims(&self) -> Result<Claims, StoreError> {
        self.require_owner()?;
        let path: PathBuf = self.root.join("leases");
        Ok(Claims { file: super::private_file().open(&path).context("open", &path)?, path })
    }
}

impl Claims {
    /// Returns false if another process has it.
    pub fn try_claim(&self, id: &PackageId) -> Result<bool, StoreError> {
        match lock_byte(&self.file, claim_offset(id), ByteLock::Exclusive) {
            Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => Ok(false),
            outcome => outcome.map(|()| true).context("lock", &self.path),
        }
    }

    pub fn is_claimed_by_another(&self, id: &PackageId) -> Result<bool, StoreError> {
        byte_is_locked(&self.file, claim_offset(id)).context("read the locks on", &self.path)
    }
}
