//! The names under which the clients are installed. The wrapper, the mount and `doctor` all go by this one list.
//! The mount lets any program install whose name starts with one, unless `PLUGINS` in `fs/client/policy.rs` excludes it.

use std::ffi::{OsStr, OsString};
use std::path::Path;

pub const NAMES: [&str; 4] = ["terraform", "tofu", "opentofu", "tflint"];

/// The size that tells a real client, which is larger, from a shim with the same name.
const LEAST_CLIENT_SIZE: u64 = 40 << 20;
const UNWRAPPED: &str = "-unwrapped";

/// Whether the name is one of [`NAMES`], perhaps with a version, as in `terraform1.9.8` and `tofu-1.11`. GitHub's
/// `setup-terraform` and `setup-opentofu` add `-bin`.
pub fn is_client_name(name: &OsStr) -> bool {
    let name: &str = name.to_str().unwrap_or_default();
    let Some(rest) = NAMES.iter().find_map(|client| name.strip_prefix(client)) else { return false };
    let version: &str = rest.trim_start_matches(['-', '_', '@']).trim_start_matches('v');
    rest.is_empty() || rest == "-bin" || version.starts_with(|first: char| first.is_ascii_digit())
}

/// The name of a client that has been wrapped in place, such as `terraform-unwrapped1.9.8.0badcafe`. The mount lets it
/// install, but it does not look like another version to a tool that lists the directory.
pub fn unwrapped_name(name: &OsStr, tag: u64) -> OsString {
    let name: &str = name.to_str().unwrap_or_default();
    let client: &str = NAMES.into_iter().find(|client| name.starts_with(client)).unwrap_or_default();
    format!("{}.{tag:08x}", name.replacen(client, &format!("{client}{UNWRAPPED}"), 1)).into()
}

/// The name from which [`unwrapped_name`] made this one, if it did.
pub fn first_name(unwrapped: &OsStr) -> Option<OsString> {
    let (name, tag): (&str, &str) = unwrapped.to_str()?.rsplit_once('.')?;
    let first: OsString = name.replacen(UNWRAPPED, "", 1).into();
    let is_made: bool = unwrapped_name(&first, u64::from_str_radix(tag, 16).ok()?) == unwrapped;
    (is_made && is_client_name(&first)).then_some(first)
}

/// Whether `path` leads to a client itself, and not to a shim. A shim is small, or links to a program of another name.
pub fn is_real_client(path: &Path) -> bool {
    let Ok(path) = path.canonicalize() else { return false };
    path.file_name().is_some_and(|name| is_client_name(name) || first_name(name).is_some())
        && path.metadata().is_ok_and(|file| file.len() >= LEAST_CLIENT_SIZE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unwrapped_name_is_no_version_and_leads_back() {
        for name in ["terraform", "opentofu", "tofu1.11.5", "terraform_1.9", "terraform-bin", "tofu1-unwrapped"] {
            let unwrapped: OsString = unwrapped_name(name.as_ref(), 7);
            assert!(!is_client_name(&unwrapped), "{name}");
            assert_eq!((first_name(&unwrapped), first_name(name.as_ref())), (Some(name.into()), None));
        }
        assert_eq!(first_name("terraform-unwrapped.bad".as_ref()), None);
    }

    #[test]
    fn clients_are_told_from_their_neighbours() {
        for name in ["terraform", "opentofu", "terraform1.9.8", "terraform_1.9", "tofu-1.11.5", "terraform-v1.5"] {
            assert!(is_client_name(name.as_ref()), "{name}");
        }
        for name in ["terraform-docs", "terraformer", "tofuenv", "terragrunt", "tflint-ruleset-aws", ""] {
            assert!(!is_client_name(name.as_ref()), "{name}");
        }
    }
}
