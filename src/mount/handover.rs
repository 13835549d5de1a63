//! All that keeps a mount alive and lets a new server carry it on: some open files, and the [`MountParams`].
//!
//! A supervisor gives the handover to each of its servers. The supervisor, `hold` and systemd also offer it to whoever
//! takes the mount over. While any process has it, the death of the others only makes requests wait.

pub mod offers;
mod params;
mod server_lock;

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use anyhow::{Context, Result};

use super::MountPoint;
use crate::store::Store;
use crate::sys::passing;
use crate::{fs, sys};

pub use params::{MountParams, VERSION};
pub use server_lock::ServerLock;

/// Asks a supervisor or a server to end without unmounting, because another process holds the connection.
pub const LEAVE_SIGNAL: i32 = libc::SIGUSR2;
/// The exit status of a server that has left the mount to a successor.
pub const MADE_WAY: u8 = 75;

/// The files' names in systemd's descriptor store, in the order of sending. The first file holds the [`MountParams`].
const NAMES: [&str; 5] = ["terms", "device", "journal", "leases", "underneath"];

pub struct Handover {
    pub params: MountParams,
    /// `/dev/fuse`.
    pub device: File,
    pub journal: File,
    /// The open file on which the servers hold their leases.
    pub leases: File,
    /// The directory that the mount hides.
    pub underneath: Option<File>,
}

impl Handover {
    fn with_files<T>(&self, pass: impl FnOnce(&[&File]) -> io::Result<T>) -> io::Result<T> {
        let mut params: File = sys::daemon::memory_file()?;
        params.write_all(&serde_json::to_vec(&self.params)?)?;
        let files = [&params, &self.device, &self.journal, &self.leases].into_iter().chain(&self.underneath);
        pass(&files.collect::<Vec<&File>>())
    }

    fn from_files(files: impl IntoIterator<Item = File>) -> Result<Self> {
        let mut files = files.into_iter();
        let mut next = || files.next().context("the handover is incomplete");
        let params: MountParams = MountParams::parse(&std::fs::read(sys::daemon::path_of(&next()?))?)?;
        Ok(Self { params, device: next()?, journal: next()?, leases: next()?, underneath: next().ok() })
    }

    pub fn with_leases(&self, leases: File) -> io::Result<Self> {
        let (device, journal) = (self.device.try_clone()?, self.journal.try_clone()?);
        let underneath: Option<File> = self.underneath.as_ref().map(File::try_clone).transpose()?;
        Ok(Self { params: self.params.clone(), device, journal, leases, underneath })
    }

    pub fn send(&self, socket: &UnixStream) -> io::Result<()> {
        self.with_files(|files| passing::send_files(socket, files))
    }

    pub fn receive(socket: impl AsFd) -> Result<Self> {
        Self::from_files(passing::receive_files(socket).context("cannot receive the mount's connection")?)
    }

    /// Returns a standard input from which a child can [`Self::receive`] this handover.
    pub fn for_child(&self) -> io::Result<Stdio> {
        let (ours, theirs): (UnixStream, UnixStream) = UnixStream::pair()?;
        self.send(&ours).map(|()| OwnedFd::from(theirs).into())
    }

    pub fn store_in_systemd(&self) -> io::Result<()> {
        self.with_files(|files| {
            // Replace only the files that can change. systemd ignores duplicates, so it never drops the connection.
            passing::remove_from_systemd("terms");
            passing::remove_from_systemd("leases");
            NAMES.iter().zip(files).for_each(|(name, file)| passing::store_in_systemd(name, file));
            Ok(())
        })
    }

    pub fn remove_from_systemd() {
        NAMES.into_iter().for_each(passing::remove_from_systemd);
    }

    /// `None` unless systemd has kept some files for this process.
    pub fn take_from_systemd() -> Option<Result<Self>> {
        let mut files = passing::take_from_systemd();
        (!files.is_empty()).then(|| Self::from_files(NAMES.into_iter().map_while(|name| files.remove(name))))
    }

    /// Unmounts lazily, unless another mount has taken this one's place. Returns whether this one was still mounted.
    pub fn detach(&self) -> bool {
        let was_there: bool =
            MountPoint::new(&self.params.mountpoint).is_ok_and(|point| point.detach(&self.params.device));
        if was_there {
            self.note_cut_installs();
        }
        was_there
    }

    /// Records the unfinished installs in the store. Call it once the mount is detached: a client may write the rest of
    /// its package underneath, and the next mount must not adopt that as complete.
    pub fn note_cut_installs(&self) {
        let (MountParams { store, mountpoint, .. }, cut) = (&self.params, fs::unfinished_installs(&self.journal));
        if cut.is_empty() || Store::id_at(store).is_none() {
            return;
        }
        let record = |store: Store| {
            store.record_cut_installs(mountpoint, &store.cut_installs(mountpoint).into_iter().chain(cut).collect())
        };
        if let Err(error) = Store::open(store).and_then(record) {
            tracing::warn!("the next mount may adopt part of a package, until an install heals it: {error}");
        }
    }

    /// Whether the kernel has closed the connection, as it does after an unmount.
    pub fn has_ended(&self) -> bool {
        sys::fuse::has_ended(&self.device)
    }

    /// Whether any process but this one answers the kernel.
    pub fn is_served(&self) -> bool {
        server_lock::is_served(&self.journal)
    }

    /// Whether a server has the server lock or is waiting for it.
    pub fn is_claimed(&self) -> bool {
        server_lock::is_claimed(&self.journal)
    }
}
