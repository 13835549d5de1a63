//! Generations: numbered, immutable sets of packages.
//!
//! A manifest records one change. Now and then it also lists all the unchanged packages, so that loading reads a
//! bounded chain while the history as a whole grows only linearly with the number of packages.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::ops::Bound;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::identity::Stamp;
use super::replacement::Replacement;
use super::{Context, Store, StoreError, StoreLock};
use crate::package::digest::Digest;
use crate::package::{Package, PackageId};
use crate::sys;

/// By whom and why a generation was made.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cause {
    pub reason: String,
    pub program: String,
    pub uid: u32,
    pub pid: u32,
}

impl Cause {
    /// Returns a cause that names this process, and not a client, as the author of the change.
    pub fn command(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), program: "providerfs".to_owned(), uid: sys::user::uid(), pid: std::process::id() }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Manifest {
    pub number: u64,
    pub created: Timestamp,
    #[serde(flatten)]
    pub cause: Cause,
    pub added: Vec<Arc<Package>>,
    pub removed: Vec<PackageId>,
    /// The packages that this change left alone. If `None`, they come from the previous manifest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kept: Option<Vec<Arc<Package>>>,
    /// A random id. `parent` is the previous manifest's, so that two stores' manifests are never read as one history.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<String>,
    /// The stamp of the file that this manifest was read from.
    #[serde(skip)]
    pub(super) stamp: Option<Stamp>,
}

impl Manifest {
    /// Returns a manifest with a new random id and no changes.
    pub fn new(number: u64, cause: Cause) -> Self {
        let id: Option<String> = Some(format!("{:016x}", RandomState::new().hash_one(number)));
        let (added, removed, kept, parent, stamp) = Default::default();
        Self { number, created: Timestamp::now(), cause, added, removed, kept, id, parent, stamp }
    }

    /// Fills in `kept`, so that the manifest loads alone. `neighbour` is the generation before or after the change.
    pub fn list_the_rest(&mut self, neighbour: &Generation) {
        let mut kept: BTreeMap<PackageId, Arc<Package>> = neighbour.packages.clone();
        for id in self.added.iter().map(|package| &package.id).chain(&self.removed) {
            kept.remove(id);
        }
        self.kept = Some(kept.into_values().collect());
    }
}

/// The packages that the store held after one change. Generation 0 is the empty store, and has no manifest.
#[derive(Clone, Debug, Default)]
pub struct Generation {
    pub number: u64,
    pub packages: BTreeMap<PackageId, Arc<Package>>,
    /// Manifests since the last one with `kept`.
    chain: usize,
    /// The id and, below, the stamp of this generation's manifest.
    id: Option<String>,
    pub(super) stamp: Option<Stamp>,
    /// Caches [`Self::size`], which every status probe asks for.
    size: OnceLock<u64>,
}

impl Generation {
    pub(super) fn apply(&mut self, manifest: Manifest) {
        self.chain += 1;
        if let Some(kept) = manifest.kept {
            self.chain = 0;
            self.packages = kept.into_iter().map(|package| (package.id.clone(), package)).collect();
        }
        for id in &manifest.removed {
            self.packages.remove(id);
        }
        let added = manifest.added.into_iter().map(|package| (package.id.clone(), package));
        if self.packages.is_empty() {
            // Building a whole map is much faster than inserting into one.
            self.packages = added.collect();
        } else {
            self.packages.extend(added);
        }
        self.size = OnceLock::new();
        self.number = manifest.number;
        (self.id, self.stamp) = (manifest.id, manifest.stamp);
    }

    /// The packages that `other` lacks, or has in another form.
    pub fn not_in<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = &'a PackageId> {
        // Both maps are sorted, and neighbouring generations share most `Arc`s, so this seldom compares contents.
        let mut others = other.packages.iter().peekable();
        self.packages.iter().filter_map(move |(id, package)| {
            while others.next_if(|(other_id, same)| !Arc::ptr_eq(same, package) && *other_id < id).is_some() {}
            others.next_if(|(_, same)| Arc::ptr_eq(same, package) || *same == package).is_none().then_some(id)
        })
    }

    /// Returns the blob of every file, so a blob that several files share is repeated.
    pub fn blobs(&self) -> impl Iterator<Item = Digest> {
        self.packages.values().flat_map(|package| &package.files).map(|file| file.blob)
    }

    /// The total size of the generation's blobs, each counted once.
    pub fn size(&self) -> u64 {
        *self.size.get_or_init(|| {
            // The first 64 bits tell blobs apart well enough for a sum.
            let files = self.packages.values().flat_map(|package| &package.files);
            let mut blobs: Vec<(u64, u64)> = files.map(|file| (file.blob.prefix(), file.size)).collect();
            blobs.sort_unstable_by_key(|(prefix, _)| *prefix);
            blobs.dedup();
            blobs.iter().map(|(_, size)| size).sum()
        })
    }

    /// Returns the packages at any depth under `directory`, which must be above the level of packages.
    pub fn packages_under(&self, directory: &str) -> impl Iterator<Item = &Arc<Package>> {
        // '0' follows '/', so these two enclose exactly what lies under the directory.
        let (first, end): (String, String) = (format!("{directory}/"), format!("{directory}0"));
        let bounds = match directory {
            "" => (Bound::Unbounded, Bound::Unbounded),
            _ => (Bound::Included(first.as_str()), Bound::Excluded(end.as_str())),
        };
        self.packages.range::<str, _>(bounds).map(|(_, package)| package)
    }

    /// The names in a directory above packages, each with whether it is a directory itself.
    pub fn entries(&self, directory: &str) -> impl Iterator<Item = (&str, bool)> {
        let prefix: String = if directory.is_empty() { String::new() } else { format!("{directory}/") };
        let mut from: Bound<String> = Bound::Included(prefix.clone());
        std::iter::from_fn(move || {
            let (id, _) =
                self.packages.range::<str, _>((from.as_ref().map(String::as_str), Bound::Unbounded)).next()?;
            let rest: &str = id.path().strip_prefix(&prefix)?;
            if let Some((name, _)) = rest.split_once('/') {
                // '0' follows '/', so this skips exactly what lies under the name.
                from = Bound::Included(format!("{prefix}{name}0"));
                Some((name, true))
            } else {
                from = Bound::Excluded(id.path().to_owned());
                Some((rest, id.is_directory()))
            }
        })
    }
}

impl Store {
    pub(super) fn manifest_path(&self, number: u64) -> PathBuf {
        self.root.join(format!("generations/{number}.json"))
    }

    pub fn current_number(&self) -> Result<u64, StoreError> {
        let path: PathBuf = self.root.join("current");
        let (number, cause): (Option<u64>, &str) = match std::fs::read(&path).context("read", &path) {
            Err(error) if error.is_not_found() && self.root.join("format").exists() => (None, "it is missing"),
            bytes => (String::from_utf8_lossy(&bytes?).trim().parse().ok(), "it holds no generation number"),
        };
        number.ok_or_else(|| StoreError::Damaged { path, cause: cause.to_owned() })
    }

    pub(super) fn manifest(&self, number: u64) -> Result<Manifest, StoreError> {
        let path: PathBuf = self.manifest_path(number);
        // Take the stamp before reading, so that a change during the read is noticed later.
        let stamp: Option<Stamp> = path.metadata().ok().map(Stamp::from);
        let bytes: Vec<u8> = std::fs::read(&path).context("read", &path)?;
        // Validating the UTF-8 all at once is faster than leaving that to the parser.
        let parsed =
            str::from_utf8(&bytes).map_err(serde::de::Error::custom).and_then(serde_json::from_str::<Manifest>);
        let cause: String = match parsed {
            Ok(manifest) if manifest.number == number => {
                match manifest
                    .added
                    .iter()
                    .chain(manifest.kept.iter().flatten())
                    .try_for_each(|package| package.check_shape())
                {
                    Ok(()) => return Ok(Manifest { stamp, ..manifest }),
                    Err(flaw) => flaw.to_string(),
                }
            }
            Ok(manifest) => format!("it describes generation {}", manifest.number),
            Err(error) => error.to_string(),
        };
        Err(StoreError::Damaged { path, cause })
    }

    /// Builds generation `number` from `base`, an earlier one, reading no more manifests than it must.
    fn load(&self, base: &Generation, number: u64) -> Result<Generation, StoreError> {
        // Retry on a missing manifest. A collection may have deleted it meanwhile, but only after adding `kept` to the
        // oldest one that stays, so the next attempt stops there.
        for _ in 0..3 {
            match self.load_once(base, number) {
                Err(error) if error.is_not_found() => {}
                outcome => return outcome,
            }
        }
        self.load_once(base, number)
    }

    fn load_once(&self, base: &Generation, number: u64) -> Result<Generation, StoreError> {
        let mut chain: Vec<Manifest> = Vec::new();
        for number in (base.number + 1..=number).rev() {
            chain.push(self.manifest(number)?);
            if chain.last().is_some_and(|manifest| manifest.kept.is_some()) {
                break;
            }
        }
        let mut generation: Generation = base.clone();
        for manifest in chain.into_iter().rev() {
            let ids = manifest.parent.as_ref().zip(generation.id.as_ref()).filter(|_| manifest.kept.is_none());
            if ids.is_some_and(|(parent, id)| parent != id) {
                let cause: String = "it comes from another store than the manifest before it".to_owned();
                return Err(StoreError::Damaged { path: self.manifest_path(manifest.number), cause });
            }
            generation.apply(manifest);
        }
        Ok(generation)
    }

    pub fn current(&self) -> Result<Arc<Generation>, StoreError> {
        self.advance(&Arc::default())
    }

    /// The current generation, which is `known` itself if nothing has changed.
    pub fn advance(&self, known: &Arc<Generation>) -> Result<Arc<Generation>, StoreError> {
        loop {
            let number: u64 = self.current_number()?;
            // If the store has been restored or recreated, `known` is no ancestor, so load from scratch.
            let is_descendant: bool = number >= known.number && !self.has_rewritten(known);
            if is_descendant && number == known.number {
                return Ok(Arc::clone(known));
            }
            let empty: Generation = Generation::default();
            match self.load(if is_descendant { known } else { &empty }, number) {
                Err(error) if error.is_not_found() && self.current_number()? != number => {}
                Err(StoreError::Io { path, error, .. }) if error.kind() == io::ErrorKind::NotFound => {
                    return Err(StoreError::Damaged { path, cause: "it is missing".to_owned() });
                }
                outcome => return outcome.map(Arc::new),
            }
        }
    }

    pub fn generation(&self, number: u64) -> Result<Arc<Generation>, StoreError> {
        let current: u64 = self.current_number()?;
        // A manifest above `current` is what a killed publisher left.
        if number > current {
            return Err(StoreError::NoGeneration { number, current });
        }
        match self.load(&Generation::default(), number) {
            Err(error) if error.is_not_found() && number < current => Err(StoreError::Collected { number }),
            outcome => outcome.map(Arc::new),
        }
    }

    /// Loads a generation that the caller knows was once current. This works even if the file `current` is damaged.
    pub fn generation_once_current(&self, number: u64) -> Result<Arc<Generation>, StoreError> {
        self.load(&Generation::default(), number).map(Arc::new)
    }

    /// Whether generation `number` withdrew a package. Also true if its manifest cannot be read.
    pub fn may_have_withdrawn(&self, number: u64) -> bool {
        !self.manifest(number).is_ok_and(|manifest| manifest.removed.is_empty())
    }

    pub(super) fn begin_manifest<'a>(
        &self,
        lock: &'a StoreLock,
        manifest: &Manifest,
    ) -> Result<Replacement<'a>, StoreError> {
        let path: PathBuf = self.manifest_path(manifest.number);
        let bytes: Vec<u8> = serde_json::to_vec(manifest).map_err(io::Error::from).context("write", &path)?;
        Replacement::begin(lock, path, &bytes)
    }

    pub(super) fn make_current(&self, lock: &StoreLock, manifest: &Manifest) -> Result<(), StoreError> {
        let number: String = format!("{}\n", manifest.number);
        let described: Replacement = self.begin_manifest(lock, manifest)?;
        let current: Replacement = Replacement::begin(lock, self.root.join("current"), number.as_bytes())?;
        described.finish()?;
        current.finish()
    }

    /// Makes the next generation current, and deletes the shared copies of what it removes or replaces. `base`
    /// must be current, and the added blobs durable.
    pub(super) fn commit(
        &self,
        lock: &StoreLock,
        base: &Generation,
        added: Vec<Arc<Package>>,
        removed: Vec<PackageId>,
        cause: Cause,
    ) -> Result<Arc<Generation>, StoreError> {
        let replaced = added.iter().filter(|new| base.packages.get(&new.id).is_some_and(|old| old.h1 != new.h1));
        let gone: Vec<PackageId> = removed.iter().chain(replaced.map(|package| &package.id)).cloned().collect();
        let next: Arc<Generation> = self.commit_keeping_copies(lock, base, added, removed, cause)?;
        self.delete_copies(lock, &gone);
        Ok(next)
    }

    pub(super) fn commit_keeping_copies(
        &self,
        lock: &StoreLock,
        base: &Generation,
        added: Vec<Arc<Package>>,
        removed: Vec<PackageId>,
        cause: Cause,
    ) -> Result<Arc<Generation>, StoreError> {
        let mut manifest: Manifest =
            Manifest { added, removed, parent: base.id.clone(), ..Manifest::new(base.number + 1, cause) };
        // A removal never lists `kept`, because its manifest must fit on a full disk.
        if manifest.added.is_empty() {
            self.with_reserve(lock, || self.make_current(lock, &manifest))?;
        } else {
            if base.chain >= (base.packages.len() / 8).max(32) {
                manifest.list_the_rest(base);
            }
            self.make_current(lock, &manifest)?;
            self.set_reserve_aside(lock);
        }
        manifest.stamp = self.manifest_path(manifest.number).metadata().ok().map(Stamp::from);
        let mut next: Generation = base.clone();
        next.apply(manifest);
        Ok(Arc::new(next))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::package::Origin;

    fn package(path: &str) -> Arc<Package> {
        Arc::new(Package::new(path.parse().unwrap(), vec![], Default::default(), Origin::new("import", "test")))
    }

    #[test]
    fn every_generation_loads_as_it_was_made_across_checkpoints() {
        let scratch = tempfile::tempdir().unwrap();
        let store = Store::open(scratch.path()).unwrap();
        let lock = store.lock().unwrap();
        let mut history = vec![store.current().unwrap()];
        for step in 0..80 {
            let base = history.last().unwrap();
            let removed = base.packages.keys().take(usize::from(step % 3 == 2)).cloned().collect();
            let added = vec![package(&format!("h/n/t/{}.0.0/a_b", step % 50))];
            history.push(store.commit(&lock, base, added, removed, Cause::command("test")).unwrap());
        }
        assert!(history.last().unwrap().chain < 40);
        for made in &history {
            assert_eq!(store.generation(made.number).unwrap().packages, made.packages);
            assert_eq!(store.advance(made).unwrap().packages, history[80].packages);
        }
        assert!(matches!(store.generation(81), Err(StoreError::NoGeneration { .. })));
    }

    #[test]
    fn a_difference_has_what_is_missing_or_changed_and_no_equal_copy() {
        let [a, b, c, d, e] = ["a", "b", "c", "d", "e"].map(|name| package(&format!("h/n/{name}/1.0.0/a_b")));
        let of = |packages: &[&Arc<Package>]| Generation {
            packages: packages.iter().map(|package| (package.id.clone(), Arc::clone(package))).collect(),
            ..Default::default()
        };
        let (copy, changed) = (Arc::new((*c).clone()), Arc::new(Package { h1: "other".into(), ..(*d).clone() }));
        let (one, other) = (of(&[&a, &c, &d, &e]), of(&[&b, &copy, &changed, &e]));
        assert_eq!(one.not_in(&other).collect::<Vec<_>>(), [&a.id, &d.id]);
        assert_eq!(other.not_in(&one).collect::<Vec<_>>(), [&b.id, &d.id]);
    }

    #[test]
    fn entries_name_each_child_once() {
        let paths = [
            "h/n/t/1.0.0/a_b",
            "h/n/t/1.0.0/a_bc",
            "h/n/t/1.0.0-rc/a_b",
            "h/n/t/1.0.0/tflint-ruleset-x",
            "h/n/t2/1.0.0/a_b",
            "tflint-ruleset-y",
        ];
        let packages = paths.map(package).into_iter().map(|package| (package.id.clone(), package)).collect();
        let generation = Generation { packages, ..Default::default() };
        let entries = |directory| generation.entries(directory).collect::<Vec<_>>();
        assert_eq!(entries(""), [("h", true), ("tflint-ruleset-y", false)]);
        assert_eq!(entries("h/n/t"), [("1.0.0-rc", true), ("1.0.0", true)]);
        assert_eq!(entries("h/n/t/1.0.0"), [("a_b", true), ("a_bc", true), ("tflint-ruleset-x", false)]);
        assert_eq!(entries("h/n/t/1.0"), []);
    }
}
