//! The wrapper: providerfs under a client's name, in front of that client on `PATH`.
//!
//! Around `init`, the wrapper offers the client the stored providers, runs it once, and checks what it took. That
//! leaves the lock file that the client would have written after its own download. `init` and `get` also
//! use the module cache. Other commands exec the client.
//!
//! Provider links point into the mount if there is one, and otherwise at shared copies in the user's own store. The
//! `init` module has the steps in order, and `docs/wrapper.md` has their reasons.

mod accounting;
mod arguments;
mod blocked;
mod cache;
mod caches;
mod call;
mod client;
mod copies;
mod decide;
mod delivery;
mod finish;
mod get;
pub mod in_place;
mod init;
mod links;
mod lock;
pub mod mise;
mod offer;
mod reconcile;
mod release;
mod report;
mod restore;
mod scratch;
mod session;
mod setup;
mod supply;
mod takeover;
mod tflint;
#[cfg(target_os = "linux")]
pub mod watch;
mod workdir;

use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, ExitStatus};

use anyhow::Result;

use crate::store::savings::Miss;
use crate::terraform::config::{self, CACHE_VARIABLE};
use crate::text::progress::Progress;
use arguments::Init;
use caches::Caches;
use call::{Call, Setting};
use client::Program;

pub use arguments::named_cache;
pub use call::user_stores;
pub use client::{NotRun, is_wrapper, names_on_path};
pub use links::{for_mise, for_named_client, install, path_with_wrappers, this_program};
pub use scratch::{private_store, sweep as sweep_scratch};

/// Runs the client that `invoked_as` stands for. Returns its status, or execs it and does not return.
///
/// `store` is used only where there is no mount.
pub fn run(
    invoked_as: &Path,
    arguments: &[OsString],
    store: Option<&Path>,
    progress: &dyn Progress,
) -> Result<ExitStatus> {
    let mut program: Program = Program::find(invoked_as, arguments)?;
    if program.is_tflint() {
        return tflint::run(program, arguments, store);
    } else if let Some(init) = Init::parse(arguments) {
        if program.take_on(arguments::chdir(arguments).unwrap_or(Path::new("."))) {
            let call: Call<'_> = Call::new(program, arguments, store, progress);
            return init::run(&call, init)?.map_or_else(|| exec_client(&call.program, arguments), Ok);
        }
        // An outer wrapper is already handling this `init`, and has set up the environment.
        return program.exec(program.command(arguments));
    } else if arguments::is_get(arguments) && program.take_on(arguments::chdir(arguments).unwrap_or(Path::new("."))) {
        let call: Call<'_> = Call::new(program, arguments, store, progress);
        return get::run(&call)?.map_or_else(|| exec_client(&call.program, arguments), Ok);
    } else if arguments::uses_providers(arguments) {
        return run_other(&Call::new(program, arguments, store, progress));
    }
    exec_client(&program, arguments)
}

fn run_other(call: &Call<'_>) -> Result<ExitStatus> {
    init::recover(call, false);
    if !arguments::is_about_lock_file(call.arguments) {
        blocked::check_lock_file(&call.rules(), &call.workdir.project)?;
    }
    // Without a mount, strip `-enable-plugin-cache`: only a mount makes installing into the cache safe.
    let mut words: Vec<OsString> = call.arguments.to_vec();
    words.retain(|word| !arguments::is_cache_flag(word) || matches!(call.setting, Setting::Mount(_)));
    let _held: Vec<Caches> = restore::restore(call);
    call.report.explain(None, Miss::Restored);
    call.count();
    exec_client(&call.program, &words)
}

fn exec_client(program: &Program, arguments: &[OsString]) -> Result<ExitStatus> {
    program.exec(client_command(program, arguments))
}

/// The client, for a command that installs no provider.
fn client_command(program: &Program, arguments: &[OsString]) -> Command {
    let mut command: Command = program.command(arguments);
    if config::wants_no_mount() {
        command.env_remove(CACHE_VARIABLE);
    }
    command
}
