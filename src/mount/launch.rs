//! Starting a supervisor or a server, and learning how its start went.
//!
//! The child writes one line of JSON on its standard output: that it serves, or its whole error.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};

use super::MountPoint;
use crate::mount_options::{Impossible, MountOptions};
use crate::status::Status;
use crate::store::Store;
use crate::sys;
use crate::sys::process::Process;

const START_TIMEOUT: Duration = Duration::from_secs(60);
/// A supervisor's exit status when the error that it has reported is [`Impossible`].
pub const CANNOT_MOUNT: i32 = 3;

/// How this process logs, and so how the supervisor or server that it starts does.
pub static LOG_FORMAT: OnceLock<&str> = OnceLock::new();

/// Everything that a supervisor or a server needs to know.
pub struct Plan {
    pub store: Store,
    pub point: MountPoint,
    pub options: MountOptions,
    /// Without one, the log is standard error.
    pub log: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Role {
    Supervisor,
    Server,
}

impl Role {
    fn name(self) -> &'static str {
        match self {
            Self::Supervisor => "supervisor",
            Self::Server => "server",
        }
    }
}

/// Tells the parent how the start went. It must come before any other output.
pub fn report_start(outcome: Result<(), String>) {
    let _ = writeln!(std::io::stdout(), "{}", serde_json::json!(outcome));
}

/// The command that starts a supervisor or a server from this build of the program.
pub fn command(plan: &Plan, role: Role, program: &Path) -> Command {
    let mut command: Command = sys::daemon::program(program);
    command.arg("--store").arg(plan.store.root()).args(["daemon", role.name()]).args(plan.options.arguments());
    command.envs(LOG_FORMAT.get().map(|format| ("PROVIDERFS_LOG_FORMAT", format)));
    if let Some(log) = &plan.log {
        // What is not logged, such as a panic, goes there too. A full disk must not stop the mount.
        let file = File::options().append(true).create(true).mode(0o600).open(log);
        command.arg("--log").arg(log).stderr(file.map_or_else(|_| Stdio::null(), Stdio::from));
    }
    command.arg(plan.point.path()).stdin(Stdio::null()).stdout(Stdio::piped());
    command
}

/// Returns once the child serves. Each later line that it writes goes to `listen`.
pub fn launch(
    plan: &Plan,
    role: Role,
    mut command: Command,
    listen: impl Fn(String) + Send + 'static,
) -> Result<Child> {
    let mut child: Child = command.spawn().with_context(|| format!("cannot start the {}", role.name()))?;
    // The command may hold a clone of the device, which must end with the child.
    drop(command);
    let (sender, answer) = std::sync::mpsc::channel::<String>();
    let mut lines =
        child.stdout.take().into_iter().flat_map(|output| BufReader::new(output).lines().map_while(Result::ok));
    std::thread::Builder::new().spawn(move || {
        if let Some(first) = lines.next() {
            let _ = sender.send(first);
        }
        drop(sender);
        lines.for_each(listen);
    })?;
    let reported: Option<Result<(), String>> =
        answer.recv_timeout(START_TIMEOUT).ok().and_then(|line| serde_json::from_str(&line).ok());
    if reported == Some(Ok(())) {
        return Ok(child);
    }
    if reported.is_none() {
        let _ = child.kill();
    }
    let status = child.wait()?;
    let log: String = plan.log.as_ref().map(|log| format!("; see {}", log.display())).unwrap_or_default();
    let message: String = reported
        .and_then(Result::err)
        .unwrap_or_else(|| format!("the {} did not start serving ({status}){log}", role.name()));
    Err(if status.code() == Some(CANNOT_MOUNT) { Impossible(message).into() } else { anyhow!(message) })
}

/// The server that has given this status, if this process can see it.
pub fn server(point: &MountPoint, status: &Status) -> Option<Process> {
    processes(point).into_iter().find(|process| process.pid == status.mount.pid)
}

/// The supervisor and the server of the mount at this point, as far as this process can see them.
pub fn processes(point: &MountPoint) -> Vec<Process> {
    // These are the arguments that `command` gives them: `providerfs --store STORE daemon ROLE … POINT`.
    let is_of_mount = |process: &Process| match process.arguments().as_slice() {
        [_, _, _, subcommand, .., last] => subcommand == "daemon" && **last == *point.path().to_string_lossy(),
        _ => false,
    };
    Process::all().filter(|process| process.name() == "providerfs" && is_of_mount(process)).collect()
}
