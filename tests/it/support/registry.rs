//! A provider registry on loopback, whose checksum files are signed by `gpg`.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Deref;

use serde_json::{Value, json};

use super::harness::need_program;
use super::https::{NAMES, Reply};
use super::{MAC, PLATFORM, Package, Real, Upstream, WINDOWS, fs, sh, sha256, write};

/// `gpg` options that put it in 2020.
pub const LONG_AGO: &str = "--faked-system-time 20200101T000000!";

#[derive(Clone)]
pub struct Key {
    pub fingerprint: String,
    /// What `gpg` signs with.
    pub options: String,
}

pub fn gpg(arguments: &str) -> String {
    need_program("gpg", "gnupg");
    sh(format!("gpg --batch --yes --quiet --passphrase '' {arguments}")).ok()
}

impl Key {
    pub fn new() -> Self {
        Self::make("", "rsa2048 sign never")
    }

    /// `kind` is the algorithm, the usage and the lifetime.
    pub fn make(options: &str, kind: &str) -> Self {
        let status = gpg(&format!("{options} --status-fd 1 --quick-generate-key \"publisher $$\" {kind}"));
        let line = status.lines().find(|line| line.contains("KEY_CREATED")).unwrap();
        Self { fingerprint: line.split(' ').nth(3).unwrap().to_owned(), options: options.to_owned() }
    }

    pub fn with_subkey(self, kind: &str) -> Self {
        gpg(&format!("{} --quick-add-key {} {kind}", self.options, self.fingerprint));
        self
    }

    pub fn id(&self) -> &str {
        &self.fingerprint[24..]
    }

    pub fn armor(&self) -> String {
        gpg(&format!("--armor --export {}", self.fingerprint))
    }

    pub fn sign(&self, text: &str) -> Vec<u8> {
        write("/tmp/home/signed", text);
        gpg(&format!("{} --local-user {} --detach-sign /tmp/home/signed", self.options, self.fingerprint));
        fs::read("/tmp/home/signed.sig").unwrap()
    }
}

/// The paths of one release on the server, with what it says there.
pub struct Release {
    pub zip: String,
    pub sums: String,
    pub signature: String,
    pub download: String,
    pub sums_text: String,
    pub document: Value,
}

pub struct Registry {
    upstream: Upstream,
    pub host: String,
    pub key: Key,
    armor: String,
    versions: RefCell<HashMap<String, Vec<Value>>>,
}

impl Deref for Registry {
    type Target = Upstream;

    fn deref(&self) -> &Upstream {
        &self.upstream
    }
}

impl Registry {
    /// At `localhost:PORT`.
    pub fn private() -> Self {
        let upstream = Upstream::start();
        Self::new(format!("localhost:{}", upstream.port), upstream)
    }

    /// It answers for both public registries, whose names lead to loopback in this test alone.
    pub fn public() -> Self {
        write("hosts", format!("127.0.0.1 {}\n", NAMES.join(" ")));
        sh("mount --bind hosts /etc/hosts").ok();
        Self::new(super::HOST.to_owned(), Upstream::on_port(443))
    }

    fn new(host: String, upstream: Upstream) -> Self {
        upstream.put("/.well-known/terraform.json", Reply::json(&json!({ "providers.v1": "/v1/providers/" })));
        let key = Key::new();
        Self { upstream, host, armor: key.armor(), key, versions: RefCell::default() }
    }

    /// `acme/NAME` on this host.
    pub fn own(&self, package: Package) -> Package {
        Package { address: format!("{}/acme/{}", self.host, package.name()), ..package }
    }

    /// Releases a small `acme/NAME`.
    pub fn small(&self, name: &str, version: &str) -> (Package, Release) {
        let package = self.own(Package::small(name, version));
        let release = self.release(&package);
        (package, release)
    }

    /// Releases a small `acme/NAME` for three platforms.
    pub fn everywhere(&self, name: &str, version: &str) -> (Package, Release) {
        let package = self.own(Package::small(name, version));
        let release = self.release_for(&package, &[PLATFORM, MAC, WINDOWS]);
        (package, release)
    }

    pub fn release(&self, package: &Package) -> Release {
        self.release_for(package, &[PLATFORM])
    }

    pub fn release_for(&self, package: &Package, platforms: &[&str]) -> Release {
        // Each platform's build differs.
        let build = |platform: &str| match platform {
            PLATFORM => package.zip(),
            other => package.clone().with("platform", 0o644, other).zip(),
        };
        let zips: Vec<(&str, Vec<u8>)> = platforms.iter().map(|platform| (*platform, build(platform))).collect();
        self.publish(package.address.split_once('/').unwrap().1, &package.version, &zips)
    }

    /// The builds for the other platforms are made up, since nothing here runs them.
    pub fn release_real(&self, providers: &[Real]) {
        for provider in providers {
            let made_up = |platform| (platform, Package::new(provider.name, provider.version, platform).zip());
            let zips = [(PLATFORM, fs::read(provider.zip()).unwrap()), made_up(MAC), made_up(WINDOWS)];
            self.publish(&format!("hashicorp/{}", provider.name), provider.version, &zips);
        }
    }

    /// Returns the first platform's release.
    fn publish(&self, provider: &str, version: &str, zips: &[(&str, Vec<u8>)]) -> Release {
        let stem = format!("terraform-provider-{}_{version}", provider.split_once('/').unwrap().1);
        let sums_text: String =
            zips.iter().map(|(os_arch, zip)| format!("{}  {stem}_{os_arch}.zip\n", sha256(zip))).collect();
        let (sums, signature) = (format!("/files/{stem}_SHA256SUMS"), format!("/files/{stem}_SHA256SUMS.sig"));
        self.put(&sums, Reply::bytes(&sums_text));
        self.put(&signature, Reply::bytes(self.key.sign(&sums_text)));
        let mut releases = Vec::new();
        for (platform, bytes) in zips {
            let ((os, arch), zip) = (platform.split_once('_').unwrap(), format!("/files/{stem}_{platform}.zip"));
            let document = json!({
                "protocols": ["5.0"], "os": os, "arch": arch, "filename": &zip["/files/".len()..], "download_url": zip,
                "shasum": sha256(bytes), "shasums_url": sums, "shasums_signature_url": signature,
                "signing_keys": { "gpg_public_keys": [{ "ascii_armor": self.armor }] },
            });
            let download = format!("/v1/providers/{provider}/{version}/download/{os}/{arch}");
            self.put(&download, Reply::json(&document));
            self.put(&zip, Reply::bytes(bytes));
            let (sums, signature, sums_text) = (sums.clone(), signature.clone(), sums_text.clone());
            releases.push(Release { zip, sums, signature, download, sums_text, document });
        }
        let platforms: Vec<Value> =
            releases.iter().map(|one| json!({ "os": one.document["os"], "arch": one.document["arch"] })).collect();
        let mut all = self.versions.borrow_mut();
        let versions = all.entry(provider.to_owned()).or_default();
        versions.push(json!({ "version": version, "protocols": ["5.0"], "platforms": platforms }));
        self.put(&format!("/v1/providers/{provider}/versions"), Reply::json(&json!({ "versions": versions })));
        releases.swap_remove(0)
    }

    /// Changes the registry's description of a release.
    pub fn amend(&self, release: &Release, change: impl FnOnce(&mut Value)) {
        let mut document = release.document.clone();
        change(&mut document);
        self.put(&release.download, Reply::json(&document));
    }
}
