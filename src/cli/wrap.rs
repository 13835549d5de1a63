//! `wrap`, and this program when it is started under a client's name.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::ValueEnum;

use super::places::StorePlace;
use super::progress::Bars;
use super::{log, mounting};
use crate::terraform::config;
use crate::terraform::programs;
use crate::{sys, text, wrapper};

/// The exit status that a shell gives for a command that it cannot find.
const NOT_FOUND: u8 = 127;

/// Install the wrapper into a directory, for a host that `run` cannot start
///
/// Put that directory first on the host's PATH. Set its TF_PLUGIN_CACHE_DIR to the mount, or where
/// there is none, PROVIDERFS_NO_MOUNT to 1. The real clients stay where they are, later on PATH.
#[derive(clap::Args)]
pub struct Wrap {
    /// Where the wrapper goes; it is made if need be
    dir: PathBuf,

    /// A client to stand in front of, such as terraform1.9.8; may repeat [default: those on PATH, or
    /// else terraform]
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = client_name)]
    name: Vec<OsString>,

    /// Copy providerfs into the directory too, as for a volume that another container mounts
    #[arg(long)]
    copy: bool,
}

fn client_name(name: &str) -> Result<OsString, String> {
    if programs::is_client_name(name.as_ref()) && !name.contains('/') {
        Ok(name.into())
    } else {
        Err("give terraform, tofu or tflint, perhaps followed by a version".to_owned())
    }
}

impl Wrap {
    pub fn run(self) -> Result<()> {
        let mut names: BTreeSet<OsString> =
            if self.name.is_empty() { wrapper::names_on_path() } else { self.name.into_iter().collect() };
        if names.is_empty() {
            names.insert("terraform".into());
        }
        wrapper::install(&self.dir, &names, self.copy)?;
        let names: String = text::some_of(names.iter().map(|name| name.display()), 10);
        tracing::info!("installed the wrapper for {names}; put {} first on PATH", self.dir.display());
        Ok(())
    }
}

/// Acts as the wrapper if this program was started under a client's name, and otherwise returns `None`.
pub fn act_as_client() -> Option<ExitCode> {
    let words: Vec<OsString> = std::env::args_os().collect();
    let (invoked_as, arguments) = words.split_first()?;
    let invoked_as: &Path = Path::new(invoked_as);
    if !programs::is_client_name(invoked_as.file_name()?) {
        return None;
    }
    let format = config::variable("PROVIDERFS_LOG_FORMAT").and_then(|name| log::Format::from_str(&name, true).ok());
    log::start(format.unwrap_or(log::Format::Text), log::Style::Wrapper);
    if !config::wants_no_mount() {
        mounting::mount_again(wrapper::named_cache(arguments));
    }
    let store: Option<PathBuf> = StorePlace::new(None).own_path().ok();
    match wrapper::run(invoked_as, arguments, store.as_deref(), &Bars) {
        Ok(status) => sys::child::exit_like(status),
        Err(error) => {
            tracing::error!("{error:#}");
            Some(if error.is::<wrapper::NotRun>() { ExitCode::from(NOT_FOUND) } else { ExitCode::FAILURE })
        }
    }
}
