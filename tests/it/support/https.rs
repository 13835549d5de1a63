//! A small HTTPS server on loopback, trusted through `SSL_CERT_FILE`.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, Mutex};
use std::thread;
use std::time::Duration;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::Value;

/// Only the first resolves, unless a test arranges it.
pub const NAMES: [&str; 4] = ["localhost", "registry.terraform.io", "registry.opentofu.org", "my-own.example"];
/// The server's certificate has this name too, which no test resolves.
pub const BEHIND_PROXY: &str = "behind.example";

pub static TLS: LazyLock<Arc<ServerConfig>> = LazyLock::new(|| {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "test authority");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    super::write("/tmp/authority.pem", authority.pem());
    let key = KeyPair::generate().unwrap();
    let names: Vec<String> = NAMES.into_iter().chain([BEHIND_PROXY]).map(String::from).collect();
    let certificate = CertificateParams::new(names).unwrap().signed_by(&key, &authority).unwrap();
    tls_with(certificate.into(), PrivateKeyDer::Pkcs8(key.serialize_der().into()))
});

/// With the files `NAME.pem` and `NAME.key`.
pub fn tls_from(name: &str) -> Arc<ServerConfig> {
    let certificate = CertificateDer::from_pem_file(format!("{name}.pem")).unwrap();
    tls_with(certificate, PrivateKeyDer::from_pem_file(format!("{name}.key")).unwrap())
}

fn tls_with(certificate: CertificateDer<'static>, key: PrivateKeyDer<'static>) -> Arc<ServerConfig> {
    let builder = ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    Arc::new(builder.with_single_cert(vec![certificate], key).unwrap())
}

#[derive(Clone, Debug)]
pub struct Request {
    pub path: String,
    pub query: String,
    pub body: Vec<u8>,
    /// By names in lower case.
    pub headers: HashMap<String, String>,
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
    pub fault: Option<Fault>,
    pub takes_ranges: bool,
    /// Before the first byte.
    pub delay: Duration,
    /// The body is sent in pieces of so many bytes, with this pause after each.
    pub pace: Option<(u64, Duration)>,
    /// A request that fails this gets 401.
    pub guard: fn(&Request) -> bool,
}

/// What happens after so many bytes of the body.
#[derive(Clone, Copy)]
pub enum Fault {
    Cut(u64),
    Stall(u64),
}

impl Reply {
    pub fn status(status: u16) -> Self {
        Self { status, ..Self::bytes([]) }
    }

    pub fn bytes(bytes: impl AsRef<[u8]>) -> Self {
        Self {
            status: 200,
            headers: HashMap::new(),
            body: Body::Bytes(bytes.as_ref().into()),
            fault: None,
            takes_ranges: true,
            delay: Duration::ZERO,
            pace: None,
            guard: |_| true,
        }
    }

    pub fn file(path: PathBuf) -> Self {
        Self { body: Body::File(path), ..Self::bytes([]) }
    }

    pub fn json(value: &Value) -> Self {
        Self::bytes(value.to_string()).header("Content-Type", "application/json")
    }

    pub fn redirect(url: impl ToString) -> Self {
        Self::status(302).header("Location", url)
    }

    pub fn with(self, fault: Fault) -> Self {
        Self { fault: Some(fault), ..self }
    }

    pub fn only_if(self, guard: fn(&Request) -> bool) -> Self {
        Self { guard, ..self }
    }

    pub fn header(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.insert(name, value.to_string());
        self
    }
}

/// Serves until the test ends, in plain HTTP if there is no `tls`. Returns the port, which is any free one for 0.
pub fn serve(
    port: u16,
    tls: Option<Arc<ServerConfig>>,
    answer: impl Fn(&Request) -> Reply + Send + Sync + 'static,
) -> u16 {
    let answer = Arc::new(answer);
    let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            let (connection, answer) =
                (tls.clone().map(|tls| ServerConnection::new(tls).unwrap()), Arc::clone(&answer));
            socket.set_nodelay(true).unwrap();
            thread::spawn(move || match connection {
                Some(connection) => converse(StreamOwned::new(connection, socket), &*answer),
                None => converse(socket, &*answer),
            });
        }
    });
    port
}

fn converse(stream: impl Read + Write, answer: &dyn Fn(&Request) -> Reply) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    loop {
        let lines: Vec<String> =
            (&mut stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let Some(path) = lines.first().and_then(|line| line.split(' ').nth(1)) else { return Ok(()) };
        let headers = lines.iter().filter_map(|line| line.split_once(": "));
        let headers: HashMap<_, _> = headers.map(|(name, value)| (name.to_lowercase(), value.to_owned())).collect();
        let mut body = vec![0; headers.get("content-length").map_or(0, |length| length.parse().unwrap())];
        stream.read_exact(&mut body)?;
        let (path, query) = path.split_once('?').unwrap_or((path, ""));
        let request = Request { path: path.replace("%2B", "+"), query: query.to_owned(), body, headers };
        let mut reply = answer(&request);
        if !(reply.guard)(&request) {
            reply = Reply { headers: reply.headers, ..Reply::status(401) };
        }
        if reply.headers.get("ETag").is_some_and(|etag| request.headers.get("if-none-match") == Some(etag)) {
            reply = Reply { headers: reply.headers, ..Reply::status(304) };
        }
        thread::sleep(reply.delay);
        let (mut length, mut body): (u64, Box<dyn Read>) = match reply.body.clone() {
            Body::Bytes(bytes) => (bytes.len() as u64, Box::new(Cursor::new(bytes))),
            Body::File(path) => (path.metadata()?.len(), Box::new(File::open(path)?)),
        };
        if let Some(range) = request.headers.get("range").filter(|_| reply.takes_ranges && reply.status == 200) {
            let start: u64 = range.trim_start_matches("bytes=").trim_end_matches('-').parse().unwrap();
            reply = Reply { status: 206, ..reply }
                .header("Content-Range", format!("bytes {start}-{}/{length}", length - 1));
            length -= io::copy(&mut body.by_ref().take(start), &mut io::sink())?;
        }
        reply.headers.entry("Content-Length").or_insert(length.to_string());
        let headers: String = reply.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let out = stream.get_mut();
        out.write_all(format!("HTTP/1.1 {} -\r\n{headers}\r\n", reply.status).as_bytes())?;
        let length = if lines[0].starts_with("HEAD ") { 0 } else { length };
        let sent = reply.fault.map_or(length, |(Fault::Cut(bytes) | Fault::Stall(bytes))| bytes);
        let (mut body, (piece, pause)) =
            (BufReader::with_capacity(1 << 16, body.take(sent)), reply.pace.unwrap_or((u64::MAX, Duration::ZERO)));
        while io::copy(&mut body.by_ref().take(piece), out)? > 0 {
            out.flush()?;
            thread::sleep(pause);
        }
        out.flush()?;
        match reply.fault {
            Some(Fault::Cut(_)) => return Ok(()),
            Some(Fault::Stall(_)) => return io::copy(&mut stream, &mut io::sink()).map(drop),
            None => {}
        }
    }
}

/// A proxy that leads every tunnel to one port. Returns its own port, and the targets asked for.
pub fn proxy(to: u16) -> (u16, Arc<Mutex<Vec<String>>>) {
    let (listener, targets) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new(Vec::new())));
    let (port, noted) = (listener.local_addr().unwrap().port(), Arc::clone(&targets));
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let lines = BufReader::new(&client).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            noted.lock().unwrap().extend(lines.filter(|line| line.starts_with("CONNECT")));
            client.write_all(b"HTTP/1.1 200 -\r\n\r\n").unwrap();
            let server = TcpStream::connect(("127.0.0.1", to)).unwrap();
            for (mut from, mut to) in [(client.try_clone().unwrap(), server.try_clone().unwrap()), (server, client)] {
                thread::spawn(move || io::copy(&mut from, &mut to));
            }
        }
    });
    (port, targets)
}
