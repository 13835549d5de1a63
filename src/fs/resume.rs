//! Restores the state of a previous server, which has died or handed over.
//!
//! The kernel still knows that server's inodes and open files. Directories' numbers are recomputed. Open files,
//! installs, locks and retries are in the journal. Any other inode answers `ESTALE`, and is looked up again.

mod generations;
mod installs;

use std::collections::HashSet;
use std::sync::Arc;

use super::choice::Kind;
use super::handle::Handle;
use super::host::Blocking;
use super::ids::{InodeNo, ThreadId};
use super::inode::{Inode, Target};
use super::journal::{Journal, Key, Record};
use super::locks::LockHolder;
use super::parts::Parts;
use super::path::{PublishedFile, ancestors};
use crate::package::{self, PackageId};
use crate::store::{Generation, Store};
use generations::Generations;
use installs::Installs;

struct Resumption<'a> {
    parts: &'a Parts,
    journal: &'a Journal,
    blocking: Blocking,
    generations: Generations<'a>,
    installs: Installs<'a>,
    /// The directories whose inodes the kernel may know.
    directories: HashSet<String>,
}

/// Restores `records` into `parts`. The view must start at the previous server's generation, or an earlier one.
pub fn resume(parts: &Parts, store: &Store, journal: &Journal, blocking: Blocking, mut records: Vec<Record>) {
    // `catch_up` invalidates only directories that are in the inode table, so add them first.
    let shown: Arc<Generation> = parts.view().current();
    restore_directories(parts, directories_of(&shown));
    parts.catch_up(blocking, &shown);

    let current: Arc<Generation> = parts.view().current();
    let directories: HashSet<String> =
        if Arc::ptr_eq(&shown, &current) { HashSet::new() } else { directories_of(&current) };
    let (generations, installs) = (Generations::new(store, current), Installs::new(parts, blocking));
    let mut resumption = Resumption { parts, journal, blocking, generations, installs, directories };
    records.sort_by_key(order);
    for record in records {
        let key: Key = record.key();
        if resumption.restore(record).is_none() {
            journal.remove(&key);
        }
    }
    for install in resumption.installs.finish() {
        add_package(&mut resumption.directories, &install.id, &install.draft().tree().directories);
    }
    restore_directories(parts, resumption.directories);
}

/// The order for restoring records: installs, their entries, then whatever refers to those. A retry may have found an
/// inode that was then opened, so opens come after retries and overwrite them.
fn order(record: &Record) -> u8 {
    match record {
        Record::Install { .. } => 0,
        Record::Entry(_) => 1,
        Record::Retry { .. } | Record::RetryDraft { .. } => 2,
        Record::OpenDraft(_) => 3,
        _ => 4,
    }
}

fn directories_of(generation: &Generation) -> HashSet<String> {
    let mut directories: HashSet<String> = HashSet::new();
    for package in generation.packages.values() {
        add_package(&mut directories, &package.id, &package.directories);
    }
    directories
}

fn add_package<'a>(directories: &mut HashSet<String>, id: &PackageId, inner: impl IntoIterator<Item = &'a String>) {
    let path: &str = id.path();
    directories.extend(ancestors(path).chain(id.is_directory().then_some(path)).map(str::to_owned));
    directories.extend(inner.into_iter().map(|inner| package::join(path, inner)));
}

/// Adds directories to the inode table with one lookup each. One that the kernel never knew is never forgotten.
fn restore_directories(parts: &Parts, paths: HashSet<String>) {
    for path in paths {
        parts.inodes().set(parts.inodes().numbers.of_path(&path), Target::Directory(path.into()).into());
    }
}

impl Resumption<'_> {
    /// Restores one record. Returns `None` if it is obsolete and should be erased.
    fn restore(&mut self, record: Record) -> Option<()> {
        let (parts, now) = (self.parts, self.parts.host().now());
        match record {
            Record::Install { pid, uid, package, draft: Some(draft) } => {
                self.installs.restore(pid, uid, package, draft, &mut self.generations)?;
            }
            Record::Install { pid, uid, package, draft: None } => self.installs.restore_as_failed(pid, uid, package)?,
            Record::Entry(entry) => self.installs.restore_entry(entry)?,
            Record::Tail(tail) => {
                self.installs.stage_tail(&tail, self.journal);
                return None;
            }
            Record::OpenDraft(open) => self.installs.restore_handle(open)?,
            Record::Stale { thread, directory } => self.restore_walk(thread, &directory),
            Record::Retry { thread, node, file } => {
                self.restore_walk(thread, &file.directory());
                self.restore_inode(node, file.into(), false, false);
            }
            Record::RetryDraft { node, install, path, .. } => drop(self.installs.restore_inode(node, install, path)),
            Record::File { handle, node, backing, file, uid, request, is_exec } => {
                let file: PublishedFile = file.into();
                self.restore_inode(node, file.clone(), true, is_exec);
                let backing = backing.and_then(|id| parts.handles().backings.of(node, || Ok(id)).ok());
                let open: Handle = match parts.storage().blobs().open(self.blocking, &file) {
                    Ok((mut blob, _)) => {
                        parts.storage().blobs().begin_use(&mut blob, None);
                        Handle::Blob { blob, _backing: backing }
                    }
                    Err(reason) => {
                        tracing::warn!("an open file was lost with the last server: {reason}");
                        Handle::Lost { _backing: backing }
                    }
                };
                parts.handles().restore(
                    handle,
                    open,
                    uid.and_then(|uid| parts.handles().quota.take(uid).ok()),
                    request,
                );
            }
            Record::Lock { handle, path, holder, request } => {
                parts.inodes().look_up(Target::Lock(path.clone()).into());
                parts.locks().open(
                    &path,
                    handle,
                    holder.map(|(owner, pid)| LockHolder { handle, owner, pid }),
                    request,
                );
                parts.handles().restore(handle, Handle::Lock(path), None, request);
            }
            Record::LockFile { path, uid } => {
                parts.inodes().look_up(Target::Lock(path.clone()).into());
                parts.locks().link(&path, Some((uid, parts.locks().quota.take(uid).ok()?)));
            }
            Record::Directory { path, uid } => {
                match uid {
                    Some(uid) => parts.view().empty_dirs.make(&path, uid, now).ok()?,
                    None => parts.view().empty_dirs.restore_unlisted(&path, now),
                }
                self.add_directory(&path);
            }
            Record::Client(client) => {
                client.listings.iter().for_each(|(directory, _)| self.add_directory(directory));
                parts.clients().restore(client, |number| self.generations.with_names_of(number), now);
            }
            Record::Server(_) => {}
        }
        Some(())
    }

    fn add_directory(&mut self, path: &str) {
        self.directories.extend(ancestors(path).chain([path]).map(str::to_owned));
    }

    fn restore_walk(&mut self, thread: ThreadId, directory: &str) {
        for path in ancestors(directory).chain([directory]) {
            self.parts.inodes().walks().restore_directory(thread, self.parts.inodes().numbers.of_path(path));
        }
        self.add_directory(directory);
    }

    /// Restores a published file's inode. A contended one is retired if any of its records says that it may be running.
    fn restore_inode(&self, number: InodeNo, file: PublishedFile, is_open: bool, may_be_running: bool) {
        let is_retired: bool = self.parts.inodes().get(number).is_some_and(|inode| inode.kind == Kind::Retired);
        let kind: Kind = match self.parts.inodes().numbers.kind_of(number, &file, is_open) {
            Kind::Contended if may_be_running || is_retired => Kind::Retired,
            kind => kind,
        };
        self.parts.inodes().set(number, Inode { target: Target::File(file), kind });
    }
}
