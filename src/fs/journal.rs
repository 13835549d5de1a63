//! What the next server must know if this one dies: the files that are open or about to be, and the
//! installs that have begun. It lives in memory that the supervisor holds.
//!
//! Each record has a page to itself and is written in one call, which a kill cannot tear. The next
//! server may be a later release, so fields may only be added.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::handles::HandleId;
use super::nodes::{NodeId, PublishedFile};
use crate::package::{FileEntry, Origin, Package, PackageId};

const PAGE: usize = 4096;
/// Retries are never removed, but overwritten by those of other threads.
const RETRIES: u32 = 128;

/// Enough of a published file to serve it although its package has been withdrawn.
#[derive(Serialize, Deserialize)]
pub struct Described {
    package: PackageId,
    added: Timestamp,
    entry: FileEntry,
}

impl From<&PublishedFile> for Described {
    fn from(PublishedFile { package, entry }: &PublishedFile) -> Self {
        Self { package: package.id.clone(), added: package.added, entry: entry.clone() }
    }
}

impl From<Described> for PublishedFile {
    fn from(Described { package, added, entry }: Described) -> Self {
        let alone: Package = Package::new(package, vec![entry.clone()], BTreeSet::new(), Origin::new("", ""));
        Self { package: Arc::new(Package { added, ..alone }), entry }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Record {
    File {
        handle: HandleId,
        node: NodeId,
        backing: Option<u32>,
        file: Described,
    },
    /// The inode that a thread has found with its one retry after ESTALE.
    Retry {
        thread: u32,
        node: NodeId,
        file: Described,
    },
    Install {
        pid: u32,
        uid: u32,
        package: PackageId,
    },
}

#[derive(PartialEq, Eq, Hash)]
pub enum Key {
    File(HandleId),
    Retry(u32),
    Install(u32, PackageId),
}

#[derive(Default)]
struct Pages {
    used: HashMap<Key, u64>,
    free: Vec<u64>,
    count: u64,
}

pub struct Journal {
    file: File,
    pages: Mutex<Pages>,
}

impl Record {
    pub fn key(&self) -> Key {
        match self {
            Self::File { handle, .. } => Key::File(*handle),
            Self::Retry { thread, .. } => Key::Retry(thread % RETRIES),
            Self::Install { pid, package, .. } => Key::Install(*pid, package.clone()),
        }
    }
}

impl Journal {
    /// Also returns the records that are there.
    pub fn open(file: File) -> (Self, Vec<Record>) {
        let (mut pages, mut records): (Pages, Vec<Record>) = Default::default();
        let mut page: [u8; PAGE] = [0; PAGE];
        while let Ok(length @ 1..) = file.read_at(&mut page, pages.count * PAGE as u64) {
            let text: Option<&[u8]> = page.get(..length).and_then(|page| page.split(|byte| *byte == 0).next());
            match text.and_then(|text| serde_json::from_slice::<Record>(text).ok()) {
                Some(record) => drop(pages.used.insert(records.push_mut(record).key(), pages.count)),
                None => pages.free.push(pages.count),
            }
            pages.count += 1;
        }
        (Self { file, pages: Mutex::new(pages) }, records)
    }

    /// Returns whether it is recorded.
    pub fn put(&self, record: &Record) -> bool {
        let Some(mut bytes) = serde_json::to_vec(record).ok().filter(|bytes| bytes.len() < PAGE) else { return false };
        bytes.push(0);
        let Pages { used, free, count } = &mut *self.pages.lock();
        let page: u64 = *used
            .entry(record.key())
            .or_insert_with(|| free.pop().unwrap_or_else(|| std::mem::replace(count, *count + 1)));
        self.file.write_all_at(&bytes, page * PAGE as u64).is_ok()
    }

    pub fn remove(&self, key: &Key) {
        let mut pages = self.pages.lock();
        if let Some(page) = pages.used.remove(key) {
            let _ = self.file.write_all_at(&[0], page * PAGE as u64);
            pages.free.push(page);
        }
    }
}
