//! One process's install of one package: a draft that only it sees, and the bytes that it has written.
//!
//! An install has two locks. `sinks` is held for the whole of a change, while the disk is written or the package is
//! published, so only workers wait for it. `draft` is held for an instant, so lookups and the probe may take it.
//!
//! Each change to the draft is in the journal before it is answered, so the next server can go on with the install.

mod draft;
mod sink;
mod tail;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use parking_lot::{Mutex, MutexGuard};

use super::blobs::Blobs;
use super::error::{FsError, NOT_FOUND, Reason, Refused};
use super::host::Blocking;
use super::ids::{InstallNo, ProcessId};
use super::journal::{DraftRecord, EntryRecord, Journal, Key, Record, TailRecord};
use super::path::PublishedFile;
use super::quota::Ticket;
use crate::package::{self, FileEntry, Origin, Package, PackageId, Rank};
use crate::store::{Backlog, Candidate, Lease, Spooled, StagedBlob};
use tail::{Tail, Waiting};

pub use draft::{Draft, DraftFile, Phase, Writer};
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

/// The package that an install has ended with, and a generation that has it.
pub struct Publication {
    pub package: Arc<Package>,
    pub generation: u64,
    pub leases: Vec<Lease>,
    pub time: Instant,
}

/// What an install holds in the store.
struct Sinks {
    files: HashMap<String, Sink>,
    tail: Tail,
    /// These keep the blobs once the package is published.
    leases: Vec<Lease>,
    ticket: Option<Ticket>,
}

impl Sinks {
    fn drop_bytes(&mut self) {
        self.files.clear();
        self.tail.free();
    }

    /// Lets go of everything, and holds these leases instead.
    fn end(&mut self, leases: Vec<Lease>) {
        self.drop_bytes();
        (self.files, self.leases, self.ticket) = (HashMap::new(), leases, None);
    }
}

/// An install that nobody else can change meanwhile.
pub struct Locked<'a> {
    pub install: &'a Install,
    blocking: Blocking,
    sinks: MutexGuard<'a, Sinks>,
    /// The hashing that its writes have left. If nobody takes it, the read-back does it.
    pub backlog: Option<Backlog>,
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
        let tail = Tail::new(number, Arc::clone(&journal));
        let sinks = Mutex::new(Sinks { files: HashMap::new(), tail, leases: Vec::new(), ticket: Some(ticket) });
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

    pub fn lock(&self, blocking: Blocking) -> Locked<'_> {
        Locked { install: self, blocking, sinks: self.sinks.lock(), backlog: None }
    }

    /// Takes a write if that needs no disk, as nearly all do, and returns whether it did. This never waits.
    pub fn write_in_memory(&self, blobs: &Blobs, writer: &Writer, offset: u64, data: &[u8]) -> bool {
        let Some(mut sinks) = self.sinks.try_lock() else { return false };
        if !self.draft().can_append(writer, offset, data.len() as u64) {
            return false;
        }
        let is_kept: bool = match sinks.files.get(&writer.path) {
            Some(Sink::Compare(blob, _)) => {
                blobs.read_from_memory(&blob.file.entry, offset, data.len()).is_some_and(|published| published == data)
            }
            // A small file needs no tail. TFLint can have none, because it checks no call after its last write.
            Some(Sink::Stage(_)) => offset > 0 && self.id.is_provider() && sinks.tail.push(&writer.path, offset, data),
            Some(Sink::Discard) | None => false,
        };
        let is_taken: bool = is_kept && self.draft().try_append(writer, offset, data.len() as u64);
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
        Origin {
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
            sinks.end(Vec::new());
        }
    }

    fn differs(&self, path: &str) -> Reason {
        Reason::Differs { id: self.id.clone(), difference: format!("{:?} has other bytes", self.id.file_name(path)) }
    }
}

impl Locked<'_> {
    /// Makes a change to the draft. If the change is refused, the whole install has failed.
    fn change<T>(&mut self, path: &str, apply: impl FnOnce(&mut Self) -> Result<T, Reason>) -> Result<T, FsError> {
        let mut draft = self.install.draft();
        let is_first: bool = matches!(draft.phase, Phase::Hidden);
        match draft.phase {
            Phase::Hidden | Phase::Writing => draft.begin_change(),
            Phase::Publishing | Phase::Published { .. } => {
                return Err(Reason::Immutable.at(self.install.full_path(path)));
            }
            Phase::Failed(errno) => return Err(FsError::Errno(errno)),
        }
        drop(draft);
        if is_first {
            self.install.record();
        }
        let outcome: Result<T, Reason> = self.stage_tail().and_then(|()| self.recorded(path, apply));
        outcome.map_err(|reason| self.fail(reason).at(self.install.full_path(path)))
    }

    /// Moves the tail's bytes to staging. That can be repeated, should the server die before the tail is cleared.
    fn stage_tail(&mut self) -> Result<(), Reason> {
        let Some(Waiting { path, offset, bytes }) = self.sinks.tail.waiting()? else { return Ok(()) };
        self.backlog = self.recorded(&path, |this| {
            let Some(Sink::Stage(staged)) = this.sinks.files.get_mut(&path) else { return Err(Reason::Interrupted) };
            staged.seek(offset);
            let backlog: Option<Backlog> = staged.write_unhashed(&bytes)?;
            // The installer may have closed the file already.
            staged.pause();
            Ok(backlog)
        })?;
        self.sinks.tail.clear();
        Ok(())
    }

    /// Does something to one name, and writes the outcome to the journal.
    fn recorded<T>(&mut self, path: &str, apply: impl FnOnce(&mut Self) -> Result<T, Reason>) -> Result<T, Reason> {
        // The bytes may move to another spool. The one that the journal names must stay until the journal has changed.
        let _earlier: Option<Spooled> = self.sinks.files.get(path).and_then(Sink::spooled);
        let value: T = apply(self)?;
        if let Some(sink) = self.sinks.files.get(path) {
            self.install.draft().places.insert(path.to_owned(), sink.place());
        }
        self.install.record_entry(path);
        Ok(value)
    }

    fn fail(&mut self, reason: Reason) -> Reason {
        self.install.draft().phase = Phase::Failed(reason.errno());
        self.install.record();
        self.sinks.drop_bytes();
        reason
    }

    pub fn restore_sink(&mut self, path: String, sink: Sink) {
        self.sinks.files.insert(path, sink);
    }

    pub fn restore_tail(&mut self, record: TailRecord) {
        self.sinks.tail.restore(record);
    }

    pub fn refuse<T>(&mut self, path: &str, reason: Reason) -> Result<T, FsError> {
        self.change(path, |_| Err(reason))
    }

    pub fn make_directory(&mut self, path: &str) -> Result<(), FsError> {
        self.change(path, |this| Ok(this.install.draft().tree.add_directory(path)?))
    }

    pub fn create(
        &mut self,
        path: &str,
        executable: bool,
        open_sink: impl FnOnce() -> Result<Sink, Reason>,
    ) -> Result<Writer, FsError> {
        self.change(path, |this| {
            let sink: Sink = open_sink()?;
            let writer: Writer = this.install.draft().create(path, executable)?;
            this.sinks.files.insert(path.to_owned(), sink);
            Ok(writer)
        })
    }

    pub fn write(&mut self, blobs: &Blobs, writer: &Writer, offset: u64, data: &[u8]) -> Result<(), FsError> {
        self.change(&writer.path, |this| {
            this.install.draft().append(writer, offset, data.len() as u64)?;
            let sink: &mut Sink = this.sinks.files.get_mut(&writer.path).ok_or(Reason::Unsupported)?;
            this.backlog = sink.write(this.blocking, blobs, offset, data)?.or(this.backlog.take());
            // A zip may hold a name twice, and its last entry wins. So any other file that differs has until the
            // read-back to come right. TFLint makes no read-back.
            if matches!(sink, Sink::Discard) && this.install.id.is_executable(&writer.path) {
                return Err(this.install.differs(&writer.path));
            }
            Ok(())
        })
    }

    pub fn chmod(&mut self, path: &str, executable: bool) -> Result<(), FsError> {
        self.change(path, |this| this.install.draft().chmod(path, executable))
    }

    /// A client unlinks a file only when it has given up on it, so this fails the install.
    pub fn unlink(&mut self, path: &str) -> Result<(), FsError> {
        if self.install.published().is_some() {
            return Err(Reason::Immutable.at(self.install.full_path(path)));
        }
        self.install.draft().tree.files.remove(path).ok_or(NOT_FOUND)?;
        self.install.abandon();
        self.install.journal.remove(&Key::Entry(self.install.number, path.to_owned()));
        self.sinks.drop_bytes();
        Ok(())
    }

    /// Closes the staging file of a writer that has been released.
    pub fn close_descriptor(&mut self, writer: &Writer) {
        if let Some(Sink::Stage(staged)) = self.sinks.files.get_mut(&writer.path) {
            staged.pause();
        }
    }

    /// What the installer reads if it opens this file now.
    pub fn contents(&mut self, path: &str) -> Result<Written, FsError> {
        let phase: Phase = self.install.draft().phase.clone();
        match phase {
            Phase::Published { package, .. } => {
                PublishedFile::find(&package, path).map(Written::Published).ok_or(NOT_FOUND)
            }
            Phase::Failed(errno) => Err(FsError::Errno(errno)),
            Phase::Hidden | Phase::Writing | Phase::Publishing => {
                let length: u64 = self.install.draft().tree.files.get(path).ok_or(NOT_FOUND)?.length;
                self.finish(path, length).map_err(|reason| self.fail(reason).at(self.install.full_path(path)))
            }
        }
    }

    fn finish(&mut self, path: &str, length: u64) -> Result<Written, Reason> {
        self.stage_tail()?;
        self.recorded(path, |this| {
            let sink: &mut Sink = this.sinks.files.get_mut(path).ok_or(Reason::Unsupported)?;
            sink.finish(length)?.ok_or_else(|| this.install.differs(path))
        })
    }

    /// Hands the complete draft to `publish`, which returns the package that the store then holds.
    pub fn publish(&mut self, publish: impl FnOnce(Candidate) -> Result<Publication, Reason>) -> Result<(), FsError> {
        self.install.draft().phase = Phase::Publishing;
        let publication: Publication = self.candidate().and_then(publish).map_err(|reason| {
            let path: String = self.install.full_path("");
            FsError::Refused(Box::new(Refused { path, reason: self.fail(reason), is_publication: true }))
        })?;
        self.keep(publication);
        Ok(())
    }

    /// Ends the install with this published package, which its process then sees even if it is withdrawn.
    pub fn keep(&mut self, Publication { package, generation, leases, time }: Publication) {
        self.install.draft().phase = Phase::Published { package, generation, since: time };
        self.install.record();
        self.sinks.end(leases);
    }

    fn candidate(&mut self) -> Result<Candidate, Reason> {
        let drafted = self.install.draft().tree.files.clone();
        let mut files: Vec<FileEntry> = Vec::new();
        let mut blobs: Vec<StagedBlob> = Vec::new();
        for (path, DraftFile { length, executable, .. }) in drafted {
            let blob = match self.finish(&path, length)? {
                Written::Published(published) => published.entry.blob,
                Written::Staged(staged) => blobs.push_mut(staged).digest,
            };
            files.push(FileEntry { path, size: length, blob, executable });
        }
        let directories = self.install.draft().tree.directories.clone();
        let origin: Origin = self.install.origin();
        Ok(Candidate { package: Arc::new(Package::new(self.install.id.clone(), files, directories, origin)), blobs })
    }
}
