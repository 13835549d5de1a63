//! Decides whether `mount` takes over an existing mount instead of making a new one.

use std::path::Path;

use anyhow::{Result, bail};

use super::MountPoint;
use super::handover::Handover;
use super::handover::offers::{self, HOLDER, SUPERVISOR};
use crate::control::mount_options::MountOptions;
use crate::sys::mounts::MountEntry;
use crate::{sys, text};

/// Returns the handover to take over, if any. A foreground mount takes any that it can, and a background mount only one
/// that has a holder and no supervisor. Makes no call on the mount, which may have no server to answer.
pub fn find(store: &Path, point: &MountPoint, options: &MountOptions, is_foreground: bool) -> Result<Option<Handover>> {
    let entry: Option<MountEntry> = point.entry()?;
    let offered = || {
        let take = |role: &str| offers::take(&entry.as_ref()?.source, point.path(), &entry.as_ref()?.device, role);
        match take(SUPERVISOR) {
            Some(_) if !is_foreground => None,
            supervised => supervised.or_else(|| take(HOLDER)),
        }
    };
    let is_alive = |found: &Result<Handover>| !found.as_ref().is_ok_and(Handover::has_ended);
    let stored = is_foreground.then(Handover::take_from_systemd).flatten().filter(is_alive);
    let handover: Handover = match stored.or_else(offered).filter(is_alive) {
        Some(Ok(handover)) => handover,
        Some(Err(error)) => {
            tracing::warn!("cannot take over the mount on {point}: {error:#}");
            Handover::remove_from_systemd();
            return Ok(None);
        }
        None => return Ok(None),
    };
    match (obstacle(&handover, store, entry.as_ref(), options), handover.is_served()) {
        (None, is_served) => Ok((is_foreground || !is_served).then_some(handover)),
        (Some(_), true) => Ok(None),
        (Some(obstacle), false) if is_foreground => {
            tracing::warn!("making a new mount in place of the one that was held, because {obstacle}");
            handover.detach();
            Handover::remove_from_systemd();
            Ok(None)
        }
        (Some(obstacle), false) => bail!(
            "the mount on {point} is waiting for a server, but {obstacle}; mount it as it was, or run `providerfs unmount \
             --lazy {}` first",
            text::shell_path(point.path())
        ),
    }
}

fn obstacle(handover: &Handover, store: &Path, entry: Option<&MountEntry>, options: &MountOptions) -> Option<String> {
    let params = &handover.params;
    if entry.is_none_or(|entry| entry.device != params.device) {
        return Some(format!("it is not mounted here, and was on {}", params.mountpoint.display()));
    }
    if sys::files::resolve(store).ok().as_ref() != Some(&params.store) {
        return Some(format!("its store is {}", params.store.display()));
    }
    if params.flags != options.lasting_arguments() {
        let flags: String = if params.flags.is_empty() { "none of them".to_owned() } else { params.flags.join(" ") };
        return Some(format!(
            "--read-only, --generation, --allow-other and --no-passthrough cannot change, and it has {flags}"
        ));
    }
    (params.pid_namespace != sys::process::pid_namespace()).then(|| "it was made in another PID namespace".to_owned())
}
