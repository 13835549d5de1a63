//! Tokens for registries and mirrors, and logins for the servers that hold their zips.

use std::collections::HashMap;
use std::path::PathBuf;
use std::process::{Command, Output};

use parking_lot::Mutex;

use super::{Client, environment, helper};
use crate::terraform::address::{Host, Platform, Version};
use crate::text;

/// A token or a password. Implements neither `Display` nor `Debug`, so it cannot reach a log by accident.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    /// Trims the text, because a secret from a file often ends with a newline.
    pub fn new(text: &str) -> Self {
        Self(text.trim().to_owned())
    }

    pub fn reveal(&self) -> &str {
        &self.0
    }
}

#[derive(Default)]
pub struct Credentials {
    variables: HashMap<Host, Secret>,
    /// The tokens from files, and what the helper has answered.
    known: Mutex<HashMap<Host, Result<Option<Secret>, String>>>,
    helper: Option<(String, Vec<String>)>,
    helper_directories: Vec<PathBuf>,
}

impl Credentials {
    pub(super) fn new(client: Client) -> Self {
        let variables = std::env::vars_os().filter_map(|(name, value)| {
            let host: String = name.to_str()?.strip_prefix("TF_TOKEN_")?.replace("__", "-").replace('_', ".");
            Some((Host::from_ascii(&host).ok()?, Secret::new(value.to_str().filter(|value| !value.is_empty())?)))
        });
        let directories = environment::plugin_directories(client);
        let directories = directories.flat_map(|plugins| [plugins.join(Platform::native().to_string()), plugins]);
        Self { variables: variables.collect(), helper_directories: directories.collect(), ..Self::default() }
    }

    pub(super) fn set_token(&mut self, host: Host, token: Option<&str>) {
        self.known.get_mut().insert(host, Ok(token.map(Secret::new)));
    }

    pub(super) fn set_helper(&mut self, name: &str, arguments: Vec<String>) -> Result<(), String> {
        if self.helper.is_some() {
            return Err("only one credentials_helper block is allowed".to_owned());
        }
        self.helper = Some((format!("terraform-credentials-{name}"), arguments));
        Ok(())
    }

    /// The name of the variable that gives a host's token.
    pub fn variable_for(host: &Host) -> String {
        format!("TF_TOKEN_{}", host.to_ascii().replace('-', "__").replace('.', "_"))
    }

    pub fn token(&self, host: &Host) -> Result<Option<Secret>, String> {
        match self.variables.get(host) {
            Some(token) => Ok(Some(token.clone())),
            None => self.known.lock().entry(host.clone()).or_insert_with(|| self.ask_helper(host)).clone(),
        }
    }

    fn ask_helper(&self, host: &Host) -> Result<Option<Secret>, String> {
        let Some((name, arguments)) = &self.helper else { return Ok(None) };
        let Some(program) = self.find_helper(name) else {
            tracing::warn!("the credentials helper {name} is not installed; put it in ~/.terraform.d/plugins");
            return Ok(None);
        };
        let failed = |cause: &str| format!("the credentials helper {name} gave no token for {host}: {cause}");
        let mut command: Command = Command::new(program);
        command.args(arguments).args(["get", &host.to_ascii()]);
        let output: Output = helper::run(&mut command, "").map_err(|error| failed(&error.to_string()))?;
        if !output.status.success() {
            return Err(failed(&format!("{} ({})", String::from_utf8_lossy(&output.stderr).trim(), output.status)));
        }
        let answer: serde_json::Value =
            serde_json::from_slice(&output.stdout).map_err(|_| failed("its answer is not JSON"))?;
        Ok(answer.get("token").and_then(|token| token.as_str()).map(Secret::new))
    }

    /// Finds the newest helper program named `NAME` or `NAME_vVERSION`.
    fn find_helper(&self, name: &str) -> Option<PathBuf> {
        let entries = self.helper_directories.iter().flat_map(|directory| directory.read_dir()).flatten().flatten();
        let versioned = entries.filter_map(|entry| {
            let version: Option<Version> = match entry.file_name().to_str()?.strip_prefix(name)? {
                "" => None,
                suffix => Some(suffix.strip_prefix("_v")?.split('_').next()?.parse().ok()?),
            };
            Some((version, entry.path()))
        });
        versioned.max().map(|(_, path)| path)
    }
}

/// `login:password` for `HOST[:PORT]`, from `$NETRC` or `~/.netrc`.
pub fn netrc_login(host: &str) -> Option<Secret> {
    find_login(&text::read_file(&environment::netrc_file()?, super::MAX_SIZE).ok()?, host)
}

fn find_login(netrc: &str, host: &str) -> Option<Secret> {
    let mut words = netrc.lines().flat_map(|line| line.split_whitespace().take_while(|word| !word.starts_with('#')));
    // Each entry's machine (`None` for `default`), login and password.
    let mut entries: Vec<(Option<&str>, &str, &str)> = Vec::new();
    while let Some(word) = words.next() {
        match (word, entries.last_mut()) {
            ("machine", _) => entries.push((Some(words.next()?), "", "")),
            ("default", _) => entries.push((None, "", "")),
            ("login", Some((_, login, _))) => *login = words.next()?,
            ("password", Some((.., password))) => *password = words.next()?,
            _ => {}
        }
    }
    let (_, login, password) = entries.iter().find(|(machine, ..)| machine.is_none_or(|machine| machine == host))?;
    Some(Secret(format!("{login}:{password}")))
}
