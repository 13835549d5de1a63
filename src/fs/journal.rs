//! The state that the next server needs if this one dies. The journal is an in-memory file, which the supervisor holds.
//!
//! A record is written before the reply that depends on it. Each has a page to itself and is written in one call,
//! which a kill cannot tear.

mod records;
mod tails;

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use parking_lot::Mutex;

use super::ids::InstallNo;
use crate::store::CutInstalls;
use crate::sys;

pub use records::{
    Bytes, ClientRecord, DraftRecord, EntryKind, EntryRecord, Key, OpenDraftRecord, PhaseRecord, Purpose, Record,
    ServerRecord, TailRecord, VERSION,
};

const PAGE: u64 = 4096;

/// Reads the journal's current records. A server may still be writing.
fn read(file: &File) -> Vec<Record> {
    file.try_clone().map(|file| Journal::open(&Arc::new(file)).1).unwrap_or_default()
}

/// The latest server's record of its version, epoch and generation.
pub fn last_server(file: &File) -> Option<ServerRecord> {
    read(file).into_iter().find_map(|record| if let Record::Server(server) = record { Some(server) } else { None })
}

/// The journal's format version. An empty journal, as on a new mount, counts as this build's version.
pub fn journal_version(file: &File) -> u32 {
    last_server(file).map_or(VERSION, |server| server.version)
}

/// The providers that are partly written, with their files. If the mount goes, the rest could be written underneath it.
pub fn unfinished_installs(file: &File) -> CutInstalls {
    let (mut packages, mut files) = (Vec::new(), HashMap::<InstallNo, Vec<(String, u64)>>::new());
    for record in read(file) {
        match record {
            Record::Install {
                package, draft: Some(DraftRecord { number, phase: PhaseRecord::Writing, .. }), ..
            } => {
                packages.extend(package.is_provider().then_some((package, number)));
            }
            Record::Entry(EntryRecord { install, path, kind: EntryKind::File { length, .. }, .. }) => {
                files.entry(install).or_default().push((path, length));
            }
            _ => {}
        }
    }
    packages.into_iter().filter_map(|(package, number)| Some((package, files.remove(&number)?))).collect()
}

pub struct Journal {
    file: Arc<File>,
    pages: Mutex<Pages>,
}

#[derive(Default)]
struct Pages {
    used: HashMap<Key, u64>,
    free: BTreeSet<u64>,
    /// The pages that have lost a record since the last trim, and so may be free but still take memory.
    vacated: BTreeSet<u64>,
    count: u64,
}

impl Journal {
    /// Opens the journal, and returns the records that it holds.
    pub fn open(file: &Arc<File>) -> (Self, Vec<Record>) {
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
        for record in &records {
            if let Record::Tail(tail) = record {
                pages.free.retain(|page| !tail.pages().contains(page));
                pages.count = pages.count.max(tail.pages().end);
            }
        }
        pages.vacated = pages.free.clone();
        (Self { file: Arc::clone(file), pages: Mutex::new(pages) }, records)
    }

    /// Writes a record, and returns whether that succeeded. It fails only for lack of memory, or if it exceeds a page.
    pub fn put(&self, record: &Record) -> bool {
        let Ok(mut bytes) = serde_json::to_vec(record) else { return false };
        bytes.push(0);
        let Pages { used, free, count, .. } = &mut *self.pages.lock();
        let page: u64 = *used.entry(record.key()).or_insert_with(|| free.pop_first().unwrap_or(*count));
        *count = (*count).max(page + 1);
        bytes.len() as u64 <= PAGE && self.file.write_all_at(&bytes, page * PAGE).is_ok()
    }

    pub fn read_tail(&self, tail: &TailRecord) -> Option<Vec<u8>> {
        tail.read(&self.file)
    }

    /// Erases a record. Its page is likely to be reused, so only [`Self::trim`] frees the memory.
    pub fn remove(&self, key: &Key) {
        let mut pages = self.pages.lock();
        if let Some(page) = pages.used.remove(key) {
            let _ = self.file.write_all_at(&[0], page * PAGE);
            pages.free.insert(page);
            pages.vacated.insert(page);
        }
    }

    /// Gives back the memory of the free pages, and cuts off those at the end.
    pub fn trim(&self) {
        let Pages { used, free, vacated, count } = &mut *self.pages.lock();
        *count = used.values().map(|page| page + 1).max().unwrap_or(0);
        free.retain(|page| page < count);
        let unused: Vec<u64> = std::mem::take(vacated).intersection(free).copied().collect();
        for run in unused.chunk_by(|page, next| page + 1 == *next) {
            let _ = run.first().map(|first| sys::daemon::punch_hole(&self.file, first * PAGE, run.len() as u64 * PAGE));
        }
        used.shrink_to_fit();
        let _ = self.file.set_len(*count * PAGE);
    }
}
