//! A small HTTPS server on loopback, trusted through `SSL_CERT_FILE`.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};
use std::thread;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::PrivateKeyDer;
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::Value;

static TLS: LazyLock<Arc<ServerConfig>> = LazyLock::new(|| {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "test authority");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    super::write("/tmp/authority.pem", authority.pem());
    let key = KeyPair::generate().unwrap();
    let certificate = CertificateParams::new(["localhost".to_owned()]).unwrap().signed_by(&key, &authority).unwrap();
    let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
    Arc::new(ServerConfig::builder().with_no_client_auth().with_single_cert(vec![certificate.into()], key).unwrap())
});

#[derive(Clone, Debug)]
pub struct Request {
    pub path: String,
}

#[derive(Clone)]
pub enum Body {
    Bytes(Arc<[u8]>),
    File(PathBuf),
}

#[derive(Clone)]
pub struct Reply {
    pub status: u16,
    pub headers: HashMap<&'static str, String>,
    pub body: Body,
}

impl Reply {
    pub fn status(status: u16) -> Self {
        Self { status, ..Self::bytes([]) }
    }

    pub fn bytes(bytes: impl AsRef<[u8]>) -> Self {
        Self { status: 200, headers: HashMap::new(), body: Body::Bytes(bytes.as_ref().into()) }
    }

    pub fn file(path: PathBuf) -> Self {
        Self { body: Body::File(path), ..Self::bytes([]) }
    }

    pub fn json(value: &Value) -> Self {
        Self::bytes(value.to_string()).header("Content-Type", "application/json")
    }

    pub fn header(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.insert(name, value.to_string());
        self
    }
}

/// Serves until the test ends. Returns the port.
pub fn serve(answer: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> u16 {
    let (tls, answer) = (Arc::clone(&TLS), Arc::new(answer));
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            let (connection, answer) = (ServerConnection::new(Arc::clone(&tls)).unwrap(), Arc::clone(&answer));
            socket.set_nodelay(true).unwrap();
            thread::spawn(move || converse(StreamOwned::new(connection, socket), &*answer));
        }
    });
    port
}

fn converse(stream: StreamOwned<ServerConnection, TcpStream>, answer: &dyn Fn(&Request) -> Reply) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    loop {
        let lines: Vec<String> =
            (&mut stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let Some(path) = lines.first().and_then(|line| line.split(' ').nth(1)) else { return Ok(()) };
        let reply = answer(&Request { path: path.replace("%2B", "+") });
        let length = match &reply.body {
            Body::Bytes(bytes) => bytes.len() as u64,
            Body::File(path) => path.metadata()?.len(),
        };
        let headers: String = reply.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let out = stream.get_mut();
        out.write_all(format!("HTTP/1.1 {} -\r\nContent-Length: {length}\r\n{headers}\r\n", reply.status).as_bytes())?;
        match &reply.body {
            Body::Bytes(bytes) => out.write_all(bytes)?,
            Body::File(path) => drop(io::copy(&mut BufReader::with_capacity(1 << 16, File::open(path)?), out)?),
        }
        out.flush()?;
    }
}
