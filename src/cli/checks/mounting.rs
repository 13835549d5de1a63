//! The checks of the mount, and of the kernel and the privileges that it needs.
//!
//! `no_mounting.rs` takes the place of this module on other systems than Linux.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::clients::cache;
use super::{Level, Mounting, Verdict, fine};
use crate::control::mount_options::Impossible;
use crate::mount::{self, MountPoint, State};
use crate::store::import;
use crate::sys::mounts::MountEntry;
use crate::terraform::config::{self, Client, Config, NO_MOUNT_VARIABLE, TFLINT_PLUGINS, TFLINT_VARIABLE};
use crate::{sys, text};

/// Returns the store that is mounted at `point`, unless `PROVIDERFS_NO_MOUNT` is set.
pub fn store_at(point: &Path) -> Result<Option<PathBuf>> {
    Ok(MountPoint::new(point)?.entry()?.filter(|_| !config::wants_no_mount()).map(|entry| entry.source))
}

pub(super) fn examine(point: &Path) -> Result<Mounting> {
    if config::wants_no_mount() {
        let mount: Verdict = fine(format!("{NO_MOUNT_VARIABLE} is set, so the wrapper works alone"));
        return Ok(Mounting { is_alone: true, checks: vec![("mount", mount)] });
    }
    let point: MountPoint = MountPoint::new(point)?;
    let state: State = point.state()?;
    let (device, helper) = (mount::check_device(), mount::check_helper());
    let is_alone: bool = matches!(state, State::Unmounted) && (device.is_err() || helper.is_err());
    let mount: Verdict = match (&state, point.problem(&state)) {
        _ if is_alone => fine("none can be made, so `run` and `env` use the wrapper alone"),
        (State::Unmounted, Some(message)) => (Level::Warning, message),
        (_, Some(message)) => (Level::Problem, message),
        (_, None) => fine(format!("{point} serves")),
    };
    let fusermount: Verdict = match (helper, mount::apparmor::obstacle(point.path())) {
        _ if device.is_err() => fine("it does not matter without /dev/fuse"),
        (Err(cause), _) => cannot_mount(cause),
        (Ok(_), Some(obstacle)) if !matches!(state, State::Serving(_)) => (Level::Warning, obstacle),
        (Ok(helper), _) => {
            fine(helper.map_or("not needed, with CAP_SYS_ADMIN".to_owned(), |path| path.display().to_string()))
        }
    };
    let mut checks: Vec<(&'static str, Verdict)> = vec![
        ("device", device.map_or_else(cannot_mount, |()| fine("/dev/fuse can be opened"))),
        ("fusermount", fusermount),
        ("allow-other", allow_other()),
        ("passthrough", passthrough(&state)),
        ("mount", mount),
    ];
    checks.extend((!is_alone).then(|| ("cache-dir", cache_directory(&point))));
    checks
        .extend(missing_plugins(&point).filter(|_| matches!(state, State::Serving(_))).map(|fault| ("tflint", fault)));
    Ok(Mounting { is_alone, checks })
}

/// Being unable to mount is only a warning: a container can use another's mount, and the wrapper needs none.
fn cannot_mount(cause: Impossible) -> Verdict {
    (Level::Warning, cause.0)
}

fn allow_other() -> Verdict {
    let settings: String = std::fs::read_to_string("/etc/fuse.conf").unwrap_or_default();
    if sys::process::is_admin()
        || settings.lines().any(|line| line.split('#').next().map(str::trim) == Some("user_allow_other"))
    {
        return fine("a mount may be shared with other users");
    }
    fine("a mount is private to you; to share one, add the line user_allow_other to /etc/fuse.conf")
}

fn passthrough(state: &State) -> Verdict {
    let reason: Option<String> = match state {
        State::Serving(status) => status.fallback_reason.clone(),
        _ if sys::daemon::kernel_version() < Some((6, 9)) => Some("this kernel is older than Linux 6.9".to_owned()),
        _ => (!sys::process::is_admin()).then(|| "passthrough needs CAP_SYS_ADMIN".to_owned()),
    };
    let remedy: &str =
        "that is safe, and a little slower; to have it, mount as root on Linux 6.9 or later, without --no-passthrough";
    reason.map_or_else(
        || fine("the kernel can read the store's files itself"),
        |reason| fine(format!("off, because {reason}; {remedy}")),
    )
}

/// Warns of hand-installed TFLint plugins that the mount lacks. They are adopted only for the store's owner.
fn missing_plugins(point: &MountPoint) -> Option<Verdict> {
    let own: PathBuf = config::home()?.join(TFLINT_PLUGINS);
    config::path_variable(TFLINT_VARIABLE).filter(|directory| directory == point.path())?;
    let plugins = import::scan_cache(&own).ok()?.into_iter().map(|source| source.id);
    let missing: String =
        text::some_of(plugins.filter(|id| id.version().is_none() && !point.path().join(id.path()).exists()), 3);
    let own: String = text::shell_path(&own);
    let remedy: String =
        format!("have the store's owner run `providerfs import {own}`, or set {TFLINT_VARIABLE} to {own}");
    (!missing.is_empty())
        .then(|| (Level::Warning, format!("the mount lacks {missing}, so TFLint will not find it; {remedy}")))
}

fn cache_directory(point: &MountPoint) -> Verdict {
    let mounts: Vec<MountEntry> =
        sys::mounts::table().unwrap_or_default().into_iter().filter(MountEntry::is_providerfs).collect();
    let is_mounted = |path: &Path| mounts.iter().any(|mount| mount.point == path);
    // The point defaults to `TF_PLUGIN_CACHE_DIR`, which may be wrong. If it is not mounted, suggest a mount that is.
    let meant: &Path = mounts.first().filter(|_| !is_mounted(point.path())).map_or(point.path(), |mount| &mount.point);
    let remedy: String =
        format!("run `eval \"$(providerfs env {})\"`, or start clients with `providerfs run`", text::shell_path(meant));
    match cache(Config::load(Client::installed()).ok().as_ref()) {
        None => (Level::Warning, format!("TF_PLUGIN_CACHE_DIR is not set, so clients use no cache; {remedy}")),
        Some((path, setting)) if path == meant || is_mounted(&path) => fine(format!("{setting} is {}", path.display())),
        Some((path, setting)) => (
            Level::Problem,
            format!("{setting} is {}, so clients bypass {}; {remedy}", path.display(), meant.display()),
        ),
    }
}
