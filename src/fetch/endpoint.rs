//! One source of providers, behind the same two questions whatever its protocol.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::demand::Wanted;
use crate::fetch::remote::{Lookup, Mirror, Offer, Registry, RemoteError, Repository};
use crate::store::import::Source;
use crate::terraform::address::{Address, Version};

/// Each version with its platforms, as far as the source tells them beforehand.
pub type Versions = BTreeMap<Version, BTreeSet<String>>;

pub enum Endpoint {
    Registry(Registry),
    Mirror(Mirror),
    Repository(Repository),
    Directory(Vec<Source>),
}

/// What is shared by every provider that has this source.
pub type Connected = Result<Arc<Endpoint>, RemoteError>;

impl Endpoint {
    /// `None` if it does not have the provider.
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

    /// A directory offers nothing to download. It has [`Self::local`] packages.
    pub fn offer(&self, Wanted { address, version, platform, .. }: &Wanted) -> Result<Lookup<Offer>, RemoteError> {
        match self {
            Self::Registry(registry) => registry.offer(address, version, platform),
            Self::Mirror(mirror) => mirror.offer(address, version, platform),
            Self::Repository(repository) => repository.offer(version, platform),
            Self::Directory(_) => Ok(Lookup::OnlyFor(BTreeSet::new())),
        }
    }

    pub fn local(&self) -> &[Source] {
        if let Self::Directory(sources) = self { sources } else { &[] }
    }

    /// The providers that it is known to have and that may have been meant. A mirror cannot be listed.
    pub fn similar(&self, address: &Address) -> Vec<String> {
        match self {
            Self::Registry(registry) => registry.suggestion(address).iter().map(Address::to_string).collect(),
            _ => self.local().iter().map(|source| source.id.address().to_owned()).collect(),
        }
    }
}
