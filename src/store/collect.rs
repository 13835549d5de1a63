//! Garbage collection. A dry run makes the same plan, and stops there.
//!
//! Packages are withdrawn, and the mounts told, before any blob is deleted.

mod plan;

use std::collections::{BTreeSet, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::{Cause, Context, Generation, Leases, Store, StoreError, StoreLock};
use crate::package::digest::Digest;
use crate::package::{Package, PackageId};
use crate::{sys, text};
use plan::{CollectionPlan, Held, Hold};

#[derive(Clone, Debug)]
pub struct Limits {
    /// The limit on the blobs, the shared copies and the git mirrors together, which are nearly all of a store.
    pub max_size: Option<u64>,
    pub older_than: Option<Duration>,
    pub min_idle: Duration,
    /// The `ADDRESS@VERSION` of each release that a `--keep-lock` file needs.
    pub locked: BTreeSet<String>,
    pub generations: u64,
}

impl Limits {
    /// How many generations are kept unless the user says otherwise.
    pub const GENERATIONS: u64 = 100;

    pub const MIN_IDLE: Duration = Duration::from_secs(24 * 3600);
    /// The default age at which unused logs, scratch directories and the like are deleted.
    pub const STALE: Duration = Duration::from_secs(30 * 24 * 3600);

    /// The limits of `--max-size`, with or without `--min-idle`, on `mount` and `run`.
    pub fn of_size(max_size: u64, min_idle: Option<Duration>) -> Self {
        Self {
            max_size: Some(max_size),
            older_than: None,
            min_idle: min_idle.unwrap_or(Self::MIN_IDLE),
            locked: BTreeSet::new(),
            generations: Self::GENERATIONS,
        }
    }
}

#[derive(Default)]
pub struct Collection {
    /// Least recently used first.
    pub withdrawn: Vec<Arc<Package>>,
    pub blobs: usize,
    pub copies: usize,
    pub generations: usize,
    /// The name and the size of each deleted git mirror.
    pub mirrors: Vec<(String, u64)>,
    /// The bytes of the deleted blobs, copies and git mirrors, and of dead staging.
    pub freed: u64,
    /// The bytes of those that are left.
    pub size: u64,
    pub held: Vec<Held>,
}

impl Collection {
    /// Returns a message that says what holds the space, if the store is still above `max_size`.
    pub fn shortfall(&self, max_size: u64) -> Option<String> {
        let describe = |(hold, what): (Hold, &str)| {
            let mut held: Vec<&Held> = self.held.iter().filter(|one| one.reason == hold).collect();
            held.sort_by_key(|one| std::cmp::Reverse(one.size));
            let names = held.iter().map(|one| &one.name);
            let size: String = text::size(held.iter().map(|one| one.size).sum());
            (!held.is_empty()).then(|| format!("; {size} {what}: {}", text::some_of(names, 3)))
        };
        let holds: [(Hold, &str); 5] = [
            (Hold::Pinned, "is pinned (see `providerfs unpin`)"),
            (Hold::Open, "is open or running (see `providerfs ps`)"),
            (Hold::Mounted, "is served by a `mount --generation`"),
            (Hold::Locked, "is needed by --keep-lock"),
            (Hold::Recent, "was added or used within --min-idle"),
        ];
        let reasons: String = holds.into_iter().filter_map(describe).collect();
        (self.size > max_size).then(|| {
            format!("the store holds {}, above the limit of {}{reasons}", text::size(self.size), text::size(max_size))
        })
    }
}

impl Store {
    pub fn collect(&self, limits: &Limits, dry_run: bool, cause: Cause) -> Result<Collection, StoreError> {
        let known: Arc<Generation> = self.current()?;
        let lock: StoreLock = self.lock()?;
        let leases: Arc<Leases> = self.leases()?;
        let mut base: Arc<Generation> = self.advance(&known)?;
        let dead_staging: u64 = self.clear_staging(dry_run)?;
        let mut plan: CollectionPlan = self.plan(&base, &leases, limits)?;
        if !dry_run {
            // Git mirrors go first, since deleting one needs no room on the disk.
            plan.doomed_mirrors.iter().try_for_each(|(mirror, ..)| mirror.delete())?;
            base = self.withdraw_idle(&lock, base, &leases, &mut plan, limits, cause)?;
            plan.doomed_copies.retain(|id| !base.packages.contains_key(id));
            self.delete_copies(&lock, &plan.doomed_copies);
            let needed: HashSet<Digest> = base.blobs().collect();
            let mut deleted: Vec<Digest> = Vec::new();
            for blob in plan.blobs.iter().filter(|blob| !needed.contains(blob)) {
                deleted.extend(self.delete_idle_blob(&lock, *blob)?.then_some(*blob));
            }
            plan.blobs = deleted;
            // `forget_before` writes a manifest, and the disk may still be full. If so, keep the old generations.
            match (plan.forgotten > 0).then(|| self.forget_before(&lock, plan.oldest)) {
                Some(Err(error)) if error.lack_of_space().is_some() => plan.forgotten = 0,
                outcome => outcome.unwrap_or(Ok(()))?,
            }
            self.clear_leftovers(&lock, &base)?;
        }
        let copies = plan.doomed_copies.iter().filter_map(|id| plan.copies.get(id));
        let mirrors = plan.doomed_mirrors.iter().map(|(.., size)| size);
        let freed: u64 = plan.blobs.iter().filter_map(|blob| plan.sizes.get(blob)).chain(copies).chain(mirrors).sum();
        Ok(Collection {
            size: plan.sizes.values().chain(plan.copies.values()).sum::<u64>() + plan.mirrors_size - freed,
            mirrors: plan.doomed_mirrors.into_iter().map(|(_, name, size)| (name, size)).collect(),
            freed: freed + dead_staging,
            blobs: plan.blobs.len(),
            copies: plan.doomed_copies.len(),
            generations: plan.forgotten,
            withdrawn: plan.withdrawn,
            held: plan.held,
        })
    }

    /// Collects if the store is above `max_size`, and logs what went. This is for a store with no mount, whose server would
    /// do that. The history names the cause as `setting` followed by the size.
    pub fn keep_within(&self, max_size: u64, min_idle: Option<Duration>, setting: &str) -> Result<(), StoreError> {
        if self.size()? > max_size {
            let cause: Cause = Cause::command(format!("{setting}{}", text::units::write_size(max_size)));
            let collection: Collection = self.collect(&Limits::of_size(max_size, min_idle), false, cause)?;
            collection.withdrawn.iter().for_each(|package| tracing::info!("collected {}", package.id));
            collection.shortfall(max_size).inspect(|message| tracing::warn!("{message}"));
        }
        Ok(())
    }

    /// Withdraws the plan's packages, and at once puts back any that came into use between the plan and the swap.
    fn withdraw_idle(
        &self,
        lock: &StoreLock,
        base: Arc<Generation>,
        leases: &Leases,
        plan: &mut CollectionPlan,
        limits: &Limits,
        cause: Cause,
    ) -> Result<Arc<Generation>, StoreError> {
        if plan.withdrawn.is_empty() {
            return Ok(base);
        }
        let ids: Vec<PackageId> = plan.withdrawn.iter().map(|package| package.id.clone()).collect();
        let commit = || self.commit_keeping_copies(lock, &base, Vec::new(), ids.clone(), cause.clone());
        let base: Arc<Generation> = match commit() {
            // An earlier removal may have used up the reserve. Make room by deleting blobs that only history needs.
            Err(error) if error.lack_of_space().is_some() && self.current_number()? == base.number => {
                let needed: HashSet<Digest> = base.blobs().collect();
                for blob in plan.blobs.iter().filter(|blob| !needed.contains(blob)) {
                    self.delete_idle_blob(lock, *blob)?;
                }
                commit()?
            }
            outcome => outcome?,
        };
        self.notify_mounts();
        let running: BTreeSet<PackageId> = self.running_copies();
        let is_wanted = |package: &mut Arc<Package>| {
            self.idle_time(package) < limits.min_idle
                || running.contains(&package.id)
                || leases.runs(package).unwrap_or(true)
        };
        let wanted: Vec<Arc<Package>> = plan.withdrawn.extract_if(.., is_wanted).collect();
        if wanted.is_empty() {
            return Ok(base);
        }
        let reason: String = "put back what came into use during gc".to_owned();
        self.commit(lock, &base, wanted, Vec::new(), Cause { reason, ..cause }).inspect(|_| self.notify_mounts())
    }

    /// Deletes what killed publishers left, stale logs and departed packages' usage records, and restores the reserve.
    fn clear_leftovers(&self, lock: &StoreLock, base: &Generation) -> Result<(), StoreError> {
        self.forget_old_use(base)?;
        let unfinished: PathBuf = self.manifest_path(base.number + 1);
        for name in ["", "generations", "adopted", "logs"] {
            let directory: PathBuf = self.root.join(name);
            for path in std::fs::read_dir(&directory).context("list", &directory)?.flatten().map(|entry| entry.path()) {
                let is_temporary: bool = path.extension().is_some_and(|end| end == "new");
                let is_stale_log: bool = name == "logs" && sys::files::is_older(&path, Limits::STALE);
                if is_temporary || is_stale_log || path == unfinished {
                    std::fs::remove_file(&path).context("delete", &path)?;
                }
            }
        }
        self.tidy_copies(lock);
        self.clear_unfinished_git_mirrors();
        if !base.packages.is_empty() {
            self.set_reserve_aside(lock);
        }
        Ok(())
    }
}
