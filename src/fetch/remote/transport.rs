//! Connectors for `ureq`. Its own take no custom certificate verifier, and cannot send a plain HTTP URL to a proxy.

use std::io::{Read, Write};
use std::sync::{Arc, LazyLock};

use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, StreamOwned};
use ureq::unversioned::resolver::DefaultResolver;
use ureq::unversioned::transport::{
    Buffers, ConnectProxyConnector, ConnectionDetails, Connector, Either, LazyBuffers, NextTimeout, SocksConnector,
    TcpConnector, Transport, TransportAdapter,
};
use ureq::{Agent, Error};

use super::trust;

/// Marks a request for a forward proxy. The prefix is stripped on sending, which leaves the whole URL as the target.
pub const FORWARD_PREFIX: &str = "/.providerfs-forward/";

pub static AGENT: LazyLock<Agent> = LazyLock::new(|| {
    // Redirects are followed by the caller, so that each step gets its own proxy and credentials.
    let config = Agent::config_builder().http_status_as_error(false).max_redirects(0).proxy(None);
    let config = config.user_agent(concat!("providerfs/", env!("CARGO_PKG_VERSION"))).build();
    let tunnels = ().chain(SocksConnector::default()).chain(ConnectProxyConnector::default());
    let connector = tunnels.chain(TcpConnector::default()).chain(TlsConnector).chain(ForwardingConnector);
    Agent::with_parts(config, connector, DefaultResolver::default())
});

static TLS: LazyLock<Result<Arc<ClientConfig>, rustls::Error>> = LazyLock::new(trust::tls_config);

#[derive(Debug)]
struct TlsConnector;

struct Tls {
    buffers: LazyBuffers,
    stream: StreamOwned<ClientConnection, TransportAdapter>,
}

impl<In: Transport> Connector<In> for TlsConnector {
    type Out = Either<In, Tls>;

    fn connect(&self, details: &ConnectionDetails, chained: Option<In>) -> Result<Option<Self::Out>, Error> {
        let Some(plain) = chained else { return Ok(None) };
        if !details.needs_tls() {
            return Ok(Some(Either::A(plain)));
        }
        let host: &str = details.uri.host().unwrap_or_default().trim_matches(['[', ']']);
        let name =
            ServerName::try_from(host.to_owned()).map_err(|_| Error::Tls("TLS does not allow that host name"))?;
        let mut connection: ClientConnection = ClientConnection::new(TLS.clone()?, name)?;
        let mut socket: TransportAdapter = TransportAdapter::new(plain.boxed(), Arc::clone(&details.current_time));
        socket.set_timeout(details.timeout);
        connection.complete_io(&mut socket)?;
        let buffers = LazyBuffers::new(details.config.input_buffer_size(), details.config.output_buffer_size());
        Ok(Some(Either::B(Tls { buffers, stream: StreamOwned::new(connection, socket) })))
    }
}

impl std::fmt::Debug for Tls {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Tls")
    }
}

impl Transport for Tls {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.buffers
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), Error> {
        self.stream.sock.set_timeout(timeout);
        self.stream.write_all(self.buffers.output().get(..amount).unwrap_or_default())?;
        Ok(self.stream.flush()?)
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, Error> {
        self.stream.sock.set_timeout(timeout);
        let length: usize = self.stream.read(self.buffers.input_append_buf())?;
        self.buffers.input_appended(length);
        Ok(length > 0)
    }

    fn is_open(&mut self) -> bool {
        self.stream.sock.get_mut().is_open()
    }

    fn is_tls(&self) -> bool {
        true
    }
}

#[derive(Debug)]
struct ForwardingConnector;

/// Takes [`FORWARD_PREFIX`] out of a request's first line.
#[derive(Debug)]
struct Forwarding<T>(T);

impl<In: Transport> Connector<In> for ForwardingConnector {
    type Out = Forwarding<In>;

    fn connect(&self, _: &ConnectionDetails, chained: Option<In>) -> Result<Option<Self::Out>, Error> {
        Ok(chained.map(Forwarding))
    }
}

impl<T: Transport> Transport for Forwarding<T> {
    fn buffers(&mut self) -> &mut dyn Buffers {
        self.0.buffers()
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), Error> {
        const METHOD: &[u8] = b"GET ";
        let output: &mut [u8] = self.0.buffers().output();
        let target: Option<&[u8]> = output.get(..amount).and_then(|line| line.strip_prefix(METHOD));
        if !target.is_some_and(|target| target.starts_with(FORWARD_PREFIX.as_bytes())) {
            return self.0.transmit_output(amount, timeout);
        }
        output.copy_within(METHOD.len() + FORWARD_PREFIX.len()..amount, METHOD.len());
        self.0.transmit_output(amount - FORWARD_PREFIX.len(), timeout)
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, Error> {
        self.0.await_input(timeout)
    }

    fn is_open(&mut self) -> bool {
        self.0.is_open()
    }

    fn is_tls(&self) -> bool {
        self.0.is_tls()
    }
}
