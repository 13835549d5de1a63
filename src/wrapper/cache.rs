//! Where the wrapper's packages are: on a mount, or else in the shared copies of the user's own store.

use std::fs::File;
use std::path::{Path, PathBuf};

use super::copies::Copies;
use crate::control::inbox::{self, Connection, InboxClaim, InboxError, Record};
use crate::package::PackageId;
use crate::store::{self, Heartbeat};
use crate::sys;

pub enum Cache {
    Mount(PathBuf),
    Copies(Copies),
}

/// A package that is protected from `gc` for now, without being recorded as used.
pub struct Reserved {
    pub id: PackageId,
    pub directory: PathBuf,
    pub h1: String,
    _record: Option<File>,
}

/// Whether a live mount, served by any providerfs release, is at this resolved path.
pub fn is_mount(path: &Path) -> bool {
    path.join(inbox::FILE_NAME).exists()
        || (sys::filesystem_of(path).is_some_and(|found| found.served_store.is_some()) && path.read_dir().is_ok())
}

impl Cache {
    /// The package's directory in this cache, which working directories link to.
    pub fn path_of(&self, id: &PackageId) -> PathBuf {
        match self {
            Self::Mount(mount) => mount.join(id.path()),
            Self::Copies(copies) => copies.store().copies_directory().join(id.path()),
        }
    }

    /// The providers that the store's owner or this uid has got from a source, the last used first.
    pub fn recent(&self) -> Vec<PackageId> {
        match self {
            Self::Mount(mount) => inbox::read_recent(mount).unwrap_or_default(),
            Self::Copies(copies) => copies.recent(),
        }
    }

    /// Protects a stored package from `gc`. Makes a missing shared copy only if its size fits in `budget`.
    pub fn reserve(&self, id: PackageId, budget: &mut u64) -> Option<Reserved> {
        let (record, _record): (Record, Option<File>) = match self {
            Self::Mount(mount) => inbox::open_record(mount, &id).ok()?.map(|(record, file)| (record, Some(file)))?,
            Self::Copies(copies) => (copies.reserve(&id, budget).ok()??, None),
        };
        Some(Reserved { directory: self.path_of(&id), id, h1: record.h1, _record })
    }

    /// Returns `None` if the store does not have the provider.
    pub fn record(&self, id: &PackageId) -> Result<Option<Record>, InboxError> {
        match self {
            Self::Mount(mount) => Ok(inbox::open_record(mount, id)?.map(|(record, _)| record)),
            Self::Copies(copies) => Ok(copies.record(id)?),
        }
    }

    pub fn connect(&self) -> Result<Connection, InboxError> {
        match self {
            Self::Mount(mount) => Connection::open(mount),
            Self::Copies(copies) => copies.connect(),
        }
    }

    /// Waits for the claim on `job`. Returns `None` if the package's record changes from `known` first.
    pub fn claim(&self, id: &PackageId, job: String, known: Option<&Record>) -> Result<Option<Heartbeat>, InboxError> {
        let is_done = || self.record(id).is_ok_and(|record| record.is_some() && record.as_ref() != known);
        store::wait_for(
            InboxClaim { connection: self.connect()?, id: id.clone(), job },
            &format!("storing {id}"),
            is_done,
        )
    }

    /// Makes the package available at [`Self::path_of`], and protects it from `gc`. On a mount, the protection lasts
    /// while the returned file is open.
    pub fn hold(&self, id: &PackageId, record: &Record) -> Result<Option<File>, InboxError> {
        match self {
            Self::Mount(mount) => Ok(Some(File::open(mount.join(id.path()).join(&record.executable))?)),
            Self::Copies(copies) if copies.hold(id)?.is_some_and(|held| held.h1 == record.h1) => Ok(None),
            Self::Copies(_) => Err(InboxError::Withdrawn),
        }
    }

    /// Keeps the leases on shared copies across the exec of the client.
    pub fn pass_on_leases(&self) {
        if let Self::Copies(copies) = self {
            copies.pass_on_leases();
        }
    }
}
