//! The command line: the only code that prints.
//! Data goes to standard output, everything else to standard error.
//! Exit status 0 is success, 1 failure and 2 misuse.

mod arrival;
mod block;
mod checks;
mod doctor;
mod env;
mod export;
mod fetch;
mod gc;
mod git;
mod help;
mod history;
#[cfg(target_os = "linux")]
mod holders;
mod import;
mod list;
mod lock;
mod log;
mod manuals;
#[cfg(target_os = "linux")]
mod mounting;
#[cfg(not(target_os = "linux"))]
mod no_mounting;
mod output;
mod pin;
mod places;
mod progress;
mod remove;
mod shell;
mod stats;
mod users;
mod variables;
mod verify;
mod withdrawal;
mod wrap;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

#[cfg(all(target_os = "linux", any(test, fuzzing)))]
pub use mounting::mount_flags;
#[cfg(not(target_os = "linux"))]
use no_mounting as mounting;
use places::StorePlace;

const AFTER_HELP: &str = "\
To begin, put `providerfs run --` before any command. `providerfs help COMMAND` describes a command's flags.

A client is Terraform, OpenTofu or TFLint, and a package is one version of a provider or a TFLint plugin. \
The store is the directory in which providerfs keeps packages and modules. The mount shows the packages as a \
plugin cache. The wrapper runs in front of a client, and downloads only what the store lacks.";

/// A plugin cache that Terraform, OpenTofu and TFLint can share safely.
#[derive(Parser)]
#[command(name = "providerfs", version, after_help = AFTER_HELP, max_term_width = 110)]
struct Arguments {
    /// Where packages are kept [default: $PROVIDERFS_STORE, else the mount's, else providerfs in the XDG data directory]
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
    Run(env::Run),
    Env(env::Env),
    Wrap(wrap::Wrap),
    #[command(flatten)]
    Mounting(mounting::Command),
    Import(import::Import),
    Fetch(fetch::Fetch),
    Lock(lock::Lock),
    List(list::List),
    Stats(stats::Stats),
    Users(users::Users),
    Generations(history::Generations),
    Diff(history::Diff),
    Rollback(history::Rollback),
    Remove(remove::Remove),
    Block(block::Block),
    Unblock(block::Unblock),
    Pin(pin::Pin),
    Unpin(pin::Unpin),
    Gc(gc::Gc),
    Verify(verify::Verify),
    Export(export::Export),
    Doctor(doctor::Doctor),
    Completions(manuals::Completions),
    Man(manuals::Man),
}

/// A failure that has been reported in full already.
#[derive(Debug, thiserror::Error)]
#[error("failed")]
struct Reported;

/// Runs the command that this process's arguments name.
pub fn main() -> ExitCode {
    crate::sys::use_built_in_name_services();
    if let Some(code) = git::act_as_git().or_else(wrap::act_as_client) {
        return code;
    }
    let Arguments { store, log_format, command } =
        Arguments::from_arg_matches(&help::with_groups(Arguments::command()).get_matches())
            .and_then(mounting::translate)
            .unwrap_or_else(|error| error.exit());
    mounting::pass_on(log_format);
    log::start(
        log_format,
        match &command {
            Command::Mounting(command) => command.log_style(),
            _ => log::Style::Command,
        },
    );
    let store: StorePlace = StorePlace::new(store);
    let outcome: Result<()> = dispatch(&store, command);
    store.refresh_mounts();
    match outcome {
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
        Command::Mounting(command) => command.run(store),
        Command::Run(command) => command.run(store),
        Command::Env(command) => command.run(store),
        Command::Wrap(command) => command.run(),
        Command::Import(command) => command.run(store),
        Command::Fetch(command) => command.run(store),
        Command::Lock(command) => command.run(store),
        Command::List(command) => command.run(store),
        Command::Stats(command) => command.run(store),
        Command::Users(command) => command.run(store),
        Command::Remove(command) => command.run(store),
        Command::Generations(command) => command.run(store),
        Command::Diff(command) => command.run(store),
        Command::Rollback(command) => command.run(store),
        Command::Block(command) => command.run(store),
        Command::Unblock(command) => command.run(store),
        Command::Pin(command) => command.run(store),
        Command::Unpin(command) => command.run(store),
        Command::Gc(command) => command.run(store),
        Command::Verify(command) => command.run(store),
        Command::Export(command) => command.run(store),
        Command::Doctor(command) => command.run(store),
        Command::Completions(command) => command.run(Arguments::command()),
        Command::Man(command) => command.run(Arguments::command()),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_definitions_are_consistent() {
        <super::Arguments as clap::CommandFactory>::command().debug_assert();
    }
}
