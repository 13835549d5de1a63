//! Filling the store from registries and mirrors.
//!
//! A process claims each package that it downloads, and publishes before it waits for the claims of
//! others. So each package is downloaded once, and no two processes can wait for each other.

mod demand;
mod error;
mod found;
mod sources;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::address::{Platform, Version};
use crate::package::{Package, PackageId};
use crate::parallel;
use crate::progress::Progress;
use crate::store::{Candidate, Cause, Claims, Existing, Generation, Outcome, Staging, Store, StoreError};

pub use demand::{Demand, Lock, Wanted};
pub use error::FetchError;
pub use found::{Found, Place};
pub use sources::Sources;

/// After this long, a process that holds a claim is taken to be stopped.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(900);

pub struct Fetched {
    pub package: Arc<Package>,
    pub is_new: bool,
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
        let mut generation: Arc<Generation> = self.store.current()?;
        let start: Instant = Instant::now();
        // Before any claim, so that a store that cannot be written still answers for what it has.
        waiting.retain(|wanted| !report.note_if_present(wanted, &generation));
        while !waiting.is_empty() {
            let claims: Claims = self.store.claims()?;
            let mut ours: Vec<Wanted> = Vec::new();
            for wanted in std::mem::take(&mut waiting) {
                let is_ours: bool = claims.try_claim(&wanted.id)? || start.elapsed() > CLAIM_TIMEOUT;
                if is_ours { &mut ours } else { &mut waiting }.push(wanted);
            }
            generation = self.store.advance(&generation)?;
            ours.retain(|wanted| !report.note_if_present(wanted, &generation));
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

    /// Gives each demand a version, and merges those that want the same package.
    fn resolve(&self, demands: &[Demand], platforms: &[Platform], report: &mut Report) -> Vec<Wanted> {
        let versions: Vec<Result<Version, FetchError>> = parallel::map(demands, |demand| self.sources.choose(demand));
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
        let results = parallel::map(ours, |wanted| self.sources.find(wanted)?.unpack(&staging, true, self.progress));
        let (mut accepted, mut candidates): (Vec<&Wanted>, Vec<Candidate>) = Default::default();
        for (wanted, result) in ours.iter().zip(results) {
            let (is_accepted, error): (bool, Option<FetchError>) = match &result {
                Ok(candidate) => wanted.judge(&candidate.package),
                Err(_) => (false, None),
            };
            report.failures.extend(error.map(|error| (wanted.id.to_string(), error)));
            match result {
                Ok(candidate) if is_accepted => {
                    accepted.push(wanted);
                    candidates.push(candidate);
                }
                Ok(_) => {}
                Err(error) => report.failures.push((wanted.id.to_string(), error)),
            }
        }
        let (generation, outcomes) = self.store.publish(known, &candidates, Existing::Annotate, self.cause.clone())?;
        for ((wanted, candidate), outcome) in accepted.into_iter().zip(candidates).zip(outcomes) {
            match outcome {
                Outcome::Conflict(difference) => {
                    report
                        .failures
                        .push((wanted.id.to_string(), FetchError::Conflict { id: wanted.id.clone(), difference }));
                }
                outcome => report.note(wanted, candidate.package, outcome == Outcome::Added),
            }
        }
        Ok(generation)
    }
}

impl Report {
    fn note(&mut self, wanted: &Wanted, package: Arc<Package>, is_new: bool) {
        let is_incomplete = |lock: &&Lock| lock.admits(&package) && !lock.hashes.contains(&package.h1);
        let incomplete_locks: Vec<Lock> = wanted.locks.iter().filter(is_incomplete).cloned().collect();
        self.fetched.push(Fetched { package, is_new, incomplete_locks });
    }

    fn note_if_present(&mut self, wanted: &Wanted, generation: &Generation) -> bool {
        let present = generation.packages.get(&wanted.id).filter(|package| wanted.is_met_by(package));
        present.inspect(|package| self.note(wanted, Arc::clone(package), false)).is_some()
    }
}
