//! Plans what a collection will delete, without changing anything.
//!
//! Blobs that only history needs go before any current package or git mirror, and all go least recently used first.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::Limits;
use crate::package::digest::Digest;
use crate::package::{Package, PackageId};
use crate::store::git_mirrors::GitMirror;
use crate::store::{Generation, Leases, Store, StoreError};

/// Why a package or a blob may not be collected. In `collect.rs`, `shortfall` words each of these, and the collection checks
/// `Open` and `Recent` once more after it has withdrawn its packages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Hold {
    Pinned,
    Open,
    Mounted,
    Locked,
    Recent,
}

/// Something that a limit would have taken, but that has to stay.
pub struct Held {
    pub reason: Hold,
    /// A package's path or a git mirror's URL. `None` for a blob of no current package.
    pub path: Option<String>,
    /// What a message calls it.
    pub name: String,
    pub size: u64,
}

#[derive(Default)]
pub struct CollectionPlan {
    pub sizes: HashMap<Digest, u64>,
    /// The size of each shared copy.
    pub copies: BTreeMap<PackageId, u64>,
    pub withdrawn: Vec<Arc<Package>>,
    pub blobs: Vec<Digest>,
    pub doomed_copies: Vec<PackageId>,
    /// The oldest generation to keep. `forgotten` counts those before it.
    pub oldest: u64,
    pub forgotten: usize,
    pub held: Vec<Held>,
    /// The bytes of all git mirrors.
    pub mirrors_size: u64,
    /// The git mirrors that go, each with its name and size.
    pub doomed_mirrors: Vec<(GitMirror, String, u64)>,
    /// The bytes that would be left.
    size: u64,
}

impl CollectionPlan {
    fn take(&mut self, blob: Digest) {
        if let Some(size) = self.sizes.get(&blob) {
            self.size -= size;
            self.blobs.push(blob);
        }
    }

    fn take_copy(&mut self, id: &PackageId) {
        if let Some(size) = self.copies.get(id) {
            self.size -= size;
            self.doomed_copies.push(id.clone());
        }
    }

    /// Judges the git mirrors that have been idle for at least `least`. `mirrors` has the most idle last.
    fn take_mirrors(&mut self, mirrors: &mut Vec<(Duration, u64, GitMirror)>, least: Duration, limits: &Limits) {
        while let Some((idle, size, mirror)) = mirrors.pop_if(|(idle, ..)| *idle >= least) {
            match self.must_go(idle, limits).then(|| mirror.name()) {
                Some(name) if idle < limits.min_idle => {
                    self.held.push(Held { reason: Hold::Recent, path: Some(name.clone()), name, size });
                }
                Some(name) => {
                    self.size -= size;
                    self.doomed_mirrors.push((mirror, name, size));
                }
                None => {}
            }
        }
    }

    /// The rules that make something go. They judge packages, git mirrors and the blobs that only history has.
    fn must_go(&self, idle: Duration, limits: &Limits) -> bool {
        limits.max_size.is_some_and(|most| self.size > most) || limits.older_than.is_some_and(|most| idle > most)
    }
}

impl Store {
    /// Returns the time since the package was added or last used, whichever is later.
    pub fn idle_time(&self, package: &Package) -> Duration {
        // If the usage record cannot be read, assume that the package has just been used.
        if self.use_path(&package.id).try_exists().is_err() {
            return Duration::ZERO;
        }
        let since: Timestamp = self.last_use(package).map_or(package.added, |used| used.max(package.added));
        Timestamp::now().duration_since(since).try_into().unwrap_or_default()
    }

    pub(super) fn plan(
        &self,
        base: &Generation,
        leases: &Leases,
        limits: &Limits,
    ) -> Result<CollectionPlan, StoreError> {
        let sizes: HashMap<Digest, u64> = self.blobs()?;
        let copies: BTreeMap<PackageId, u64> = self.copies();
        let running: BTreeSet<PackageId> = self.running_copies();
        let is_stale = |id: &&PackageId| !base.packages.contains_key(*id) && !running.contains(*id);
        let stale: Vec<PackageId> = copies.keys().filter(is_stale).cloned().collect();
        let mut mirrors: Vec<(Duration, u64, GitMirror)> =
            self.git_mirrors().into_iter().map(|mirror| (mirror.idle_time(), mirror.size(), mirror)).collect();
        mirrors.sort_by_key(|(idle, ..)| *idle);
        let mirrors_size: u64 = mirrors.iter().map(|(_, size, _)| size).sum();
        let mut plan: CollectionPlan = CollectionPlan {
            size: sizes.values().chain(copies.values()).sum::<u64>() + mirrors_size,
            mirrors_size,
            sizes,
            copies,
            ..CollectionPlan::default()
        };
        stale.iter().for_each(|id| plan.take_copy(id));
        let numbers: Vec<u64> = self.manifest_numbers()?.into_iter().filter(|number| *number <= base.number).collect();
        let mut mounted: Vec<Arc<Generation>> = Vec::new();
        for number in &numbers {
            if leases.generation_is_held(*number)? {
                mounted.push(self.generation(*number)?);
            }
        }
        let first_wanted: u64 = (base.number + 1).saturating_sub(limits.generations.max(1));
        // A killed collection can leave a gap in the manifests. Forget every generation before that gap.
        let unbroken = numbers.iter().rev().zip((1..=base.number).rev()).take_while(|(have, want)| **have == *want);
        plan.oldest = unbroken.last().map_or(0, |(number, _)| *number).max(first_wanted);
        plan.oldest = mounted.iter().map(|generation| generation.number).fold(plan.oldest, u64::min);
        plan.forgotten = numbers.iter().filter(|number| **number < plan.oldest).count();

        let fixed: HashSet<Digest> = mounted.iter().flat_map(|generation| generation.blobs()).collect();
        let mut users: HashMap<Digest, usize> = HashMap::new();
        base.blobs().for_each(|blob| *users.entry(blob).or_default() += 1);
        let spare: Vec<Digest> = plan.sizes.keys().filter(|blob| !users.contains_key(blob)).copied().collect();
        for (idle, blob) in self.by_age(spare, plan.oldest, base.number) {
            let hold: Option<Hold> = if leases.blob_is_held(blob)? {
                Some(Hold::Open)
            } else {
                fixed.contains(&blob).then_some(Hold::Mounted)
            };
            match hold {
                Some(reason) => {
                    let size: u64 = plan.sizes.get(&blob).copied().unwrap_or(0);
                    plan.held.push(Held { reason, path: None, name: "a withdrawn file".to_owned(), size });
                }
                None if idle == Duration::MAX || plan.must_go(idle, limits) => plan.take(blob),
                None => {}
            }
        }

        let pins: BTreeSet<PackageId> = self.pins()?;
        let mut packages: Vec<(Duration, &Arc<Package>)> =
            base.packages.values().map(|one| (self.idle_time(one), one)).collect();
        packages.sort_by_key(|(idle, _)| std::cmp::Reverse(*idle));
        for (idle, package) in packages {
            plan.take_mirrors(&mut mirrors, idle, limits);
            if !plan.must_go(idle, limits) {
                continue;
            }
            let mut is_open: bool = running.contains(&package.id) || leases.runs(package)?;
            for file in package.files.iter().filter(|file| users.get(&file.blob) == Some(&1)) {
                is_open |= leases.blob_is_held(file.blob)?;
            }
            let holds: [(bool, Hold); 5] = [
                (pins.contains(&package.id), Hold::Pinned),
                (is_open, Hold::Open),
                (mounted.iter().any(|generation| generation.packages.contains_key(&package.id)), Hold::Mounted),
                (limits.locked.contains(&package.id.selector()), Hold::Locked),
                (idle < limits.min_idle, Hold::Recent),
            ];
            if let Some((_, reason)) = holds.into_iter().find(|(applies, _)| *applies) {
                let size: u64 = package.size() + plan.copies.get(&package.id).unwrap_or(&0);
                plan.held.push(Held {
                    reason,
                    path: Some(package.id.path().to_owned()),
                    name: package.id.selector(),
                    size,
                });
                continue;
            }
            plan.withdrawn.push(Arc::clone(package));
            plan.take_copy(&package.id);
            for file in &package.files {
                let is_last: bool =
                    users.get_mut(&file.blob).is_some_and(|count| std::mem::replace(count, *count - 1) == 1);
                if is_last && !fixed.contains(&file.blob) && !leases.blob_is_held(file.blob)? {
                    plan.take(file.blob);
                }
            }
        }
        plan.take_mirrors(&mut mirrors, Duration::ZERO, limits);
        Ok(plan)
    }

    /// Returns each blob with the time since a generation last had it, the longest first. A blob that is in no
    /// generation from `oldest` on gets `Duration::MAX`.
    fn by_age(&self, blobs: Vec<Digest>, oldest: u64, current: u64) -> Vec<(Duration, Digest)> {
        let mut left_at: HashMap<Digest, Timestamp> = HashMap::new();
        // Unreadable history cannot be rolled back to, so its blobs need not be kept.
        let first: Option<Arc<Generation>> = (!blobs.is_empty()).then(|| self.generation(oldest).ok()).flatten();
        if let Some(mut packages) = first.map(|generation| generation.packages.clone()) {
            for manifest in (oldest + 1..=current).filter_map(|number| self.manifest(number).ok()) {
                let mut leaving: Vec<Arc<Package>> =
                    manifest.removed.iter().filter_map(|id| packages.remove(id)).collect();
                leaving.extend(
                    manifest.added.into_iter().filter_map(|package| packages.insert(package.id.clone(), package)),
                );
                left_at.extend(
                    leaving.iter().flat_map(|package| &package.files).map(|file| (file.blob, manifest.created)),
                );
            }
        }
        let age = |left: &Timestamp| Timestamp::now().duration_since(*left).try_into().unwrap_or_default();
        let mut aged: Vec<(Duration, Digest)> =
            blobs.into_iter().map(|blob| (left_at.get(&blob).map_or(Duration::MAX, age), blob)).collect();
        aged.sort_unstable_by(|a, b| b.cmp(a));
        aged
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::package::{FileEntry, Origin};
    use crate::store::{Candidate, Cause, Existing};

    /// Publishes a package of one file, which was added so many days ago.
    fn add(store: &Store, name: &str, days: u64, bytes: &[u8]) {
        let mut writer = store.staging().writer().unwrap();
        writer.write(bytes).unwrap();
        let files = vec![FileEntry { path: "a".into(), size: 10, blob: Digest::of(bytes), executable: true }];
        let id = format!("h/n/{name}/1.0.0/a_b").parse().unwrap();
        let added = Timestamp::now() - Duration::from_hours(24 * days);
        let package = Arc::new(Package { added, ..Package::new(id, files, BTreeSet::new(), Origin::default()) });
        let candidates = [Candidate { package, blobs: vec![writer.finish().unwrap()] }];
        store.publish(&Arc::default(), &candidates, Existing::Keep, Cause::command("")).unwrap();
    }

    #[test]
    fn what_goes() {
        let scratch = tempfile::tempdir().unwrap();
        let store = Store::open(scratch.path()).unwrap();
        // `a` and `c` share a blob, and only history has `e`'s. That makes four blobs of 10 bytes.
        for (name, days, byte) in [("a", 9, 1), ("b", 7, 2), ("c", 5, 1), ("d", 0, 3), ("e", 0, 4)] {
            add(&store, name, days, &[byte; 10]);
        }
        let last = |all: &Generation| Ok::<_, StoreError>(all.packages.values().last().cloned().into_iter().collect());
        let (base, _) = store.withdraw(Cause::command(""), last).unwrap();
        let size = |bytes| Limits::of_size(bytes, None);
        let table = [
            (size(40), "", 0),
            (size(30), "", 1),
            (size(20), "ab", 2),
            (size(0), "abc", 3),
            (Limits { min_idle: Duration::ZERO, ..size(0) }, "abcd", 4),
            (Limits { locked: ["h/n/c@1.0.0".to_owned()].into(), ..size(0) }, "ab", 2),
            (Limits { older_than: Some(Duration::from_hours(24 * 8)), ..size(40) }, "a", 0),
            (Limits { generations: 1, ..size(40) }, "", 1),
        ];
        for (row, (limits, withdrawn, blobs)) in table.into_iter().enumerate() {
            let plan = store.plan(&base, &store.leases().unwrap(), &limits).unwrap();
            let names: String = plan.withdrawn.iter().map(|package| &package.id.address()[4..]).collect();
            assert_eq!((names.as_str(), plan.blobs.len()), (withdrawn, blobs), "row {row}");
        }
    }
}
