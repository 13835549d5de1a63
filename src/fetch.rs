//! Filling the store from registries and mirrors.
//!
//! A process claims each package that it downloads, and publishes before it waits for the claims of
//! others. So each package is downloaded once.

mod demand;
mod endpoint;
mod error;
mod found;
pub mod relock;
pub mod remote;
mod sources;

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::control::live_mount;
use crate::package::blocks::Rules;
use crate::package::{Package, PackageId, Rank};
use crate::store::{
    self, Attempt, Candidate, Cause, Claim, Existing, Generation, Heartbeat, Outcome, Staging, Store, StoreClaim,
    StoreError,
};
use crate::sys::parallel;
use crate::terraform::address::{Platform, Version};
use crate::text::progress::Progress;

pub use demand::{Demand, LockEntry, Wanted};
pub use error::{FetchError, contain};
pub use found::{Found, Place};
pub use sources::Sources;

pub struct Fetched {
    pub package: Arc<Package>,
    pub outcome: Outcome,
    /// The lock files that name the package, but lack the `h1:` by which a client would trust the cache.
    pub incomplete_locks: Vec<LockEntry>,
}

#[derive(Default)]
pub struct Report {
    pub generation: u64,
    pub fetched: Vec<Fetched>,
    /// Each error, with the package or the constraint that it is about.
    pub failures: Vec<(String, FetchError)>,
}

pub struct Fetch<'a> {
    pub store: &'a Store,
    pub sources: &'a Sources,
    pub progress: &'a dyn Progress,
    pub cause: Cause,
}

impl Fetch<'_> {
    pub fn run(&self, demands: &[Demand], platforms: &[Platform]) -> Result<Report, StoreError> {
        let mut report: Report = Report::default();
        let mut waiting: Vec<Wanted> = self.resolve(demands, platforms, &mut report);
        let rules: Rules = self.store.blocks()?;
        waiting.retain(|Wanted { id, .. }| {
            rules.check_install(id).map_err(|blocked| report.failures.push((id.to_string(), blocked.into()))).is_ok()
        });
        let mut generation: Arc<Generation> = self.store.current()?;
        // Settle stored packages before any claim, so that a read-only store can still report them.
        waiting.retain(|wanted| !self.note_if_settled(wanted, &generation, &mut report));
        let (mut ours, mut claims, mut theirs): (Vec<Wanted>, Vec<StoreClaim>, Vec<Wanted>) = Default::default();
        for wanted in waiting {
            let claim: StoreClaim = self.store.claim(&self.sources.job_of(&wanted))?;
            match claim.try_take()? {
                Attempt::Taken => (_, _) = (ours.push(wanted), claims.push(claim)),
                Attempt::Busy { .. } => theirs.push(wanted),
            }
        }
        generation = self.bring(ours, &Heartbeat::start(claims), &generation, &mut report)?;
        let mut held: Vec<Heartbeat> = Vec::new();
        for wanted in &theirs {
            let is_done = || self.store.advance(&generation).is_ok_and(|now| self.settled(wanted, &now).is_some());
            let claim: StoreClaim = self.store.claim(&self.sources.job_of(wanted))?;
            held.extend(store::wait_for(claim, &format!("downloading {}", wanted.id), is_done)?);
        }
        generation = self.bring(theirs, &Heartbeat::default(), &generation, &mut report)?;
        drop(held);
        // Another process that published these packages may not have notified the mounts yet.
        self.store.notify_mounts();
        report.generation = generation.number;
        report.fetched.sort_by_cached_key(|fetched| fetched.package.id.sort_key());
        Ok(report)
    }

    /// Returns the stored package if it needs no download: it is verified or locked, and no lock file rejects it.
    fn settled<'g>(&self, wanted: &Wanted, generation: &'g Generation) -> Option<&'g Arc<Package>> {
        let package: &Arc<Package> = generation.packages.get(&wanted.id)?;
        let is_vouched_for: bool = self.store.rank(package) == Rank::Verified || wanted.is_locked_to(package);
        (is_vouched_for && wanted.is_met_by(package)).then_some(package)
    }

    fn note_if_settled(&self, wanted: &Wanted, generation: &Generation, report: &mut Report) -> bool {
        self.settled(wanted, generation)
            .map(|package| report.note(wanted, Arc::clone(package), Outcome::Present))
            .is_some()
    }

    /// Gives each demand a version, and merges those that want the same package.
    fn resolve(&self, demands: &[Demand], platforms: &[Platform], report: &mut Report) -> Vec<Wanted> {
        let versions: Vec<Result<Version, FetchError>> =
            parallel::map(demands, |demand| contain(|| self.sources.choose(demand)));
        let mut all: BTreeMap<PackageId, Wanted> = BTreeMap::new();
        for (demand, version) in demands.iter().zip(versions) {
            let add = |version: Version| -> Result<(), FetchError> {
                for platform in platforms {
                    let new: Wanted = Wanted::new(&demand.address, &version, platform)?;
                    all.entry(new.id.clone()).or_insert(new).locks.extend(demand.lock.clone());
                }
                Ok(())
            };
            if let Err(error) = version.and_then(add) {
                report.failures.push((demand.to_string(), error));
            }
        }
        all.into_values().collect()
    }

    /// Downloads and checks the packages in `ours`, and publishes them as one generation.
    fn bring(
        &self,
        mut ours: Vec<Wanted>,
        heartbeat: &Heartbeat,
        known: &Arc<Generation>,
        report: &mut Report,
    ) -> Result<Arc<Generation>, StoreError> {
        let known: &Arc<Generation> = &self.store.advance(known)?;
        ours.retain(|wanted| !self.note_if_settled(wanted, known, report));
        if ours.is_empty() {
            return Ok(Arc::clone(known));
        }
        let (staging, progress): (Staging, _) = (self.store.staging(), heartbeat.watching(self.progress));
        let keeps_private_out: bool = live_mount::keeps_private_out(self.store.root());
        let unpack = |found: Found| match keeps_private_out && found.is_private() {
            true => Err(FetchError::Private),
            false => found.unpack(self.store, &staging, true, &progress),
        };
        // Stage even the files that the store already has, since `gc` may delete them meanwhile.
        let results = parallel::map(&ours, |wanted| contain(|| unpack(self.sources.find(wanted)?)));
        let (mut accepted, mut candidates): (Vec<&Wanted>, Vec<Candidate>) = Default::default();
        for (wanted, result) in ours.iter().zip(results) {
            let mut candidate: Candidate = match result {
                Ok(candidate) => candidate,
                Err(error) => {
                    report.note_failure(wanted, known, error);
                    continue;
                }
            };
            let (is_accepted, error): (bool, Option<FetchError>) = wanted.judge(&candidate.package);
            report.failures.extend(error.map(|error| (wanted.id.to_string(), error)));
            if is_accepted {
                Arc::make_mut(&mut candidate.package).origin.is_checked |= wanted.is_locked_to(&candidate.package);
                accepted.push(wanted);
                candidates.push(candidate);
            }
        }
        let (generation, outcomes) =
            heartbeat.during(|| self.store.publish(known, &candidates, Existing::Keep, self.cause.clone()))?;
        for ((wanted, candidate), outcome) in accepted.into_iter().zip(candidates).zip(outcomes) {
            match outcome {
                Outcome::Conflict(difference) => {
                    report
                        .failures
                        .push((wanted.id.to_string(), FetchError::Conflict { id: wanted.id.clone(), difference }));
                }
                Outcome::Blocked(blocked) => report.failures.push((wanted.id.to_string(), blocked.into())),
                outcome => report.note(wanted, candidate.package, outcome),
            }
        }
        Ok(generation)
    }
}

impl Report {
    fn note(&mut self, wanted: &Wanted, package: Arc<Package>, outcome: Outcome) {
        let is_incomplete = |lock: &&LockEntry| lock.admits(&package) && !lock.hashes.contains(&package.h1);
        let incomplete_locks: Vec<LockEntry> = wanted.locks.iter().filter(is_incomplete).cloned().collect();
        self.fetched.push(Fetched { package, outcome, incomplete_locks });
    }

    /// Records a failure, or only warns if the store already has a package that the lock files accept.
    fn note_failure(&mut self, wanted: &Wanted, generation: &Generation, error: FetchError) {
        match generation.packages.get(&wanted.id).filter(|package| wanted.is_met_by(package)) {
            Some(package) => {
                tracing::warn!("cannot check the stored {} against its source: {error}", wanted.id);
                self.note(wanted, Arc::clone(package), Outcome::Present);
            }
            None => self.failures.push((wanted.id.to_string(), error)),
        }
    }
}
