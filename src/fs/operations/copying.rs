//! A client's copy of an unpacked mirror.
//!
//! In a plain cache the client symlinks the package to the mirror. The mount refuses that link, because a mirror can
//! change, so the client copies the package instead. Its copy skips dot-files and keeps symlinks as symlinks, so the
//! server adds those files itself when the client first lists its copy.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use super::attributes::{Entry, new_entry};
use super::changes::{child_path, refuse};
use super::installing::{begin, open_sink, own_draft};
use crate::fs::error::{FsError, Reason};
use crate::fs::host::{Blocking, Queue};
use crate::fs::ids::InodeNo;
use crate::fs::inode::Target;
use crate::fs::install::{Locked, Writer};
use crate::fs::path::is_package;
use crate::fs::request::Request;
use crate::sys::mirror_reader::{Reader, SkippedFile};

const CHUNK: u64 = 256 << 10;

pub fn symlink(request: &Request, parent: InodeNo, name: &OsStr, target: &Path) -> Result<Entry, FsError> {
    let path: String = child_path(request, parent, name)?;
    if is_package(&path) {
        let (install, _) = begin(request, &path, false)?;
        install.draft().begin_copy(target);
        return Err(FsError::Errno(libc::EROFS));
    }
    match own_draft(request, &path)? {
        Some((install, inner)) if install.draft().mirror().is_some() => {
            let noted: Result<(), Reason> = install.draft().add_link(inner);
            noted.map_err(|reason| reason.at(&path))?;
            Ok(new_entry(request, Target::Link.into()))
        }
        _ => refuse(request, &path, Reason::Unsupported),
    }
}

/// Adds the files that the client skipped, if `directory` is in the caller's copy of a mirror and they are still due.
pub fn complete_copy(request: &Request, directory: &str) -> Result<(), FsError> {
    let Some((install, _)) = own_draft(request, directory)? else { return Ok(()) };
    let mirror: Option<PathBuf> = {
        let draft = install.draft();
        draft.mirror().filter(|_| draft.is_writing()).map(Path::to_owned)
    };
    let Some(mirror) = mirror else { return Ok(()) };
    let blocking: Blocking = request.block_in(Queue::Install)?;
    let mut locked: Locked = install.lock(blocking);
    // Another thread may have done this meanwhile.
    if install.draft().mirror().is_none() {
        return Ok(());
    }
    let unreadable = |error: io::Error| Reason::UnreadableMirror { mirror: mirror.clone(), error };
    let mut reader: Reader = match request.parts.host().read_mirror(blocking, install.pid, install.uid, &mirror) {
        Ok(reader) => reader,
        // Most mirrors have no files that the client skips, so accept its copy unless it contains a symlink.
        Err(error) if !install.draft().has_links() => {
            install.draft().end_copy();
            tracing::warn!(
                "the copy of {} has no dot-files, because {} cannot be read: {error}",
                install.id,
                mirror.display()
            );
            return Ok(());
        }
        Err(error) => return locked.refuse("", unreadable(error)),
    };
    while let Some(file) = reader.next_file().or_else(|error| locked.refuse("", unreadable(error)))? {
        let SkippedFile { path, size, executable } = file;
        let writer: Writer = locked.create(&path, executable, || open_sink(request, blocking, &install, &path))?;
        for offset in (0..size).step_by(CHUNK as usize) {
            let mut bytes: Vec<u8> = vec![0; (size - offset).min(CHUNK) as usize];
            reader.read_exact(&mut bytes).or_else(|error| locked.refuse(&path, unreadable(error)))?;
            locked.write(request.parts.storage().blobs(), &writer, offset, &bytes)?;
        }
        locked.chmod(&path, executable)?;
        locked.close_descriptor(&writer);
        install.draft().close_copied(&writer);
    }
    install.draft().end_copy();
    let is_whole: bool = !install.draft().has_links();
    if is_whole { Ok(()) } else { locked.refuse("", Reason::Unsupported) }
}
