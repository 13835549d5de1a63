//! An `init` that is left to the client, where there is no mount to make that safe.
//!
//! The client gets an empty cache of its own. That keeps it out of a plain cache that others share. It also makes
//! it replace a link in the working directory, where a client with no cache would unzip through that link.

use std::ffi::OsString;
use std::fs::File;
use std::path::PathBuf;
use std::process::{Command, ExitStatus};

use anyhow::{Context, Result};
use tempfile::TempDir;

use super::arguments::Init;
use super::client::Program;
use super::copies::Copies;
use super::relay;
use super::workdir::{self, Workdir};
use crate::config::CACHE_VARIABLE;
use crate::sys::child::Forwarder;

/// With an error, the client has not run.
pub fn run(program: &Program, init: &Init, arguments: &[OsString], copies: Option<&Copies>) -> Result<ExitStatus> {
    // Without its turn, it races in the working directory as the bare client would.
    let _turn: Option<File> = workdir::take_turn(init.directory()).ok();
    let mut workdir: Workdir = Workdir::of(init.directory())?;
    // `-from-module` needs an empty directory, and overlooks a data directory only under its usual name.
    let elsewhere: Option<TempDir> = init.copies_a_module.then(TempDir::new).transpose()?;
    if let Some(elsewhere) = &elsewhere {
        workdir = workdir.with_private_cache_in(elsewhere.path())?;
    }
    workdir.tidy().context("cannot clear up after an earlier init")?;
    let private: PathBuf = workdir.make_private_cache([]).context("cannot make a private cache")?;
    let forwarder: Forwarder = Forwarder::start().context("cannot forward signals")?;
    let mut command: Command = program.command(arguments);
    command.env(CACHE_VARIABLE, private);
    let status = relay::run(command, &forwarder, &[]).map(|ended| ended.print_the_rest(&[]));
    if let Some(copies) = copies.filter(|_| status.as_ref().is_ok_and(ExitStatus::success)) {
        copies.take_over(&workdir, init.directory(), &program.name().to_string());
    }
    workdir.tidy_or_warn();
    status.context("cannot run it")
}
