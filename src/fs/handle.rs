//! Open files and directories.

mod backings;
mod listings;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::blobs::OpenBlob;
use super::ids::{HandleId, RequestId, first_id};
use super::install::{Install, Writer};
use super::journal::{Journal, Key, Record};
use super::quota::{Permit, Quota};
use crate::control::inbox::Session;
use crate::store::{Lease, Spooled};

pub use backings::{Backing, Backings};
pub use listings::{DirEntry, Listing, Listings};

const MAX_FOR_EACH_UID: usize = 8192;
const MAX_STATUS_FILES_FOR_EACH_UID: usize = 256;

pub enum Handle {
    Directory(Listing),
    /// With passthrough, the kernel reads it through the backing.
    Blob {
        blob: OpenBlob,
        _backing: Option<Arc<Backing>>,
    },
    /// An earlier server opened it, and its blob has gone since. With passthrough the kernel can still read it.
    Lost {
        _backing: Option<Arc<Backing>>,
    },
    /// A file that an installer has written, and is reading back.
    Staged(Spooled),
    Writer(Arc<Install>, Writer),
    Lock(String),
    /// The mount's status or its list of recent providers, as it was when it was opened.
    Bytes(Vec<u8>),
    /// A provider's record, which keeps that provider from collection.
    Record {
        bytes: Vec<u8>,
        _lease: Option<Lease>,
    },
    Inbox(Session),
}

/// A handle that comes from an earlier server may have no permit.
type Counted = (Arc<Handle>, Option<Permit>);

/// While this lives, a handle that has been removed still counts as open.
pub struct Closing {
    _count: Arc<()>,
}

pub struct Handles {
    pub quota: Quota,
    /// The status file is counted apart, so that the probe passes for a uid that has reached its limit.
    pub status_quota: Quota,
    pub backings: Backings,
    pub listings: Listings,
    journal: Arc<Journal>,
    table: Mutex<HashMap<HandleId, Counted>>,
    /// The handles that come from an earlier server, by the requests that opened them.
    restored: Mutex<HashMap<RequestId, HandleId>>,
    /// Each [`Closing`] has a clone of this.
    closing: Arc<()>,
    next_id: AtomicU64,
}

impl Handles {
    pub fn new(epoch: u64, backings: Backings, journal: Arc<Journal>) -> Self {
        Self {
            quota: Quota::new(MAX_FOR_EACH_UID, "open files and directories"),
            status_quota: Quota::new(MAX_STATUS_FILES_FOR_EACH_UID, "opens of the status file"),
            backings,
            listings: Listings::default(),
            journal,
            table: Mutex::default(),
            restored: Mutex::default(),
            closing: Arc::default(),
            next_id: AtomicU64::new(first_id(epoch) + 1),
        }
    }

    pub fn next_id(&self) -> HandleId {
        HandleId(self.next_id.fetch_add(1, Ordering::Relaxed))
    }

    pub fn insert(&self, id: HandleId, handle: Handle, permit: Option<Permit>) {
        self.table.lock().insert(id, (Arc::new(handle), permit));
    }

    /// Writes a handle's record, which [`Self::remove`] erases. Returns whether it fitted.
    pub fn record(&self, record: &Record) -> bool {
        self.journal.put(record)
    }

    pub fn restore(&self, id: HandleId, handle: Handle, permit: Option<Permit>, opened_by: Option<RequestId>) {
        self.insert(id, handle, permit);
        self.restored.lock().extend(opened_by.map(|request| (request, id)));
    }

    /// The handle that an earlier server made for this request, and died before it could give to the kernel.
    pub fn take_undelivered(&self, request: RequestId) -> Option<HandleId> {
        self.restored.lock().remove(&request)
    }

    pub fn get(&self, id: HandleId) -> Option<Arc<Handle>> {
        self.table.lock().get(&id).map(|(handle, _)| Arc::clone(handle))
    }

    /// The record goes first, or the next server could close the handle's backing a second time.
    pub fn remove(&self, id: HandleId) -> Closing {
        self.journal.remove(&Key::Handle(id));
        let closing = Closing { _count: Arc::clone(&self.closing) };
        self.table.lock().remove(&id);
        closing
    }

    pub fn len(&self) -> usize {
        let open: usize = self.table.lock().len();
        open + Arc::strong_count(&self.closing) - 1
    }

    pub fn sweep(&self) {
        self.table.lock().shrink_to_fit();
        self.backings.sweep();
        self.listings.sweep();
    }
}
