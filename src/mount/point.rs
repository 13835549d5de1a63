//! A directory to mount on: what is mounted there, whether it answers, and the lock for changing that.

use std::fmt;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};

use crate::control::live_mount;
use crate::control::live_mount::REFRESH_FILE;
use crate::control::status::Status;
use crate::store::Store;
use crate::sys;
use crate::sys::mounts::MountEntry;
use crate::sys::process::Process;

const REFRESH_TIMEOUT: Duration = Duration::from_millis(200);
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
/// Long enough for another `mount` to import a large cache.
const LOCK_TIMEOUT: Duration = Duration::from_secs(900);
const LOOK_EVERY: Duration = Duration::from_millis(50);

/// An absolute path with no symlinks.
#[derive(Clone, Debug)]
pub struct MountPoint(PathBuf);

pub enum State {
    /// No providerfs is mounted there, though a volume or another filesystem may be.
    Unmounted,
    Serving(Box<Status>),
    /// The server has gone, and every call gives ENOTCONN.
    Dead,
    Hung,
    /// Mounted without `--allow-other` by another user, or by this user under another group.
    Private,
}

#[derive(Debug, thiserror::Error)]
#[error("this uid has the status of the mount on {0} open too many times; end the processes that hold it")]
pub struct TooManyReaders(MountPoint);

/// The right to mount or unmount, until it is dropped.
pub struct MountLock(Vec<File>);

impl MountPoint {
    pub fn new(path: &Path) -> Result<Self> {
        sys::files::resolve(path).map(Self).with_context(|| format!("cannot resolve {}", path.display()))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The providerfs mount on top of this directory.
    pub fn entry(&self) -> Result<Option<MountEntry>> {
        let table: Vec<MountEntry> = sys::mounts::table().context("cannot read the mount table; is /proc mounted?")?;
        let top: Option<MountEntry> = table.into_iter().rfind(|entry| entry.point == self.0);
        Ok(top.filter(|entry| entry.is_providerfs()))
    }

    pub fn state(&self) -> Result<State> {
        self.state_within(ANSWER_TIMEOUT)
    }

    pub fn state_within(&self, timeout: Duration) -> Result<State> {
        if self.entry()?.is_none() {
            return Ok(State::Unmounted);
        }
        // Have the server notice now if its store has gone. Wait only briefly: a stalled disk must not fail the probe.
        let path: PathBuf = self.0.join(REFRESH_FILE);
        live_mount::within(REFRESH_TIMEOUT.min(timeout), move || path.exists());
        self.state_as_shown(timeout)
    }

    /// Like [`Self::state_within`], but skips the mount table and the refresh.
    pub fn state_as_shown(&self, timeout: Duration) -> Result<State> {
        // The status file is never cached, unlike the directory's attributes. The read may never return.
        let path: PathBuf = self.0.clone();
        let error: io::Error = match live_mount::within(timeout, move || live_mount::read_status(&path)) {
            Some(Ok(bytes)) => {
                return Ok(State::Serving(serde_json::from_slice(&bytes).context("cannot read the mount's status")?));
            }
            Some(Err(error)) => error,
            None => return Ok(State::Hung),
        };
        match error.raw_os_error() {
            Some(libc::ENOTCONN | libc::ECONNABORTED | libc::ECONNREFUSED) => Ok(State::Dead),
            Some(libc::EACCES) => Ok(State::Private),
            Some(libc::EMFILE) => Err(TooManyReaders(self.clone()).into()),
            // The mount has just been unmounted, or is hidden under a mount on a directory above.
            Some(libc::ENOENT) => Ok(State::Unmounted),
            _ => Err(anyhow!("cannot read the status of the mount on {self}: {error}")),
        }
    }

    /// Whether the mount with this device number is on top here.
    pub fn has(&self, device: &str) -> bool {
        self.entry().ok().flatten().is_some_and(|entry| entry.device == device)
    }

    /// Detaches the mount with this device number, and never somebody else's later one. Being lazy, it
    /// cannot fail on a busy mount. Returns whether that mount was there.
    pub fn detach(&self, device: &str) -> bool {
        let is_there: bool = self.has(device);
        if is_there && let Err(error) = sys::mounts::unmount(&self.0, true) {
            tracing::error!("cannot unmount {self}: {error}");
        }
        is_there
    }

    /// Detaches the mount if it is dead. Returns the state that is left.
    pub fn clear_dead(&self) -> Result<State> {
        loop {
            match self.state()? {
                State::Dead => sys::mounts::unmount(&self.0, true).with_context(|| {
                    format!("cannot detach the dead mount on {self}; as root, run `umount -l` on it")
                })?,
                state => return Ok(state),
            }
        }
    }

    /// Takes the lock for mounting or unmounting here. The lock is on the parent directory, the one thing that all such
    /// processes share whatever their store, and that a mount does not change.
    ///
    /// Anybody who can read that directory can lock it, so this waits only for a providerfs of this user or of root.
    /// Otherwise it goes on unlocked, which only risks a race.
    pub fn lock(&self) -> Result<MountLock> {
        let Some(parent) = self.0.parent().and_then(|parent| File::open(parent).ok()) else {
            return Ok(MountLock(Vec::new()));
        };
        let is_ours = |holder: &Process| {
            holder.uid().is_some_and(|uid| [0, sys::user::uid()].contains(&uid)) && holder.is_this_program()
        };
        let (start, mut strangers): (Instant, u32) = (Instant::now(), 0);
        // Look three times, because one look may fall between two holders.
        while strangers < 3 {
            match sys::files::lock_within(&parent, LOOK_EVERY, || {}) {
                Err(error) if error.kind() == io::ErrorKind::TimedOut => {}
                _ => return Ok(MountLock(vec![parent])),
            }
            strangers = if sys::process::flock_holders(&parent).iter().any(is_ours) { 0 } else { strangers + 1 };
            ensure!(
                start.elapsed() < LOCK_TIMEOUT,
                "the parent directory of {self} stayed locked; end the providerfs that holds it"
            );
        }
        Ok(MountLock(Vec::new()))
    }

    /// Like [`Self::lock`], plus a lock that only the store's owner can take, so other users cannot cause a race.
    pub fn lock_with(&self, store: &Store) -> Result<MountLock> {
        let announce = || tracing::info!("waiting for another process that is mounting this store");
        let store_lock: File = store.lock_mounts(LOCK_TIMEOUT, announce)?;
        let MountLock(mut files) = self.lock()?;
        files.push(store_lock);
        Ok(MountLock(files))
    }

    /// Why the mount is unusable in this state, and the remedy. `None` if it is healthy.
    pub fn problem(&self, state: &State) -> Option<String> {
        let word: String = crate::text::shell_path(&self.0);
        Some(match state {
            State::Serving(status) => format!("the mount on {self} cannot serve: {}", status.store_problem.as_ref()?),
            State::Unmounted => format!("providerfs is not mounted on {self}; run `providerfs mount {word}`"),
            State::Dead => format!("the mount on {self} is dead: its server has gone; run `providerfs mount {word}`"),
            State::Hung => format!(
                "the mount on {self} does not answer; resume its server if that is stopped, wait for its service to start one, \
                 or run `providerfs unmount --lazy {word}` and mount again"
            ),
            State::Private => live_mount::why_private(&self.0).unwrap_or_else(|| {
                format!(
                    "the mount on {self} keeps this process out; mount with --allow-other, or use another directory"
                )
            }),
        })
    }
}

impl fmt::Display for MountPoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.display().fmt(formatter)
    }
}
