//! Replacing a mount's server with the build that is installed now, without unmounting.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::handover::RELOAD_SIGNAL;
use super::{MountPoint, State, launch};
use crate::status::Status;
use crate::sys::process::Process;

const TIMEOUT: Duration = Duration::from_secs(90);

/// Returns the status of the new server, and whether the build that is installed took over.
pub fn reload(point: &MountPoint) -> Result<(Box<Status>, bool)> {
    let serving = || match point.state()? {
        State::Serving(status) => Ok(status),
        state => bail!(point.problem(&state).unwrap_or_default()),
    };
    let before: Box<Status> = serving()?;
    let is_supervised = |server: &Process| server.parent().is_some_and(|parent| parent.name().contains("providerfs"));
    let server: Process = launch::server(point, &before).filter(is_supervised).with_context(|| {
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
        let now: Box<Status> = serving()?;
        if now.mount.restarts > before.mount.restarts {
            let is_first_try: bool = now.mount.restarts == before.mount.restarts + 1;
            return Ok((now, is_first_try));
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    bail!("the server of {point} did not make way; see its log, or unmount and mount again")
}
