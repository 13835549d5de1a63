//! The changes to an install that may wait for the disk. A worker makes them while it holds the install's `sinks`.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::MutexGuard;

use super::{DraftFile, Install, Phase, Sink, Sinks, Writer, Written};
use crate::fs::blobs::Blobs;
use crate::fs::error::{FsError, NOT_FOUND, Reason, Refused};
use crate::fs::host::Blocking;
use crate::fs::path::PublishedFile;
use crate::package::{FileEntry, Origin, Package};
use crate::store::{Candidate, Lease, Spooled, StagedBlob};

/// The package that an install has ended with, and a generation that has it.
pub struct Publication {
    pub package: Arc<Package>,
    pub generation: u64,
    pub leases: Vec<Lease>,
    pub time: Instant,
}

/// An install whose `sinks` lock is held, so that no other thread can change its files.
pub struct Locked<'a> {
    pub install: &'a Install,
    blocking: Blocking,
    sinks: MutexGuard<'a, Sinks>,
}

impl Install {
    pub fn lock(&self, blocking: Blocking) -> Locked<'_> {
        Locked { install: self, blocking, sinks: self.sinks.lock() }
    }

    fn differs(&self, path: &str) -> Reason {
        Reason::Differs { id: self.id.clone(), difference: format!("{:?} has other bytes", self.id.file_name(path)) }
    }
}

impl Locked<'_> {
    /// Makes a change to the draft. If the change is refused, the whole install has failed.
    fn change<T>(&mut self, path: &str, apply: impl FnOnce(&mut Self) -> Result<T, Reason>) -> Result<T, FsError> {
        let begun: Result<(), Phase> = self.install.draft().begin_change();
        match begun {
            Ok(()) => apply(self).map_err(|reason| self.fail(reason).at(self.install.full_path(path))),
            Err(Phase::Failed(errno)) => Err(FsError::Errno(errno)),
            Err(_) => Err(Reason::Immutable.at(self.install.full_path(path))),
        }
    }

    /// Returns a file's current spool (its staging file) and its sink. A change may move the bytes to another spool, so
    /// the caller must hold the returned one until the journal names the new one.
    fn sink(&mut self, path: &str) -> Result<(Option<Spooled>, &mut Sink), Reason> {
        let sink: &mut Sink = self.sinks.files.get_mut(path).ok_or(Reason::Unsupported)?;
        Ok((sink.spooled(), sink))
    }

    fn fail(&mut self, reason: Reason) -> Reason {
        self.install.draft().fail(reason.errno());
        self.sinks.files.clear();
        reason
    }

    pub fn restore_sink(&mut self, path: String, sink: Sink) {
        self.sinks.files.insert(path, sink);
    }

    /// Stages bytes that the previous server accepted but left in the journal.
    pub fn restore_bytes(&mut self, blobs: &Blobs, path: &str, offset: u64, data: &[u8]) -> Result<(), Reason> {
        let (install, blocking) = (self.install, self.blocking);
        let (_earlier, sink) = self.sink(path)?;
        sink.write(blocking, blobs, offset, data)?;
        install.draft().move_bytes(path, sink.place())
    }

    pub fn refuse<T>(&mut self, path: &str, reason: Reason) -> Result<T, FsError> {
        self.change(path, |_| Err(reason))
    }

    pub fn make_directory(&mut self, path: &str) -> Result<(), FsError> {
        self.change(path, |this| this.install.draft().make_directory(path))
    }

    pub fn create(
        &mut self,
        path: &str,
        executable: bool,
        open_sink: impl FnOnce() -> Result<Sink, Reason>,
    ) -> Result<Writer, FsError> {
        self.change(path, |this| {
            let sink: Sink = open_sink()?;
            let writer: Writer = this.install.draft().create(path, executable, sink.place())?;
            this.sinks.files.insert(path.to_owned(), sink);
            Ok(writer)
        })
    }

    pub fn write(&mut self, blobs: &Blobs, writer: &Writer, offset: u64, data: &[u8]) -> Result<(), FsError> {
        self.change(&writer.path, |this| {
            let (install, blocking, length) = (this.install, this.blocking, data.len() as u64);
            install.draft().check_append(writer, offset, length)?;
            let (_earlier, sink) = this.sink(&writer.path)?;
            sink.write(blocking, blobs, offset, data)?;
            install.draft().append(writer, offset, length, sink.place())?;
            // Only a differing executable fails at once. A zip may hold a name twice and its last entry wins, so other
            // files are judged at the read-back. TFLint makes no read-back, but its one file is the executable.
            if matches!(sink, Sink::Discard) && install.id.is_executable(&writer.path) {
                return Err(install.differs(&writer.path));
            }
            Ok(())
        })
    }

    pub fn chmod(&mut self, path: &str, executable: bool) -> Result<(), FsError> {
        self.change(path, |this| this.install.draft().chmod(path, executable))
    }

    pub fn unlink(&mut self, path: &str) -> Result<(), FsError> {
        if self.install.published().is_some() {
            return Err(Reason::Immutable.at(self.install.full_path(path)));
        }
        if !self.install.draft().unlink(path) {
            return Err(NOT_FOUND);
        }
        self.sinks.files.clear();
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
        let phase: Phase = self.install.draft().phase().clone();
        match phase {
            Phase::Published { package, .. } => {
                PublishedFile::find(&package, path).map(Written::Published).ok_or(NOT_FOUND)
            }
            Phase::Failed(errno) => Err(FsError::Errno(errno)),
            Phase::Hidden | Phase::Writing | Phase::Publishing => {
                if !self.install.draft().tree().files.contains_key(path) {
                    return Err(NOT_FOUND);
                }
                self.finish(path).map_err(|reason| self.fail(reason).at(self.install.full_path(path)))
            }
        }
    }

    fn finish(&mut self, path: &str) -> Result<Written, Reason> {
        let length: u64 = self.install.draft().tree().files.get(path).ok_or(Reason::Unsupported)?.length;
        let install: &Install = self.install;
        let (_earlier, sink) = self.sink(path)?;
        let written: Written = sink.finish(length)?.ok_or_else(|| install.differs(path))?;
        install.draft().move_bytes(path, sink.place()).map(|()| written)
    }

    /// Hands the complete draft to `publish`, which returns the package that the store then holds.
    pub fn publish(&mut self, publish: impl FnOnce(Candidate) -> Result<Publication, Reason>) -> Result<(), FsError> {
        self.install.draft().begin_publishing();
        let publication: Publication = self.candidate().and_then(publish).map_err(|reason| {
            let path: String = self.install.full_path("");
            FsError::Refused(Box::new(Refused { path, reason: self.fail(reason), is_publication: true }))
        })?;
        self.keep(publication);
        Ok(())
    }

    /// Ends the install with this published package, which its process then sees even if it is withdrawn.
    pub fn keep(&mut self, Publication { package, generation, leases, time }: Publication) {
        self.install.draft().end_published(package, generation, time);
        *self.sinks = Sinks { _leases: leases, ..Sinks::default() };
    }

    fn candidate(&mut self) -> Result<Candidate, Reason> {
        let drafted = self.install.draft().tree().files.clone();
        let mut files: Vec<FileEntry> = Vec::new();
        let mut blobs: Vec<StagedBlob> = Vec::new();
        for (path, DraftFile { length, executable, .. }) in drafted {
            let blob = match self.finish(&path)? {
                Written::Published(published) => published.entry.blob,
                Written::Staged(staged) => blobs.push_mut(staged).digest,
            };
            files.push(FileEntry { path, size: length, blob, executable });
        }
        let directories = self.install.draft().tree().directories.clone();
        let origin: Origin = self.install.draft().origin();
        Ok(Candidate { package: Arc::new(Package::new(self.install.id.clone(), files, directories, origin)), blobs })
    }
}
