//! Why a registry or a mirror gave no package. Every URL here has been through [`shown`].

use url::Url;

use crate::package::digest::Digest;

/// The scheme, the host and the port.
pub fn origin(url: &Url) -> String {
    url.origin().ascii_serialization()
}

/// Redacts a URL, whose path and query may be secret. Keeps the origin, and the last segment if that looks harmless.
pub fn shown(url: &Url) -> String {
    let name: &str = url.path().rsplit('/').next().unwrap_or_default();
    let is_plain: bool =
        name.len() <= "versions".len() || [".json", ".zip", ".sig", "SUMS"].iter().any(|end| name.ends_with(end));
    let gap: &str = if is_plain && url.path().matches('/').count() == 1 { "" } else { "/…" };
    format!("{}{gap}{}", origin(url), if is_plain { format!("/{name}") } else { String::new() })
}

/// Whether the status says that a later attempt may work.
pub fn is_transient_status(status: u16) -> bool {
    matches!(status, 408 | 429 | 500 | 502..)
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum RemoteError {
    #[error("cannot get {url}: {cause}; check the network and HTTPS_PROXY, and try again")]
    Connection { url: String, cause: String },
    #[error("{url} stalled for {seconds}s; try again, or raise TF_REGISTRY_CLIENT_TIMEOUT")]
    Stalled { url: String, seconds: u64 },
    #[error("cannot trust {url}: {cause}; if a private authority signed its certificate, name that in SSL_CERT_FILE")]
    Certificate { url: String, cause: String },
    #[error("{url} answered {status}; try again later, or ask whoever runs it")]
    /// `codes` are the error codes in an OCI registry's reply.
    Status { url: String, status: u16, retry_after: Option<u64>, codes: Vec<String> },
    #[error("{url} answered {status}; {remedy}")]
    Denied { url: String, status: u16, remedy: String },
    #[error("{url} gave a reply that cannot be used: {cause}; check the address, or ask whoever runs it")]
    Reply { url: String, cause: String },
    #[error("{0}; the package may have been tampered with, so tell whoever publishes it")]
    Unverified(String),
    #[error("{0}; let the client install this one")]
    Unsupported(String),
    /// `zip` is the digest in the registry's reply, which no checked signature backs.
    #[error(
        "the checksum file {url} is signed by the key {key}, whose kind is unsupported; let the client install this one"
    )]
    UnsupportedKey { url: String, key: String, zip: Digest },
    /// A whole message, with the cause and the remedy.
    #[error("{0}")]
    Other(String),
}

impl RemoteError {
    pub(super) fn reply(url: &Url, cause: impl ToString) -> Self {
        Self::Reply { url: shown(url), cause: cause.to_string() }
    }

    pub fn is_transient(&self) -> bool {
        match self {
            Self::Connection { .. } | Self::Stalled { .. } => true,
            Self::Status { status, .. } => is_transient_status(*status),
            _ => false,
        }
    }
}
