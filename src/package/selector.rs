//! `[HOST/]NAMESPACE/TYPE[@VERSION]`: how the command line names packages that are in the store.

use std::fmt;
use std::str::FromStr;

use super::PackageId;
use crate::address::{Address, Invalid, Version};

/// With no host it matches every host, and with no version every version.
#[derive(Clone, Debug)]
pub struct Selector {
    typed: String,
    /// The last parts of the address, in lower case.
    parts: Vec<String>,
    version: Option<String>,
}

impl Selector {
    pub fn matches(&self, id: &PackageId) -> bool {
        let address: String = id.address().to_lowercase();
        let parts: Vec<String> = address.split('/').map(str::to_owned).collect();
        parts.ends_with(&self.parts)
            && self.version.as_deref().is_none_or(|ours| id.version().is_some_and(|theirs| same_version(ours, theirs)))
    }
}

fn same_version(ours: &str, theirs: &str) -> bool {
    ours == theirs || ours.parse::<Version>().is_ok_and(|ours| theirs.parse() == Ok(ours))
}

impl FromStr for Selector {
    type Err = Invalid;

    fn from_str(typed: &str) -> Result<Self, Invalid> {
        let (address, version): (&str, Option<&str>) =
            typed.split_once('@').map_or((typed, None), |(a, v)| (a, Some(v)));
        let depth: usize = address.split('/').count();
        if depth > 3 || address.split('/').any(str::is_empty) || version == Some("") {
            return Err(Invalid::new("package", typed, "write [HOST/]NAMESPACE/TYPE[@VERSION]"));
        }
        // A TFLint source need not be a valid provider address.
        let normal: String =
            address.parse::<Address>().map_or_else(|_| address.to_lowercase(), |address| address.to_string());
        let mut parts: Vec<String> = normal.split('/').map(str::to_owned).collect();
        parts.drain(..parts.len().saturating_sub(depth));
        Ok(Self { typed: typed.to_owned(), parts, version: version.map(str::to_owned) })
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
        ] {
            assert_eq!(typed.parse::<Selector>().unwrap().matches(&id), expected, "{typed}");
        }
    }
}
