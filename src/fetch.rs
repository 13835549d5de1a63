//! Filling the store from registries and mirrors.
//!
//! A process claims each package that it downloads, and publishes before it waits for the claims of
//! others. So each package is downloaded once, and no two processes can wait for each other.

mod demand;
mod error;
mod found;
mod sources;
mod supplier;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::address::{Platform, Version};
use crate::blocks::Rules;
use crate::package::{Package, PackageId, Rank};
use crate::parallel;
use crate::progress::Progress;
use crate::store::{Candidate, Cause, Claims, Existing, Generation, Outcome, Staging, Store, StoreError};

pub use demand::{Demand, Lock, Wanted};
pub use error::{FetchError, contain};
pub use found::{Found, Place};
pub use sources::Sources;

/// After this long, a process that holds a claim is taken to be stopped.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(900);

pub struct Fetched {
    pub package: Arc<Package>,
    pub outcome: Outcome,
    /// The lock files that name it, but lack the `h1:` by which a client would trust the cache.
    pub incomplete_locks: Vec<Lock>,
}

#[derive(Default)]
pub struct Report {
    pub generation: u64,
    pub fetched: Vec<Fetched>,
    /// Each with the package or the constraint that it is about.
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
            rules.check(id).map_err(|blocked| report.failures.push((id.to_string(), blocked.into()))).is_ok()
        });
        let mut generation: Arc<Generation> = self.store.current()?;
        let start: Instant = Instant::now();
        // Before any claim, so that a store that cannot be written still answers for what it has.
        waiting.retain(|wanted| !self.note_if_settled(wanted, &generation, &mut report));
        while !waiting.is_empty() {
            let claims: Claims = self.store.claims()?;
            let mut ours: Vec<Wanted> = Vec::new();
            for wanted in std::mem::take(&mut waiting) {
                let is_ours: bool = claims.try_claim(&wanted.id)? || start.elapsed() > CLAIM_TIMEOUT;
                if is_ours { &mut ours } else { &mut waiting }.push(wanted);
            }
            generation = self.store.advance(&generation)?;
            ours.retain(|wanted| !self.note_if_settled(wanted, &generation, &mut report));
            generation = self.bring(&ours, &generation, &mut report)?;
            drop(claims);
            self.wait_for_others(&waiting, start)?;
        }
        // Whoever published may not have told the mounts yet.
        self.store.notify_mounts();
        report.generation = generation.number;
        report.fetched.sort_by_cached_key(|fetched| fetched.package.id.sort_key());
        Ok(report)
    }

    /// A stored package needs no download if the owner has had its zip, or if a lock file vouches for it.
    fn note_if_settled(&self, wanted: &Wanted, generation: &Generation, report: &mut Report) -> bool {
        let Some(package) = generation.packages.get(&wanted.id) else { return false };
        let is_vouched_for: bool = self.store.rank(package) == Rank::Verified || wanted.is_locked_to(package);
        let is_settled: bool = is_vouched_for && wanted.is_met_by(package);
        if is_settled {
            report.note(wanted, Arc::clone(package), Outcome::Present);
        }
        is_settled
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

    fn wait_for_others(&self, waiting: &[Wanted], start: Instant) -> Result<(), StoreError> {
        let claims: Claims = self.store.claims()?;
        for wanted in waiting {
            if claims.is_claimed_by_another(&wanted.id)? {
                tracing::info!("waiting for another process that is fetching {}", wanted.id);
            }
            while claims.is_claimed_by_another(&wanted.id)? && start.elapsed() <= CLAIM_TIMEOUT {
                std::thread::sleep(Duration::from_millis(10));
            }
        }
        Ok(())
    }

    /// Downloads, checks and publishes these as one generation.
    fn bring(
        &self,
        ours: &[Wanted],
        known: &Arc<Generation>,
        report: &mut Report,
    ) -> Result<Arc<Generation>, StoreError> {
        let staging: Staging = self.store.staging();
        // Even what the store has is staged, as a collection may take it meanwhile.
        let results =
            parallel::map(ours, |wanted| contain(|| self.sources.find(wanted)?.unpack(&staging, true, self.progress)));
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
        let (generation, outcomes) = self.store.publish(known, &candidates, Existing::Keep, self.cause.clone())?;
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
        let is_incomplete = |lock: &&Lock| lock.admits(&package) && !lock.hashes.contains(&package.h1);
        let incomplete_locks: Vec<Lock> = wanted.locks.iter().filter(is_incomplete).cloned().collect();
        self.fetched.push(Fetched { package, outcome, incomplete_locks });
    }

    /// A package that was only to be checked against its source is still there to use.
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
