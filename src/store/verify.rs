//! Finding and withdrawing packages whose bytes are no longer what their hashes say.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io;
use std::sync::Arc;

use super::generation::Manifest;
use super::{Cause, Check, Generation, Store, StoreError, StoreLock};
use crate::package::digest::Digest;
use crate::package::{Package, PackageId};
use crate::text::progress::Progress;

pub struct Verdict {
    pub generation: Arc<Generation>,
    /// The number and the bytes of the blobs that were hashed.
    pub checked: (usize, u64),
    /// The damaged blobs, each with a description of the damage.
    pub blobs: BTreeMap<Digest, String>,
    /// The current packages that are damaged, each with a description.
    pub packages: Vec<(Arc<Package>, String)>,
    /// The intact packages whose shared copies are damaged, each with a description.
    pub copies: Vec<(Arc<Package>, String)>,
    /// The errors from manifests that cannot be read. Only a rollback would need those manifests.
    pub history: Vec<StoreError>,
}

impl Store {
    /// Hashes a blob, and returns what is wrong with it, if anything.
    pub(super) fn examine(&self, blob: Digest, advance: impl Fn(u64)) -> Option<String> {
        match File::open(self.blob_path(blob)).and_then(|file| Digest::of_reader(file, advance)) {
            Ok(found) => (found != blob).then(|| "has other bytes than its hash says".to_owned()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Some("is missing".to_owned()),
            Err(error) => Some(format!("cannot be read: {error}")),
        }
    }

    pub fn is_sound(&self, package: &Package) -> bool {
        package.files.iter().all(|file| self.examine(file.blob, |_| {}).is_none())
    }

    /// Hashes every blob and every shared copy. It takes no lock.
    pub fn verify(&self, progress: &dyn Progress) -> Result<Verdict, StoreError> {
        let known: Arc<Generation> = self.current()?;
        let sizes: HashMap<Digest, u64> = self.blobs()?;
        let all: BTreeSet<Digest> = sizes.keys().copied().chain(known.blobs()).collect();
        let task = progress.begin("verifying", sizes.values().sum());
        let mut blobs: BTreeMap<Digest, String> =
            all.into_iter().filter_map(|blob| Some((blob, self.examine(blob, |bytes| task.advance(bytes))?))).collect();

        // Check the faulty blobs again: a collection may have deleted one meanwhile, or an install restored it.
        let generation: Arc<Generation> = self.advance(&known)?;
        let needed: BTreeSet<Digest> = generation.blobs().collect();
        blobs.retain(|blob, _| {
            (needed.contains(blob) || self.blob_path(*blob).exists()) && self.examine(*blob, |_| {}).is_some()
        });
        let damage = |package: &Arc<Package>| Some((Arc::clone(package), self.damage(package, &blobs)?));
        let packages: Vec<(Arc<Package>, String)> = generation.packages.values().filter_map(damage).collect();
        let sound = generation.packages.values().filter(|package| self.damage(package, &blobs).is_none());
        let copies: Vec<(Arc<Package>, String)> =
            sound.filter_map(|one| Some((Arc::clone(one), self.copy_damage(one, Check::Thorough)?))).collect();
        let numbers = self.manifest_numbers()?.into_iter().filter(|number| *number <= generation.number);
        let history = numbers.filter_map(|number| self.manifest(number).err()).filter(|error| !error.is_not_found());
        Ok(Verdict {
            checked: (sizes.len(), sizes.values().sum()),
            blobs,
            packages,
            copies,
            history: history.collect(),
            generation,
        })
    }

    fn damage(&self, package: &Package, blobs: &BTreeMap<Digest, String>) -> Option<String> {
        let in_file = package.files.iter().find_map(|file| {
            let has_other_size = || self.blob_path(file.blob).metadata().is_ok_and(|blob| blob.len() != file.size);
            let fault: &str =
                blobs.get(&file.blob).map(String::as_str).or_else(|| has_other_size().then_some("has another size"))?;
            Some(format!("{:?} {fault}", package.id.file_name(&file.path)))
        });
        in_file.or_else(|| (package.h1 != package.computed_h1()).then(|| "its h1: is not that of its files".to_owned()))
    }

    /// If the current generation is damaged, rebuilds it from the readable manifests and returns true. The new
    /// generation is numbered above all others, so that no manifest is overwritten.
    pub fn repair_current(&self) -> Result<bool, StoreError> {
        let lock: StoreLock = self.lock()?;
        match self.current() {
            Err(error) if error.is_damage() => {}
            outcome => return outcome.map(|_| false),
        }
        let (numbers, named): (Vec<u64>, Option<u64>) = (self.manifest_numbers()?, self.current_number().ok());
        let mut rebuilt: Generation = Generation::default();
        for number in numbers.iter().filter(|number| named.is_none_or(|named| **number <= named)) {
            match self.manifest(*number) {
                Err(error) if error.is_damage() => {}
                manifest => rebuilt.apply(manifest?),
            }
        }
        let number: u64 = numbers.last().copied().max(named).unwrap_or(0).saturating_add(1);
        let kept: Option<Vec<Arc<Package>>> = Some(rebuilt.packages.into_values().collect());
        let manifest: Manifest = Manifest { kept, ..Manifest::new(number, Cause::command("verify --repair")) };
        self.with_reserve(&lock, || self.make_current(&lock, &manifest))?;
        self.notify_mounts();
        Ok(true)
    }

    /// Withdraws the damaged packages, pinned or not, and deletes the damaged blobs that are not open.
    pub fn repair(&self, verdict: &Verdict) -> Result<Vec<Arc<Package>>, StoreError> {
        let lock: StoreLock = self.lock()?;
        let mut base: Arc<Generation> = self.advance(&verdict.generation)?;
        let mut blobs: BTreeMap<Digest, String> = verdict.blobs.clone();
        // Hash again only if there is a new generation, since nothing else can have replaced a damaged blob.
        if base.number != verdict.generation.number {
            blobs.retain(|blob, _| self.examine(*blob, |_| {}).is_some());
        }
        let damaged: Vec<Arc<Package>> =
            base.packages.values().filter(|package| self.damage(package, &blobs).is_some()).cloned().collect();
        if !damaged.is_empty() {
            let ids: Vec<PackageId> = damaged.iter().map(|package| package.id.clone()).collect();
            base = self.commit(&lock, &base, Vec::new(), ids, Cause::command("verify --repair"))?;
            self.notify_mounts();
        }
        for blob in blobs.keys() {
            if !self.delete_idle_blob(&lock, *blob)? {
                tracing::warn!(
                    "the damaged blob {blob} stays while it is open, but is not served anew; repair again later"
                );
            }
        }
        let is_unreadable = |number: &u64| *number < base.number && self.manifest(*number).is_err();
        if !verdict.history.is_empty() && self.manifest_numbers()?.iter().any(is_unreadable) {
            let last: u64 = self.manifest_numbers()?.into_iter().filter(is_unreadable).max().unwrap_or(0);
            let oldest: Option<u64> = (last + 1..=base.number).find(|number| self.generation(*number).is_ok());
            let leases = self.leases()?;
            let is_mounted = |number: u64| Some(number) < oldest && leases.generation_is_held(number).unwrap_or(true);
            if self.manifest_numbers()?.into_iter().any(is_mounted) {
                tracing::warn!("the damaged history stays while an earlier generation is mounted; repair again later");
            } else if let Some(oldest) = oldest {
                self.forget_before(&lock, oldest)?;
            }
        }
        Ok(damaged)
    }
}
