//! Changing what the store holds: one lock, one new generation.
//!
//! The order is blobs durable, manifest durable, `current` renamed, its directory synced. A crash at
//! any point leaves the old generation or the new one.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use super::{Cause, Context, Generation, StagedBlob, Store, StoreError, StoreLock};
use crate::digest::Digest;
use crate::package::{Package, PackageId};
use crate::sys;

/// A checked package, with those of its blobs that the store may lack.
#[derive(Clone)]
pub struct Candidate {
    pub package: Arc<Package>,
    pub blobs: Vec<StagedBlob>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Added,
    Replaced,
    /// The store has the same contents already.
    Present,
    /// The store has other contents under this name, in the way described, and keeps them.
    Conflict(String),
}

/// What to do when the store has a package of the same name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Existing {
    Keep,
    /// Keep it, but if the contents agree, record the candidate's zip hashes and origin.
    Annotate,
    Replace,
}

fn judge(old: Option<&Arc<Package>>, package: &Package, existing: Existing) -> Outcome {
    match old.map(|old| old.difference(package)) {
        None => Outcome::Added,
        Some(_) if existing == Existing::Replace => Outcome::Replaced,
        Some(None) => Outcome::Present,
        Some(Some(difference)) => Outcome::Conflict(difference),
    }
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
        // Syncing a gigabyte takes seconds, so it happens before the lock. A rewrite needs neither.
        let base: Arc<Generation> = self.advance(known)?;
        let (outcomes, fresh) = sift(&base, candidates, existing);
        if fresh.is_empty() {
            return Ok((base, outcomes));
        }
        blobs_of(&fresh).values().try_for_each(|blob| blob.sync())?;

        let lock: StoreLock = self.lock()?;
        let base: Arc<Generation> = self.advance(&base)?;
        let (outcomes, fresh) = sift(&base, candidates, existing);
        if fresh.is_empty() {
            return Ok((base, outcomes));
        }
        let mut created: Vec<PathBuf> = Vec::new();
        let added: Vec<Arc<Package>> = fresh.iter().map(|candidate| Arc::clone(&candidate.package)).collect();
        let next =
            self.add_blobs(&fresh, &mut created).and_then(|()| self.commit(&lock, &base, added, Vec::new(), cause));
        // A failure after the rename has published the generation all the same.
        if next.is_err() && self.current_number().is_ok_and(|number| number == base.number) {
            created.iter().for_each(|path| drop(std::fs::remove_file(path)));
        }
        Ok((next?, outcomes))
    }

    fn add_blobs(&self, fresh: &[Candidate], created: &mut Vec<PathBuf>) -> Result<(), StoreError> {
        let staged: HashMap<Digest, &StagedBlob> = blobs_of(fresh);
        for blob in staged.values() {
            let path: PathBuf = self.blob_path(blob.digest);
            if !path.exists() {
                created.push(path.clone());
            }
            // Bytes that were just hashed replace any older copy, which may have rotted since.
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

/// Judges each candidate, and picks those that change something. Of two with one name, the first wins.
fn sift(base: &Generation, candidates: &[Candidate], existing: Existing) -> (Vec<Outcome>, Vec<Candidate>) {
    let mut fresh: BTreeMap<&PackageId, Candidate> = BTreeMap::new();
    let mut outcomes: Vec<Outcome> = Vec::with_capacity(candidates.len());
    for candidate in candidates {
        let new: &Package = &candidate.package;
        let old: Option<&Arc<Package>> = base.packages.get(&new.id);
        let outcome: Outcome = match fresh.get(&new.id) {
            Some(first) => judge(Some(&first.package), new, Existing::Keep),
            None => judge(old, new, existing),
        };
        match (&outcome, old) {
            (Outcome::Added | Outcome::Replaced, _) => drop(fresh.insert(&new.id, candidate.clone())),
            (Outcome::Present, Some(old)) if existing == Existing::Annotate && tells_more(new, old) => {
                let Package { files, directories, added, .. } = Package::clone(old);
                let mut package = Package { files, directories, added, ..new.clone() };
                if !new.origin.is_fetch() && is_same_download(new, old) {
                    package.origin.uids.extend(&old.origin.uids);
                }
                fresh.insert(&new.id, Candidate { package: Arc::new(package), blobs: Vec::new() });
            }
            _ => {}
        }
        outcomes.push(outcome);
    }
    (outcomes, fresh.into_values().collect())
}

/// Whether to record the zip and the origin of `new` for `old`, which has the same files. Another
/// user's word never replaces what the owner has checked.
fn tells_more(new: &Package, old: &Package) -> bool {
    if new.zh.is_none() {
        return false;
    }
    match (new.origin.is_fetch(), old.origin.is_fetch()) {
        (true, false) => true,
        (false, true) => old.zh.is_none(),
        (true, true) => !is_same_download(new, old) || new.checksums != old.checksums,
        (false, false) => !is_same_download(new, old) || !new.origin.uids.is_subset(&old.origin.uids),
    }
}

fn is_same_download(new: &Package, old: &Package) -> bool {
    new.zh == old.zh && new.origin.source == old.origin.source
}

fn blobs_of(candidates: &[Candidate]) -> HashMap<Digest, &StagedBlob> {
    candidates.iter().flat_map(|candidate| &candidate.blobs).map(|blob| (blob.digest, blob)).collect()
}
