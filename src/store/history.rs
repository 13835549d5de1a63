//! The generations before the current one: listing them, going back to one, and forgetting them.

use std::path::PathBuf;
use std::sync::Arc;

use super::generation::Manifest;
use super::{Cause, Context, Generation, Store, StoreError, StoreLock};
use crate::package::{Package, PackageId};
use crate::text;

impl Store {
    /// The numbers of the manifests on the disk, in order. Those above `current` are garbage.
    pub(super) fn manifest_numbers(&self) -> Result<Vec<u64>, StoreError> {
        let path: PathBuf = self.root.join("generations");
        let entries = std::fs::read_dir(&path).context("list", &path)?.flatten();
        let mut numbers: Vec<u64> =
            entries.filter_map(|entry| entry.file_name().to_str()?.strip_suffix(".json")?.parse().ok()).collect();
        numbers.sort_unstable();
        Ok(numbers)
    }

    /// At most `limit` changes, the latest first.
    pub fn history(&self, limit: usize) -> Result<Vec<Manifest>, StoreError> {
        let manifests = (1..=self.current_number()?).rev().take(limit).map(|number| self.manifest(number));
        manifests.take_while(|outcome| !outcome.as_ref().is_err_and(StoreError::is_not_found)).collect()
    }

    /// Makes a new generation with the packages of an earlier one, by default the one before the
    /// current. Returns the generations that were current before and after.
    pub fn roll_back(&self, number: Option<u64>) -> Result<(Arc<Generation>, Arc<Generation>), StoreError> {
        let mut known: Arc<Generation> = self.current()?;
        let number: u64 = number.unwrap_or(known.number.saturating_sub(1));
        let target: Arc<Generation> = self.generation(number)?;
        let mut sound: Vec<&PackageId> = Vec::new();
        loop {
            // Hashing takes seconds, so it happens outside the lock, for whatever is not checked yet.
            let returning: Vec<&Arc<Package>> =
                target.not_in(&known).filter_map(|id| target.packages.get(id)).collect();
            let unchecked = returning.iter().filter(|package| !sound.contains(&&package.id));
            let gone: Vec<&PackageId> =
                unchecked.filter(|package| !self.is_sound(package)).map(|package| &package.id).collect();
            if !gone.is_empty() {
                return Err(StoreError::Gone { number, packages: text::some_of(gone, 5) });
            }
            sound.extend(returning.iter().map(|package| &package.id));

            let lock: StoreLock = self.lock()?;
            let base: Arc<Generation> = self.advance(&known)?;
            let added: Vec<Arc<Package>> =
                target.not_in(&base).filter_map(|id| target.packages.get(id)).cloned().collect();
            let is_there = |package: &Package| package.files.iter().all(|file| self.blob_path(file.blob).exists());
            if added.iter().all(|package| sound.contains(&&package.id) && is_there(package)) {
                return Ok((Arc::clone(&base), self.restore(&lock, &base, &target, added)?));
            }
            sound.retain(|id| target.packages.get(*id).is_some_and(|package| is_there(package)));
            known = base;
        }
    }

    fn restore(
        &self,
        lock: &StoreLock,
        base: &Arc<Generation>,
        target: &Generation,
        added: Vec<Arc<Package>>,
    ) -> Result<Arc<Generation>, StoreError> {
        let removed: Vec<PackageId> =
            base.packages.keys().filter(|id| !target.packages.contains_key(*id)).cloned().collect();
        if added.is_empty() && removed.is_empty() {
            return Ok(Arc::clone(base));
        }
        let (rules, number) = (self.blocks()?, target.number);
        let allowed = added.iter().try_for_each(|package| rules.check(&package.id));
        allowed.map_err(|blocked| StoreError::Blocked { number, blocked })?;
        let is_replacement = |new: &&Arc<Package>| base.packages.get(&new.id).is_some_and(|old| old.files != new.files);
        self.require_unpinned(removed.iter().chain(added.iter().filter(is_replacement).map(|package| &package.id)))?;
        // Record a use, so that the restored packages are not the first to be collected.
        added.iter().for_each(|package| drop(self.record_use(&package.id, None)));
        self.commit(lock, base, added, removed, Cause::command(format!("rollback to {}", target.number)))
    }

    /// Deletes the manifests before `oldest`, after rewriting `oldest` with `kept` so that it loads without them.
    pub(super) fn forget_before(&self, lock: &StoreLock, oldest: u64) -> Result<(), StoreError> {
        let mut manifest: Manifest = self.manifest(oldest)?;
        if manifest.kept.is_none() {
            manifest.list_the_rest(&*self.generation(oldest)?);
            self.begin_manifest(lock, &manifest)?.finish()?;
        }
        // Delete the latest first, so that whatever a crash leaves can still be loaded.
        for number in self.manifest_numbers()?.into_iter().rev().filter(|number| *number < oldest) {
            let path: PathBuf = self.manifest_path(number);
            std::fs::remove_file(&path).context("delete", &path)?;
        }
        Ok(())
    }
}
