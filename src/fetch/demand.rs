//! What is asked for, and whether a package is what the lock files say.

use std::fmt;
use std::path::{Path, PathBuf};

use super::FetchError;
use crate::package::{Package, PackageId};
use crate::terraform::address::{Address, Constraint, Invalid, Platform, Version};
use crate::terraform::lockfile::LockFile;
use crate::text;

/// One lock file's hashes for one provider.
#[derive(Clone, Debug)]
pub struct LockEntry {
    pub path: PathBuf,
    pub hashes: Vec<String>,
}

impl LockEntry {
    pub fn project(&self) -> &Path {
        self.path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
    }

    fn vouches_for(&self, package: &Package) -> bool {
        self.hashes.iter().any(|hash| package.has_hash(hash))
    }

    /// Whether the entry accepts the package. Like the clients, ignores `zh:` hashes for one that came as a directory.
    pub(super) fn admits(&self, package: &Package) -> bool {
        self.vouches_for(package) || self.hashes.iter().all(|hash| package.zh.is_none() && hash.starts_with("zh:"))
    }
}

pub struct Demand {
    pub address: Address,
    pub constraint: Constraint,
    pub lock: Option<LockEntry>,
}

impl Demand {
    pub fn all_of(file: LockFile) -> impl Iterator<Item = Self> {
        file.providers.into_iter().map(move |locked| Self {
            address: locked.address,
            constraint: Constraint::exactly(locked.version),
            lock: Some(LockEntry { path: file.path.clone(), hashes: locked.hashes }),
        })
    }
}

impl fmt::Display for Demand {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let at: &str = if self.constraint == Constraint::default() { "" } else { "@" };
        write!(formatter, "{}{at}{}", self.address, self.constraint)
    }
}

#[derive(Clone)]
pub struct Wanted {
    pub id: PackageId,
    pub address: Address,
    pub version: Version,
    pub platform: Platform,
    pub locks: Vec<LockEntry>,
}

impl Wanted {
    pub fn new(address: &Address, version: &Version, platform: &Platform) -> Result<Self, Invalid> {
        let id: PackageId = PackageId::provider(address, version, platform)?;
        Ok(Self {
            id,
            address: address.clone(),
            version: version.clone(),
            platform: platform.clone(),
            locks: Vec::new(),
        })
    }

    /// Whether every lock entry that has hashes matches the package.
    pub fn is_met_by(&self, package: &Package) -> bool {
        self.locks.iter().all(|lock| lock.hashes.is_empty() || lock.vouches_for(package))
    }

    pub fn is_locked_to(&self, package: &Package) -> bool {
        self.locks.iter().any(|lock| lock.vouches_for(package))
    }

    /// Returns whether to publish the package, and an error naming the lock files that reject it. One stale lock file
    /// does not keep a package from the projects whose own lock files vouch for it.
    pub fn judge(&self, package: &Package) -> (bool, Option<FetchError>) {
        let against: Vec<&LockEntry> = self.locks.iter().filter(|lock| !lock.admits(package)).collect();
        let error: Option<FetchError> = (!against.is_empty()).then(|| FetchError::NotLocked {
            h1: package.h1.clone(),
            files: text::some_of(against.iter().map(|lock| lock.path.display()), 5),
            platform: self.platform.clone(),
        });
        (error.is_none() || self.is_locked_to(package), error)
    }
}
