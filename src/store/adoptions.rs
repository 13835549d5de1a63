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
/// The installs that an unmount has cut short, each with the files that it had written to the mount and their sizes.
pub type CutInstalls = BTreeMap<PackageId, Vec<(String, u64)>>;

impl Store {
    fn cut_path(&self, mountpoint: &Path) -> PathBuf {
        self.adoptions_path(mountpoint).with_extension("cut.json")
    }

    pub fn cut_installs(&self, mountpoint: &Path) -> CutInstalls {
        serde_json::from_slice(&std::fs::read(self.cut_path(mountpoint)).unwrap_or_default()).unwrap_or_default()
    }

    /// This takes no lock, because a server that is stopping must not wait for one.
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

    /// A record that cannot be read counts as empty, which only costs another import.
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
