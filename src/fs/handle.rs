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
    /// A published file. With passthrough, the kernel reads it through the backing.
    Blob {
        blob: OpenBlob,
        _backing: Option<Arc<Backing>>,
    },
    /// A file that an earlier server opened, whose blob has gone since. With passthrough the kernel can still read it.
    Lost {
        _backing: Option<Arc<Backing>>,
    },
    /// A file that an installer has written, and is reading back.
    Staged(Spooled),
    Writer(Arc<Install>, Writer),
    Lock(String),
    /// A snapshot, taken at open, of the mount's status or its list of recent providers.
    Bytes(Vec<u8>),
    /// The file that describes a provider to the wrapper. While it is open, `gc` keeps that provider.
    Record {
        bytes: Vec<u8>,
        _lease: Option<Lease>,
    },
    Inbox(Session),
}

/// A handle and its quota permit. A handle restored from an earlier server may have no permit.
type Counted = (Arc<Handle>, Option<Permit>);

/// A guard that keeps a removed handle counted as open until its background cleanup is done.
pub struct Closing {
    _count: Arc<()>,
}

pub struct Handles {
    pub quota: Quota,
    /// A separate quota for the status file, so that a health probe passes even for a uid at its limit of open files.
    pub status_quota: Quota,
    pub backings: Backings,
    pub listings: Listings,
    journal: Arc<Journal>,
    table: Mutex<HashMap<HandleId, Counted>>,
    /// The handles that come from an earlier server, by the requests that opened them.
    restored: Mutex<HashMap<RequestId, HandleId>>,
    /// Cloned by each [`Closing`], so the reference count tells how many there are.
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

    /// Writes a handle's journal record, which [`Self::remove`] erases. Returns whether it was written.
    pub fn record(&self, record: &Record) -> bool {
        self.journal.put(record)
    }

    pub fn restore(&self, id: HandleId, handle: Handle, permit: Option<Permit>, opened_by: Option<RequestId>) {
        self.insert(id, handle, permit);
        self.restored.lock().extend(opened_by.map(|request| (request, id)));
    }

    /// Takes the handle that an earlier server opened for this request, if that server died before replying.
    pub fn take_undelivered(&self, request: RequestId) -> Option<HandleId> {
        self.restored.lock().remove(&request)
    }

    pub fn get(&self, id: HandleId) -> Option<Arc<Handle>> {
        self.table.lock().get(&id).map(|(handle, _)| Arc::clone(handle))
    }

    /// Removes a handle. Its journal record goes first, or the next server could close its backing a second time.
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
