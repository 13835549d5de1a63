//! URLs as the clients treat them.

use base64::Engine as _;
use percent_encoding::percent_decode_str;
use url::Url;

use super::error::{RemoteError, origin};
use crate::terraform::config::Secret;

/// The URL's login as `user:password`, if it has one.
pub fn login_in(url: &Url) -> Option<Secret> {
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let login = || Secret::new(&format!("{}:{}", decode(url.username()), decode(url.password().unwrap_or_default())));
    (!url.username().is_empty() || url.password().is_some()).then(login)
}

pub fn basic(login: &Secret) -> Secret {
    Secret::new(&format!("Basic {}", base64::engine::general_purpose::STANDARD.encode(login.reveal())))
}

pub fn bearer(token: &Secret) -> Secret {
    Secret::new(&format!("Bearer {}", token.reveal()))
}

/// `HOST[:PORT]`.
pub fn authority(url: &Url) -> String {
    url[url::Position::BeforeHost..url::Position::AfterPort].to_owned()
}

/// Resolves a reference that the document at `base` holds.
///
/// `Url` encodes a `'` in a query, which can break a signed URL. It leaves one in a fragment alone, so the original
/// query is kept in the fragment, for [`as_sent`] to restore.
pub fn resolve(base: &Url, reference: &str) -> Result<Url, RemoteError> {
    let url: Option<Url> = base.join(reference).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let mut url: Url =
        url.ok_or_else(|| RemoteError::reply(base, "it points to something that is no HTTP or HTTPS URL"))?;
    let query: Option<&str> = reference.split('#').next().and_then(|rest| Some(rest.split_once('?')?.1));
    url.set_fragment(query.filter(|query| query.contains('\'')));
    Ok(url)
}

/// The URL to request: without its login, and with its query as it was written.
pub fn as_sent(url: &Url) -> String {
    let query: Option<&str> = url.query().map(|query| url.fragment().unwrap_or(query));
    origin(url) + url.path() + &query.map(|query| format!("?{query}")).unwrap_or_default()
}
