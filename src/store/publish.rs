//! Changing what the store holds: one lock, one new generation.
//!
//! The order is blobs durable, manifest durable, `current` renamed, its directory synced. A crash at
//! any point leaves the old generation or the new one.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use super::{Cause, Context, Existing, Generation, Outcome, StagedBlob, Store, StoreError, StoreLock};
use crate::package::digest::Digest;
use crate::package::{Origin, Package, PackageId};
use crate::sys;

/// A checked package, with those of its blobs that the store may lack.
#[derive(Clone)]
pub struct Candidate {
    pub package: Arc<Package>,
    pub blobs: Vec<StagedBlob>,
}

impl Store {
    /// Publishes the candidates as one generation, or none if nothing is new. Returns the current
    /// generation and an outcome for each. `known` is any generation, the later the cheaper.
    pub fn publish(
        &self,
        known: &Arc<Generation>,
        candidates: &[Candidate],
        existing: Existing,
        cause: Cause,
    ) -> Result<(Arc<Generation>, Vec<Outcome>), StoreError> {
        // Sync before taking the lock, since a gigabyte takes seconds. If nothing is new, skip both.
        let base: Arc<Generation> = self.advance(known)?;
        let (outcomes, fresh) = self.sift(&base, candidates, existing)?;
        if fresh.is_empty() {
            return Ok((base, outcomes));
        }
        let blobs: HashMap<Digest, &StagedBlob> = staged_blobs(&fresh);
        blobs.values().for_each(|blob| blob.start_write_back());
        blobs.values().try_for_each(|blob| blob.sync())?;

        let lock: StoreLock = self.lock()?;
        let base: Arc<Generation> = self.advance(&base)?;
        let (outcomes, fresh) = self.sift(&base, candidates, existing)?;
        if fresh.is_empty() {
            return Ok((base, outcomes));
        }
        let mut created: Vec<PathBuf> = Vec::new();
        let added: Vec<Arc<Package>> = fresh.iter().map(|candidate| as_stored(&candidate.package)).collect();
        let next =
            self.add_blobs(&fresh, &mut created).and_then(|()| self.commit(&lock, &base, added, Vec::new(), cause));
        // Delete the new blobs only if `current` is unchanged: a failure after its rename has still published them.
        if next.is_err() && self.current_number().is_ok_and(|number| number == base.number) {
            created.iter().for_each(|path| drop(std::fs::remove_file(path)));
        }
        Ok((next?, outcomes))
    }

    fn add_blobs(&self, fresh: &[Candidate], created: &mut Vec<PathBuf>) -> Result<(), StoreError> {
        let staged: HashMap<Digest, &StagedBlob> = staged_blobs(fresh);
        for blob in staged.values() {
            let path: PathBuf = self.blob_path(blob.digest);
            if !path.exists() {
                created.push(path.clone());
            }
            // Bytes that were just hashed replace any older copy, which may have been corrupted since.
            blob.sync()?;
            blob.place_at(&path)?;
        }
        for file in fresh.iter().flat_map(|candidate| &candidate.package.files) {
            if !staged.contains_key(&file.blob) {
                self.open_blob(file.blob, file.size)?;
            }
        }
        let blobs: PathBuf = self.root.join("blobs");
        sys::files::sync_directory(&blobs).context("sync", &blobs)
    }

    /// Withdraws the packages that `choose` picks from the current generation. Their blobs stay.
    pub fn withdraw<E: From<StoreError>>(
        &self,
        cause: Cause,
        choose: impl FnOnce(&Generation) -> Result<Vec<Arc<Package>>, E>,
    ) -> Result<(Arc<Generation>, Vec<Arc<Package>>), E> {
        let known: Arc<Generation> = self.current()?;
        let lock: StoreLock = self.lock()?;
        let base: Arc<Generation> = self.advance(&known)?;
        let chosen: Vec<Arc<Package>> = choose(&base)?;
        if chosen.is_empty() {
            return Ok((base, chosen));
        }
        self.require_unpinned(chosen.iter().map(|package| &package.id))?;
        let removed: Vec<PackageId> = chosen.iter().map(|package| package.id.clone()).collect();
        Ok((self.commit(&lock, &base, Vec::new(), removed, cause)?, chosen))
    }
}

/// Clears `is_checked`, which a manifest does not record, so that the package equals what a later reader loads.
fn as_stored(package: &Arc<Package>) -> Arc<Package> {
    let mut package: Arc<Package> = Arc::clone(package);
    if package.origin.is_checked || package.origin.is_from_guest {
        let origin: &mut Origin = &mut Arc::make_mut(&mut package).origin;
        (origin.is_checked, origin.is_from_guest) = (false, false);
    }
    package
}

fn staged_blobs(candidates: &[Candidate]) -> HashMap<Digest, &StagedBlob> {
    candidates.iter().flat_map(|candidate| &candidate.blobs).map(|blob| (blob.digest, blob)).collect()
}
