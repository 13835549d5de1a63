//! The path walk that each thread is in: the lookups of one system call, up to the request that uses the inode.
//!
//! This is the only state that belongs to a thread and not to its process. It tells whether the walk is the kernel's
//! retry, and whether it is going round in circles. Retries are also in the journal, so that they outlast the server.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::fs::choice::{Kind, Retry, Stale};
use crate::fs::ids::{InodeNo, InstallNo, ThreadId};
use crate::fs::journal::{Journal, Key, Record};
use crate::fs::path::{PublishedFile, is_above};

/// A retry normally comes within microseconds. After this long, a lookup may be that of a later call, which may write.
const TO_SHARED_FOR: Duration = Duration::from_secs(5);
/// A walk's record outlasts it by this long, because the last reply may be lost and the request sent again.
const RECORD_KEPT_FOR: Duration = Duration::from_secs(1);
/// An undisturbed walk looks a file up twice: to revalidate the last caller's dentry, and to replace it. One more
/// is allowed, and the fourth counts as contention.
const UNCONTENDED_LOOKUPS: u32 = 3;

pub struct Walks {
    threads: HashMap<ThreadId, Walk>,
    journal: Arc<Journal>,
}

struct Walk {
    retry: Retry,
    /// The number of the shared inode of the file that it is after.
    file: Option<InodeNo>,
    lookups: u32,
    /// The last directory that a retry has gone through, or all that it may be in after a restart.
    directories: Vec<InodeNo>,
    /// The directory that its record names, which also stands for those above it.
    recorded_directory: String,
    /// The inode that its latest lookup of a file has got.
    given: Option<InodeNo>,
    /// It has asked for the attributes of what it found, so another lookup would be that of a new call.
    has_arrived: bool,
    since: Instant,
    is_recorded: bool,
}

impl Walk {
    fn new(retry: Retry, since: Instant, is_recorded: bool) -> Self {
        let (directories, recorded_directory) = Default::default();
        Self {
            retry,
            file: None,
            lookups: 0,
            directories,
            recorded_directory,
            given: None,
            has_arrived: false,
            since,
            is_recorded,
        }
    }
}

impl Walks {
    /// Carries on the walks in the last server's records.
    pub fn new(journal: Arc<Journal>, records: &[Record], now: Instant) -> Self {
        let mut threads: HashMap<ThreadId, Walk> = HashMap::new();
        for record in records {
            let (thread, given) = match record {
                Record::Stale { thread, .. } => (*thread, None),
                Record::Retry { thread, node, .. } | Record::RetryDraft { thread, node, .. } => (*thread, Some(*node)),
                _ => continue,
            };
            threads.insert(thread, Walk { given, ..Walk::new(Retry::Unknown, now, true) });
        }
        Self { threads, journal }
    }

    /// The state of this thread's retry, as it bears on the file with this shared inode.
    pub fn retry(&self, thread: ThreadId, file: InodeNo, now: Instant) -> Retry {
        // Outsiders cannot be told apart, so none of them is sent to another kind of inode.
        if thread == ThreadId::OUTSIDER {
            return Retry::ToPrivate;
        }
        let walk: Option<&Walk> = self.threads.get(&thread);
        let is_after_file: bool = walk.is_some_and(|walk| walk.file == Some(file) && now - walk.since < TO_SHARED_FOR);
        match walk.map_or(Retry::Unused, |walk| walk.retry) {
            Retry::ToShared if !is_after_file => Retry::ToPrivate,
            retry => retry,
        }
    }

    /// `file` is the shared inode of the file that the thread is opening, and `directory` is where the retry is likely to lead.
    pub fn begin_retry(
        &mut self,
        thread: ThreadId,
        stale: Stale,
        file: Option<InodeNo>,
        directory: &str,
        now: Instant,
    ) {
        self.journal.put(&Record::Stale { thread, directory: directory.to_owned() });
        // Until its next lookup, the thread may still hold the inode that it was given for writing. A start must wait for that.
        let given: Option<InodeNo> = self.threads.get(&thread).and_then(|walk| walk.given);
        self.threads.insert(
            thread,
            Walk { file, given, recorded_directory: directory.to_owned(), ..Walk::new(stale.retry(), now, true) },
        );
    }

    /// The next server must know a directory that a retry goes through, even if that has been withdrawn by then.
    pub fn note_directory(&mut self, thread: ThreadId, inode: InodeNo, directory: &str) {
        if let Some(walk) = self.threads.get_mut(&thread).filter(|walk| walk.retry != Retry::Unused) {
            walk.directories = vec![inode];
            if directory != walk.recorded_directory && !is_above(directory, &walk.recorded_directory) {
                walk.recorded_directory = directory.to_owned();
                self.journal.put(&Record::Stale { thread, directory: directory.to_owned() });
            }
        }
    }

    /// The same for a file of an install.
    pub fn note_draft(&mut self, thread: ThreadId, node: InodeNo, install: InstallNo, path: &str) {
        if let Some(walk) = self.threads.get_mut(&thread).filter(|walk| walk.retry != Retry::Unused) {
            walk.given = Some(node);
            walk.recorded_directory.clear();
            self.journal.put(&Record::RetryDraft { thread, node, install, path: path.to_owned() });
        }
    }

    /// The same for a directory that the last server has recorded.
    pub fn restore_directory(&mut self, thread: ThreadId, inode: InodeNo) {
        self.threads.entry(thread).and_modify(|walk| walk.directories.push(inode));
    }

    /// Counts a lookup of a file. Returns whether the thread has made so many that others must be in its way.
    pub(super) fn count_lookup(&mut self, thread: ThreadId, file: InodeNo, now: Instant) -> bool {
        let walk = self.threads.entry(thread).or_insert_with(|| Walk::new(Retry::Unused, now, false));
        if walk.has_arrived {
            *walk = Walk::new(Retry::Unused, now, walk.is_recorded);
        }
        if walk.file != Some(file) && walk.retry == Retry::Unused {
            (walk.file, walk.lookups) = (Some(file), 0);
        }
        walk.lookups = walk.lookups.saturating_add(1);
        walk.lookups > UNCONTENDED_LOOKUPS
    }

    /// The next server must know this inode if it cannot send the thread round again, or if the inode is contended.
    pub(super) fn note_given(&mut self, thread: ThreadId, node: InodeNo, file: &PublishedFile, kind: Kind) {
        let Some(walk) = self.threads.get_mut(&thread) else { return };
        walk.given = Some(node);
        if walk.retry != Retry::Unused || kind == Kind::Contended {
            walk.recorded_directory.clear();
            walk.is_recorded |= self.journal.put(&Record::Retry { thread, node, file: file.into() });
        }
    }

    /// The call may end here, and the thread's next one may write. But the kernel may also look the name up once more.
    pub fn note_failed_lookup(&mut self, thread: ThreadId) {
        if let Some(walk) = self.threads.get_mut(&thread).filter(|walk| walk.retry == Retry::ToShared) {
            walk.retry = Retry::ToPrivate;
        }
    }

    /// A request for attributes ends a `stat`, but an exec sends one too, just before its open. So a retry goes on until
    /// the thread's next request shows which it was.
    pub fn note_getattr(&mut self, thread: ThreadId, now: Instant) {
        match self.threads.get_mut(&thread) {
            Some(walk) if walk.retry != Retry::Unused => walk.has_arrived = true,
            _ => self.end(thread, now),
        }
    }

    /// The thread has used the inode that it walked to.
    pub fn end(&mut self, thread: ThreadId, now: Instant) {
        match self.threads.get_mut(&thread) {
            Some(walk) if walk.is_recorded => *walk = Walk::new(Retry::Unused, now, true),
            _ => drop(self.threads.remove(&thread)),
        }
    }

    /// The threads that have got this inode from a lookup, and may not be done with it.
    pub fn about_to_use(&self, inode: InodeNo) -> impl Iterator<Item = ThreadId> {
        self.threads.iter().filter(move |(_, walk)| walk.given == Some(inode)).map(|(thread, _)| *thread)
    }

    /// The inodes that walks may use next.
    pub(super) fn inodes(&self) -> impl Iterator<Item = InodeNo> {
        self.threads.values().flat_map(|walk| walk.directories.iter().copied().chain(walk.given))
    }

    /// Drops the walks that have been over for a while.
    pub fn sweep(&mut self, now: Instant) {
        let is_over = |walk: &Walk| walk.retry == Retry::Unused && walk.given.is_none();
        for (thread, _) in self.threads.extract_if(|_, walk| is_over(walk) && now - walk.since > RECORD_KEPT_FOR) {
            self.journal.remove(&Key::Thread(thread));
        }
        self.threads.shrink_to(64);
    }

    /// The threads whose walks are old but still there. They are frozen, or have died, or needed no request after their lookup.
    pub fn unfinished(&self, now: Instant) -> Vec<ThreadId> {
        self.threads.iter().filter(|(_, walk)| now - walk.since > RECORD_KEPT_FOR).map(|(thread, _)| *thread).collect()
    }

    pub fn remove(&mut self, thread: ThreadId) {
        self.threads.remove(&thread);
        self.journal.remove(&Key::Thread(thread));
    }
}
