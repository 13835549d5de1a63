//! The state of one install: its phase, and the names and sizes of its files. Each method that changes this state also
//! writes the change to the journal, so a caller cannot forget to.
//!
//! ```text
//! Hidden ── begin_change ──► Writing ── begin_publishing ──► Publishing ── end_published ──► Published
//!    └──────── fail, abandon ───┴─────────────► Failed ◄──── fail ───┘
//! ```
//!
//! No system call says that an install is done: clients close, list and unlock after a failure too. The signs of
//! success are that Terraform and OpenTofu open every file again to hash it, and that TFLint closes its one file while
//! it is not exiting.

mod recording;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use super::Identity;
use crate::fs::error::Reason;
use crate::fs::journal::{Bytes, Journal};
use crate::package::{self, Flaw, MAX_ENTRIES, Origin, Package, Rank, Tree};
use recording::Recording;

/// Each open file costs the server a descriptor. The clients write one file at a time.
const MAX_OPEN_FILES: usize = 16;

#[derive(Clone)]
pub enum Phase {
    /// The installer has "deleted" the package, and sees nothing there.
    Hidden,
    Writing,
    Publishing,
    /// The installer goes on seeing this package for a while, even if it is withdrawn.
    Published {
        package: Arc<Package>,
        generation: u64,
        since: Instant,
    },
    /// Failed with this errno until the process exits or deletes the package's directory, so that later files are never
    /// published without the earlier ones. The names stay, because the client's next scan must still succeed.
    Failed(i32),
}

pub struct Draft {
    identity: Arc<Identity>,
    journal: Arc<Journal>,
    recording: Recording,
    phase: Phase,
    tree: Tree<DraftFile>,
    bytes: u64,
    /// The installer is copying an unpacked mirror, and not unzipping.
    is_copy: bool,
    /// The installer has made the package's directory with a mode that keeps other users out.
    is_private: bool,
    /// The mirror directory being copied. Cleared once the server has added the files that the client skips.
    mirror: Option<PathBuf>,
    /// The symlinks of the copy whose files have not been added yet.
    links: HashSet<String>,
    /// The installer has released its lock on the package, but the next waiter gets it only when the install ends.
    holds_lock_back: bool,
    changes: u64,
    files_created: u64,
    /// The files that the installer has not closed since it last wrote to them.
    open: HashSet<String>,
    /// The files that the installer has opened for reading since its last change.
    read_back: HashSet<String>,
}

#[derive(Clone)]
pub struct DraftFile {
    pub length: u64,
    pub executable: bool,
    serial: u64,
    /// The file has had a `chmod` since its last write. The clients skip that `chmod` if a write has failed.
    has_final_mode: bool,
    place: Bytes,
}

/// The right to append to one file, until that file is created anew.
pub struct Writer {
    pub path: String,
    pub serial: u64,
}

impl Draft {
    /// Makes an empty draft. The install's own journal record is not written before [`Self::start_recording`].
    pub(super) fn new(identity: Arc<Identity>, journal: Arc<Journal>) -> Self {
        Self {
            identity,
            journal,
            recording: Recording::NotStarted,
            phase: Phase::Hidden,
            tree: Tree::default(),
            bytes: 0,
            is_copy: false,
            is_private: false,
            mirror: None,
            links: HashSet::new(),
            holds_lock_back: false,
            changes: 0,
            files_created: 0,
            open: HashSet::new(),
            read_back: HashSet::new(),
        }
    }

    pub fn phase(&self) -> &Phase {
        &self.phase
    }

    pub fn tree(&self) -> &Tree<DraftFile> {
        &self.tree
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The mirror from which files are still to be added.
    pub fn mirror(&self) -> Option<&Path> {
        self.mirror.as_deref()
    }

    pub fn has_links(&self) -> bool {
        !self.links.is_empty()
    }

    pub fn holds_lock_back(&self) -> bool {
        self.holds_lock_back
    }

    pub fn is_writing(&self) -> bool {
        matches!(self.phase, Phase::Writing)
    }

    /// Whether the install has begun and may yet be published.
    pub fn is_pending(&self) -> bool {
        matches!(self.phase, Phase::Writing | Phase::Publishing)
    }

    pub fn origin(&self) -> Origin {
        Origin {
            uid: Some(self.identity.uid),
            rank: Some(if self.is_copy { Rank::Copied } else { Rank::Installed }),
            is_private: self.is_private,
            is_from_guest: self.identity.is_guest,
            ..Origin::new("install", &self.identity.program)
        }
    }

    /// Whether closing this writer completes a TFLint plugin, provided that the installer is not exiting. An empty file
    /// does not count, because a shell closes a descriptor that it has just redirected before anything is written.
    pub fn completes_plugin(&self, writer: &Writer) -> bool {
        self.is_writing() && self.file_of(writer).is_some_and(|file| file.length > 0)
    }

    fn file_of(&self, writer: &Writer) -> Option<&DraftFile> {
        self.tree.files.get(&writer.path).filter(|file| file.serial == writer.serial)
    }

    fn enter(&mut self, phase: Phase) {
        self.phase = phase;
        self.record_install();
    }

    /// Call this before each change to the files. Fails with the current phase if that phase allows no change.
    pub(super) fn begin_change(&mut self) -> Result<(), Phase> {
        match &self.phase {
            Phase::Hidden => self.enter(Phase::Writing),
            Phase::Writing => {}
            over => return Err(over.clone()),
        }
        self.changes += 1;
        self.read_back.clear();
        Ok(())
    }

    /// Enters `Publishing` in memory only. The next server gets the completing request again, and must see `Writing`.
    pub(super) fn begin_publishing(&mut self) {
        self.phase = Phase::Publishing;
    }

    pub(super) fn end_published(&mut self, package: Arc<Package>, generation: u64, since: Instant) {
        self.enter(Phase::Published { package, generation, since });
    }

    pub(super) fn fail(&mut self, errno: i32) {
        self.enter(Phase::Failed(errno));
    }

    /// Fails the install, unless it is complete. Returns whether it had begun and will never be published.
    pub fn abandon(&mut self) -> bool {
        let is_lost: bool = matches!(self.phase, Phase::Writing | Phase::Failed(_));
        if matches!(self.phase, Phase::Hidden | Phase::Writing) {
            self.fail(libc::EIO);
        }
        is_lost
    }

    pub fn make_private(&mut self) {
        self.is_private = true;
        self.record_install();
    }

    pub fn hold_lock_back(&mut self) {
        self.holds_lock_back = true;
        self.record_install();
    }

    pub fn begin_copy(&mut self, mirror: &Path) {
        (self.is_copy, self.mirror) = (true, Some(mirror.to_owned()));
        self.record_install();
    }

    pub fn add_link(&mut self, path: &str) -> Result<(), Reason> {
        if self.links.len() >= MAX_ENTRIES {
            return Err(Flaw::TooManyEntries.into());
        }
        self.links.insert(path.to_owned());
        self.record_entry(path);
        Ok(())
    }

    /// Closes a file that was added from the mirror, which takes the place of any link with its name.
    pub fn close_copied(&mut self, writer: &Writer) {
        self.links.remove(&writer.path);
        self.close(writer);
    }

    /// Marks the mirror's files as added. Until then, the next server would add them again.
    pub fn end_copy(&mut self) {
        self.mirror = None;
        self.record_install();
    }

    pub(super) fn make_directory(&mut self, path: &str) -> Result<(), Reason> {
        self.tree.add_directory(path)?;
        self.record_entry(path);
        Ok(())
    }

    pub(super) fn create(&mut self, path: &str, executable: bool, place: Bytes) -> Result<Writer, Reason> {
        self.check_can_open(path)?;
        self.files_created += 1;
        self.bytes -= self.tree.files.get(path).map_or(0, |replaced| replaced.length);
        let serial: u64 = self.files_created;
        self.tree.add_file(path, DraftFile { length: 0, executable, serial, has_final_mode: false, place })?;
        self.open.insert(path.to_owned());
        self.record_entry(path);
        Ok(Writer { path: path.to_owned(), serial })
    }

    fn check_can_open(&self, path: &str) -> Result<(), Reason> {
        if self.open.len() >= MAX_OPEN_FILES && !self.open.contains(path) {
            return Err(Reason::Limit("this install".to_owned(), MAX_OPEN_FILES, "files open for writing"));
        }
        Ok(())
    }

    /// Checks that a write appends, and returns by how much it lengthens the file. A repeat of the last write is also
    /// allowed, because the kernel resends it to the next server.
    pub(super) fn check_append(&self, writer: &Writer, offset: u64, length: u64) -> Result<u64, Reason> {
        let fits = |file: &&DraftFile| [offset, offset + length].contains(&file.length);
        let growth: u64 = offset + length - self.file_of(writer).filter(fits).ok_or(Reason::Unsupported)?.length;
        package::check_size(self.bytes + growth)?;
        self.check_can_open(&writer.path).map(|()| growth)
    }

    /// Records a write. Call this only once its bytes are at `place`.
    pub(super) fn append(&mut self, writer: &Writer, offset: u64, length: u64, place: Bytes) -> Result<(), Reason> {
        self.bytes += self.check_append(writer, offset, length)?;
        self.open.insert(writer.path.clone());
        self.change_file(&writer.path, |file| {
            (file.length, file.has_final_mode, file.place) = (offset + length, false, place);
        })
    }

    /// Notes that a file's bytes are at `place` now.
    pub(super) fn move_bytes(&mut self, path: &str, place: Bytes) -> Result<(), Reason> {
        self.change_file(path, |file| file.place = place)
    }

    pub(super) fn chmod(&mut self, path: &str, executable: bool) -> Result<(), Reason> {
        self.change_file(path, |file| (file.executable, file.has_final_mode) = (executable, true))
    }

    fn change_file(&mut self, path: &str, change: impl FnOnce(&mut DraftFile)) -> Result<(), Reason> {
        change(self.tree.files.get_mut(path).ok_or(Reason::Unsupported)?);
        self.record_entry(path);
        Ok(())
    }

    pub fn close(&mut self, writer: &Writer) {
        if self.file_of(writer).is_some() {
            self.open.remove(&writer.path);
            self.record_entry(&writer.path);
        }
    }

    /// Removes a file and fails the install, since clients unlink only when they give up. Returns whether it existed.
    pub(super) fn unlink(&mut self, path: &str) -> bool {
        let was_there: bool = self.tree.files.remove(path).is_some();
        if was_there {
            self.abandon();
            self.erase_entry(path);
        }
        was_there
    }

    /// Notes that the installer has opened a file to read it. Returns whether that completes a provider.
    pub fn read_back(&mut self, path: &str) -> bool {
        self.read_back.insert(path.to_owned());
        self.record_entry(path);
        self.is_writing()
            && self.identity.id.is_provider()
            && self.open.is_empty()
            && self.links.is_empty()
            && self.read_back.len() == self.tree.files.len()
            && self.tree.files.values().all(|file| file.has_final_mode)
            && self.tree.files.keys().any(|path| self.identity.id.is_executable(path))
    }
}
