//! The inodes that the kernel knows. Each stays until the kernel has forgotten every lookup of it.

mod numbers;
mod walks;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::choice::{self, Kind, Lookup};
use super::ids::{InodeNo, ThreadId};
use super::install::Install;
use super::path::PublishedFile;
use crate::package::Package;
use crate::store::Generation;

pub use numbers::{Numbers, ROOT};
pub use walks::Walks;

/// What a path or an inode stands for.
#[derive(Clone)]
pub enum Target {
    Directory(Arc<str>),
    File(PublishedFile),
    /// A file of an install, by its path inside the package.
    Draft(Arc<Install>, String),
    /// An empty file beside the packages, such as one of OpenTofu's lock files.
    Lock(String),
    /// The answer to a `symlink` inside a copy of a mirror. No lookup finds it again.
    Link,
    Status,
    Inbox,
    /// The list of providers that the wrapper may offer.
    Recent,
    /// The file that describes a provider to the wrapper.
    Record(Arc<Package>),
}

#[derive(Clone)]
pub struct Inode {
    pub target: Target,
    /// Meaningful only for a published file. Anything else counts as private.
    pub kind: Kind,
}

impl From<Target> for Inode {
    fn from(target: Target) -> Self {
        Self { target, kind: Kind::Private }
    }
}

pub struct Inodes {
    pub numbers: Numbers,
    state: Mutex<State>,
    /// There was an earlier server, so the kernel may forget lookups that this one has not counted.
    has_predecessor: bool,
}

/// One lock covers the table and the walks, so that no contended inode is retired between its choice and `note_given`.
struct State {
    /// Each inode with its lookup count, which FUSE calls `nlookup`.
    table: HashMap<InodeNo, (Inode, u64)>,
    walks: Walks,
    /// The shared inodes whose alias is about to be looked up. Each has one lookup more than the kernel has made.
    awaiting_pins: HashSet<InodeNo>,
}

impl State {
    fn count_lookup(&mut self, number: InodeNo, inode: Inode) -> bool {
        let (_, nlookup) = self.table.entry(number).or_insert((inode, 0));
        *nlookup += 1;
        *nlookup == 1
    }
}

impl Inodes {
    pub fn new(seed: u64, epoch: u64, walks: Walks) -> Self {
        let table = HashMap::from([(ROOT, (Target::Directory("".into()).into(), 1))]);
        Self {
            numbers: Numbers::new(seed, epoch),
            state: Mutex::new(State { table, walks, awaiting_pins: HashSet::new() }),
            has_predecessor: epoch > 0,
        }
    }

    pub fn walks(&self) -> MappedMutexGuard<'_, Walks> {
        MutexGuard::map(self.state.lock(), |state| &mut state.walks)
    }

    pub fn get(&self, number: InodeNo) -> Option<Inode> {
        self.state.lock().table.get(&number).map(|(inode, _)| inode.clone())
    }

    /// Changes what an inode stands for. An unknown inode is added with a lookup count of one.
    pub fn set(&self, number: InodeNo, inode: Inode) {
        let table = &mut self.state.lock().table;
        let nlookup: u64 = table.get(&number).map_or(1, |(_, nlookup)| *nlookup);
        table.insert(number, (inode, nlookup));
    }

    pub fn set_kind(&self, number: InodeNo, kind: Kind) {
        self.state.lock().table.entry(number).and_modify(|(inode, _)| inode.kind = kind);
    }

    /// Counts one lookup of an inode whose kind is decided.
    pub fn look_up(&self, inode: Inode) -> InodeNo {
        let number: InodeNo = match &inode.target {
            Target::Directory(path) => self.numbers.of_path(path),
            Target::Lock(path) => self.numbers.of_path(path),
            Target::File(file) => self.numbers.of_kind(self.numbers.of_file(file), inode.kind),
            Target::Draft(..) | Target::Link | Target::Status | Target::Inbox | Target::Recent | Target::Record(_) => {
                self.numbers.next_private()
            }
        };
        self.state.lock().count_lookup(number, inode);
        number
    }

    /// Chooses the inode that this thread gets for a published file, and counts the lookup. Also returns whether
    /// the kernel did not know that inode yet.
    pub fn look_up_file(
        &self,
        thread: ThreadId,
        file: &PublishedFile,
        is_read_only: bool,
        is_scan: bool,
        now: Instant,
    ) -> (InodeNo, Kind, bool) {
        let shared: InodeNo = self.numbers.of_file(file);
        let mut state = self.state.lock();
        let contended = state.table.get(&self.numbers.of_kind(shared, Kind::Contended));
        let has_retired_inode: bool = contended.is_some_and(|(inode, _)| inode.kind == Kind::Retired);
        let is_contended: bool = state.walks.count_lookup(thread, shared, now);
        let retry = state.walks.retry(thread, shared, now);
        let kind: Kind = choice::on_lookup(Lookup { retry, is_read_only, is_contended, is_scan, has_retired_inode });
        let number: InodeNo = self.numbers.of_kind(shared, kind);
        state.walks.note_given(thread, number, file, kind);
        (number, kind, state.count_lookup(number, Inode { target: Target::File(file.clone()), kind }))
    }

    /// Holds an extra lookup on an inode until [`Self::end_wait_for_pin`] or the next sweep. On a busy machine the
    /// kernel forgets the inode before the pin arrives, and each open would then ask for another pin that is too late.
    pub fn await_pin(&self, number: InodeNo) {
        let State { table, awaiting_pins, .. } = &mut *self.state.lock();
        if let Some((_, nlookup)) = table.get_mut(&number) {
            *nlookup += u64::from(awaiting_pins.insert(number));
        }
    }

    pub fn end_wait_for_pin(&self, number: InodeNo) {
        let was_waiting: bool = self.state.lock().awaiting_pins.remove(&number);
        if was_waiting {
            self.forget(number, 1);
        }
    }

    pub fn forget(&self, number: InodeNo, forgotten: u64) {
        let table = &mut self.state.lock().table;
        let Some((_, nlookup)) = table.get_mut(&number).filter(|_| number != ROOT) else { return };
        *nlookup = nlookup.saturating_sub(forgotten);
        // `forgotten` may include an earlier server's lookups, so the count can reach zero while the kernel still has
        // the inode. An inode that several lookups share is therefore left for the sweep.
        if *nlookup == 0 && !(self.has_predecessor && numbers::is_hashed(number)) {
            table.remove(&number);
        }
    }

    /// Drops the inodes whose lookup count is zero. If the kernel does still know one, its next user gets `ESTALE` and
    /// retries. A walk in progress or an open file cannot retry, so their inodes stay.
    pub fn sweep(&self, generation: &Generation) {
        let unpinned: HashSet<InodeNo> = std::mem::take(&mut self.state.lock().awaiting_pins);
        unpinned.into_iter().for_each(|number| self.forget(number, 1));
        let State { table, walks, .. } = &mut *self.state.lock();
        let in_walks: HashSet<InodeNo> = walks.inodes().collect();
        table.retain(|number, (inode, nlookup)| {
            let may_be_open = || matches!(&inode.target, Target::File(file) if file.is_in(generation));
            *nlookup > 0 || in_walks.contains(number) || may_be_open()
        });
        table.shrink_to_fit();
    }

    /// The number of inodes, not counting the root.
    pub fn len(&self) -> usize {
        self.state.lock().table.len() - 1
    }
}
