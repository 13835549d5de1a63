//! The path walk that each thread is in: the lookups of one system call, up to the request that uses the inode.
//!
//! A walk is the only state kept per thread and not per process. It tells whether the kernel is retrying, and whether
//! the thread keeps repeating one lookup. Retries are also in the journal, so that they survive a restart.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::fs::choice::{Kind, Retry, Stale};
use crate::fs::ids::{InodeNo, InstallNo, ThreadId};
use crate::fs::journal::{Journal, Key, Record};
use crate::fs::path::{PublishedFile, is_above};

/// How long a retry leads to the shared inode. It normally takes microseconds, so a later lookup may be a writer's.
const TO_SHARED_FOR: Duration = Duration::from_secs(5);
/// How long a walk's journal record outlives the walk, since the last reply may be lost and the request sent again.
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
    /// The file that the walk is looking up, by the number of its shared inode.
    file: Option<InodeNo>,
    lookups: u32,
    /// The last directory that a retry has gone through, or all that it may be in after a restart.
    directories: Vec<InodeNo>,
    /// The directory in the walk's journal record, which also covers its ancestors.
    recorded_directory: String,
    /// The inode that the walk's latest lookup of a file returned.
    given: Option<InodeNo>,
    /// The thread has sent `getattr` for what it found, so another lookup would belong to a new system call.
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
    /// Restores the walks in the previous server's records.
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

    /// Notes that a thread is answered `ESTALE`. `file` is the shared inode of what it opens, which is in `directory`.
    pub fn begin_retry(
        &mut self,
        thread: ThreadId,
        stale: Stale,
        file: Option<InodeNo>,
        directory: &str,
        now: Instant,
    ) {
        self.journal.put(&Record::Stale { thread, directory: directory.to_owned() });
        // Keep `given`: until its next lookup the thread may hold that inode for writing, and an exec must wait.
        let given: Option<InodeNo> = self.threads.get(&thread).and_then(|walk| walk.given);
        self.threads.insert(
            thread,
            Walk { file, given, recorded_directory: directory.to_owned(), ..Walk::new(stale.retry(), now, true) },
        );
    }

    /// Journals a directory that a retry goes through. The next server must know it even if it is withdrawn by then.
    pub fn note_directory(&mut self, thread: ThreadId, inode: InodeNo, directory: &str) {
        if let Some(walk) = self.threads.get_mut(&thread).filter(|walk| walk.retry != Retry::Unused) {
            walk.directories = vec![inode];
            if directory != walk.recorded_directory && !is_above(directory, &walk.recorded_directory) {
                walk.recorded_directory = directory.to_owned();
                self.journal.put(&Record::Stale { thread, directory: directory.to_owned() });
            }
        }
    }

    /// Journals the inode of an install's file that a retry has found, so that the next server knows it.
    pub fn note_draft(&mut self, thread: ThreadId, node: InodeNo, install: InstallNo, path: &str) {
        if let Some(walk) = self.threads.get_mut(&thread).filter(|walk| walk.retry != Retry::Unused) {
            walk.given = Some(node);
            walk.recorded_directory.clear();
            self.journal.put(&Record::RetryDraft { thread, node, install, path: path.to_owned() });
        }
    }

    /// Adds a directory from the previous server's record to a thread's walk, so that the sweep keeps its inode.
    pub fn restore_directory(&mut self, thread: ThreadId, inode: InodeNo) {
        self.threads.entry(thread).and_modify(|walk| walk.directories.push(inode));
    }

    /// Counts a lookup of a file. Returns whether the thread has made so many that the dentry must be contended.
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

    /// Notes the inode that a lookup returned. Journals it if the thread has no retry left, or if it is contended.
    pub(super) fn note_given(&mut self, thread: ThreadId, node: InodeNo, file: &PublishedFile, kind: Kind) {
        let Some(walk) = self.threads.get_mut(&thread) else { return };
        walk.given = Some(node);
        if walk.retry != Retry::Unused || kind == Kind::Contended {
            walk.recorded_directory.clear();
            walk.is_recorded |= self.journal.put(&Record::Retry { thread, node, file: file.into() });
        }
    }

    /// Turns a retry towards a private inode. The call may have ended and the next may write, or the retry may go on.
    pub fn note_failed_lookup(&mut self, thread: ThreadId) {
        if let Some(walk) = self.threads.get_mut(&thread).filter(|walk| walk.retry == Retry::ToShared) {
            walk.retry = Retry::ToPrivate;
        }
    }

    /// Ends the walk, unless it is a retry. A `getattr` ends a `stat`, but an exec sends one too, just before its open,
    /// so a retry lasts until the thread's next request shows which it was.
    pub fn note_getattr(&mut self, thread: ThreadId, now: Instant) {
        match self.threads.get_mut(&thread) {
            Some(walk) if walk.retry != Retry::Unused => walk.has_arrived = true,
            _ => self.end(thread, now),
        }
    }

    /// Ends a thread's walk. A journalled walk is only reset, so that the sweep erases its record later.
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

    /// The threads with old walks: they are frozen, have died, or needed no request after their lookup.
    pub fn unfinished(&self, now: Instant) -> Vec<ThreadId> {
        self.threads.iter().filter(|(_, walk)| now - walk.since > RECORD_KEPT_FOR).map(|(thread, _)| *thread).collect()
    }

    pub fn remove(&mut self, thread: ThreadId) {
        self.threads.remove(&thread);
        self.journal.remove(&Key::Thread(thread));
    }
}
