//! One process's install of one package: a private draft, and the rules for when it is complete.
//!
//! No call says "done". Closing, listing and unlocking all happen after a failure too. What happens
//! only after success is that Terraform opens every file again to hash it, and that TFLint closes
//! its one file while it is still alive.
//!
//! A failure lasts for the life of the process, or its later files could be published without the
//! earlier ones. The draft's names stay, because the client's next scan must still succeed.

use std::collections::HashSet;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;

use super::blobs::Blobs;
use super::error::{FsError, NOT_FOUND, Reason};
use super::nodes::PublishedFile;
use super::sink::{Sink, Written};
use crate::package::{self, FileEntry, Origin, Package, PackageId, Tree};
use crate::store::{Candidate, StagedBlob};
use crate::sys::process::Process;

/// Each costs the daemon a descriptor. The clients write one file at a time.
const MAX_WRITERS: usize = 16;

pub struct Install {
    pub id: PackageId,
    pub owner: Arc<Process>,
    pub uid: u32,
    pub program: String,
    pub started: Timestamp,
    draft: Mutex<Draft>,
}

#[derive(Default)]
enum Phase {
    /// The installer has "deleted" the package and sees nothing there.
    #[default]
    Hidden,
    Writing,
    Publishing,
    Published(Arc<Package>),
    Failed(i32),
}

#[derive(Default)]
struct Draft {
    phase: Phase,
    tree: Tree<DraftFile>,
    bytes: u64,
    writers: usize,
    serials: u64,
    /// The files opened for reading since the last change.
    read_back: HashSet<String>,
}

struct DraftFile {
    sink: Sink,
    serial: u64,
    length: u64,
    executable: bool,
    /// It has had the `chmod` that follows its last write.
    finished: bool,
}

/// The right to append to one file, until that file is created anew.
pub struct Writer {
    pub path: String,
    serial: u64,
}

pub enum DraftEntry {
    Directory,
    File { size: u64, executable: bool },
}

pub enum ReadBack {
    File(Written),
    /// That was the last one: the caller must settle the install.
    Complete,
}

impl Draft {
    fn end(&mut self, phase: Phase) {
        self.phase = phase;
        self.tree.files.values_mut().for_each(|file| file.sink = Sink::Discard);
    }

    fn file(&mut self, writer: &Writer) -> Result<&mut DraftFile, Reason> {
        self.tree.files.get_mut(&writer.path).filter(|file| file.serial == writer.serial).ok_or(Reason::Unsupported)
    }
}

impl Install {
    pub fn new(id: PackageId, owner: Arc<Process>, uid: u32) -> Self {
        Self { id, program: owner.name(), owner, uid, started: Timestamp::now(), draft: Mutex::default() }
    }

    pub(super) fn full_path(&self, path: &str) -> String {
        package::join(self.id.path(), path)
    }

    fn differs(&self, path: &str) -> Reason {
        Reason::Differs { id: self.id.clone(), difference: format!("{:?} has other bytes", self.id.file_name(path)) }
    }

    /// Applies a change to the draft. If the change is refused, the install has failed.
    fn change<T>(&self, path: &str, apply: impl FnOnce(&mut Draft) -> Result<T, Reason>) -> Result<T, FsError> {
        let mut draft = self.draft.lock();
        match draft.phase {
            Phase::Hidden | Phase::Writing => draft.phase = Phase::Writing,
            Phase::Publishing | Phase::Published(_) => return Err(Reason::Immutable.at(self.full_path(path))),
            Phase::Failed(errno) => return Err(FsError::Plain(errno)),
        }
        draft.read_back.clear();
        apply(&mut draft).map_err(|reason| self.fail_with(&mut draft, path, reason))
    }

    fn fail_with(&self, draft: &mut Draft, path: &str, reason: Reason) -> FsError {
        draft.end(Phase::Failed(reason.errno()));
        reason.at(self.full_path(path))
    }

    pub(super) fn refuse(&self, path: &str, reason: Reason) -> FsError {
        self.change(path, |_| Err::<std::convert::Infallible, Reason>(reason))
            .map_or_else(|error| error, |never| match never {})
    }

    pub(super) fn make_directory(&self, path: &str) -> Result<(), FsError> {
        self.change(path, |draft| Ok(draft.tree.add_directory(path)?))
    }

    pub(super) fn create(
        &self,
        path: &str,
        executable: bool,
        sink: impl FnOnce() -> Result<Sink, Reason>,
    ) -> Result<Writer, FsError> {
        self.change(path, |draft| {
            if draft.writers >= MAX_WRITERS {
                return Err(Reason::Overloaded);
            }
            draft.serials += 1;
            let file: DraftFile =
                DraftFile { sink: sink()?, serial: draft.serials, length: 0, executable, finished: false };
            draft.tree.add_file(path, file)?;
            draft.writers += 1;
            Ok(Writer { path: path.to_owned(), serial: draft.serials })
        })
    }

    pub(super) fn write(&self, blobs: &Blobs, writer: &Writer, offset: u64, data: &[u8]) -> Result<(), FsError> {
        self.change(&writer.path, |draft| {
            draft.bytes += data.len() as u64;
            package::check_size(draft.bytes)?;
            let file: &mut DraftFile = draft.file(writer)?;
            if offset != file.length {
                return Err(Reason::Unsupported);
            }
            file.sink.write(blobs, offset, data)?;
            file.length += data.len() as u64;
            file.finished = false;
            // A zip may hold a name twice, and the last entry wins: any other file gets until the
            // read-back to come right. TFLint has no read-back.
            if matches!(file.sink, Sink::Discard) && self.id.is_executable(&writer.path) {
                return Err(self.differs(&writer.path));
            }
            Ok(())
        })
    }

    pub(super) fn chmod(&self, path: &str, executable: bool) -> Result<(), FsError> {
        self.change(path, |draft| {
            let file: &mut DraftFile = draft.tree.files.get_mut(path).ok_or(Reason::Unsupported)?;
            (file.executable, file.finished) = (executable, true);
            Ok(())
        })
    }

    /// A client unlinks a file only when it has given up on it.
    pub(super) fn unlink(&self, path: &str) -> Result<(), FsError> {
        let mut draft = self.draft.lock();
        match draft.phase {
            Phase::Publishing | Phase::Published(_) => return Err(Reason::Immutable.at(self.full_path(path))),
            Phase::Hidden | Phase::Writing | Phase::Failed(_) => draft.tree.files.remove(path).ok_or(NOT_FOUND)?,
        };
        if !matches!(draft.phase, Phase::Failed(_)) {
            draft.end(Phase::Failed(libc::EIO));
        }
        Ok(())
    }

    pub(super) fn release(&self, writer: &Writer) {
        let mut draft = self.draft.lock();
        draft.writers = draft.writers.saturating_sub(1);
        if let Ok(file) = draft.file(writer) {
            file.sink.pause();
        }
    }

    /// The installer itself has closed a file, and lives. Returns whether the caller must settle.
    pub(super) fn close(&self, writer: &Writer) -> bool {
        let mut draft = self.draft.lock();
        // A shell closes the descriptor that it has just redirected, before anything is written.
        let complete: bool =
            matches!(draft.phase, Phase::Writing) && draft.file(writer).is_ok_and(|file| file.length > 0);
        if complete {
            draft.phase = Phase::Publishing;
        }
        complete
    }

    pub(super) fn read_back(&self, path: &str) -> Result<ReadBack, FsError> {
        let mut draft = self.draft.lock();
        match &draft.phase {
            Phase::Published(package) => {
                return PublishedFile::find(package, path)
                    .map(|file| ReadBack::File(Written::Published(file)))
                    .ok_or(NOT_FOUND);
            }
            Phase::Failed(errno) => return Err(FsError::Plain(*errno)),
            Phase::Hidden | Phase::Writing | Phase::Publishing => {}
        }
        let file: &mut DraftFile = draft.tree.files.get_mut(path).ok_or(NOT_FOUND)?;
        let written: Result<Written, Reason> =
            file.sink.finish(file.length).and_then(|written| written.ok_or_else(|| self.differs(path)));
        let written: Written = written.map_err(|reason| self.fail_with(&mut draft, path, reason))?;
        draft.read_back.insert(path.to_owned());
        let complete: bool = matches!(draft.phase, Phase::Writing)
            && self.id.is_provider()
            && draft.read_back.len() == draft.tree.files.len()
            && draft.tree.files.values().all(|file| file.finished)
            && draft.tree.files.keys().any(|path| self.id.is_executable(path));
        if !complete {
            return Ok(ReadBack::File(written));
        }
        draft.phase = Phase::Publishing;
        Ok(ReadBack::Complete)
    }

    /// The complete draft as a package.
    pub(super) fn candidate(&self) -> Result<Candidate, Reason> {
        let mut draft = self.draft.lock();
        let mut files: Vec<FileEntry> = Vec::new();
        let mut blobs: Vec<StagedBlob> = Vec::new();
        for (path, file) in &mut draft.tree.files {
            let blob = match file.sink.finish(file.length)?.ok_or_else(|| self.differs(path))? {
                Written::Published(published) => published.entry.blob,
                Written::Staged(staged) => blobs.push_mut(staged).digest,
            };
            files.push(FileEntry { path: path.clone(), size: file.length, blob, executable: file.executable });
        }
        let origin: Origin = Origin::new("install", &self.program);
        Ok(Candidate {
            package: Arc::new(Package::new(self.id.clone(), files, draft.tree.directories.clone(), origin)),
            blobs,
        })
    }

    pub(super) fn settle(&self, outcome: Result<Arc<Package>, Reason>) -> Result<(), FsError> {
        let mut draft = self.draft.lock();
        outcome
            .map(|package| draft.end(Phase::Published(package)))
            .map_err(|reason| self.fail_with(&mut draft, "", reason))
    }

    /// Frees the draft of an installer that has gone. Returns whether it had begun and not completed.
    pub(super) fn abandon(&self) -> bool {
        let mut draft = self.draft.lock();
        let incomplete: bool = matches!(draft.phase, Phase::Writing | Phase::Failed(_));
        if matches!(draft.phase, Phase::Hidden | Phase::Writing) {
            draft.end(Phase::Failed(libc::EIO));
        }
        incomplete
    }

    /// Whether it may yet publish what it has begun.
    pub(super) fn is_pending(&self) -> bool {
        matches!(self.draft.lock().phase, Phase::Writing | Phase::Publishing)
    }

    pub(super) fn bytes(&self) -> u64 {
        self.draft.lock().bytes
    }

    pub(super) fn entry(&self, path: &str) -> Option<DraftEntry> {
        let draft = self.draft.lock();
        if let Some(file) = draft.tree.files.get(path) {
            return Some(DraftEntry::File { size: file.length, executable: file.executable });
        }
        let is_root: bool = path.is_empty() && self.id.is_provider() && !matches!(draft.phase, Phase::Hidden);
        (is_root || draft.tree.directories.contains(path)).then_some(DraftEntry::Directory)
    }

    /// The names in a directory of the draft, each with whether it is a directory itself.
    pub(super) fn children(&self, directory: &str) -> Vec<(String, bool)> {
        let draft = self.draft.lock();
        let files = package::children(directory, draft.tree.files.keys()).map(|name| (name.to_owned(), false));
        files.chain(package::children(directory, &draft.tree.directories).map(|name| (name.to_owned(), true))).collect()
    }
}
