//! Which server answers the kernel. One at a time may, and they settle that by locks on three bytes of the journal.
//!
//! A lock ends with its holder, and every process that has the journal sees it, in whichever container. So a new server can load
//! while the old one serves, whoever has started either.

use std::fs::File;
use std::io;
use std::time::{Duration, Instant};

use crate::sys;
use crate::sys::files::{ByteLock, byte_is_locked, lock_byte};

/// A server has loaded, and the one that has the server lock should make way.
const WAITING: i64 = 0;
const OWNING: i64 = 1;
/// The server that has the server lock has resumed from the journal.
const SERVING: i64 = 2;

/// This server's own open file of the journal.
pub struct ServerLock(File);

impl ServerLock {
    /// Waits until the last server has ended.
    pub fn take(journal: &File, timeout: Duration) -> io::Result<Self> {
        let file: File = File::options().read(true).write(true).open(sys::daemon::path_of(journal))?;
        lock_byte(&file, WAITING, ByteLock::Shared)?;
        let start: Instant = Instant::now();
        while let Err(error) = lock_byte(&file, OWNING, ByteLock::Exclusive) {
            if error.kind() != io::ErrorKind::WouldBlock {
                return Err(error);
            }
            if start.elapsed() > timeout {
                return Err(io::Error::other("the last server has not made way; kill it if it is stopped"));
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        lock_byte(&file, WAITING, ByteLock::Unlocked).map(|()| Self(file))
    }

    pub fn announce_serving(&self) -> io::Result<()> {
        lock_byte(&self.0, SERVING, ByteLock::Exclusive)
    }

    pub fn is_wanted(&self) -> bool {
        is_locked(&self.0, WAITING)
    }
}

fn is_locked(journal: &File, byte: i64) -> bool {
    byte_is_locked(journal, byte).unwrap_or(false)
}

pub(super) fn is_served(journal: &File) -> bool {
    is_locked(journal, SERVING)
}

/// A server takes the server lock before it stops waiting, so this order misses none.
pub(super) fn is_claimed(journal: &File) -> bool {
    is_locked(journal, WAITING) || is_locked(journal, OWNING)
}
