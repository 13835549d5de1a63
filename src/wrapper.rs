//! The wrapper: providerfs under a client's name, in front of that client on `PATH`.
//!
//! For any command but `init` it becomes the client at once. Around `init` it puts each provider into the
//! store once, has the client link to it, and leaves the lock file that the client would have written after
//! a download of its own. It is only a shortcut: whenever it is unsure, the bare client runs instead.
//! `docs/wrapper.md` tells the steps and their reasons.

mod arguments;
mod client;
mod diagnostics;
mod init;
mod links;
mod lock;
mod plan;
mod relay;
mod release;
mod scratch;
mod supply;
mod workdir;

use std::convert::Infallible;
use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, anyhow};

use crate::config::MAY_BREAK_VARIABLE;
use crate::progress::Progress;
use crate::{lockfile, sys};
use arguments::Init;
use client::Program;

pub use client::{is_client_name, names_on_path};
pub use links::{for_named_client, install, path_with_wrappers};

/// Runs the client that `invoked_as` stands for. It returns only if that cannot be started.
pub fn run(invoked_as: &Path, arguments: &[OsString], progress: &dyn Progress) -> Result<Infallible> {
    let mut program: Program = Program::find(invoked_as, arguments)?;
    let init: Option<Init> = Init::parse(arguments).filter(|init| program.take_on(init.directory()));
    let mut bare: Command = program.command(arguments);
    if let Some(init) = init {
        match init::run(&program, &init, arguments, progress) {
            Ok(Some(status)) => sys::child::exit_like(status),
            Ok(None) => {}
            Err(cause) => tracing::warn!("leaving this init to {}: {cause:#}", program.name()),
        }
        // With this variable, a client fails on a cached provider whose `h1:` its lock file lacks.
        if init.directory().join(lockfile::FILE_NAME).exists() {
            bare.env_remove(MAY_BREAK_VARIABLE);
        }
    }
    let error: std::io::Error = sys::child::become_command(&mut bare);
    Err(anyhow!("cannot run {}: {error}; check that file and its permissions", program.path.display()))
}
