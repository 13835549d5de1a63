//! Starting a supervisor or a server, and learning how its start went.
//!
//! The child's first line on its standard output is JSON: that it serves, or its whole error.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};

use super::MountPoint;
use super::handover::{self, Handover};
use super::listener;
use crate::control::mount_options::{Impossible, MountOptions};
use crate::control::status::Status;
use crate::store::Store;
use crate::sys;
use crate::sys::process::Process;

/// How long a child may take to start, including a server's wait for its predecessor to make way.
pub const START_TIMEOUT: Duration = Duration::from_secs(60);
/// A supervisor's exit status when the error that it has reported is [`Impossible`].
pub const CANNOT_MOUNT: i32 = 3;
/// The line that a server writes every second while it is well.
pub const HEARTBEAT: &str = r#""alive""#;

/// This process's log format, which it passes on to the supervisor or server that it starts.
pub static LOG_FORMAT: OnceLock<&str> = OnceLock::new();

/// Everything that a supervisor or a server needs to know.
#[derive(Clone)]
pub struct MountSpec {
    pub store: Store,
    pub point: MountPoint,
    pub options: MountOptions,
    /// The log file, or `None` for standard error.
    pub log: Option<PathBuf>,
    /// The supervisor is one of several that replace each other, as `mount --rolling` describes.
    pub is_rolling: bool,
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

/// Tells the parent how the start went. Call it before any other output.
pub fn report_start(outcome: Result<(), String>) {
    let _ = writeln!(std::io::stdout(), "{}", serde_json::json!(outcome));
}

/// Starts a child. `hear` gets its process id with each line that it writes, and at the end with `None`.
pub fn spawn(
    spec: &MountSpec,
    role: Role,
    program: &Path,
    handover: Option<&Handover>,
    hear: impl Fn(u32, Option<String>) + Send + 'static,
) -> Result<Child> {
    let mut command: Command = sys::daemon::program(program);
    command.arg("--store").arg(spec.store.root()).args(["daemon", role.name()]).args(spec.options.arguments());
    command.envs(LOG_FORMAT.get().map(|format| ("PROVIDERFS_LOG_FORMAT", format)));
    if let Some(log) = &spec.log {
        // Send standard error to the log too, for panics. A full disk must not stop the mount.
        let file = File::options().append(true).create(true).mode(0o600).open(log);
        command.arg("--log").arg(log).stderr(file.map_or_else(|_| Stdio::null(), Stdio::from));
    }
    command.args(handover.map(|_| format!("--handover={}", handover::VERSION)));
    let input = handover.map(Handover::for_child).transpose().context("cannot pass the connection on")?;
    command.arg(spec.point.path()).stdin(input.unwrap_or_else(Stdio::null)).stdout(Stdio::piped());
    let mut child: Child = command.spawn().with_context(|| format!("cannot start the {}", role.name()))?;
    let (pid, output) = (child.id(), child.stdout.take());
    let lines = output.into_iter().flat_map(|output| BufReader::new(output).lines().map_while(Result::ok));
    match listener::spawn("output", move || lines.map(Some).chain([None]).for_each(|line| hear(pid, line))) {
        Ok(()) => Ok(child),
        Err(error) => conclude(spec, role, child, None).context(error),
    }
}

/// Returns the child if its first line says that it serves. Otherwise the child is ended.
pub fn conclude(spec: &MountSpec, role: Role, mut child: Child, first_line: Option<&str>) -> Result<Child> {
    let reported: Option<Result<(), String>> = first_line.and_then(|line| serde_json::from_str(line).ok());
    if reported == Some(Ok(())) {
        return Ok(child);
    }
    if reported.is_none() {
        let _ = child.kill();
    }
    let status = child.wait()?;
    let log: String = spec.log.as_ref().map(|log| format!("; see {}", log.display())).unwrap_or_default();
    let message: String = reported
        .and_then(Result::err)
        .unwrap_or_else(|| format!("the {} did not start serving ({status}){log}", role.name()));
    Err(if status.code() == Some(CANNOT_MOUNT) { Impossible(message).into() } else { anyhow!(message) })
}

/// Starts a supervisor, and waits until the mount serves. The supervisor outlives this process. If this process execs a
/// command that never reaps it, it is at worst a zombie until that command ends.
pub fn start_supervisor(spec: &MountSpec, handover: Option<&Handover>) -> Result<()> {
    let (sender, lines) = std::sync::mpsc::channel::<Option<String>>();
    let hear = move |_, line| drop(sender.send(line));
    let child: Child = spawn(spec, Role::Supervisor, sys::daemon::THIS_PROGRAM.as_ref(), handover, hear)?;
    let first: Option<String> = lines.recv_timeout(START_TIMEOUT + Duration::from_secs(5)).ok().flatten();
    conclude(spec, Role::Supervisor, child, first.as_deref()).map(drop)
}

/// The server that has given this status, if this process can see it.
pub fn server(point: &MountPoint, status: &Status) -> Option<Process> {
    // Check the arguments that `spawn` gives, because in another PID namespace the pid can be any process's.
    let is_of_mount = |process: &Process| match process.arguments().as_slice() {
        [_, _, _, subcommand, .., last] => subcommand == "daemon" && **last == *point.path().to_string_lossy(),
        _ => false,
    };
    Process::open(status.mount.pid).ok().filter(is_of_mount)
}
