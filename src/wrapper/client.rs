//! Finding the real client behind the wrapper.
//!
//! The next program on `PATH` may be a version manager's shim, which may look the name up again and so reach the
//! wrapper a second time. Each wrapper therefore records in the environment what it has started, and a nested one skips
//! a program that is already running the same call.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use super::in_place::script;
use super::mise;
use crate::terraform::config::{self, Client};
use crate::terraform::programs::{first_name, is_client_name, is_real_client};

/// A word `PROGRAM:CALL` for each client that a wrapper has started above this process. Both are hashes.
const CALLS_VARIABLE: &str = "PROVIDERFS_CALLS";
/// Holds the hash of the project whose `init` an outer wrapper is handling.
const PROJECT_VARIABLE: &str = "PROVIDERFS_INIT";
/// How often one program may be nested. Stops the loop of a shim that changes its arguments, so never repeats a call.
const MAX_NESTING: usize = 8;

/// The client was not found, or could not be started.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NotRun(String);

pub struct Program {
    pub path: PathBuf,
    /// The value for [`PROJECT_VARIABLE`].
    project: Option<String>,
}

/// The names of the real clients on `PATH`.
pub fn names_on_path() -> BTreeSet<OsString> {
    names_in(config::search_path())
}

pub fn names_in(directories: Vec<PathBuf>) -> BTreeSet<OsString> {
    let entries = directories.into_iter().flat_map(|directory| directory.read_dir()).flatten().flatten();
    let clients = entries.filter(|entry| is_client_name(&entry.file_name()) && is_real(&entry.path()));
    clients.map(|entry| entry.file_name()).collect()
}

/// Whether `path` is providerfs, of any release, under another name.
pub fn is_wrapper(path: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    let this_program = std::env::current_exe().ok().and_then(|path| identity(&path));
    path.canonicalize().is_ok_and(|target| target.ends_with("providerfs"))
        || this_program.is_some_and(|own| identity(path) == Some(own))
}

fn is_real(path: &Path) -> bool {
    config::is_program(path) && !is_wrapper(path)
}

/// The path of the `.client` symlink that ties a wrapper to one particular client.
pub fn pointer_of(wrapper: &Path) -> PathBuf {
    wrapper.with_added_extension("client")
}

pub fn fingerprint(value: impl Hash) -> String {
    format!("{:016x}", BuildHasherDefault::<DefaultHasher>::new().hash_one(value))
}

fn call_fingerprint(arguments: &[OsString]) -> String {
    fingerprint((std::env::current_dir().ok(), arguments))
}

impl Program {
    /// `invoked_as` is the wrapper's own name or path, or else the path of a client that has been wrapped in place.
    pub fn find(invoked_as: &Path, arguments: &[OsString]) -> Result<Self, NotRun> {
        let name: &OsStr = invoked_as.file_name().unwrap_or_default();
        if first_name(name).is_some() {
            return Ok(Self { path: invoked_as.to_owned(), project: None });
        }
        let noted: String = config::variable(CALLS_VARIABLE).unwrap_or_default();
        let calls: Vec<(&str, &str)> = noted.split(' ').filter_map(|word| word.split_once(':')).collect();
        let this_call: String = call_fingerprint(arguments);
        let is_looping = |path: &Path| {
            let program: String = fingerprint(path);
            calls.contains(&(&program, &this_call))
                || calls.iter().filter(|call| call.0 == program).count() >= MAX_NESTING
        };
        let chosen: Option<PathBuf> = pointer_of(invoked_as).read_link().ok().filter(|_| invoked_as != name);
        // An empty entry of PATH is the working directory.
        let on_path =
            mise::search_path(invoked_as).into_iter().map(|directory| Path::new(".").join(directory).join(name));
        let candidates: Vec<PathBuf> = chosen.map_or_else(|| on_path.collect(), |client| vec![client]);
        let Some(path) = candidates.into_iter().find(|path| is_real(path) && !is_looping(path)) else {
            return Err(NotRun(format!(
                "there is no {} behind the wrapper; install it in a directory on PATH, or choose a version in your \
                 version manager",
                name.display()
            )));
        };
        // The script of a client that has been wrapped in place would only start a second wrapper.
        Ok(Self { path: script::read(&path).map_or(path, |script| script.client), project: None })
    }

    /// Marks this project's `init` as handled by this process. Returns `false` if an outer wrapper already handles it.
    pub fn take_on(&mut self, directory: &Path) -> bool {
        self.project = Some(fingerprint(directory.canonicalize().ok()));
        config::variable(PROJECT_VARIABLE) != self.project
    }

    pub fn name(&self) -> impl std::fmt::Display {
        let name: &OsStr = self.path.file_name().unwrap_or_default();
        first_name(name).as_deref().unwrap_or(name).to_string_lossy().into_owned()
    }

    /// Execs `command`. Returns only if the exec fails.
    pub fn exec(&self, mut command: Command) -> anyhow::Result<ExitStatus> {
        Err(self.cannot_run(command.exec()).into())
    }

    pub fn cannot_run(&self, error: std::io::Error) -> NotRun {
        NotRun(format!("cannot run {}: {error}; check that file and its permissions", self.path.display()))
    }

    pub fn is_tflint(&self) -> bool {
        self.name().to_string().starts_with("tflint")
    }

    /// Guesses the client from the file name, without running it.
    pub fn client_by_name(&self) -> Client {
        Client::of_program(&self.path)
    }

    fn bare_command(&self) -> Command {
        let Some(name) = self.path.file_name().and_then(first_name) else { return Command::new(&self.path) };
        let first: PathBuf = self.path.with_file_name(name);
        // `wrap --undo` may have put the client back since this wrapper started.
        let is_restored: bool = !self.path.exists() && is_real_client(&first);
        let mut command = Command::new(if is_restored { &first } else { &self.path });
        // A client names itself by this argument, as when it installs its completions.
        command.arg0(first);
        command
    }

    pub fn command(&self, arguments: &[OsString]) -> Command {
        let earlier: String = config::variable(CALLS_VARIABLE).unwrap_or_default();
        let calls: String = format!("{earlier} {}:{}", fingerprint(&self.path), call_fingerprint(arguments));
        let mut command: Command = self.bare_command();
        command.args(arguments).env(CALLS_VARIABLE, calls.trim_start());
        command.envs(self.project.iter().map(|project| (PROJECT_VARIABLE, project)));
        command
    }
}
