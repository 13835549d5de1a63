//! The parts of the core, each of which owns its state, and the few steps that need several of them outside a request.
//!
//! No operation can reach the journal or the store directly: each part writes its records, and `Storage` does the I/O.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use super::client::{Client, Clients, Policy};
use super::error::Reason;
use super::handle::{Backings, Handles};
use super::host::{Blocking, Host, Kernel, Queue};
use super::ids::InstallNo;
use super::inode::{Inodes, Walks};
use super::install::{Identity, Install};
use super::journal::{Journal, Record};
use super::locks::Locks;
use super::report::Report;
use super::storage::Storage;
use super::view::View;
use crate::control::status::{InstallStatus, MountInfo, Status};
use crate::package::{Package, PackageId};
use crate::store::{Generation, Leases, Store, StoreError};

/// What a server is started with.
pub struct Setup {
    pub host: Arc<dyn Host>,
    pub kernel: Arc<dyn Kernel>,
    pub store: Store,
    pub info: MountInfo,
    pub policy: Policy,
    /// From [`first_generation`](super::first_generation).
    pub first: Arc<Generation>,
    pub is_fixed: bool,
    /// The key of the hashed inode numbers, which is the same for every server of a mount.
    pub seed: u64,
    /// How many servers the mount has had before this one.
    pub epoch: u64,
    /// When the mount was made, since boot.
    pub mounted: Duration,
    pub journal: Arc<File>,
    /// The open file on which the mount's servers hold their leases.
    pub leases: Option<File>,
}

pub struct Parts {
    host: Arc<dyn Host>,
    kernel: Arc<dyn Kernel>,
    storage: Storage,
    view: View,
    clients: Clients,
    inodes: Inodes,
    handles: Handles,
    locks: Locks,
    report: Report,
}

impl Parts {
    /// `records` are those that the last server has left in the journal.
    pub fn new(
        setup: Setup,
        leases: &Arc<Leases>,
        journal: &Arc<Journal>,
        records: &[Record],
    ) -> Result<Self, StoreError> {
        let Setup { host, kernel, store, info, policy, first, is_fixed, seed, epoch, mounted, .. } = setup;
        let journal = || Arc::clone(journal);
        Ok(Self {
            view: View::new(store.clone(), Arc::clone(leases), first, is_fixed, epoch, journal())?,
            storage: Storage::new(Arc::clone(&host), store, Arc::clone(leases)),
            clients: Clients::new(policy, mounted, journal()),
            inodes: Inodes::new(seed, epoch, Walks::new(journal(), records, host.now())),
            handles: Handles::new(epoch, Backings::new(Arc::clone(&kernel)), journal()),
            locks: Locks::new(journal()),
            report: Report::new(info),
            host,
            kernel,
        })
    }

    pub fn host(&self) -> &Arc<dyn Host> {
        &self.host
    }

    pub fn kernel(&self) -> &Arc<dyn Kernel> {
        &self.kernel
    }

    pub fn storage(&self) -> &Storage {
        &self.storage
    }

    pub fn view(&self) -> &View {
        &self.view
    }

    pub fn clients(&self) -> &Clients {
        &self.clients
    }

    pub fn policy(&self) -> &Policy {
        self.clients.policy()
    }

    pub fn inodes(&self) -> &Inodes {
        &self.inodes
    }

    pub fn handles(&self) -> &Handles {
        &self.handles
    }

    pub fn locks(&self) -> &Locks {
        &self.locks
    }

    pub fn report(&self) -> &Report {
        &self.report
    }

    pub fn has_passthrough(&self) -> bool {
        self.kernel.fallback_reason().is_none()
    }

    /// Switches to the store's current generation, and invalidates changed directories. `known` may save reading it.
    pub fn catch_up(&self, blocking: Blocking, known: &Arc<Generation>) {
        let invalidate = |directory: &str| {
            let inode = self.inodes.numbers.of_path(directory);
            if self.inodes.get(inode).is_some() {
                self.kernel.invalidate_attributes(inode);
            }
        };
        if self.view.swap(blocking, known, self.host.now(), invalidate) {
            self.storage.blobs().close_descriptors(blocking);
        }
    }

    /// Makes an install, which is not journalled until it is passed to [`Client::add_install`].
    pub fn new_install(&self, id: PackageId, client: &Client, uid: u32) -> Result<Install, Reason> {
        let identity = Identity {
            number: InstallNo(self.handles.next_id().0),
            id,
            pid: client.pid,
            process_started: client.started,
            uid,
            is_guest: !self.policy().speaks_for_owner(uid),
            program: client.full_name(),
            started: self.host.wall_clock(),
        };
        self.clients.new_install(identity)
    }

    /// Fails while the store at this mount's path cannot be served.
    pub fn require_store(&self) -> Result<(), Reason> {
        self.view.follower.problem().map_or(Ok(()), |problem| Err(Reason::StoreLost(problem)))
    }

    pub fn require_installable(&self, id: &PackageId) -> Result<(), Reason> {
        Ok(self.view.follower.rules().check_install(id)?)
    }

    /// Fails if the package is blocked, or private to another user. A blocked one is still shown by a fixed generation
    /// or until the store withdraws it, and a private one can be reached through a descriptor.
    pub fn require_readable(&self, package: &Package, uid: u32) -> Result<(), Reason> {
        if !self.policy().may_read(uid, &package.origin) {
            return Err(Reason::Private);
        }
        Ok(self.view.follower.rules().check(&package.id)?)
    }

    /// Logs a warning on a background worker, so that a request thread can call this.
    pub fn warn(&self, message: String) {
        self.host.spawn(Queue::Background, 0, Box::new(move |_| tracing::warn!("{message}")));
    }

    /// Removes an install from its process. Frees its space in the background, since a write may be in progress.
    pub fn discard(&self, _: Blocking, client: &Client, install: Arc<Install>) {
        if !client.remove_install(&install) {
            return;
        }
        let is_lost: bool = install.draft().abandon();
        if is_lost {
            self.report.count(|counters| counters.discarded += 1);
            let Identity { program, pid, id, .. } = &**install;
            tracing::info!("{program} (pid {}) did not complete its install of {id}; nothing was published", pid.0);
        }
        self.host.spawn(Queue::Publish, install.uid, Box::new(move |blocking| install.free(blocking, Duration::MAX)));
    }

    pub fn installs(&self) -> Vec<Arc<Install>> {
        self.clients.all().iter().flat_map(|client| client.installs()).collect()
    }

    /// The mount's status. Health probes read it, so this takes no lock that is ever held across I/O.
    pub fn status(&self) -> Status {
        let generation: Arc<Generation> = self.view.current();
        let pending = self.installs().into_iter().filter(|install| install.draft().is_pending());
        let installs = pending.map(|install| InstallStatus {
            package: install.id.path().to_owned(),
            program: install.program.clone(),
            pid: install.pid.0,
            uid: install.uid,
            bytes: install.draft().bytes(),
            started: install.started,
        });
        let ((counters, refusals), rules) = (self.report.read(), self.view.follower.rules());
        Status {
            mount: self.report.info().clone(),
            store_id: Some(self.view.follower.store_id()),
            store_problem: self.view.follower.problem(),
            generation: generation.number,
            packages: generation.packages.len(),
            size: generation.size(),
            read_only: self.policy().read_only,
            read_path: if self.has_passthrough() { "passthrough" } else { "fallback" }.to_owned(),
            fallback_reason: self.kernel.fallback_reason().map(str::to_owned),
            open_files: self.handles.len(),
            inodes: self.inodes.len(),
            installs: installs.collect(),
            counters,
            savings: self.storage.inbox().savings(),
            refusals,
            blocks: rules.rules.clone(),
            block_faults: rules.holds.iter().map(|hold| hold.reason.clone()).collect(),
            block_holds: rules.holds.clone(),
        }
    }
}
