//! Rules that keep releases out of the cache, and the text file in which a fleet shares them.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::package::{PackageId, Selector};
use crate::terraform::address::Invalid;
use crate::terraform::config;
use crate::text;

pub const FILE_VARIABLE: &str = "PROVIDERFS_BLOCK_FILE";
const MAX_FILE_SIZE: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rule {
    pub package: Selector,
    pub reason: String,
    /// `PATH:LINE` for a rule from a block file, or `None` for one of the store's own.
    pub file: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Blocked(String);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rules {
    pub rules: Vec<Rule>,
    /// A stand-in for each rule or file that cannot be read, matching all that it may cover. A hold stops only new
    /// installs: a typo must neither let a bad release in nor stop what runs. Its reason gives the fault and remedy.
    pub holds: Vec<Rule>,
}

fn starts_as_version(text: &str) -> bool {
    text.trim_start_matches(['v', 'V']).starts_with(|first: char| first.is_ascii_digit())
}

/// Splits a rule into its address and its versions, with or without an `@`, a list's dash, quotes or a registry's URL.
fn split_rule(text: &str) -> (String, String) {
    let text: String = text.replace(['"', '\''], "").replacen("/providers/", "/", 1).replace("terraform-provider-", "");
    let text: &str = text.trim().trim_start_matches("- ").trim_start_matches("https://").trim();
    let end: usize = text.find(|c: char| c.is_whitespace() || "@=<>!~^".contains(c)).unwrap_or(text.len());
    let (address, versions): (&str, &str) = text.split_at(end);
    let (address, versions): (&str, &str) = match address.trim_end_matches([':', '/']).rsplit_once([':', '/']) {
        Some((name, version)) if versions.is_empty() && starts_as_version(version) && version.contains('.') => {
            (name, version)
        }
        _ => (address.trim_end_matches([':', '/']), versions),
    };
    (address.to_owned(), versions.trim().to_owned())
}

/// Parses a rule's package, in any spelling that people type, such as `acme/demo v1.0.0`. Rejects a version that no
/// release can have, because a rule that never matches would protect nobody.
pub fn parse_selector(text: &str) -> Result<Selector, Invalid> {
    let (address, versions): (String, String) = split_rule(text);
    let term = |term: &str| {
        let number: &str = term.trim_start_matches(|c: char| c.is_whitespace() || "=<>!~".contains(c));
        let operator: &str = term.strip_suffix(number).unwrap_or_default().trim_start();
        let number: &str = if starts_as_version(number) { number.trim_start_matches(['v', 'V']) } else { number };
        format!("{}{}", operator.replace("==", "="), number.trim_end().replace(".x", ".*").replace(".X", ".*"))
    };
    let terms: Vec<String> = versions.trim_start_matches('@').split(',').map(term).collect();
    let is_name = |c: char| c.is_alphanumeric() || "/*.:-_".contains(c);
    if !address.chars().all(is_name) || address.rsplit('/').next().is_some_and(|name| name.contains(':')) {
        return Err(Invalid::new("package", text, "write [HOST/]NAMESPACE/TYPE[@CONSTRAINT]"));
    }
    if terms.len() > 1 && terms.iter().any(|term| starts_as_version(term.trim_start_matches(['=', ' ']))) {
        return Err(Invalid::new("package", text, "a comma means `and`, so give each version a rule of its own"));
    }
    let selector: Selector =
        if versions.is_empty() { address } else { format!("{address}@{}", terms.join(", ")) }.parse()?;
    selector.require_possible().map(|()| selector)
}

impl Rule {
    /// Tells the user how to remove the rule.
    pub fn remedy(&self) -> String {
        match &self.file {
            Some(place) => format!("delete the rule at {place}"),
            None => format!("run `providerfs unblock {}`", text::shell_word(&self.package.to_string())),
        }
    }
}

impl Rules {
    /// Reads a block file, whose lines are `PACKAGE[@CONSTRAINT] # REASON`, or comments that start with `#` or `//`.
    pub fn of_file(path: &Path) -> Self {
        let text: String = match text::read_file(path, MAX_FILE_SIZE) {
            Ok(text) => text,
            Err(error) => {
                return Self::unknown(
                    path,
                    format!("cannot read the block file {}: {error}; fix it, or name another", path.display()),
                );
            }
        };
        let mut all = Self::default();
        for (index, line) in text.replace("\r\n", "\n").split(['\n', '\r']).enumerate() {
            let (package, reason): (&str, &str) = line.split_once('#').unwrap_or((line, ""));
            let place: String = format!("{}:{}", path.display(), index + 1);
            let reason: &str = if reason.trim().is_empty() { "no reason is given" } else { reason.trim() };
            match parse_selector(package.trim()) {
                _ if package.trim().is_empty() || package.trim_start().starts_with("//") => {}
                Ok(package) => all.rules.push(Rule { package, reason: reason.to_owned(), file: Some(place) }),
                Err(invalid) => {
                    // The bad line may cover any package, unless it starts with an address and names no other.
                    let (address, rest): (String, String) = split_rule(package);
                    let named = parse_selector(&address).ok().filter(|_| address.contains('/') && !rest.contains('/'));
                    let reason: String = format!("{place} cannot be read: {invalid}");
                    all.holds.push(Rule { package: named.unwrap_or_else(Selector::any), reason, file: Some(place) });
                }
            }
        }
        all
    }

    /// Returns a hold on every package, to stand in for rules at `path` that cannot be read at all.
    pub fn unknown(path: &Path, reason: String) -> Self {
        Self {
            rules: Vec::new(),
            holds: vec![Rule { package: Selector::any(), reason, file: Some(path.display().to_string()) }],
        }
    }

    pub fn warn_of_holds(&self) {
        self.holds.iter().for_each(|hold| tracing::warn!("{}", hold.reason));
    }

    /// Reads the block file that `PROVIDERFS_BLOCK_FILE` names, if any.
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
        Err(Blocked(format!(
            "{release} is blocked: {}; take another version (`init -upgrade` does, if the constraints allow), or {}",
            rule.reason,
            rule.remedy()
        )))
    }

    /// Fails if a rule or a hold matches the package. Only a new install is subject to holds.
    pub fn check_install(&self, id: &PackageId) -> Result<(), Blocked> {
        self.check(id)?;
        let hold: Option<&Rule> = self.holds.iter().find(|hold| hold.package.matches(id));
        hold.map_or(Ok(()), |hold| {
            Err(Blocked(format!("{} may be blocked, so it is not installed: {}", id.selector(), hold.reason)))
        })
    }
}

pub fn file_of_environment() -> Option<PathBuf> {
    std::path::absolute(config::path_variable(FILE_VARIABLE)?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rules(text: &str) -> Rules {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(file.path(), text).unwrap();
        Rules::of_file(file.path())
    }

    /// Whether each of `acme/a` 1.0.0, `acme/a` 2.0.0 and `acme/b` 1.0.0 is blocked, held back or free.
    fn verdicts(rules: &Rules) -> String {
        let verdict = |release: &str| {
            let id = format!("registry.terraform.io/acme/{release}/a_b").parse().unwrap();
            if rules.check(&id).is_err() {
                'B'
            } else if rules.check_install(&id).is_err() {
                'H'
            } else {
                '-'
            }
        };
        ["a/1.0.0", "a/2.0.0", "b/1.0.0"].map(verdict).iter().collect()
    }

    #[test]
    fn a_file_reads_as_people_save_it() {
        let rules = rules("\u{feff}# Ours\r\n// Theirs\r\n  Acme/A @ >= 0.9, < 1.4\t# See #7\r\nacme/b\r\n");
        assert_eq!(verdicts(&rules), "B-B");
        assert!(rules.rules[0].reason == "See #7" && rules.rules[1].remedy().ends_with(":4") && rules.holds.is_empty());
    }

    #[test]
    fn a_rule_is_read_or_holds_back_what_it_may_cover() {
        let table = [
            (
                "B--",
                "acme/a@v1.0.0|acme/a 1.0.0|acme/a\tV1.0.0|acme/a = 1.0.0|acme/a==1.0.0|acme/a:1.0.0|acme/a: 1.0.0",
            ),
            (
                "B--",
                "acme/a/1.0.0|- \"acme/a@1.0.0\"|acme/a < v2|acme/a@1.x|acme/a ~> 1.0|acme/terraform-provider-a v1.0.0",
            ),
            ("B--", "https://registry.terraform.io/providers/acme/a/1.0.0|registry.terraform.io:443/acme/a@1.0.0"),
            (
                "HH-",
                "acme/a@^1.0|acme/a 1.0.0 deletes buckets|acme/a@latest|acme/a@1.0.0, 2.0.0|acme/a@|acme/a 1.0 - 2.0",
            ),
            ("HHH", "what is this|acme/a@1.0.0, acme/b@1.0.0|acme/a,acme/b|acme\\a@1.0.0|<<<<<<< HEAD|acme/a:latest"),
        ];
        for (expected, lines) in table {
            lines.split('|').for_each(|line| assert_eq!(verdicts(&rules(line)), expected, "{line}"));
        }
        assert_eq!(verdicts(&Rules::of_file("/none".as_ref())), "HHH");
    }
}
