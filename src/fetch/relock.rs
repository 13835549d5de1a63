//! The work of `providerfs lock`: finding the hashes that lock files lack for a set of platforms.
//!
//! A platform's `h1:` can only be learnt by unpacking its zip. The store remembers each one by the zip's
//! `zh:`, so a zip is downloaded once however many lock files name it, and never again on a later run.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use crate::fetch::remote::Offer;
use crate::fetch::{FetchError, Found, Sources, Wanted};
use crate::package::Package;
use crate::package::digest::Digest;
use crate::store::{Candidate, Cause, Existing, Generation, Staging, Store, StoreError};
use crate::sys::parallel;
use crate::terraform::address::{Address, Platform, Version};
use crate::terraform::lockfile::{self, LockFile, Locked};
use crate::text::progress::Progress;

/// What `terraform providers lock` would record for one platform of one release.
struct Hashes {
    h1: String,
    /// A `zh:` for each line of the registry's checksum file. A mirror has none.
    checksums: Vec<String>,
}

type Release = (Address, Version, Platform);

/// What one lock file lacks for one provider.
pub struct Lack {
    pub address: Address,
    pub hashes: BTreeSet<String>,
    /// The platforms whose `h1:` is in `hashes`.
    pub platforms: Vec<Platform>,
}

pub struct Survey {
    known: BTreeMap<Release, Hashes>,
    /// Each error, with the package that it is about.
    pub failures: Vec<(String, FetchError)>,
}

pub struct Relock<'a> {
    pub store: &'a Store,
    pub sources: &'a Sources,
    pub progress: &'a dyn Progress,
    pub platforms: &'a [Platform],
}

impl Relock<'_> {
    /// Learns the hashes of every release that these files name.
    pub fn survey(&self, files: &[LockFile]) -> Result<Survey, StoreError> {
        let mut releases: BTreeSet<Release> = BTreeSet::new();
        for Locked { address, version, .. } in files.iter().flat_map(|file| &file.providers) {
            releases.extend(self.platforms.iter().map(|platform| (address.clone(), version.clone(), platform.clone())));
        }
        let releases: Vec<Release> = releases.into_iter().collect();
        let (generation, staging): (Arc<Generation>, Staging) = (self.store.current()?, self.store.staging());
        let outcomes = parallel::map(&releases, |release| self.learn(release, &generation, &staging));
        let mut survey = Survey { known: BTreeMap::new(), failures: Vec::new() };
        for (release, outcome) in releases.into_iter().zip(outcomes) {
            match outcome {
                Ok(hashes) => drop(survey.known.insert(release, hashes)),
                Err(error) => survey.failures.push((format!("{}@{} ({})", release.0, release.1, release.2), error)),
            }
        }
        Ok(survey)
    }

    fn learn(&self, release: &Release, generation: &Arc<Generation>, staging: &Staging) -> Result<Hashes, FetchError> {
        let (address, version, platform) = release;
        let found: Found = self.sources.find(&Wanted::new(address, version, platform)?)?;
        let checksums: Vec<String> = found.offer().map(|offer| offer.checksums.clone()).unwrap_or_default();
        if let Some(h1) = found.offer().and_then(|offer| self.known_h1(&found, offer, platform, generation)) {
            return Ok(Hashes { h1, checksums });
        }
        // Store this platform's package, since `init` is about to need it. A private one is left to that `init`.
        let is_kept: bool = *platform == Platform::native() && found.offer().is_some() && !found.is_private();
        let candidate: Candidate = found.unpack(self.store, staging, is_kept, self.progress)?;
        let package: Arc<Package> = Arc::clone(&candidate.package);
        if let Some(zip) = package.zh.as_deref().and_then(zip_digest) {
            self.store.record_h1(zip, &package.h1)?;
        }
        if is_kept {
            let cause: Cause = Cause::command(format!("lock {}", package.id));
            self.store.publish(generation, &[candidate], Existing::Keep, cause)?;
            self.store.notify_mounts();
        }
        Ok(Hashes { h1: package.h1.clone(), checksums })
    }

    /// The `h1:` of the offered zip, if no download is needed to know it.
    fn known_h1(&self, found: &Found, offer: &Offer, platform: &Platform, generation: &Generation) -> Option<String> {
        let zips: Vec<Digest> =
            offer.digest.into_iter().chain(offer.hashes.iter().filter_map(|hash| zip_digest(hash))).collect();
        let stored: Option<&Arc<Package>> = generation.packages.get(&found.id).filter(|package| {
            zips.iter().any(|zip| package.has_hash(&zip.zh())) || offer.hashes.iter().any(|hash| package.has_hash(hash))
        });
        let remembered = || zips.iter().find_map(|zip| self.store.h1_of(*zip));
        let listed = || offer.listed.get(&platform.to_string())?.iter().find(|hash| hash.starts_with("h1:")).cloned();
        stored.map(|package| package.h1.clone()).or_else(remembered).or_else(listed)
    }

    /// The hashes that each provider in `file` lacks. Fails if the registry's checksums match none of the locked ones.
    pub fn lacks(&self, survey: &Survey, file: &LockFile) -> Result<Vec<Lack>, String> {
        let mut lacks: Vec<Lack> = Vec::new();
        for Locked { address, version, hashes: locked, .. } in &file.providers {
            let mut lack = Lack { address: address.clone(), hashes: BTreeSet::new(), platforms: Vec::new() };
            for platform in self.platforms {
                let Some(Hashes { h1, checksums }) =
                    survey.known.get(&(address.clone(), version.clone(), platform.clone()))
                else {
                    continue;
                };
                let has_zips: bool = locked.iter().any(|hash| hash.starts_with("zh:"));
                if has_zips && !checksums.is_empty() && !checksums.iter().any(|hash| locked.contains(hash)) {
                    return Err(format!(
                        "the registry's checksums of {address} {version} are not the ones that were locked; if that \
                         version was rightly published again, delete its `hashes` and run this again"
                    ));
                }
                if !locked.contains(h1) {
                    lack.platforms.push(platform.clone());
                }
                lack.hashes.extend(checksums.iter().chain([h1]).filter(|hash| !locked.contains(hash)).cloned());
            }
            if !lack.hashes.is_empty() {
                lacks.push(lack);
            }
        }
        Ok(lacks)
    }
}

fn zip_digest(hash: &str) -> Option<Digest> {
    hash.strip_prefix("zh:")?.parse().ok()
}

/// Adds the missing hashes to the lock file atomically. A symlink is kept, and its target is rewritten.
pub fn complete(file: &LockFile, lacks: &[Lack]) -> std::io::Result<()> {
    let path: &Path = &file.path.canonicalize()?;
    let mut text: String = std::fs::read_to_string(path)?;
    let changed = || std::io::Error::other("it changed while the hashes were being found");
    // Read the file again: several projects may link to it, and `init -upgrade` may have run during the downloads.
    let now: Vec<Locked> = lockfile::read(file.path.clone()).map_err(std::io::Error::other)?.providers;
    for Lack { address, hashes, .. } in lacks {
        let entry = |entries: &[Locked]| entries.iter().find(|entry| entry.address == *address).cloned();
        let (Some(before), Some(now)) = (entry(&file.providers), entry(&now)) else { return Err(changed()) };
        if before.version != now.version {
            return Err(changed());
        }
        let hashes: BTreeSet<String> = hashes.iter().filter(|hash| !now.hashes.contains(hash)).cloned().collect();
        text = lockfile::add_hashes(&text, address, &hashes)
            .ok_or_else(|| std::io::Error::other("its layout is not understood"))?;
    }
    lockfile::replace(path, text.as_bytes(), path.metadata()?.permissions())
}
