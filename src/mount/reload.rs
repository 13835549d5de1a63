//! Replacing a mount's server with the build that is installed now, without unmounting.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::handover::{RELOAD_SIGNAL, offers};
use super::{MountPoint, State, launch};
use crate::status::Status;
use crate::sys::process::Process;

const TIMEOUT: Duration = Duration::from_secs(130);

/// Returns the status of the new server. After an error, the mount is served as before.
pub fn reload(point: &MountPoint) -> Result<Box<Status>> {
    let before: Box<Status> = serving(point)?;
    let entry = point.entry()?.context("it has just been unmounted")?;
    let outcome: Result<()> = match offers::reload(&entry.source, point.path(), &entry.device, TIMEOUT) {
        Some(outcome) => outcome,
        None => reload_by_signal(point, &before)?,
    };
    let now: Box<Status> = serving(point)?;
    let version: &str = &now.mount.version;
    outcome.with_context(|| {
        format!("the installed providerfs did not start, so version {version} still serves {point}")
    })?;
    Ok(now)
}

fn serving(point: &MountPoint) -> Result<Box<Status>> {
    match point.state_within(launch::START_TIMEOUT)? {
        State::Serving(status) => Ok(status),
        state => bail!(point.problem(&state).unwrap_or_default()),
    }
}

/// For the first release's supervisor, which has no socket. The inner error is that it has gone back to its own build.
fn reload_by_signal(point: &MountPoint, before: &Status) -> Result<Result<()>> {
    let is_supervised = |server: &Process| server.parent().is_some_and(|parent| parent.name().contains("providerfs"));
    let server: Process = launch::server(point, before).filter(is_supervised).with_context(|| {
        format!(
            "the server and the supervisor of {point} are not both to be seen here; run this in their container, or \
             mount again"
        )
    })?;
    server
        .signal(RELOAD_SIGNAL)
        .with_context(|| format!("cannot signal the server of {point}; run this as the user who mounted it"))?;
    let start: Instant = Instant::now();
    while start.elapsed() < TIMEOUT {
        match serving(point)?.mount.restarts.saturating_sub(before.mount.restarts) {
            0 => std::thread::sleep(Duration::from_millis(20)),
            1 => return Ok(Ok(())),
            _ => return Ok(Err(anyhow::anyhow!("the log has the cause"))),
        }
    }
    bail!("the server of {point} did not make way; see its log, or unmount and mount again")
}
