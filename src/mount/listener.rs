//! Listeners: a TCP port for readiness probes, and a socket in the store that is remade if the store is replaced.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyhow::{Context, Result};

use crate::store::{Socket, Sockets};

pub struct Listener {
    sockets: Sockets,
    answer: Arc<dyn Fn(UnixStream) + Send + Sync>,
    socket: Option<Arc<Socket>>,
}

pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    std::thread::Builder::new().name(name.to_owned()).spawn(work).map(drop).context("cannot start a thread")
}

/// Listens for a kubelet's TCP probe. No `accept` is needed, because the kernel completes the handshake.
pub fn open_ready_port(port: u16) -> Result<TcpListener> {
    let addresses: [SocketAddr; 2] = [(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()];
    TcpListener::bind(addresses.as_slice())
        .with_context(|| format!("cannot listen on port {port}; give --ready-port another"))
}

impl Listener {
    /// The listener has no socket until the first call of [`Self::renew`].
    pub fn new(sockets: Sockets, answer: impl Fn(UnixStream) + Send + Sync + 'static) -> Self {
        Self { sockets, answer: Arc::new(answer), socket: None }
    }

    /// Makes a socket unless the last one is still in its place.
    pub fn renew(&mut self) -> Result<()> {
        if self.socket.as_ref().is_some_and(|socket| socket.is_in_place()) {
            return Ok(());
        }
        let socket: Arc<Socket> = Arc::new(self.sockets.listen()?);
        let (accepted, answer) = (Arc::clone(&socket), Arc::clone(&self.answer));
        spawn("listener", move || accepted.accept(&*answer)).inspect_err(|_| socket.remove())?;
        if let Some(old) = self.socket.replace(socket) {
            old.remove();
        }
        Ok(())
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Some(socket) = &self.socket {
            socket.remove();
        }
    }
}
