//! `open`. For a published file, this gathers the facts for [`choice::on_open`] and carries out its answer.

use std::sync::Arc;
use std::time::Duration;

use super::attributes::attributes;
use super::installing::{
    Io, OpenFile, path_of, publish, queue_to_complete, record_open_draft, refuse_change, start_file,
};
use super::locking::{count_download_under_lock, open_lock};
use super::resolve::own_install;
use crate::control::inbox::{self, Sender};
use crate::fs::choice::{self, Access, Action, Kind, Open};
use crate::fs::client::{Client, Program};
use crate::fs::error::{FsError, NOT_FOUND, Reason};
use crate::fs::handle::Handle;
use crate::fs::host::{Blocking, Details, Queue};
use crate::fs::ids::{InodeNo, ThreadId};
use crate::fs::inode::{Inode, Target};
use crate::fs::install::{Install, Written};
use crate::fs::journal::Record;
use crate::fs::path::PublishedFile;
use crate::fs::request::Request;
use crate::package::PackageId;
use crate::store::User;

/// The kernel's `__FMODE_EXEC`, which it adds to the flags of an exec's open.
const EXEC_FLAG: i32 = 0x20;
/// How long the exec of a contended inode waits for other threads that may be about to write it.
const RETIREMENT_WAIT: Duration = Duration::from_secs(1);

pub fn open(request: &Request, number: InodeNo, flags: i32) -> Result<OpenFile, FsError> {
    let (inode, parts) = (request.inode(number)?, request.parts);
    let is_write: bool = flags & libc::O_ACCMODE != libc::O_RDONLY || flags & libc::O_TRUNC != 0;
    if is_write {
        request.block_in(Queue::Install)?;
    }
    let reading: Access = if flags & EXEC_FLAG == 0 { Access::Read } else { Access::Run };
    let direct = |handle: Handle| {
        let quota = if matches!(inode.target, Target::Status | Target::Recent) {
            &parts.handles().status_quota
        } else {
            &parts.handles().quota
        };
        let permit = request.permit(quota, &path_of(&inode.target))?;
        Ok(OpenFile { handle: request.add_handle(handle, permit), io: Io::Direct })
    };
    match (&inode.target, is_write) {
        (Target::Lock(path), _) => open_lock(request, path.clone(), is_write),
        (Target::Inbox, true) => direct(open_inbox(request)?),
        (Target::File(_) | Target::Draft(..), true) if flags & libc::O_TRUNC == 0 => refuse_change(request, number),
        (Target::File(file), true) => open_published(request, number, inode.kind, file, Access::Write),
        (Target::File(file), false) => open_published(request, number, inode.kind, file, reading),
        (Target::Draft(..), true) => rewrite(request, number),
        (Target::Draft(install, path), false) => match read_back(request, install, path)? {
            Written::Staged(blob) => {
                direct(Handle::Staged(blob.spooled())).inspect(|file| record_open_draft(request, file.handle, number))
            }
            // Until the install is published, a retry would only find the draft again.
            Written::Published(file) if install.published().is_none() => serve(request, number, &file, reading),
            Written::Published(file) => {
                let action: Action = choose(request, Kind::Private, &file, reading, false);
                if action == Action::Serve {
                    parts.inodes().set(number, Inode { target: Target::File(file.clone()), kind: Kind::InUse });
                }
                act(request, number, Kind::InUse, &file, reading, action)
            }
        },
        (_, true) => refuse_change(request, number),
        (Target::Link, false) => Err(NOT_FOUND),
        (Target::Directory(_), false) => Err(FsError::Errno(libc::EISDIR)),
        (Target::Status, false) => direct(Handle::Bytes(serde_json::to_vec(&parts.status()).unwrap_or_default())),
        (Target::Inbox, false) => direct(Handle::Bytes(Vec::new())),
        (Target::Record(package), false) => {
            let bytes: Vec<u8> = serde_json::to_vec(&inbox::Record::of(package)).unwrap_or_default();
            direct(Handle::Record { bytes, _lease: parts.storage().blobs().lease_executable(package) })
        }
        (Target::Recent, false) => {
            let blocking: Blocking = request.block_in(Queue::Read)?;
            let recent: Vec<PackageId> =
                parts.storage().recent_providers(blocking, &request.generation, request.caller.uid);
            direct(Handle::Bytes(serde_json::to_vec(&recent).unwrap_or_default()))
        }
    }
}

fn open_published(
    request: &Request,
    number: InodeNo,
    kind: Kind,
    file: &PublishedFile,
    access: Access,
) -> Result<OpenFile, FsError> {
    let action: Action = choose(request, kind, file, access, is_withdrawn(request, file)?);
    act(request, number, kind, file, access, action)
}

/// Whether the file's package is gone for this caller. A process still sees a package that it has just installed.
fn is_withdrawn(request: &Request, file: &PublishedFile) -> Result<bool, FsError> {
    let package: &str = file.package.id.path();
    Ok(!request.generation.packages.contains_key(package)
        && own_install(request, package)?.is_none_or(|install| install.published().is_none()))
}

fn choose(request: &Request, kind: Kind, file: &PublishedFile, access: Access, is_withdrawn: bool) -> Action {
    let shared: InodeNo = request.parts.inodes().numbers.of_file(file);
    let retry = request.parts.inodes().walks().retry(request.caller.thread, shared, request.now);
    choice::on_open(Open { kind, access, retry, has_passthrough: request.parts.has_passthrough(), is_withdrawn })
}

fn act(
    request: &Request,
    number: InodeNo,
    kind: Kind,
    file: &PublishedFile,
    access: Access,
    action: Action,
) -> Result<OpenFile, FsError> {
    let inodes = request.parts.inodes();
    match action {
        Action::Serve if kind == Kind::Private => {
            serve(request, number, file, access).inspect(|_| inodes.set_kind(number, Kind::InUse))
        }
        Action::Serve => serve(request, number, file, access),
        Action::RetireAndServe => {
            let blocking: Blocking = request.block_in(Queue::Read)?;
            inodes.set_kind(number, Kind::Retired);
            wait_for_possible_writers(request, blocking, number)?;
            serve(request, number, file, access)
        }
        Action::Rewrite => rewrite(request, number),
        Action::Redirect(stale) => Err(request.redirect(stale, Some(file))),
        Action::NotFound => Err(NOT_FOUND),
        Action::Refuse => refuse_change(request, number),
    }
}

/// Waits for the other threads that have looked this inode up: they may be about to open it for writing, which the
/// kernel refuses once it runs. They normally send their next request at once. After the timeout, a sleeping thread has
/// left its call (as after an `O_PATH` open), but a busy one fails the exec with `ETXTBSY`.
fn wait_for_possible_writers(request: &Request, blocking: Blocking, number: InodeNo) -> Result<(), FsError> {
    let host = request.parts.host();
    let others = || -> Vec<ThreadId> {
        request.parts.inodes().walks().about_to_use(number).filter(|thread| *thread != request.caller.thread).collect()
    };
    while !others().is_empty() && host.now() - request.now < RETIREMENT_WAIT {
        host.sleep(blocking, RETIREMENT_WAIT / 100);
    }
    let is_safe: bool = others().into_iter().all(|thread| !host.is_busy(blocking, thread));
    if is_safe { Ok(()) } else { Err(FsError::Errno(libc::ETXTBSY)) }
}

fn serve(request: &Request, number: InodeNo, file: &PublishedFile, access: Access) -> Result<OpenFile, FsError> {
    let (blocking, parts, path) = (request.block_in(Queue::Read)?, request.parts, file.path());
    parts.require_readable(&file.package, request.caller.uid).map_err(|reason| reason.at(&path))?;
    // `gc` may have deleted the blob of a withdrawn or replaced file. Report that as `ENOENT`, not as damage.
    let is_gone: bool = !file.is_in(&request.generation);
    let explain =
        |reason: Reason| if is_gone { NOT_FOUND } else { parts.require_store().err().unwrap_or(reason).at(&path) };
    let permit = request.permit(&parts.handles().quota, &path)?;
    let user: Option<User> = user(request, access);
    let (mut blob, descriptor) = parts.storage().blobs().open(blocking, file).map_err(explain)?;
    if user.is_some() {
        parts.storage().blobs().begin_use(&mut blob, user);
    }
    count_download_under_lock(request, blocking, &file.package);
    let mut backing = None;
    if parts.has_passthrough() {
        match parts.handles().backings.of(number, || parts.kernel().open_backing(&descriptor)) {
            Ok(registered) => backing = Some(registered),
            Err(error) => parts.warn(format!("serving {path:?} without passthrough: {error}")),
        }
    }
    let backing_id = backing.as_ref().map(|backing| backing.id);
    let handle = request.add_handle(Handle::Blob { blob, _backing: backing }, permit);
    let (uid, request) = (Some(request.caller.uid), Some(request.caller.request));
    let is_exec: bool = access == Access::Run;
    // Serve the file even if it cannot be journalled: that fails only after a restart, and a refusal fails now.
    if !parts.handles().record(&Record::File {
        handle,
        node: number,
        backing: backing_id,
        file: file.into(),
        uid,
        request,
        is_exec,
    }) {
        parts.warn(format!("{path:?} is open but not in the journal, so it will be lost if the server restarts"));
    }
    parts.report().count(|counters| counters.opens += 1);
    Ok(OpenFile { handle, io: backing_id.map_or(Io::Cached, Io::Passthrough) })
}

/// The user to record, if this open counts as a use of the package: an exec, or a client's read, but not a backup's. A
/// caller that the server cannot see counts too, since it may be a client.
fn user(request: &Request, access: Access) -> Option<User> {
    let (parts, uid) = (request.parts, request.caller.uid);
    // The lookup has just identified the caller, so even a worker tries the cache before `/proc`.
    let recalled = parts.clients().recall(request.caller, request.now);
    let client: Option<Arc<Client>> = recalled.unwrap_or_else(|| request.client().ok().flatten().cloned());
    let Some(client) = client else { return Some(User::new(uid, None)) };
    let details: Arc<Details> = client.details();
    let is_use: bool = access == Access::Run || parts.policy().program(&details) != Program::Other;
    is_use.then(|| User::new(uid, details.working_directory.as_deref()))
}

/// Turns a private inode into a new file of the caller's install, and opens it for writing.
fn rewrite(request: &Request, number: InodeNo) -> Result<OpenFile, FsError> {
    let inode: Inode = request.inode(number)?;
    let executable: bool = attributes(request, number, &inode).mode & 0o111 != 0;
    let (draft, file) = start_file(request, &path_of(&inode.target), executable)?;
    request.parts.inodes().set(number, draft.into());
    record_open_draft(request, file.handle, number);
    Ok(file)
}

/// Handles an installer's open of its own file for reading. If that completes the install, publishes it first.
fn read_back(request: &Request, install: &Arc<Install>, path: &str) -> Result<Written, FsError> {
    let blocking: Blocking = request.block_in(queue_to_complete(request, install))?;
    if !request.is_from(install.pid)? {
        return Err(NOT_FOUND);
    }
    let mut locked = install.lock(blocking);
    let written: Written = locked.contents(path)?;
    let is_complete: bool = install.draft().read_back(path);
    if !is_complete {
        return Ok(written);
    }
    publish(request, blocking, &mut locked)?;
    locked.contents(path)
}

/// Opens an upload session for the wrapper. The `inbox` module has the protocol and does the work.
fn open_inbox(request: &Request) -> Result<Handle, FsError> {
    let (parts, uid) = (request.parts, request.caller.uid);
    // The wrapper tries this at every `init`, so a uid that may only read is no cause for a log line.
    parts.policy().admit_uid(uid).map_err(|reason| FsError::Errno(reason.errno()))?;
    let (blocking, client) = (request.block_in(Queue::Install)?, request.client()?);
    if client.is_some_and(|client| client.has_read_only_view(blocking, &**parts.host())) {
        return Err(FsError::Errno(Reason::ReadOnlyVolume.errno()));
    }
    let pid: u32 = client.map_or(0, |client| client.pid.0);
    let session = parts.storage().inbox().open(Sender { uid, pid, is_owner: parts.policy().speaks_for_owner(uid) });
    let full = || Reason::Limit("the inbox".to_owned(), inbox::MAX_SESSIONS, "sessions").at(inbox::FILE_NAME);
    session.map(Handle::Inbox).ok_or_else(full)
}
