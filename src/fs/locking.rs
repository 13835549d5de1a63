//! The operations on lock files. Locks on any other file are granted at once: it never changes.

use std::sync::Arc;

use super::Fs;
use super::callers::Caller;
use super::handles::{Handle, HandleId};
use super::install::Install;
use super::locks::LockRequest;
use super::reading::{Io, OpenFile};
use crate::sys::process::Process;

impl Fs {
    pub(super) fn open_lock(&self, path: String) -> OpenFile {
        self.locks.open(&path);
        OpenFile { handle: self.handles.insert(Handle::Lock(path)), io: Io::Direct }
    }

    pub(super) fn close_lock(&self, path: &str, handle: HandleId) {
        self.locks.unlock(path, |holder, _| holder == handle, |pid| self.pending_install(path, pid));
        self.locks.close(path);
    }

    fn lock_path(&self, handle: HandleId) -> Option<String> {
        match &*self.handles.get(handle).ok()? {
            Handle::Lock(path) => Some(path.clone()),
            _ => None,
        }
    }

    fn pending_install(&self, path: &str, pid: u32) -> Option<Arc<Install>> {
        let installs: Vec<Arc<Install>> = self.installs.at(path.strip_suffix(".lock")?);
        installs.into_iter().find(|install| install.owner.pid == pid && install.is_pending())
    }

    pub fn lock(&self, caller: Caller, request: LockRequest) {
        match self.lock_path(request.handle) {
            Some(path) => {
                self.absences.forget(caller, |absent| path.strip_suffix(".lock") == Some(absent));
                self.callers.identify(caller).inspect(|process| self.elders.clear(process));
                self.locks.lock(&path, request);
            }
            None => (request.answer)(Ok(())),
        }
    }

    pub fn unlock(&self, handle: HandleId, owner: u64) {
        if let Some(path) = self.lock_path(handle) {
            self.locks.unlock(&path, |_, holder| holder == owner, |pid| self.pending_install(&path, pid));
        }
    }

    /// The pid whose lock would keep `owner` waiting.
    pub fn lock_holder(&self, handle: HandleId, owner: u64) -> Option<u32> {
        self.locks.holder(&self.lock_path(handle)?, owner)
    }

    /// Ends the wait of a process that got a signal.
    pub fn interrupt(&self, request: u64) {
        self.locks.end_waits(libc::EINTR, |waiter| waiter.id == request);
    }

    /// An interrupted OpenTofu sends itself SIGUSR1 in a loop to break its wait. The signal seldom
    /// reaches the waiting thread, and the kernel restarts the call when it does, so on a plain
    /// directory that loop spins for as long as the lock is held. Here it ends the wait.
    pub(super) fn end_cancelled_waits(&self) {
        let is_cancelling = |process: Process| (0..8).any(|_| process.has_pending(libc::SIGUSR1));
        self.locks.end_waits(libc::ECANCELED, |waiter| Process::open(waiter.pid).is_ok_and(is_cancelling));
    }
}
