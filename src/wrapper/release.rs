//! Which client a program is, and how that release installs providers.

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde::{Deserialize, Serialize};

use super::arguments::ARGUMENT_VARIABLES;
use super::client::{Program, fingerprint};
use super::scratch::{self, VERSION_PREFIX};
use crate::store::Limits;
use crate::sys;
use crate::terraform::address::{Platform, Version};
use crate::terraform::config::Client;
use crate::terraform::programs::is_real_client;
use crate::terraform::project::Dialect;

/// What differs between client releases. An unknown newer release is treated as the newest known one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Release {
    pub client: Client,
    /// The client's platform, which under emulation is not this machine's.
    pub platform: Platform,
    has_tests: bool,
    has_tofu_files: bool,
    /// Whether the client has OpenTofu 1.10's installer, which differs in four ways that matter here:
    ///
    /// - It hashes a cached package once, where the old one does so three times.
    /// - It renews the `constraints` of a provider that is installed already.
    /// - It locks those of a mirror's hashes that match the zip.
    /// - It keeps the version that a Terraform lock file has for a `hashicorp` provider.
    pub has_new_installer: bool,
    /// Whether the client locks the hashes that its registry lists for other platforms.
    pub locks_listed_hashes: bool,
    /// Whether the client skips installing a provider that is in `dev_overrides`.
    pub skips_overridden: bool,
}

impl Default for Release {
    fn default() -> Self {
        Self::newest(Client::Terraform)
    }
}

impl Release {
    pub fn newest(client: Client) -> Self {
        Self::new(client, [u64::MAX; 3], Platform::native())
    }

    fn new(client: Client, version: [u64; 3], platform: Platform) -> Self {
        let is_opentofu_since = |minor: u64| client == Client::OpenTofu && version >= [1, minor, 0];
        Self {
            client,
            platform,
            has_tests: version >= [1, 6, 0],
            has_tofu_files: is_opentofu_since(8),
            has_new_installer: is_opentofu_since(10),
            locks_listed_hashes: is_opentofu_since(12),
            skips_overridden: client == Client::Terraform && version >= [1, 15, 0],
        }
    }

    /// Runs `version`. Only a real client's answer is cached, because a shim's depends on where it runs.
    pub fn of(program: &Program, chdir: Option<&Path>) -> Option<Self> {
        let cache: Option<PathBuf> = cache_file(program);
        if let Some(release) = cache.as_ref().and_then(|path| serde_json::from_slice(&std::fs::read(path).ok()?).ok()) {
            return Some(release);
        }
        let answer: Vec<u8> = version_command(program, chdir).output().ok()?.stdout;
        let release: Self = Self::parse(&String::from_utf8_lossy(&answer))?;
        // Sweep old answers here, because a host where each job brings its own client may never run `gc`.
        cache.iter().for_each(|_| scratch::sweep(Limits::MIN_IDLE, None));
        // The write need not be atomic: a truncated file fails to parse, and `version` runs again.
        let _ = cache.map(|path| std::fs::write(path, serde_json::to_vec(&release)?));
        Some(release)
    }

    /// Parses output such as `Terraform v1.15.5` and then `on linux_amd64`. A shim may print other words first.
    fn parse(answer: &str) -> Option<Self> {
        let words: Vec<&str> = answer.split_whitespace().collect();
        let named = |(index, pair): (usize, &[&str])| match pair {
            ["Terraform", version] => Some((index, Client::Terraform, version.strip_prefix('v')?.parse().ok()?)),
            ["OpenTofu", version] => Some((index, Client::OpenTofu, version.strip_prefix('v')?.parse().ok()?)),
            _ => None,
        };
        let (index, client, version): (usize, Client, Version) = words.windows(2).enumerate().find_map(named)?;
        let platform: Option<Platform> = words.iter().skip(index).find_map(|word| word.parse().ok());
        (version.numbers >= [1, 0, 0])
            .then(|| Self::new(client, version.numbers, platform.unwrap_or_else(Platform::native)))
    }

    pub fn dialect(&self) -> Dialect {
        Dialect {
            default_host: self.client.default_host(),
            has_tofu_files: self.has_tofu_files,
            has_tests: self.has_tests,
        }
    }
}

/// Builds the `version` command, without the stdin, flags and files meant for `init`: any of those can be a pipe.
fn version_command(program: &Program, chdir: Option<&Path>) -> Command {
    let chdir = chdir.into_iter().map(|directory| [OsString::from("-chdir"), directory.into()].join("=".as_ref()));
    let mut command: Command = program.command(&chdir.chain(["version".into()]).collect::<Vec<OsString>>());
    for name in ARGUMENT_VARIABLES.into_iter().chain(["TF_CLI_ARGS_version", "TF_LOG", "TF_LOG_CORE", "TF_LOG_PATH"]) {
        command.env_remove(name);
    }
    command.envs([("TF_CLI_CONFIG_FILE", "/dev/null"), ("CHECKPOINT_DISABLE", "1")]).stdin(Stdio::null());
    // The script of GitHub's `setup-terraform` would record this answer as the step's output.
    command.env("GITHUB_OUTPUT", "/dev/null");
    sys::die_with_this_process(&mut command);
    command
}

/// The file that caches the `version` answer of this exact binary. Returns `None` for a shim.
fn cache_file(program: &Program) -> Option<PathBuf> {
    let path: PathBuf = program.path.canonicalize().ok().filter(|path| is_real_client(path))?;
    let file = path.metadata().ok()?;
    let identity: String =
        fingerprint((env!("CARGO_PKG_VERSION"), path, file.ino(), file.len(), file.ctime(), file.ctime_nsec()));
    Some(scratch::directory().ok()?.join(format!("{VERSION_PREFIX}{identity}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_client_is_the_newest_known_one() {
        for version in ["1.12.0-rc1", "1.13.0", "2.0.0"] {
            let release = Release::parse(&format!("Installing a_b\nOpenTofu v{version}\r\non linux_arm64\n")).unwrap();
            assert!(release.locks_listed_hashes && release.platform.arch == "arm64", "{version}");
        }
        assert!(
            Release::parse("Terraform v2.0.0\n").is_some_and(|release| release.has_tests && !release.has_new_installer)
        );
        assert!(
            ["", "Terraform v0.14.0\n", "Something v1.5.0\n"].iter().all(|answer| Release::parse(answer).is_none())
        );
    }
}
