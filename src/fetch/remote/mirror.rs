//! The provider network mirror protocol. It has neither discovery nor signatures.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use url::Url;

use super::access::Access;
use super::error::{RemoteError, origin};
use super::http::{Document, Http, JSON};
use super::urls::resolve;
use super::{Download, Lookup, Offer};
use crate::terraform::address::{Address, Platform, Version};
use crate::terraform::config::Config;

const MAX_REPLY: u64 = 4 << 20;

pub struct Mirror {
    http: Http,
    base: Url,
    access: Access,
}

#[derive(Deserialize)]
struct Index {
    versions: Option<BTreeMap<String, Option<serde_json::Map<String, serde_json::Value>>>>,
}

#[derive(Deserialize)]
struct Release {
    archives: Option<BTreeMap<String, Option<Archive>>>,
}

#[derive(Deserialize)]
struct Archive {
    url: Option<String>,
    hashes: Option<Vec<String>>,
}

/// Whether a URL path has only ordinary words, and so probably no token. A word has up to three characters, as in `v1`
/// and `k8s`, or is under 16, with lowercase letters after its first and perhaps one digit at its end.
fn is_plain(path: &str) -> bool {
    path.split(['/', '-', '_', '.']).all(|word| {
        let letters: &str = word.strip_suffix(|last: char| last.is_ascii_digit()).unwrap_or(word);
        word.len() <= 3 || (word.len() < 16 && letters.chars().skip(1).all(|letter| letter.is_ascii_lowercase()))
    })
}

impl Mirror {
    pub fn check_url(text: &str) -> Result<Url, String> {
        let url: Option<Url> = Url::parse(text).ok().filter(|url| url.scheme() == "https");
        let mut url: Url = url.ok_or("a network mirror's URL must start with https://")?;
        if !url.path().ends_with('/') {
            url.set_path(&format!("{}/", url.path()));
        }
        Ok(url)
    }

    /// The URL's origin, which is safe to store and show. The path can hold a token.
    pub fn name(url: &str) -> String {
        Self::check_url(url).as_ref().map(origin).unwrap_or_default()
    }

    pub fn new(config: &Config, url: &str) -> Result<Self, RemoteError> {
        let base: Url =
            Self::check_url(url).map_err(|rule| RemoteError::Other(format!("{rule}; fix the CLI configuration")))?;
        Ok(Self { http: Http::new(config), access: Access::own_token(&config.credentials, &base)?, base })
    }

    pub fn has_credentials(&self) -> bool {
        self.access.has_credentials() || !is_plain(self.base.path())
    }

    fn url(&self, address: &Address, file: &str) -> Result<Url, RemoteError> {
        // Without the dot, a host with a port would be read as a scheme.
        resolve(&self.base, &format!("./{}/{}/{}/{file}", address.host.to_ascii(), address.namespace, address.name))
    }

    /// Lists the provider's versions. Returns `None` if the mirror does not have the provider.
    pub fn versions(&self, address: &Address) -> Result<Option<BTreeSet<Version>>, RemoteError> {
        let Some(document) = self.http.get(&self.url(address, "index.json")?, &self.access, MAX_REPLY)? else {
            return Ok(None);
        };
        let versions = document.declared_json::<Index>(JSON)?.versions.unwrap_or_default();
        Ok(Some(versions.keys().filter_map(|version| version.parse().ok()).collect()))
    }

    pub fn offer(
        &self,
        address: &Address,
        version: &Version,
        platform: &Platform,
    ) -> Result<Lookup<Offer>, RemoteError> {
        let document: Document =
            self.http.require(&self.url(address, &format!("{version}.json"))?, &self.access, &[], MAX_REPLY)?;
        let mut archives = document.declared_json::<Release>(JSON)?.archives.unwrap_or_default();
        let Some(Archive { url, hashes }) = archives.remove(&platform.to_string()).flatten() else {
            return Ok(Lookup::OnlyFor(archives.into_keys().collect()));
        };
        let url: String =
            url.ok_or_else(|| RemoteError::reply(&document.url, format!("it has no url for {platform}")))?;
        let hashes: Vec<String> = hashes.unwrap_or_default();
        if hashes.iter().any(|hash| hash.find(':').is_none_or(|position| position == 0)) {
            return Err(RemoteError::reply(&document.url, "one of its hashes lacks a scheme, such as h1:"));
        }
        let download: Download = Download::at(resolve(&document.url, &url)?);
        Ok(Lookup::Found(Offer { hashes, has_sent_token: self.has_credentials(), ..Offer::of(download) }))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_path_of_ordinary_words_has_no_token() {
        for path in ["/", "/artifactory/api/terraform/tf-remote/providers/", "/v1/k8s/Mirror2/tf_1.5/"] {
            assert!(super::is_plain(path), "{path}");
        }
        for path in ["/s3cr3t/", "/t/tok-abc123/", "/aBcD/", "/qwertzuiopasdfgh/", "/4711/", "/1b9d6bcd-bbfd-4b2d/"] {
            assert!(!super::is_plain(path), "{path}");
        }
    }
}
