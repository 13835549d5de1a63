//! What can go wrong with a store, each with its remedy.

use std::io;
use std::path::{Path, PathBuf};

use crate::package::blocks::Blocked;

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("cannot {action} {}: {error}{}", path.display(), remedy(error))]
    Io { action: &'static str, path: PathBuf, error: io::Error },
    #[error(
        "the store {} has format {found}, newer than format {supported} that this providerfs reads; \
         upgrade providerfs, or choose another store with --store",
        root.display()
    )]
    NewerFormat { root: PathBuf, found: u32, supported: u32 },
    #[error(
        "{} is not a providerfs store, and is not empty (it holds {entry:?}); choose a new or empty directory with --store",
        root.display()
    )]
    NotAStore { root: PathBuf, entry: String },
    #[error(
        "the store {} belongs to uid {owner}, and this is uid {uid}; run the command as its owner, or choose another \
         store with --store",
        root.display()
    )]
    NotOwner { root: PathBuf, owner: u32, uid: u32 },
    #[error(
        "the store {} is on a filesystem that is mounted noexec, so its copies cannot run; choose another with \
         PROVIDERFS_STORE",
        root.display()
    )]
    NoExec { root: PathBuf },
    #[error(
        "the store {} has been deleted or moved; put it back, or run `providerfs mount` to go on with an empty one",
        root.display()
    )]
    Vanished { root: PathBuf },
    #[error(
        "the store {} has been replaced by one of uid {owner}; run `chown -R {uid}` on it",
        root.display()
    )]
    NewOwner { root: PathBuf, owner: u32, uid: u32 },
    #[error(
        "the store {} has been replaced by one that lacks the files of {package}; let the restore finish, or run \
         `providerfs verify --repair`",
        root.display()
    )]
    Incomplete { root: PathBuf, package: String },
    #[error(
        "the store {} has been replaced by one without the same generation {number}; put it back, or unmount and choose \
         a generation again",
        root.display()
    )]
    OtherHistory { root: PathBuf, number: u64 },
    #[error("{} is damaged: {cause}; {}", path.display(), remedy_for_damage(path))]
    Damaged { path: PathBuf, cause: String },
    #[error("the store has no generation {number}; the current one is {current}")]
    NoGeneration { number: u64, current: u64 },
    #[error("generation {number} has been collected; `providerfs generations` shows those that are left")]
    Collected { number: u64 },
    #[error(
        "generation {number} needs {packages}, whose bytes have been collected or are damaged, so nothing was changed; \
         fetch or install what you need again"
    )]
    Gone { number: u64, packages: String },
    #[error("{packages} is pinned, so nothing was changed; run `providerfs unpin` on it first")]
    Pinned { packages: String },
    #[error("generation {number} was not brought back, because {blocked}")]
    Blocked { number: u64, blocked: Blocked },
    #[error("{} stayed locked for minutes; resume or end the stopped providerfs process that holds it", path.display())]
    Locked { path: PathBuf },
}

fn remedy(error: &io::Error) -> &'static str {
    match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
            "; free some space on the store's disk, as `providerfs gc --max-size` does, and try again"
        }
        io::ErrorKind::PermissionDenied => {
            "; run the command as the store's owner, or choose another store with --store"
        }
        io::ErrorKind::ReadOnlyFilesystem | io::ErrorKind::NotADirectory | io::ErrorKind::AlreadyExists => {
            "; choose a writable directory outside any providerfs mount with --store"
        }
        _ => "",
    }
}

fn remedy_for_damage(path: &Path) -> &'static str {
    match path.file_name().and_then(|name| name.to_str()) {
        Some("format") => "restore it from a backup, or start a new store with --store",
        Some(name) if name.ends_with("blocks.json") => {
            "delete it, and run `providerfs block` again for what must stay out"
        }
        Some("pins.json") => "delete it, and run `providerfs pin` again for what must stay",
        _ => "run `providerfs verify --repair`",
    }
}

impl StoreError {
    pub(crate) fn is_not_found(&self) -> bool {
        matches!(self, Self::Io { error, .. } if error.kind() == io::ErrorKind::NotFound)
    }

    /// Whether a file is corrupt or missing, so that a retry would fail too. Other I/O errors may be transient.
    pub(super) fn is_damage(&self) -> bool {
        matches!(self, Self::Damaged { .. }) || self.is_not_found()
    }

    /// The error number, if the cause is a lack of space.
    pub fn lack_of_space(&self) -> Option<i32> {
        match self {
            Self::Io { error, .. } => error.raw_os_error().filter(|code| matches!(*code, libc::ENOSPC | libc::EDQUOT)),
            _ => None,
        }
    }
}

pub(super) trait Context<T> {
    fn context(self, action: &'static str, path: &Path) -> Result<T, StoreError>;
}

impl<T> Context<T> for io::Result<T> {
    fn context(self, action: &'static str, path: &Path) -> Result<T, StoreError> {
        self.map_err(|error| StoreError::Io { action, path: path.to_owned(), error })
    }
}
