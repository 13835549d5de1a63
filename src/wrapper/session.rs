//! The directory that one wrapped `init` keeps in the data directory: the client's private cache, and a journal.
//!
//! The client links its providers into the private cache, so the links work even if the wrapper is killed. The journal
//! lets the next wrapped command finish the job. Each `init` has its own, as projects can share a data directory.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::client::fingerprint;
use super::lock::{self, LockBackup};
use super::reconcile::Skipped;
use super::release::Release;
use super::workdir::{DATA_VARIABLE, USUAL_NAME, Workdir};
use crate::package::PackageId;
use crate::sys::files::{self, LockedDirectory};
use crate::terraform::config;

const PREFIX: &str = ".providerfs-init-";
const JOURNAL_NAME: &str = "journal.json";

/// What is needed to finish or undo an `init`. Saved before the wrapper changes anything in the project.
#[derive(Default, Serialize, Deserialize)]
pub struct Journal {
    /// The hash of the project's path, if `TF_DATA_DIR` is set and so may be shared. Otherwise the project may move.
    project: Option<String>,
    pub release: Release,
    pub test_directory: Option<PathBuf>,
    pub lock: LockBackup,
    /// The `h1:` of each package in the private cache.
    pub offered: BTreeMap<PackageId, String>,
    /// The packages that the wrapper links into the working directory ahead of the client.
    pub linked: Vec<PackageId>,
    /// The locked packages that the working directory had from the start.
    pub installed: Vec<PackageId>,
    pub skipped: Skipped,
    pub offline: Option<Offline>,
}

/// How the client is made to take its list of versions from the private cache, in an outage.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Offline {
    /// Pass the cache as an implied mirror. The client still asks the registries for every other provider.
    Mirror,
    /// Pass the cache as `-plugin-dir`, where an implied mirror would not work. The client then asks no source.
    PluginDir,
}

pub struct Session {
    pub workdir: Workdir,
    pub journal: Journal,
    directory: LockedDirectory,
    /// How many parent directories were created for `directory`.
    new_parents: usize,
}

fn project_key(workdir: &Workdir) -> Option<String> {
    config::path_variable(DATA_VARIABLE).map(|_| fingerprint(workdir.project.canonicalize().ok()))
}

impl Session {
    pub fn begin(workdir: &Workdir, parent: &Path, installs_modules: bool) -> io::Result<Self> {
        let parent: PathBuf = files::resolve(parent)?;
        let new_parents: usize = parent.ancestors().take_while(|path| !path.exists()).count();
        // A client that installs modules leaves this directory's mode to the umask. Otherwise it is at most 0755.
        if installs_modules {
            std::fs::create_dir_all(&parent)?;
        }
        let directory: LockedDirectory = LockedDirectory::create(&parent, PREFIX)?;
        let journal = Journal { project: project_key(workdir), ..Journal::default() };
        Ok(Self { workdir: workdir.clone(), journal, directory, new_parents })
    }

    /// The sessions of this project whose wrappers were killed. Deletes any with no journal, which need no finishing.
    pub fn abandoned(workdir: &Workdir) -> Vec<Self> {
        let mut sessions: Vec<Self> = Vec::new();
        let parents: [PathBuf; 2] = [workdir.data.clone(), workdir.project.join(USUAL_NAME)];
        for directory in parents.iter().flat_map(|parent| LockedDirectory::abandoned(parent, PREFIX)) {
            let bytes: Vec<u8> = std::fs::read(directory.path().join(JOURNAL_NAME)).unwrap_or_default();
            match serde_json::from_slice::<Journal>(&bytes) {
                Ok(journal) if journal.project == project_key(workdir) => {
                    sessions.push(Self { workdir: workdir.clone(), journal, directory, new_parents: 0 });
                }
                Ok(_) => {}
                Err(_) => _ = directory.delete(),
            }
        }
        sessions
    }

    pub fn save(&self) -> io::Result<()> {
        std::fs::write(self.path().join(JOURNAL_NAME), serde_json::to_vec(&self.journal)?)
    }

    pub fn path(&self) -> &Path {
        self.directory.path()
    }

    pub fn cache(&self) -> PathBuf {
        self.path().join("cache")
    }

    /// Makes the private cache's entry for a package lead to this directory.
    pub fn offer(&self, id: &PackageId, directory: &Path) -> io::Result<()> {
        files::set_link(&self.cache().join(id.path()), directory)
    }

    /// The packages that the client has linked to the private cache, each with the place of its files.
    pub fn chosen(&self) -> impl Iterator<Item = (PackageId, PathBuf)> {
        let name: &std::ffi::OsStr = self.path().file_name().unwrap_or_default();
        let ours = self.workdir.links().into_iter().filter(move |(_, target)| target.iter().any(|part| part == name));
        ours.map(|(id, _)| (self.cache().join(id.path()), id))
            .map(|(entry, id)| (id, entry.read_link().unwrap_or(entry)))
    }

    /// The packages that the client has downloaded or unzipped by itself.
    pub fn installs(&self) -> Vec<(PackageId, PathBuf)> {
        self.chosen().filter(|(_, files)| files.starts_with(self.cache())).collect()
    }

    /// Replaces each link into the private cache by what it led to, and deletes the session.
    pub fn end(&self) -> io::Result<()> {
        for (id, place) in self.chosen() {
            match (place.exists(), place.starts_with(self.path())) {
                (false, _) => self.workdir.unlink(&id),
                (true, true) => self.workdir.move_in(&id, &place)?,
                (true, false) => files::set_link(&self.workdir.path_of(&id), &place)?,
            }
        }
        if self.journal.offline == Some(Offline::PluginDir) {
            let _the_client_may_not_have_written_it = std::fs::remove_file(self.workdir.plugin_path());
        }
        self.journal.lock.amended.iter().for_each(|_| lock::delete_backup(&self.workdir.project));
        self.delete()
    }

    /// Deletes the session's directory, and the parents that were made for it. By itself, this ends a `get`.
    pub fn delete(&self) -> io::Result<()> {
        self.directory.delete()?;
        let _still_in_use = self.path().ancestors().skip(1).take(self.new_parents).try_for_each(std::fs::remove_dir);
        Ok(())
    }

    pub fn warn_of_leftover(&self, error: &io::Error) {
        tracing::warn!("cannot clear {} away: {error}; the next command tries again", self.path().display());
    }
}
