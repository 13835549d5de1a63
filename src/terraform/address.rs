//! Provider addresses, versions and platforms, normalised as the clients normalise them.

mod constraint;
mod version;

use std::fmt;
use std::str::FromStr;

use idna::uts46::{AsciiDenyList, Hyphens, Uts46};

pub use constraint::Constraint;
pub use version::Version;

pub const DEFAULT_HOST: &str = "registry.terraform.io";
pub const OPENTOFU_HOST: &str = "registry.opentofu.org";
pub const DEFAULT_NAMESPACE: &str = "hashicorp";

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not a valid {what}: {rule}")]
pub struct Invalid {
    pub what: &'static str,
    pub text: String,
    pub rule: &'static str,
}

impl Invalid {
    pub fn new(what: &'static str, text: &str, rule: &'static str) -> Self {
        Self { what, text: text.to_owned(), rule }
    }
}

/// Normalises a name by UTS 46, to the Unicode form that paths and lock files hold.
fn fold(name: &str) -> Option<String> {
    let (folded, outcome) = Uts46::new().to_unicode(name.as_bytes(), AsciiDenyList::STD3, Hyphens::Check);
    outcome.ok().map(|()| folded.into_owned())
}

/// A registry's host name in its Unicode form, with the port unless that is 443.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Host(String);

impl FromStr for Host {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let invalid = |rule: &'static str| Invalid::new("host name", text, rule);
        let (name, port): (&str, &str) = text.split_once(':').unwrap_or((text, "443"));
        let port: u16 = decimal(port).ok_or_else(|| invalid("a port is a number up to 65535"))?;
        if name.split('.').any(|label| label.to_ascii_lowercase().starts_with("xn--")) {
            return Err(invalid("write it in Unicode, not punycode"));
        }
        let name: String = fold(name)
            .filter(|name| !name.split('.').any(str::is_empty))
            .ok_or_else(|| invalid("use letters, digits and hyphens, joined by single dots"))?;
        Ok(Self(if port == 443 { name } else { format!("{name}:{port}") }))
    }
}

impl Host {
    /// Like `parse`, but it also takes punycode, as URLs and variable names have it.
    pub fn from_ascii(text: &str) -> Result<Self, Invalid> {
        let (name, port): (&str, &str) = text.split_once(':').unwrap_or((text, "443"));
        format!("{}:{port}", fold(name).as_deref().unwrap_or(name)).parse()
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The host name in punycode, with any port.
    pub fn to_ascii(&self) -> String {
        let (name, port): (&str, &str) = self.0.split_at(self.0.find(':').unwrap_or(self.0.len()));
        idna::domain_to_ascii(name).map_or_else(|_| self.0.clone(), |name| name + port)
    }
}

impl fmt::Display for Host {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// Parses a number of digits only. `str::parse` would accept a sign too.
fn decimal<T: FromStr>(text: &str) -> Option<T> {
    text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse().ok()).flatten()
}

fn label(text: &str) -> Option<String> {
    fold(text).filter(|label| !label.is_empty() && !label.contains('.') && !label.contains("--"))
}

const LABEL_RULE: &str = "use letters, digits and single hyphens, with no hyphen at either end";

fn namespace(text: &str) -> Result<String, Invalid> {
    // Terraform 1.16 allows underscores here, which UTS 46 does not.
    let parts: Option<Vec<String>> = text.split('_').map(label).collect();
    parts.map(|parts| parts.join("_")).ok_or_else(|| Invalid::new("namespace", text, LABEL_RULE))
}

fn provider_type(text: &str) -> Result<String, Invalid> {
    let invalid = |rule: &'static str| Invalid::new("provider type", text, rule);
    let name: String = label(text).ok_or_else(|| invalid(LABEL_RULE))?;
    if name.starts_with("terraform-") {
        return Err(invalid("leave out the \"terraform-\" or \"terraform-provider-\" prefix"));
    }
    Ok(name)
}

/// `host/namespace/type`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Address {
    pub host: Host,
    pub namespace: String,
    pub name: String,
}

impl Address {
    pub fn new(host: &str, namespace_text: &str, name: &str) -> Result<Self, Invalid> {
        Ok(Self { host: host.parse()?, namespace: namespace(namespace_text)?, name: provider_type(name)? })
    }

    pub fn parse_on(default_host: &str, text: &str) -> Result<Self, Invalid> {
        match text.split('/').collect::<Vec<&str>>().as_slice() {
            [name] => Self::new(default_host, DEFAULT_NAMESPACE, name),
            [namespace, name] => Self::new(default_host, namespace, name),
            [host, namespace, name] => Self::new(host, namespace, name),
            _ => Err(Invalid::new("provider address", text, "write [HOST/]NAMESPACE/TYPE")),
        }
    }
}

impl FromStr for Address {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        Self::parse_on(DEFAULT_HOST, text)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}/{}", self.host, self.namespace, self.name)
    }
}

/// `os_arch`, in Go's names.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct Platform {
    pub os: String,
    pub arch: String,
}

impl Platform {
    pub fn native() -> Self {
        let arch: &str = match std::env::consts::ARCH {
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            "x86" => "386",
            "powerpc64" => "ppc64le",
            "loongarch64" => "loong64",
            other => other,
        };
        let os: &str = if cfg!(target_os = "macos") { "darwin" } else { std::env::consts::OS };
        Self { os: os.to_owned(), arch: arch.to_owned() }
    }
}

impl FromStr for Platform {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let is_word = |word: &str| !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || c == '-');
        match text.split_once('_') {
            Some((os, arch)) if is_word(os) && is_word(arch) => Ok(Self { os: os.to_owned(), arch: arch.to_owned() }),
            _ => Err(Invalid::new("platform", text, "write OS_ARCH, such as linux_amd64")),
        }
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}_{}", self.os, self.arch)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_normalised() {
        for (typed, normal) in [
            ("aws", "registry.terraform.io/hashicorp/aws"),
            ("DataDog/Datadog", "registry.terraform.io/datadog/datadog"),
            ("Example.COM:443/a/b", "example.com/a/b"),
            ("localhost:08443/a/b", "localhost:8443/a/b"),
            ("MÜNCHEN.example/my_org/straße", "münchen.example/my_org/straße"),
        ] {
            assert_eq!(typed.parse::<Address>().unwrap().to_string(), normal);
        }
    }

    #[test]
    fn bad_addresses_are_refused() {
        for typed in [
            "",
            "a//b",
            "a/b/c/d",
            "a/b.c",
            "a/b--c",
            "a/-b",
            "a/b_c",
            "a/terraform-provider-b",
            "a..b/c/d",
            "a_b/c/d",
            "xn--mnchen-3ya.example/a/b",
            "h:65536/a/b",
            "h:+1/a/b",
            "h:/a/b",
            "[::1]/a/b",
            "../a/b",
            "-/aws",
            "a/b\n",
        ] {
            assert!(typed.parse::<Address>().is_err(), "{typed:?}");
        }
    }

    #[test]
    fn a_platform_is_two_words() {
        assert_eq!("linux_386".parse::<Platform>().unwrap().arch, "386");
        for typed in ["linux", "a_b_c", "_a", "a_ b", "linux_amd64.lock", "a/b_c"] {
            assert!(typed.parse::<Platform>().is_err(), "{typed:?}");
        }
    }
}
