//! The project's lock file, before and after the client runs.
//!
//! Every write is one rename, and adds only hashes that the bare client would add. So wherever the wrapper
//! is killed, the file is whole and trusts no more than the client's own would.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::plan::Ready;
use crate::config::Client;
use crate::lockfile::{self, Locked};
use crate::sys;

/// A lock file as it was found.
struct Original {
    bytes: Vec<u8>,
    permissions: Permissions,
    /// Where it led, if it was a symlink.
    target: Option<PathBuf>,
}

pub struct Lock {
    path: PathBuf,
    client: Client,
    original: Option<Original>,
    /// The entries as they were found.
    pub entries: Vec<Locked>,
    /// What the wrapper wrote before the client ran.
    amended: Option<Vec<u8>>,
}

/// Adds a package's hashes to its entry. Returns whether any was missing.
pub fn add_hashes(entry: &mut Locked, ready: &Ready) -> bool {
    let missing: Vec<&String> = ready.supplied.hashes.iter().filter(|hash| !entry.hashes.contains(hash)).collect();
    if missing.is_empty() {
        return false;
    }
    entry.hashes.extend(missing.into_iter().cloned());
    // A client that installs a package drops these.
    entry.unknown_hashes.clear();
    true
}

pub fn entry_for<'a>(entries: &'a mut [Locked], ready: &Ready) -> Option<&'a mut Locked> {
    entries.iter_mut().find(|entry| entry.address == ready.address && entry.version == ready.version)
}

impl Lock {
    pub fn read(directory: &Path, client: Client) -> Result<Self> {
        let path: PathBuf = directory.join(lockfile::FILE_NAME);
        let mut lock = Self { path, client, original: None, entries: Vec::new(), amended: None };
        if let Ok(file) = lock.path.metadata() {
            lock.entries = lock.current_entries()?;
            let bytes: Vec<u8> = std::fs::read(&lock.path)?;
            lock.original =
                Some(Original { bytes, permissions: file.permissions(), target: lock.path.read_link().ok() });
        }
        Ok(lock)
    }

    pub fn current_entries(&self) -> Result<Vec<Locked>> {
        Ok(lockfile::read(self.path.clone())?.providers)
    }

    /// Adds the hashes of the locked packages, so that the client trusts the cache for them.
    pub fn amend(&mut self, ready: &[Ready]) -> Result<()> {
        let mut entries: Vec<Locked> = self.entries.clone();
        let mut has_changed: bool = false;
        for ready in ready.iter().filter(|ready| ready.is_locked) {
            has_changed |= entry_for(&mut entries, ready).is_some_and(|entry| add_hashes(entry, ready));
        }
        if has_changed {
            self.amended = Some(self.write(&entries)?);
        }
        Ok(())
    }

    pub fn is_amended(&self) -> bool {
        self.amended.is_some()
    }

    /// Whether the client has written the file.
    pub fn is_rewritten(&self) -> bool {
        let expected: Option<&Vec<u8>> =
            self.amended.as_ref().or(self.original.as_ref().map(|original| &original.bytes));
        std::fs::read(&self.path).ok().as_ref() != expected
    }

    /// Writes the file as the client does, which replaces a symlink and resets the mode. Returns the bytes.
    pub fn write(&self, entries: &[Locked]) -> Result<Vec<u8>> {
        let bytes: Vec<u8> = lockfile::render(self.client.program(), entries).into_bytes();
        lockfile::replace(&self.path, &bytes, Permissions::from_mode(0o644))
            .with_context(|| format!("cannot write {}", self.path.display()))?;
        Ok(bytes)
    }

    /// Puts back what was found, if the wrapper or the client has changed it.
    pub fn restore(&self) -> Result<()> {
        if !self.is_amended() && !self.is_rewritten() {
            return Ok(());
        }
        let outcome: io::Result<()> = match &self.original {
            None => std::fs::remove_file(&self.path),
            Some(Original { target: Some(target), .. }) => sys::files::set_link(&self.path, target),
            Some(Original { bytes, permissions, .. }) => lockfile::replace(&self.path, bytes, permissions.clone()),
        };
        outcome.with_context(|| format!("cannot put {} back as it was", self.path.display()))
    }
}
