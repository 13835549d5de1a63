//! The wrapper: providerfs under a client's name, in front of that client on `PATH`.
//!
//! For any command but `init` it becomes the client at once. Around `init` it puts each provider into the
//! store once, has the client link to it, and leaves the lock file that the client would have written after
//! a download of its own. It is only a shortcut: whenever it is unsure, the client does the work instead.
//!
//! The links lead to a mount if there is one, and else to shared copies in the user's own store.
//! `docs/wrapper.md` tells the steps and their reasons.

mod arguments;
mod blocked;
mod cache;
mod client;
mod copies;
mod diagnostics;
mod init;
mod links;
mod lock;
mod plan;
mod relay;
mod release;
mod restore;
mod scratch;
mod supply;
mod tflint;
mod unaided;
mod workdir;

use std::convert::Infallible;
use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, ExitStatus};

use anyhow::{Result, anyhow};

use crate::blocks::{Blocked, Rules};
use crate::config::{self, CACHE_VARIABLE, MAY_BREAK_VARIABLE, NO_MOUNT_VARIABLE};
use crate::progress::Progress;
use crate::{live_mount, lockfile, sys};
use arguments::Init;
use cache::{Cache, Setting};
use client::Program;
use copies::Copies;
use workdir::Workdir;

pub use client::{is_client_name, is_wrapper, names_on_path};
pub use links::{for_named_client, install, path_with_wrappers};
pub use scratch::directory as scratch_directory;

/// Runs the client that `invoked_as` stands for. It returns only if that cannot be started.
///
/// `store` is used only where there is no mount.
pub fn run(
    invoked_as: &Path,
    arguments: &[OsString],
    store: Option<&Path>,
    progress: &dyn Progress,
) -> Result<Infallible> {
    let mut program: Program = Program::find(invoked_as, arguments)?;
    // In each case, a wrapper further up may have taken this `init` on, and set everything for it.
    let error: std::io::Error = if program.is_tflint() {
        if let Some(directory) = tflint::init_directory(arguments).filter(|directory| program.take_on(directory)) {
            exit_if_run(&program, tflint::init(&program, arguments, directory, store));
        }
        sys::child::become_command(&mut program.command(arguments))
    } else {
        match Init::parse(arguments) {
            Some(init) if program.take_on(init.directory()) => run_init(&program, &init, arguments, store, progress),
            Some(_) => sys::child::become_command(&mut program.command(arguments)),
            None => run_other(&program, arguments, store, progress),
        }
    };
    Err(anyhow!("cannot run {}: {error}; check that file and its permissions", program.path.display()))
}

/// Ends this process if the client has run, and otherwise tells why it is still to be run.
fn exit_if_run(program: &Program, outcome: Result<Option<ExitStatus>>) {
    match outcome {
        Ok(Some(status)) => sys::child::exit_like(status),
        Ok(None) => {}
        Err(cause) => match cause.downcast_ref::<Blocked>() {
            Some(blocked) => blocked::refuse(blocked),
            None => tracing::warn!("leaving this init to {}: {cause:#}", program.name()),
        },
    }
}

fn run_init(
    program: &Program,
    init: &Init,
    arguments: &[OsString],
    store: Option<&Path>,
    progress: &dyn Progress,
) -> std::io::Error {
    let setting: Setting = cache::find_setting(program, init.directory());
    let rules: Rules = blocked::rules(&setting, store);
    // The client may have installed what the wrapper could not foresee.
    let vet = |status: ExitStatus| -> Result<ExitStatus, Blocked> {
        if status.success() {
            blocked::check_lock_file(&rules, init.directory())?;
        }
        Ok(status)
    };
    let is_alone: bool = matches!(setting, Setting::NoMount | Setting::Plain(_));
    if let Setting::Plain(cache) = &setting {
        match sys::files::resolve(&init.directory().join(cache)).ok().and_then(|path| live_mount::why_private(&path)) {
            Some(cause) => tracing::warn!("this init does without a mount, because {cause}"),
            None => tracing::warn!(
                "no mount serves {}, so this init does without; run `providerfs mount`, or set {NO_MOUNT_VARIABLE}=1",
                cache.display()
            ),
        }
    }
    let cache: Result<Cache> = match setting {
        Setting::Mount(mount) => Cache::on_mount(mount),
        Setting::NoMount | Setting::Plain(_) => Copies::open(store, init.directory()).map(Cache::Copies),
        Setting::NoCache => {
            Err(anyhow!("{CACHE_VARIABLE} is not set; set it to the mount, or set {NO_MOUNT_VARIABLE}=1"))
        }
    };
    let copies: Option<&Copies> = cache.as_ref().ok().and_then(Cache::copies);
    if let (Some(copies), Ok(workdir)) = (copies, Workdir::of(init.directory())) {
        copies.hold_linked(&workdir, init.directory());
    }
    let found = cache.as_ref().map_err(|cause| anyhow!("{cause:#}"));
    let aided = found.and_then(|cache| init::run(program, init, arguments, cache, &rules, progress));
    exit_if_run(program, aided.and_then(|status| Ok(status.map(vet).transpose()?)));

    let mut bare: Command = program.command(arguments);
    if is_alone && init.directory().is_dir() {
        exit_if_run(program, unaided::run(program, init, arguments, copies).and_then(|status| Ok(Some(vet(status)?))));
        bare.env_remove(CACHE_VARIABLE);
    }
    // With this variable, a client fails on a cached provider whose `h1:` its lock file lacks.
    if init.directory().join(lockfile::FILE_NAME).exists() {
        bare.env_remove(MAY_BREAK_VARIABLE);
    }
    if rules.rules.is_empty() {
        return sys::child::become_command(&mut bare);
    }
    match relay::run_to_end(bare).map(vet) {
        Ok(Ok(status)) => sys::child::exit_like(status),
        Ok(Err(blocked)) => blocked::refuse(&blocked),
        Err(error) => error,
    }
}

/// No other command installs into the cache, once `providers lock` has lost its flag for that.
fn run_other(
    program: &Program,
    arguments: &[OsString],
    store: Option<&Path>,
    progress: &dyn Progress,
) -> std::io::Error {
    let project: Option<&Path> = arguments::project_in_use(arguments);
    let mut words: Vec<OsString> = arguments.to_vec();
    if let Some(project) = project {
        let setting: Setting = cache::find_setting(program, project);
        if !arguments::is_about_lock_file(arguments)
            && let Err(blocked) = blocked::check_lock_file(&blocked::rules(&setting, store), project)
        {
            blocked::refuse(&blocked);
        }
        words.retain(|word| !arguments::is_cache_flag(word) || matches!(setting, Setting::Mount(_)));
    }
    let mut command: Command = program.command(&words);
    if config::wants_no_mount() {
        command.env_remove(CACHE_VARIABLE);
    }
    let _held: Option<Copies> =
        project.zip(store).and_then(|(project, store)| restore::hold_linked(program, project, store, progress));
    sys::child::become_command(&mut command)
}
