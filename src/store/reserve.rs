//! Disk space that is set aside so that a removal can write its manifest even with no free blocks or inodes.

use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::path::PathBuf;

use super::{Store, StoreError, StoreLock, private_file};

const SIZE: usize = 256 << 10;
/// A removal needs one inode for its manifest and one for `current`. The first file holds the blocks too.
const FILES: [&str; 2] = ["reserve", "reserve-inode"];

impl Store {
    /// Creates the reserve if it is missing. Failures are ignored, and a partly written reserve is deleted.
    pub(super) fn set_reserve_aside(&self, _lock: &StoreLock) {
        let [blocks, inode]: [PathBuf; 2] = FILES.map(|name| self.root.join(name));
        if !blocks.metadata().is_ok_and(|reserve| reserve.len() == SIZE as u64) {
            // Write random bytes, because a compressing filesystem would set nothing aside for zeros.
            let noise = (0..SIZE / 8).flat_map(|index| RandomState::new().hash_one(index).to_ne_bytes());
            let written = private_file().open(&blocks).and_then(|mut file| file.write_all(&noise.collect::<Vec<u8>>()));
            let _ = written.inspect_err(|_| drop(std::fs::remove_file(&blocks)));
        }
        if !inode.exists() {
            let _ = private_file().open(&inode);
        }
    }

    /// Runs a small write. If the disk is full, deletes the reserve and tries once more.
    pub(super) fn with_reserve<T>(
        &self,
        _lock: &StoreLock,
        write: impl Fn() -> Result<T, StoreError>,
    ) -> Result<T, StoreError> {
        let give_up_reserve = || FILES.map(|name| std::fs::remove_file(self.root.join(name)).is_ok()).contains(&true);
        match write() {
            Err(error) if error.lack_of_space().is_some() && give_up_reserve() => {
                // Replacing a file has freed an inode. Reserve it for the next removal.
                write().inspect(|_| drop(private_file().open(self.root.join(FILES[1]))))
            }
            outcome => outcome,
        }
    }
}
