//! Who may install. The uid is the security boundary; the program's name only prevents accidents.

use std::path::PathBuf;

use globset::{Glob, GlobMatcher};

use super::error::Reason;
use crate::mount_options::{Installers, MountOptions};
use crate::sys;
use crate::sys::process::Process;

const CLIENTS: [&str; 3] = ["terraform", "tofu", "tflint"];
/// Cut to the 15 bytes that the kernel keeps of a name.
const PLUGINS: [&str; 2] = ["terraform-provi", "tflint-ruleset-"];

pub struct Policy {
    pub read_only: bool,
    pub owner: u32,
    pub uids: Vec<Installers>,
    pub programs: Vec<GlobMatcher>,
}

impl Policy {
    pub fn new(options: &MountOptions) -> Self {
        Self {
            read_only: options.is_read_only(),
            owner: sys::user::uid(),
            uids: options.allow_install.clone(),
            programs: options.installer.iter().map(Glob::compile_matcher).collect(),
        }
    }

    pub(super) fn admit(&self, uid: u32, process: &Process) -> Result<(), Reason> {
        if self.read_only {
            return Err(Reason::ReadOnlyMount);
        }
        if !self.is_client(process) {
            return Err(Reason::NotAnInstaller(process.name()));
        }
        self.admit_uid(uid)
    }

    pub(super) fn admit_uid(&self, uid: u32) -> Result<(), Reason> {
        if uid != 0 && uid != self.owner && !self.uids.iter().any(|uids| uids.contains(uid)) {
            return Err(Reason::Uid(uid));
        }
        Ok(())
    }

    pub(super) fn is_client(&self, process: &Process) -> bool {
        self.is_installer(&process.name()) || process.executable().is_some_and(|path| self.is_installer_path(path))
    }

    fn is_installer(&self, name: &str) -> bool {
        let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
        (starts(&CLIENTS) && !starts(&PLUGINS)) || self.programs.iter().any(|glob| glob.is_match(name))
    }

    fn is_installer_path(&self, path: PathBuf) -> bool {
        path.file_name().is_some_and(|name| self.is_installer(&name.to_string_lossy()))
            || self.programs.iter().any(|glob| glob.is_match(&path))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clients_install_and_their_plugins_do_not() {
        let programs = vec![globset::Glob::new("/opt/*/tf").unwrap().compile_matcher()];
        let policy = Policy { read_only: false, owner: 0, uids: vec![], programs };
        for name in ["terraform", "terraform1.5.7", "terraform_1.9", "tofu", "tflint"] {
            assert!(policy.is_installer(name), "{name}");
        }
        for name in ["terragrunt", "terraform-provi", "terraform-provider-aws", "tflint-ruleset-aws", "cp", "tf"] {
            assert!(!policy.is_installer(name), "{name}");
        }
        assert!(policy.is_installer_path("/opt/bin/tf".into()) && policy.is_installer_path("/x/tofu".into()));
    }
}
