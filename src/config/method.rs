//! The methods of a `provider_installation` block.

use std::path::PathBuf;

use super::Client;
use super::syntax::Value;
use crate::address::Address;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    Direct,
    Directory(PathBuf),
    Network(String),
    /// OpenTofu's `oci_mirror`.
    Oci,
}

#[derive(Clone, Debug)]
pub struct Method {
    pub location: Location,
    /// OpenTofu 1.12's setting, with which a mirror's hashes for every platform go into the lock file.
    pub trusts_all_hashes: bool,
    include: Vec<Pattern>,
    exclude: Vec<Pattern>,
}

/// The parts that are not `*`, each followed by a slash.
#[derive(Clone, Debug)]
struct Pattern(String);

impl Pattern {
    fn parse(client: Client, text: &str) -> Result<Self, String> {
        let invalid = || format!("{text:?} is not a pattern: write [HOST/]NAMESPACE/TYPE, with * for the last parts");
        let mut parts: Vec<&str> = text.split('/').collect();
        if parts.len() == 2 {
            parts.insert(0, client.default_host());
        }
        let fixed: usize = parts.iter().take_while(|part| **part != "*").count();
        if parts.len() != 3 || parts.iter().skip(fixed).any(|part| *part != "*") {
            return Err(invalid());
        }
        let sample: Vec<&str> = parts.iter().map(|part| if *part == "*" { "any" } else { part }).collect();
        let normal: String = sample.join("/").parse::<Address>().map_err(|_| invalid())?.to_string();
        Ok(Self(normal.split('/').take(fixed).map(|part| format!("{part}/")).collect()))
    }

    fn matches(&self, address: &Address) -> bool {
        format!("{address}/").starts_with(&self.0)
    }
}

impl Method {
    pub fn covers(&self, address: &Address) -> bool {
        let any = |patterns: &[Pattern]| patterns.iter().any(|pattern| pattern.matches(address));
        (self.include.is_empty() || any(&self.include)) && !any(&self.exclude)
    }
}

pub(super) fn parse_all(client: Client, block: &Value) -> Result<Vec<Method>, String> {
    let mut methods: Vec<Method> = Vec::new();
    for entry in block.entries() {
        for body in entry.value.bodies() {
            let required = |name: &str| body.text(name).ok_or_else(|| format!("{} needs a {name}", entry.key));
            let location: Location = match entry.key.as_str() {
                "direct" => Location::Direct,
                "filesystem_mirror" => Location::Directory(required("path")?.into()),
                "network_mirror" => Location::Network(required("url")?.to_owned()),
                "oci_mirror" => Location::Oci,
                // They say what to run, not where to download from.
                "dev_overrides" => continue,
                other => return Err(format!("{other:?} is not a provider installation method")),
            };
            let patterns = |name: &str| -> Result<Vec<Pattern>, String> {
                body.texts(name)?.iter().map(|text| Pattern::parse(client, text)).collect()
            };
            let trusts_all_hashes: bool = body.text("trust_all_hashes") == Some("true");
            methods.push(Method {
                location,
                trusts_all_hashes,
                include: patterns("include")?,
                exclude: patterns("exclude")?,
            });
        }
    }
    Ok(methods)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_whole_parts() {
        let address: Address = "hashicorp/aws".parse().unwrap();
        let verdict = |client, text| Pattern::parse(client, text).ok().map(|pattern| pattern.matches(&address));
        for text in ["*/*/*", "*/*", "HashiCorp/*", "registry.terraform.io:443/*/*", "hashicorp/aws"] {
            assert_eq!(verdict(Client::Terraform, text), Some(true), "{text}");
        }
        for text in ["hashicorp/aw", "hashi/*", "example.com/*/*"] {
            assert_eq!(verdict(Client::Terraform, text), Some(false), "{text}");
        }
        for text in ["*", "aws", "*/aws", "*/hashicorp/*", "hashicorp/a*", "a/b/c/d"] {
            assert_eq!(verdict(Client::Terraform, text), None, "{text}");
        }
        assert_eq!(verdict(Client::OpenTofu, "hashicorp/aws"), Some(false));
    }
}
