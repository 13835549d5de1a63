//! The operations on an open file.

use std::io::{Read, Seek, SeekFrom};
use std::sync::Arc;

use super::installing::{publish, queue_to_complete};
use super::locking::unlock;
use crate::fs::blobs::Blobs;
use crate::fs::error::{BAD_HANDLE, FsError, Reason};
use crate::fs::handle::{Closing, Handle};
use crate::fs::host::{Blocking, Job, Queue};
use crate::fs::ids::{HandleId, LockOwner};
use crate::fs::install::{Install, Phase, Writer};
use crate::fs::request::Request;

pub fn read(request: &Request, handle: HandleId, offset: u64, size: usize) -> Result<Vec<u8>, FsError> {
    let parts = request.parts;
    match &*request.handle(handle)? {
        Handle::Blob { blob, .. } => {
            if let Some(bytes) = parts.storage().blobs().read_from_memory(&blob.file.entry, offset, size) {
                return Ok(bytes);
            }
            let read = parts.storage().blobs().read(request.block_in(Queue::Read)?, blob, offset, size);
            read.map_err(|reason| reason.at(blob.file.path()))
        }
        Handle::Staged(blob) => {
            request.block_in(Queue::Read)?;
            let mut file = blob.open().map_err(|error| Reason::from(error).at(""))?;
            let mut bytes: Vec<u8> = Vec::with_capacity(size);
            let read = file.seek(SeekFrom::Start(offset)).and_then(|_| file.take(size as u64).read_to_end(&mut bytes));
            read.map(|_| bytes).map_err(|_| FsError::Errno(libc::EIO))
        }
        // This read carries out the request that the wrapper has just written.
        Handle::Inbox(session) => {
            let blocking = request.block_in(Queue::Publish)?;
            let (mut answer, published) = session.answer(&request.generation);
            if let Some(generation) = published {
                parts.catch_up(blocking, &generation);
                request.notify_other_mounts();
            }
            answer.truncate(size);
            Ok(answer)
        }
        Handle::Bytes(bytes) | Handle::Record { bytes, .. } => {
            Ok(bytes.iter().skip(offset as usize).take(size).copied().collect())
        }
        Handle::Lock(_) => Ok(Vec::new()),
        Handle::Writer(..) | Handle::Directory(_) | Handle::Lost { .. } => Err(BAD_HANDLE),
    }
}

pub fn write(request: &Request, handle: HandleId, offset: u64, data: &[u8]) -> Result<(), FsError> {
    match request.parts.handles().get(handle).as_deref() {
        Some(Handle::Writer(install, writer)) => {
            let blobs: &Blobs = request.parts.storage().blobs();
            if install.write_known(blobs, writer, offset, data) {
                return Ok(());
            }
            install.lock(request.block_in(Queue::Install)?).write(blobs, writer, offset, data)
        }
        Some(Handle::Inbox(session)) => {
            request.block_in(Queue::Install)?;
            session.write(offset, data).map_err(FsError::Errno)
        }
        // The caller wants a file with contents, not a lock file. Remove it, since an empty one would mislead.
        Some(Handle::Lock(path)) => {
            request.parts.locks().unlink(path);
            Err(Reason::NotEmpty.at(path))
        }
        Some(_) => Err(BAD_HANDLE),
        // An earlier server opened the handle, and it was not restored.
        None => Err(FsError::Errno(libc::EIO)),
    }
}

/// Handles `FUSE_FLUSH`, which the kernel sends for each `close` of a descriptor and waits for.
pub fn flush(request: &Request, handle: HandleId, owner: LockOwner) -> Result<(), FsError> {
    match request.parts.handles().get(handle).as_deref() {
        Some(Handle::Writer(install, writer)) => return close_writer(request, install, writer),
        Some(Handle::Lock(_)) => unlock(request, handle, owner),
        _ => {}
    }
    Ok(())
}

fn close_writer(request: &Request, install: &Install, writer: &Writer) -> Result<(), FsError> {
    if install.id.is_provider() && request.is_known_to_be_from(install.pid) {
        install.draft().close(writer);
        return Ok(());
    }
    let queue: Queue = if install.id.is_provider() { Queue::Process } else { queue_to_complete(request, install) };
    let (blocking, host, thread) = (request.block_in(queue)?, request.parts.host(), request.caller.thread);
    let closer = host.process_of(blocking, thread);
    // A forked child closes what it has inherited, which says nothing about the install.
    if closer.as_ref().is_ok_and(|closer| *closer != Some(install.pid)) {
        return Ok(());
    }
    if install.id.is_provider() {
        install.draft().close(writer);
        return Ok(());
    }
    closer.map_err(|error| Reason::Unidentified(error).at(install.id.path()))?;
    // A TFLint that has been killed closes its file too.
    if host.is_exiting(blocking, thread) {
        return Ok(());
    }
    let mut locked = install.lock(blocking);
    // The previous server may have failed the install on this same request, and died before replying.
    if let Phase::Failed(errno) = *install.draft().phase() {
        return Err(FsError::Errno(errno));
    }
    let is_complete: bool = install.draft().completes_plugin(writer);
    if is_complete { publish(request, blocking, &mut locked) } else { Ok(()) }
}

/// Closes a handle once the last reference to its open file or directory has gone.
///
/// This never blocks, because the kernel limits the releases and read-aheads in flight for all users together. Whatever
/// may touch the store is closed in the background.
pub fn release(request: &Request, id: HandleId) -> Result<(), FsError> {
    let parts = request.parts;
    let Some(handle) = parts.handles().get(id) else { return Ok(()) };
    match &*handle {
        Handle::Blob { blob, .. } => parts.storage().blobs().end_use(blob),
        Handle::Writer(install, writer) => install.draft().close(writer),
        Handle::Lock(path) => {
            if let Some(holder) = parts.locks().holder(path).filter(|holder| holder.handle == id) {
                unlock(request, id, holder.owner);
            }
            parts.locks().close(path);
        }
        _ => {}
    }
    let closing: Closing = parts.handles().remove(id);
    let (queue, close): (Queue, Job) = match Arc::into_inner(handle) {
        // The backing is closed at once, because without its record the next server would never close it.
        Some(Handle::Blob { blob, _backing: backing }) => {
            drop(backing);
            let Some(descriptor) = blob.close() else { return Ok(()) };
            (Queue::Read, Box::new(move |_| drop((descriptor, closing))))
        }
        Some(Handle::Writer(install, writer)) => {
            let close = move |blocking: Blocking| {
                install.lock(blocking).close_descriptor(&writer);
                drop(closing);
            };
            (Queue::Install, Box::new(close))
        }
        Some(other @ (Handle::Staged(_) | Handle::Inbox(_) | Handle::Lost { .. })) => {
            (Queue::Install, Box::new(move |_| drop((other, closing))))
        }
        // `None`: a worker still uses the handle for a caller that was killed, and drops it afterwards.
        Some(Handle::Directory(_) | Handle::Lock(_) | Handle::Bytes(_) | Handle::Record { .. }) | None => return Ok(()),
    };
    parts.host().spawn(queue, request.caller.uid, close);
    Ok(())
}
