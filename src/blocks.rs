//! Rules that keep releases out of the cache, and the text file in which a fleet shares them.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::address::Invalid;
use crate::package::{PackageId, Selector};
use crate::{config, text};

pub const FILE_VARIABLE: &str = "PROVIDERFS_BLOCK_FILE";
const MAX_FILE_SIZE: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rule {
    pub package: Selector,
    pub reason: String,
    /// `PATH:LINE` for a rule from a file. Any other is in the store.
    pub file: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{release} is blocked: {reason}; take another version (`init -upgrade` does, if the constraints allow), or {remedy}"
)]
pub struct Blocked {
    release: String,
    reason: String,
    remedy: String,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rules {
    pub rules: Vec<Rule>,
    /// What could not be read of a file. A mistake there must not stop every `init`, so the other rules still apply.
    pub faults: Vec<String>,
}

/// A rule that could never match would protect nobody, so its version must be one that a release can have.
pub fn parse_selector(text: &str) -> Result<Selector, Invalid> {
    let selector: Selector = text.parse()?;
    selector.require_possible().map(|()| selector)
}

impl Rule {
    /// How to lift it.
    pub fn remedy(&self) -> String {
        match &self.file {
            Some(place) => format!("delete the rule at {place}"),
            None => format!("run `providerfs unblock {}`", text::shell_word(&self.package.to_string())),
        }
    }
}

impl Rules {
    /// Each line is `PACKAGE[@CONSTRAINT] # REASON`. A line with nothing before its `#` is a comment.
    pub fn of_file(path: &Path) -> Self {
        let mut all = Self::default();
        let text: String = text::read_file(path, MAX_FILE_SIZE).unwrap_or_else(|error| {
            all.faults
                .push(format!("cannot read the block file {}: {error}; mend it, or name another", path.display()));
            String::new()
        });
        for (index, line) in text.replace("\r\n", "\n").split(['\n', '\r']).enumerate() {
            let (package, reason): (&str, &str) = line.split_once('#').unwrap_or((line, ""));
            let place: String = format!("{}:{}", path.display(), index + 1);
            let reason: &str = if reason.trim().is_empty() { "no reason is given" } else { reason.trim() };
            match parse_selector(package.trim()) {
                _ if package.trim().is_empty() => {}
                Ok(package) => all.rules.push(Rule { package, reason: reason.to_owned(), file: Some(place) }),
                Err(invalid) => all.faults.push(format!("{place} blocks nothing: {invalid}")),
            }
        }
        all
    }

    /// Those of the file that the variable names.
    pub fn of_environment() -> Self {
        file_of_environment().map(|path| Self::of_file(&path)).unwrap_or_default()
    }

    pub fn add(&mut self, rules: impl IntoIterator<Item = Rule>) {
        for rule in rules {
            if !self.rules.contains(&rule) {
                self.rules.push(rule);
            }
        }
    }

    pub fn check(&self, id: &PackageId) -> Result<(), Blocked> {
        self.check_release(id.address(), id.version())
    }

    pub fn check_release(&self, address: &str, version: Option<&str>) -> Result<(), Blocked> {
        let Some(rule) = self.rules.iter().find(|rule| rule.package.matches_release(address, version)) else {
            return Ok(());
        };
        let release: String = version.map_or_else(|| address.to_owned(), |version| format!("{address}@{version}"));
        Err(Blocked { release, reason: rule.reason.clone(), remedy: rule.remedy() })
    }
}

pub fn file_of_environment() -> Option<PathBuf> {
    std::path::absolute(config::path_variable(FILE_VARIABLE)?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_reads_as_people_save_it_and_names_each_bad_line() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let text = "\u{feff}# Ours\r\n\r\n  Acme/A @ >= 1.2, < 1.4\t# See #7\r\nacme/b\r\nacme/c@v1.0.0\r\nacme/d 1.0.0 # x\r\n";
        std::fs::write(file.path(), text).unwrap();
        let rules = Rules::of_file(file.path());
        assert_eq!(rules.check_release("h/acme/a", Some("1.3.0")).unwrap_err().reason, "See #7");
        assert!(rules.check_release("h/acme/a", Some("1.4.0")).is_ok());
        assert!(rules.check_release("h/acme/b", Some("9.0.0")).unwrap_err().remedy.ends_with(":4"));
        assert_eq!(rules.faults.len(), 2);
        assert!(rules.faults[0].contains(":5 blocks nothing") && rules.faults[1].contains(":6 blocks nothing"));
    }
}
