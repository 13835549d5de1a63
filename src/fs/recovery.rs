//! Carrying on from a server that has died, and mistrusting installs whose beginning was not seen.
//!
//! The kernel still knows the inodes and open files of the last server. Directories have ids that this
//! one works out again. Open files are in the journal, and so are those that a retry has just found. For any
//! other inode the answer is ESTALE, at which the kernel looks the path up again, once.

use std::collections::HashSet;
use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;

use super::Fs;
use super::error::Reason;
use super::handles::{Handle, HandleId};
use super::install::Install;
use super::journal::Record;
use super::nodes::{Node, NodeId, PublishedFile};
use crate::package;
use crate::sys::process::Process;

/// What lasts as long as the connection to the kernel does.
pub struct Lineage {
    /// The key of the hashed inode numbers.
    pub seed: u64,
    /// How many servers came before this one.
    pub epoch: u64,
    pub mounted: Timestamp,
    pub journal: File,
}

/// An open file that the kernel reads by itself.
pub struct Backing {
    pub handle: HandleId,
    pub node: NodeId,
    pub id: u32,
}

/// Processes that are older than the mount may have written part of a package somewhere else: under
/// it, or to an earlier mount. One that scans the cache or takes a package's lock is between installs.
pub struct Elders {
    mounted: Timestamp,
    cleared: Mutex<Vec<Arc<Process>>>,
}

impl Elders {
    pub fn new(mounted: Timestamp) -> Self {
        Self { mounted, cleared: Mutex::default() }
    }

    fn is_doubtful(&self, process: &Arc<Process>) -> bool {
        // The kernel counts a process's age in hundredths of a second.
        let margin: Duration = Duration::from_millis(20);
        // In this order, a stall between the two readings cannot make the process look older.
        let age: Option<Duration> = process.age();
        let mount_age: Duration = Timestamp::now().duration_since(self.mounted).try_into().unwrap_or_default();
        let is_cleared: bool = self.cleared.lock().iter().any(|other| Arc::ptr_eq(other, process));
        !is_cleared && age.is_some_and(|age| age > mount_age + margin)
    }

    pub fn clear(&self, process: &Arc<Process>) {
        if self.is_doubtful(process) {
            self.cleared.lock().push(Arc::clone(process));
        }
    }

    pub fn admit(&self, process: &Arc<Process>) -> Result<(), Reason> {
        if self.is_doubtful(process) { Err(Reason::Interrupted) } else { Ok(()) }
    }

    pub fn forget_the_dead(&self) {
        self.cleared.lock().retain(|process| process.is_alive());
    }
}

impl Fs {
    /// Must be called before an open of a published file is answered.
    pub fn record_open(&self, handle: HandleId, node: NodeId, backing: Option<u32>) {
        if let Ok(Handle::Blob(blob)) = self.handles.get(handle).as_deref() {
            self.journal.put(&Record::File { handle, node, backing, file: (&blob.file).into() });
        }
    }

    /// Must be called before a lookup is answered whose caller has had an ESTALE: a second would reach it.
    pub(super) fn record_retry(&self, thread: u32, node: NodeId) {
        if let Ok(Node::Private(file) | Node::Shared(file)) = self.nodes.get(node) {
            self.journal.put(&Record::Retry { thread, node, file: (&file).into() });
        }
    }

    pub(super) fn recover(&self, mut records: Vec<Record>) -> Vec<Backing> {
        let generation = self.generation();
        let mut directories: HashSet<String> = HashSet::new();
        for package in generation.packages.values() {
            let path: &str = package.id.path();
            directories
                .extend(super::ancestors(path).chain(package.id.is_provider().then_some(path)).map(str::to_owned));
            directories.extend(package.directories.iter().map(|inner| package::join(path, inner)));
        }
        // Each counts as looked up once, and stays until the kernel forgets it, if it ever knew it.
        for path in directories.into_iter().filter(|path| !path.is_empty()) {
            self.nodes.remember(Node::Directory(path.into()));
        }
        // An inode that is open has come further than its retry.
        records.sort_by_key(|record| !matches!(record, Record::Retry { .. }));
        records.into_iter().filter_map(|record| self.restore(record)).collect()
    }

    fn inherit(&self, id: NodeId, file: PublishedFile, unless_shared: fn(PublishedFile) -> Node) {
        self.nodes.inherit(id, if self.nodes.file_id(&file) == id { Node::Shared(file) } else { unless_shared(file) });
    }

    fn restore(&self, record: Record) -> Option<Backing> {
        let key = record.key();
        match record {
            Record::Retry { node, file, .. } => {
                self.inherit(node, file.into(), Node::Private);
                None
            }
            Record::File { handle, node, backing, file } => {
                let file: PublishedFile = file.into();
                self.inherit(node, file.clone(), Node::Read);
                match self.blobs.open(file) {
                    Ok(blob) => self.handles.inherit(handle, Handle::Blob(blob)),
                    Err(reason) => tracing::warn!("an open file was lost with the last server: {reason}"),
                }
                backing.map(|id| Backing { handle, node, id })
            }
            // Its first files are lost, so its later ones must not be published without them.
            Record::Install { pid, uid, package } => {
                match self.callers.identify(super::Caller { thread: pid, uid }) {
                    Some(owner) => {
                        let install = self.installs.add(&self.journal, Install::new(package, owner, uid)).ok()?;
                        let caller: super::Caller = super::Caller { thread: pid, uid };
                        self.report(caller, "install", install.refuse("", Reason::Interrupted));
                    }
                    None => self.journal.remove(&key),
                }
                None
            }
        }
    }
}
