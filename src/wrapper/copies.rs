//! The wrapper's use of the store where there is no mount. It does here what a mount's server would do for it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;

use super::workdir::Workdir;
use crate::blocks::Rules;
use crate::import::{self, Source};
use crate::inbox::{Connection, Inbox, InboxError, Record};
use crate::lockfile::{self, LockFile, Locked};
use crate::package::{Origin, Package, PackageId};
use crate::progress::Silent;
use crate::store::{Candidate, Cause, Check, Existing, Generation, Lease, Leases, Store, StoreError, User};
use crate::sys;

pub struct Copies {
    store: Store,
    root: PathBuf,
    user: User,
    /// The latest generation that has been read, from which the next is cheap to load.
    known: Mutex<Arc<Generation>>,
    leases: Arc<Leases>,
    held: Mutex<Vec<Lease>>,
}

fn entry_of<'a>(lock: &'a LockFile, id: &PackageId) -> Option<&'a Locked> {
    lock.providers.iter().find(|entry| format!("{}@{}", entry.address, entry.version) == id.selector())
}

impl Copies {
    pub fn open(store: Option<&Path>, project: &Path) -> Result<Self> {
        let store: Store = Store::open(store.context("there is no home directory for a store; set PROVIDERFS_STORE")?)?;
        store.require_owner()?;
        store.obey(Rules::of_environment());
        // A client that misses the wrapper could still run a blocked package's copy.
        if let Err(error) = store.withdraw_blocked() {
            tracing::warn!("cannot withdraw what is blocked: {error}");
        }
        let (root, leases): (PathBuf, Arc<Leases>) = (store.copies_directory(), store.leases()?);
        let user: User = User::new(sys::user::uid(), project.canonicalize().ok().as_deref());
        Ok(Self { store, root, user, known: Mutex::default(), leases, held: Mutex::default() })
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    fn current(&self) -> Result<Arc<Generation>, StoreError> {
        let mut known = self.known.lock();
        *known = self.store.advance(&known)?;
        Ok(Arc::clone(&known))
    }

    fn package(&self, id: &PackageId) -> Result<Option<Arc<Package>>, StoreError> {
        Ok(self.current()?.packages.get(id).cloned())
    }

    pub fn record(&self, id: &PackageId) -> Result<Option<Record>, StoreError> {
        Ok(self.package(id)?.map(|package| Record::of(&package)))
    }

    pub fn connect(&self) -> Result<Connection, InboxError> {
        Connection::in_process(&Inbox::new(self.store.clone()), self.current()?)
    }

    /// Gives a provider a sound copy, and keeps it from collection until this is dropped. Returns its `h1:`, or
    /// `None` if the store does not have it.
    pub fn hold(&self, id: &PackageId) -> Result<Option<String>, StoreError> {
        let Some(package) = self.package(id)? else { return Ok(None) };
        let lease: Option<Lease> = self.leases.hold_package(&package)?;
        // A collection looks for leases after it has withdrawn a package, so one of the two sees the other.
        if lease.is_none() || self.package(id)?.is_none_or(|current| current.h1 != package.h1) {
            return Ok(None);
        }
        self.held.lock().extend(lease);
        // A store on a full or read-only disk can still be used.
        let _ = self.store.record_use(id, Some(&self.user));
        self.ensure_copy(&package, Check::Quick)?;
        self.store.require_runnable(&package)?;
        Ok(self.store.copy_of(id).map(|_| package.h1.clone()))
    }

    /// Returns whether there was damage.
    fn ensure_copy(&self, package: &Package, check: Check) -> Result<bool, StoreError> {
        let damage: Option<String> = self.store.ensure_copy(&self.current()?, package, check)?;
        if let Some(damage) = &damage {
            tracing::warn!("replaced the shared copy of {}, in which {damage}", package.id);
        }
        Ok(damage.is_some())
    }

    /// Hashes a copy that a client has found wrong. Returns whether it was damaged, and is sound now.
    pub fn mend(&self, id: &PackageId) -> bool {
        let Ok(Some(package)) = self.package(id) else { return false };
        self.ensure_copy(&package, Check::Thorough).inspect_err(|error| tracing::warn!("{error}")).unwrap_or(false)
    }

    /// Holds each copy that the project uses. Returns the packages that the store lacks.
    pub fn hold_linked(&self, workdir: &Workdir, project: &Path) -> Vec<PackageId> {
        let mut linked: Vec<PackageId> =
            workdir.link_targets().iter().filter_map(|target| self.store.copied_package(target)).collect();
        // A project keeps its links to the versions that it has left behind.
        if let Ok(lock) = lockfile::read(project.join(lockfile::FILE_NAME)) {
            linked.retain(|id| entry_of(&lock, id).is_some());
        }
        let mut missing: Vec<PackageId> = Vec::new();
        for id in linked {
            match self.hold(&id) {
                Ok(Some(_)) => {}
                Ok(None) => missing.push(id),
                Err(error) => tracing::warn!("cannot check the shared copy of {id}: {error}"),
            }
        }
        missing
    }

    /// Lets the command that this process becomes go on holding what is held now.
    pub fn pass_on_leases(&self) {
        if let Err(error) = self.leases.keep_across_exec() {
            tracing::warn!("{error}");
        }
    }

    /// Moves into the store what the client has installed in its private cache, and links to the shared copy
    /// instead. The lock file must vouch for a package; any other stays in the working directory.
    pub fn take_over(&self, workdir: &Workdir, project: &Path, client: &str) {
        let installed: Vec<Source> = workdir.private_installs();
        // What `-plugin-dir` names may be a local build under a release's name.
        if installed.is_empty() || workdir.has_plugin_path() {
            return;
        }
        let Ok(lock) = lockfile::read(project.join(lockfile::FILE_NAME)) else { return };
        for source in installed {
            let Some(entry) = entry_of(&lock, &source.id) else { continue };
            let relink = || -> Result<()> {
                self.add(&source, &entry.hashes, client)?;
                if self.hold(&source.id)?.is_some_and(|h1| entry.hashes.contains(&h1)) {
                    workdir.redirect(&source.id, &self.root)?;
                }
                Ok(())
            };
            if let Err(error) = relink() {
                tracing::debug!("{} stays in the working directory: {error:#}", source.id);
            }
        }
    }

    fn add(&self, source: &Source, locked: &[String], client: &str) -> Result<()> {
        if self.package(&source.id)?.is_some_and(|stored| locked.contains(&stored.h1)) {
            return Ok(());
        }
        let candidate: Candidate =
            import::unpack(source, Origin::new("install", client), Some(&self.store.staging()), &Silent)?;
        if locked.contains(&candidate.package.h1) {
            let cause: Cause = Cause::command(format!("install {}", source.id));
            self.store.publish(&self.current()?, &[candidate], Existing::Keep, cause)?;
        }
        Ok(())
    }
}
