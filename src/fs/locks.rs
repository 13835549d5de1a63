//! The empty files beside the packages, such as OpenTofu's `OS_ARCH.lock`, and the `fcntl` locks on them. The kernel
//! keeps any `flock` by itself.
//!
//! OpenTofu unlocks after it has unzipped, but before the read-back that publishes the package. With the kernel's own
//! locks, the next waiter would find nothing and download it again. So the server keeps these locks itself, and holds
//! one back until that install has ended. Every lock is exclusive and covers the whole file, as OpenTofu's are.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::ids::{Caller, HandleId, LockOwner, ProcessId, RequestId};
use super::install::Install;
use super::journal::{Journal, Key, Record};
use super::path::locked_package;
use super::quota::{Permit, Quota};

/// The longest that a lock is held back for an install that does not end.
const HELD_BACK_FOR: Duration = Duration::from_secs(15);
const MAX_FILES_FOR_EACH_UID: usize = 1024;

#[derive(Clone, Copy)]
pub struct LockHolder {
    pub handle: HandleId,
    pub owner: LockOwner,
    pub pid: ProcessId,
}

/// What an `fcntl` call asks for.
#[derive(Clone, Copy)]
pub struct LockRequest {
    pub is_exclusive: bool,
    pub may_wait: bool,
}

/// The callback that answers a lock request, perhaps much later.
pub type Reply = Box<dyn FnOnce(Result<(), i32>) + Send>;

#[derive(Default)]
struct LockFile {
    handles: usize,
    /// The creator's quota permit. A file that has one stays when nobody has it open.
    permit: Option<Permit>,
    is_unlinked: bool,
    holder: Option<LockHolder>,
    /// Set while the lock is held back: when the holder unlocked, and the install that it waits for.
    held_back: Option<(Instant, Arc<Install>)>,
    waiters: VecDeque<(Caller, LockHolder, Reply)>,
}

pub struct Locks {
    pub quota: Quota,
    journal: Arc<Journal>,
    files: Mutex<HashMap<String, LockFile>>,
}

impl Locks {
    pub fn new(journal: Arc<Journal>) -> Self {
        Self { quota: Quota::new(MAX_FILES_FOR_EACH_UID, "lock files"), journal, files: Mutex::default() }
    }

    pub fn exists(&self, path: &str) -> bool {
        self.files.lock().get(path).is_some_and(|file| !file.is_unlinked)
    }

    /// Makes a lock file exist at `path`. Without an `owner`, it lasts only while somebody has it open or locked.
    pub fn link(&self, path: &str, owner: Option<(u32, Permit)>) {
        let mut files = self.files.lock();
        let (file, (uid, permit)) = (files.entry(path.to_owned()).or_default(), owner.unzip());
        (file.permit, file.is_unlinked) = (permit, false);
        if let Some(uid) = uid {
            self.journal.put(&Record::LockFile { path: path.to_owned(), uid });
        }
    }

    pub fn unlink(&self, path: &str) {
        if let Some(file) = self.files.lock().get_mut(path) {
            (file.permit, file.is_unlinked) = (None, true);
            self.journal.remove(&Key::LockFile(path.to_owned()));
        }
    }

    /// Counts and journals an open handle. `holder` is set only for a handle restored from the journal.
    pub fn open(&self, path: &str, handle: HandleId, holder: Option<LockHolder>, request: Option<RequestId>) {
        let mut files = self.files.lock();
        let file: &mut LockFile = files.entry(path.to_owned()).or_default();
        file.handles += 1;
        file.holder = file.holder.or(holder);
        let holder = holder.map(|holder| (holder.owner, holder.pid));
        self.journal.put(&Record::Lock { handle, path: path.to_owned(), holder, request });
    }

    /// Holds a package's lock back again after a restart, for an install whose process had already unlocked it.
    pub fn hold_back(&self, install: Arc<Install>, now: Instant) {
        let mut files = self.files.lock();
        let file: &mut LockFile = files.entry(format!("{}.lock", install.id.path())).or_default();
        if file.holder.is_none() {
            file.holder = Some(LockHolder { handle: HandleId(0), owner: LockOwner(0), pid: install.pid });
            file.held_back = Some((now, install));
        }
    }

    pub fn close(&self, path: &str) {
        if let Some(file) = self.files.lock().get_mut(path) {
            file.handles = file.handles.saturating_sub(1);
        }
    }

    pub fn holder(&self, path: &str) -> Option<LockHolder> {
        self.files.lock().get(path)?.holder
    }

    pub fn lock(&self, path: &str, caller: Caller, asker: LockHolder, wait: bool, reply: Reply) {
        let mut files = self.files.lock();
        let file: &mut LockFile = files.entry(path.to_owned()).or_default();
        let is_granted: bool = file.holder.is_none_or(|holder| holder.owner == asker.owner);
        if is_granted {
            self.grant(path, file, Some(asker));
        } else if wait {
            return file.waiters.push_back((caller, asker, reply));
        }
        drop(files);
        reply(if is_granted { Ok(()) } else { Err(libc::EAGAIN) });
    }

    /// Releases `owner`'s lock. With a `pending` install, the lock is held back from the waiters until that ends.
    pub fn unlock(&self, path: &str, owner: LockOwner, pending: Option<Arc<Install>>, now: Instant) {
        let mut files = self.files.lock();
        let Some(file) = files.get_mut(path) else { return };
        let Some(holder) = file.holder.filter(|holder| holder.owner == owner && file.held_back.is_none()) else {
            return;
        };
        self.record(path, holder.handle, None);
        file.held_back = pending.map(|install| (now, install));
        let granted: Option<Reply> = if file.held_back.is_none() { self.grant_next(path, file) } else { None };
        drop(files);
        if let Some(reply) = granted {
            reply(Ok(()));
        }
    }

    /// Hands each lock that need no longer be held back to its next waiter, and forgets the files that nobody uses.
    pub fn pass_on(&self, now: Instant) {
        let held_back = self.files.lock().values().filter_map(|file| file.held_back.clone()).collect::<Vec<_>>();
        let is_over =
            |(since, install): &(Instant, Arc<Install>)| now - *since > HELD_BACK_FOR || !install.draft().is_pending();
        let over: Vec<Arc<Install>> = held_back.into_iter().filter(is_over).map(|(_, install)| install).collect();
        let mut granted: Vec<Reply> = Vec::new();
        self.files.lock().retain(|path, file| {
            if file.held_back.as_ref().is_some_and(|(_, install)| over.iter().any(|ended| Arc::ptr_eq(ended, install)))
            {
                granted.extend(self.grant_next(path, file));
            }
            file.handles > 0 || file.holder.is_some() || file.permit.is_some()
        });
        for reply in granted {
            reply(Ok(()));
        }
    }

    pub fn waiters(&self) -> Vec<Caller> {
        self.files.lock().values().flat_map(|file| &file.waiters).map(|(caller, ..)| *caller).collect()
    }

    /// Reports success to every waiter for one of OpenTofu's locks. That costs only repeat downloads, because installs
    /// on the mount need no lock.
    pub fn let_installers_through(&self) {
        let mut files = self.files.lock();
        let of_packages = files.iter_mut().filter(|(path, _)| locked_package(path).is_some());
        let replies: Vec<Reply> =
            of_packages.flat_map(|(_, file)| file.waiters.drain(..)).map(|(.., reply)| reply).collect();
        drop(files);
        replies.into_iter().for_each(|reply| reply(Ok(())));
    }

    /// Fails a waiting lock request with `errno`. Returns whether the request was waiting.
    pub fn end_wait(&self, request: RequestId, errno: i32) -> bool {
        let waiter = self.files.lock().values_mut().find_map(|file| {
            let index: usize = file.waiters.iter().position(|(caller, ..)| caller.request == request)?;
            file.waiters.remove(index)
        });
        let Some((_, _, reply)) = waiter else { return false };
        reply(Err(errno));
        true
    }

    /// Grants the lock to the next waiter, if any, and returns its reply. Send that after releasing the `files` mutex.
    fn grant_next(&self, path: &str, file: &mut LockFile) -> Option<Reply> {
        let (holder, reply) = file.waiters.pop_front().map(|(_, holder, reply)| (holder, reply)).unzip();
        self.grant(path, file, holder);
        reply
    }

    fn grant(&self, path: &str, file: &mut LockFile, holder: Option<LockHolder>) {
        // An owner may lock again through another handle, and only one record may name a holder.
        if let (Some(earlier), None) = (file.holder, &file.held_back) {
            self.record(path, earlier.handle, None);
        }
        (file.holder, file.held_back) = (holder, None);
        if let Some(holder) = holder {
            self.record(path, holder.handle, Some(holder));
        }
    }

    fn record(&self, path: &str, handle: HandleId, holder: Option<LockHolder>) {
        let holder = holder.map(|holder| (holder.owner, holder.pid));
        self.journal.put(&Record::Lock { handle, path: path.to_owned(), holder, request: None });
    }
}
