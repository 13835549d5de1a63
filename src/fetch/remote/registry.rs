//! The provider registry protocol, from service discovery to a signed checksum.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::Value;
use url::Url;

use super::access::Access;
use super::error::{RemoteError, origin, shown};
use super::http::{Document, Http, JSON};
use super::signature::{self, Fault};
use super::urls::{authority, resolve};
use super::{Lookup, Offer};
use crate::package::digest::{self, Digest};
use crate::terraform::address::{Address, DEFAULT_HOST, Host, OPENTOFU_HOST, Platform, Version};
use crate::terraform::config::{self, Client, Config};

/// The AWS provider's list of versions is the largest, at well under a megabyte.
const MAX_VERSIONS: u64 = 16 << 20;
const MAX_REPLY: u64 = 1 << 20;
/// This and `EXPIRED` are OpenTofu's own warnings word for word, because people search their logs for them.
const NO_KEY: &str = "Signature validation was skipped due to the registry not containing GPG keys for this provider";
const EXPIRED: &str = "gpg key expired, this will fail in future versions of OpenTofu";

pub struct Registry {
    http: Http,
    client: Client,
    base: Url,
    access: Access,
}

#[derive(Deserialize)]
struct Discovery {
    #[serde(rename = "providers.v1")]
    providers: Option<String>,
}

/// The `Value` fields accept any type, because the clients do not read them here. They only improve error messages.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Versions {
    id: Value,
    moved_to: Value,
    versions: Vec<Option<Release>>,
    warnings: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Release {
    version: String,
    platforms: Value,
}

#[derive(Deserialize)]
struct Target {
    os: String,
    arch: String,
}

#[derive(Deserialize)]
struct Download {
    protocols: Option<Vec<String>>,
    os: String,
    arch: String,
    filename: String,
    download_url: String,
    shasum: Digest,
    shasums_url: String,
    shasums_signature_url: String,
    signing_keys: Option<SigningKeys>,
    /// Only OpenTofu 1.12 reads this field, so any type is accepted.
    #[serde(default)]
    packages: Value,
}

#[derive(Deserialize)]
struct ListedPackage {
    hashes: Vec<String>,
}

#[derive(Deserialize)]
struct SigningKeys {
    gpg_public_keys: Option<Vec<SigningKey>>,
}

#[derive(Deserialize)]
struct SigningKey {
    ascii_armor: String,
    #[serde(default)]
    trust_signature: String,
}

/// Whether `url` is on the host of `home`, or on a subdomain of it.
fn is_within(url: &Url, home: &Url) -> bool {
    url.scheme() == "https" && format!(".{}", authority(url)).ends_with(&format!(".{}", authority(home)))
}

impl Registry {
    pub fn discover(config: &Config, client: Client, host: &Host) -> Result<Self, RemoteError> {
        let http: Http = Http::new(config);
        let no_registry =
            || RemoteError::Other(format!("{host} offers no provider registry; check the provider's address"));
        let home: Url =
            format!("https://{}/.well-known/terraform.json", host.to_ascii()).parse().map_err(|_| no_registry())?;
        let base: Url = match config.hosts.get(host) {
            Some(chosen) => resolve(&home, chosen.as_deref().ok_or_else(no_registry)?)?,
            None => {
                let access: Access = Access::token(&config.credentials, host, &home)?;
                let document: Document = http.get(&home, &access, MAX_REPLY)?.ok_or_else(no_registry)?;
                resolve(&document.url, &document.declared_json::<Discovery>(JSON)?.providers.ok_or_else(no_registry)?)?
            }
        };
        // The clients send the token wherever discovery points. `fetch` needs a `host` block to send it off the domain.
        let access: Access = if config.trusts_discovery || config.hosts.contains_key(host) || is_within(&base, &home) {
            Access::token(&config.credentials, host, &base)?
        } else {
            Access::own_token(&config.credentials, &base)?.or_else(format!(
                "{host} has its registry there, but its token goes to no other host: to allow it, add `host \"{host}\" \
                 {{ services = {{ \"providers.v1\" = \"{}\" }} }}` to the CLI configuration",
                origin(&base) + base.path()
            ))
        };
        Ok(Self { http, client, base, access })
    }

    /// A public registry at its usual address, which [`Self::discover`] has yet to confirm. `None` for any other host.
    pub fn presumed(config: &Config, client: Client, host: &Host) -> Option<Self> {
        let is_usual: bool = [DEFAULT_HOST, OPENTOFU_HOST].contains(&host.as_str()) && !config.hosts.contains_key(host);
        let base: Url = format!("https://{host}/v1/providers/").parse().ok().filter(|_| is_usual)?;
        Some(Self {
            http: Http::new(config),
            client,
            access: Access::token(&config.credentials, host, &base).ok()?,
            base,
        })
    }

    pub fn is_at_same_address(&self, other: &Self) -> bool {
        self.base == other.base
    }

    fn listing(&self, namespace: &str, name: &str) -> Result<Option<Versions>, RemoteError> {
        let url: Url = resolve(&self.base, &format!("{namespace}/{name}/versions"))?;
        self.http.get(&url, &self.access, MAX_VERSIONS)?.map(|document| document.json()).transpose()
    }

    /// Lists the provider's versions with their platforms. Returns `None` if the registry does not have the provider.
    pub fn versions(&self, address: &Address) -> Result<Option<BTreeMap<Version, BTreeSet<String>>>, RemoteError> {
        let Some(listing) = self.listing(&address.namespace, &address.name)? else { return Ok(None) };
        for warning in &listing.warnings {
            tracing::warn!("{} says of {address}: {warning}", address.host);
        }
        let releases = listing.versions.into_iter().flatten().filter_map(|release| {
            let platforms = Vec::deserialize(release.platforms)
                .into_iter()
                .flatten()
                .map(|Target { os, arch }| format!("{os}_{arch}"));
            Some((release.version.parse().ok()?, platforms.collect()))
        });
        Ok(Some(releases.collect()))
    }

    /// The usual provider of this type, which the public registries keep under the namespace `-`.
    pub fn suggestion(&self, address: &Address) -> Option<Address> {
        let is_public: bool = [DEFAULT_HOST, OPENTOFU_HOST].contains(&address.host.as_str());
        let listing: Versions = is_public.then(|| self.listing("-", &address.name).ok().flatten())??;
        Address::parse_on(address.host.as_str(), listing.moved_to.as_str().or(listing.id.as_str())?).ok()
    }

    pub fn offer(
        &self,
        address: &Address,
        version: &Version,
        platform: &Platform,
    ) -> Result<Lookup<Offer>, RemoteError> {
        let path: String =
            format!("{}/{}/{version}/download/{}/{}", address.namespace, address.name, platform.os, platform.arch);
        let Some(document) = self.http.get(&resolve(&self.base, &path)?, &self.access, MAX_REPLY)? else {
            return Ok(Lookup::OnlyFor(BTreeSet::new()));
        };
        let download: Download = document.json()?;
        if (&download.os, &download.arch) != (&platform.os, &platform.arch) {
            return Err(RemoteError::reply(&document.url, format!("it describes {}_{}", download.os, download.arch)));
        }
        let protocols: &[String] = download.protocols.as_deref().unwrap_or_default();
        if !protocols.is_empty() && !protocols.iter().any(|one| matches!(one.split('.').next(), Some("5" | "6"))) {
            return Err(RemoteError::Other(format!(
                "it speaks plugin protocol {}, and the clients need 5 or 6; choose another version",
                protocols.join(", ")
            )));
        }
        let get = |reference: &str| {
            let url: Url = resolve(&document.url, reference)?;
            self.http.require(&url, &Access::none(&url), &[], MAX_REPLY)
        };
        let (sums, signature) = (get(&download.shasums_url)?, get(&download.shasums_signature_url)?);
        let (signing_key, warning) = self.verify(&address.host, &sums, &signature, &download)?;
        Ok(Lookup::Found(Offer {
            download: super::Download::at(resolve(&document.url, &download.download_url)?),
            digest: Some(download.shasum),
            hashes: Vec::new(),
            signing_key,
            warning,
            has_sent_token: self.access.has_credentials(),
            checksums: all_checksums(&String::from_utf8_lossy(&sums.bytes)),
            listed: if self.believes_unsigned(&address.host) { listed_hashes(&download) } else { BTreeMap::new() },
        }))
    }

    /// Whether unsigned data is trusted: OpenTofu trusts its own registry, unless GPG validation is enforced.
    fn believes_unsigned(&self, host: &Host) -> bool {
        self.client == Client::OpenTofu && host.as_str() == OPENTOFU_HOST && !enforces("VALIDATION")
    }

    /// Checks that a signed checksum file vouches for the zip. Returns the key's id, and what OpenTofu would warn of.
    fn verify(
        &self,
        host: &Host,
        sums: &Document,
        signature: &Document,
        download: &Download,
    ) -> Result<(Option<String>, Option<&'static str>), RemoteError> {
        let unverified =
            |cause: &str| RemoteError::Unverified(format!("the checksum file {} {cause}", shown(&sums.url)));
        match checksum(&String::from_utf8_lossy(&sums.bytes), &download.filename) {
            Some(listed) if listed.parse().is_ok_and(|listed: Digest| listed == download.shasum) => {}
            Some(_) => return Err(unverified(&format!("and the registry disagree about {:?}", download.filename))),
            None => return Err(unverified(&format!("has no line for {:?}", download.filename))),
        }

        let listed: Vec<&SigningKey> =
            download.signing_keys.iter().flat_map(|keys| keys.gpg_public_keys.iter().flatten()).collect();
        let keys: Vec<&str> = listed.iter().map(|key| key.ascii_armor.as_str()).collect();
        let is_tofu: bool = self.client == Client::OpenTofu;
        if keys.is_empty() && self.believes_unsigned(host) {
            tracing::warn!("{host} has no key for {}, so its signature is not checked", download.filename);
            return Ok((None, Some(NO_KEY)));
        }
        let signer = signature::verify(&sums.bytes, &signature.bytes, &keys).map_err(|fault| match fault {
            Fault::Unverified(cause) => unverified(&cause),
            Fault::Unsupported(key) => RemoteError::UnsupportedKey { url: shown(&sums.url), key, zip: download.shasum },
        })?;
        let is_vouched_for = |key: &&SigningKey| signer.is_vouched_for(&key.ascii_armor, &key.trust_signature);
        if !is_tofu && !listed.get(signer.index).is_some_and(is_vouched_for) {
            return Err(unverified("is signed by a key whose trust_signature is not HashiCorp's"));
        }
        if signer.signature_expired || (signer.key_expired && is_tofu) {
            let what: &str = if signer.signature_expired { "signature" } else { "signing key" };
            if !is_tofu || enforces("EXPIRATION") {
                return Err(RemoteError::Other(format!(
                    "the {what} of {} has expired, or is dated in the future; check this machine's clock, or ask its publisher to sign again",
                    shown(&sums.url)
                )));
            }
            tracing::warn!(
                "the {what} of {} has expired or is dated in the future, which OpenTofu accepts",
                download.filename
            );
            return Ok((Some(signer.key), Some(EXPIRED)));
        }
        Ok((Some(signer.key), None))
    }
}

fn enforces(what: &str) -> bool {
    config::variable(&format!("OPENTOFU_ENFORCE_GPG_{what}")).as_deref() == Some("true")
}

/// The hashes listed for each platform. Empty unless this platform's entry names exactly the zip being offered.
fn listed_hashes(download: &Download) -> BTreeMap<String, Vec<String>> {
    let packages = BTreeMap::<String, ListedPackage>::deserialize(&download.packages).unwrap_or_default();
    let Some(own) = packages.get(&format!("{}_{}", download.os, download.arch)) else { return BTreeMap::new() };
    let zips: Vec<&String> = own.hashes.iter().filter(|hash| hash.starts_with("zh:")).collect();
    if zips != [&download.shasum.zh()] {
        return BTreeMap::new();
    }
    let known = |package: ListedPackage| package.hashes.into_iter().filter(|hash| digest::is_hash(hash)).collect();
    packages.into_iter().map(|(platform, package)| (platform, known(package))).collect()
}

/// A `zh:` for each line of a checksum file. As in the clients, one malformed line makes the result empty.
fn all_checksums(sums: &str) -> Vec<String> {
    let zh = |line: &str| {
        let mut fields = line.split_whitespace();
        let digest: Digest = fields.next()?.parse().ok()?;
        fields.next().map(|_name| digest.zh())
    };
    sums.lines().map(zh).collect::<Option<Vec<String>>>().unwrap_or_default()
}

/// The first field of the first line that names the file.
fn checksum<'a>(sums: &'a str, filename: &str) -> Option<&'a str> {
    sums.lines().find_map(|line| {
        let mut fields = line.split_whitespace();
        fields.next().filter(|_| fields.next() == Some(filename))
    })
}
