//! The operations on lock files: OpenTofu's, and any other empty file beside the packages.
//! A lock on any other file is granted at once, since that file never changes.

use std::sync::Arc;

use super::installing::{Io, OpenFile, count_bare_download};
use crate::fs::client::Client;
use crate::fs::error::FsError;
use crate::fs::handle::Handle;
use crate::fs::host::{Blocking, Queue};
use crate::fs::ids::{HandleId, LockOwner, ProcessId};
use crate::fs::install::{Install, Publication};
use crate::fs::path::locked_package;
use crate::fs::request::Request;
use crate::package::Package;

/// Creates and opens a lock file. OpenTofu never deletes its own, so those last only while open. Others stay.
pub fn create_lock(request: &Request, path: String) -> Result<OpenFile, FsError> {
    let locks = request.parts.locks();
    let permit = locked_package(&path).is_none().then(|| locks.quota.take(request.caller.uid)).transpose();
    let permit = permit.map_err(|reason| reason.at(&path))?;
    let file: OpenFile = open_lock(request, path.clone(), true)?;
    locks.link(&path, permit.map(|permit| (request.caller.uid, permit)));
    Ok(file)
}

pub fn open_lock(request: &Request, path: String, is_for_writing: bool) -> Result<OpenFile, FsError> {
    if is_for_writing {
        request.parts.policy().admit_uid(request.caller.uid).map_err(|reason| reason.at(&path))?;
    }
    let permit = request.permit(&request.parts.handles().quota, &path)?;
    let handle: HandleId = request.add_handle(Handle::Lock(path.clone()), permit);
    request.parts.locks().open(&path, handle, None, Some(request.caller.request));
    Ok(OpenFile { handle, io: Io::Direct })
}

/// Counts a published package as the caller's install if the caller holds its lock, so that it survives a withdrawal.
/// OpenTofu unzips nothing when it finds the package there under the lock.
pub fn keep_if_locked(request: &Request, client: &Client, path: &str) -> Result<(), FsError> {
    let parts = request.parts;
    let is_holder: bool = parts.locks().holder(&format!("{path}.lock")).is_some_and(|holder| holder.pid == client.pid);
    if !is_holder || client.install(path).is_some() {
        return Ok(());
    }
    let Some(package) = request.generation.packages.get(path) else { return Ok(()) };
    let (blocking, uid) = (request.block_in(Queue::Read)?, request.caller.uid);
    if let (Ok(_), Ok(install)) = (request.installer()?, parts.new_install(package.id.clone(), client, uid)) {
        let (generation, leases) = (request.generation.number, parts.storage().blobs().lease(blocking, package));
        install.lock(blocking).keep(Publication {
            package: Arc::clone(package),
            generation,
            leases,
            time: request.now,
        });
        client.add_install(blocking, install);
    }
    Ok(())
}

/// Counts a download that the mount would not otherwise see. OpenTofu writes nothing if a package has the files of the zip
/// that it has just downloaded. It compares the two under the package's lock, with that zip still open.
pub fn count_download_under_lock(request: &Request, blocking: Blocking, package: &Package) {
    let parts = request.parts;
    let Some(holder) = parts.locks().holder(&format!("{}.lock", package.id.path())) else { return };
    let caller: Option<&Arc<Client>> = request.client().ok().flatten();
    if let Some(client) = caller.filter(|client| client.pid == holder.pid)
        && parts.host().open_download(blocking, client.pid).is_some_and(|zip| client.note_download(zip))
    {
        count_bare_download(request, blocking, package, client.pid, &client.full_name());
    }
}

fn lock_path(request: &Request, handle: HandleId) -> Option<String> {
    match &*request.parts.handles().get(handle)? {
        Handle::Lock(path) => Some(path.clone()),
        _ => None,
    }
}

/// The part of `setlk` that comes before any wait. Returns the path to lock, if this is a lock file.
pub fn prepare_lock(request: &Request, handle: HandleId, is_exclusive: bool) -> Result<Option<String>, FsError> {
    let Some(path) = lock_path(request, handle) else { return Ok(None) };
    // Grant a shared lock without taking it. OpenTofu uses none, and any reader could block installs with one.
    if !is_exclusive && locked_package(&path).is_some() {
        return Ok(None);
    }
    if let (Some(client), Some(package)) = (request.client()?, locked_package(&path)) {
        client.note_lock(package.path());
    }
    request.parts.locks().pass_on(request.now);
    Ok(Some(path))
}

pub fn unlock(request: &Request, handle: HandleId, owner: LockOwner) {
    let Some(path) = lock_path(request, handle) else { return };
    let pending = || -> Option<Arc<Install>> {
        let client = request
            .parts
            .clients()
            .with_pid(request.parts.locks().holder(&path).filter(|holder| holder.owner == owner)?.pid)?;
        client.install(locked_package(&path)?.path()).filter(|install| install.draft().is_pending())
    };
    let pending: Option<Arc<Install>> = pending();
    if let Some(install) = &pending {
        install.draft().hold_lock_back();
    }
    request.parts.locks().unlock(&path, owner, pending, request.now);
}

/// The process whose lock would keep `owner` waiting.
pub fn getlk(request: &Request, handle: HandleId, owner: LockOwner) -> Option<ProcessId> {
    let holder = request.parts.locks().holder(&lock_path(request, handle)?)?;
    (holder.owner != owner).then_some(holder.pid)
}
