//! HTTP requests: timeouts, retries and redirects.

use std::io::{self, Read};
use std::time::Duration;

use rustls::AlertDescription;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::http::{HeaderMap, Response};
use ureq::{Body, RequestBuilder};
use url::Url;

use super::access::Access;
use super::error::{RemoteError, shown};
use super::proxy::{self, Route};
use super::transport::{AGENT, FORWARD_PREFIX};
use super::urls::{as_sent, authority, basic, login_in, resolve};
use crate::terraform::config::{Config, Secret};
use crate::terraform::go_json;
use crate::text;

const MAX_REDIRECTS: usize = 10;
/// The most challenges answered for one request. An OCI registry may refuse a stored token, and then a new one.
const MAX_CHALLENGES: usize = 2;
const MAX_ERROR_BODY: u64 = 8 << 10;
const LONGEST_PAUSE: u64 = 30;

/// A whole reply, with the URL that gave it after redirects.
pub struct Document {
    pub url: Url,
    pub bytes: Vec<u8>,
    pub media_type: String,
    pub headers: HeaderMap,
}

impl Document {
    /// Parses the body as Go would. The fields of `T` must have lowercase names.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T, RemoteError> {
        // Hide the parser's own message, which can quote the reply, and so echo a token.
        go_json::parse(&self.bytes).map_err(|error| match error.is_data() {
            true => RemoteError::reply(&self.url, "it lacks a field or has one of the wrong type"),
            false => RemoteError::reply(
                &self.url,
                format!("it is not JSON (line {}, column {})", error.line(), error.column()),
            ),
        })
    }

    /// Like [`Self::json`], but also checks the media type, as the clients do for some replies.
    pub fn declared_json<T: DeserializeOwned>(&self, media_type: &str) -> Result<T, RemoteError> {
        if !self.media_type.eq_ignore_ascii_case(media_type) {
            return Err(RemoteError::reply(&self.url, format!("its type is {:?}, not {media_type}", self.media_type)));
        }
        self.json()
    }
}

pub const JSON: &str = "application/json";

pub fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

#[derive(Clone, Copy)]
pub struct Http {
    pub(super) retries: u32,
    /// The longest that connecting may take.
    timeout: Duration,
    /// The longest that a server may then be silent.
    pub(super) silence: Duration,
    /// The longest that one reply may take, however steadily it arrives.
    deadline: Option<Duration>,
}

impl Http {
    pub fn new(config: &Config) -> Self {
        let timeout: Duration = Duration::from_secs(config.timeout_seconds.unwrap_or(10).into());
        Self { retries: config.retries.unwrap_or(3), timeout, silence: timeout, deadline: Some(timeout * 6) }
    }

    /// Triples the timeouts and drops the deadline, since a scanning or caching proxy can be slow to send a zip.
    pub(super) fn for_zips(self) -> Self {
        Self { timeout: self.timeout * 3, silence: self.silence * 3, deadline: None, ..self }
    }

    /// Like [`Self::require`], but returns `None` for a 404.
    pub(super) fn get(&self, url: &Url, access: &Access, limit: u64) -> Result<Option<Document>, RemoteError> {
        match self.require(url, access, &[], limit) {
            Err(RemoteError::Status { status: 404, .. }) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// Gets a whole document, retrying transient failures. A 404 is an error.
    pub(super) fn require(
        &self,
        url: &Url,
        access: &Access,
        headers: &[(&str, String)],
        limit: u64,
    ) -> Result<Document, RemoteError> {
        let mut failures: u32 = 0;
        loop {
            match self.open(url, access, headers).and_then(|(url, response)| self.read(url, response, limit)) {
                Ok(document) => return Ok(document),
                Err(error) => self.pause_after(error, &mut failures)?,
            }
        }
    }

    /// Posts a form. Follows no redirect, because the form holds a secret. `url` must be HTTPS.
    pub(super) fn post(
        &self,
        url: &Url,
        form: &[(&str, &str)],
        remedy: &str,
        limit: u64,
    ) -> Result<Document, RemoteError> {
        let request = self.limit(AGENT.post(as_sent(url)), proxy::route(url)?);
        let response: Response<Body> =
            request.send_form(form.iter().copied()).map_err(|error| self.explain(url, error))?;
        match response.status().as_u16() {
            200 => self.read(url.clone(), response, limit),
            status @ 400..=403 => Err(RemoteError::Denied { url: shown(url), status, remedy: remedy.to_owned() }),
            _ => Err(unsuccessful(url, response, false)),
        }
    }

    fn read(&self, url: Url, response: Response<Body>, limit: u64) -> Result<Document, RemoteError> {
        let (head, body) = response.into_parts();
        let (media_type, mut bytes): (String, Vec<u8>) =
            (body.mime_type().unwrap_or_default().trim().to_owned(), Vec::new());
        let read = body.into_reader().take(limit + 1).read_to_end(&mut bytes);
        if read.map_err(|error| self.explain(&url, error.into()))? as u64 > limit {
            return Err(RemoteError::reply(&url, format!("it is larger than the limit of {}", text::size(limit))));
        }
        Ok(Document { url, bytes, media_type, headers: head.headers })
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

    /// Makes one GET attempt, following redirects, and returns once a successful reply's headers have arrived.
    pub(super) fn open(
        &self,
        first: &Url,
        access: &Access,
        headers: &[(&str, String)],
    ) -> Result<(Url, Response<Body>), RemoteError> {
        let mut url: Url = first.clone();
        for _ in 0..=MAX_REDIRECTS {
            let response: Response<Body> = self.send_until_let_in(&url, access, headers)?;
            let status: u16 = response.status().as_u16();
            match (status, header(response.headers(), "location")) {
                (200 | 206, _) => return Ok((url, response)),
                (301..=303 | 307 | 308, Some(location)) => {
                    let next: Url = resolve(&url, location)?;
                    if url.scheme() == "https" && next.scheme() != "https" {
                        return Err(RemoteError::reply(&url, "it redirects from HTTPS to plain HTTP"));
                    }
                    url = next;
                }
                (401 | 403, _) => {
                    let remedy: String = match access.covers(&url) {
                        true => access.remedy.clone(),
                        false => format!(
                            "{} redirected there, and its credentials go to no other host or repository",
                            authority(first)
                        ),
                    };
                    return Err(RemoteError::Denied { url: shown(&url), status, remedy });
                }
                (407, _) => {
                    return Err(RemoteError::Denied {
                        url: shown(&url),
                        status,
                        remedy: proxy::LOGIN_REMEDY.to_owned(),
                    });
                }
                _ => return Err(unsuccessful(&url, response, access.is_to_repository())),
            }
        }
        Err(RemoteError::reply(first, format!("it redirects more than {MAX_REDIRECTS} times")))
    }

    fn send_until_let_in(
        &self,
        url: &Url,
        access: &Access,
        headers: &[(&str, String)],
    ) -> Result<Response<Body>, RemoteError> {
        for _ in 0..MAX_CHALLENGES {
            let sent: Option<Secret> = access.header_for(url);
            let response: Response<Body> = self.send(url, sent.as_ref(), headers)?;
            let challenges = response.headers().get_all("www-authenticate").iter().flat_map(|value| value.to_str());
            let challenge: String = challenges.collect::<Vec<&str>>().join(", ");
            if response.status() != 401 || !access.renew(url, &challenge, sent.as_ref())? {
                return Ok(response);
            }
        }
        self.send(url, access.header_for(url).as_ref(), headers)
    }

    fn send(
        &self,
        url: &Url,
        authorization: Option<&Secret>,
        headers: &[(&str, String)],
    ) -> Result<Response<Body>, RemoteError> {
        let route: Route = proxy::route(url)?;
        let mut request = match &route {
            Route::Forward(proxy) => {
                let target: String =
                    format!("{}://{}{FORWARD_PREFIX}{}", proxy.scheme(), authority(proxy), as_sent(url));
                let request = AGENT.get(target).header("Host", authority(url));
                login_in(proxy)
                    .iter()
                    .fold(request, |request, login| request.header("Proxy-Authorization", basic(login).reveal()))
            }
            Route::Direct | Route::Tunnel(_) => AGENT.get(as_sent(url)),
        };
        if let Some(authorization) = authorization {
            request = request.header("Authorization", authorization.reveal());
        }
        for (name, value) in headers {
            request = request.header(*name, value);
        }
        tracing::debug!("GET {}", shown(url));
        self.limit(request, route).call().map_err(|error| self.explain(url, error))
    }

    fn limit<B>(&self, request: RequestBuilder<B>, route: Route) -> RequestBuilder<B> {
        let tunnel: Option<ureq::Proxy> = if let Route::Tunnel(proxy) = route { Some(proxy) } else { None };
        let (timeout, silence) = (Some(self.timeout), Some(self.silence));
        let config = request.config().proxy(tunnel).timeout_global(self.deadline);
        let config = config.timeout_resolve(timeout).timeout_connect(timeout).timeout_per_write(timeout);
        config.timeout_recv_response(silence).timeout_per_read(silence).build()
    }

    pub(super) fn explain(&self, url: &Url, error: ureq::Error) -> RemoteError {
        let tls: Option<&rustls::Error> = match &error {
            ureq::Error::Rustls(error) => Some(error),
            ureq::Error::Io(error) => error.get_ref().and_then(|inner| inner.downcast_ref()),
            _ => None,
        };
        match tls {
            Some(rustls::Error::InvalidCertificate(cause)) => {
                return RemoteError::Certificate { url: shown(url), cause: cause.to_string() };
            }
            Some(
                rustls::Error::PeerIncompatible(_)
                | rustls::Error::AlertReceived(
                    AlertDescription::HandshakeFailure
                    | AlertDescription::InsufficientSecurity
                    | AlertDescription::ProtocolVersion,
                ),
            ) => {
                return RemoteError::Unsupported(format!(
                    "{} refuses TLS 1.3, and TLS 1.2 with GCM or ChaCha20, and other kinds such as CBC are unsupported",
                    authority(url)
                ));
            }
            _ => {}
        }
        if let Some(refusal) = proxy::refusal(url, &error) {
            return refusal;
        }
        let cause: String = match error {
            ureq::Error::Timeout(_) => {
                return RemoteError::Stalled { url: shown(url), seconds: self.silence.as_secs() };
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

/// The error for an unsuccessful reply. Reads the body only from an OCI registry, which puts error codes there.
fn unsuccessful(url: &Url, response: Response<Body>, is_oci: bool) -> RemoteError {
    #[derive(Default, Deserialize)]
    struct Errors {
        errors: Vec<Coded>,
    }
    #[derive(Deserialize)]
    struct Coded {
        code: String,
    }
    let retry_after: Option<u64> = header(response.headers(), "retry-after").and_then(|seconds| seconds.parse().ok());
    let (status, mut body): (u16, Vec<u8>) = (response.status().as_u16(), Vec::new());
    if is_oci {
        let _ = response.into_body().into_reader().take(MAX_ERROR_BODY).read_to_end(&mut body);
    }
    let Errors { errors } = go_json::parse(&body).unwrap_or_default();
    RemoteError::Status {
        url: shown(url),
        status,
        retry_after,
        codes: errors.into_iter().map(|error| error.code).collect(),
    }
}
