//! Why one package was not imported. The caller names the package; these give the cause and remedy.

use std::io;
use std::path::{Path, PathBuf};

use crate::package::Flaw;
use crate::package::blocks::Blocked;
use crate::store::StoreError;
use crate::terraform::address::Invalid;

#[derive(Debug, thiserror::Error)]
pub enum ImportError {
    #[error("cannot read {}: {error}; check the path and its permissions", path.display())]
    Read { path: PathBuf, error: io::Error },
    #[error("it is not a zip archive, or is cut short ({0}); download it again")]
    NotAZip(String),
    #[error("its entry {name:?} is damaged ({cause}); download it again")]
    DamagedEntry { name: String, cause: String },
    #[error("its entry {name:?} cannot be unpacked ({cause}); pack it again with plain deflate, as the clients need")]
    UnsupportedEntry { name: String, cause: String },
    #[error("{} is a dangling symlink; fix or delete it", .0.display())]
    Dangling(PathBuf),
    #[error("{} is neither a file, a link to a file nor a directory; take it out of the package", .0.display())]
    Special(PathBuf),
    #[error("{0}; get a sound copy of the package")]
    Flawed(#[from] Flaw),
    #[error(
        "the store holds this version with other contents ({0}); if the new ones are right, use `import --replace`"
    )]
    Conflict(String),
    #[error("{0}")]
    Unnamed(&'static str),
    #[error(transparent)]
    Blocked(#[from] Blocked),
    #[error(transparent)]
    Name(#[from] Invalid),
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl ImportError {
    pub(super) fn reading(path: &Path) -> impl Fn(io::Error) -> Self {
        move |error| Self::Read { path: path.to_owned(), error }
    }
}
