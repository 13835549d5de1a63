//! Telling whether the store at a path is still the one that a process has read.
//!
//! A store can be deleted, moved or restored from a backup at any time. Then `leases`, or a generation's manifest, is a
//! different file. A copy of a store has the same generations, but counts as another store.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::{Context, Generation, Store, StoreError};
use crate::package::FileEntry;

/// A file's device, inode and ctime, which differ once the file has been changed or replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stamp(u64, u64, i64, i64);

impl From<Metadata> for Stamp {
    fn from(file: Metadata) -> Self {
        Self(file.dev(), file.ino(), file.ctime(), file.ctime_nsec())
    }
}

/// Returns `DEVICE:INODE`. This id is the same in every container, for as long as some process has the file open.
pub(super) fn id_of(file: &Metadata) -> String {
    format!("{}:{}", file.dev(), file.ino())
}

impl Store {
    pub fn is_at(root: &Path) -> bool {
        root.join("format").exists()
    }

    /// Fails unless the store is still there, and this user's. A file in an emptied store would keep a new one from being made.
    pub(super) fn require_in_place(&self) -> Result<(), StoreError> {
        if Self::is_at(&self.root) {
            self.require_owner()
        } else {
            Err(StoreError::Vanished { root: self.root.clone() })
        }
    }

    /// Returns the id of the store at `root`, or `None` if there is no store that this process may look at.
    pub fn id_at(root: &Path) -> Option<String> {
        root.join("leases").metadata().ok().as_ref().map(id_of)
    }

    /// Whether the manifest that `known` was read from has been replaced by another valid one.
    pub(super) fn has_rewritten(&self, known: &Generation) -> bool {
        let stamp: Option<Stamp> = self.manifest_path(known.number).metadata().ok().map(Stamp::from);
        stamp.is_some() && stamp != known.stamp && self.manifest(known.number).is_ok()
    }

    /// Whether the current generation may not descend from `known`, as after the store has been restored.
    pub fn has_left(&self, known: &Generation) -> bool {
        self.current_number().is_ok_and(|number| number < known.number) || self.has_rewritten(known)
    }

    /// Checks that the store which is now at this path exists and has the same owner. Unlike `open`, it creates none.
    pub fn reopen(&self) -> Result<(), StoreError> {
        let format: PathBuf = self.root.join("format");
        if !format.try_exists().context("read", &format)? || Self::id_at(&self.root).is_none() {
            return Err(StoreError::Vanished { root: self.root.clone() });
        }
        match Self::open(&self.root)?.owner {
            owner if owner == self.owner => Ok(()),
            owner => Err(StoreError::NewOwner { root: self.root.clone(), owner, uid: self.owner }),
        }
    }

    /// Fails if a blob of the generation is missing or has the wrong size, as in the middle of a restore.
    pub fn require_blobs(&self, generation: &Generation) -> Result<(), StoreError> {
        for package in generation.packages.values() {
            let is_there =
                |file: &FileEntry| self.blob_path(file.blob).metadata().is_ok_and(|blob| blob.len() == file.size);
            if !package.files.iter().all(is_there) {
                return Err(StoreError::Incomplete { root: self.root.clone(), package: package.id.to_string() });
            }
        }
        Ok(())
    }
}
