//! Telling live mounts that the store has changed.
//!
//! Each mount listens on a socket in `mounts/`. A connection carries no request: the mount catches
//! up with `current` and hangs up. Mounts also poll, for the publisher that dies before it rings.

use std::fs::File;
use std::io::{self, Read};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::identity::id_of;
use super::{Context, Store, StoreError};
use crate::sys::daemon::short_path;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Doorbell {
    listener: UnixListener,
    path: PathBuf,
    id: String,
    is_removed: AtomicBool,
}

impl Doorbell {
    /// Runs `catch_up` for each ring, until it is removed.
    pub fn answer(&self, catch_up: impl Fn()) {
        for connection in self.listener.incoming() {
            match connection {
                Ok(_open_until_done) => catch_up(),
                Err(_) if self.is_removed.load(Ordering::Relaxed) => return,
                Err(_) => std::thread::sleep(Duration::from_millis(100)),
            }
        }
    }

    /// It is not once the store has been replaced, or somebody has deleted the socket.
    pub fn is_in_place(&self) -> bool {
        self.path.metadata().is_ok_and(|socket| id_of(&socket) == self.id)
    }

    /// Also ends [`Self::answer`].
    pub fn remove(&self) {
        self.is_removed.store(true, Ordering::Relaxed);
        let _ = self
            .listener
            .try_clone()
            .map(|listener| UnixStream::from(OwnedFd::from(listener)).shutdown(Shutdown::Both));
        let _ = std::fs::remove_file(&self.path);
    }
}

impl Store {
    pub fn doorbell(&self) -> Result<Doorbell, StoreError> {
        let mounts: PathBuf = self.root.join("mounts");
        let bind = || -> io::Result<Doorbell> {
            let directory: File = File::open(&mounts)?;
            // A socket that is bound but not listening looks dead, so it gets its real name after.
            let name: String = format!("{}-{}", std::process::id(), jiff::Timestamp::now().as_nanosecond());
            let listener: UnixListener = UnixListener::bind(short_path(&directory, &name))?;
            let path: PathBuf = mounts.join(&name).with_extension("sock");
            std::fs::rename(mounts.join(name), &path)?;
            Ok(Doorbell { listener, id: id_of(&path.metadata()?), path, is_removed: AtomicBool::new(false) })
        };
        bind().context("listen in", &mounts)
    }

    /// Returns once every live mount shows the current generation, or has had time to.
    pub fn notify_mounts(&self) {
        let mounts: PathBuf = self.root.join("mounts");
        let (Ok(directory), Ok(entries)) = (File::open(&mounts), std::fs::read_dir(&mounts)) else {
            return;
        };
        for entry in entries.flatten().filter(|entry| entry.path().extension().is_some_and(|end| end == "sock")) {
            let ring = || -> io::Result<usize> {
                let mut connection: UnixStream = UnixStream::connect(short_path(&directory, entry.file_name()))?;
                connection.set_read_timeout(Some(ANSWER_TIMEOUT))?;
                connection.read(&mut [0])
            };
            match ring().map_err(|error| error.kind()) {
                Err(io::ErrorKind::ConnectionRefused) => drop(std::fs::remove_file(entry.path())),
                Err(io::ErrorKind::WouldBlock) => {
                    tracing::warn!("a mount of this store does not answer; it will show the change once it runs again");
                }
                _ => {}
            }
        }
    }
}
