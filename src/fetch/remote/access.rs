//! Who is shown which credentials.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use url::Url;

use super::error::RemoteError;
use super::urls::{authority, basic, bearer, login_in};
use crate::terraform::address::Host;
use crate::terraform::config::{Credentials, Secret};

/// Takes a server's `WWW-Authenticate` and the header that it has refused, and gives another header to try, if there is one.
pub type Answer = dyn Fn(&str, Option<&Secret>) -> Result<Option<Secret>, RemoteError> + Send + Sync;

/// An `Authorization` header, and the one origin that may see it.
#[derive(Clone)]
pub struct Access {
    origin: url::Origin,
    header: Arc<Mutex<Option<Secret>>>,
    /// An OCI repository's path, and how its challenges are answered.
    repository: Option<(String, Arc<Answer>)>,
    /// Whether a login of the user's is behind the header. An OCI registry also gives tokens to strangers.
    has_credentials: Arc<AtomicBool>,
    /// What to do if it is not enough.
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

    /// It sends nothing until the registry asks. `answer` sets the flag if it uses a login.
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

    /// The token of the URL's own host, if the connection is private.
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

    /// A repository's credentials do not go to another repository of the same registry.
    pub fn covers(&self, url: &Url) -> bool {
        let is_elsewhere = |own: &str| {
            // A repository's own paths, such as `blobs/DIGEST`, have two parts. A longer one is in a repository below it.
            let is_own: bool = url.path().strip_prefix(own).is_some_and(|rest| rest.matches('/').count() == 1);
            url.path().starts_with("/v2/") && !is_own
        };
        url.origin() == self.origin && !self.repository.as_ref().is_some_and(|(own, _)| is_elsewhere(own))
    }

    /// A URL that it has no header for may bring a login of its own, as a redirect's can.
    pub fn header_for(&self, url: &Url) -> Option<Secret> {
        self.covers(url).then(|| self.header.lock().clone()).flatten().or_else(|| Some(basic(&login_in(url)?)))
    }

    /// Returns whether there is another header to try.
    pub fn renew(&self, url: &Url, challenge: &str, refused: Option<&Secret>) -> Result<bool, RemoteError> {
        let Some((_, answer)) = self.repository.as_ref().filter(|_| self.covers(url)) else { return Ok(false) };
        let mut header = self.header.lock();
        // Otherwise another thread has renewed it meanwhile.
        if header.as_ref() == refused {
            *header = answer(challenge, refused)?;
        }
        Ok(header.is_some() && header.as_ref() != refused)
    }
}
