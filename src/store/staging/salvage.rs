//! Taking over what an earlier server of the same mount has staged.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::{Area, Spool, Spooled, Staging};
use crate::store::{Context, StoreError};

pub struct Salvage<'a> {
    staging: &'a Staging,
    areas: HashMap<String, Arc<Area>>,
    spools: HashMap<PathBuf, Arc<Spool>>,
}

impl Staging {
    /// Begins taking over an earlier server's spools. Stage nothing new until [`Salvage::finish`] has run.
    pub fn salvage(&self) -> Salvage<'_> {
        Salvage { staging: self, areas: HashMap::new(), spools: HashMap::new() }
    }
}

impl Salvage<'_> {
    /// Takes over the spool with this [`Spooled::name`]. Later writers of `key` share it.
    pub fn take(&mut self, name: &str, key: &str) -> Result<Spooled, StoreError> {
        let path: PathBuf = self.staging.store.root.join("staging").join(name);
        if let Some(spool) = self.spools.get(&path) {
            return Ok(Spooled(Arc::clone(spool)));
        }
        let spool: Arc<Spool> = self.reopen(name, &path).context("take over", &path)?;
        self.staging.shared.lock().insert(key.to_owned(), Arc::downgrade(&spool));
        self.spools.insert(path, Arc::clone(&spool));
        Ok(Spooled(spool))
    }

    fn reopen(&mut self, name: &str, path: &Path) -> io::Result<Arc<Spool>> {
        let (area, number): (&str, &str) = name.split_once('/').ok_or(io::ErrorKind::InvalidInput)?;
        let area: Arc<Area> = self.area(area)?;
        area.names.fetch_max(number.parse::<u64>().map_err(io::Error::other)? + 1, Ordering::Relaxed);
        Spool::reopen(path, area)
    }

    fn area(&mut self, name: &str) -> io::Result<Arc<Area>> {
        if let Some(area) = self.areas.get(name) {
            return Ok(Arc::clone(area));
        }
        let path: PathBuf = self.staging.store.root.join("staging").join(name);
        let lock: File = File::open(&path)?;
        lock.lock()?;
        let area = Arc::new(Area { _lease: self.staging.lease(&path), path, lock, names: AtomicU64::new(0) });
        *self.staging.area.lock() = Arc::downgrade(&area);
        self.areas.insert(name.to_owned(), Arc::clone(&area));
        Ok(area)
    }

    /// Deletes the files that were not taken over from the reopened areas.
    pub fn finish(self) {
        let entries = self.areas.values().flat_map(|area| area.path.read_dir()).flatten().flatten();
        for path in entries.map(|entry| entry.path()).filter(|path| !self.spools.contains_key(path)) {
            let _ = std::fs::remove_file(path);
        }
    }
}
