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

impl Mirror {
    pub fn check_url(text: &str) -> Result<Url, String> {
        let url: Option<Url> = Url::parse(text).ok().filter(|url| url.scheme() == "https");
        let mut url: Url = url.ok_or("a network mirror's URL must start with https://")?;
        if !url.path().ends_with('/') {
            url.set_path(&format!("{}/", url.path()));
        }
        Ok(url)
    }

    /// What may be stored and shown of the URL. A token can be in its path.
    pub fn name(url: &str) -> String {
        Self::check_url(url).as_ref().map(origin).unwrap_or_default()
    }

    pub fn new(config: &Config, url: &str) -> Result<Self, RemoteError> {
        let base: Url =
            Self::check_url(url).map_err(|rule| RemoteError::Other(format!("{rule}; mend the CLI configuration")))?;
        Ok(Self { http: Http::new(config), access: Access::own_token(&config.credentials, &base)?, base })
    }

    /// Nothing marks a token in a URL's path, so a long name with a digit or a capital is taken for one.
    pub fn has_credentials(&self) -> bool {
        let is_token =
            |name: &str| name.len() >= 16 && name.contains(|c: char| c.is_ascii_digit() || c.is_ascii_uppercase());
        self.access.has_credentials() || self.base.path().split('/').any(is_token)
    }

    fn url(&self, address: &Address, file: &str) -> Result<Url, RemoteError> {
        // Without the dot, a host with a port would be read as a scheme.
        resolve(&self.base, &format!("./{}/{}/{}/{file}", address.host.to_ascii(), address.namespace, address.name))
    }

    /// `None` if it does not have the provider.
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
