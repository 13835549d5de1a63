//! The store's block rules. Like pins, they are not part of a generation, so a rollback keeps them. A copy lies beside
//! the store, so that deleting the store does not let a blocked release back in.

use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Cause, Generation, Store, StoreError, StoreLock, read_json};
use crate::package::blocks::{Rule, Rules};
use crate::package::{Package, PackageId};
use crate::sys;

const FILE: &str = "blocks.json";

/// The path of the copy of a store's rules: `STORE.blocks.json`.
fn copy_path(root: &Path) -> PathBuf {
    sys::files::resolve(root).unwrap_or_else(|_| root.to_owned()).with_added_extension(FILE)
}

fn write_copy(path: &Path, rules: &[Rule]) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    file.write_all(&serde_json::to_vec(rules)?).and_then(|()| file.as_file().sync_all())?;
    Ok(file.persist(path).map(drop)?)
}

impl Store {
    /// Returns the rules that the store at `root` holds, or held when it was deleted. Never creates a store.
    pub fn rules_at(root: &Path) -> Result<Vec<Rule>, StoreError> {
        let mut path: PathBuf = root.join(FILE);
        // Trust only a copy that this user owns: the store's parent may be writable by others, as /var/tmp is.
        let is_own = |copy: &PathBuf| copy.symlink_metadata().is_ok_and(|file| file.uid() == sys::user::uid());
        if path.try_exists().is_ok_and(|exists| !exists) {
            path = Some(copy_path(root)).filter(is_own).unwrap_or(path);
        }
        read_json(path)
    }

    /// Returns the store's own rules, together with the block files' rules that were passed to [`Self::obey`].
    pub fn blocks(&self) -> Result<Rules, StoreError> {
        let mut all: Rules = self.outside_rules();
        all.add(Self::rules_at(&self.root)?);
        Ok(all)
    }

    pub fn outside_rules(&self) -> Rules {
        self.outside_rules.lock().clone()
    }

    /// Sets the block files' rules that this value and all its clones apply, on top of the store's own.
    pub fn obey(&self, rules: Rules) {
        *self.outside_rules.lock() = rules;
    }

    /// Changes the store's own rules. Call [`Self::withdraw_blocked`] afterwards.
    pub fn change_blocks<T>(&self, change: impl FnOnce(&mut Vec<Rule>) -> T) -> Result<T, StoreError> {
        let lock: StoreLock = self.lock()?;
        let mut rules: Vec<Rule> = Self::rules_at(&self.root)?;
        let outcome: T = change(&mut rules);
        self.write_json(&lock, FILE, &rules)?;
        let copy: PathBuf = copy_path(&self.root);
        // An outdated copy must not stay if the new one cannot be written.
        let _there_may_be_none = std::fs::remove_file(&copy);
        if let Some(Err(error)) = (!rules.is_empty()).then(|| write_copy(&copy, &rules)) {
            tracing::warn!(
                "cannot write {}: {error}; the rules will go if the store is deleted, unless they are in a block file too",
                copy.display()
            );
        }
        Ok(outcome)
    }

    /// Withdraws and returns every blocked package, pinned or not. Takes the store's lock only if one is blocked.
    pub fn withdraw_blocked(&self) -> Result<Vec<Arc<Package>>, StoreError> {
        let rules: Rules = self.blocks()?;
        if rules.rules.is_empty() {
            return Ok(Vec::new());
        }
        let due = |generation: &Generation| -> Vec<Arc<Package>> {
            generation.packages.values().filter(|package| rules.check(&package.id).is_err()).cloned().collect()
        };
        if due(&*self.current()?).is_empty() {
            return Ok(Vec::new());
        }
        let lock: StoreLock = self.lock()?;
        let base: Arc<Generation> = self.current()?;
        let packages: Vec<Arc<Package>> = due(&base);
        if !packages.is_empty() {
            let ids: Vec<PackageId> = packages.iter().map(|package| package.id.clone()).collect();
            self.commit(&lock, &base, Vec::new(), ids, Cause::command("block"))?;
        }
        Ok(packages)
    }
}
