//! Small files that change at every `init`, and that nothing depends on.
//!
//! They are rewritten in place under a lock of their own, and never synced. Replacing one by a rename would make ext4
//! write it out at once, and the store's lock can be held for minutes. A power cut can garble one, so readers must
//! allow for that.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;

use super::{Context, Store, StoreError, private_file};
use crate::sys::files;

/// A holder needs well under a millisecond. One that has been stopped costs each other writer this, and its note.
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);

impl Store {
    /// Returns nothing if the file cannot be read. The bytes may end in blank lines.
    pub(super) fn read_notes(&self, name: &str) -> Vec<u8> {
        let Ok(file) = File::open(self.root.join(name)) else { return Vec::new() };
        let _then_read_without = files::lock_within(&file, LOCK_TIMEOUT, || {});
        files::read_unsized(&file).unwrap_or_default()
    }

    pub(super) fn change_notes(&self, name: &str, change: impl FnOnce(&[u8]) -> Vec<u8>) -> Result<(), StoreError> {
        self.require_in_place()?;
        let path: PathBuf = self.root.join(name);
        let rewrite = || -> io::Result<()> {
            let mut file: File = private_file().open(&path)?;
            files::lock_within(&file, LOCK_TIMEOUT, || {})?;
            let old: Vec<u8> = files::read_unsized(&file)?;
            let mut new: Vec<u8> = change(&old);
            new.resize(new.len().max(old.len()), b'\n');
            // Grow the file first, so that a full disk fails before any old byte is overwritten.
            file.write_all(&vec![b'\n'; new.len() - old.len()])?;
            file.write_all_at(&new, 0)
        };
        rewrite().context("write", &path)
    }
}
