//! The server lock, which lets one server at a time answer the kernel. It consists of locks on three journal bytes.
//!
//! A lock ends with its holder, and is visible to every process that has the journal, in any container. So a new server
//! can load while the old one serves, whoever started either.

use std::fs::File;
use std::io;
use std::time::{Duration, Instant};

use crate::sys;
use crate::sys::files::{ByteLock, byte_is_locked, lock_byte};

/// Locked by a new server that has loaded, to ask the current one to make way.
const WAITING: i64 = 0;
const OWNING: i64 = 1;
/// Locked once the owner of the server lock has resumed from the journal.
const SERVING: i64 = 2;

/// Holds this server's own open file description of the journal, which owns the byte locks.
pub struct ServerLock(File);

impl ServerLock {
    /// Asks the current server to make way, and waits for its lock.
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

/// Whether a server has the lock or waits for it. It locks `OWNING` before it unlocks `WAITING`, hence this order.
pub(super) fn is_claimed(journal: &File) -> bool {
    is_locked(journal, WAITING) || is_locked(journal, OWNING)
}
