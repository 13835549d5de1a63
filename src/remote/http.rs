//! HTTP requests: time limits, retries, redirects, and who is shown which credentials.

use std::io::{self, Read};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use base64::Engine as _;
use percent_encoding::percent_decode_str;
use serde::de::DeserializeOwned;
use ureq::http::Response;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body};
use url::Url;

use super::error::{RemoteError, shown};
use super::proxy;
use crate::address::Host;
use crate::config::{Config, Credentials, Secret};
use crate::text;

const MAX_REDIRECTS: usize = 10;
const LONGEST_PAUSE: u64 = 30;

static AGENT: LazyLock<Agent> = LazyLock::new(|| {
    let roots = rustls_native_certs::load_native_certs();
    roots.errors.iter().for_each(|error| tracing::warn!("some trusted certificates were not loaded: {error}"));
    let roots = roots.certs.iter().map(|root| Certificate::from_der(root).to_owned());
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::Specific(Arc::new(roots.collect())))
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
    // Redirects are followed here, so that each step gets its own proxy and credentials.
    let config = Agent::config_builder().tls_config(tls.build()).http_status_as_error(false).max_redirects(0);
    config.user_agent(concat!("providerfs/", env!("CARGO_PKG_VERSION"))).build().into()
});

/// An `Authorization` header, and the one origin that may see it.
#[derive(Clone)]
pub struct Access {
    origin: url::Origin,
    header: Option<Secret>,
    /// What to do if it is not enough.
    remedy: String,
}

impl Access {
    /// Without a header, the URL's own login is used.
    pub fn new(url: &Url, header: Option<Secret>, remedy: String) -> Self {
        Self { origin: url.origin(), header: header.or_else(|| login_in(url).map(basic)), remedy }
    }

    pub fn none(url: &Url) -> Self {
        Self::new(url, None, "ask whoever runs it: the clients send no token for this file".to_owned())
    }

    /// The token of `host`, for requests to the origin of `url`.
    pub fn token(credentials: &Credentials, host: &Host, url: &Url) -> Result<Self, RemoteError> {
        let token: Option<Secret> = credentials.token(host).map_err(RemoteError::Other)?;
        let variable: String = Credentials::variable_for(host);
        let remedy: String = match token {
            Some(_) => {
                format!("the token for {host} was refused: renew it with `terraform login {host}` or in {variable}")
            }
            None => format!("there is no token for {host}: run `terraform login {host}`, or set {variable}"),
        };
        Ok(Self::new(url, token.map(|token| Secret::new(&format!("Bearer {}", token.reveal()))), remedy))
    }

    /// The token of the URL's own host, if the connection is private.
    pub fn own_token(credentials: &Credentials, url: &Url) -> Result<Self, RemoteError> {
        match Host::from_ascii(&authority(url)) {
            Ok(host) if url.scheme() == "https" => Self::token(credentials, &host, url),
            _ => Ok(Self::none(url)),
        }
    }

    pub fn or_else(self, remedy: String) -> Self {
        if self.header.is_some() { self } else { Self { remedy, ..self } }
    }
}

/// `user:password`.
pub fn login_in(url: &Url) -> Option<Secret> {
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let login = || Secret::new(&format!("{}:{}", decode(url.username()), decode(url.password().unwrap_or_default())));
    (!url.username().is_empty()).then(login)
}

pub fn basic(login: Secret) -> Secret {
    Secret::new(&format!("Basic {}", base64::engine::general_purpose::STANDARD.encode(login.reveal())))
}

/// `HOST[:PORT]`.
pub fn authority(url: &Url) -> String {
    url[url::Position::BeforeHost..url::Position::AfterPort].to_owned()
}

/// Resolves a reference that the document at `base` holds.
pub fn resolve(base: &Url, reference: &str) -> Result<Url, RemoteError> {
    let url: Option<Url> = base.join(reference).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| RemoteError::reply(base, "it points to something that is no HTTP or HTTPS URL"))
}

/// A whole reply, with the URL that gave it after redirects.
pub struct Document {
    pub url: Url,
    pub bytes: Vec<u8>,
    media_type: String,
}

impl Document {
    pub fn json<T: DeserializeOwned>(&self) -> Result<T, RemoteError> {
        // The parser's own message can quote the reply, which can echo a token.
        serde_json::from_slice(&self.bytes).map_err(|error| {
            let what: &str =
                if error.is_data() { "it lacks a field or has one of the wrong type" } else { "it is not JSON" };
            RemoteError::reply(&self.url, format!("{what} (line {}, column {})", error.line(), error.column()))
        })
    }

    /// For the replies whose media type the clients check.
    pub fn declared_json<T: DeserializeOwned>(&self) -> Result<T, RemoteError> {
        if !self.media_type.eq_ignore_ascii_case("application/json") {
            return Err(RemoteError::reply(
                &self.url,
                format!("its type is {:?}, not application/json", self.media_type),
            ));
        }
        self.json()
    }
}

pub fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

#[derive(Clone, Copy)]
pub struct Http {
    pub(super) retries: u32,
    /// The longest silence.
    pub(super) patience: Duration,
    /// The longest that one reply may take, however steadily it arrives.
    pub(super) deadline: Option<Duration>,
}

impl Http {
    pub fn new(config: &Config) -> Self {
        let patience: Duration = Duration::from_secs(config.timeout_seconds.unwrap_or(10).into());
        Self { retries: config.retries.unwrap_or(3), patience, deadline: Some(patience * 6) }
    }

    /// 404 gives `None`.
    pub(super) fn get(&self, url: &Url, access: &Access, limit: u64) -> Result<Option<Document>, RemoteError> {
        let attempt = || -> Result<Document, RemoteError> {
            let (url, response) = self.open(url, access, &[])?;
            let media_type: String = response.body().mime_type().unwrap_or_default().trim().to_owned();
            let mut bytes: Vec<u8> = Vec::new();
            let read = response.into_body().into_reader().take(limit + 1).read_to_end(&mut bytes);
            if read.map_err(|error| self.explain(&url, error.into()))? as u64 > limit {
                return Err(RemoteError::reply(&url, format!("it is larger than the limit of {}", text::size(limit))));
            }
            Ok(Document { url, bytes, media_type })
        };
        let mut failures: u32 = 0;
        loop {
            match attempt() {
                Ok(document) => return Ok(Some(document)),
                Err(RemoteError::Status { status: 404, .. }) => return Ok(None),
                Err(error) => self.pause_after(error, &mut failures)?,
            }
        }
    }

    /// For what must exist.
    pub(super) fn require(&self, url: &Url, access: &Access, limit: u64) -> Result<Document, RemoteError> {
        self.get(url, access, limit)?.ok_or_else(|| RemoteError::Status {
            url: shown(url),
            status: 404,
            retry_after: None,
        })
    }

    /// Waits before the next attempt, or returns the error if there is to be none.
    pub(super) fn pause_after(&self, error: RemoteError, failures: &mut u32) -> Result<(), RemoteError> {
        if !error.is_transient() || *failures >= self.retries {
            return Err(error);
        }
        let seconds: u64 = match error {
            RemoteError::Status { retry_after: Some(seconds), .. } => seconds,
            _ => 1 << (*failures).min(5),
        };
        *failures += 1;
        let message: String = error.to_string();
        let cause: &str = message.rsplit_once("; ").map_or(&message, |(cause, _remedy)| cause);
        tracing::warn!("{cause}; trying again in {}s", seconds.min(LONGEST_PAUSE));
        std::thread::sleep(Duration::from_secs(seconds.min(LONGEST_PAUSE)));
        Ok(())
    }

    /// One attempt, up to the headers of a successful reply.
    pub(super) fn open(
        &self,
        first: &Url,
        access: &Access,
        headers: &[(&str, String)],
    ) -> Result<(Url, Response<Body>), RemoteError> {
        let mut url: Url = first.clone();
        for _ in 0..=MAX_REDIRECTS {
            let response: Response<Body> = self.send(&url, access, headers)?;
            let status: u16 = response.status().as_u16();
            match (status, header(&response, "location")) {
                (200 | 206, _) => return Ok((url, response)),
                (301..=303 | 307 | 308, Some(location)) => {
                    let next: Url = resolve(&url, location)?;
                    if url.scheme() == "https" && next.scheme() != "https" {
                        return Err(RemoteError::reply(&url, "it redirects from HTTPS to plain HTTP"));
                    }
                    url = next;
                }
                (401 | 403, _) => {
                    let remedy: String = match url.origin() == access.origin {
                        true => access.remedy.clone(),
                        false => {
                            format!("{} redirected there, and its credentials go to no other host", authority(first))
                        }
                    };
                    return Err(RemoteError::Denied { url: shown(&url), status, remedy });
                }
                _ => {
                    let retry_after: Option<u64> =
                        header(&response, "retry-after").and_then(|seconds| seconds.parse().ok());
                    return Err(RemoteError::Status { url: shown(&url), status, retry_after });
                }
            }
        }
        Err(RemoteError::reply(first, format!("it redirects more than {MAX_REDIRECTS} times")))
    }

    fn send(&self, url: &Url, access: &Access, headers: &[(&str, String)]) -> Result<Response<Body>, RemoteError> {
        let query: String = url.query().map(|query| format!("?{query}")).unwrap_or_default();
        let mut request = AGENT.get(shown(url) + &query);
        if let Some(header) = access.header.as_ref().filter(|_| url.origin() == access.origin) {
            request = request.header("Authorization", header.reveal());
        }
        for (name, value) in headers {
            request = request.header(*name, value);
        }
        tracing::debug!("GET {}", shown(url));
        let patience: Option<Duration> = Some(self.patience);
        let request = request.config().proxy(proxy::for_url(url)?).timeout_global(self.deadline);
        let request = request.timeout_resolve(patience).timeout_connect(patience).timeout_recv_response(patience);
        request
            .timeout_per_read(patience)
            .timeout_per_write(patience)
            .build()
            .call()
            .map_err(|error| self.explain(url, error))
    }

    pub(super) fn explain(&self, url: &Url, error: ureq::Error) -> RemoteError {
        let tls: Option<&rustls::Error> = match &error {
            ureq::Error::Rustls(error) => Some(error),
            ureq::Error::Io(error) => error.get_ref().and_then(|inner| inner.downcast_ref()),
            _ => None,
        };
        if let Some(rustls::Error::InvalidCertificate(cause)) = tls {
            return RemoteError::Certificate { url: shown(url), cause: cause.to_string() };
        }
        let cause: String = match error {
            ureq::Error::Timeout(_) => {
                return RemoteError::Stalled { url: shown(url), seconds: self.patience.as_secs() };
            }
            ureq::Error::Http(_) | ureq::Error::BadUri(_) => {
                return RemoteError::Other(format!(
                    "cannot ask for {}: the URL or its token has a character that HTTP forbids",
                    shown(url)
                ));
            }
            ureq::Error::Io(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                "the connection was cut".to_owned()
            }
            ureq::Error::Io(error) => error.to_string(),
            other => other.to_string(),
        };
        RemoteError::Connection { url: shown(url), cause }
    }
}
