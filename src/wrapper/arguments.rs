//! A client's command line, as far as the wrapper must understand it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use crate::config;

/// The clients insert the words of these after the command, in this order.
pub const ARGUMENT_VARIABLES: [&str; 2] = ["TF_CLI_ARGS_init", "TF_CLI_ARGS"];

/// Flags that change nothing about providers, without a value and with one.
const OTHER_SWITCHES: [&str; 15] = [
    "backend",
    "cloud",
    "compact-warnings",
    "concise",
    "consolidate-errors",
    "consolidate-warnings",
    "create-default-workspace",
    "force-copy",
    "ignore-remote-version",
    "input",
    "lock",
    "migrate-state",
    "reconfigure",
    "show-sensitive",
    "verify-plugins",
];
const OTHER_OPTIONS: [&str; 3] = ["backend-config", "lock-timeout", "target"];
/// `get` needs these too, to install the same modules.
const MODULE_OPTIONS: [&str; 3] = ["test-directory", "var", "var-file"];

/// The directory that a command works in, unless that command is sure to start no provider.
pub fn project_in_use(arguments: &[OsString]) -> Option<&Path> {
    let (globals, rest) = arguments.split_at(command_position(arguments)?);
    let chdir: Option<&str> = globals.iter().find_map(|word| word.to_str()?.strip_prefix("-chdir="));
    let is_idle: bool =
        ["fmt", "get", "login", "logout", "version"].iter().any(|name| rest.starts_with(&[name.into()]));
    (!is_idle).then(|| Path::new(chdir.unwrap_or(".")))
}

/// Whether it is `providers lock`, which may be the way to leave a blocked version.
pub fn is_about_lock_file(arguments: &[OsString]) -> bool {
    let rest: Option<&[OsString]> = command_position(arguments).and_then(|position| arguments.get(position..));
    rest.is_some_and(|rest| rest.starts_with(&["providers".into(), "lock".into()]))
}

/// The flag that makes `providers lock` install into the cache, as only `init` does otherwise.
pub fn is_cache_flag(word: &OsString) -> bool {
    word.to_str()
        .is_some_and(|word| word.starts_with('-') && word.trim_start_matches('-').starts_with("enable-plugin-cache"))
}

fn command_position(arguments: &[OsString]) -> Option<usize> {
    arguments.iter().position(|word| !word.as_encoded_bytes().starts_with(b"-"))
}

#[derive(Debug, Default, PartialEq)]
pub struct Init {
    /// The value of `-chdir`.
    pub chdir: Option<PathBuf>,
    pub upgrade: bool,
    pub readonly: bool,
    /// `-get=false`.
    pub keeps_modules: bool,
    /// `-from-module`.
    pub copies_a_module: bool,
    pub json: bool,
    pub test_directory: Option<PathBuf>,
    pub module_flags: Vec<String>,
    /// Why the wrapper cannot act on this command line, if it cannot.
    pub obstacle: Option<String>,
}

impl Init {
    /// Returns `None` for another command, and for a request for help or the version.
    pub fn parse(arguments: &[OsString]) -> Option<Self> {
        Self::parse_with(arguments, ARGUMENT_VARIABLES.into_iter().filter_map(config::variable))
    }

    fn parse_with(arguments: &[OsString], variables: impl Iterator<Item = String>) -> Option<Self> {
        let (globals, [name, rest @ ..]) = arguments.split_at(command_position(arguments)?) else { return None };
        if name != "init" {
            return None;
        }
        let mut init = Self::default();
        for word in globals {
            init.chdir = Some(word.to_str()?.strip_prefix("-chdir=")?.into());
        }
        let mut words: Vec<String> = Vec::new();
        for value in variables {
            match shlex::split(&value) {
                Some(more) => words.extend(more),
                None => init.obstacle = Some("a TF_CLI_ARGS variable has an open quote".to_owned()),
            }
        }
        for word in rest {
            words.push(word.to_string_lossy().into_owned());
        }
        if rest.iter().any(|word| word.to_str().is_none()) {
            init.obstacle = Some("an argument is not UTF-8".to_owned());
        }
        let asks = |word: &String| {
            word.starts_with('-') && ["h", "help", "v", "version"].contains(&word.trim_start_matches('-'))
        };
        if words.iter().any(asks) {
            return None;
        }
        init.copies_a_module = words.iter().any(|word| word.trim_start_matches('-').starts_with("from-module"));
        init.obstacle = init.read_flags(&words).err().or(init.obstacle.take());
        Some(init)
    }

    /// Follows Go's `flag` package: one dash or two, and a value after `=` or in the next word.
    fn read_flags(&mut self, words: &[String]) -> Result<(), String> {
        let mut words = words.iter();
        while let Some(word) = words.next() {
            let flag: &str =
                word.strip_prefix("--").or(word.strip_prefix('-')).ok_or("it has an argument that is no flag")?;
            let (name, inline): (&str, Option<&str>) =
                flag.split_once('=').map_or((flag, None), |(name, value)| (name, Some(value)));
            let is_on: bool = inline.is_none_or(config::is_true);
            let mut value = || inline.or_else(|| words.next().map(String::as_str)).unwrap_or_default();
            match name {
                "upgrade" => self.upgrade = is_on,
                "get" => self.keeps_modules = !is_on,
                "json" => self.json = is_on,
                "lockfile" => self.readonly = value() == "readonly",
                "no-color" => self.module_flags.push("-no-color".to_owned()),
                "plugin-dir" => return Err("-plugin-dir takes providers from a directory of your own".to_owned()),
                "from-module" => return Err("with -from-module, the configuration is not there yet".to_owned()),
                _ if MODULE_OPTIONS.contains(&name) => {
                    let value: &str = value();
                    self.module_flags.push(format!("-{name}={value}"));
                    if name == "test-directory" {
                        self.test_directory = Some(value.into());
                    }
                }
                _ if OTHER_OPTIONS.contains(&name) => _ = value(),
                _ if OTHER_SWITCHES.contains(&name) => {}
                // Its value is left out of the message, as it may be a secret.
                _ => return Err(format!("the wrapper does not know the flag -{name}")),
            }
        }
        if self.upgrade && self.readonly {
            Err("-upgrade conflicts with -lockfile=readonly".to_owned())
        } else {
            Ok(())
        }
    }

    pub fn directory(&self) -> &Path {
        self.chdir.as_deref().unwrap_or(Path::new("."))
    }

    /// The arguments of another command in the same directory.
    pub fn other_command(&self, name: &str) -> Vec<OsString> {
        let chdir = self.chdir.iter().map(|directory| format!("-chdir={}", directory.display()).into());
        chdir.chain([name.into()]).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str, variables: &[&str]) -> Option<Init> {
        let arguments: Vec<OsString> = line.split(' ').map(OsString::from).collect();
        Init::parse_with(&arguments, variables.iter().map(|value| value.to_string()))
    }

    #[test]
    fn only_a_real_init_counts() {
        for line in ["plan", "plan init", "-version", "-help init", "init -help", "init --h", "-chdir=init plan"] {
            assert_eq!(parse(line, &[]), None, "{line}");
        }
        assert_eq!(parse("-chdir=a init", &[]).unwrap().directory(), Path::new("a"));
    }

    #[test]
    fn the_last_word_wins_and_values_are_not_flags() {
        assert!(parse("init", &["--upgrade"]).unwrap().upgrade);
        assert!(!parse("init -upgrade=false", &["-upgrade"]).unwrap().upgrade);
        assert_eq!(parse("init -backend-config -upgrade", &[]), Some(Init::default()));
        assert!(parse("init -lockfile readonly", &[]).unwrap().readonly);
        assert_eq!(parse("init", &["-var 'a=b c'"]).unwrap().module_flags, ["-var=a=b c"]);
        assert_eq!(
            parse("init -new=secret", &[]).unwrap().obstacle.unwrap(),
            "the wrapper does not know the flag -new"
        );
    }
}
