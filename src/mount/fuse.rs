//! The bridge to the kernel. A supervisor makes a [`Connection`], and each of its servers joins it in a [`Session`].

mod adapter;
mod connection;
mod gate;
mod link;
mod pinner;
mod replies;

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;

use fuser::{Config, SessionACL};

use crate::fs::Fs;
use crate::sys;
use adapter::Adapter;

pub use connection::{Connection, InitParams, Options};
pub use gate::Gate;
pub use link::Link;
pub use pinner::Pinner;

/// The server's end of the connection. It answers nothing until [`Session::serve`] is called.
pub struct Session {
    inner: fuser::Session<Adapter>,
    pub gate: Arc<Gate>,
    /// Whether the requests that this server leaves unanswered will be sent to the next.
    pub can_resend: bool,
}

impl Session {
    /// Joins a connection that is initialised already. `fuser` starts every session by reading `FUSE_INIT`, which the
    /// kernel sends only once. So it is given a socket with a copy of that request, and its descriptor is then
    /// pointed at the device.
    ///
    /// The previous server must have ended. The kernel is told to resend the requests that it left unanswered. Before
    /// Linux 6.9, which cannot resend, each server reads a clone of the device, and closing that fails those requests.
    pub fn join(fs: Fs, device: &File, params: &InitParams) -> io::Result<Self> {
        let (kernel, socket) = UnixDatagram::pair()?;
        kernel.send(&params.init_request())?;
        let mut config = Config::default();
        let threads: usize = std::thread::available_parallelism().map_or(4, |cores| (2 * cores.get()).clamp(4, 12));
        config.n_threads = Some(threads);
        let gate: Arc<Gate> = Arc::new(Gate::new(threads));
        let adapter = Adapter { fs, gate: Arc::clone(&gate) };
        // The kernel keeps other users out by itself.
        let inner = fuser::Session::from_fd(adapter, socket.into(), SessionACL::All, config)?;
        let can_resend: bool = sys::fuse::resend(device).is_ok();
        let own: File = if can_resend { device.try_clone()? } else { sys::fuse::clone_device(device)? };
        sys::fuse::redirect(inner.as_fd(), own)?;
        Ok(Self { inner, gate, can_resend })
    }

    /// Answers requests until the connection ends.
    pub fn serve(self) -> io::Result<()> {
        self.inner.run()
    }
}
