//! OpenTofu's `OS_ARCH.lock` files, and the `fcntl` locks on them.
//!
//! OpenTofu unlocks after it has unzipped, but before the read-back that publishes the package.
//! With the kernel's own locks the next waiter would find nothing and download it again. So the
//! lock is kept here, and passes on only once that install has settled.
//!
//! Every lock is exclusive and covers the whole file, which is all that OpenTofu asks for.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::error::FsError;
use super::handles::HandleId;
use super::install::Install;

/// The longest that an unlocked file is held back for an install that does not settle.
const SETTLE_LIMIT: Duration = Duration::from_secs(15);

pub struct LockRequest {
    /// What an interrupt names it by.
    pub id: u64,
    pub handle: HandleId,
    pub owner: u64,
    pub pid: u32,
    pub wait: bool,
    /// Called exactly once, perhaps much later.
    pub answer: Box<dyn FnOnce(Result<(), FsError>) + Send>,
}

#[derive(Default)]
enum State {
    #[default]
    Free,
    Held {
        handle: HandleId,
        owner: u64,
        pid: u32,
    },
    Settling {
        install: Arc<Install>,
        owner: u64,
        since: Instant,
    },
}

#[derive(Default)]
struct LockFile {
    opens: usize,
    state: State,
    waiters: VecDeque<LockRequest>,
}

impl LockFile {
    fn grant(&mut self, request: LockRequest) {
        self.state = State::Held { handle: request.handle, owner: request.owner, pid: request.pid };
        (request.answer)(Ok(()));
    }

    fn advance(&mut self) {
        if matches!(&self.state, State::Settling { install, since, .. } if !install.is_pending() || since.elapsed() > SETTLE_LIMIT)
        {
            self.state = State::Free;
        }
        if matches!(self.state, State::Free)
            && let Some(next) = self.waiters.pop_front()
        {
            self.grant(next);
        }
    }

    fn is_needed(&self) -> bool {
        self.opens > 0 || !matches!(self.state, State::Free)
    }
}

#[derive(Default)]
pub struct Locks(Mutex<HashMap<String, LockFile>>);

impl Locks {
    /// A lock file exists for as long as somebody has it open or locked.
    pub fn exists(&self, path: &str) -> bool {
        self.0.lock().contains_key(path)
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    pub fn open(&self, path: &str) {
        self.0.lock().entry(path.to_owned()).or_default().opens += 1;
    }

    pub fn close(&self, path: &str) {
        if let Some(file) = self.0.lock().get_mut(path) {
            file.opens = file.opens.saturating_sub(1);
        }
    }

    pub fn lock(&self, path: &str, request: LockRequest) {
        let mut files = self.0.lock();
        let file: &mut LockFile = files.entry(path.to_owned()).or_default();
        file.advance();
        match file.state {
            State::Free => file.grant(request),
            State::Held { owner, .. } | State::Settling { owner, .. } if owner == request.owner => file.grant(request),
            _ if request.wait => file.waiters.push_back(request),
            _ => (request.answer)(Err(FsError::Plain(libc::EAGAIN))),
        }
    }

    /// Unlocks if `holds` accepts the holder's handle and owner. `pending` finds the install of a pid.
    pub fn unlock(
        &self,
        path: &str,
        holds: impl Fn(HandleId, u64) -> bool,
        pending: impl Fn(u32) -> Option<Arc<Install>>,
    ) {
        if let Some(file) = self.0.lock().get_mut(path)
            && let State::Held { handle, owner, pid } = file.state
            && holds(handle, owner)
        {
            file.state =
                pending(pid).map_or(State::Free, |install| State::Settling { install, owner, since: Instant::now() });
            file.advance();
        }
    }

    /// The pid that keeps `asker` from locking.
    pub fn holder(&self, path: &str, asker: u64) -> Option<u32> {
        match &self.0.lock().get(path)?.state {
            State::Held { owner, pid, .. } if *owner != asker => Some(*pid),
            State::Settling { owner, install, .. } if *owner != asker => Some(install.owner.pid),
            _ => None,
        }
    }

    /// Ends the waits that `picks` chooses, with this error.
    pub fn end_waits(&self, errno: i32, picks: impl Fn(&LockRequest) -> bool) {
        for file in self.0.lock().values_mut() {
            let (ended, waiting): (VecDeque<LockRequest>, _) = file.waiters.drain(..).partition(&picks);
            file.waiters = waiting;
            ended.into_iter().for_each(|waiter| (waiter.answer)(Err(FsError::Plain(errno))));
        }
    }

    /// Passes on the locks whose installs have settled.
    pub fn advance(&self) {
        self.0.lock().retain(|_, file| {
            file.advance();
            file.is_needed()
        });
    }
}
