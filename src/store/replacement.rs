//! Replacing a file atomically and durably.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::{Context, StoreError, StoreLock, private_file};
use crate::sys;

/// A file's next contents, under a temporary name. The name can be fixed, because the store's lock is held.
pub(super) struct Replacement<'a> {
    _lock: &'a StoreLock,
    path: PathBuf,
    temporary: PathBuf,
    file: File,
    is_in_place: bool,
}

impl<'a> Replacement<'a> {
    /// Writes the temporary file and starts write-back, so that replacements begun together share the wait to sync.
    pub fn begin(lock: &'a StoreLock, path: PathBuf, contents: &[u8]) -> Result<Self, StoreError> {
        let temporary: PathBuf = path.with_extension("new");
        let file: File = private_file().truncate(true).open(&temporary).context("write", &path)?;
        let mut begun: Self = Self { _lock: lock, path, temporary, file, is_in_place: false };
        begun.file.write_all(contents).context("write", &begun.path)?;
        sys::start_write_back(&begun.file);
        Ok(begun)
    }

    pub fn finish(mut self) -> Result<(), StoreError> {
        let renamed: io::Result<()> = self.file.sync_all().and_then(|()| std::fs::rename(&self.temporary, &self.path));
        self.is_in_place = renamed.is_ok();
        let directory: &Path = self.path.parent().unwrap_or(&self.path);
        renamed.and_then(|()| sys::files::sync_directory(directory)).context("write", &self.path)
    }
}

impl Drop for Replacement<'_> {
    fn drop(&mut self) {
        if !self.is_in_place {
            let _ = std::fs::remove_file(&self.temporary);
        }
    }
}

pub(super) fn replace_file(lock: &StoreLock, path: &Path, contents: &[u8]) -> Result<(), StoreError> {
    Replacement::begin(lock, path.to_owned(), contents)?.finish()
}
