//! `wrap`, and this program when it is started under a client's name.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, anyhow, ensure};
use clap::ValueEnum;

use super::places::StorePlace;
use super::progress::Bars;
use super::{Reported, log, mounting};
use crate::terraform::config;
use crate::terraform::programs;
use crate::wrapper::in_place::{self, Outcome};
use crate::{sys, text, wrapper};

/// The exit status that a shell gives for a command that it cannot find.
const NOT_FOUND: u8 = 127;

/// Install the wrapper where `run` and `env` do not reach
///
/// This is for services, containers, and tools that start a client by its path. Put the directory first on
/// PATH; the real clients stay where they are, later on PATH. With --in-place,
/// PATH does not matter. Either way, set TF_PLUGIN_CACHE_DIR to the mount, or where there is none,
/// PROVIDERFS_NO_MOUNT to 1.
#[derive(clap::Args)]
pub struct Wrap {
    /// The directory for the wrapper, which is made if need be; with --in-place or --undo, a client or
    /// a directory that has clients up to four levels down
    path: PathBuf,

    /// Put a script in each client's place, and keep the client beside it; the script runs the bare
    /// client if providerfs is removed
    #[arg(long, conflicts_with_all = ["name", "copy"])]
    in_place: bool,

    /// Put back each client that --in-place has wrapped
    #[arg(long, conflicts_with_all = ["name", "copy"])]
    undo: bool,

    /// Keep running, and wrap in place each client with a version in its name that is in the directory or
    /// arrives there; with PROVIDERFS_WATCH=DIR, the wrapper starts this by itself
    #[cfg(target_os = "linux")]
    #[arg(long, conflicts_with_all = ["name", "copy", "undo"])]
    watch: bool,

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
        #[cfg(target_os = "linux")]
        if self.watch {
            return wrapper::watch::run(&self.path);
        }
        if self.undo {
            #[cfg(target_os = "linux")]
            wrapper::watch::require_none(&self.path)?;
            return report(&self.path, in_place::undo(&self.path)?, "restored", "is not wrapped");
        } else if self.in_place {
            let outcomes = in_place::wrap(&self.path, &wrapper::this_program()?)?;
            return report(&self.path, outcomes, "wrapped", "is wrapped already");
        }
        let mut names: BTreeSet<OsString> =
            if self.name.is_empty() { wrapper::names_on_path() } else { self.name.into_iter().collect() };
        if names.is_empty() {
            names.insert("terraform".into());
        }
        wrapper::install(&self.path, &names, self.copy)?;
        let names: String = text::some_of(names.iter().map(|name| name.display()), 10);
        tracing::info!("installed the wrapper for {names}; put {} first on PATH", self.path.display());
        Ok(())
    }
}

/// Says what happened to each client. Fails if one could not be changed, or if there was none to change.
fn report(path: &Path, outcomes: Vec<(PathBuf, Result<Outcome>)>, changed: &str, unchanged: &str) -> Result<()> {
    ensure!(!outcomes.is_empty(), "there is no terraform, tofu or tflint in {}; check the path", path.display());
    let (mut has_client, mut has_error): (bool, bool) = (false, false);
    for (client, outcome) in outcomes {
        let client = client.display();
        has_client |= matches!(outcome, Ok(Outcome::Changed | Outcome::Unchanged));
        has_error |= outcome.is_err();
        match outcome {
            Ok(Outcome::Changed) => tracing::info!("{changed} {client}"),
            Ok(Outcome::Unchanged) => tracing::info!("{client} {unchanged}"),
            Ok(Outcome::Shim) => {
                tracing::warn!("skipped {client}, which is a script or a shim; wrap the client that it starts");
            }
            Ok(Outcome::Unfinished) => {
                tracing::warn!("skipped {client}, which is cut short or not executable; wrap it once it is installed");
            }
            Err(error) => tracing::error!("{error:#}"),
        }
    }
    if has_client && !has_error { Ok(()) } else { Err(anyhow!(Reported)) }
}

/// Acts as the wrapper if this program was started under a client's name, or by the script in a client's place.
/// Otherwise returns `None`.
pub fn act_as_client() -> Option<ExitCode> {
    let words: Vec<OsString> = std::env::args_os().collect();
    let (invoked_as, arguments): (&Path, &[OsString]) = match words.as_slice() {
        [_, flag, client, arguments @ ..] if flag == in_place::script::FLAG => (client.as_ref(), arguments),
        [name, arguments @ ..] if programs::is_client_name(Path::new(name).file_name()?) => (name.as_ref(), arguments),
        _ => return None,
    };
    let format = config::variable("PROVIDERFS_LOG_FORMAT").and_then(|name| log::Format::from_str(&name, true).ok());
    log::start(format.unwrap_or(log::Format::Text), log::Style::Wrapper);
    #[cfg(target_os = "linux")]
    wrapper::watch::ensure(arguments);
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
