//! Replaces `mounting.rs` on every system but Linux.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::places::StorePlace;
use super::{Arguments, log};
use crate::control::mount_options::{ALTERNATIVE, Impossible, MountOptions};

const CAUSE: &str = "the mount needs Linux";

/// Any flags are taken, so that a script for Linux gets the explanation and not a usage error.
#[derive(clap::Args)]
pub struct Anything {
    #[arg(hide = true, trailing_var_arg = true, allow_hyphen_values = true)]
    words: Vec<OsString>,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Needs Linux; `run` and `env` work without it
    Mount(Anything),
    /// Needs Linux
    Unmount(Anything),
    /// Needs Linux
    Reload(Anything),
    /// Needs Linux
    Hold(Anything),
    /// Needs Linux; `list` and `doctor` show the store
    Status(Anything),
    /// Needs Linux; `list` shows what is open
    Ps(Anything),
    /// Needs Linux
    Originals(Anything),
}

impl Command {
    pub fn log_style(&self) -> log::Style {
        log::Style::Command
    }

    pub fn run(self, _store: &StorePlace) -> Result<()> {
        match self {
            Self::Mount(_) => bail!("{CAUSE}; {ALTERNATIVE}"),
            Self::Unmount(_) | Self::Reload(_) | Self::Hold(_) | Self::Originals(_) => {
                bail!("{CAUSE}, so nothing is mounted; {ALTERNATIVE}")
            }
            Self::Status(_) | Self::Ps(_) => {
                bail!("{CAUSE}, and so does this command; `providerfs list` shows what is stored and what is open")
            }
        }
    }
}

pub(super) fn translate(arguments: Arguments) -> Result<Arguments, clap::Error> {
    Ok(arguments)
}

pub fn pass_on(_format: log::Format) {}

pub fn provide(_store: &StorePlace, _dir: Option<PathBuf>, _options: &MountOptions) -> Result<(PathBuf, PathBuf)> {
    Err(Impossible(CAUSE.to_owned()).into())
}

pub fn mount_again(_dir: Option<PathBuf>) {}

pub fn adopt_plugins(_point: &Path) {}

pub fn find(_dir: Option<PathBuf>) -> Result<(PathBuf, Option<String>)> {
    Err(Impossible(CAUSE.to_owned()).into())
}
