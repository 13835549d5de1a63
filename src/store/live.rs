//! The sockets in `mounts/`, on which the processes of live mounts listen.
//!
//! Each server has a *notify socket*. A connection to it carries no request: the mount catches up with `current` and
//! hangs up. Mounts also poll, in case a publisher dies before it connects.

use std::fs::File;
use std::io::{self, Read};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::identity::id_of;
use super::{Context, Store, StoreError, mount_key};
use crate::sys;
use crate::sys::daemon::short_path;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

/// All of a store's sockets of one kind. Each listening process has a socket of its own.
#[derive(Clone)]
pub struct Sockets {
    directory: PathBuf,
    /// The end of the file name of each socket of this kind.
    suffix: String,
}

pub struct Socket {
    listener: UnixListener,
    path: PathBuf,
    id: String,
    is_removed: AtomicBool,
}

impl Sockets {
    pub fn are_in_reach(store: &Path) -> bool {
        Self::notify_sockets(store).directory.read_dir().is_ok()
    }

    pub fn notify_sockets(store: &Path) -> Self {
        Self { directory: store.join("mounts"), suffix: ".sock".to_owned() }
    }

    /// The sockets of the processes that have `role` for one mount point.
    pub fn of_mount(store: &Path, mountpoint: &Path, role: &str) -> Self {
        // A socket's whole address must fit in 108 bytes, so only the key's hash is used.
        let key: String = mount_key(mountpoint);
        Self {
            suffix: format!("-{}.{role}", key.rsplit('-').next().unwrap_or_default()),
            ..Self::notify_sockets(store)
        }
    }

    pub fn listen(&self) -> Result<Socket, StoreError> {
        let bind = || -> io::Result<Socket> {
            let directory: File = File::open(&self.directory)?;
            // Bind under a temporary name: until it listens, a socket looks dead and `connect` would delete it.
            let name: String = format!("{}-{}", std::process::id(), jiff::Timestamp::now().as_nanosecond());
            let listener: UnixListener = UnixListener::bind(short_path(&directory, &name))?;
            let path: PathBuf = self.directory.join(format!("{name}{}", self.suffix));
            std::fs::rename(self.directory.join(name), &path)?;
            Ok(Socket { listener, id: id_of(&path.metadata()?), path, is_removed: AtomicBool::new(false) })
        };
        bind().context("listen in", &self.directory)
    }

    /// Connects to each socket in turn, and deletes those whose processes have died.
    pub fn connect(&self) -> impl Iterator<Item = UnixStream> {
        let entries = self.directory.read_dir().into_iter().flatten().flatten();
        entries.filter(|entry| entry.file_name().to_string_lossy().ends_with(&self.suffix)).filter_map(|entry| {
            let directory: File = File::open(&self.directory).ok()?;
            let outcome = UnixStream::connect(short_path(&directory, entry.file_name()));
            if outcome.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused) {
                let _ = std::fs::remove_file(entry.path());
            }
            outcome.ok().filter(|connection| connection.set_read_timeout(Some(ANSWER_TIMEOUT)).is_ok())
        })
    }
}

impl Socket {
    /// Runs `answer` for each connection, until the socket is removed.
    pub fn accept(&self, answer: impl Fn(UnixStream)) {
        for connection in self.listener.incoming() {
            match connection {
                Ok(connection) => answer(connection),
                Err(_) if self.is_removed.load(Ordering::Relaxed) => return,
                Err(_) => std::thread::sleep(Duration::from_millis(100)),
            }
        }
    }

    /// Whether the socket is still at its path. False once the store has been replaced or the socket deleted.
    pub fn is_in_place(&self) -> bool {
        self.path.metadata().is_ok_and(|socket| id_of(&socket) == self.id)
    }

    /// Deletes the socket, and makes [`Self::accept`] return.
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
    /// Takes the lock that lets one process at a time mount this store. Dropping the returned file releases it.
    pub fn lock_mounts(&self, timeout: Duration, announce: impl FnOnce()) -> Result<File, StoreError> {
        let path: PathBuf = self.root.join("mounts");
        let directory: File = File::open(&path).context("open", &path)?;
        sys::files::lock_within(&directory, timeout, announce).context("lock", &path).map(|()| directory)
    }

    /// Notifies each live mount, and waits until it shows the current generation or `ANSWER_TIMEOUT` has passed.
    pub fn notify_mounts(&self) {
        for mut connection in Sockets::notify_sockets(&self.root).connect() {
            if connection.read(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
                tracing::warn!("a mount of this store does not answer; it will show the change once it runs again");
            }
        }
    }
}
