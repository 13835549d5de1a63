//! The command line: the only code that prints, apart from the wrapper's relay of a client's output.
//! Data goes to standard output, everything else to
//! standard error. Exit status 0 is success, 1 failure and 2 misuse.

mod arrival;
mod daemon;
mod doctor;
mod env;
mod export;
mod fetch;
mod fstab;
mod gc;
mod history;
mod import;
mod list;
mod lock;
mod log;
mod manuals;
mod mount;
mod output;
mod pin;
mod places;
mod progress;
mod ps;
mod remove;
mod status;
mod verify;
mod withdrawal;
mod wrap;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use places::StorePlace;

/// A plugin cache that Terraform, OpenTofu and TFLint can share safely.
#[derive(Parser)]
#[command(name = "providerfs", version, max_term_width = 110)]
struct Arguments {
    /// Where packages are kept [default: $PROVIDERFS_STORE, else providerfs in the XDG data directory]
    #[arg(long, global = true, value_name = "DIR", help_heading = "Global options")]
    store: Option<PathBuf>,

    /// How messages and the mount's log are written
    #[arg(
        long,
        global = true,
        env = "PROVIDERFS_LOG_FORMAT",
        default_value = "text",
        value_name = "FORMAT",
        help_heading = "Global options"
    )]
    log_format: log::Format,

    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Mount(mount::Mount),
    Unmount(mount::Unmount),
    Reload(mount::Reload),
    Run(env::Run),
    Env(env::Env),
    Wrap(wrap::Wrap),
    Import(import::Import),
    Fetch(fetch::Fetch),
    Lock(lock::Lock),
    List(list::List),
    Generations(history::Generations),
    Diff(history::Diff),
    Rollback(history::Rollback),
    Remove(remove::Remove),
    Pin(pin::Pin),
    Unpin(pin::Unpin),
    Gc(gc::Gc),
    Verify(verify::Verify),
    Export(export::Export),
    Status(status::Status),
    Ps(ps::Ps),
    Doctor(doctor::Doctor),
    Completions(manuals::Completions),
    Man(manuals::Man),
    #[command(hide = true)]
    Daemon(daemon::Daemon),
    #[command(hide = true)]
    Fstab(fstab::Fstab),
}

/// A failure that has been reported in full already.
#[derive(Debug, thiserror::Error)]
#[error("failed")]
struct Reported;

/// Reads a command line, and that of `mount` in place of mount(8)'s.
fn parse(words: impl IntoIterator<Item = OsString>) -> Result<Arguments, clap::Error> {
    let arguments: Arguments = Arguments::try_parse_from(words)?;
    let Command::Fstab(fstab) = &arguments.command else { return Ok(arguments) };
    let mut definition: clap::Command = Arguments::command();
    let flags: Vec<&str> = definition
        .find_subcommand("mount")
        .into_iter()
        .flat_map(|mount| mount.get_arguments())
        .filter_map(clap::Arg::get_long)
        .collect();
    let words = fstab.arguments(|name| name == "log-format" || flags.contains(&name));
    let translated: Arguments = Arguments::try_parse_from(
        words.map_err(|message| definition.error(clap::error::ErrorKind::InvalidValue, message))?,
    )?;
    Ok(if fstab.fake { arguments } else { translated })
}

/// The flags that a command line would give its daemons, if it mounts.
#[cfg(any(test, fuzzing))]
pub fn mount_flags(words: impl IntoIterator<Item = String>) -> Option<Vec<String>> {
    match parse(words.into_iter().map(OsString::from)).ok()?.command {
        Command::Mount(mount) => Some(mount.options.arguments()),
        _ => None,
    }
}

/// Runs the command that this process's arguments name.
pub fn main() -> ExitCode {
    crate::sys::use_built_in_name_services();
    if let Some(code) = wrap::act_as_client() {
        return code;
    }
    let Arguments { store, log_format, command } = parse(std::env::args_os()).unwrap_or_else(|error| error.exit());
    log::start(
        log_format,
        match &command {
            Command::Daemon(daemon) => daemon.log_style(),
            Command::Mount(mount) if mount.foreground => log::Style::Daemon(None),
            _ => log::Style::Command,
        },
    );
    match dispatch(&StorePlace::new(store), command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            if !error.is::<Reported>() {
                tracing::error!("{error:#}");
            }
            ExitCode::FAILURE
        }
    }
}

fn dispatch(store: &StorePlace, command: Command) -> Result<()> {
    match command {
        Command::Mount(command) => command.run(store),
        Command::Unmount(command) => command.run(),
        Command::Reload(command) => command.run(),
        Command::Run(command) => command.run(store),
        Command::Env(command) => command.run(),
        Command::Wrap(command) => command.run(),
        Command::Import(command) => command.run(store),
        Command::Fetch(command) => command.run(store),
        Command::Lock(command) => command.run(store),
        Command::List(command) => command.run(store),
        Command::Remove(command) => command.run(store),
        Command::Generations(command) => command.run(store),
        Command::Diff(command) => command.run(store),
        Command::Rollback(command) => command.run(store),
        Command::Pin(command) => command.run(store),
        Command::Unpin(command) => command.run(store),
        Command::Gc(command) => command.run(store),
        Command::Verify(command) => command.run(store),
        Command::Export(command) => command.run(store),
        Command::Status(command) => command.run(),
        Command::Ps(command) => command.run(store),
        Command::Doctor(command) => command.run(store),
        Command::Completions(command) => command.run(Arguments::command()),
        Command::Man(command) => command.run(Arguments::command()),
        Command::Daemon(command) => command.run(store),
        // Only a check of the options is left as this command.
        Command::Fstab(_) => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_definitions_are_consistent() {
        <super::Arguments as clap::CommandFactory>::command().debug_assert();
    }
}
