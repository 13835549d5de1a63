//! Writing a draft to the journal, and reading it back. An install has one record, and each of its names has another.

use super::{Draft, DraftFile, Phase};
use crate::fs::error::Reason;
use crate::fs::journal::{DraftRecord, EntryKind, EntryRecord, Key, PhaseRecord, Record};

#[derive(PartialEq, Eq)]
pub(super) enum Recording {
    NotStarted,
    Running,
    /// The install has been discarded, or the journal says that the next server must fail it.
    Stopped,
    /// A record could not be written, and neither could the marker that makes the next server fail the install.
    Impossible,
}

impl Draft {
    /// Starts journalling the install. Call this only once its `Client` has registered it: a process's installs of one
    /// package share a journal key, so one that is still being prepared must not write there.
    pub fn start_recording(&mut self) {
        if self.recording == Recording::NotStarted {
            self.recording = Recording::Running;
            self.record_install();
        }
    }

    /// Whether the install is missing from the journal, so that the next server could publish only its later files.
    pub fn is_unrecorded(&self) -> bool {
        self.recording == Recording::Impossible
    }

    /// Takes the install out of the journal for good.
    pub fn stop_recording(&mut self) {
        self.recording = Recording::Stopped;
        self.journal.remove(&Key::Install(self.identity.pid, self.identity.id.clone()));
        for path in self.tree.files.keys().chain(&self.tree.directories).chain(&self.links) {
            self.erase_entry(path);
        }
    }

    pub(super) fn erase_entry(&self, path: &str) {
        self.journal.remove(&Key::Entry(self.identity.number, path.to_owned()));
    }

    pub(super) fn record_install(&mut self) {
        let phase: PhaseRecord = match &self.phase {
            Phase::Hidden => PhaseRecord::Hidden,
            Phase::Writing | Phase::Publishing => PhaseRecord::Writing,
            Phase::Published { package, generation, .. } => {
                PhaseRecord::Published { generation: *generation, h1: package.h1.clone() }
            }
            Phase::Failed(errno) => PhaseRecord::Failed { errno: *errno },
        };
        self.record(&self.install_record(Some(DraftRecord {
            number: self.identity.number,
            program: self.identity.program.clone(),
            process_started: self.identity.process_started,
            started: self.identity.started,
            phase,
            is_copy: self.is_copy,
            is_private: self.is_private,
            mirror: self.mirror.clone(),
            holds_lock_back: self.holds_lock_back,
        })));
    }

    pub(super) fn record_entry(&mut self, path: &str) {
        let kind: EntryKind = match self.tree.files.get(path) {
            _ if self.links.contains(path) => EntryKind::Link,
            Some(&DraftFile { length, executable, serial, has_final_mode, ref place }) => EntryKind::File {
                length,
                executable,
                serial,
                has_final_mode,
                is_open: self.open.contains(path),
                is_read_back: self.read_back.contains(path),
                bytes: place.clone(),
            },
            None if self.tree.directories.contains(path) => EntryKind::Directory,
            None => return,
        };
        let (install, path, changes) = (self.identity.number, path.to_owned(), self.changes);
        self.record(&Record::Entry(EntryRecord { install, path, changes, kind }));
    }

    fn install_record(&self, draft: Option<DraftRecord>) -> Record {
        Record::Install { pid: self.identity.pid, uid: self.identity.uid, package: self.identity.id.clone(), draft }
    }

    /// Writes a record. If that fails, marks the install so that the next server fails it instead of resuming a part.
    fn record(&mut self, record: &Record) {
        let is_due: bool = match self.recording {
            Recording::NotStarted => matches!(record, Record::Entry(_)),
            Recording::Running => true,
            Recording::Stopped | Recording::Impossible => false,
        };
        if is_due && !self.journal.put(record) {
            let is_marked_lost: bool = self.journal.put(&self.install_record(None));
            self.recording = if is_marked_lost { Recording::Stopped } else { Recording::Impossible };
        }
    }

    /// Restores the install from the previous server's record. The caller must restore a `Published` phase itself.
    pub fn restore_install(&mut self, record: &DraftRecord) {
        (self.is_copy, self.is_private) = (record.is_copy, record.is_private);
        (self.mirror, self.holds_lock_back) = (record.mirror.clone(), record.holds_lock_back);
        match record.phase {
            PhaseRecord::Hidden | PhaseRecord::Published { .. } => {}
            PhaseRecord::Writing => self.phase = Phase::Writing,
            PhaseRecord::Failed { errno } => self.phase = Phase::Failed(errno),
        }
    }

    /// Restores one name from the previous server's record. The records may come in any order.
    pub fn restore_entry(&mut self, EntryRecord { path, changes, kind, .. }: &EntryRecord) -> Result<(), Reason> {
        if *changes > self.changes {
            self.changes = *changes;
            self.read_back.clear();
        }
        match *kind {
            EntryKind::Directory => self.tree.add_directory(path)?,
            EntryKind::Link => _ = self.links.insert(path.clone()),
            EntryKind::File { length, executable, serial, has_final_mode, is_open, is_read_back, ref bytes } => {
                self.tree
                    .add_file(path, DraftFile { length, executable, serial, has_final_mode, place: bytes.clone() })?;
                self.open.extend(is_open.then(|| path.clone()));
                self.read_back.extend((is_read_back && *changes == self.changes).then(|| path.clone()));
                (self.bytes, self.files_created) = (self.bytes + length, self.files_created.max(serial));
            }
        }
        Ok(())
    }
}
