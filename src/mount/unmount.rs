//! Unmounting, with retries up to a timeout while the mount is busy.

use std::io;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

use super::{MountPoint, launch};
use crate::control::status::Status;
use crate::sys::process::Process;
use crate::{sys, text};

const FIRST_DELAY: Duration = Duration::from_millis(10);
const LONGEST_DELAY: Duration = Duration::from_secs(1);
/// How long to wait for the server and supervisor to exit. Short, as a cloned mount namespace can keep them alive.
const EXIT_WAIT: Duration = Duration::from_secs(1);
const NAMED_HOLDERS: usize = 20;

/// Returns whether anything was mounted.
pub fn unmount(point: &MountPoint, timeout: Duration, lazy: bool) -> Result<bool> {
    let mut processes: Vec<Process> = Vec::new();
    let start: Instant = Instant::now();
    let mut delay: Duration = FIRST_DELAY;
    let mut was_mounted: bool = false;
    loop {
        // Lock for one attempt at a time, so that the sleeps block nobody.
        let lock = point.lock()?;
        if point.entry()?.is_none() {
            return Ok(was_mounted);
        }
        let status: Option<Status> = if lazy { None } else { status(point) };
        if let Some(server) = status.as_ref().and_then(|status| launch::server(point, status)) {
            processes = server.parent().filter(Process::is_this_program).into_iter().chain([server]).collect();
        }
        // Between two files an installer has nothing open, so the kernel would let the mount go.
        let installs = status.into_iter().flat_map(|status| status.installs);
        let installers: Vec<String> =
            installs.map(|one| format!("{} (pid {}) is installing {}", one.program, one.pid, one.package)).collect();
        let attempt = || sys::mounts::unmount(point.path(), lazy);
        match if installers.is_empty() { attempt() } else { Err(io::ErrorKind::ResourceBusy.into()) } {
            Ok(()) => break,
            Err(_) if point.entry()?.is_none() => break,
            Err(error) if error.kind() != io::ErrorKind::ResourceBusy => {
                return Err(anyhow!(
                    "cannot unmount {point}: {error}; run this as the user who mounted it, or as root"
                ));
            }
            Err(_) if start.elapsed() >= timeout => return Err(busy(point, installers)),
            Err(_) => drop(lock),
        }
        was_mounted = true;
        std::thread::sleep(delay.min(timeout.saturating_sub(start.elapsed())));
        delay = (delay * 2).min(LONGEST_DELAY);
    }
    let unmounted: Instant = Instant::now();
    while processes.iter().any(Process::is_alive) && unmounted.elapsed() < EXIT_WAIT {
        std::thread::sleep(Duration::from_millis(2));
    }
    Ok(true)
}

/// Reads the status in a child process. A thread of ours that got no answer would itself keep the mount busy.
fn status(point: &MountPoint) -> Option<Status> {
    let mut probe = sys::daemon::program(sys::daemon::THIS_PROGRAM.as_ref());
    let output = probe.args(["status", "--json", "--timeout=1s"]).arg(point.path()).output().ok()?;
    serde_json::from_slice(&output.stdout).ok()
}

fn busy(point: &MountPoint, installers: Vec<String>) -> anyhow::Error {
    let describe = |process: Process| {
        // The mount's own processes hold the directory underneath, which has the same path.
        let counts =
            |path: &PathBuf| path.starts_with(point.path()) && (path != point.path() || !process.is_this_program());
        let held: PathBuf = process.holds().into_iter().find(counts)?;
        let name: String = text::uncut_name(process.name(), || process.executable());
        Some(format!("{name} (pid {}) holds {}", process.pid, held.display()))
    };
    let mut holders: Vec<String> = installers.into_iter().chain(Process::all().filter_map(describe)).collect();
    if holders.is_empty() {
        holders.push("it is held by a process of another user or container, or by a mount inside it".to_owned());
    }
    let word: String = text::shell_path(point.path());
    anyhow!(
        "{point} is busy: {}; wait or end them, or detach it now with `providerfs unmount --lazy {word}`",
        text::some_of(holders, NAMED_HOLDERS)
    )
}
