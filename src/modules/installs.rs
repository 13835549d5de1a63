//! What one wrapped command shares with its stand-ins: where things are, and how far each module's install has come.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::{Deserialize, Serialize};

use super::git::{self, GitFailure, STAND_IN_DIRECTORY};
use crate::sys;
use crate::terraform::{config, project};

pub const OFF_VARIABLE: &str = "PROVIDERFS_NO_MODULE_CACHE";
/// Holds [`Installs`] as JSON.
pub const VARIABLE: &str = "PROVIDERFS_GIT";
/// With any of these, as in a git hook, git works on another repository than the one in the module's directory.
const REPOSITORY_VARIABLES: [&str; 6] = [
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_COMMON_DIR",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
];
/// Fills the directory of a postponed clone. A client that ran no further git command there would fail on this file,
/// where it would otherwise take the module for an empty one.
const PLACEHOLDER: &str = "providerfs-unfinished.tf";
const PLACEHOLDER_TEXT: &str = "\"This module has not been cloned. Set PROVIDERFS_NO_MODULE_CACHE=1, and run init.\"\n";

pub fn is_turned_off() -> bool {
    config::is_switched_on(OFF_VARIABLE)
}

#[derive(Serialize, Deserialize)]
pub enum State {
    /// The clone waits for the next command, which names the ref. Only a URL with no secret in it gets here.
    Postponed {
        url: String,
        client_directory: PathBuf,
    },
    /// The postponed clone has failed, and the next command must say so.
    Failed(GitFailure),
    Cloned,
    /// This commit is checked out.
    CheckedOut(String),
}

#[derive(Serialize, Deserialize)]
pub struct Installs {
    /// The wrapped command's own directory, which is deleted when it ends.
    pub(super) session: PathBuf,
    /// Where the client installs modules, with symlinks resolved.
    modules: PathBuf,
    pub(super) store: PathBuf,
}

impl Installs {
    /// Puts the stand-in first on the `PATH` of `client`. Leaves `client` as it was if that cannot or need not be done.
    pub fn set_up(client: &mut Command, session: &Path, data_directory: &Path, store: &Path) -> io::Result<()> {
        if git::find().is_none() || REPOSITORY_VARIABLES.iter().any(|name| std::env::var_os(name).is_some()) {
            return Ok(());
        }
        let modules: PathBuf = sys::files::resolve(&data_directory.join("modules"))?;
        let installs: String =
            serde_json::to_string(&Self { session: session.to_owned(), modules, store: store.to_owned() })?;
        let directory: PathBuf = session.join(STAND_IN_DIRECTORY);
        std::fs::create_dir(&directory)?;
        std::os::unix::fs::symlink(std::env::current_exe()?.canonicalize()?, directory.join("git"))?;
        let path =
            std::env::join_paths([directory].into_iter().chain(config::search_path())).map_err(io::Error::other)?;
        client.env("PATH", path).env(VARIABLE, installs);
        Ok(())
    }

    pub(super) fn of_environment() -> Option<Self> {
        serde_json::from_str(&config::variable(VARIABLE)?).ok()
    }

    /// The module whose directory this is. `None` for a directory anywhere else, as of a version manager's own clone.
    pub(super) fn module_at(&self, directory: &Path) -> Option<Module> {
        let directory: PathBuf = sys::files::resolve(directory).ok()?;
        let key: String = directory.file_name()?.to_str()?.to_owned();
        let state: PathBuf = self.session.join(format!("{key}.state"));
        (directory.parent() == Some(&self.modules)).then_some(Module { key, directory, state })
    }
}

pub struct Module {
    /// The names of the calls that lead to it, joined by dots.
    pub key: String,
    pub directory: PathBuf,
    /// The file in the session that holds its [`State`].
    state: PathBuf,
}

impl Module {
    /// Returns `None` unless the stand-in has begun this module.
    pub fn state(&self) -> Option<State> {
        serde_json::from_slice(&std::fs::read(&self.state).ok()?).ok()
    }

    pub fn set_state(&self, state: &State) -> io::Result<()> {
        // Truncating a file makes ext4 write it to the disk at once.
        let _there_may_be_none = std::fs::remove_file(&self.state);
        std::fs::write(&self.state, serde_json::to_vec(state)?)
    }

    /// Deletes the client's record of an earlier install here. The client has emptied the directory, but renews its records
    /// only at its end. After an interrupt it would take whatever is there for the module, and plan to destroy the rest.
    pub fn forget_earlier_install(&self) -> io::Result<()> {
        project::forget_module(self.directory.parent().unwrap_or(&self.directory), &self.key)
    }

    /// Makes the directory, with placeholders. Leaves nothing if that fails.
    pub fn begin(&self, state: &State) -> io::Result<()> {
        let begin = || {
            self.set_state(state)?;
            std::fs::create_dir_all(&self.directory)?;
            std::fs::write(self.directory.join(PLACEHOLDER), PLACEHOLDER_TEXT)?;
            // Git refuses an empty `.git` file. With none, it would look further up, and work on the user's own checkout.
            std::fs::write(self.directory.join(".git"), "")
        };
        begin().inspect_err(|_| self.abandon())
    }

    pub fn set_git_directory(&self, git_directory: &Path) -> io::Result<()> {
        [".git", PLACEHOLDER].iter().try_for_each(|name| std::fs::remove_file(self.directory.join(name)))?;
        std::fs::rename(git_directory, self.directory.join(".git"))
    }

    /// Deletes the directory, as git does when a clone fails.
    pub fn abandon(&self) {
        let _ = std::fs::remove_dir_all(&self.directory);
        let _ = std::fs::remove_file(&self.state);
    }
}
