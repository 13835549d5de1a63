//! The network: the registry, mirror and OCI protocols, with the checks that the clients make.

mod access;
mod download;
mod error;
mod http;
mod mirror;
mod oci;
mod proxy;
mod registry;
mod signature;
mod transport;
mod trust;
mod urls;

use std::collections::{BTreeMap, BTreeSet};

use crate::package::digest::Digest;

pub use download::{Download, Downloaded, Sink, download, is_unchanged};
pub use error::RemoteError;
pub use http::Http;
pub use mirror::Mirror;
pub use oci::Repository;
pub use registry::Registry;
#[cfg(any(test, fuzzing))]
pub use {oci::next_page, signature::read_keys};

/// A zip that a registry or a mirror offers.
pub struct Offer {
    pub download: Download,
    /// The zip's SHA-256, from a registry's checksum file or an OCI manifest. The download must match.
    pub digest: Option<Digest>,
    /// The hashes that a mirror lists. If there are any, one must match.
    pub hashes: Vec<String>,
    pub signing_key: Option<String>,
    /// A `zh:` for each line of a registry's checksum file. The clients put all of them in a lock file.
    pub checksums: Vec<String>,
    /// The hashes of each platform's package, where the registry lists them and OpenTofu would believe it.
    pub listed: BTreeMap<String, Vec<String>>,
    /// What OpenTofu would warn of when it checked this package's signature.
    pub warning: Option<&'static str>,
    /// Whether the registry or the mirror got credentials with the request for this offer.
    has_sent_token: bool,
}

impl Offer {
    /// An offer with no hashes and no signature.
    fn of(download: Download) -> Self {
        let (hashes, checksums, listed) = Default::default();
        Self {
            download,
            digest: None,
            hashes,
            signing_key: None,
            checksums,
            listed,
            warning: None,
            has_sent_token: false,
        }
    }

    /// Whether the request for the offer or for its zip uses credentials.
    pub fn is_authenticated(&self) -> bool {
        self.has_sent_token || self.download.access.has_credentials()
    }

    /// Whether the source gives a hash to check the zip by.
    pub fn has_hash(&self) -> bool {
        self.digest.is_some() || !self.hashes.is_empty()
    }

    /// Fails if the mirror lists hashes and the downloaded zip matches none of them.
    pub fn check(&self, zip: Digest, has_hash: impl Fn(&str) -> bool) -> Result<(), RemoteError> {
        if self.hashes.is_empty() || self.hashes.iter().any(|hash| has_hash(hash)) {
            return Ok(());
        }
        Err(RemoteError::Unverified(format!("the zip ({}) matches none of the hashes that the mirror lists", zip.zh())))
    }
}

pub enum Lookup<T> {
    Found(T),
    /// The version exists, but only for these platforms.
    OnlyFor(BTreeSet<String>),
}
