//! Carrying on from a server that has died or made way.
//!
//! The kernel still knows the last server's inodes and open files. The numbers of directories are worked out again.
//! Open files, locks and retries are in the journal. Any other inode is unknown, and its caller is sent to look its
//! path up again.

use std::collections::HashSet;

use super::error::Reason;
use super::handle::Handle;
use super::host::Blocking;
use super::ids::{InodeNo, ProcessId, ThreadId};
use super::inode::{Inode, Target};
use super::install::Install;
use super::journal::{Key, Record};
use super::locks::Holder;
use super::parts::Parts;
use super::path::{PublishedFile, ancestors};
use crate::package::{self, PackageId};
use crate::status::Refusal;

pub fn resume(parts: &Parts, blocking: Blocking, mut records: Vec<Record>) {
    let mut directories: HashSet<String> = HashSet::new();
    for package in parts.view.current().packages.values() {
        let path: &str = package.id.path();
        directories.extend(ancestors(path).chain(package.id.is_provider().then_some(path)).map(str::to_owned));
        directories.extend(package.directories.iter().map(|inner| package::join(path, inner)));
    }
    for record in &records {
        let (thread, directory): (ThreadId, &str) = match record {
            Record::Stale { thread, directory } => (*thread, directory),
            Record::Retry { thread, file, .. } => (*thread, &file.directory()),
            _ => continue,
        };
        parts.inodes.walks().restore_directory(thread, parts.inodes.numbers.of_path(directory));
        directories.extend(ancestors(directory).chain([directory]).map(str::to_owned));
    }
    // Each counts as looked up once, and stays until the kernel forgets it, if the kernel ever knew it.
    for path in directories {
        parts.inodes.look_up(Target::Directory(path.into()).into());
    }
    // An inode may have been found by a retry and then opened. The record of the open is the later, so it must win.
    records.sort_by_key(|record| !matches!(record, Record::Retry { .. }));
    for record in records {
        restore(parts, blocking, record);
    }
}

fn restore(parts: &Parts, blocking: Blocking, record: Record) {
    match record {
        Record::Retry { node, file, .. } => restore_inode(parts, node, file.into(), false),
        Record::File { handle, node, backing, file, uid } => {
            let file: PublishedFile = file.into();
            restore_inode(parts, node, file.clone(), true);
            let backing = backing.and_then(|id| parts.handles.backings.of(node, || Ok(id)).ok());
            let ticket = uid.and_then(|uid| parts.handles.quota.take(uid).ok());
            let open = match parts.blobs.open(blocking, file) {
                Ok(mut blob) => {
                    parts.blobs.begin_use(&mut blob, None);
                    Handle::Blob { blob, _backing: backing }
                }
                Err(reason) => {
                    tracing::warn!("an open file was lost with the last server: {reason}");
                    Handle::Lost { _backing: backing }
                }
            };
            parts.handles.insert(handle, open, ticket);
        }
        Record::Lock { handle, path, holder } => {
            parts.inodes.look_up(Target::Lock(path.clone()).into());
            parts.locks.open(&path, handle, holder.map(|(owner, pid)| Holder { handle, owner, pid }));
            // OpenTofu has made these, and will unzip into them once it has the lock and its download.
            for directory in ancestors(&path) {
                parts.view.empty_dirs.add_unlisted(directory, parts.host.now());
            }
            parts.handles.insert(handle, Handle::Lock(path), None);
        }
        Record::Install { pid, uid, package } => {
            if fail_install(parts, blocking, pid, uid, &package).is_none() {
                parts.journal.remove(&Key::Install(pid, package));
            }
        }
        // `Walks::new` has read these.
        Record::Stale { .. } | Record::Complete { .. } => {}
    }
}

fn restore_inode(parts: &Parts, number: InodeNo, file: PublishedFile, is_open: bool) {
    let kind = parts.inodes.numbers.kind_of(number, &file, is_open);
    parts.inodes.set(number, Inode { target: Target::File(file), kind });
}

/// The install's first files are lost, so its later ones must not be published without them. Returns `None` if its process
/// has gone.
fn fail_install(parts: &Parts, blocking: Blocking, pid: ProcessId, uid: u32, id: &PackageId) -> Option<()> {
    let client = parts.clients.identify(blocking, &*parts.host, ThreadId(pid.0), uid).ok()??;
    let (program, time) = (client.name(), parts.host.wall_clock());
    let ticket = parts.install_quota.take(uid).ok()?;
    client.add_install(Install::new(id.clone(), pid, uid, program.clone(), time, ticket)).abandon();
    let (operation, path, reason) = ("install".to_owned(), id.path().to_owned(), Reason::Interrupted.to_string());
    parts.report.refusal(blocking, Refusal { time, operation, path, program, pid: pid.0, uid, reason });
    Some(())
}
