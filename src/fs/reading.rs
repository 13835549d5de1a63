//! Opening, reading and closing files.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::sync::Arc;

use super::Fs;
use super::blobs::OpenBlob;
use super::callers::Caller;
use super::error::{BAD_HANDLE, FsError, NOT_FOUND, Reason};
use super::handles::{Handle, HandleId};
use super::install::{Install, ReadBack};
use super::journal::Key;
use super::marks::Mark;
use super::nodes::{Node, NodeId, PublishedFile};
use super::sink::Written;
use crate::inbox::Record;
use crate::package::PackageId;

/// How the kernel should move an open file's bytes.
pub enum Io {
    /// Every call comes to the daemon, and so does every close.
    Direct,
    /// Through the inode's page cache, which is kept.
    Cached,
    /// By itself, from this blob.
    Passthrough(Arc<File>),
}

pub struct OpenFile {
    pub handle: HandleId,
    pub io: Io,
}

pub enum Opened {
    Ready(OpenFile),
    /// This open completes an install. Settle it, which can take seconds, and open again.
    AfterSettling(Arc<Install>),
}

impl Fs {
    pub fn open(&self, caller: Caller, id: NodeId, flags: i32) -> Result<Opened, FsError> {
        let node: Node = self.nodes.get(id)?;
        let mark: Option<Mark> = self.marks.take(caller.thread);
        let is_retry: bool = mark.is_some();
        let is_from_scan: bool = self.nodes.is_from_scan(id, &node);
        if let Node::Scanned(file) | Node::Read(file) = &node {
            self.note_arrival(caller, file);
        }
        if flags & libc::O_ACCMODE != libc::O_RDONLY || flags & libc::O_TRUNC != 0 {
            // A mark that no retry followed must not cost an installer its rewrite.
            if is_retry && matches!(node, Node::Shared(_)) {
                return Err(FsError::Plain(libc::ESTALE));
            }
            if is_from_scan {
                return Err(FsError::Stale);
            }
            return self.open_for_writing(caller, id, node, flags).map(Opened::Ready);
        }
        let direct = |handle: Handle| OpenFile { handle: self.handles.insert(handle), io: Io::Direct };
        Ok(Opened::Ready(match node {
            Node::Directory(_) => return Err(FsError::Plain(libc::EISDIR)),
            Node::Scanned(file) | Node::Read(file) if is_from_scan => {
                self.open_scanned(caller, id, &file, mark)?;
                self.open_blob(file)?
            }
            // A client that scanned just before the removal then installs the package again,
            // where it would otherwise link to nothing.
            Node::Private(file) if self.is_withdrawn(&file.package.id) => return Err(NOT_FOUND),
            // Without a mark, this may be a running program that opens itself again.
            Node::Shared(file) if is_retry && self.is_withdrawn(&file.package.id) => return Err(NOT_FOUND),
            Node::Private(file) | Node::Read(file) | Node::Scanned(file) => {
                self.divert_to_shared(caller, id, &file, is_retry)?;
                self.nodes.replace(id, Node::Read(file.clone()));
                self.open_blob(file)?
            }
            Node::Shared(file) => self.open_blob(file)?,
            Node::Draft(install, _) if !caller.belongs_to(&install.owner) => return Err(NOT_FOUND),
            Node::Draft(install, path) => match install.read_back(&path)? {
                ReadBack::Complete => return Ok(Opened::AfterSettling(install)),
                ReadBack::File(Written::Staged(blob)) => direct(Handle::Staged(blob)),
                ReadBack::File(Written::Published(file)) => {
                    self.divert_to_shared(caller, id, &file, is_retry || install.is_pending())?;
                    self.open_blob(file)?
                }
            },
            Node::Lock(path) => self.open_lock(path),
            Node::Status => direct(Handle::Report(serde_json::to_vec(&self.status()).unwrap_or_default())),
            Node::Record(package) => {
                direct(Handle::Report(serde_json::to_vec(&Record::of(&package)).unwrap_or_default()))
            }
            Node::Inbox => direct(Handle::Report(Vec::new())),
        }))
    }

    /// Without passthrough, private inodes share no pages. ESTALE makes the kernel walk the path
    /// again, and the mark leads that walk to the shared inode.
    fn divert_to_shared(
        &self,
        caller: Caller,
        id: NodeId,
        file: &PublishedFile,
        is_last_try: bool,
    ) -> Result<(), FsError> {
        let shared: Option<NodeId> = self.shared_for(caller, file);
        if is_last_try || shared.is_none() || self.marks.may_be_lost() {
            return Ok(());
        }
        self.marks.set(caller.thread, Mark { refused: id, shared });
        Err(FsError::Plain(libc::ESTALE))
    }

    /// The inode that this caller should read the file through, if not a private one.
    pub(super) fn shared_for(&self, caller: Caller, file: &PublishedFile) -> Option<NodeId> {
        (caller.thread != 0 && !self.has_passthrough()).then(|| self.nodes.file_id(file))
    }

    fn is_withdrawn(&self, id: &PackageId) -> bool {
        !self.generation().packages.contains_key(id)
    }

    fn open_blob(&self, file: PublishedFile) -> Result<OpenFile, FsError> {
        let (path, id): (String, PackageId) = (file.path(), file.package.id.clone());
        let open = || -> Result<OpenFile, Reason> {
            let blob: OpenBlob = self.blobs.open(file)?;
            let io: Io = match self.has_passthrough() {
                true => Io::Passthrough(self.blobs.descriptor(&blob)?),
                false => Io::Cached,
            };
            Ok(OpenFile { handle: self.handles.insert(Handle::Blob(blob)), io })
        };
        let explain = |reason: Reason| if self.is_withdrawn(&id) { NOT_FOUND } else { reason.at(path) };
        open().inspect(|_| self.activity.count(|counters| counters.opens += 1)).map_err(explain)
    }

    pub fn read(&self, handle: HandleId, offset: u64, size: usize) -> Result<Vec<u8>, FsError> {
        match &*self.handles.get(handle)? {
            Handle::Blob(blob) => self.blobs.read(blob, offset, size).map_err(|reason| reason.at(blob.file.path())),
            Handle::Staged(blob) => {
                let mut file: File = blob.open().map_err(|error| Reason::from(error).at(""))?;
                let mut bytes: Vec<u8> = Vec::with_capacity(size);
                let read =
                    file.seek(SeekFrom::Start(offset)).and_then(|_| file.take(size as u64).read_to_end(&mut bytes));
                read.map(|_| bytes).map_err(|_| FsError::Plain(libc::EIO))
            }
            Handle::Report(bytes) => Ok(bytes.iter().skip(offset as usize).take(size).copied().collect()),
            Handle::Lock(_) => Ok(Vec::new()),
            Handle::Writer(..) | Handle::Directory(_) | Handle::Inbox(_) => Err(BAD_HANDLE),
        }
    }

    /// The last reference to an open file has gone.
    pub fn release(&self, id: HandleId) {
        self.journal.remove(&Key::File(id));
        match self.handles.remove(id).as_deref() {
            // A provider that ran for a day was in use until now.
            Some(Handle::Blob(blob)) => self.blobs.record_use(blob),
            Some(Handle::Writer(install, writer)) => install.release(writer),
            Some(Handle::Lock(path)) => self.close_lock(path, id),
            Some(Handle::Directory(_) | Handle::Staged(_) | Handle::Report(_) | Handle::Inbox(_)) | None => {}
        }
    }
}
