//! Decides which credentials are sent to which server.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use url::Url;

use super::error::RemoteError;
use super::urls::{authority, basic, bearer, login_in};
use crate::terraform::address::Host;
use crate::terraform::config::{Credentials, Secret};

/// Given a `WWW-Authenticate` challenge and the refused header, returns another `Authorization` header to try, if any.
pub type Answer = dyn Fn(&str, Option<&Secret>) -> Result<Option<Secret>, RemoteError> + Send + Sync;

/// An `Authorization` header, and the one origin that may see it.
#[derive(Clone)]
pub struct Access {
    origin: url::Origin,
    header: Arc<Mutex<Option<Secret>>>,
    /// An OCI repository's path, and how its challenges are answered.
    repository: Option<(String, Arc<Answer>)>,
    /// Whether the header comes from the user's login. An OCI registry also gives out anonymous tokens.
    has_credentials: Arc<AtomicBool>,
    /// The advice to show if the server denies access.
    pub remedy: String,
}

impl Access {
    pub fn new(url: &Url, header: Option<Secret>, remedy: String) -> Self {
        let header: Option<Secret> = header.or_else(|| Some(basic(&login_in(url)?)));
        let has_credentials: Arc<AtomicBool> = Arc::new(header.is_some().into());
        Self { origin: url.origin(), header: Arc::new(Mutex::new(header)), repository: None, has_credentials, remedy }
    }

    pub fn none(url: &Url) -> Self {
        Self::new(url, None, "ask whoever runs it: the clients send no token for this file".to_owned())
    }

    /// Access to an OCI repository. Sends no header until challenged. `answer` sets `has_credentials` on using a login.
    pub fn to_repository(base: &Url, answer: Arc<Answer>, has_credentials: Arc<AtomicBool>, remedy: String) -> Self {
        Self { repository: Some((base.path().to_owned(), answer)), has_credentials, ..Self::new(base, None, remedy) }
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
        Ok(Self::new(url, token.as_ref().map(bearer), remedy))
    }

    /// The token of the URL's own host, if the URL is HTTPS.
    pub fn own_token(credentials: &Credentials, url: &Url) -> Result<Self, RemoteError> {
        match Host::from_ascii(&authority(url)) {
            Ok(host) if url.scheme() == "https" => Self::token(credentials, &host, url),
            _ => Ok(Self::none(url)),
        }
    }

    pub fn or_else(self, remedy: String) -> Self {
        if self.header.lock().is_some() { self } else { Self { remedy, ..self } }
    }

    pub fn has_credentials(&self) -> bool {
        self.has_credentials.load(Ordering::Relaxed)
    }

    pub fn is_to_repository(&self) -> bool {
        self.repository.is_some()
    }

    /// Whether the header may be sent to `url`: the origin must match and, for OCI, so must the repository.
    pub fn covers(&self, url: &Url) -> bool {
        let is_elsewhere = |own: &str| {
            // A repository's own paths, such as `blobs/DIGEST`, have two parts. A longer one is in a nested repository.
            let is_own: bool = url.path().strip_prefix(own).is_some_and(|rest| rest.matches('/').count() == 1);
            url.path().starts_with("/v2/") && !is_own
        };
        url.origin() == self.origin && !self.repository.as_ref().is_some_and(|(own, _)| is_elsewhere(own))
    }

    /// The `Authorization` header for `url`. Falls back to a login in the URL itself, as a redirect can have.
    pub fn header_for(&self, url: &Url) -> Option<Secret> {
        self.covers(url).then(|| self.header.lock().clone()).flatten().or_else(|| Some(basic(&login_in(url)?)))
    }

    /// Answers an OCI registry's challenge. Returns whether there is a new header to try.
    pub fn renew(&self, url: &Url, challenge: &str, refused: Option<&Secret>) -> Result<bool, RemoteError> {
        let Some((_, answer)) = self.repository.as_ref().filter(|_| self.covers(url)) else { return Ok(false) };
        let mut header = self.header.lock();
        // If the header is not the refused one, another thread has already renewed it.
        if header.as_ref() == refused {
            *header = answer(challenge, refused)?;
        }
        Ok(header.is_some() && header.as_ref() != refused)
    }
}
