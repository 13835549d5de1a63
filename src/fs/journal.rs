//! What the next server must know if this one dies. It is a file in memory, which the supervisor holds.
//!
//! A record is written before the reply that depends on it. Each has a page to itself and is written in one call,
//! which a kill cannot tear. The next server may be another release, so records and fields may only be added.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::ids::{BackingId, HandleId, InodeNo, LockOwner, ProcessId, ThreadId};
use super::path::PublishedFile;
use crate::package::{self, FileEntry, Origin, Package, PackageId};
use crate::sys;

const PAGE: u64 = 4096;

/// Enough of a published file to serve it although its package has been withdrawn.
#[derive(Serialize, Deserialize)]
pub struct FileRecord {
    package: PackageId,
    added: Timestamp,
    entry: FileEntry,
}

impl FileRecord {
    pub fn directory(&self) -> String {
        package::parent(&package::join(self.package.path(), &self.entry.path)).unwrap_or("").to_owned()
    }
}

impl From<&PublishedFile> for FileRecord {
    fn from(PublishedFile { package, entry }: &PublishedFile) -> Self {
        Self { package: package.id.clone(), added: package.added, entry: entry.clone() }
    }
}

impl From<FileRecord> for PublishedFile {
    fn from(FileRecord { package, added, entry }: FileRecord) -> Self {
        let alone = Package::new(package, vec![entry.clone()], BTreeSet::new(), Origin::new("", ""));
        Self { package: Arc::new(Package { added, ..alone }), entry }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Record {
    /// A published file that is open.
    File { handle: HandleId, node: InodeNo, backing: Option<BackingId>, file: FileRecord, uid: Option<u32> },
    /// A thread that has been told to look its path up again, and the directory that it has reached since.
    Stale { thread: ThreadId, directory: String },
    /// The inode that a thread has got in its retry, or a contended one that it may be about to open.
    Retry { thread: ThreadId, node: InodeNo, file: FileRecord },
    /// No retry is missing from the journal that this server leaves. The first release wrote no `Stale` records.
    Complete { epoch: u64 },
    /// An install that has begun.
    Install { pid: ProcessId, uid: u32, package: PackageId },
    /// One of OpenTofu's lock files that is open, and who has locked it through this handle.
    Lock { handle: HandleId, path: String, holder: Option<(LockOwner, ProcessId)> },
}

/// A record replaces the one before it with the same key.
#[derive(PartialEq, Eq, Hash)]
pub enum Key {
    Handle(HandleId),
    Thread(ThreadId),
    Complete,
    Install(ProcessId, PackageId),
}

impl Record {
    fn key(&self) -> Key {
        match self {
            Self::File { handle, .. } | Self::Lock { handle, .. } => Key::Handle(*handle),
            Self::Stale { thread, .. } | Self::Retry { thread, .. } => Key::Thread(*thread),
            Self::Complete { .. } => Key::Complete,
            Self::Install { pid, package, .. } => Key::Install(*pid, package.clone()),
        }
    }
}

pub struct Journal {
    file: File,
    pages: Mutex<Pages>,
}

#[derive(Default)]
struct Pages {
    used: HashMap<Key, u64>,
    free: BTreeSet<u64>,
    count: u64,
}

impl Journal {
    /// Also returns the records that are there.
    pub fn open(file: File) -> (Self, Vec<Record>) {
        let (mut pages, mut records) = (Pages::default(), Vec::new());
        let mut page = [0; PAGE as usize];
        while let Ok(length @ 1..) = file.read_at(&mut page, pages.count * PAGE) {
            let text: Option<&[u8]> = page.get(..length).and_then(|page| page.split(|byte| *byte == 0).next());
            if let Some(record) = text.and_then(|text| serde_json::from_slice::<Record>(text).ok()) {
                pages.used.insert(record.key(), pages.count);
                records.push(record);
            } else {
                pages.free.insert(pages.count);
            }
            pages.count += 1;
        }
        (Self { file, pages: Mutex::new(pages) }, records)
    }

    /// Returns whether the record was written. Only a lack of memory, or a path of several KiB, prevents that.
    pub fn put(&self, record: &Record) -> bool {
        let Ok(mut bytes) = serde_json::to_vec(record) else { return false };
        bytes.push(0);
        let Pages { used, free, count } = &mut *self.pages.lock();
        let page: u64 = *used.entry(record.key()).or_insert_with(|| free.pop_first().unwrap_or(*count));
        *count = (*count).max(page + 1);
        bytes.len() as u64 <= PAGE && self.file.write_all_at(&bytes, page * PAGE).is_ok()
    }

    pub fn remove(&self, key: &Key) {
        let mut pages = self.pages.lock();
        if let Some(page) = pages.used.remove(key) {
            let _ = sys::daemon::punch_hole(&self.file, page * PAGE, PAGE);
            pages.free.insert(page);
        }
    }

    /// Cuts off the free pages at the end.
    pub fn trim(&self) {
        let Pages { used, free, count } = &mut *self.pages.lock();
        *count = used.values().max().map_or(0, |last| last + 1);
        free.retain(|page| page < count);
        used.shrink_to_fit();
        let _ = self.file.set_len(*count * PAGE);
    }
}
