//! `lookup`: from a name in a directory to an inode.

use std::ffi::OsStr;
use std::sync::Arc;

use super::attributes::{Entry, FOR_EVER, entry, new_entry};
use super::locking::keep_if_locked;
use super::resolve::resolve;
use super::visibility::is_secret;
use crate::control::inbox;
use crate::control::live_mount::{REFRESH_FILE, STATUS_FILE};
use crate::fs::choice::Kind;
use crate::fs::client::Program;
use crate::fs::error::{FsError, NOT_FOUND};
use crate::fs::host::Queue;
use crate::fs::ids::InodeNo;
use crate::fs::inode::{Inode, ROOT, Target};
use crate::fs::path::{InPackage, PublishedFile, in_package};
use crate::fs::request::Request;
use crate::package;

const ALIAS_PREFIX: &str = ".providerfs-keep-";

pub fn lookup(request: &Request, parent: InodeNo, name: &OsStr) -> Result<Entry, FsError> {
    let name: &str = name.to_str().ok_or(NOT_FOUND)?;
    if parent == ROOT && name.starts_with(ALIAS_PREFIX) {
        return look_up_alias(request, name).ok_or(NOT_FOUND);
    }
    let path: String = package::join(&request.directory(parent)?, name);
    let target: Option<Target> = match (path.as_str(), inbox::described_package(&path)) {
        (STATUS_FILE, _) => Some(Target::Status),
        (REFRESH_FILE, _) => {
            request.parts.catch_up(request.block_in(Queue::Read)?, &request.generation);
            None
        }
        (inbox::FILE_NAME, _) => Some(Target::Inbox),
        (inbox::RECENT_FILE, _) => Some(Target::Recent),
        (_, Some(id)) => request
            .generation
            .packages
            .get(&id)
            .filter(|package| !is_secret(request, package))
            .cloned()
            .map(Target::Record),
        (_, None) => resolve_with_misses(request, &path)?,
    };
    match target.ok_or(NOT_FOUND)? {
        Target::File(file) => Ok(look_up_file(request, file, is_scan(request, &path)?)),
        Target::Directory(path) => {
            let entry: Entry = new_entry(request, Target::Directory(Arc::clone(&path)).into());
            request.parts.inodes().walks().note_directory(request.caller.thread, entry.inode, &path);
            Ok(entry)
        }
        Target::Draft(install, path) => {
            let entry: Entry = new_entry(request, Target::Draft(Arc::clone(&install), path.clone()).into());
            request.parts.inodes().walks().note_draft(request.caller.thread, entry.inode, install.number, &path);
            Ok(entry)
        }
        target => Ok(new_entry(request, target.into())),
    }
}

/// Like [`resolve`], but a package that an installer has just found missing stays so until it finds something inside.
fn resolve_with_misses(request: &Request, path: &str) -> Result<Option<Target>, FsError> {
    let target: Option<Target> = resolve(request, path)?;
    let Some(InPackage { package, inner }) = in_package(path) else { return Ok(target) };
    let Some(client) = request.client_at(package)? else { return Ok(target) };
    match &target {
        None if inner.is_empty() && request.installer()?.is_ok() => client.note_miss(package, request.now),
        Some(Target::Directory(_)) if inner.is_empty() && client.has_just_missed(package, request.now) => {
            return Ok(None);
        }
        Some(_) if !inner.is_empty() => {
            keep_if_locked(request, client, package)?;
            client.forget_misses(package);
        }
        _ => {}
    }
    Ok(target)
}

/// Whether the lookup is part of a client's scan. Other programs never count: they may exec the file without a path.
fn is_scan(request: &Request, path: &str) -> Result<bool, FsError> {
    let Some(client) = request.client_at(path)? else { return Ok(false) };
    Ok(client.has_just_listed(path) && request.parts.policy().program(&client.details()) == Program::Client)
}

fn look_up_file(request: &Request, file: PublishedFile, is_scan: bool) -> Entry {
    let parts = request.parts;
    let is_read_only: bool = parts.policy().read_only;
    let (number, kind, is_new) =
        parts.inodes().look_up_file(request.caller.thread, &file, is_read_only, is_scan, request.now);
    if kind == Kind::Shared && is_new && !is_read_only && !parts.has_passthrough() {
        parts.inodes().await_pin(number);
        let (kernel, name) = (Arc::clone(parts.kernel()), alias(request, number));
        parts.host().spawn(Queue::Background, 0, Box::new(move |blocking| kernel.pin_inode(blocking, name)));
    }
    entry(request, number, &Inode { target: Target::File(file), kind })
}

/// An unlisted name in the root for a shared inode. The next lookup of the file's own path replaces that dentry, but
/// the alias's never expires, so the inode keeps its cached pages. The name must not be guessable, because an attempt
/// to write through it could make somebody's exec fail.
fn alias(request: &Request, number: InodeNo) -> String {
    format!("{ALIAS_PREFIX}{:x}-{}", request.parts.inodes().numbers.secret(), number.0)
}

fn look_up_alias(request: &Request, name: &str) -> Option<Entry> {
    let number = InodeNo(name.rsplit('-').next()?.parse().ok()?);
    let inode: Inode = request.parts.inodes().get(number)?;
    if inode.kind != Kind::Shared || alias(request, number) != name {
        return None;
    }
    let entry: Entry = new_entry(request, inode);
    request.parts.inodes().end_wait_for_pin(number);
    Some(Entry { ttl: FOR_EVER, ..entry })
}
