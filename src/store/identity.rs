//! Telling whether the store at a path is still the one that a process has read.
//!
//! It can be deleted, moved or restored from a backup at any time. Two things show that: `leases` is another file, or a
//! generation's manifest is. A copy of a store has the same generations, but is another store.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::{Context, Generation, Store, StoreError};
use crate::package::FileEntry;

/// Any change to a file, and any other file in its place, has another stamp.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stamp(u64, u64, i64, i64);

impl From<Metadata> for Stamp {
    fn from(file: Metadata) -> Self {
        Self(file.dev(), file.ino(), file.ctime(), file.ctime_nsec())
    }
}

/// It is the same from every container, for as long as some process has the file open.
pub(super) fn id_of(file: &Metadata) -> String {
    format!("{}:{}", file.dev(), file.ino())
}

impl Store {
    /// `None` if there is no store at this path, or none that this process may look at.
    pub fn id_at(root: &Path) -> Option<String> {
        root.join("leases").metadata().ok().as_ref().map(id_of)
    }

    /// Whether the store has another sound manifest in place of the one that this generation was read from.
    pub(super) fn has_rewritten(&self, known: &Generation) -> bool {
        let stamp: Option<Stamp> = self.manifest_path(known.number).metadata().ok().map(Stamp::from);
        stamp.is_some() && stamp != known.stamp && self.manifest(known.number).is_ok()
    }

    /// Whether the current generation may not have grown out of this one.
    pub fn has_left(&self, known: &Generation) -> bool {
        self.current_number().is_ok_and(|number| number < known.number) || self.has_rewritten(known)
    }

    /// Checks that a store which has taken this one's place can be used. Unlike `open`, it never makes one.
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

    /// Fails unless every blob of the generation is there, which is not so in the middle of a restore.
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
