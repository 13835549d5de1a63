//! The inodes that the kernel knows, each until it has forgotten every lookup of it.
//!
//! A directory or a shared file has one id, a keyed hash of what it is, so the id survives being
//! forgotten. A private file gets a new id at every lookup.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::error::FsError;
use super::install::Install;
use crate::digest::Hasher;
use crate::package::{self, FileEntry, Package};

pub type NodeId = u64;
pub const ROOT: NodeId = 1;
/// Set in every hashed id, and never reached by the counter of private ones.
const HASHED: u64 = 1 << 62;

#[derive(Clone)]
pub struct PublishedFile {
    pub package: Arc<Package>,
    pub entry: FileEntry,
}

impl PublishedFile {
    pub fn find(package: &Arc<Package>, path: &str) -> Option<Self> {
        Some(Self { entry: package.file(path)?.clone(), package: Arc::clone(package) })
    }

    pub fn path(&self) -> String {
        package::join(self.package.id.path(), &self.entry.path)
    }
}

#[derive(Clone)]
pub enum Node {
    Directory(Arc<str>),
    /// Nobody else runs, reads or truncates this inode, so the kernel has no cause to refuse a writer.
    Private(PublishedFile),
    /// A private inode that has been opened for reading, and that no writer may take over.
    Read(PublishedFile),
    /// The file's one inode with a lasting page cache. No writer is ever given it.
    Shared(PublishedFile),
    /// What a client's scan sees. Nobody opens it, so one inode with a lasting entry does for all scans.
    Scanned(PublishedFile),
    /// A file of an install, by its path inside the package.
    Draft(Arc<Install>, String),
    Lock(String),
    Status,
    Inbox,
    /// The file that describes a provider to the wrapper.
    Record(Arc<Package>),
}

/// Where a server starts to count, so that it repeats no id of the servers before it.
pub fn first_id(epoch: u64) -> u64 {
    (epoch << 44) % HASHED
}

pub struct Nodes {
    table: Mutex<HashMap<NodeId, (Node, u64)>>,
    private_ids: AtomicU64,
    seed: u64,
    /// The kernel may then forget lookups that an earlier server counted.
    took_over: bool,
}

impl Nodes {
    pub fn new(seed: u64, epoch: u64) -> Self {
        Self { table: Mutex::default(), private_ids: AtomicU64::new(first_id(epoch)), seed, took_over: epoch > 0 }
    }

    /// A server of a later release must arrive at the same ids.
    fn hashed(&self, parts: &[&[u8]]) -> NodeId {
        let mut hasher: Hasher = Hasher::default();
        hasher.update(&self.seed.to_be_bytes());
        for part in parts {
            hasher.update(part);
            hasher.update(&[0]);
        }
        hasher.digest().prefix() >> 2 | HASHED
    }

    pub fn path_id(&self, path: &str) -> NodeId {
        if path.is_empty() { ROOT } else { self.hashed(&[path.as_bytes()]) }
    }

    /// The inode number that `stat` reports for a published file, whichever node it goes through.
    pub fn file_id(&self, PublishedFile { package, entry }: &PublishedFile) -> NodeId {
        let (added, blob) = (package.added.as_nanosecond().to_be_bytes(), entry.blob.prefix().to_be_bytes());
        self.hashed(&[package.id.path().as_bytes(), entry.path.as_bytes(), &added, &blob])
    }

    pub fn scan_id(&self, file: &PublishedFile) -> NodeId {
        self.file_id(file) ^ 1
    }

    /// Whether the kernel may have reached this inode by a cached entry.
    pub fn is_from_scan(&self, id: NodeId, node: &Node) -> bool {
        matches!(node, Node::Scanned(_) | Node::Read(_)) && id & HASHED != 0
    }

    /// A value that cannot be guessed from outside.
    pub fn secret(&self) -> u64 {
        self.hashed(&[])
    }

    pub fn inherit(&self, id: NodeId, node: Node) {
        self.table.lock().insert(id, (node, 1));
    }

    /// Counts one lookup. Returns the id, and whether the kernel did not know it yet.
    pub fn remember(&self, node: Node) -> (NodeId, bool) {
        let id: NodeId = match &node {
            Node::Directory(path) => self.path_id(path),
            Node::Lock(path) => self.path_id(path),
            Node::Shared(file) => self.file_id(file),
            Node::Scanned(file) => self.scan_id(file),
            Node::Private(_) | Node::Read(_) | Node::Draft(..) | Node::Status | Node::Inbox | Node::Record(_) => {
                ROOT + 1 + self.private_ids.fetch_add(1, Ordering::Relaxed)
            }
        };
        let mut table = self.table.lock();
        let (_, lookups) = table.entry(id).or_insert((node, 0));
        *lookups += 1;
        (id, *lookups == 1)
    }

    pub fn forget(&self, id: NodeId, forgotten: u64) {
        let mut table = self.table.lock();
        match table.get_mut(&id) {
            Some((_, lookups)) if *lookups > forgotten => *lookups -= forgotten,
            // It may have been looked up again already, so it stays until the next sweep.
            Some((_, lookups)) if self.took_over && id & HASHED != 0 => *lookups = 0,
            _ => {
                let removed: Option<(Node, u64)> = table.remove(&id);
                drop(table);
                drop(removed);
            }
        }
    }

    pub fn sweep(&self) {
        if self.took_over {
            self.table.lock().retain(|_, (_, lookups)| *lookups > 0);
        }
    }

    pub fn get(&self, id: NodeId) -> Result<Node, FsError> {
        if id == ROOT {
            return Ok(Node::Directory("".into()));
        }
        self.table.lock().get(&id).map(|(node, _)| node.clone()).ok_or(FsError::Stale)
    }

    pub fn directory(&self, id: NodeId) -> Result<Arc<str>, FsError> {
        match self.get(id)? {
            Node::Directory(path) => Ok(path),
            _ => Err(FsError::Plain(libc::ENOTDIR)),
        }
    }

    pub fn known_directory(&self, path: &str) -> Option<NodeId> {
        Some(self.path_id(path)).filter(|id| self.directory(*id).is_ok())
    }

    /// Changes what a private inode stands for.
    pub fn replace(&self, id: NodeId, node: Node) {
        if let Some((slot, _)) = self.table.lock().get_mut(&id) {
            *slot = node;
        }
    }

    pub fn len(&self) -> usize {
        self.table.lock().len()
    }
}
