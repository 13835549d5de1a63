//! The blobs registered with the kernel for passthrough. All open files of one inode must name the
//! same registration, so each inode has one for as long as it is open. Inodes share none: a blob that
//! is replaced by a sound copy keeps its name.

use std::collections::HashMap;
use std::fs::File;
use std::io;

use fuser::BackingId;
use parking_lot::Mutex;

use crate::fs::{Backing, HandleId, NodeId};
use crate::sys;

pub struct Backings {
    device: File,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    /// Each registration with the number of its open files.
    nodes: HashMap<NodeId, (u32, usize)>,
    handles: HashMap<HandleId, NodeId>,
}

impl Table {
    fn add(&mut self, Backing { handle, node, id }: Backing) {
        self.nodes.entry(node).or_insert((id, 0)).1 += 1;
        self.handles.insert(handle, node);
    }
}

impl Backings {
    pub fn new(device: File, inherited: Vec<Backing>) -> Self {
        let mut table: Table = Table::default();
        inherited.into_iter().for_each(|backing| table.add(backing));
        Self { device, table: Mutex::new(table) }
    }

    pub fn acquire(&self, handle: HandleId, node: NodeId, blob: &File) -> io::Result<u32> {
        let mut table = self.table.lock();
        let id: u32 =
            table.nodes.get(&node).map_or_else(|| BackingId::create_raw(&self.device, blob), |(id, _)| Ok(*id))?;
        table.add(Backing { handle, node, id });
        Ok(id)
    }

    pub fn release(&self, handle: HandleId) {
        let mut table = self.table.lock();
        let Some(node) = table.handles.remove(&handle) else { return };
        match table.nodes.remove(&node) {
            Some((id, users @ 2..)) => drop(table.nodes.insert(node, (id, users - 1))),
            Some((id, _)) => drop(sys::fuse::close_backing(&self.device, id)),
            None => {}
        }
    }
}
