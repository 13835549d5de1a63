//! A package's identity, which is its path under the cache root.
//!
//! - A provider is the directory `HOST/NAMESPACE/TYPE/VERSION/OS_ARCH`.
//! - A TFLint plugin is the file `HOST/OWNER/REPO/VERSION/tflint-ruleset-NAME`.
//! - A TFLint plugin that was installed by hand is the file `tflint-ruleset-NAME`.
//!
//! Only the shape is checked here. What a client takes for an address is the client's business, and
//! a later one may allow more than today's.

use std::borrow::Borrow;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::terraform::address::{Address, Invalid, Platform, Version};
use crate::text;

pub const RULESET_PREFIX: &str = "tflint-ruleset-";
/// A cache or an unpacked mirror has each provider at this depth.
pub const PACKAGE_DEPTH: usize = 5;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct PackageId(Arc<str>);

/// Providers and TFLint's plugins also differ in how an install completes: see `fs/install/draft.rs`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Provider,
    TflintPlugin,
}

/// Splits a path under the cache root into the package's own path and the path inside the package. Returns `None` for a
/// directory above the packages.
pub fn split_path(path: &str) -> Option<(&str, &str)> {
    let depth: usize = if path.starts_with(RULESET_PREFIX) { 1 } else { PACKAGE_DEPTH };
    let mut slashes = path.match_indices('/').map(|(index, _)| index).chain([path.len()]);
    let (position, rest) = path.split_at(slashes.nth(depth - 1)?);
    Some((position, rest.strip_prefix('/').unwrap_or(rest)))
}

impl PackageId {
    pub fn provider(address: &Address, version: &Version, platform: &Platform) -> Result<Self, Invalid> {
        format!("{address}/{version}/{platform}").parse()
    }

    pub fn path(&self) -> &str {
        &self.0
    }

    fn last(&self) -> &str {
        self.0.rsplit('/').next().unwrap_or_default()
    }

    pub fn kind(&self) -> Kind {
        if self.last().starts_with(RULESET_PREFIX) { Kind::TflintPlugin } else { Kind::Provider }
    }

    pub fn is_provider(&self) -> bool {
        self.kind() == Kind::Provider
    }

    /// Whether the package is a directory of files, and not one file.
    pub fn is_directory(&self) -> bool {
        match self.kind() {
            Kind::Provider => true,
            Kind::TflintPlugin => false,
        }
    }

    /// `HOST/NAMESPACE/TYPE`, a plugin's `HOST/OWNER/REPO`, or a hand-installed plugin's file name.
    pub fn address(&self) -> &str {
        self.0.rsplitn(3, '/').last().unwrap_or_default()
    }

    pub fn version(&self) -> Option<&str> {
        self.0.split('/').nth(3)
    }

    /// Returns a provider's `OS_ARCH`, or `None` for a TFLint plugin, whose layout does not record one.
    pub fn platform(&self) -> Option<&str> {
        self.is_provider().then(|| self.last())
    }

    /// Returns `ADDRESS@VERSION`, or the address if there is no version, as the command line selects this package.
    pub fn selector(&self) -> String {
        self.version().map_or_else(|| self.address().to_owned(), |version| format!("{}@{version}", self.address()))
    }

    /// Returns the name of a file in the package: its path, or the plugin's file name if the path is empty.
    pub fn file_name<'a>(&'a self, path: &'a str) -> &'a str {
        if path.is_empty() { self.last() } else { path }
    }

    pub fn executable_name(&self) -> String {
        match self.0.split('/').nth(2) {
            Some(name) if self.is_provider() => format!("terraform-provider-{name}"),
            _ => self.last().to_owned(),
        }
    }

    /// Whether the client would run a file at this path inside the package.
    pub fn is_executable(&self, path: &str) -> bool {
        if !self.is_directory() {
            return path.is_empty();
        }
        let suffix: Option<&str> = path.strip_prefix(&self.executable_name());
        !path.contains('/') && suffix.is_some_and(|suffix| suffix.is_empty() || suffix.starts_with(['_', '.']))
    }

    /// The key by which tables sort packages: the address, then the version as a number.
    pub fn sort_key(&self) -> (String, Option<Version>, Self) {
        (self.address().to_owned(), self.version().and_then(|version| version.parse().ok()), self.clone())
    }
}

impl FromStr for PackageId {
    type Err = Invalid;

    fn from_str(path: &str) -> Result<Self, Invalid> {
        let invalid = |rule: &'static str| Invalid::new("package path", path, rule);
        if !matches!(split_path(path), Some((position, _)) if position == path) {
            return Err(invalid(
                "it must be HOST/NAMESPACE/TYPE/VERSION/OS_ARCH or HOST/OWNER/REPO/VERSION/tflint-ruleset-NAME",
            ));
        }
        let is_bad = |part: &[u8]| matches!(part, b"" | b"." | b"..") || part.len() > 255;
        if path.as_bytes().split(|byte| *byte == b'/').any(is_bad) || path.contains(text::is_unprintable) {
            return Err(invalid("each part must be a printable name of at most 255 bytes"));
        }
        let id: Self = Self(path.into());
        if let (Some(version), Some(platform)) = (id.version(), id.platform()) {
            version.parse::<Version>()?;
            platform.parse::<Platform>()?;
        }
        Ok(id)
    }
}

impl TryFrom<String> for PackageId {
    type Error = Invalid;

    fn try_from(path: String) -> Result<Self, Invalid> {
        path.parse()
    }
}

impl Borrow<str> for PackageId {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for PackageId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.version() {
            Some(_) => write!(formatter, "{} ({})", self.selector(), self.last()),
            None => formatter.write_str(&self.0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_split_at_the_package() {
        assert_eq!(split_path(""), None);
        assert_eq!(split_path("h/n/t/1.0.0"), None);
        assert_eq!(split_path("h/n/t/1.0.0/a_b"), Some(("h/n/t/1.0.0/a_b", "")));
        assert_eq!(split_path("h/n/t/1.0.0/a_b/docs/x"), Some(("h/n/t/1.0.0/a_b", "docs/x")));
        assert_eq!(split_path("tflint-ruleset-x"), Some(("tflint-ruleset-x", "")));
    }

    #[test]
    fn shapes() {
        let plugin: PackageId = "github.com/Acme/repo/latest/tflint-ruleset-a_b".parse().unwrap();
        assert_eq!(
            (plugin.address(), plugin.version(), plugin.platform()),
            ("github.com/Acme/repo", Some("latest"), None)
        );
        for bad in [
            "h/n/t/1.0.0",
            "h/n/t/v1/a_b",
            "h/../t/1.0.0/a_b",
            "h/n/t/1.0.0/a_b.lock",
            "h/n/t/1.0.0/a_b/",
            "h\n/n/t/1/a_b",
        ] {
            assert!(bad.parse::<PackageId>().is_err(), "{bad:?}");
        }
    }

    #[test]
    fn the_executable_is_named_after_the_type() {
        let id: PackageId = "h/n/aws/1.0.0/a_b".parse().unwrap();
        for name in ["terraform-provider-aws", "terraform-provider-aws_v1_x5", "terraform-provider-aws.exe"] {
            assert!(id.is_executable(name), "{name}");
        }
        for name in ["terraform-provider-awscc", "bin/terraform-provider-aws", "terraform-provider-aws_d/x", ""] {
            assert!(!id.is_executable(name), "{name}");
        }
    }
}
