//! One process's install of one package: a draft that only it sees, and the bytes that it has written.
//!
//! An install has two locks. `sinks` is held for the whole of a change, while the disk is written or the package is
//! published, so only workers wait for it. `draft` is held for an instant, so lookups and the probe may take it.
//! The changes that need `sinks` are in `locked`.
//!
//! Each change to the draft is in the journal before it is answered, so the next server can go on with the install.

mod draft;
mod locked;
mod sink;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::{Mutex, MutexGuard};

use super::blobs::Blobs;
use super::host::Blocking;
use super::ids::{InstallNo, ProcessId};
use super::journal::{DraftRecord, EntryRecord, Journal, Key, Record};
use super::quota::Ticket;
use crate::package::{self, Origin, Package, PackageId, Rank};
use crate::store::Lease;

pub use draft::{Draft, DraftFile, Phase, Writer};
pub use locked::{Locked, Publication};
pub use sink::{Sink, Written};

pub struct Install {
    pub number: InstallNo,
    pub id: PackageId,
    pub pid: ProcessId,
    pub uid: u32,
    pub program: String,
    pub started: Timestamp,
    is_guest: bool,
    process_started: Duration,
    journal: Arc<Journal>,
    sinks: Mutex<Sinks>,
    draft: Mutex<Draft>,
}

pub struct Installer {
    pub pid: ProcessId,
    pub process_started: Duration,
    pub uid: u32,
    /// It does not speak for the store's owner.
    pub is_guest: bool,
    pub program: String,
}

/// What an install holds in the store.
#[derive(Default)]
struct Sinks {
    files: HashMap<String, Sink>,
    /// These keep the blobs once the package is published.
    _leases: Vec<Lease>,
    _ticket: Option<Ticket>,
}

impl Install {
    pub fn new(
        number: InstallNo,
        id: PackageId,
        Installer { pid, process_started, uid, is_guest, program }: Installer,
        started: Timestamp,
        ticket: Ticket,
        journal: Arc<Journal>,
    ) -> Self {
        let sinks = Mutex::new(Sinks { _ticket: Some(ticket), ..Sinks::default() });
        Self {
            number,
            id,
            pid,
            uid,
            is_guest,
            program,
            started,
            process_started,
            journal,
            sinks,
            draft: Mutex::default(),
        }
    }

    /// Writes what holds for the whole install to the journal. Returns false if the next server would know nothing of it.
    pub fn record(&self) -> bool {
        let mut draft = self.draft();
        let record = DraftRecord {
            number: self.number,
            program: self.program.clone(),
            process_started: self.process_started,
            started: self.started,
            phase: draft.phase_record(),
            is_copy: draft.is_copy,
            is_private: draft.is_private,
            mirror: draft.mirror.clone(),
            holds_lock_back: draft.holds_lock_back,
        };
        draft.is_forgotten || self.put(Some(record)) || self.record_as_lost(&mut draft)
    }

    /// Writes one name of the draft to the journal.
    pub fn record_entry(&self, path: &str) {
        let mut draft = self.draft();
        let Some((kind, changes)) = draft.entry_record(path).filter(|_| !draft.is_forgotten) else { return };
        let entry = EntryRecord { install: self.number, path: path.to_owned(), changes, kind };
        if !self.journal.put(&Record::Entry(entry)) {
            self.record_as_lost(&mut draft);
        }
    }

    fn put(&self, draft: Option<DraftRecord>) -> bool {
        self.journal.put(&Record::Install { pid: self.pid, uid: self.uid, package: self.id.clone(), draft })
    }

    /// After a record has not fitted, the next server must fail the install and not go on with part of it.
    fn record_as_lost(&self, draft: &mut Draft) -> bool {
        draft.is_forgotten = true;
        self.put(None)
    }

    /// Takes it out of the journal for good.
    pub fn forget(&self) {
        let mut draft = self.draft();
        draft.is_forgotten = true;
        self.journal.remove(&Key::Install(self.pid, self.id.clone()));
        for path in draft.places.keys().chain(&draft.tree.directories).chain(&draft.links) {
            self.journal.remove(&Key::Entry(self.number, path.clone()));
        }
    }

    pub fn draft(&self) -> MutexGuard<'_, Draft> {
        self.draft.lock()
    }

    /// Takes a write whose bytes its sink has in memory, and returns whether it did. This never waits. It serves a rewrite,
    /// and a first install that another is ahead of.
    pub fn write_known(&self, blobs: &Blobs, writer: &Writer, offset: u64, data: &[u8]) -> bool {
        let Some(sinks) = self.sinks.try_lock() else { return false };
        if !sinks.files.get(&writer.path).is_some_and(|sink| sink.has_in_memory(blobs, offset, data)) {
            return false;
        }
        let is_taken: bool = self.draft().try_append(writer, offset, data.len() as u64);
        if is_taken {
            self.record_entry(&writer.path);
        }
        is_taken
    }

    pub fn close(&self, writer: &Writer) {
        self.draft().close(writer);
        self.record_entry(&writer.path);
    }

    pub fn published(&self) -> Option<Arc<Package>> {
        let Phase::Published { package, .. } = &self.draft().phase else { return None };
        Some(Arc::clone(package))
    }

    pub fn origin(&self) -> Origin {
        let rank: Rank = if self.draft().is_copy { Rank::Copied } else { Rank::Installed };
        let is_private: bool = self.draft().is_private;
        Origin {
            is_private,
            uid: Some(self.uid),
            rank: Some(rank),
            is_from_guest: self.is_guest,
            ..Origin::new("install", &self.program)
        }
    }

    pub fn full_path(&self, path: &str) -> String {
        package::join(self.id.path(), path)
    }

    /// Fails it, unless it is complete. Returns whether it had begun and will never be published.
    pub fn abandon(&self) -> bool {
        let mut draft = self.draft();
        let is_lost: bool = matches!(draft.phase, Phase::Writing | Phase::Failed(_));
        if matches!(draft.phase, Phase::Hidden | Phase::Writing) {
            draft.phase = Phase::Failed(libc::EIO);
            drop(draft);
            self.record();
        }
        is_lost
    }

    /// Gives its space and leases back, unless a change that is under way takes longer than `patience`.
    pub fn free(&self, _: Blocking, patience: Duration) {
        if let Some(mut sinks) = self.sinks.try_lock_for(patience) {
            *sinks = Sinks::default();
        }
    }
}
