//! The packages that nothing may withdraw. Pins are no part of a generation, so a rollback keeps them.

use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;

use super::{Context, Generation, Store, StoreError, StoreLock, replace_file};
use crate::package::PackageId;
use crate::text;

impl Store {
    pub fn pins(&self) -> Result<BTreeSet<PackageId>, StoreError> {
        let path: PathBuf = self.root.join("pins.json");
        match std::fs::read(&path).context("read", &path) {
            Err(error) if error.is_not_found() => Ok(BTreeSet::new()),
            bytes => {
                serde_json::from_slice(&bytes?).map_err(|error| StoreError::Damaged { path, cause: error.to_string() })
            }
        }
    }

    /// Lets `change` edit the pins, and saves them. The store's lock is held throughout, so no collection interferes.
    pub fn change_pins<T, E: From<StoreError>>(
        &self,
        change: impl FnOnce(&Generation, &mut BTreeSet<PackageId>) -> Result<T, E>,
    ) -> Result<T, E> {
        let lock: StoreLock = self.lock()?;
        let mut pins: BTreeSet<PackageId> = self.pins()?;
        let outcome: T = change(&*self.current()?, &mut pins)?;
        let path: PathBuf = self.root.join("pins.json");
        let bytes: Vec<u8> = serde_json::to_vec(&pins).map_err(io::Error::from).context("write", &path)?;
        self.with_reserve(&lock, || replace_file(&lock, &path, &bytes))?;
        Ok(outcome)
    }

    pub fn require_unpinned<'a>(&self, ids: impl Iterator<Item = &'a PackageId>) -> Result<(), StoreError> {
        let pins: BTreeSet<PackageId> = self.pins()?;
        let packages: String = text::some_of(ids.filter(|id| pins.contains(*id)), 5);
        if packages.is_empty() { Ok(()) } else { Err(StoreError::Pinned { packages }) }
    }
}
