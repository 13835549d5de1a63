//! The repository that an `oci_mirror` block gives a provider.

mod credentials;

use std::fmt;

use crate::terraform::address::Address;

pub use credentials::{OciCredentials, OciLogin};

const COMPUTED: &str = "a repository_template with more than ${hostname}, ${namespace} and ${type} is unsupported; give each case \
     an oci_mirror block with its own `include`";

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct OciRepository {
    /// `HOST[:PORT]`.
    pub host: String,
    pub path: String,
}

impl OciRepository {
    /// Expands `template` for a provider. Supports only `hostname`, `namespace` and `type`, not OpenTofu's expressions.
    pub fn of(template: &str, address: &Address) -> Result<Self, String> {
        let mut pieces = template.split("${");
        let mut name: String = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            let (variable, rest): (&str, &str) = piece.split_once('}').unwrap_or_default();
            name += &match variable.trim() {
                "hostname" => address.host.to_ascii(),
                "namespace" => address.namespace.clone(),
                "type" => address.name.clone(),
                _ => return Err(COMPUTED.to_owned()),
            };
            name += rest;
        }
        let is_host =
            |host: &str| !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || ".-:[]".contains(c));
        let is_segment = |segment: &str| {
            segment.starts_with(|c: char| c.is_ascii_alphanumeric())
                && segment.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '.' | '_' | '-'))
        };
        match name.split_once('/') {
            Some((host, path)) if is_host(host) && path.split('/').all(is_segment) => {
                Ok(Self { host: host.to_owned(), path: path.to_owned() })
            }
            // Do not quote the name, which may hold a login.
            _ => Err("the repository_template must give HOST[:PORT]/PATH, with no scheme, tag or capitals in the path"
                .to_owned()),
        }
    }
}

impl fmt::Display for OciRepository {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.host, self.path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_three_variables_are_replaced() {
        let of = |template| OciRepository::of(template, &"h.io/n/t".parse().unwrap()).map(|name| name.to_string());
        assert_eq!(of("r.io:5/${hostname}/${ namespace }-${type}"), Ok("r.io:5/h.io/n-t".to_owned()));
        for computed in ["r.io/${type == \"a\" ? \"b\" : type}", "r.io/${type", "r.io/${name}"] {
            assert_eq!(of(computed), Err(COMPUTED.to_owned()));
        }
        assert!(of("r.io/%{ if true }${type}%{ endif }").is_err());
    }
}
