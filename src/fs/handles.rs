//! Open files and directories.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::blobs::OpenBlob;
use super::error::{BAD_HANDLE, FsError};
use super::install::{Install, Writer};
use super::nodes::{self, NodeId};
use crate::inbox::Session;
use crate::store::StagedBlob;

pub type HandleId = u64;

#[derive(Hash)]
pub struct Listed {
    pub name: String,
    pub inode: NodeId,
    pub is_directory: bool,
}

pub enum Handle {
    /// The entries as they were when it was opened.
    Directory(Vec<Listed>),
    Blob(OpenBlob),
    /// An installer reading back what it wrote.
    Staged(StagedBlob),
    Writer(Arc<Install>, Writer),
    Lock(String),
    /// The mount's status or a provider's record, as it was when it was opened.
    Report(Vec<u8>),
    Inbox(Arc<Session>),
}

pub struct Handles {
    table: Mutex<HashMap<HandleId, Arc<Handle>>>,
    ids: AtomicU64,
}

impl Handles {
    pub fn new(epoch: u64) -> Self {
        Self { table: Mutex::default(), ids: AtomicU64::new(nodes::first_id(epoch)) }
    }

    pub fn inherit(&self, id: HandleId, handle: Handle) {
        self.table.lock().insert(id, Arc::new(handle));
    }

    pub fn insert(&self, handle: Handle) -> HandleId {
        let id: HandleId = 1 + self.ids.fetch_add(1, Ordering::Relaxed);
        self.table.lock().insert(id, Arc::new(handle));
        id
    }

    pub fn get(&self, id: HandleId) -> Result<Arc<Handle>, FsError> {
        self.table.lock().get(&id).cloned().ok_or(BAD_HANDLE)
    }

    pub fn remove(&self, id: HandleId) -> Option<Arc<Handle>> {
        self.table.lock().remove(&id)
    }

    pub fn len(&self) -> usize {
        self.table.lock().len()
    }
}
