//! One source of providers, with one interface for listing versions and finding a zip, whatever the protocol.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::demand::Wanted;
use crate::fetch::remote::{Lookup, Mirror, Offer, Registry, RemoteError, Repository};
use crate::store::import::Source;
use crate::terraform::address::{Address, Version};

/// Each version with its platforms, which are empty if the source's listing does not give them.
pub type Versions = BTreeMap<Version, BTreeSet<String>>;

pub enum Endpoint {
    Registry(Registry),
    Mirror(Mirror),
    Repository(Repository),
    Directory(Vec<Source>),
}

/// An endpoint or its connection error, shared by every provider from that source.
pub type Connected = Result<Arc<Endpoint>, RemoteError>;

impl Endpoint {
    /// Lists the provider's versions. Returns `None` if the source does not have the provider.
    pub fn versions(&self, address: &Address) -> Result<Option<Versions>, RemoteError> {
        let without_platforms =
            |all: BTreeSet<Version>| all.into_iter().map(|version| (version, BTreeSet::new())).collect();
        match self {
            Self::Registry(registry) => registry.versions(address),
            Self::Mirror(mirror) => Ok(mirror.versions(address)?.map(without_platforms)),
            Self::Repository(repository) => Ok(repository.versions()?.map(without_platforms)),
            Self::Directory(sources) => {
                let (address, mut versions): (String, Versions) = (address.to_string(), Versions::new());
                for id in sources.iter().map(|source| &source.id).filter(|id| id.address() == address) {
                    if let (Some(Ok(version)), Some(platform)) = (id.version().map(str::parse), id.platform()) {
                        versions.entry(version).or_default().insert(platform.to_owned());
                    }
                }
                Ok(Some(versions).filter(|versions| !versions.is_empty()))
            }
        }
    }

    /// Looks up the zip to download. A directory has none: its packages are in [`Self::local`].
    pub fn offer(&self, Wanted { address, version, platform, .. }: &Wanted) -> Result<Lookup<Offer>, RemoteError> {
        match self {
            Self::Registry(registry) => registry.offer(address, version, platform),
            Self::Mirror(mirror) => mirror.offer(address, version, platform),
            Self::Repository(repository) => repository.offer(version, platform),
            Self::Directory(_) => Ok(Lookup::OnlyFor(BTreeSet::new())),
        }
    }

    pub fn is_at(&self, other: &Registry) -> bool {
        matches!(self, Self::Registry(registry) if registry.is_at_same_address(other))
    }

    pub fn local(&self) -> &[Source] {
        if let Self::Directory(sources) = self { sources } else { &[] }
    }

    /// Providers to suggest for an address that was not found. Empty for network and OCI mirrors, which list none.
    pub fn similar(&self, address: &Address) -> Vec<String> {
        match self {
            Self::Registry(registry) => registry.suggestion(address).iter().map(Address::to_string).collect(),
            _ => self.local().iter().map(|source| source.id.address().to_owned()).collect(),
        }
    }
}
