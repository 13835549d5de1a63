//! Downloads a zip, and resumes if the connection is cut.

use std::io::Read;
use std::time::{Duration, Instant};

use ureq::http::HeaderMap;
use url::Url;

use super::access::Access;
use super::http::{Http, header};
use super::urls::{authority, basic, login_in};
use super::{Offer, RemoteError};
use crate::package::MAX_ZIP_SIZE;
use crate::package::digest::{Digest, Hasher};
use crate::terraform::config::{self, Secret};
use crate::text;
use crate::text::progress::Progress;

/// An attempt that gets this many bytes further resets the count of failures.
const HEADWAY: u64 = 1 << 20;
/// The timeout multiplier for one attempt after a stall before the first byte. A pull-through mirror sends nothing
/// until it has fetched the whole zip.
const FILLING_FACTOR: u32 = 20;

/// Where the bytes of a zip go. An error is a message with the cause and the remedy.
pub trait Sink {
    /// Forgets what has been written.
    fn restart(&mut self) -> Result<(), String>;
    fn write(&mut self, bytes: &[u8]) -> Result<(), String>;
}

pub struct Download {
    pub(super) url: Url,
    pub(super) access: Access,
    /// The size from an OCI manifest. The download must match.
    pub(super) size: Option<u64>,
}

impl Download {
    /// A download from a registry or network mirror. Sends no token, only the login in the URL or in netrc.
    pub(super) fn at(url: Url) -> Self {
        let login: Option<Secret> = login_in(&url).or_else(|| config::netrc_login(&authority(&url)));
        let remedy: String = format!("a zip gets no token, so give a login for {} in ~/.netrc", authority(&url));
        Self { access: Access::new(&url, login.as_ref().map(basic), remedy), url, size: None }
    }
}

struct Transfer<'a> {
    http: Http,
    download: &'a Download,
    label: &'a str,
    sink: &'a mut dyn Sink,
    hasher: Hasher,
    length: u64,
    /// The `ETag` or `Last-Modified` of the bytes so far, for `If-Range`.
    validator: Option<String>,
    /// False if the reply had no length: it may have been compressed in transit, so a range would count other bytes.
    can_resume: bool,
}

pub struct Downloaded {
    /// The zip's SHA-256, already checked against the offer's if that has one.
    pub digest: Digest,
    /// The server's strong `ETag` for these bytes.
    pub etag: Option<String>,
    pub size: u64,
    pub time: Duration,
}

/// The `ETag`, if it is strong. A weak one, like `Last-Modified`, can stay the same when the bytes change.
fn strong_etag(headers: &HeaderMap) -> Option<&str> {
    header(headers, "etag").filter(|tag| tag.starts_with('"'))
}

/// Asks whether the offered zip still has this `ETag`. If the server ignores `If-None-Match`, the body is not read.
pub fn is_unchanged(http: Http, offer: &Offer, etag: &str) -> bool {
    let headers: [(&str, String); 2] = [("Accept-Encoding", "identity".to_owned()), ("If-None-Match", etag.to_owned())];
    match http.for_zips().open(&offer.download.url, &offer.download.access, &headers) {
        Ok((_, response)) => strong_etag(response.headers()) == Some(etag),
        Err(error) => matches!(error, RemoteError::Status { status: 304, .. }),
    }
}

pub fn download(
    http: Http,
    offer: &Offer,
    label: &str,
    sink: &mut dyn Sink,
    progress: &dyn Progress,
) -> Result<Downloaded, RemoteError> {
    let retries: Option<u32> = config::variable("TF_PROVIDER_DOWNLOAD_RETRY").and_then(|count| count.parse().ok());
    let (download, start): (&Download, Instant) = (&offer.download, Instant::now());
    let mut http: Http = http.for_zips();
    http.retries = retries.unwrap_or(http.retries);
    let (hasher, usual_silence): (Hasher, Duration) = (Hasher::default(), http.silence);
    let mut transfer = Transfer { http, download, label, sink, hasher, length: 0, validator: None, can_resume: false };
    let (mut failures, mut furthest, mut has_waited): (u32, u64, bool) = (0, 0, false);
    while let Err(error) = transfer.attempt(progress) {
        if transfer.length >= furthest + HEADWAY {
            (failures, furthest) = (0, transfer.length);
        }
        let may_be_filling: bool = !has_waited && transfer.length == 0 && matches!(error, RemoteError::Stalled { .. });
        has_waited |= may_be_filling;
        transfer.http.silence = if may_be_filling { usual_silence * FILLING_FACTOR } else { usual_silence };
        http.pause_after(error, &mut failures)?;
    }
    let digest: Digest = transfer.hasher.digest();
    match offer.digest {
        Some(expected) if expected != digest => Err(RemoteError::Unverified(format!(
            "the zip has the SHA-256 {digest}, but the registry's checksum is {expected}"
        ))),
        _ if download.size.is_some_and(|size| size != transfer.length) => {
            Err(RemoteError::reply(&download.url, "its size is not the one in its manifest"))
        }
        _ => Ok(Downloaded {
            digest,
            size: transfer.length,
            time: start.elapsed(),
            etag: transfer.validator.filter(|validator| validator.starts_with('"')),
        }),
    }
}

impl Transfer<'_> {
    fn restart(&mut self) -> Result<(), RemoteError> {
        (self.hasher, self.length) = (Hasher::default(), 0);
        self.sink.restart().map_err(RemoteError::Other)
    }

    fn attempt(&mut self, progress: &dyn Progress) -> Result<(), RemoteError> {
        let mut headers: Vec<(&str, String)> = vec![("Accept-Encoding", "identity".to_owned())];
        if self.length > 0 && self.can_resume {
            headers.push(("Range", format!("bytes={}-", self.length)));
            headers.extend(self.validator.clone().map(|validator| ("If-Range", validator)));
        }
        let opened = self.http.open(&self.download.url, &self.download.access, &headers);
        let is_refused: bool = match &opened {
            Ok((_, response)) if response.status() == 206 => !header(response.headers(), "content-range")
                .is_some_and(|range| range.starts_with(&format!("bytes {}-", self.length))),
            other => matches!(other, Err(RemoteError::Status { status: 416, .. })),
        };
        if is_refused && self.length > 0 {
            self.restart()?;
            return self.attempt(progress);
        }
        let (url, response) = opened?;
        if response.status() == 200 {
            self.restart()?;
            self.can_resume = response.headers().contains_key("content-length");
            let validator = strong_etag(response.headers()).or_else(|| header(response.headers(), "last-modified"));
            self.validator = validator.map(str::to_owned);
        }

        let too_large =
            || RemoteError::reply(&url, format!("it is larger than the limit of {}", text::size(MAX_ZIP_SIZE)));
        let rest: Option<u64> = response.body().content_length();
        if rest.is_some_and(|rest| rest.saturating_add(self.length) > MAX_ZIP_SIZE) {
            return Err(too_large());
        }
        let task = progress.download(self.label, rest);
        let mut body = response.into_body().into_reader();
        let mut buffer: Vec<u8> = vec![0; 128 << 10];
        loop {
            let length: usize = body.read(&mut buffer).map_err(|error| self.http.explain(&url, error.into()))?;
            let Some(chunk @ [_, ..]) = buffer.get(..length) else { return Ok(()) };
            self.sink.write(chunk).map_err(RemoteError::Other)?;
            self.hasher.update(chunk);
            self.length += length as u64;
            task.advance(length as u64);
            if self.length > MAX_ZIP_SIZE {
                return Err(too_large());
            }
        }
    }
}
