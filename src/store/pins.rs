//! The packages that nothing may withdraw. Pins are no part of a generation, so a rollback keeps them.

use std::collections::BTreeSet;

use super::{Generation, Store, StoreError, StoreLock, read_json};
use crate::package::PackageId;
use crate::text;

const FILE: &str = "pins.json";

impl Store {
    pub fn pins(&self) -> Result<BTreeSet<PackageId>, StoreError> {
        read_json(self.root.join(FILE))
    }

    /// Lets `change` edit the pins, and saves them. The store's lock is held throughout, so no collection interferes.
    pub fn change_pins<T, E: From<StoreError>>(
        &self,
        change: impl FnOnce(&Generation, &mut BTreeSet<PackageId>) -> Result<T, E>,
    ) -> Result<T, E> {
        let lock: StoreLock = self.lock()?;
        let mut pins: BTreeSet<PackageId> = self.pins()?;
        let outcome: T = change(&*self.current()?, &mut pins)?;
        self.write_json(&lock, FILE, &pins)?;
        Ok(outcome)
    }

    pub fn require_unpinned<'a>(&self, ids: impl Iterator<Item = &'a PackageId>) -> Result<(), StoreError> {
        let pins: BTreeSet<PackageId> = self.pins()?;
        let packages: String = text::some_of(ids.filter(|id| pins.contains(*id)), 5);
        if packages.is_empty() { Ok(()) } else { Err(StoreError::Pinned { packages }) }
    }
}
