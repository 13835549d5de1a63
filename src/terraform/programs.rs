//! The names under which the clients are installed. The wrapper, the mount and `doctor` all go by this one list.
//! The mount lets any program install whose name starts with one, unless `PLUGINS` in `fs/client/policy.rs` excludes it.

use std::ffi::OsStr;

pub const NAMES: [&str; 4] = ["terraform", "tofu", "opentofu", "tflint"];

/// Whether the name is one of [`NAMES`], perhaps with a version, as in `terraform1.9.8` and `tofu-1.11`.
pub fn is_client_name(name: &OsStr) -> bool {
    let name: &str = name.to_str().unwrap_or_default();
    let Some(rest) = NAMES.iter().find_map(|client| name.strip_prefix(client)) else { return false };
    let version: &str = rest.trim_start_matches(['-', '_', '@']).trim_start_matches('v');
    rest.is_empty() || version.starts_with(|first: char| first.is_ascii_digit())
}

#[cfg(test)]
mod tests {
    use super::*;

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
