//! The bridge to the kernel. The supervisor holds the [`Connection`], and lends it to one server at a time.

mod adapter;
mod connection;
mod link;
mod pinner;
mod replies;

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use fuser::{Config, SessionACL};

use crate::fs::Fs;
use crate::sys;
use adapter::Adapter;

pub use connection::{Connection, InitParams, Options};
pub use link::Link;
pub use pinner::Pinner;

/// The server's end of the connection. It answers nothing until [`Session::serve`] is called.
pub struct Session {
    inner: fuser::Session<Adapter>,
    /// Counts lookups, to tell whether anybody still uses a detached mount.
    pub lookups: Arc<AtomicU64>,
}

impl Session {
    /// Joins a connection that is initialised already. `fuser` starts every session by reading `FUSE_INIT`, which the
    /// kernel sends only once. So it is given a socket with a copy of that request, and its descriptor is then
    /// pointed at the device.
    pub fn join(fs: Fs, device: File, params: &InitParams) -> io::Result<Self> {
        let (kernel, socket) = UnixDatagram::pair()?;
        kernel.send(&params.init_request())?;
        let mut config = Config::default();
        config.n_threads = Some(std::thread::available_parallelism().map_or(4, |cores| (2 * cores.get()).clamp(4, 12)));
        let lookups: Arc<AtomicU64> = Arc::default();
        let adapter = Adapter { fs, lookups: Arc::clone(&lookups) };
        // The kernel keeps other users out by itself.
        let inner = fuser::Session::from_fd(adapter, socket.into(), SessionACL::All, config)?;
        sys::fuse::redirect(inner.as_fd(), device)?;
        Ok(Self { inner, lookups })
    }

    /// Answers requests until the connection ends.
    pub fn serve(self) -> io::Result<()> {
        self.inner.run()
    }
}
