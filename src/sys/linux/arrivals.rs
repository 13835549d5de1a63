//! Waiting for files to arrive in a directory, through inotify.

use std::ffi::OsString;
use std::io;
use std::path::Path;

use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, InotifyEvent};

pub struct Arrivals(Inotify);

impl Arrivals {
    pub fn watch(directory: &Path) -> io::Result<Self> {
        let inotify: Inotify = Inotify::init(InitFlags::IN_CLOEXEC)?;
        let arrival: AddWatchFlags = AddWatchFlags::IN_CLOSE_WRITE | AddWatchFlags::IN_MOVED_TO;
        inotify.add_watch(directory, arrival | AddWatchFlags::IN_MOVE_SELF | AddWatchFlags::IN_ONLYDIR)?;
        Ok(Self(inotify))
    }

    /// Waits for files to be written and closed, or renamed into the directory, and returns their names. Returns `None`
    /// once the directory has gone or moved, or events have been lost.
    pub fn next(&self) -> io::Result<Option<Vec<OsString>>> {
        let events: Vec<InotifyEvent> = match self.0.read_events() {
            Err(Errno::EINTR) => Vec::new(),
            outcome => outcome?,
        };
        // Only those three events have no name.
        Ok(events.into_iter().map(|event| event.name).collect())
    }
}
