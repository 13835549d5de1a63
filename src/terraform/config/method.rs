//! The methods of a `provider_installation` block.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::syntax::{Entry, Value};
use super::{Client, ConfigError, OciRepository};
use crate::terraform::address::Address;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    Direct,
    Directory(PathBuf),
    Network(String),
    /// The `repository_template` of OpenTofu's `oci_mirror`.
    Oci(String),
    /// A method that is not understood, which fails each provider that it may cover. The clients warn and try the next
    /// method, which may be the very registry that this one was to replace.
    Faulty(ConfigError),
}

#[derive(Clone, Debug)]
pub struct Method {
    pub location: Location,
    /// OpenTofu 1.12's setting, with which a mirror's hashes for every platform go into the lock file.
    pub trusts_all_hashes: bool,
    include: Vec<Pattern>,
    exclude: Vec<Pattern>,
}

/// An `include` or `exclude` pattern, kept as a prefix: the parts that are not `*`, each followed by a slash.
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

/// Parses the methods of a `provider_installation` block. `at` makes an error from a file offset and a cause.
pub(super) fn parse_all(client: Client, block: &Value, at: impl Fn(usize, String) -> ConfigError) -> Vec<Method> {
    // `dev_overrides` says what to run, not where to download from.
    let entries = block.entries().filter(|entry| entry.key != "dev_overrides");
    let bodies = entries.flat_map(|entry| entry.value.bodies().iter().map(move |body| (entry, body)));
    let parse = |(entry, body): (&Entry, &Value)| {
        let patterns = |name: &str| -> Result<Vec<Pattern>, String> {
            body.texts(name)?.iter().map(|text| Pattern::parse(client, text)).collect()
        };
        let (location, include, exclude) = match (patterns("include"), patterns("exclude")) {
            (Ok(include), Ok(exclude)) => (location(client, &entry.key, body, &include), include, exclude),
            (Err(cause), _) | (_, Err(cause)) => (Err(cause), Vec::new(), Vec::new()),
        };
        let location: Location = location.unwrap_or_else(|cause| Location::Faulty(at(entry.offset, cause)));
        Method { location, trusts_all_hashes: body.text("trust_all_hashes") == Some("true"), include, exclude }
    };
    bodies.map(parse).collect()
}

fn location(client: Client, kind: &str, body: &Value, include: &[Pattern]) -> Result<Location, String> {
    let required =
        |name: &str| body.text(name).filter(|text| !text.is_empty()).ok_or_else(|| format!("{kind} needs a {name}"));
    // A label parses as a nested block, which would hide the method's own settings.
    if !matches!(body, Value::Object(_)) || body.entries().any(|entry| matches!(entry.value, Value::Object(_))) {
        return Err(format!("{kind:?} must be a block with no label"));
    }
    match (kind, client) {
        ("direct", _) => Ok(Location::Direct),
        ("filesystem_mirror", _) => Ok(Location::Directory(required("path")?.into())),
        ("network_mirror", _) => Ok(Location::Network(required("url")?.to_owned())),
        ("oci_mirror", Client::Terraform) => {
            Err("only OpenTofu can read an oci_mirror, so give --client opentofu".to_owned())
        }
        ("oci_mirror", Client::OpenTofu) => {
            let template: &str = required("repository_template")?;
            // The template must use each part of the address that can vary, or two providers would share a repository.
            for (index, variable) in ["hostname", "namespace", "type"].into_iter().enumerate() {
                let fixed: BTreeSet<&str> =
                    include.iter().filter_map(|pattern| pattern.0.split_terminator('/').nth(index)).collect();
                if fixed.len() != 1 && !template.split_once("${").is_some_and(|(_, rest)| rest.contains(variable)) {
                    return Err(format!(
                        "the repository_template must use ${{{variable}}}, unless `include` allows only one"
                    ));
                }
            }
            // Validate the template with the same sample provider as OpenTofu.
            let example: Address = "example.com/example-namespace/example-type".parse().map_err(|_| String::new())?;
            OciRepository::of(template, &example)?;
            Ok(Location::Oci(template.to_owned()))
        }
        (other, _) => Err(format!("{other:?} is not a provider installation method")),
    }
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
