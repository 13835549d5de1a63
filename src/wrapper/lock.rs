//! Backs up the project's lock file, adds hashes to it before the client runs, and restores it.
//!
//! Every write is one rename, and adds only hashes that the bare client would add. So wherever the wrapper
//! is killed, the file is whole and trusts no more than the client's own would.

use std::fs::{Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::reconcile::Writer;
use crate::sys;
use crate::terraform::config;
use crate::terraform::lockfile::{self, FILE_NAME, LockError, Locked};

/// The backup of the original lock file, kept while the amended file is in place. [`lockfile::sweep`] deletes it too.
///
/// An overlapping `init` relies on the added hashes, so it deletes the backup to keep them from being undone.
const BACKUP_NAME: &str = ".providerfs-lock-original";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct LockBackup {
    original: Option<Original>,
    /// What the wrapper writes before the client runs.
    pub amended: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Original {
    text: String,
    mode: u32,
    owner: (u32, u32),
    /// The symlink's target, if the lock file was a symlink.
    target: Option<PathBuf>,
}

fn text_in(project: &Path) -> Option<String> {
    let path: PathBuf = project.join(FILE_NAME);
    (!config::is_stream(&path)).then(|| std::fs::read_to_string(path).ok())?
}

/// Reads the entries of the project's lock file. A missing file has none.
pub fn entries_in(project: &Path) -> Result<Vec<Locked>, LockError> {
    let path: PathBuf = project.join(FILE_NAME);
    if config::is_stream(&path) {
        return Err(LockError::Read { path, error: io::Error::other("it is a pipe or a device") });
    }
    if path.exists() { Ok(lockfile::read(path)?.providers) } else { Ok(Vec::new()) }
}

/// Writes the file as the client does, which replaces a symlink and resets the mode.
pub fn write(project: &Path, text: &str) -> io::Result<()> {
    lockfile::replace(&project.join(FILE_NAME), text.as_bytes(), Permissions::from_mode(0o644))
}

impl LockBackup {
    pub fn find(project: &Path) -> Self {
        let path: PathBuf = project.join(FILE_NAME);
        let original = |(text, file): (String, Metadata)| Original {
            text,
            mode: file.mode(),
            owner: (file.uid(), file.gid()),
            target: path.read_link().ok(),
        };
        Self { original: text_in(project).zip(path.metadata().ok()).map(original), amended: None }
    }

    pub fn original_entries(&self) -> Vec<Locked> {
        let parse = |original: &Original| lockfile::parse(original.text.trim_start_matches('\u{feff}')).ok();
        self.original.as_ref().and_then(parse).unwrap_or_default()
    }

    /// Writes [`Self::amended`], if the original can be put back afterwards with its owner.
    pub fn amend(&self, project: &Path) -> io::Result<()> {
        let (Some(original), Some(text)) = (&self.original, &self.amended) else { return Ok(()) };
        let backup: PathBuf = project.join(BACKUP_NAME);
        let may_copy: bool = [0, original.owner.0].contains(&sys::user::uid());
        std::fs::hard_link(project.join(FILE_NAME), &backup)
            .or_else(|error| if may_copy { original.write(&backup) } else { Err(error) })?;
        write(project, text)
    }

    pub fn writer(&self, project: &Path) -> Writer {
        match text_in(project) {
            None => Writer::Nobody,
            Some(text) if self.original.as_ref().is_some_and(|original| original.text == text) => Writer::Nobody,
            Some(text) if self.amended.as_ref() == Some(&text) => Writer::Wrapper,
            Some(_) => Writer::Client,
        }
    }

    /// Restores the original lock file, if the wrapper or the client has changed it.
    pub fn restore(&self, project: &Path) -> io::Result<()> {
        let path: PathBuf = project.join(FILE_NAME);
        match (self.writer(project), &self.original) {
            (Writer::Nobody, _) => Ok(()),
            _ if self.amended.is_some() && std::fs::rename(project.join(BACKUP_NAME), &path).is_ok() => Ok(()),
            (Writer::Wrapper, _) => Ok(()),
            (Writer::Client, None) => std::fs::remove_file(&path),
            (Writer::Client, Some(original)) => original.write(&path),
        }
    }
}

impl Original {
    fn write(&self, path: &Path) -> io::Result<()> {
        if let Some(target) = &self.target {
            return sys::files::set_link(path, target);
        }
        lockfile::replace(path, self.text.as_bytes(), Permissions::from_mode(self.mode & 0o777))?;
        let _only_root_may_give_it_away = std::os::unix::fs::lchown(path, Some(self.owner.0), Some(self.owner.1));
        Ok(())
    }
}

pub fn delete_backup(project: &Path) {
    let _there_is_seldom_one = std::fs::remove_file(project.join(BACKUP_NAME));
}
