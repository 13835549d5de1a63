//! The directory in which one process stages.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use crate::store::Lease;
use crate::store::identity::id_of;

pub struct Area {
    pub path: PathBuf,
    pub lock: File,
    pub _lease: Option<Lease>,
    pub names: AtomicU64,
}

impl Area {
    pub fn create(staging: &Path) -> io::Result<Self> {
        loop {
            let path: PathBuf = tempfile::Builder::new().prefix("area-").tempdir_in(staging)?.keep();
            let lock: io::Result<File> = File::open(&path).and_then(|lock| lock.lock().map(|()| lock));
            // Before it was locked, a sweep may have deleted it as abandoned. If so, try again.
            if path.try_exists()? {
                return Ok(Self { path, lock: lock?, _lease: None, names: AtomicU64::new(0) });
            }
        }
    }

    /// Whether the area is still at its path. False once the store has been deleted, moved or restored.
    pub fn is_in_place(&self) -> bool {
        let (named, open) = (self.path.metadata().ok(), self.lock.metadata().ok());
        named.as_ref().map(id_of) == open.as_ref().map(id_of)
    }

    pub fn new_path(&self) -> PathBuf {
        self.path.join(self.names.fetch_add(1, Ordering::Relaxed).to_string())
    }
}

impl Drop for Area {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.path);
    }
}
