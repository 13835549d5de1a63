//! Replacing a mount's server with the build that is installed now, without unmounting.

use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::handover::offers;
use super::{MountPoint, State, launch};
use crate::control::status::Status;

const TIMEOUT: Duration = Duration::from_secs(130);

/// Returns the status of the new server. After an error, the mount is served as before.
pub fn reload(point: &MountPoint) -> Result<Box<Status>> {
    serving(point)?;
    let entry = point.entry()?.context("it has just been unmounted")?;
    let outcome: Result<()> = offers::reload(&entry.source, point.path(), &entry.device, TIMEOUT).with_context(|| {
        format!(
            "no supervisor of {point} answers, so nothing has changed; run this as the user who mounted it, in the same \
             container, or else run `providerfs unmount` and mount again at a quiet moment"
        )
    })?;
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
