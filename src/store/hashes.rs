//! The `h1:` of zips that the store's owner has unpacked, whether or not their packages were kept.

use std::path::PathBuf;

use super::{Store, StoreError, make_private_directory, replace_file};
use crate::package::digest::{self, Digest};

impl Store {
    fn hashes_directory(&self) -> PathBuf {
        self.root.join("hashes")
    }

    /// Returns the recorded `h1:` of a zip. An unreadable record counts as missing, which only costs a download.
    pub fn h1_of(&self, zip: Digest) -> Option<String> {
        let text: String = std::fs::read_to_string(self.hashes_directory().join(zip.to_string())).ok()?;
        Some(text).filter(|text| text.starts_with("h1:") && digest::is_hash(text))
    }

    pub fn record_h1(&self, zip: Digest, h1: &str) -> Result<(), StoreError> {
        let lock = self.lock()?;
        make_private_directory(&self.hashes_directory())?;
        replace_file(&lock, &self.hashes_directory().join(zip.to_string()), h1.as_bytes())
    }
}
