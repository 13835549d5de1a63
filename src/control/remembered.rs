//! Records of this user's background mounts, so that they can be made again after a reboot.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::package::digest::Digest;
use crate::sys;
use crate::terraform::config;

#[derive(Serialize, Deserialize)]
pub struct Remembered {
    pub mountpoint: String,
    pub store: PathBuf,
    /// The flags of `mount`.
    pub options: Vec<String>,
}

/// The path of the record for `point`, which must be resolved.
fn path(point: &Path) -> Option<PathBuf> {
    let state: Option<PathBuf> = config::path_variable("XDG_STATE_HOME").filter(|state| state.is_absolute());
    let state: PathBuf = state.or_else(|| Some(config::home()?.join(".local/state")))?;
    Some(state.join(format!("providerfs/{:016x}.json", Digest::of(point.as_os_str().as_encoded_bytes()).prefix())))
}

impl Remembered {
    /// A record that cannot be read counts as none.
    pub fn at(point: &Path) -> Option<Self> {
        serde_json::from_slice(&std::fs::read(path(point)?).ok()?).ok()
    }

    /// Writes the record without waiting for the disk. If the power fails before the filesystem's next commit, the
    /// record is lost, and `run` or `env` then mounts with the default store and flags.
    pub fn save(&self, point: &Path) -> io::Result<()> {
        let path: PathBuf = path(point).ok_or(io::ErrorKind::NotFound)?;
        let bytes: Vec<u8> = serde_json::to_vec_pretty(self)?;
        if std::fs::read(&path).is_ok_and(|saved| saved == bytes) {
            return Ok(());
        }
        let directory: &Path = path.parent().unwrap_or(&path);
        std::fs::create_dir_all(directory)?;
        let mut file: NamedTempFile = NamedTempFile::new_in(directory)?;
        file.write_all(&bytes)?;
        sys::start_write_back(&file.persist(&path)?);
        Ok(())
    }

    /// Forgets the mounts whose mount points have gone, such as those of CI jobs, once their records are this old.
    pub fn forget_stale(age: Duration) {
        let records = path(Path::new("")).and_then(|any| any.parent()?.read_dir().ok()).into_iter().flatten().flatten();
        for record in records.map(|entry| entry.path()).filter(|record| sys::files::is_older(record, age)) {
            let found: Option<Self> = std::fs::read(&record).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
            if found.is_some_and(|found| Path::new(&found.mountpoint).try_exists().is_ok_and(|exists| !exists)) {
                let _ = std::fs::remove_file(record);
            }
        }
    }

    pub fn forget(point: &Path) {
        let _none_is_there = path(point).map(std::fs::remove_file);
    }
}
