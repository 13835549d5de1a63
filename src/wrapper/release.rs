//! Which client a program is, and how that release installs providers.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use anyhow::{Context, Result, bail};

use super::arguments::{ARGUMENT_VARIABLES, Init};
use super::client::{Program, fingerprint, is_client_name};
use super::scratch;
use crate::address::{Platform, Version};
use crate::config::Client;
use crate::project::Dialect;
use crate::sys;

/// The real clients are larger than this, and the shims that bear their names are smaller.
const LEAST_CLIENT_SIZE: u64 = 40 << 20;

#[derive(Clone, Debug)]
pub struct Release {
    pub client: Client,
    /// The 15 of 1.15.5.
    minor: u64,
    /// The client's own, which under emulation is not this machine's.
    pub platform: Platform,
}

impl Release {
    /// Asks the program. A real client's answer is remembered, but a shim's depends on where it runs.
    pub fn of(program: &Program, init: &Init) -> Result<Self> {
        let memory: Option<PathBuf> = memory_of(program);
        let remembered: Option<String> = memory.as_ref().and_then(|path| std::fs::read_to_string(path).ok());
        if let Some(release) = remembered.and_then(|answer| Self::parse(&answer).ok()) {
            return Ok(release);
        }
        let output: Output =
            quiet_command(program, &init.other_command("version")).output().context("cannot run it")?;
        let answer = String::from_utf8_lossy(&output.stdout);
        let release: Self = Self::parse(&answer)?;
        if let Some(path) = memory {
            // A file that is cut short does not parse, and only costs another question.
            let _ = std::fs::write(path, answer.as_bytes());
        }
        Ok(release)
    }

    /// The answer has a line such as `Terraform v1.15.5`, and then `on linux_amd64`.
    fn parse(answer: &str) -> Result<Self> {
        let after =
            |prefix: &str| answer.split_inclusive('\n').find_map(|line| line.strip_prefix(prefix)?.strip_suffix('\n'));
        let named = [(Client::Terraform, "Terraform", 0..=17), (Client::OpenTofu, "OpenTofu", 6..=12)];
        for (client, name, known) in named {
            let Some(Ok(version)) = after(&format!("{name} v")).map(str::parse::<Version>) else { continue };
            let [major, minor, _] = version.numbers;
            if major != 1 || !known.contains(&minor) {
                bail!("the wrapper knows {name} 1.{} to 1.{}, and this is {version}", known.start(), known.end());
            }
            let platform: Platform = after("on ").context("its `version` names no platform")?.parse()?;
            return Ok(Self { client, minor, platform });
        }
        bail!("its `version` is not that of Terraform or OpenTofu")
    }

    fn is_opentofu_since(&self, minor: u64) -> bool {
        self.client == Client::OpenTofu && self.minor >= minor
    }

    pub fn dialect(&self) -> Dialect {
        Dialect {
            default_host: self.client.default_host(),
            has_tofu_files: self.is_opentofu_since(8),
            has_tests: self.minor >= 6,
        }
    }

    /// OpenTofu 1.10 has a new installer, which differs in four ways that matter here:
    ///
    /// - It hashes a cached package once, where the old one does so three times.
    /// - It renews the `constraints` of a provider that is installed already.
    /// - It locks those of a mirror's hashes that match the zip.
    /// - It keeps the version that a Terraform lock file has for a `hashicorp` provider.
    pub fn has_new_installer(&self) -> bool {
        self.is_opentofu_since(10)
    }

    /// Whether it takes a cached package that no lock file vouches for, without being told to.
    pub fn trusts_any_cache(&self) -> bool {
        self.client == Client::Terraform && self.minor < 4
    }

    /// Whether `init` passes over a provider that is in `dev_overrides`.
    pub fn skips_overridden(&self) -> bool {
        self.client == Client::Terraform && self.minor >= 15
    }

    /// Whether it locks the hashes that its registry lists for other platforms.
    pub fn locks_listed_hashes(&self) -> bool {
        self.is_opentofu_since(12)
    }
}

/// A command of the wrapper's own. It gets no input, and none of the flags that are meant for `init`.
pub fn quiet_command(program: &Program, arguments: &[std::ffi::OsString]) -> Command {
    let mut command: Command = program.command(arguments);
    for name in ARGUMENT_VARIABLES.into_iter().chain(["TF_CLI_ARGS_get", "TF_CLI_ARGS_version"]) {
        command.env_remove(name);
    }
    sys::die_with_this_process(&mut command).env("CHECKPOINT_DISABLE", "1").stdin(Stdio::null());
    command
}

/// Where this very file's answer is kept, if it is a real client.
fn memory_of(program: &Program) -> Option<PathBuf> {
    let path: PathBuf = program.path.canonicalize().ok().filter(|path| path.file_name().is_some_and(is_client_name))?;
    let file = path.metadata().ok().filter(|file| file.len() >= LEAST_CLIENT_SIZE)?;
    let identity: String = fingerprint((path, file.ino(), file.len(), file.ctime(), file.ctime_nsec()));
    Some(scratch::directory().ok()?.join(format!("version-{identity}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_answer_of_a_known_release_counts() {
        let release =
            Release::parse("Installing...\nOpenTofu v1.12.0-rc1\non linux_arm64\n+ provider a/b v1.0.0\n").unwrap();
        assert!(release.locks_listed_hashes() && release.platform.arch == "arm64");
        for answer in ["", "Terraform v1.5.7\non linux_amd", "Terraform v0.14.0\n", "Terraform v2.0.0\non a_b\n"] {
            assert!(Release::parse(answer).is_err(), "{answer}");
        }
    }
}
