//! Why one package was not fetched. The caller names the package; these give the cause and remedy.

use crate::fetch::remote::RemoteError;
use crate::package::PackageId;
use crate::package::blocks::Blocked;
use crate::store::StoreError;
use crate::store::import::ImportError;
use crate::terraform::address::{Invalid, Platform};
use crate::terraform::config::ConfigError;
use crate::text;

#[derive(Debug, thiserror::Error)]
pub enum FetchError {
    #[error(
        "no method of the provider_installation block includes it; fix `include` and `exclude` in the CLI configuration"
    )]
    NoMethod,
    #[error("providerfs met a bug; please report it, and let the client install this one")]
    Bug,
    #[error("there is no such provider in {asked}{}; check the address", if similar.is_empty() { String::new() } else { format!(", but there is {similar}") })]
    NoProvider { asked: String, similar: String },
    #[error("no version in {asked} matches; there is {versions}")]
    NoVersion { asked: String, versions: String },
    #[error(
        "that version has no build for this platform; it has {platforms}: choose with --platform, or take another version"
    )]
    NoPlatform { platforms: String },
    #[error(
        "its hash {h1} is not in {files}; if the lock file was made on another platform, run `providerfs lock \
         --platform {platform}` on it, and otherwise the package is not the one that was locked"
    )]
    NotLocked { h1: String, files: String, platform: Platform },
    #[error(
        "the store holds this version with other contents ({difference}); if the new ones are right, run `providerfs \
         remove {}` and fetch again",
        text::shell_word(&id.selector())
    )]
    Conflict { id: PackageId, difference: String },
    #[error("{}", crate::control::mount_options::PRIVATE_RULE)]
    Private,
    #[error(transparent)]
    Blocked(#[from] Blocked),
    #[error(transparent)]
    Name(#[from] Invalid),
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Remote(#[from] RemoteError),
    #[error(transparent)]
    Import(#[from] ImportError),
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl FetchError {
    /// Whether a source is down or cannot be reached. A refusal is no outage.
    pub fn is_outage(&self) -> bool {
        matches!(self, Self::Remote(error) if error.is_transient())
    }
}

/// Turns a panic into an error, so that no fault in fetching keeps a client from running.
pub fn contain<T, E: From<FetchError>>(work: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).unwrap_or_else(|_| Err(FetchError::Bug.into()))
}
