//! OpenTofu's OCI mirrors. A provider is a repository, and a version is a tag: an index, then a manifest, then a zip.

mod login;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Deserialize;
use url::Url;

use super::access::Access;
use super::error::{RemoteError, shown};
use super::http::{Document, Http, header};
use super::urls::resolve;
use super::{Download, Lookup, Offer};
use crate::package::digest::Digest;
use crate::terraform::address::{Platform, Version};
use crate::terraform::config::{Config, OciRepository};
use crate::text;

const INDEX: &str = "application/vnd.oci.image.index.v1+json";
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const PROVIDER: &str = "application/vnd.opentofu.provider";
const TARGET: &str = "application/vnd.opentofu.provider-target";
const ZIP: &str = "archive/zip";

/// The size limit for an index, a manifest, or one page of tags.
const MAX_REPLY: u64 = 4 << 20;
const MAX_PAGES: usize = 1000;
const MAX_VERSIONS: usize = 100_000;

pub struct Repository {
    http: Http,
    /// `https://HOST/v2/PATH/`.
    base: Url,
    access: Access,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Tags {
    tags: Vec<String>,
}

/// An index has `manifests`, and a manifest has `layers`.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Manifest {
    mediatype: String,
    artifacttype: String,
    manifests: Vec<Descriptor>,
    layers: Vec<Descriptor>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Descriptor {
    mediatype: String,
    artifacttype: String,
    digest: String,
    size: u64,
    platform: Option<Target>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Target {
    os: String,
    architecture: String,
    #[serde(rename = "os.version")]
    os_version: String,
}

impl Repository {
    pub fn new(config: &Arc<Config>, name: &OciRepository) -> Result<Self, RemoteError> {
        let base: Url = format!("https://{}/v2/{}/", name.host, name.path)
            .parse()
            .map_err(|_| RemoteError::Other(format!("{name} has no valid host; fix the repository_template")))?;
        Ok(Self { http: Http::new(config), access: login::access(config, name, &base), base })
    }

    /// Lists the versions among the tags. Returns `None` if the repository does not exist.
    pub fn versions(&self) -> Result<Option<BTreeSet<Version>>, RemoteError> {
        let (mut url, mut versions): (Url, BTreeSet<Version>) = (resolve(&self.base, "tags/list")?, BTreeSet::new());
        for page in 0..MAX_PAGES {
            let document: Document = match self.http.require(&url, &self.access, &[], MAX_REPLY) {
                Err(error) if page == 0 && is_unknown_repository(&error) => return Ok(None),
                outcome => outcome?,
            };
            // A tag cannot have a `+`, so `_` stands for it.
            let tags = document.json::<Tags>()?.tags.into_iter().map(|tag| tag.replace('_', "+"));
            versions.extend(
                tags.filter(|tag| tag.starts_with(|first: char| first.is_ascii_digit())).flat_map(|tag| tag.parse()),
            );
            let Some(next) = header(&document.headers, "link").and_then(next_page) else { return Ok(Some(versions)) };
            url = resolve(&document.url, next)?;
            if url.scheme() != "https" {
                return Err(RemoteError::reply(&document.url, "its next page is on plain HTTP"));
            }
            if versions.len() > MAX_VERSIONS {
                break;
            }
        }
        Err(RemoteError::reply(
            &url,
            format!("its tags pass the limit of {MAX_PAGES} pages or {MAX_VERSIONS} versions"),
        ))
    }

    pub fn offer(&self, version: &Version, platform: &Platform) -> Result<Lookup<Offer>, RemoteError> {
        let (url, index) = self.manifest(&version.to_string().replace('+', "_"), INDEX, PROVIDER, None)?;
        let mut builds: BTreeMap<String, Vec<&Descriptor>> = BTreeMap::new();
        for descriptor in index.manifests.iter().filter(|descriptor| descriptor.artifacttype == TARGET) {
            let Some(target) = descriptor.platform.as_ref().filter(|_| descriptor.mediatype == MANIFEST) else {
                return Err(RemoteError::reply(&url, "one of its builds is no image manifest with a platform"));
            };
            let suffix: &str = if target.os_version.is_empty() { "" } else { " for one version of that system" };
            builds.entry(format!("{}_{}{suffix}", target.os, target.architecture)).or_default().push(descriptor);
        }
        let descriptor: &Descriptor = match builds.get(&platform.to_string()).map(Vec::as_slice) {
            None if builds.is_empty() => {
                return Err(RemoteError::reply(&url, format!("it lists nothing of the type {TARGET}")));
            }
            None => return Ok(Lookup::OnlyFor(builds.into_keys().collect())),
            Some([only]) => only,
            Some(_) => return Err(RemoteError::reply(&url, format!("it has several builds for {platform}"))),
        };
        let digest: Digest = sha256(&url, &descriptor.digest)?;
        let (url, manifest) =
            self.manifest(&format!("sha256:{digest}"), MANIFEST, TARGET, Some((digest, descriptor.size)))?;
        let zips: Vec<&Descriptor> = manifest.layers.iter().filter(|layer| layer.mediatype == ZIP).collect();
        let [layer] = zips.as_slice() else {
            return Err(RemoteError::reply(
                &url,
                format!("it has {} of the type {ZIP}, not one", text::count(zips.len(), "layer")),
            ));
        };
        let digest: Digest = sha256(&url, &layer.digest)?;
        let url: Url = resolve(&self.base, &format!("blobs/sha256:{digest}"))?;
        let download: Download = Download { url, access: self.access.clone(), size: Some(layer.size) };
        Ok(Lookup::Found(Offer { digest: Some(digest), ..Offer::of(download) }))
    }

    /// Gets and checks an index or manifest. `expected` is the digest and size from the index; a tag has none.
    fn manifest(
        &self,
        reference: &str,
        media_type: &str,
        artifact_type: &str,
        expected: Option<(Digest, u64)>,
    ) -> Result<(Url, Manifest), RemoteError> {
        let url: Url = resolve(&self.base, &format!("manifests/{reference}"))?;
        // Accept both types, or a registry reports a tag of the other type as missing.
        let accept: [(&str, String); 1] = [("Accept", format!("{INDEX}, {MANIFEST}"))];
        let document: Document = self.http.require(&url, &self.access, &accept, MAX_REPLY)?;
        let announced =
            header(&document.headers, "docker-content-digest").map(|digest| sha256(&url, digest)).transpose()?;
        let (digest, size): (Digest, u64) = (Digest::of(&document.bytes), document.bytes.len() as u64);
        if announced.is_some_and(|announced| announced != digest)
            || expected.is_some_and(|expected| expected != (digest, size))
        {
            return Err(RemoteError::Unverified(format!(
                "the manifest {} does not match its digest or size",
                shown(&url)
            )));
        }
        let manifest: Manifest = document.declared_json(media_type)?;
        if manifest.mediatype != media_type || manifest.artifacttype != artifact_type {
            return Err(RemoteError::reply(&url, format!("it is no {media_type} of the type {artifact_type}")));
        }
        Ok((url, manifest))
    }
}

fn is_unknown_repository(error: &RemoteError) -> bool {
    let RemoteError::Status { status, codes, .. } = error else { return false };
    (codes.is_empty() && *status == 404) || codes.iter().any(|code| code == "NAME_UNKNOWN" || code == "NAME_INVALID")
}

/// The target in a header such as `</v2/a/tags/list?last=1.0.0>; rel="next"`. One with no `rel` counts too.
pub fn next_page(links: &str) -> Option<&str> {
    let mut links = links.split('<').skip(1).filter_map(|link| link.split_once('>'));
    links.find(|(_, parameters)| parameters.contains("next") || !parameters.contains("rel")).map(|(target, _)| target)
}

fn sha256(url: &Url, digest: &str) -> Result<Digest, RemoteError> {
    match digest.split_once(':') {
        Some(("sha256", hex)) => hex.parse().map_err(|_| RemoteError::reply(url, "it has a digest that is none")),
        _ => Err(RemoteError::Unsupported(format!(
            "{} has a digest that is not SHA-256, which is unsupported",
            shown(url)
        ))),
    }
}
