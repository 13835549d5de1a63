//! Running the real git.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde::{Deserialize, Serialize};

use crate::sys;
use crate::terraform::config;

/// The exit status with which git reports a fatal error.
const FATAL: i32 = 128;

/// How a git command has failed, to be passed on to the client.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GitFailure {
    pub code: i32,
    /// Its standard error.
    pub message: String,
}

impl From<io::Error> for GitFailure {
    fn from(error: io::Error) -> Self {
        Self { code: FATAL, message: format!("providerfs: cannot clone the module: {error}\n") }
    }
}

/// The directories on `PATH`, apart from those with a stand-in, of this release or another.
fn real_path() -> impl Iterator<Item = PathBuf> {
    config::search_path().into_iter().filter(|directory| !directory.ends_with(STAND_IN_DIRECTORY))
}

/// The name of the directory that holds a stand-in.
pub const STAND_IN_DIRECTORY: &str = "providerfs-git";

/// The real git, as a client would find it. Like Go, this refuses one that a relative entry of `PATH` leads to.
pub fn find() -> Option<PathBuf> {
    real_path()
        .map(|directory| directory.join("git"))
        .find(|path| config::is_program(path))
        .filter(|path| path.is_absolute())
}

pub struct Git {
    program: PathBuf,
    /// `PATH` without the stand-in, so that git's hooks and helpers do not meet it.
    path: OsString,
}

impl Git {
    pub fn find() -> io::Result<Self> {
        let program: PathBuf = find().ok_or_else(|| io::Error::other("there is no git on PATH"))?;
        Ok(Self { program, path: std::env::join_paths(real_path()).map_err(io::Error::other)? })
    }

    pub fn path(&self) -> &OsString {
        &self.path
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.env("PATH", &self.path);
        command
    }

    /// Runs git in a repository, and returns its standard output.
    pub fn run_in(&self, directory: &Path, arguments: &[&str]) -> Result<String, GitFailure> {
        run(self.command().current_dir(directory).args(arguments))
    }

    /// Whether a ref has the same `.gitattributes` files and LFS settings as `HEAD`. `None` if the repository lacks either.
    pub fn has_default_attributes(&self, git_directory: &Path, name: &str) -> Option<bool> {
        let words: [&str; 7] = ["--git-dir=.", "diff-tree", "-r", "--name-only", "HEAD", name, "--"];
        let paths: [&str; 2] = [":(glob)**/.gitattributes", ".lfsconfig"];
        self.run_in(git_directory, &[&words[..], &paths].concat()).ok().map(|changed| changed.is_empty())
    }
}

/// Runs a command of git's, and returns its standard output. A client interrupts with SIGKILL, which git must get too.
pub fn run(command: &mut Command) -> Result<String, GitFailure> {
    let Output { status, stdout, stderr } = sys::die_with_this_process(command).output()?;
    if status.success() {
        return Ok(String::from_utf8_lossy(&stdout).into_owned());
    }
    let code: i32 = status.code().unwrap_or(FATAL + status.signal().unwrap_or(0));
    Err(GitFailure { code, message: String::from_utf8_lossy(&stderr).into_owned() })
}
