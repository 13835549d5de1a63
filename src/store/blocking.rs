//! The releases that may not be in the store. Like pins, the rules are no part of a generation, so a rollback keeps them.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Cause, Context, Generation, Store, StoreError, StoreLock, replace_file};
use crate::package::blocks::{Rule, Rules};
use crate::package::{Package, PackageId};

const FILE: &str = "blocks.json";

impl Store {
    /// The rules that the store at this path holds. This makes no store.
    pub fn rules_at(root: &Path) -> Result<Vec<Rule>, StoreError> {
        let path: PathBuf = root.join(FILE);
        match std::fs::read(&path).context("read", &path) {
            Err(error) if error.is_not_found() => Ok(Vec::new()),
            bytes => {
                serde_json::from_slice(&bytes?).map_err(|error| StoreError::Damaged { path, cause: error.to_string() })
            }
        }
    }

    /// The store's own rules, and those from outside.
    pub fn blocks(&self) -> Result<Rules, StoreError> {
        let mut all: Rules = self.outside_rules();
        all.add(Self::rules_at(&self.root)?);
        Ok(all)
    }

    pub fn outside_rules(&self) -> Rules {
        self.outside_rules.lock().clone()
    }

    /// Has this process, through every clone of this value, obey a block file too.
    pub fn obey(&self, rules: Rules) {
        *self.outside_rules.lock() = rules;
    }

    /// Changes the store's own rules. Call [`Self::withdraw_blocked`] afterwards.
    pub fn change_blocks<T>(&self, change: impl FnOnce(&mut Vec<Rule>) -> T) -> Result<T, StoreError> {
        let lock: StoreLock = self.lock()?;
        let mut rules: Vec<Rule> = Self::rules_at(&self.root)?;
        let outcome: T = change(&mut rules);
        let path: PathBuf = self.root.join(FILE);
        let bytes: Vec<u8> = serde_json::to_vec(&rules).map_err(io::Error::from).context("write", &path)?;
        self.with_reserve(&lock, || replace_file(&lock, &path, &bytes))?;
        Ok(outcome)
    }

    /// Withdraws every blocked package, pinned or not.
    pub fn withdraw_blocked(&self) -> Result<Vec<Arc<Package>>, StoreError> {
        let rules: Rules = self.blocks()?;
        if rules.rules.is_empty() {
            return Ok(Vec::new());
        }
        self.withdraw_all("block", |package| rules.check(&package.id).is_err())
    }

    /// The same for the packages that a shared mount may not show.
    pub fn withdraw_private(&self) -> Result<Vec<Arc<Package>>, StoreError> {
        self.withdraw_all("keep private packages out of a shared mount", |package| package.origin.is_private)
    }

    /// It takes the lock only if there is such a package.
    fn withdraw_all(&self, reason: &str, is_due: impl Fn(&Package) -> bool) -> Result<Vec<Arc<Package>>, StoreError> {
        let due = |generation: &Generation| -> Vec<Arc<Package>> {
            generation.packages.values().filter(|package| is_due(package)).cloned().collect()
        };
        if due(&*self.current()?).is_empty() {
            return Ok(Vec::new());
        }
        let lock: StoreLock = self.lock()?;
        let base: Arc<Generation> = self.current()?;
        let packages: Vec<Arc<Package>> = due(&base);
        if !packages.is_empty() {
            let ids: Vec<PackageId> = packages.iter().map(|package| package.id.clone()).collect();
            self.commit(&lock, &base, Vec::new(), ids, Cause::command(reason))?;
        }
        Ok(packages)
    }
}
