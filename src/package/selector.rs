//! `[HOST/]NAMESPACE/TYPE[@CONSTRAINT]`: how the command line names packages that are in the store.

use std::fmt;
use std::str::FromStr;

use globset::{Glob, GlobMatcher};
use serde::{Deserialize, Serialize};

use super::PackageId;
use crate::terraform::address::{Address, Constraint, Invalid};

/// A pattern for packages. With no host it matches every host, and with no constraint every version. `*` is a wildcard.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Selector {
    typed: String,
    /// The parts of the address that were given, in lowercase. They match the end of a package's address.
    parts: Vec<Pattern>,
    versions: Versions,
}

#[derive(Clone, Debug)]
enum Pattern {
    Exact(String),
    Glob(GlobMatcher),
}

#[derive(Clone, Debug, PartialEq)]
enum Versions {
    Any,
    Constraint(Constraint),
    /// A version that is matched as text, such as `1.*` or a TFLint plugin's version that is not a number.
    Text(Pattern),
}

impl Pattern {
    fn new(text: &str) -> Self {
        let escaped: Vec<String> = text.split('*').filter(|piece| !piece.is_empty()).map(globset::escape).collect();
        let star = |is_there: bool| if is_there { "*" } else { "" };
        let glob: String = match escaped.as_slice() {
            [] => "*".to_owned(),
            _ => format!("{}{}{}", star(text.starts_with('*')), escaped.join("*"), star(text.ends_with('*'))),
        };
        match text.contains('*').then(|| Glob::new(&glob)) {
            Some(Ok(glob)) => Self::Glob(glob.compile_matcher()),
            _ => Self::Exact(text.to_owned()),
        }
    }

    fn matches(&self, text: &str) -> bool {
        match self {
            Self::Exact(exact) => exact == text,
            Self::Glob(glob) => glob.is_match(text),
        }
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Exact(ours), Self::Exact(theirs)) => ours == theirs,
            (Self::Glob(ours), Self::Glob(theirs)) => ours.glob() == theirs.glob(),
            _ => false,
        }
    }
}

impl Selector {
    pub fn any() -> Self {
        Self { typed: "*".to_owned(), parts: vec![Pattern::new("*")], versions: Versions::Any }
    }

    pub fn matches(&self, id: &PackageId) -> bool {
        self.matches_release(id.address(), id.version())
    }

    pub fn matches_release(&self, address: &str, version: Option<&str>) -> bool {
        let address: String = address.to_lowercase();
        let mut parts = address.rsplit('/');
        self.parts.iter().rev().all(|pattern| parts.next().is_some_and(|part| pattern.matches(part)))
            && match &self.versions {
                Versions::Any => true,
                Versions::Constraint(constraint) => {
                    version.and_then(|text| text.parse().ok()).is_some_and(|version| constraint.covers(&version))
                }
                Versions::Text(pattern) => version.is_some_and(|text| pattern.matches(text)),
            }
    }

    /// Fails if the selector names a version that no provider can have, such as `latest`.
    pub fn require_possible(&self) -> Result<(), Invalid> {
        match &self.versions {
            Versions::Text(Pattern::Exact(text)) => text.parse::<Constraint>().map(drop),
            _ => Ok(()),
        }
    }
}

/// Two selectors are equal if they differ only in how they are typed.
impl PartialEq for Selector {
    fn eq(&self, other: &Self) -> bool {
        self.parts == other.parts && self.versions == other.versions
    }
}

fn versions(text: &str) -> Result<Versions, Invalid> {
    let is_text: bool = text.chars().all(|character| character.is_alphanumeric() || "*.-+_".contains(character));
    match text.parse::<Constraint>() {
        Ok(constraint) => Ok(Versions::Constraint(constraint)),
        Err(_) if text == "*" => Ok(Versions::Any),
        Err(_) if is_text => Ok(Versions::Text(Pattern::new(text))),
        Err(invalid) => Err(invalid),
    }
}

impl FromStr for Selector {
    type Err = Invalid;

    fn from_str(typed: &str) -> Result<Self, Invalid> {
        let (address, version): (&str, Option<&str>) = typed
            .split_once('@')
            .map_or((typed.trim(), None), |(address, version)| (address.trim(), Some(version.trim())));
        let depth: usize = address.split('/').count();
        let is_bad = |part: &str| part.is_empty() || part.contains(['<', '>', '=', ',']);
        if depth > 3 || address.split('/').any(is_bad) || version == Some("") {
            return Err(Invalid::new("package", typed, "write [HOST/]NAMESPACE/TYPE[@CONSTRAINT]"));
        }
        // A TFLint source need not be a valid provider address.
        let normal: String =
            address.parse::<Address>().map_or_else(|_| address.to_lowercase(), |address| address.to_string());
        let mut parts: Vec<Pattern> = normal.split('/').map(Pattern::new).collect();
        parts.drain(..parts.len().saturating_sub(depth));
        Ok(Self { typed: typed.trim().to_owned(), parts, versions: version.map_or(Ok(Versions::Any), versions)? })
    }
}

impl TryFrom<String> for Selector {
    type Error = Invalid;

    fn try_from(typed: String) -> Result<Self, Invalid> {
        typed.parse()
    }
}

impl From<Selector> for String {
    fn from(selector: Selector) -> Self {
        selector.typed
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.typed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_left_out_matches_anything() {
        let id: PackageId = "registry.opentofu.org/datadog/datadog/3.1.0/linux_amd64".parse().unwrap();
        for (typed, expected) in [
            ("DataDog/datadog", true),
            ("datadog@3.1", true),
            ("Registry.OpenTofu.org:443/datadog/datadog@3.1.0", true),
            ("registry.terraform.io/datadog/datadog", false),
            ("dog/datadog", false),
            ("datadog/datadog@3.1.0+x", false),
            ("*", true),
            ("*/*/*@*", true),
            ("DataDog/*", true),
            ("datadog/d**g@3.*", true),
            ("datadog/d?tadog*", false),
            ("acme/*", false),
            ("datadog@3.2.*", false),
            ("datadog @ >= 3, < 3.2", true),
            ("datadog@~> 3.2", false),
            ("datadog@latest", false),
        ] {
            assert_eq!(typed.parse::<Selector>().unwrap().matches(&id), expected, "{typed}");
        }
        for typed in ["a/b@^1.2", "a/b@>= x", "a/b >= 1", "a//b", "a/b@", "a/b/c/d"] {
            assert!(typed.parse::<Selector>().is_err(), "{typed}");
        }
    }

    #[test]
    fn a_range_takes_in_prereleases() {
        let id: PackageId = "h/n/t/1.5.0-rc1/a_b".parse().unwrap();
        assert!("t@< 2.0".parse::<Selector>().unwrap().matches(&id));
        assert!(!"t@1.5.0".parse::<Selector>().unwrap().matches(&id));
    }
}
