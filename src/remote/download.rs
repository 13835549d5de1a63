//! Downloads a zip, and carries on where a connection was cut.

use std::io::Read;

use url::Url;

use super::http::{self, Access, Http, authority, header};
use super::{Offer, RemoteError};
use crate::config::{self, Secret};
use crate::digest::{Digest, Hasher};
use crate::package::MAX_ZIP_SIZE;
use crate::progress::Progress;
use crate::text;

/// An attempt that gets this much further does not count as a failure.
const HEADWAY: u64 = 1 << 20;

/// Where the bytes of a zip go. An error is a cause with its remedy.
pub trait Sink {
    /// Forgets what has been written.
    fn restart(&mut self) -> Result<(), String>;
    fn write(&mut self, bytes: &[u8]) -> Result<(), String>;
}

/// A zip gets no token, but the login in its URL or in netrc.
fn login(url: &Url) -> Access {
    let login: Option<Secret> = http::login_in(url).or_else(|| config::netrc_login(&authority(url)));
    Access::new(
        url,
        login.map(http::basic),
        format!("a zip gets no token, so give a login for {} in ~/.netrc", authority(url)),
    )
}

struct Transfer<'a> {
    http: Http,
    url: &'a Url,
    access: Access,
    label: &'a str,
    sink: &'a mut dyn Sink,
    hasher: Hasher,
    length: u64,
    /// What tells the server which version of the file the bytes so far belong to.
    validator: Option<String>,
}

/// Returns the zip's digest, which is the offer's if the offer names one.
pub fn download(
    http: Http,
    offer: &Offer,
    label: &str,
    sink: &mut dyn Sink,
    progress: &dyn Progress,
) -> Result<Digest, RemoteError> {
    let retries: Option<u32> = config::variable("TF_PROVIDER_DOWNLOAD_RETRY").and_then(|count| count.parse().ok());
    // A proxy that scans or fills its cache is silent for longer than a registry.
    let http: Http = Http { retries: retries.unwrap_or(http.retries), patience: http.patience * 3, deadline: None };
    let url: &Url = &offer.url;
    let mut transfer: Transfer<'_> =
        Transfer { http, url, access: login(url), label, sink, hasher: Hasher::default(), length: 0, validator: None };
    let (mut failures, mut furthest): (u32, u64) = (0, 0);
    while let Err(error) = transfer.attempt(progress) {
        if transfer.length >= furthest + HEADWAY {
            (failures, furthest) = (0, transfer.length);
        }
        http.pause_after(error, &mut failures)?;
    }
    let digest: Digest = transfer.hasher.digest();
    match offer.digest {
        Some(expected) if expected != digest => Err(RemoteError::Unverified(format!(
            "the zip has the SHA-256 {digest}, but the registry's checksum is {expected}"
        ))),
        _ => Ok(digest),
    }
}

impl Transfer<'_> {
    fn restart(&mut self) -> Result<(), RemoteError> {
        (self.hasher, self.length) = (Hasher::default(), 0);
        self.sink.restart().map_err(RemoteError::Other)
    }

    fn attempt(&mut self, progress: &dyn Progress) -> Result<(), RemoteError> {
        let mut headers: Vec<(&str, String)> = Vec::new();
        if self.length > 0 {
            headers.push(("Range", format!("bytes={}-", self.length)));
            headers.extend(self.validator.clone().map(|validator| ("If-Range", validator)));
        }
        let opened = self.http.open(self.url, &self.access, &headers);
        let is_refused: bool = match &opened {
            Ok((_, response)) if response.status() == 206 => !header(response, "content-range")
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
            let strong: Option<&str> = header(&response, "etag").filter(|tag| !tag.starts_with("W/"));
            self.validator = strong.or_else(|| header(&response, "last-modified")).map(str::to_owned);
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
