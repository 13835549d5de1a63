//! One attempt at one request: its caller, one snapshot of the generation, and one reading of the clock.
//!
//! A request has at most two attempts. The first may run on a request thread, where nothing may block. If it needs the
//! disk or `/proc`, [`Request::block_in`] fails with [`FsError::WouldBlock`], and the dispatcher undoes its inode and
//! handle and repeats it on a worker. There `block_in` always returns a [`Blocking`] token, so a worker's attempt is
//! final. Beginning an install, staging its files and changing the store need that token, and so are never repeated.

use std::cell::{Cell, OnceCell};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::choice::{self, Stale};
use super::client::Client;
use super::error::{BAD_HANDLE, FsError, Reason};
use super::handle::Handle;
use super::host::{Blocking, Queue};
use super::ids::{Caller, HandleId, InodeNo, ProcessId};
use super::inode::{Inode, Target};
use super::parts::Parts;
use super::path::{PublishedFile, is_published};
use super::quota::{Permit, Quota};
use super::storage::Storage;
use crate::package;
use crate::store::Generation;

const WAIT_FOR_RELEASES: Duration = Duration::from_secs(1);

pub struct Request<'a> {
    pub(super) parts: &'a Parts,
    pub(super) caller: Caller,
    pub(super) generation: Arc<Generation>,
    pub(super) now: Instant,
    /// The inode and the handle that the reply gives the kernel. The dispatcher undoes them if the reply is not sent.
    pub(super) new_inode: Cell<Option<InodeNo>>,
    pub(super) new_handle: Cell<Option<HandleId>>,
    worker: Option<Blocking>,
    client: OnceCell<Option<Arc<Client>>>,
}

impl<'a> Request<'a> {
    pub(super) fn new(parts: &'a Parts, caller: Caller, worker: Option<Blocking>) -> Self {
        let (generation, now) = (parts.view().current(), parts.host().now());
        let (new_inode, new_handle, client) = Default::default();
        Self { parts, caller, generation, now, new_inode, new_handle, worker, client }
    }

    /// Tells the store's other mounts of a generation that this request has published.
    pub(super) fn notify_other_mounts(&self) {
        let storage: Storage = self.parts.storage().clone();
        self.parts.host().spawn(Queue::Background, 0, Box::new(move |blocking| storage.notify_mounts(blocking)));
    }

    /// Returns the token for slow work. On a request thread, fails so that the operation moves to a worker of `queue`.
    pub(super) fn block_in(&self, queue: Queue) -> Result<Blocking, FsError> {
        self.worker.ok_or(FsError::WouldBlock(queue))
    }

    /// The calling process, or `None` if the server cannot see it. A worker always reads `/proc` afresh.
    pub(super) fn client(&self) -> Result<Option<&Arc<Client>>, FsError> {
        if let Some(client) = self.client.get() {
            return Ok(client.as_ref());
        }
        let (clients, host, Caller { thread, uid, .. }) = (self.parts.clients(), self.parts.host(), self.caller);
        let client: Option<Arc<Client>> = match self.worker {
            None => clients.recall(self.caller, self.now).ok_or(FsError::WouldBlock(Queue::Process))?,
            Some(blocking) => {
                clients.identify(blocking, &**host, thread, uid).map_err(|error| Reason::Unidentified(error).at(""))?
            }
        };
        Ok(self.client.get_or_init(|| client).as_ref())
    }

    /// Like [`Self::client`], but `None` if `/proc` cannot be read and `path` is published, so that it is still served.
    pub(super) fn client_at(&self, path: &str) -> Result<Option<&Arc<Client>>, FsError> {
        match self.client() {
            Err(FsError::Refused(_)) if is_published(&self.generation, path) => Ok(None),
            outcome => outcome,
        }
    }

    /// Whether the caller is a thread of this process. Unlike [`Self::client`], this reads `/proc` only if it must.
    pub(super) fn is_from(&self, process: ProcessId) -> Result<bool, FsError> {
        Ok(self.is_known_to_be_from(process) || self.client()?.is_some_and(|client| client.pid == process))
    }

    /// Like [`Self::is_from`], but never reads `/proc`, so `false` proves nothing.
    pub(super) fn is_known_to_be_from(&self, process: ProcessId) -> bool {
        self.parts.clients().recall(self.caller, self.now).flatten().is_some_and(|client| client.pid == process)
    }

    /// The calling process, or why it may not install. Moves to a worker, to decide on a fresh reading of `/proc`.
    pub(super) fn installer(&self) -> Result<Result<&Arc<Client>, Reason>, FsError> {
        let blocking: Blocking = self.block_in(Queue::Process)?;
        let Some(client) = self.client()? else { return Ok(Err(Reason::Invisible)) };
        Ok(match self.parts.policy().admit(self.caller.uid, &client.details()) {
            Ok(()) if client.has_read_only_view(blocking, &**self.parts.host()) => Err(Reason::ReadOnlyVolume),
            verdict => verdict.map(|()| client),
        })
    }

    pub(super) fn inode(&self, number: InodeNo) -> Result<Inode, FsError> {
        self.parts.inodes().get(number).ok_or_else(|| self.redirect(choice::on_unknown_inode(), None))
    }

    /// The path of a directory.
    pub(super) fn directory(&self, number: InodeNo) -> Result<Arc<str>, FsError> {
        match self.inode(number)?.target {
            Target::Directory(path) => Ok(path),
            _ => Err(FsError::Errno(libc::ENOTDIR)),
        }
    }

    /// Returns `ESTALE`, and notes that the caller has used its one retry. `file` is the file that it is opening.
    pub(super) fn redirect(&self, stale: Stale, file: Option<&PublishedFile>) -> FsError {
        let (inodes, path) = (self.parts.inodes(), file.map(PublishedFile::path).unwrap_or_default());
        let (shared, directory) = (file.map(|file| inodes.numbers.of_file(file)), package::parent(&path).unwrap_or(""));
        inodes.walks().begin_retry(self.caller.thread, stale, shared, directory, self.now);
        FsError::Stale(stale)
    }

    pub(super) fn handle(&self, id: HandleId) -> Result<Arc<Handle>, FsError> {
        self.parts.handles().get(id).ok_or(BAD_HANDLE)
    }

    /// Takes a permit for one more handle from the caller's quota. The kernel reports closes late, so at the limit this
    /// first waits for releases that may be on their way.
    pub(super) fn permit(&self, quota: &Quota, path: &str) -> Result<Permit, FsError> {
        loop {
            let reason: Reason = match quota.take(self.caller.uid) {
                Ok(permit) => return Ok(permit),
                Err(reason) => reason,
            };
            let blocking: Blocking = self.block_in(Queue::Read)?;
            if self.parts.host().now() - self.now >= WAIT_FOR_RELEASES {
                return Err(reason.at(path));
            }
            self.parts.host().sleep(blocking, WAIT_FOR_RELEASES / 100);
        }
    }

    pub(super) fn add_handle(&self, handle: Handle, permit: Permit) -> HandleId {
        let id: HandleId = self.parts.handles().next_id();
        self.parts.handles().insert(id, handle, Some(permit));
        self.new_handle.set(Some(id));
        id
    }
}
