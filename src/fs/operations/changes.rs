//! The operations that change names or attributes. Each is part of an install, or is refused.

use std::ffi::OsStr;

use super::attributes::{Attributes, Entry, attributes, new_entry};
use super::installing::{OpenFile, begin, own_draft, path_of, record_open_draft, refuse_change, start_file};
use super::locking::create_lock;
use crate::fs::client::Policy;
use crate::fs::error::{FsError, NOT_FOUND, Reason};
use crate::fs::host::Queue;
use crate::fs::ids::InodeNo;
use crate::fs::inode::Target;
use crate::fs::path::{in_package, is_package, may_be_lock_file};
use crate::fs::request::Request;
use crate::package::{self, Flaw};
use crate::text;

/// What a `setattr` asks for, apart from times, which are never kept.
#[derive(Clone, Copy, Default)]
pub struct Changes {
    pub mode: Option<u32>,
    pub size: Option<u64>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
}

pub fn child_path(request: &Request, parent: InodeNo, name: &OsStr) -> Result<String, FsError> {
    let path: String = package::join(&request.directory(parent)?, &name.to_string_lossy());
    match name.to_str() {
        Some(_) => Ok(path),
        None => refuse(request, &path, Flaw::BadName(name.to_string_lossy().into_owned()).into()),
    }
}

/// Refuses a change. Inside the caller's own draft this fails the install, so that it is not published incomplete.
pub fn refuse<T>(request: &Request, path: &str, reason: Reason) -> Result<T, FsError> {
    match own_draft(request, path)? {
        Some((install, inner)) => install.lock(request.block_in(Queue::Install)?).refuse(inner, reason),
        None => Err(Reason::Immutable.at(path)),
    }
}

/// Refuses a rename, a hard link or a special file.
pub fn refuse_name<T>(request: &Request, parent: InodeNo, name: &OsStr) -> Result<T, FsError> {
    refuse(request, &child_path(request, parent, name)?, Reason::Unsupported)
}

pub fn mkdir(request: &Request, parent: InodeNo, name: &OsStr, mode: u32) -> Result<Entry, FsError> {
    let path: String = child_path(request, parent, name)?;
    if in_package(&path).is_some() {
        let blocking = request.block_in(Queue::Install)?;
        let (install, inner) = begin(request, &path, false)?;
        // The caller's umask would keep others out of this package in a plain cache.
        if inner.is_empty() && mode & 0o005 != 0o005 {
            install.draft().make_private();
        }
        install.lock(blocking).make_directory(inner)?;
    } else {
        request.installer()?.map_err(|reason| reason.at(&path))?;
        if name.len() > 255 || path.contains(text::is_unprintable) {
            return Err(Reason::NotAPackage.at(path));
        }
        request
            .parts
            .view()
            .empty_dirs
            .make(&path, request.caller.uid, request.now)
            .map_err(|reason| reason.at(&path))?;
    }
    Ok(new_entry(request, Target::Directory(path.into()).into()))
}

pub fn create(request: &Request, parent: InodeNo, name: &OsStr, mode: u32) -> Result<(Entry, OpenFile), FsError> {
    let path: String = child_path(request, parent, name)?;
    let (target, file) = if may_be_lock_file(&path) {
        (Target::Lock(path.clone()), create_lock(request, path)?)
    } else {
        start_file(request, &path, mode & 0o111 != 0)?
    };
    let entry: Entry = new_entry(request, target.into());
    record_open_draft(request, file.handle, entry.inode);
    Ok((entry, file))
}

pub fn setattr(request: &Request, number: InodeNo, changes: Changes) -> Result<Attributes, FsError> {
    let inode = request.inode(number)?;
    let (before, policy): (Attributes, &Policy) = (attributes(request, number, &inode), request.parts.policy());
    let keeps_owner: bool =
        changes.uid.is_none_or(|uid| uid == policy.owner) && changes.gid.is_none_or(|gid| gid == policy.group);
    let keeps_mode: bool = changes.mode.is_none_or(|mode| mode & 0o7777 == u32::from(before.mode));
    let is_about_permissions: bool = changes.mode.or(changes.uid).or(changes.gid).is_some() && changes.size.is_none();
    match &inode.target {
        // A lock file stores no attributes, so accept any change that leaves it empty.
        Target::Lock(path) if changes.size.is_none_or(|size| size == 0) => {
            policy.admit_uid(request.caller.uid).map_err(|reason| reason.at(path))?;
        }
        target if !keeps_owner => return Err(Reason::FixedPermissions.at(path_of(target))),
        Target::Draft(install, path) if request.is_from(install.pid)? => {
            let mut locked = install.lock(request.block_in(Queue::Install)?);
            if changes.size.is_some_and(|size| size != before.size) {
                return locked.refuse(path, Reason::Unsupported);
            }
            if let Some(mode) = changes.mode {
                locked.chmod(path, mode & 0o111 != 0)?;
            }
        }
        // A draft's directories store no attributes, so ignore the change.
        Target::Directory(path) if own_draft(request, path)?.is_some() => {}
        _ if is_about_permissions && keeps_mode => {}
        target if is_about_permissions => return Err(Reason::FixedPermissions.at(path_of(target))),
        _ => return refuse_change(request, number),
    }
    Ok(attributes(request, number, &inode))
}

pub fn unlink(request: &Request, parent: InodeNo, name: &OsStr) -> Result<(), FsError> {
    let path: String = child_path(request, parent, name)?;
    if may_be_lock_file(&path) {
        request.parts.policy().admit_uid(request.caller.uid).map_err(|reason| reason.at(&path))?;
        request.parts.locks().unlink(&path);
        return Ok(());
    }
    match own_draft(request, &path)? {
        Some((install, inner)) => install.lock(request.block_in(Queue::Install)?).unlink(inner),
        None => Err(Reason::Immutable.at(path)),
    }
}

/// Hides a package from the calling process alone. With an unpacked mirror, a client deletes the cached package in
/// order to link to the mirror. The answer is `ENOENT`, which Go treats as done: a success would make the kernel mark
/// the directory dead for everybody.
pub fn rmdir(request: &Request, parent: InodeNo, name: &OsStr) -> Result<(), FsError> {
    let path: String = child_path(request, parent, name)?;
    if !is_package(&path) {
        return refuse(request, &path, Reason::Unsupported);
    }
    let blocking = request.block_in(Queue::Install)?;
    if let Some(client) = request.client()?
        && let Some(earlier) = client.install(&path)
    {
        request.parts.discard(blocking, client, earlier);
    }
    begin(request, &path, false)?;
    // Older kernels keep the dentry after this answer.
    request.parts.kernel().invalidate_attributes(request.parts.inodes().numbers.of_path(&path));
    Err(NOT_FOUND)
}
