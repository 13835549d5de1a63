//! Why an operation failed: the error number for the caller, and the cause and remedy for the log.

use crate::package::{Flaw, PackageId};
use crate::store::StoreError;
use crate::text;

#[derive(Debug)]
pub enum FsError {
    /// An everyday answer such as ENOENT, or the repeat of a refusal that has been logged.
    Plain(i32),
    /// The caller must look the path up again: the inode is an earlier server's, or only for scans.
    Stale,
    Refused {
        path: String,
        reason: Box<Reason>,
    },
}

pub const NOT_FOUND: FsError = FsError::Plain(libc::ENOENT);
pub const BAD_HANDLE: FsError = FsError::Plain(libc::EBADF);

#[derive(Debug, thiserror::Error)]
pub enum Reason {
    #[error(
        "the mount is read-only; add packages with `providerfs fetch` or `providerfs import`, or mount without --read-only"
    )]
    ReadOnlyMount,
    #[error(
        "only Terraform, OpenTofu and TFLint may install; change the cache with `providerfs import` or `providerfs \
         remove`, or if this is a renamed client, mount with --installer {}",
        text::shell_word(.0)
    )]
    NotAnInstaller(String),
    #[error("uid {0} may not install; mount with --allow-install {0}")]
    Uid(u32),
    #[error(
        "the caller is not visible from the daemon's PID namespace; set shareProcessNamespace on the pod, or hostPID \
         on the DaemonSet, or start the container with --pid=host"
    )]
    Invisible,
    #[error("what is in the cache never changes; use `providerfs remove` or `providerfs import --replace`")]
    Immutable,
    #[error("this is not where a provider or a TFLint plugin goes; keep other files outside the mount")]
    NotAPackage,
    #[error(
        "the cache holds {id} with other contents ({difference}); if the new ones are right, run `providerfs remove {}` \
         and install again; `providerfs verify` tells if the cached ones are damaged",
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
    #[error("too many installs or files are in progress at once; try again when some have ended")]
    Overloaded,
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("{id} cannot be served: {error}; run `providerfs verify --repair` and install it again")]
    Unreadable { id: PackageId, error: String },
}

impl Reason {
    pub fn errno(&self) -> i32 {
        match self {
            Self::ReadOnlyMount
            | Self::NotAnInstaller(_)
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
            Self::Overloaded => libc::EMFILE,
            Self::Store(error) => error.lack_of_space().unwrap_or(libc::EIO),
            Self::Interrupted | Self::Unreadable { .. } => libc::EIO,
        }
    }

    pub fn unreadable(id: &PackageId, error: impl ToString) -> Self {
        Self::Unreadable { id: id.clone(), error: error.to_string() }
    }

    pub fn at(self, path: impl Into<String>) -> FsError {
        FsError::Refused { path: path.into(), reason: Box::new(self) }
    }
}
