//! The inodes that a client's scan leaves in the kernel's cache, so that the next scan asks nothing about files.
//!
//! Anybody may then reach such an inode without a lookup. That is safe while nobody runs it: each open is
//! answered ESTALE, and the kernel's retry looks the path up again, which gives an inode of the usual kind.

use std::sync::Arc;

use super::Fs;
use super::callers::Caller;
use super::error::{FsError, NOT_FOUND};
use super::marks::Mark;
use super::nodes::{Node, NodeId, PublishedFile};
use crate::package::{self, Package};
use crate::sys::process::Process;

impl Fs {
    /// Whether this lookup is part of a client's scan, and its answer holds for everybody.
    pub(super) fn is_scanning(&self, caller: Caller, file: &PublishedFile, path: &str) -> bool {
        let has_just_listed =
            |process: Arc<Process>| self.listings.is_client_in(&process, package::parent(path).unwrap_or(""));
        !self.marks.is_set(caller.thread)
            && !self.marks.may_be_lost()
            && self.callers.identify(caller).is_some_and(has_just_listed)
            && self.is_current(file)
            && self.installs.at(file.package.id.path()).is_empty()
            && !matches!(self.nodes.get(self.nodes.scan_id(file)), Ok(Node::Read(_)))
    }

    pub(super) fn is_current(&self, file: &PublishedFile) -> bool {
        let is_same =
            |now: &Arc<Package>| now.added == file.package.added && now.file(&file.entry.path) == Some(&file.entry);
        self.generation().packages.get(&file.package.id).is_some_and(is_same)
    }

    /// Does what the lookup would have done that the cached entry has spared. The retry after an ESTALE looks
    /// up the package's directory again, which must not still be missing for this caller.
    pub(super) fn note_arrival(&self, caller: Caller, file: &PublishedFile) {
        self.absences.forget(caller, |absent| absent == file.package.id.path());
    }

    /// Requires that a lookup would have given this caller the same file.
    pub(super) fn confirm_scanned(&self, caller: Caller, file: &PublishedFile) -> Result<(), FsError> {
        self.note_arrival(caller, file);
        match self.resolve(caller, &file.path()).ok_or(NOT_FOUND)? {
            Node::Private(found) if self.nodes.file_id(&found) == self.nodes.file_id(file) => Ok(()),
            _ => Err(FsError::Stale),
        }
    }

    /// Succeeds only for a retry that came back to the same inode, because it has no path to look up: it
    /// reopens an `O_PATH` descriptor, or the file is a mount point. That inode is then no longer a scan's.
    pub(super) fn open_scanned(
        &self,
        caller: Caller,
        id: NodeId,
        file: &PublishedFile,
        earlier: Option<Mark>,
    ) -> Result<(), FsError> {
        if earlier.is_none_or(|mark| mark.refused != id) {
            self.marks.set(caller.thread, Mark { refused: id, shared: self.shared_for(caller, file) });
            return Err(FsError::Plain(libc::ESTALE));
        }
        if matches!(self.nodes.get(id)?, Node::Scanned(_)) {
            self.confirm_scanned(caller, file)?;
            self.nodes.replace(id, Node::Read(file.clone()));
            // If it is run, the kernel would refuse a writer who reached it by the cached entry.
            self.kernel.get().inspect(|kernel| kernel.displace(file.path()));
        }
        Ok(())
    }

    /// An earlier server may have given them out, so the table of nodes is no guide.
    pub(super) fn expire_scanned(&self, package: &Arc<Package>) {
        for entry in &package.files {
            self.expire(self.nodes.scan_id(&PublishedFile { package: Arc::clone(package), entry: entry.clone() }));
        }
    }
}
