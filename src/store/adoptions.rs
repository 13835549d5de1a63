//! Which packages were imported from underneath a mount point, so that each is imported once: a
//! later mount is quick, and does not bring back what has been removed since.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::{Context, Store, StoreError, mount_key, replace_file};
use crate::package::PackageId;

/// For each package, a fingerprint of the original's names, sizes and times.
pub type Adoptions = BTreeMap<PackageId, String>;
/// The installs that an unmount has interrupted, each with the paths and sizes of the files that it had written.
pub type CutInstalls = BTreeMap<PackageId, Vec<(String, u64)>>;

impl Store {
    fn cut_path(&self, mountpoint: &Path) -> PathBuf {
        self.adoptions_path(mountpoint).with_extension("cut.json")
    }

    pub fn cut_installs(&self, mountpoint: &Path) -> CutInstalls {
        serde_json::from_slice(&std::fs::read(self.cut_path(mountpoint)).unwrap_or_default()).unwrap_or_default()
    }

    /// Saves the interrupted installs, or deletes the record if there are none. Takes no lock: shutdown must not wait.
    pub fn record_cut_installs(&self, mountpoint: &Path, installs: &CutInstalls) -> Result<(), StoreError> {
        let path: PathBuf = self.cut_path(mountpoint);
        let write = || -> io::Result<()> {
            let file: NamedTempFile = NamedTempFile::with_suffix_in(".new", self.root.join("adopted"))?;
            serde_json::to_writer(&file, installs)?;
            Ok(file.persist(&path).map(drop)?)
        };
        if installs.is_empty() { std::fs::remove_file(&path) } else { write() }.context("write", &path)
    }

    fn adoptions_path(&self, mountpoint: &Path) -> PathBuf {
        self.root.join(format!("adopted/{}.json", mount_key(mountpoint)))
    }

    /// Returns what was adopted from a mount point. An unreadable record counts as empty, which only costs an import.
    pub fn adoptions(&self, mountpoint: &Path) -> Adoptions {
        let bytes: Vec<u8> = std::fs::read(self.adoptions_path(mountpoint)).unwrap_or_default();
        serde_json::from_slice(&bytes).unwrap_or_default()
    }

    pub(super) fn has_adopted_from(&self, mountpoint: &Path) -> bool {
        self.adoptions_path(mountpoint).exists()
    }

    pub fn record_adoptions(&self, mountpoint: &Path, adoptions: &Adoptions) -> Result<(), StoreError> {
        let path: PathBuf = self.adoptions_path(mountpoint);
        let bytes: Vec<u8> = serde_json::to_vec(adoptions).map_err(io::Error::from).context("write", &path)?;
        replace_file(&self.lock()?, &path, &bytes)
    }
}
