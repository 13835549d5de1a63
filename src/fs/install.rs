//! One process's install of one package: a draft that only it sees, and the bytes that it has written.
//!
//! An install has two locks. `sinks` is held for the whole of a change, while the disk is written or the package is
//! published, so only workers wait for it. `draft` is held for an instant, so lookups and the probe may take it.
//! The changes that need `sinks` are in `locked`.

mod draft;
mod locked;
mod sink;

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::{Mutex, MutexGuard};

use super::blobs::Blobs;
use super::host::Blocking;
use super::ids::{InstallNo, ProcessId};
use super::journal::Journal;
use super::quota::Permit;
use crate::package::{self, Package, PackageId};
use crate::store::Lease;

pub use draft::{Draft, DraftFile, Phase, Writer};
pub use locked::{Locked, Publication};
pub use sink::{Sink, Written};

/// Who installs what. None of this changes.
pub struct Identity {
    pub number: InstallNo,
    pub id: PackageId,
    pub pid: ProcessId,
    pub process_started: Duration,
    pub uid: u32,
    /// The installer's uid lacks the authority of the store's owner.
    pub is_guest: bool,
    pub program: String,
    pub started: Timestamp,
}

pub struct Install {
    identity: Arc<Identity>,
    sinks: Mutex<Sinks>,
    draft: Mutex<Draft>,
}

/// What an install holds in the store.
#[derive(Default)]
struct Sinks {
    files: HashMap<String, Sink>,
    /// Leases that keep the blobs in the store once the package is published.
    _leases: Vec<Lease>,
    _permit: Option<Permit>,
}

impl Deref for Install {
    type Target = Identity;

    fn deref(&self) -> &Identity {
        &self.identity
    }
}

impl Install {
    pub fn new(identity: Identity, permit: Permit, journal: Arc<Journal>) -> Self {
        let identity: Arc<Identity> = Arc::new(identity);
        let sinks = Mutex::new(Sinks { _permit: Some(permit), ..Sinks::default() });
        Self { draft: Mutex::new(Draft::new(Arc::clone(&identity), journal)), identity, sinks }
    }

    pub fn draft(&self) -> MutexGuard<'_, Draft> {
        self.draft.lock()
    }

    /// Accepts a write if the sink already has those bytes in the page cache, and returns whether it did. Never blocks.
    /// This is the fast path for a rewrite, and for a first install that trails another of the same package.
    pub fn write_known(&self, blobs: &Blobs, writer: &Writer, offset: u64, data: &[u8]) -> bool {
        let Some(sinks) = self.sinks.try_lock() else { return false };
        let Some(sink) = sinks.files.get(&writer.path).filter(|sink| sink.has_in_memory(blobs, offset, data)) else {
            return false;
        };
        let mut draft = self.draft();
        draft.begin_change().is_ok() && draft.append(writer, offset, data.len() as u64, sink.place()).is_ok()
    }

    pub fn published(&self) -> Option<Arc<Package>> {
        if let Phase::Published { package, .. } = self.draft().phase() { Some(Arc::clone(package)) } else { None }
    }

    pub fn full_path(&self, path: &str) -> String {
        package::join(self.id.path(), path)
    }

    /// Frees the staged files, the leases and the permit, unless a change in progress holds `sinks` beyond `timeout`.
    pub fn free(&self, _: Blocking, timeout: Duration) {
        if let Some(mut sinks) = self.sinks.try_lock_for(timeout) {
            *sinks = Sinks::default();
        }
    }
}
