//! The wrapper's direct use of the store when there is no mount, doing the work of a mount's server.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;

use crate::control::inbox::{Connection, Inbox, InboxError, Record};
use crate::package::blocks::Rules;
use crate::package::{Package, PackageId};
use crate::store::{Check, Generation, Lease, Leases, Store, StoreError, User};
use crate::sys;

pub struct Copies {
    store: Store,
    user: User,
    /// The latest generation read so far, which makes loading the next one cheap.
    known: Mutex<Arc<Generation>>,
    leases: Arc<Leases>,
    held: Mutex<Vec<Lease>>,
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
        let leases: Arc<Leases> = store.leases()?;
        let user: User = User::new(sys::user::uid(), project.canonicalize().ok().as_deref());
        Ok(Self { store, user, known: Mutex::default(), leases, held: Mutex::default() })
    }

    pub fn store(&self) -> &Store {
        &self.store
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

    pub fn recent(&self) -> Vec<PackageId> {
        self.current().map(|generation| self.store.recent_providers(&generation, self.user.uid)).unwrap_or_default()
    }

    /// [Reserves](Self::reserve) a provider, and notes its use.
    pub fn hold(&self, id: &PackageId) -> Result<Option<Record>, StoreError> {
        // Ignore a failure to record the use, so that a store on a full or read-only disk still works.
        Ok(self.reserve(id, &mut { u64::MAX })?.inspect(|_| _ = self.store.record_use(id, Some(&self.user))))
    }

    /// Ensures that a provider has an intact shared copy, and protects it from `gc` until `self` is dropped. Returns
    /// `None` if the store lacks the provider, or if a new copy would exceed `budget`.
    pub fn reserve(&self, id: &PackageId, budget: &mut u64) -> Result<Option<Record>, StoreError> {
        let Some(package) = self.package(id)? else { return Ok(None) };
        let cost: u64 = if self.store.copy_of(id).is_some() { 0 } else { package.size() };
        let Some(rest) = budget.checked_sub(cost) else { return Ok(None) };
        *budget = rest;
        let lease: Option<Lease> = self.leases.hold_package(&package)?;
        // Recheck after leasing: `gc` withdraws first and then looks for leases, so one side sees the other.
        if lease.is_none() || self.package(id)?.is_none_or(|current| current.h1 != package.h1) {
            return Ok(None);
        }
        self.held.lock().extend(lease);
        self.ensure_copy(&package, Check::Quick)?;
        self.store.require_runnable(&package)?;
        Ok(self.store.copy_of(id).map(|_| Record::of(&package)))
    }

    /// Creates or repairs the package's shared copy. Returns whether it was damaged.
    fn ensure_copy(&self, package: &Package, check: Check) -> Result<bool, StoreError> {
        let damage: Option<String> = self.store.ensure_copy(&self.current()?, package, check)?;
        if let Some(damage) = &damage {
            tracing::warn!("replaced the shared copy of {}, in which {damage}", package.id);
        }
        Ok(damage.is_some())
    }

    pub fn repair(&self, id: &PackageId) -> bool {
        let Ok(Some(package)) = self.package(id) else { return false };
        self.ensure_copy(&package, Check::Thorough).inspect_err(|error| tracing::warn!("{error}")).unwrap_or(false)
    }

    /// Keeps the current leases across the exec of the client.
    pub fn pass_on_leases(&self) {
        if let Err(error) = self.leases.keep_across_exec() {
            tracing::warn!("{error}");
        }
    }
}
