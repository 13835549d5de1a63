//! The `mount` command's part: everything that can fail is tried here, where the user sees it.

use std::cell::OnceCell;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::handover::Handover;
use super::launch::{self, MountSpec};
use super::point::MountLock;
use super::{MountPoint, State, adopt, blocker, listener, machine, supervise, takeover};
use crate::control::live_mount;
use crate::control::mount_options::MountOptions;
use crate::control::remembered::Remembered;
use crate::control::status::Status;
use crate::package::blocks;
use crate::package::blocks::Rule;
use crate::store::Store;
use crate::sys;
use crate::text::progress::Progress;

const LOOK_EVERY: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Background,
    Foreground,
    /// In the foreground, as one of several processes that replace each other.
    Rolling {
        ready_port: Option<u16>,
    },
    /// In the background, as it was mounted before a reboot.
    Again,
}

pub enum Started {
    Already(Box<Status>),
    Background(Box<Status>),
    /// The mount ran in the foreground, and has been unmounted or left to another process.
    Ended,
}

/// Mounts or takes over, unless providerfs serves there already. The error may be `Impossible`.
pub fn start(
    store: &Path,
    point: &MountPoint,
    options: &MountOptions,
    mode: Mode,
    progress: &dyn Progress,
) -> Result<Started> {
    let Mode::Rolling { ready_port } = mode else {
        return attempt(store, point, options, mode, progress, &|| {});
    };
    let port: OnceCell<Option<TcpListener>> = OnceCell::new();
    let open = || listener::open_ready_port(ready_port?).inspect_err(|error| tracing::error!("{error:#}")).ok();
    let report_ready = || _ = port.get_or_init(open);
    loop {
        let started: Started = attempt(store, point, options, mode, progress, &report_ready)?;
        if !matches!(started, Started::Already(_)) {
            return Ok(started);
        }
        // A rolling update ends the old process once the new one is ready, so check all that we can before then.
        if port.get().is_none() {
            machine::check(options)?;
            Store::open(store)?.require_owner()?;
            tracing::warn!(
                "waiting for the mount on {point} to end, because it cannot be handed over, or has another store or flags that \
                 cannot change; the runs of that moment will fail"
            );
            report_ready();
        }
        std::thread::sleep(LOOK_EVERY);
    }
}

/// `report_ready` is called when a mount in the foreground serves.
fn attempt(
    store: &Path,
    point: &MountPoint,
    options: &MountOptions,
    mode: Mode,
    progress: &dyn Progress,
    report_ready: &dyn Fn(),
) -> Result<Started> {
    let is_rolling: bool = matches!(mode, Mode::Rolling { .. });
    let is_foreground: bool = is_rolling || mode == Mode::Foreground;
    let taken: Option<Handover> = takeover::find(store, point, options, is_foreground)?;
    // Skip the probe in a takeover: a mount that is only held would not answer.
    match taken.is_none().then(|| point.state()).transpose()? {
        Some(State::Serving(status)) => return with_store(point, status).map(Started::Already),
        Some(State::Private) => bail!(point.problem(&State::Private).unwrap_or_default()),
        _ => {}
    }
    machine::check(options)?;
    check_apart(store, point)?;
    let create = |path: &Path| {
        std::fs::create_dir_all(path)
            .with_context(|| format!("cannot use {point} as the mount point; give a directory that you may write to"))
    };
    if let Some(parent) = point.path().parent() {
        create(parent)?;
    }
    let store: Store = Store::open(store)?;
    store.require_owner()?;
    let lock: MountLock = point.lock_with(&store)?;
    match taken.is_none().then(|| point.clear_dead()).transpose()? {
        None => {}
        Some(State::Unmounted) => create(point.path())?,
        Some(State::Serving(status)) => return Ok(Started::Already(status)),
        Some(state) => bail!(point.problem(&state).unwrap_or_default()),
    }
    let block_file: Option<PathBuf> = options.block_file.clone().or_else(blocks::file_of_environment);
    if let Some(file) = &block_file {
        blocker::read_file(&store, file);
        // A service or a remount has nobody to fix a bad file, so it goes on, refusing what the file may cover.
        let is_sound: bool = store.outside_rules().holds.is_empty();
        ensure!(is_sound || mode != Mode::Background, "nothing was mounted; fix {} first", file.display());
    }
    // Skip this in a takeover: clients may be waiting, the store may be locked, and the server withdraws them too.
    if taken.is_none() {
        blocker::withdraw(&store);
    }
    // A fixed generation would not show what is imported now.
    if options.generation.is_none() && taken.is_none() {
        adopt::adopt(&store, point, options.is_shared(), progress)?;
    }
    let log: Option<PathBuf> = (!is_foreground).then(|| Store::log_path(store.root(), point.path()));
    let options: MountOptions = MountOptions { block_file, ..options.clone() };
    let spec: MountSpec = MountSpec { store, point: point.clone(), options, log, is_rolling };
    if is_foreground {
        let serving = || {
            drop(lock);
            // From now on, whatever runs this command is responsible for remounting.
            Remembered::forget(point.path());
            sys::daemon::report_ready();
            report_ready();
        };
        return supervise(&spec, taken, serving).map(|()| Started::Ended);
    }
    launch::start_supervisor(&spec, taken.as_ref())?;
    drop(taken);
    match point.state_as_shown(super::point::ANSWER_TIMEOUT)? {
        State::Serving(status) => Ok(Started::Background(status)),
        state => Err(anyhow!(point.problem(&state).unwrap_or_default())),
    }
}

/// Recreates a live mount's missing store, empty, if the mount belongs to this user and this container.
fn with_store(point: &MountPoint, status: Box<Status>) -> Result<Box<Status>> {
    if status.store_problem.is_none() {
        return Ok(status);
    }
    if launch::server(point, &status).is_some_and(|server| server.uid() == Some(sys::user::uid())) {
        // Restore the lost store's block rules, which the server still has.
        let lost: Vec<Rule> = status.blocks.iter().filter(|rule| rule.file.is_none()).cloned().collect();
        let store: Store = Store::open(status.mount.store.as_ref())?;
        if !lost.is_empty() && Store::rules_at(store.root())?.is_empty() {
            store.change_blocks(|rules| *rules = lost)?;
        }
        live_mount::refresh(point.path());
    }
    match point.state()? {
        State::Serving(status) if status.store_problem.is_none() => Ok(status),
        state => Err(anyhow!(point.problem(&state).unwrap_or_default())),
    }
}

fn check_apart(store: &Path, point: &MountPoint) -> Result<()> {
    let store: PathBuf = sys::files::resolve(store).with_context(|| format!("cannot resolve {}", store.display()))?;
    ensure!(
        !store.starts_with(point.path()),
        "the store {} is inside the mount point {point}, where the mount would hide it; choose a store elsewhere with --store",
        store.display()
    );
    ensure!(
        !point.path().starts_with(&store),
        "the mount point {point} is inside the store {}; mount elsewhere",
        store.display()
    );
    Ok(())
}
