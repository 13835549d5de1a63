//! The parts of the core, each of which owns its state, and the few steps that need several of them outside a request.

use std::sync::Arc;
use std::time::Duration;

use super::blobs::Blobs;
use super::client::{Client, Clients, Policy};
use super::error::Reason;
use super::handle::Handles;
use super::host::{Blocking, Host, Kernel, Lane};
use super::ids::InstallNo;
use super::inode::Inodes;
use super::install::{Identity, Install};
use super::journal::{self, Journal, Record, ServerRecord};
use super::locks::Locks;
use super::quota::Quota;
use super::report::Report;
use super::view::View;
use crate::control::inbox::Inbox;
use crate::control::status::{InstallStatus, MountInfo, Status};
use crate::package::{Package, PackageId};
use crate::store::{Generation, Staging, Store};

pub struct Parts {
    pub host: Arc<dyn Host>,
    pub kernel: Arc<dyn Kernel>,
    pub info: MountInfo,
    pub epoch: u64,
    pub policy: Policy,
    pub store: Store,
    pub staging: Arc<Staging>,
    pub inbox: Arc<Inbox>,
    pub journal: Arc<Journal>,
    pub blobs: Blobs,
    pub view: View,
    pub clients: Clients,
    pub install_quota: Quota,
    pub inodes: Inodes,
    pub handles: Handles,
    pub locks: Locks,
    pub report: Report,
}

impl Parts {
    pub fn has_passthrough(&self) -> bool {
        self.kernel.fallback_reason().is_none()
    }

    /// Shows the store's current generation, and has the kernel ask again about what differs. `known` may spare reading it.
    pub fn catch_up(&self, blocking: Blocking, known: &Arc<Generation>) {
        let invalidate = |directory: &str| {
            let inode = self.inodes.numbers.of_path(directory);
            if self.inodes.get(inode).is_some() {
                self.kernel.invalidate_attributes(inode);
            }
        };
        if self.view.swap(blocking, known, self.host.now(), invalidate) {
            self.record_server();
            self.blobs.close_descriptors(blocking);
        }
    }

    pub fn record_server(&self) {
        let generation: u64 = self.view.current().number;
        self.journal.put(&Record::Server(ServerRecord { version: journal::VERSION, epoch: self.epoch, generation }));
    }

    /// It is in the journal only once its process has it.
    pub fn new_install(&self, id: PackageId, client: &Client, uid: u32) -> Result<Install, Reason> {
        let identity = Identity {
            number: InstallNo(self.handles.next_id().0),
            id,
            pid: client.pid,
            process_started: client.started,
            uid,
            is_guest: !self.policy.speaks_for_owner(uid),
            program: client.full_name(),
            started: self.host.wall_clock(),
        };
        Ok(Install::new(identity, self.install_quota.take(uid)?, Arc::clone(&self.journal)))
    }

    /// Fails while the store at this mount's path cannot be served.
    pub fn require_store(&self) -> Result<(), Reason> {
        self.view.follower.problem().map_or(Ok(()), |problem| Err(Reason::StoreLost(problem)))
    }

    pub fn require_installable(&self, id: &PackageId) -> Result<(), Reason> {
        Ok(self.view.follower.rules().check_install(id)?)
    }

    /// A blocked package is still shown by a fixed generation, or until the store has withdrawn it. Another user's private package
    /// can be reached through a descriptor.
    pub fn require_readable(&self, package: &Package, uid: u32) -> Result<(), Reason> {
        if !self.policy.may_read(uid, &package.origin) {
            return Err(Reason::Private);
        }
        Ok(self.view.follower.rules().check(&package.id)?)
    }

    /// Logs from any thread.
    pub fn warn(&self, message: String) {
        self.host.spawn(Lane::Background, 0, Box::new(move |_| tracing::warn!("{message}")));
    }

    /// Takes an install from its process. It may be in a write or a publication, so its space is freed in the background.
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
        self.host.spawn(Lane::Publish, install.uid, Box::new(move |blocking| install.free(blocking, Duration::MAX)));
    }

    pub fn installs(&self) -> Vec<Arc<Install>> {
        self.clients.all().iter().flat_map(|client| client.installs()).collect()
    }

    /// This is the probe, so it takes no lock that is ever held across I/O.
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
            mount: self.info.clone(),
            store_id: Some(self.view.follower.store_id()),
            store_problem: self.view.follower.problem(),
            generation: generation.number,
            packages: generation.packages.len(),
            size: generation.size(),
            read_only: self.policy.read_only,
            read_path: if self.has_passthrough() { "passthrough" } else { "fallback" }.to_owned(),
            fallback_reason: self.kernel.fallback_reason().map(str::to_owned),
            open_files: self.handles.len(),
            inodes: self.inodes.len(),
            installs: installs.collect(),
            counters,
            savings: self.inbox.savings(),
            refusals,
            blocks: rules.rules.clone(),
            block_faults: rules.holds.iter().map(|hold| hold.reason.clone()).collect(),
            block_holds: rules.holds.clone(),
        }
    }
}
