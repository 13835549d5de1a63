//! The directories above packages that hold no package. They exist only in memory and in the journal.
//!
//! A client makes them before its download, or finds them there and relies on them afterwards. So an empty directory
//! first leaves the listings, and goes on resolving for installers for a good while after that.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::fs::error::Reason;
use crate::fs::journal::{Journal, Key, Record};
use crate::fs::path::{ancestors, is_published};
use crate::fs::quota::{Permit, Quota};
use crate::package;
use crate::store::Generation;

const LISTED_FOR: Duration = Duration::from_secs(600);
const UNLISTED_FOR: Duration = Duration::from_secs(3600);
const MAX_FOR_EACH_UID: usize = 20_000;
/// The most directories that are journalled, since each takes a page of memory. A restart loses any others.
const MAX_RECORDED: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Visibility {
    /// Everybody sees the directory.
    Listed,
    /// Only an installer finds the directory, and only by name.
    Unlisted,
}

struct EmptyDir {
    visibility: Visibility,
    since: Instant,
    permit: Option<Permit>,
}

pub struct EmptyDirs {
    directories: Mutex<BTreeMap<String, EmptyDir>>,
    quota: Quota,
    journal: Arc<Journal>,
}

impl EmptyDirs {
    pub fn new(journal: Arc<Journal>) -> Self {
        Self { directories: Mutex::default(), quota: Quota::new(MAX_FOR_EACH_UID, "new directories"), journal }
    }

    /// Lists this directory and those above it, from now on.
    pub fn make(&self, path: &str, uid: u32, now: Instant) -> Result<(), Reason> {
        let mut permit: Option<Permit> = Some(self.quota.take(uid)?);
        let mut directories = self.directories.lock();
        self.record(path, Some(uid), directories.len());
        for path in [path].into_iter().chain(ancestors(path)) {
            let permit = permit.take().or_else(|| directories.remove(path)?.permit);
            directories.insert(path.to_owned(), EmptyDir { visibility: Visibility::Listed, since: now, permit });
        }
        Ok(())
    }

    /// Keeps a directory as unlisted after its last package has been withdrawn.
    pub fn add_unlisted(&self, path: &str, now: Instant) {
        let mut directories = self.directories.lock();
        self.record(path, None, directories.len());
        directories.insert(path.to_owned(), EmptyDir { visibility: Visibility::Unlisted, since: now, permit: None });
    }

    /// Restores an unlisted directory from the journal. It stays listed if a directory below it is.
    pub fn restore_unlisted(&self, path: &str, now: Instant) {
        let directory = EmptyDir { visibility: Visibility::Unlisted, since: now, permit: None };
        self.directories.lock().entry(path.to_owned()).or_insert(directory);
    }

    fn record(&self, path: &str, uid: Option<u32>, count: usize) {
        if count < MAX_RECORDED {
            self.journal.put(&Record::Directory { path: path.to_owned(), uid });
        }
    }

    pub fn visibility(&self, path: &str) -> Option<Visibility> {
        self.directories.lock().get(path).map(|directory| directory.visibility)
    }

    pub fn children(&self, parent: &str) -> Vec<String> {
        let directories = self.directories.lock();
        let below = directories.range(parent.to_owned()..).take_while(|(path, _)| path.starts_with(parent));
        let listed = below.filter(|(_, directory)| directory.visibility == Visibility::Listed);
        package::children(parent, listed.map(|(path, _)| path)).map(str::to_owned).collect()
    }

    /// Unlists or drops old directories, and drops those that now hold a package. No swap may be under way.
    pub fn sweep(&self, current: &Generation, now: Instant) {
        let mut directories = self.directories.lock();
        let count: usize = directories.len();
        directories.retain(|path, directory| {
            if directory.visibility == Visibility::Listed && now - directory.since > LISTED_FOR {
                *directory = EmptyDir { visibility: Visibility::Unlisted, since: now, permit: None };
                self.record(path, None, count);
            }
            let stays: bool = now - directory.since < UNLISTED_FOR && !is_published(current, path);
            if !stays {
                self.journal.remove(&Key::Directory(path.clone()));
            }
            stays
        });
    }
}
