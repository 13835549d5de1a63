//! Taking over the installs in progress, with their drafts, their staged bytes and their open files.
//!
//! The last server may have died at any point of a request, which the kernel then sends again. So each record is
//! written only when what it says is true of the store, and each change to a draft can be repeated.

use std::collections::HashMap;
use std::sync::Arc;

use super::generations::Generations;
use crate::control::status::Refusal;
use crate::fs::client::Client;
use crate::fs::error::Reason;
use crate::fs::handle::Handle;
use crate::fs::host::{Blocking, Details, Process};
use crate::fs::ids::{InodeNo, InstallNo, ProcessId, ThreadId};
use crate::fs::inode::Target;
use crate::fs::install::{Identity, Install, Publication, Sink, Writer};
use crate::fs::journal::{
    DraftRecord, EntryKind, EntryRecord, Journal, OpenDraftRecord, PhaseRecord, Purpose, TailRecord,
};
use crate::fs::parts::Parts;
use crate::package::PackageId;
use crate::store::Salvage;

/// Each `restore` function returns `None` for a record that is of no more use.
pub struct Installs<'a> {
    parts: &'a Parts,
    blocking: Blocking,
    salvage: Salvage<'a>,
    installs: HashMap<InstallNo, Arc<Install>>,
}

impl<'a> Installs<'a> {
    pub fn new(parts: &'a Parts, blocking: Blocking) -> Self {
        Self { parts, blocking, salvage: parts.storage().salvage(blocking), installs: HashMap::new() }
    }

    pub fn restore(
        &mut self,
        pid: ProcessId,
        uid: u32,
        id: PackageId,
        record: DraftRecord,
        generations: &mut Generations,
    ) -> Option<()> {
        let parts = self.parts;
        let DraftRecord { number, process_started, started, .. } = record;
        let program: String = record.program.clone();
        let details = Details { name: program.clone(), ..Details::default() };
        let process = Process { id: pid, started: process_started, details };
        let is_guest: bool = !parts.policy().speaks_for_owner(uid);
        let identity = Identity { number, id, pid, process_started, uid, is_guest, program, started };
        let install = parts.clients().new_install(identity).ok()?;
        install.draft().restore_install(&record);
        if let PhaseRecord::Published { generation, ref h1 } = record.phase {
            let package = generations.package(generation, &install.id, h1)?;
            let leases = parts.storage().blobs().lease(self.blocking, &package);
            install.lock(self.blocking).keep(Publication { package, generation, leases, time: parts.host().now() });
        }
        self.installs.insert(number, parts.clients().of_process(process).add_install(self.blocking, install));
        Some(())
    }

    /// Restores an install with no journalled draft as failed, so that its later files are not published alone.
    pub fn restore_as_failed(&self, pid: ProcessId, uid: u32, id: PackageId) -> Option<()> {
        let parts = self.parts;
        let client: Arc<Client> =
            parts.clients().identify(self.blocking, &**parts.host(), ThreadId(pid.0), uid).ok()??;
        let install: Install = parts.new_install(id, &client, uid).ok()?;
        self.fail(&client.add_install(self.blocking, install), Reason::Interrupted);
        Some(())
    }

    fn fail(&self, install: &Install, reason: Reason) {
        install.draft().abandon();
        let refusal = Refusal {
            time: self.parts.host().wall_clock(),
            operation: "install".to_owned(),
            path: install.id.path().to_owned(),
            program: install.program.clone(),
            pid: install.pid.0,
            uid: install.uid,
            reason: reason.to_string(),
        };
        self.parts.report().refusal(self.blocking, refusal);
    }

    pub fn restore_entry(&mut self, entry: EntryRecord) -> Option<()> {
        let install: Arc<Install> = Arc::clone(self.installs.get(&entry.install)?);
        let restored: Result<(), Reason> = install.draft().restore_entry(&entry);
        let outcome: Result<(), Reason> = restored.and_then(|()| match entry.kind {
            EntryKind::File { bytes, length, .. } if install.draft().is_pending() => {
                let (storage, path) = (self.parts.storage(), install.full_path(&entry.path));
                let sink: Sink = storage.reopen_sink(self.blocking, &mut self.salvage, bytes, length, &path)?;
                install.lock(self.blocking).restore_sink(entry.path, sink);
                Ok(())
            }
            _ => Ok(()),
        });
        if let Err(reason) = outcome {
            self.fail(&install, reason);
        }
        Some(())
    }

    pub fn stage_tail(&self, tail: &TailRecord, journal: &Journal) {
        let Some(install) = self.installs.get(&tail.install) else { return };
        if tail.length == 0 || !install.draft().is_pending() {
            return;
        }
        let stage = |bytes: Vec<u8>| {
            install.lock(self.blocking).restore_bytes(self.parts.storage().blobs(), &tail.path, tail.offset, &bytes)
        };
        if let Err(reason) = journal.read_tail(tail).ok_or(Reason::Interrupted).and_then(stage) {
            self.fail(install, reason);
        }
    }

    pub fn restore_inode(&self, node: InodeNo, install: InstallNo, path: String) -> Option<&Arc<Install>> {
        let install: &Arc<Install> = self.installs.get(&install)?;
        self.parts.inodes().set(node, Target::Draft(Arc::clone(install), path).into());
        Some(install)
    }

    pub fn restore_handle(&mut self, record: OpenDraftRecord) -> Option<()> {
        let OpenDraftRecord { handle, node, request, install, path, purpose } = record;
        let install: Arc<Install> = Arc::clone(self.restore_inode(node, install, path.clone())?);
        let permit = self.parts.handles().quota.take(install.uid).ok();
        let open: Handle = match purpose {
            Purpose::Write { serial } => Handle::Writer(install, Writer { path, serial }),
            Purpose::Read { spool } => Handle::Staged(self.salvage.take(&spool, &install.full_path(&path)).ok()?),
        };
        self.parts.handles().restore(handle, open, permit, Some(request));
        Some(())
    }

    /// Ends the salvage, holds back the installs' locks, and returns the installs. Call this after restoring the locks.
    pub fn finish(self) -> Vec<Arc<Install>> {
        self.salvage.finish();
        for install in self.installs.values().filter(|install| install.draft().holds_lock_back()) {
            self.parts.locks().hold_back(Arc::clone(install), self.parts.host().now());
        }
        self.installs.into_values().collect()
    }
}
