//! Carrying on from a server that has died, and mistrusting installs whose beginning was not seen.
//!
//! The kernel still knows the inodes and open files of the last server. Directories and shared files
//! have ids that this one works out again, and open files are in the journal. For any other inode the
//! answer is ESTALE, at which the kernel looks the path up again.

use std::collections::{BTreeSet, HashSet};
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
use crate::package::{self, Origin, Package};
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
            let PublishedFile { package, entry } = &blob.file;
            let (package, added, entry) = (package.id.clone(), package.added, entry.clone());
            self.journal.put(&Record::File { handle, node, backing, package, added, entry });
        }
    }

    pub(super) fn recover(&self, records: Vec<Record>) -> Vec<Backing> {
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
        records.into_iter().filter_map(|record| self.restore(record)).collect()
    }

    fn restore(&self, record: Record) -> Option<Backing> {
        let key = record.key();
        match record {
            Record::File { handle, node, backing, package, added, entry } => {
                let alone: Package = Package::new(package, vec![entry.clone()], BTreeSet::new(), Origin::new("", ""));
                let file: PublishedFile = PublishedFile { package: Arc::new(Package { added, ..alone }), entry };
                let is_shared: bool = self.nodes.file_id(&file) == node;
                self.nodes.inherit(node, if is_shared { Node::Shared(file.clone()) } else { Node::Read(file.clone()) });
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
