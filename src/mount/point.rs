//! A directory to mount on: what is mounted there, whether it answers, and the lock for changing that.

use std::fmt;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};

use crate::live_mount::REFRESH_FILE;
use crate::status::Status;
use crate::sys::mounts::MountEntry;
use crate::{live_mount, sys};

const REFRESH_TIMEOUT: Duration = Duration::from_millis(200);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
/// Long enough for another `mount` to import a large cache.
const LOCK_TIMEOUT: Duration = Duration::from_secs(900);

/// The path is absolute, and has no symlinks.
#[derive(Clone, Debug)]
pub struct MountPoint(PathBuf);

pub enum State {
    /// No providerfs is mounted there, though a volume or another filesystem may be.
    Unmounted,
    Serving(Box<Status>),
    /// Its server has gone, and every call gives ENOTCONN.
    Dead,
    Hung,
    /// Another user, or this one under another group, has mounted it without `--allow-other`.
    Private,
}

/// The right to mount or unmount, until it is dropped.
pub struct MountLock(Option<File>);

impl Drop for MountLock {
    /// Closing the file would not release the lock, because the pinner thread has its own copy of the descriptor.
    fn drop(&mut self) {
        if let Some(file) = &self.0 {
            let _ = file.unlock();
        }
    }
}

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
        // The server would notice by itself within moments that its store has gone. A stalled disk must not fail the probe.
        let path: PathBuf = self.0.join(REFRESH_FILE);
        live_mount::within(REFRESH_TIMEOUT.min(timeout), move || path.exists());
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
            // It was unmounted in between, or is hidden under a mount on a directory above.
            Some(libc::ENOENT) => Ok(State::Unmounted),
            _ => Err(anyhow!("cannot read the status of the mount on {self}: {error}")),
        }
    }

    /// Detaches the mount with this device number, and never somebody else's later one. Being lazy, it
    /// cannot fail on a busy mount. Returns whether that mount was there.
    pub fn detach(&self, device: &str) -> bool {
        let is_there: bool = self.entry().ok().flatten().is_some_and(|entry| entry.device == device);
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

    /// Waits for others that mount or unmount here. The lock is on the parent directory: it is the
    /// one thing that they share whatever their store, and that stays the same across a mount.
    pub fn lock(&self) -> Result<MountLock> {
        // A parent that cannot be read cannot be locked. Going on unlocked only risks a race.
        let Some(parent) = self.0.parent().and_then(|parent| File::open(parent).ok()) else {
            return Ok(MountLock(None));
        };
        let announce = || tracing::info!("waiting for another process that is mounting beside or on {self}");
        match sys::files::lock_within(&parent, LOCK_TIMEOUT, announce) {
            Err(error) if error.kind() == io::ErrorKind::TimedOut => {
                Err(anyhow!("the parent directory of {self} stayed locked; end the process that holds a flock on it"))
            }
            _ => Ok(MountLock(Some(parent))),
        }
    }

    /// Why the mount is of no use, and the remedy.
    pub fn problem(&self, state: &State) -> Option<String> {
        let word: String = crate::text::shell_path(&self.0);
        Some(match state {
            State::Serving(status) => format!("the mount on {self} cannot serve: {}", status.store_problem.as_ref()?),
            State::Unmounted => format!("providerfs is not mounted on {self}; run `providerfs mount {word}`"),
            State::Dead => format!("the mount on {self} is dead: its server has gone; run `providerfs mount {word}`"),
            State::Hung => format!(
                "the mount on {self} does not answer; resume its server if that is stopped, or run `providerfs unmount \
                 --lazy {word}` and mount again"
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
