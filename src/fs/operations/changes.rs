//! The operations that change names or attributes. Each is part of an install, or is refused.

use std::ffi::OsStr;

use super::attributes::{Attributes, Entry, attributes, new_entry};
use super::installing::{OpenFile, begin, own_draft, refuse_change, start_file};
use super::locking::open_lock;
use crate::fs::error::{FsError, NOT_FOUND, Reason};
use crate::fs::host::Lane;
use crate::fs::ids::InodeNo;
use crate::fs::inode::Target;
use crate::fs::path::{in_package, is_package, locked_package};
use crate::fs::request::Request;
use crate::package::{self, Flaw};
use crate::text;

/// What a `setattr` asks for, apart from times, which are never kept.
#[derive(Clone, Copy, Default)]
pub struct Changes {
    pub mode: Option<u32>,
    pub size: Option<u64>,
    pub owner: bool,
}

fn child_path(request: &Request, parent: InodeNo, name: &OsStr) -> Result<String, FsError> {
    let path: String = package::join(&request.directory(parent)?, &name.to_string_lossy());
    match name.to_str() {
        Some(_) => Ok(path),
        None => refuse(request, &path, Flaw::BadName(name.to_string_lossy().into_owned()).into()),
    }
}

/// Inside the caller's own draft, a refusal fails the install, which would otherwise be published without that file.
fn refuse<T>(request: &Request, path: &str, reason: Reason) -> Result<T, FsError> {
    match own_draft(request, path)? {
        Some((install, inner)) => install.lock(request.block_in(Lane::Install)?).refuse(inner, reason),
        None => Err(Reason::Immutable.at(path)),
    }
}

/// Refuses a rename, a hard link or a special file.
pub fn refuse_name<T>(request: &Request, parent: InodeNo, name: &OsStr) -> Result<T, FsError> {
    refuse(request, &child_path(request, parent, name)?, Reason::Unsupported)
}

pub fn mkdir(request: &Request, parent: InodeNo, name: &OsStr) -> Result<Entry, FsError> {
    let path: String = child_path(request, parent, name)?;
    if in_package(&path).is_some() {
        let blocking = request.block_in(Lane::Install)?;
        let (install, inner) = begin(request, &path, false)?;
        install.lock(blocking).make_directory(inner)?;
    } else {
        request.installer()?.map_err(|reason| reason.at(&path))?;
        if name.len() > 255 || path.contains(text::is_unprintable) {
            return Err(Reason::NotAPackage.at(path));
        }
        request
            .parts
            .view
            .empty_dirs
            .make(&path, request.caller.uid, request.now)
            .map_err(|reason| reason.at(&path))?;
    }
    Ok(new_entry(request, Target::Directory(path.into()).into()))
}

pub fn create(request: &Request, parent: InodeNo, name: &OsStr, mode: u32) -> Result<(Entry, OpenFile), FsError> {
    let path: String = child_path(request, parent, name)?;
    let (target, file) = if locked_package(&path).is_some() {
        (Target::Lock(path.clone()), open_lock(request, path, true)?)
    } else {
        start_file(request, &path, mode & 0o111 != 0)?
    };
    Ok((new_entry(request, target.into()), file))
}

pub fn setattr(request: &Request, number: InodeNo, changes: Changes) -> Result<Attributes, FsError> {
    let inode = request.inode(number)?;
    match &inode.target {
        _ if changes.owner => return refuse_change(request, number),
        Target::Draft(install, path) if request.client()?.is_some_and(|client| client.pid == install.pid) => {
            let mut locked = install.lock(request.block_in(Lane::Install)?);
            if changes.size.is_some_and(|size| size != attributes(request, number, &inode).size) {
                return locked.refuse(path, Reason::Unsupported);
            }
            if let Some(mode) = changes.mode {
                locked.chmod(path, mode & 0o111 != 0)?;
            }
        }
        // Directories keep no mode.
        Target::Directory(path) if own_draft(request, path)?.is_some() => {}
        _ => return refuse_change(request, number),
    }
    Ok(attributes(request, number, &inode))
}

pub fn unlink(request: &Request, parent: InodeNo, name: &OsStr) -> Result<(), FsError> {
    let path: String = child_path(request, parent, name)?;
    match own_draft(request, &path)? {
        Some((install, inner)) => install.lock(request.block_in(Lane::Install)?).unlink(inner),
        None => Err(Reason::Immutable.at(path)),
    }
}

/// With an unpacked mirror, a client deletes the cached package in order to link to the mirror. That hides the package
/// from this process alone. The answer is `ENOENT`, which Go takes as done. After a success, the kernel would mark the
/// directory dead for everybody.
pub fn rmdir(request: &Request, parent: InodeNo, name: &OsStr) -> Result<(), FsError> {
    let path: String = child_path(request, parent, name)?;
    if !is_package(&path) {
        return refuse(request, &path, Reason::Unsupported);
    }
    let blocking = request.block_in(Lane::Install)?;
    if let Some(client) = request.client()?
        && let Some(earlier) = client.install(&path)
    {
        request.parts.discard(blocking, client, earlier);
    }
    begin(request, &path, false)?;
    // Older kernels keep the dentry after this answer.
    request.parts.kernel.invalidate_attributes(request.parts.inodes.numbers.of_path(&path));
    Err(NOT_FOUND)
}

/// A client whose link to an unpacked mirror is refused makes a copy instead, which is an install.
pub fn symlink(request: &Request, parent: InodeNo, name: &OsStr) -> Result<Entry, FsError> {
    let path: String = child_path(request, parent, name)?;
    if !is_package(&path) {
        return refuse(request, &path, Reason::Unsupported);
    }
    let (install, _) = begin(request, &path, false)?;
    install.draft().is_copy = true;
    Err(FsError::Errno(libc::EROFS))
}
