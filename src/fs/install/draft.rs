//! The names and sizes in one install, and the rules for when it is complete. Nothing here does I/O.
//!
//! No system call says that an install is done: clients close, list and unlock after a failure too. Only after a
//! success do Terraform and OpenTofu open every file again to hash it, and does TFLint close its one file while it is
//! still alive.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use crate::fs::error::Reason;
use crate::fs::journal::{Bytes, EntryKind, EntryRecord, PhaseRecord};
use crate::package::{self, Flaw, MAX_ENTRIES, Package, PackageId, Tree};

/// Each costs the server a descriptor. The clients write one file at a time.
const MAX_OPEN_FILES: usize = 16;

#[derive(Clone, Default)]
pub enum Phase {
    /// The installer has "deleted" the package, and sees nothing there.
    #[default]
    Hidden,
    Writing,
    Publishing,
    /// The installer goes on seeing this package for a while, even if it is withdrawn.
    Published {
        package: Arc<Package>,
        generation: u64,
        since: Instant,
    },
    /// This lasts until the process exits or deletes the package's directory, or else its later files could be published
    /// without the earlier ones. The names stay, because the client's next scan must still succeed.
    Failed(i32),
}

#[derive(Default)]
pub struct Draft {
    pub phase: Phase,
    pub tree: Tree<DraftFile>,
    pub bytes: u64,
    /// The installer is copying an unpacked mirror, and not unzipping.
    pub is_copy: bool,
    /// The installer has made the package's directory with a mode that keeps other users out.
    pub is_private: bool,
    /// The directory of the mirror that it copies, until the files that the installer leaves out have been added from it.
    pub mirror: Option<PathBuf>,
    /// The symlinks of the copy whose files have not been added yet.
    pub links: HashSet<String>,
    /// Its process has unlocked the package, and the next waiter gets that lock only when this has ended.
    pub holds_lock_back: bool,
    /// It is not in the journal any more.
    pub(super) is_forgotten: bool,
    /// Where each file's bytes are, for the journal.
    pub(super) places: HashMap<String, Bytes>,
    changes: u64,
    files_created: u64,
    /// The files that the installer has not closed since it last wrote to them.
    open: HashSet<String>,
    /// The files that it has opened for reading since its last change.
    read_back: HashSet<String>,
}

#[derive(Clone, Copy)]
pub struct DraftFile {
    pub length: u64,
    pub executable: bool,
    serial: u64,
    /// The clients call `chmod` after a file's last write, and skip that if a write has failed.
    has_final_mode: bool,
}

/// The right to append to one file, until that file is created anew.
pub struct Writer {
    pub path: String,
    pub serial: u64,
}

impl Draft {
    /// Whether it may yet publish what it has begun.
    pub fn is_pending(&self) -> bool {
        matches!(self.phase, Phase::Writing | Phase::Publishing)
    }

    pub fn begin_change(&mut self) {
        self.phase = Phase::Writing;
        self.changes += 1;
        self.read_back.clear();
    }

    pub fn create(&mut self, path: &str, executable: bool) -> Result<Writer, Reason> {
        self.mark_open(path)?;
        self.files_created += 1;
        let serial: u64 = self.files_created;
        self.tree.add_file(path, DraftFile { length: 0, executable, serial, has_final_mode: false })?;
        Ok(Writer { path: path.to_owned(), serial })
    }

    /// A write may also repeat the last one, as it does when the kernel sends it again to the next server.
    pub fn append(&mut self, writer: &Writer, offset: u64, length: u64) -> Result<(), Reason> {
        let fits = |file: &&mut DraftFile| [offset, offset + length].contains(&file.length);
        let file: &mut DraftFile = self.file_of(writer).filter(fits).ok_or(Reason::Unsupported)?;
        let growth: u64 = offset + length - file.length;
        (file.length, file.has_final_mode) = (offset + length, false);
        self.bytes += growth;
        package::check_size(self.bytes)?;
        self.mark_open(&writer.path)
    }

    /// Whether [`Self::append`] is sure to succeed, and is no repeat.
    pub fn can_append(&mut self, writer: &Writer, offset: u64, length: u64) -> bool {
        matches!(self.phase, Phase::Writing)
            && self.open.contains(&writer.path)
            && package::check_size(self.bytes + length).is_ok()
            && self.file_of(writer).is_some_and(|file| file.length == offset)
    }

    /// Appends if that holds, and returns whether it did.
    pub fn try_append(&mut self, writer: &Writer, offset: u64, length: u64) -> bool {
        let is_sure: bool = self.can_append(writer, offset, length);
        if is_sure {
            self.begin_change();
        }
        is_sure && self.append(writer, offset, length).is_ok()
    }

    pub fn note_link(&mut self, path: &str) -> Result<(), Reason> {
        if self.links.len() >= MAX_ENTRIES {
            return Err(Flaw::TooManyEntries.into());
        }
        self.links.insert(path.to_owned());
        Ok(())
    }

    pub fn chmod(&mut self, path: &str, executable: bool) -> Result<(), Reason> {
        let file: &mut DraftFile = self.tree.files.get_mut(path).ok_or(Reason::Unsupported)?;
        (file.executable, file.has_final_mode) = (executable, true);
        Ok(())
    }

    pub fn close(&mut self, writer: &Writer) {
        if self.file_of(writer).is_some() {
            self.open.remove(&writer.path);
        }
    }

    /// Notes that the installer has opened a file to read it. Returns whether that completes a provider.
    pub fn read_back(&mut self, id: &PackageId, path: &str) -> bool {
        self.read_back.insert(path.to_owned());
        matches!(self.phase, Phase::Writing)
            && id.is_provider()
            && self.open.is_empty()
            && self.links.is_empty()
            && self.read_back.len() == self.tree.files.len()
            && self.tree.files.values().all(|file| file.has_final_mode)
            && self.tree.files.keys().any(|path| id.is_executable(path))
    }

    /// Whether a living installer completes a TFLint plugin by closing this writer. A shell closes a descriptor that it
    /// has just redirected, before anything is written, so an empty file does not count.
    pub fn completes_plugin(&mut self, writer: &Writer) -> bool {
        matches!(self.phase, Phase::Writing) && self.file_of(writer).is_some_and(|file| file.length > 0)
    }

    /// An install that was being published is recorded as unfinished, because the request that completed it is sent again.
    pub(super) fn phase_record(&self) -> PhaseRecord {
        match &self.phase {
            Phase::Hidden => PhaseRecord::Hidden,
            Phase::Writing | Phase::Publishing => PhaseRecord::Writing,
            Phase::Published { package, generation, .. } => {
                PhaseRecord::Published { generation: *generation, h1: package.h1.clone() }
            }
            Phase::Failed(errno) => PhaseRecord::Failed { errno: *errno },
        }
    }

    /// What the journal is to say of this name, with the number of changes so far.
    pub(super) fn entry_record(&self, path: &str) -> Option<(EntryKind, u64)> {
        let kind: EntryKind = match self.tree.files.get(path) {
            _ if self.links.contains(path) => EntryKind::Link,
            Some(&DraftFile { length, executable, serial, has_final_mode, .. }) => EntryKind::File {
                length,
                executable,
                serial,
                has_final_mode,
                is_open: self.open.contains(path),
                is_read_back: self.read_back.contains(path),
                bytes: self.places.get(path)?.clone(),
            },
            None if self.tree.directories.contains(path) => EntryKind::Directory,
            None => return None,
        };
        Some((kind, self.changes))
    }

    /// The reverse of that. The records may come in any order.
    pub fn restore(&mut self, EntryRecord { path, changes, kind, .. }: &EntryRecord) -> Result<(), Reason> {
        if *changes > self.changes {
            self.changes = *changes;
            self.read_back.clear();
        }
        match *kind {
            EntryKind::Directory => self.tree.add_directory(path)?,
            EntryKind::Link => self.note_link(path)?,
            EntryKind::File { length, executable, serial, has_final_mode, is_open, is_read_back, ref bytes } => {
                self.tree.add_file(path, DraftFile { length, executable, serial, has_final_mode })?;
                self.places.insert(path.clone(), bytes.clone());
                self.open.extend(is_open.then(|| path.clone()));
                self.read_back.extend((is_read_back && *changes == self.changes).then(|| path.clone()));
                (self.bytes, self.files_created) = (self.bytes + length, self.files_created.max(serial));
            }
        }
        Ok(())
    }

    fn file_of(&mut self, writer: &Writer) -> Option<&mut DraftFile> {
        self.tree.files.get_mut(&writer.path).filter(|file| file.serial == writer.serial)
    }

    fn mark_open(&mut self, path: &str) -> Result<(), Reason> {
        if !self.open.contains(path) {
            if self.open.len() >= MAX_OPEN_FILES {
                return Err(Reason::Limit("this install".to_owned(), MAX_OPEN_FILES, "files open for writing"));
            }
            self.open.insert(path.to_owned());
        }
        Ok(())
    }
}
