//! Where the wrapper's packages are: on a mount, or else in the shared copies of the user's own store.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::client::Program;
use super::copies::Copies;
use crate::config::{self, CACHE_VARIABLE, Config};
use crate::inbox::{self, Connection, InboxError, Record, Request};
use crate::package::PackageId;
use crate::sys;

pub enum Cache {
    Mount(PathBuf),
    Copies(Copies),
}

/// What the client's settings say about its cache.
pub enum Setting {
    Mount(PathBuf),
    /// The wrapper has been asked to work alone.
    NoMount,
    /// A directory that no mount serves, and that parallel clients cannot share.
    Plain(PathBuf),
    /// That is how users ask for a working directory with no links in it.
    NoCache,
}

pub fn find_setting(program: &Program, directory: &Path) -> Setting {
    if config::wants_no_mount() {
        return Setting::NoMount;
    }
    let configured = || Config::load(program.client_by_name()).ok()?.plugin_cache_dir;
    let Some(cache) = config::path_variable(CACHE_VARIABLE).or_else(configured) else { return Setting::NoCache };
    let mount: Option<PathBuf> = directory.join(&cache).canonicalize().ok().filter(|path| is_mount(path));
    mount.map_or(Setting::Plain(cache), Setting::Mount)
}

/// Whether a live mount of any release is at this resolved path.
pub fn is_mount(path: &Path) -> bool {
    path.join(inbox::FILE_NAME).exists()
        || (sys::filesystem_of(path).is_some_and(|found| found.served_store.is_some()) && path.read_dir().is_ok())
}

impl Cache {
    pub fn on_mount(mount: PathBuf) -> Result<Self> {
        ensure!(
            mount.join(inbox::FILE_NAME).exists(),
            "no providerfs of this release serves {}; run `providerfs reload`",
            mount.display()
        );
        Ok(Self::Mount(mount))
    }

    pub fn copies(&self) -> Option<&Copies> {
        match self {
            Self::Mount(_) => None,
            Self::Copies(copies) => Some(copies),
        }
    }

    /// The directory that working directories link into.
    pub fn root(&self) -> &Path {
        match self {
            Self::Mount(mount) => mount,
            Self::Copies(copies) => copies.root(),
        }
    }

    /// Returns `None` if the store does not have the provider.
    pub fn record(&self, id: &PackageId) -> Result<Option<Record>, InboxError> {
        match self {
            Self::Mount(mount) => inbox::read_record(mount, id),
            Self::Copies(copies) => Ok(copies.record(id)?),
        }
    }

    pub fn connect(&self) -> Result<Connection, InboxError> {
        match self {
            Self::Mount(mount) => Connection::open(mount),
            Self::Copies(copies) => copies.connect(),
        }
    }

    /// Has the package appear under [`Self::root`], and keeps it from collection. On a mount, that lasts for as
    /// long as the returned file is open.
    pub fn hold(&self, id: &PackageId, record: &Record) -> Result<Option<File>, InboxError> {
        match self {
            Self::Mount(mount) => Ok(Some(File::open(mount.join(id.path()).join(&record.executable))?)),
            Self::Copies(copies) if copies.hold(id)?.as_ref() == Some(&record.h1) => Ok(None),
            Self::Copies(_) => Err(InboxError::Withdrawn),
        }
    }

    /// Only a mount keeps these counts, and not for a uid that may not install.
    pub fn count_hits(&self, ids: Vec<PackageId>) {
        if matches!(self, Self::Mount(_)) && !ids.is_empty() {
            let _ = self.connect().and_then(|connection| connection.ask(&Request::Reused { ids }));
        }
    }
}
