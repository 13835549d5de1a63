//! Why an operation failed: the error number for the caller, and the cause and remedy for the log.

use std::path::PathBuf;

use super::choice::Stale;
use super::host::Queue;
use crate::package::blocks::Blocked;
use crate::package::{Flaw, PackageId};
use crate::store::StoreError;
use crate::terraform::address::Platform;
use crate::text;

#[derive(Debug)]
pub enum FsError {
    /// An everyday answer such as `ENOENT`, or the repeat of a refusal that has been logged.
    Errno(i32),
    Stale(Stale),
    /// Not an answer: the operation is on a request thread, and must start again on a worker of this queue.
    WouldBlock(Queue),
    Refused(Box<Refused>),
}

#[derive(Debug)]
pub struct Refused {
    pub path: String,
    pub reason: Reason,
    /// The request itself was valid, but the publication that it triggered failed.
    pub is_publication: bool,
}

pub const NOT_FOUND: FsError = FsError::Errno(libc::ENOENT);
pub const BAD_HANDLE: FsError = FsError::Errno(libc::EBADF);

#[derive(Debug, thiserror::Error)]
pub enum Reason {
    #[error(
        "the mount is read-only; add packages with `providerfs fetch` or `providerfs import`, or mount without --read-only"
    )]
    ReadOnlyMount,
    #[error("the caller's volume is mounted read-only; remove its readOnly, or run the client through the wrapper")]
    ReadOnlyVolume,
    #[error(
        "only Terraform, OpenTofu and TFLint may install; change the cache with `providerfs import` or `providerfs \
         remove`, or if this is a renamed client, mount with --installer {}",
        text::shell_word(.0)
    )]
    NotAnInstaller(String),
    #[error(
        "only Terraform, OpenTofu and TFLint may install; to add packages, put them in a directory outside the mount and \
         run `providerfs import` on it; keep any other cache or file outside the mount"
    )]
    ByHand,
    #[error(
        "Terragrunt's provider cache server may not write into the mount; turn it off, since providerfs replaces it, or \
         point TG_PROVIDER_CACHE_DIR outside the mount"
    )]
    ProviderCacheServer,
    #[error("uid {0} may not install; mount with --allow-install {0}")]
    Uid(u32),
    #[error(
        "the caller is not visible from the server's PID namespace; set shareProcessNamespace on the pod, or hostPID \
         on the DaemonSet, or start the container with --pid=host"
    )]
    Invisible,
    #[error("what is in the cache never changes; use `providerfs remove` or `providerfs import --replace`")]
    Immutable,
    #[error(
        "modes and owners in the cache never change, and grant nothing; to let other users in, mount with --allow-other or \
         --allow-install"
    )]
    FixedPermissions,
    #[error("this is not where a provider or a TFLint plugin goes; keep other files and caches outside the mount")]
    NotAPackage,
    #[error(
        "this is the flat layout of Terraform 0.12 and earlier, and the mount needs 0.13 or later; give the old client a \
         plain TF_PLUGIN_CACHE_DIR of its own"
    )]
    FlatLayout,
    #[error("a file beside the packages must stay empty, as a lock file does; keep other files outside the mount")]
    NotEmpty,
    #[error(
        "the links and dot-files of the mirror {} cannot be copied ({error}); fix that, or run the client with \
         `providerfs run`, which links to the mirror",
        mirror.display()
    )]
    UnreadableMirror { mirror: PathBuf, error: std::io::Error },
    #[error(
        "the cache holds {id} with other contents ({difference}); if the new ones are right, run `providerfs remove {}`, \
         after `unpin` if it is pinned, and install again; `providerfs verify` tells if the cached ones are damaged",
        text::shell_word(&id.selector())
    )]
    Differs { id: PackageId, difference: String },
    #[error("the package was not published: {0}; get a sound copy of it and install again")]
    Flawed(#[from] Flaw),
    #[error(
        "an install may only make directories and write regular files from start to end; replace any link in the \
         package with a copy, or add the package with `providerfs import`"
    )]
    Unsupported,
    #[error("the mount started or was restarted in the middle of this install; run `init` again")]
    Interrupted,
    #[error("{0} has reached its limit of {1} {2}; try again when it has fewer")]
    Limit(String, usize, &'static str),
    #[error("the server cannot read who is calling: {0}; raise its limit on open files, and try again")]
    Unidentified(std::io::Error),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Blocked(#[from] Blocked),
    #[error(
        "it is another user's private package; install it from your own source, or mount with --share-authenticated"
    )]
    Private,
    #[error("{0}")]
    StoreLost(String),
    #[error("{id} cannot be served: {error}; run `providerfs verify --repair` and install it again")]
    Unreadable { id: PackageId, error: String },
}

impl Reason {
    pub fn errno(&self) -> i32 {
        match self {
            Self::ReadOnlyMount
            | Self::ReadOnlyVolume
            | Self::NotAnInstaller(_)
            | Self::ByHand
            | Self::ProviderCacheServer
            | Self::FixedPermissions
            | Self::FlatLayout
            | Self::NotEmpty
            | Self::UnreadableMirror { .. }
            | Self::Uid(_)
            | Self::Invisible
            | Self::Immutable
            | Self::NotAPackage
            | Self::Differs { .. }
            | Self::Unsupported => libc::EROFS,
            Self::Flawed(Flaw::TooLarge | Flaw::Bomb) => libc::EFBIG,
            Self::Flawed(Flaw::TooManyEntries) => libc::EDQUOT,
            Self::Flawed(Flaw::TooDeep(_) | Flaw::NameTooLong) => libc::ENAMETOOLONG,
            Self::Flawed(Flaw::BadName(_) | Flaw::Escapes(_) | Flaw::FileAndDirectory(_)) => libc::EINVAL,
            Self::Flawed(Flaw::NoExecutable(_) | Flaw::Truncated { .. }) => libc::ENOEXEC,
            Self::Blocked(_) | Self::Private => libc::EPERM,
            Self::Limit(..) | Self::Unidentified(_) => libc::EMFILE,
            Self::Store(error) => error.lack_of_space().unwrap_or(libc::EIO),
            Self::Interrupted | Self::StoreLost(_) | Self::Unreadable { .. } => libc::EIO,
        }
    }

    /// The reason for refusing a file that is not inside any package.
    pub fn misplaced(path: &str) -> Self {
        match path.split_once('/') {
            Some((platform, name)) if platform.parse::<Platform>().is_ok() && !name.contains('/') => Self::FlatLayout,
            _ => Self::NotAPackage,
        }
    }

    pub fn unreadable(id: &PackageId, error: impl ToString) -> Self {
        Self::Unreadable { id: id.clone(), error: error.to_string() }
    }

    pub fn at(self, path: impl Into<String>) -> FsError {
        FsError::Refused(Box::new(Refused { path: path.into(), reason: self, is_publication: false }))
    }
}
