//! The blobs registered with the kernel for passthrough. All open files of one inode must name the
//! same registration, so each inode has one for as long as it is open. Inodes share none: a blob that
//! is replaced by a sound copy keeps its name.

use std::collections::HashMap;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use fuser::BackingId;
use parking_lot::Mutex;

use crate::fs::{HandleId, NodeId};
use crate::store::Store;

#[derive(Default)]
pub struct Backings(Mutex<Table>);

#[derive(Default)]
struct Table {
    nodes: HashMap<NodeId, (Arc<BackingId>, usize)>,
    handles: HashMap<HandleId, NodeId>,
}

impl Backings {
    pub fn acquire(
        &self,
        handle: HandleId,
        node: NodeId,
        register: impl FnOnce() -> io::Result<BackingId>,
    ) -> io::Result<Arc<BackingId>> {
        let mut table = self.0.lock();
        let (backing, users) = match table.nodes.remove(&node) {
            Some(known) => known,
            None => (Arc::new(register()?), 0),
        };
        table.nodes.insert(node, (Arc::clone(&backing), users + 1));
        table.handles.insert(handle, node);
        Ok(backing)
    }

    pub fn release(&self, handle: HandleId) {
        let mut table = self.0.lock();
        if let Some(node) = table.handles.remove(&handle)
            && let Some((backing, users @ 2..)) = table.nodes.remove(&node)
        {
            table.nodes.insert(node, (backing, users - 1));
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
