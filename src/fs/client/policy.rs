//! Who may install. The uid is the security boundary; the program's name only prevents accidents.

use std::path::Path;

use globset::{Glob, GlobMatcher};

use crate::control::mount_options::{Installers, MountOptions};
use crate::fs::error::Reason;
use crate::fs::host::Details;
use crate::package::Origin;
use crate::terraform::programs;

/// Prefixes of plugins' process names, cut to the 15 bytes that the kernel keeps.
const PLUGINS: [&str; 2] = ["terraform-provi", "tflint-ruleset-"];

/// Shell tools that people try on a cache. Their refusal does not suggest `--installer`, which would not help them.
const EVERYDAY_TOOLS: [&str; 14] =
    ["bash", "cp", "dash", "gtar", "install", "ln", "mkdir", "mv", "rsync", "sh", "tar", "touch", "unzip", "zsh"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Program {
    /// Terraform, OpenTofu, TFLint, or what `--installer` names.
    Client,
    /// Terragrunt may run TFLint in its own process, so it may install TFLint's plugins.
    Terragrunt,
    Other,
}

pub struct Policy {
    pub read_only: bool,
    keeps_private_out: bool,
    pub owner: u32,
    pub group: u32,
    distrusts_root: bool,
    uids: Vec<Installers>,
    programs: Vec<GlobMatcher>,
}

impl Policy {
    pub fn new(options: &MountOptions, owner: u32, group: u32) -> Self {
        Self {
            read_only: options.is_read_only(),
            keeps_private_out: options.keeps_private_out(),
            owner,
            group,
            distrusts_root: options.distrust_root,
            uids: options.allow_install.clone(),
            programs: options.installer.iter().map(Glob::compile_matcher).collect(),
        }
    }

    pub fn program(&self, Details { name, executable, .. }: &Details) -> Program {
        if self.is_installer(name) || executable.as_deref().is_some_and(|path| self.is_installer_path(path)) {
            Program::Client
        } else if name.starts_with("terragrunt") {
            Program::Terragrunt
        } else {
            Program::Other
        }
    }

    pub fn admit(&self, uid: u32, details: &Details) -> Result<(), Reason> {
        let name: &str = &details.name;
        match self.program(details) {
            Program::Other if self.read_only => Err(Reason::ReadOnlyMount),
            Program::Other if EVERYDAY_TOOLS.contains(&name) => Err(Reason::ByHand),
            Program::Other => Err(Reason::NotAnInstaller(name.to_owned())),
            Program::Client | Program::Terragrunt => self.admit_uid(uid),
        }
    }

    pub fn admit_uid(&self, uid: u32) -> Result<(), Reason> {
        if self.read_only {
            return Err(Reason::ReadOnlyMount);
        }
        let is_privileged: bool = !self.distrusts_root && [0, self.owner].contains(&uid);
        if !is_privileged && !self.uids.iter().any(|uids| uids.contains(uid)) {
            return Err(Reason::Uid(uid));
        }
        Ok(())
    }

    /// Whether what this uid installs or downloads has the authority of the store's owner.
    pub fn speaks_for_owner(&self, uid: u32) -> bool {
        uid == self.owner && !self.distrusts_root
    }

    /// Whether `uid` may read a package. On a shared mount, a private one is only for uids that obtained it themselves.
    pub fn may_read(&self, uid: u32, origin: &Origin) -> bool {
        !(origin.is_private && self.keeps_private_out)
            || origin.is_known_to(uid)
            || (origin.uid.is_none() && self.speaks_for_owner(uid))
    }

    fn is_installer(&self, name: &str) -> bool {
        let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
        (starts(&programs::NAMES) && !starts(&PLUGINS)) || self.programs.iter().any(|glob| glob.is_match(name))
    }

    fn is_installer_path(&self, path: &Path) -> bool {
        path.file_name().is_some_and(|name| self.is_installer(&name.to_string_lossy()))
            || self.programs.iter().any(|glob| glob.is_match(path))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clients_install_and_their_plugins_do_not() {
        let programs = vec![globset::Glob::new("/opt/*/tf").unwrap().compile_matcher()];
        let policy = Policy { programs, ..Policy::new(&MountOptions::default(), 0, 0) };
        for name in ["terraform", "terraform1.5.7", "terraform_1.9", "tofu", "opentofu", "tflint"] {
            assert!(policy.is_installer(name), "{name}");
        }
        for name in ["terragrunt", "terraform-provi", "terraform-provider-aws", "tflint-ruleset-aws", "cp", "tf"] {
            assert!(!policy.is_installer(name), "{name}");
        }
        assert!(policy.is_installer_path("/opt/bin/tf".as_ref()) && policy.is_installer_path("/x/tofu".as_ref()));
    }
}
