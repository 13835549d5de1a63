//! The network: the registry and mirror protocols, with the checks that the clients make.

mod download;
mod error;
mod http;
mod mirror;
mod proxy;
mod registry;
mod signature;

use std::collections::BTreeSet;

use url::Url;

use crate::digest::Digest;

pub use download::{Sink, download};
pub use error::RemoteError;
pub use http::Http;
pub use mirror::Mirror;
pub use registry::Registry;

/// A zip that a registry or a mirror offers.
pub struct Offer {
    pub url: Url,
    /// What a registry's checksum file says. It must match.
    pub digest: Option<Digest>,
    /// What a mirror says. If there are any, one must match.
    pub hashes: Vec<String>,
    pub signing_key: Option<String>,
}

pub enum Lookup<T> {
    Found(T),
    /// The version exists, but only for these platforms.
    OnlyFor(BTreeSet<String>),
}
