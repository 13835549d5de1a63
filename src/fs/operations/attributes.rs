//! What `stat` shows, and how long the kernel may cache it.
//!
//! All processes share the kernel's caches, so only an answer that holds for everybody gets a time to live (TTL). A
//! directory's dentry may outlive the directory. That is harmless: its attributes are invalidated at the swap, and
//! every operation on it then answers `ENOENT`.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use super::resolve::resolve;
use crate::fs::choice::Kind;
use crate::fs::error::{FsError, NOT_FOUND};
use crate::fs::host::Queue;
use crate::fs::ids::InodeNo;
use crate::fs::inode::{Inode, Target};
use crate::fs::path::{in_package, is_published};
use crate::fs::request::Request;
use crate::store::Generation;
use crate::sys::files::Space;

pub const FOR_EVER: Duration = Duration::from_secs(365 * 24 * 3600);
/// How long a directory's attributes are cached. Bounds the staleness of a reply that races with an invalidation.
const DIRECTORY_TTL: Duration = Duration::from_secs(30);
const DAY: Duration = Duration::from_secs(24 * 3600);

pub struct Attributes {
    /// What `stat` reports, which for a file is not always the number that the kernel uses.
    pub inode: InodeNo,
    pub is_directory: bool,
    pub is_symlink: bool,
    pub size: u64,
    pub mode: u16,
    pub modified: Timestamp,
    pub ttl: Duration,
}

/// The answer to a lookup, which the kernel must later forget.
pub struct Entry {
    pub inode: InodeNo,
    pub attributes: Attributes,
    /// How long the kernel may cache the dentry.
    pub ttl: Duration,
}

/// Counts a lookup of an inode whose kind is already decided, and builds the reply.
pub fn new_entry(request: &Request, inode: Inode) -> Entry {
    entry(request, request.parts.inodes().look_up(inode.clone()), &inode)
}

/// Builds the lookup reply for an inode whose lookup has already been counted.
pub fn entry(request: &Request, number: InodeNo, inode: &Inode) -> Entry {
    request.new_inode.set(Some(number));
    let mut attributes: Attributes = attributes(request, number, inode);
    // In a lookup's reply, `fuser` reports the kernel's number as the inode number. So `stat` must ask again.
    if attributes.inode != number {
        attributes.ttl = Duration::ZERO;
    }
    let is_lasting: bool = attributes.is_directory && !attributes.ttl.is_zero();
    let ttl = if is_lasting && request.parts.kernel().may_cache_dentries() { FOR_EVER } else { Duration::ZERO };
    Entry { inode: number, attributes, ttl }
}

pub fn attributes(request: &Request, number: InodeNo, inode: &Inode) -> Attributes {
    let (numbers, now) = (&request.parts.inodes().numbers, request.parts.host().wall_clock());
    let empty = Attributes {
        inode: number,
        is_directory: false,
        is_symlink: false,
        size: 0,
        mode: 0o444,
        modified: now,
        ttl: Duration::ZERO,
    };
    match &inode.target {
        Target::Directory(path) => {
            // Inside a package, a replacement could put a file where the directory was.
            let is_lasting: bool =
                in_package(path).is_none_or(|place| place.inner.is_empty()) && is_published(&request.generation, path);
            // The mtime is never before today's midnight, because Coder deletes packages that are 30 days old and fails
            // the build if it cannot. It is not `now`, because `tar` complains of a time that changes as it reads.
            let into_day = SignedDuration::new(now.as_second() % DAY.as_secs() as i64, now.subsec_nanosecond());
            let modified: Timestamp = (now - into_day).max(last_addition(&request.generation, path));
            let rest_of_day: Duration = DAY.saturating_sub(into_day.unsigned_abs());
            let ttl: Duration = if is_lasting { DIRECTORY_TTL.min(rest_of_day) } else { Duration::ZERO };
            Attributes { is_directory: true, size: 4096, mode: 0o755, modified, ttl, ..empty }
        }
        Target::File(file) => Attributes {
            inode: numbers.of_file(file),
            size: file.entry.size,
            mode: if file.package.is_runnable(&file.entry) { 0o755 } else { 0o644 },
            modified: file.package.added,
            ttl: if inode.kind == Kind::Shared { FOR_EVER } else { Duration::ZERO },
            ..empty
        },
        Target::Draft(install, path) => {
            let file = install.draft().tree().files.get(path).map(|file| (file.length, file.executable));
            let (size, executable): (u64, bool) = file.unwrap_or_default();
            Attributes {
                inode: numbers.of_path(&install.full_path(path)),
                size,
                mode: if executable { 0o755 } else { 0o644 },
                modified: install.started,
                ..empty
            }
        }
        Target::Lock(_) | Target::Inbox => Attributes { mode: 0o644, ..empty },
        Target::Link => Attributes { is_symlink: true, mode: 0o777, ..empty },
        Target::Status | Target::Recent | Target::Record(_) => empty,
    }
}

/// When the newest package at, above or below this directory was added.
fn last_addition(generation: &Generation, directory: &str) -> Timestamp {
    let newest: Option<Timestamp> = match in_package(directory) {
        Some(place) => generation.packages.get(place.package).map(|package| package.added),
        None => generation.packages_under(directory).map(|package| package.added).max(),
    };
    newest.unwrap_or_default()
}

/// Fails with `ENOENT` unless the directory exists for this caller. Having its inode, which all share, proves nothing.
pub fn require_directory(request: &Request, path: &str) -> Result<(), FsError> {
    match resolve(request, path)? {
        Some(Target::Directory(_)) => Ok(()),
        _ => Err(NOT_FOUND),
    }
}

pub fn getattr(request: &Request, number: InodeNo) -> Result<Attributes, FsError> {
    let inode: Inode = request.inode(number)?;
    if let Target::Directory(path) = &inode.target {
        require_directory(request, path)?;
    }
    Ok(attributes(request, number, &inode))
}

pub fn access(request: &Request, number: InodeNo, mask: i32) -> Result<(), FsError> {
    let attributes: Attributes = getattr(request, number)?;
    if mask & libc::W_OK != 0 && request.parts.policy().admit_uid(request.caller.uid).is_err() {
        return Err(FsError::Errno(libc::EROFS));
    }
    if mask & libc::X_OK != 0 && attributes.mode & 0o111 == 0 {
        return Err(FsError::Errno(libc::EACCES));
    }
    Ok(())
}

pub fn statfs(request: &Request) -> Result<Space, FsError> {
    request
        .parts
        .storage()
        .space(request.block_in(Queue::Read)?)
        .map_err(|error| FsError::Errno(error.raw_os_error().unwrap_or(libc::EIO)))
}
