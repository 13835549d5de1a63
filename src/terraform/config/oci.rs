//! The repository that an `oci_mirror` block gives a provider.

mod credentials;

use std::fmt;

use hcl::Template;
use hcl::eval::{Context, Evaluate};

use crate::terraform::address::Address;

pub use credentials::{OciCredentials, OciLogin};

/// The parser of templates takes a long time, and much stack, over deep ones.
const MAX_LENGTH: usize = 2048;
const MAX_OPERATORS: usize = 64;
const MAX_BRACKETS: usize = 12;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct OciRepository {
    /// `HOST[:PORT]`.
    pub host: String,
    pub path: String,
}

impl OciRepository {
    /// `template` is in HCL 2, with the variables `hostname`, `namespace` and `type`.
    pub fn of(template: &str, address: &Address) -> Result<Self, String> {
        let count = |marks: &[char]| template.matches(marks).count();
        if template.len() > MAX_LENGTH
            || count(&['{', '[', '(']) > MAX_BRACKETS
            || count(&['?', '!', '-']) > MAX_OPERATORS
        {
            return Err(format!(
                "a repository_template of over {MAX_LENGTH} bytes or {MAX_BRACKETS} brackets is unsupported"
            ));
        }
        let mut context: Context<'_> = Context::new();
        context.declare_var("hostname", address.host.to_ascii());
        context.declare_var("namespace", address.namespace.as_str());
        context.declare_var("type", address.name.as_str());
        let parsed: Template = template.parse().map_err(|_| "the repository_template is no HCL template".to_owned())?;
        let name: String =
            parsed.evaluate(&context).map_err(|error| format!("the repository_template fails: {error}"))?;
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
            // It is not quoted, because it may have a login in it.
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
