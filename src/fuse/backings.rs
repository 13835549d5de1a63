//! The blobs registered with the kernel for passthrough. All open files of one inode must name the
//! same registration, so each blob has one for as long as any file has it open.

use std::collections::HashMap;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use fuser::BackingId;
use parking_lot::Mutex;

use crate::digest::Digest;
use crate::fs::HandleId;
use crate::store::Store;

#[derive(Default)]
pub struct Backings(Mutex<Table>);

#[derive(Default)]
struct Table {
    blobs: HashMap<Digest, (Arc<BackingId>, usize)>,
    handles: HashMap<HandleId, Digest>,
}

impl Backings {
    pub fn acquire(
        &self,
        handle: HandleId,
        blob: Digest,
        register: impl FnOnce() -> io::Result<BackingId>,
    ) -> io::Result<Arc<BackingId>> {
        let mut table = self.0.lock();
        let (backing, users) = match table.blobs.remove(&blob) {
            Some(known) => known,
            None => (Arc::new(register()?), 0),
        };
        table.blobs.insert(blob, (Arc::clone(&backing), users + 1));
        table.handles.insert(handle, blob);
        Ok(backing)
    }

    pub fn release(&self, handle: HandleId) {
        let mut table = self.0.lock();
        if let Some(blob) = table.handles.remove(&handle)
            && let Some((backing, users @ 2..)) = table.blobs.remove(&blob)
        {
            table.blobs.insert(blob, (backing, users - 1));
        }
    }
}

/// The kernel negotiates passthrough with anybody, and refuses only at the first registration.
pub fn probe(device: BorrowedFd<'_>, store: &Store) -> Result<(), String> {
    match store.sample_file().and_then(|file| BackingId::create_raw(device, file)) {
        Ok(_) => Ok(()),
        Err(error) if error.raw_os_error() == Some(libc::EPERM) => Err("passthrough needs CAP_SYS_ADMIN".to_owned()),
        Err(error) => Err(format!("the kernel cannot pass reads through to the store's filesystem: {error}")),
    }
}
