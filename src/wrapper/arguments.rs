//! A client's command line, as far as the wrapper must understand it.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::terraform::config;

pub const INIT_VARIABLE: &str = "TF_CLI_ARGS_init";
/// The variables whose words the clients insert after the subcommand, in this order.
pub const ARGUMENT_VARIABLES: [&str; 2] = [INIT_VARIABLE, "TF_CLI_ARGS"];

/// The flags that change nothing about providers, but whose value can be the next word.
const OTHER_OPTIONS: [&str; 5] = ["backend-config", "lock-timeout", "target", "var", "var-file"];

/// The value of `-chdir`.
pub fn chdir(arguments: &[OsString]) -> Option<&Path> {
    let globals = arguments.iter().take_while(|word| word.as_bytes().starts_with(b"-"));
    globals
        .filter_map(|word| word.as_bytes().strip_prefix(b"-chdir="))
        .map(|path| OsStr::from_bytes(path).as_ref())
        .next()
}

/// The path in `TF_PLUGIN_CACHE_DIR`. A relative one is joined to `-chdir`, as the client does.
pub fn named_cache(arguments: &[OsString]) -> Option<PathBuf> {
    Some(chdir(arguments).unwrap_or(Path::new("")).join(config::path_variable(config::CACHE_VARIABLE)?))
}

/// Whether the command may start a provider.
pub fn uses_providers(arguments: &[OsString]) -> bool {
    let command: Option<&OsString> = command_position(arguments).and_then(|position| arguments.get(position));
    command.is_some_and(|command| !["fmt", "get", "login", "logout", "version"].iter().any(|idle| command == idle))
}

pub fn is_get(arguments: &[OsString]) -> bool {
    command_position(arguments).and_then(|position| arguments.get(position)).is_some_and(|command| command == "get")
}

/// Whether the command is `providers lock`, which a project may need in order to move off a blocked version.
pub fn is_about_lock_file(arguments: &[OsString]) -> bool {
    let rest: Option<&[OsString]> = command_position(arguments).and_then(|position| arguments.get(position..));
    rest.is_some_and(|rest| rest.starts_with(&["providers".into(), "lock".into()]))
}

/// Whether `word` is `-enable-plugin-cache`, which makes `providers lock` install into the cache.
pub fn is_cache_flag(word: &OsString) -> bool {
    word.to_str()
        .is_some_and(|word| word.starts_with('-') && word.trim_start_matches('-').starts_with("enable-plugin-cache"))
}

fn command_position(arguments: &[OsString]) -> Option<usize> {
    arguments.iter().position(|word| !word.as_encoded_bytes().starts_with(b"-"))
}

/// The flags of `init` that matter to the wrapper. The client gets all of them, known or not.
#[derive(Debug, Default, PartialEq)]
pub struct Init {
    pub upgrade: bool,
    pub readonly: bool,
    pub has_plugin_dir: bool,
    /// `-from-module`.
    pub copies_a_module: bool,
    pub test_directory: Option<PathBuf>,
}

impl Init {
    /// Returns `None` for another command, and for a request for help or the version.
    pub fn parse(arguments: &[OsString]) -> Option<Self> {
        Self::parse_with(arguments, ARGUMENT_VARIABLES.into_iter().filter_map(config::variable))
    }

    /// Follows Go's `flag` package: one dash or two, and a value after `=` or in the next word.
    fn parse_with(arguments: &[OsString], variables: impl Iterator<Item = String>) -> Option<Self> {
        let (globals, [name, rest @ ..]) = arguments.split_at(command_position(arguments)?) else { return None };
        if name != "init" || globals.iter().any(|word| !word.as_bytes().starts_with(b"-chdir=")) {
            return None;
        }
        let typed = rest.iter().map(|word| word.to_string_lossy().into_owned());
        // Mask `#`, which starts a comment for `shlex` but not for the clients.
        let mut words = variables.flat_map(|value| shlex::split(&value.replace('#', "_"))).flatten().chain(typed);
        let mut init = Self::default();
        while let Some(word) = words.next() {
            let Some(flag) = word.strip_prefix("--").or(word.strip_prefix('-')) else { continue };
            let (name, inline): (&str, Option<&str>) =
                flag.split_once('=').map_or((flag, None), |(name, value)| (name, Some(value)));
            let mut value = || inline.map(str::to_owned).or_else(|| words.next()).unwrap_or_default();
            match name {
                "h" | "help" | "v" | "version" => return None,
                "upgrade" => init.upgrade = inline.is_none_or(config::is_true),
                "lockfile" => init.readonly = value() == "readonly",
                "plugin-dir" => (init.has_plugin_dir, _) = (true, value()),
                "from-module" => init.copies_a_module = !value().is_empty(),
                "test-directory" => init.test_directory = Some(value().into()),
                _ if OTHER_OPTIONS.contains(&name) => _ = value(),
                _ => {}
            }
        }
        Some(init)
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
        assert_eq!(parse("-chdir=a init -new=flag -newer flag", &[]), Some(Init::default()));
    }

    #[test]
    fn the_last_word_wins_and_values_are_not_flags() {
        assert!(parse("init", &["--upgrade"]).unwrap().upgrade);
        assert!(!parse("init -upgrade=false", &["-upgrade"]).unwrap().upgrade);
        assert_eq!(parse("init -backend-config -upgrade", &["-var 'a -upgrade'"]), Some(Init::default()));
        assert!(parse("init -lockfile readonly", &[]).unwrap().readonly);
    }
}
