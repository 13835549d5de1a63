//! The supervisor: a small parent process that keeps the FUSE connection open while it replaces the server.

mod servers;

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};

use super::handover::{Handover, LEAVE_SIGNAL, MountParams, offers};
use super::launch::MountSpec;
use super::{State, apparmor, listener, machine};
use crate::control::mount_options::Impossible;
use crate::mount::fuse::{self, Connection, Pinner};
use crate::sys;
use servers::{Ending, Event, Servers, Surroundings};

/// A start that fails within this time counts towards systemd's default limit of five starts in ten seconds.
const QUICK_FAILURE: Duration = Duration::from_millis(1500);

/// Mounts, or takes over `taken`, and supervises until the mount has gone or has been left to another process. The
/// caller must hold the mount point's lock until `serving` is called.
pub fn supervise(spec: &MountSpec, taken: Option<Handover>, serving: impl FnOnce()) -> Result<()> {
    let (mut signals, events) = (sys::daemon::stop_signals()?, channel::<Event>());
    [libc::SIGCHLD, LEAVE_SIGNAL].into_iter().try_for_each(|signal| signals.add_signal(signal))?;
    let sender = events.0.clone();
    listener::spawn("signals", move || signals.forever().for_each(|signal| drop(sender.send(Event::Signal(signal)))))?;
    let (pinner, installed) = (Pinner::start(spec.point.path())?, sys::daemon::installed_program());
    let around = Surroundings { spec, events, pinner, installed };
    // Lease a fixed generation now, which waits out any running collection. One could miss the server's own lease.
    let _lease = spec.options.generation.map(|number| spec.store.keep_generation(number)).transpose()?;

    let mut ending: Ending = serve(&around, taken, serving)?;
    while ending == Ending::Closed && spec.point.entry()?.is_some() {
        let lock = spec.point.lock()?;
        // Our connection has ended, so a mount here that is not dead is somebody else's newer one.
        if !matches!(spec.point.state()?, State::Dead) {
            break;
        }
        spec.point.clear_dead()?;
        tracing::error!("the connection to the kernel was aborted; mounting {} again", spec.point);
        ending = serve(&around, None, || drop(lock))?;
    }
    Ok(())
}

/// Keeps one connection served. If the first server fails, a new mount is undone, but `taken` stays mounted.
fn serve(around: &Surroundings<'_>, taken: Option<Handover>, serving: impl FnOnce()) -> Result<Ending> {
    let (point, is_new) = (&around.spec.point, taken.is_none());
    let handover: Handover = taken.map_or_else(|| mount(around.spec), Ok)?;
    let (handover, begun): (Arc<Handover>, Instant) = (Arc::new(handover), Instant::now());
    let servers = Servers::start(around, Arc::clone(&handover)).inspect_err(|_| {
        // systemd retries slow failures for ever, so take the connection from it, or clients would wait as long.
        if is_new {
            handover.detach();
        } else if begun.elapsed() > QUICK_FAILURE && !handover.is_served() {
            Handover::remove_from_systemd();
        }
    })?;
    ensure!(
        is_new || point.has(&handover.params.device),
        "{point} was unmounted while it was being taken over; mount again"
    );
    if !is_new {
        tracing::info!("took over the mount on {point}");
    }
    serving();
    let outcome: Result<Ending> = servers.run();
    let is_kept =
        || handover.is_claimed() || offers::is_offered(&handover.params.store, point.path(), &handover.params.device);
    let must_detach: bool = match outcome {
        Ok(Ending::Left) => around.spec.is_rolling && !is_kept(),
        Ok(Ending::Closed) => false,
        Ok(Ending::Stopped) | Err(_) => true,
    };
    if must_detach {
        handover.detach();
    }
    if !matches!(outcome, Ok(Ending::Left)) {
        Handover::remove_from_systemd();
    }
    outcome
}

fn mount(spec: &MountSpec) -> Result<Handover> {
    let MountSpec { store, point, options, .. } = spec;
    let kernel_options: fuse::Options = fuse::Options {
        read_only: options.is_read_only(),
        allow_other: options.is_shared(),
        passthrough: !options.no_passthrough,
    };
    let journal: File = sys::daemon::memory_file().context("cannot make a file in memory")?;
    let (leases, underneath): (File, Option<File>) = (store.open_leases()?, File::open(point.path()).ok());
    let Connection { device, params: init } =
        Connection::mount(store, point.path(), &kernel_options).map_err(|error| explain(spec, &error))?;
    let entry = point.entry()?.with_context(|| format!("the new mount on {point} is not in the mount table"))?;
    let params: MountParams =
        MountParams::new(init, entry.device, point.path().to_owned(), store.root().to_owned(), options);
    // Any descriptors that systemd still has belong to an earlier mount.
    Handover::remove_from_systemd();
    Ok(Handover { params, device, journal, leases, underneath })
}

fn explain(spec: &MountSpec, error: &io::Error) -> anyhow::Error {
    let cause: String = error.to_string().split_whitespace().collect::<Vec<&str>>().join(" ");
    if cause.contains("user_allow_other") {
        let remedy: &str = "add that line to the file, or mount without --allow-other and --allow-install";
        return anyhow!("cannot mount on {}: {cause}; {remedy}", spec.point);
    }
    if let Some(obstacle) = apparmor::obstacle(spec.point.path()).filter(|_| error.kind() != io::ErrorKind::NotFound) {
        return Impossible(format!("cannot mount on {}: {cause}; {obstacle}", spec.point)).into();
    }
    if let Err(obstacle) = machine::check_privileges() {
        return Impossible(format!("cannot mount on {}: {obstacle}", spec.point)).into();
    }
    let remedy: &str = if error.kind() == io::ErrorKind::NotFound {
        "mounting without CAP_SYS_ADMIN needs fusermount3, from the fuse3 package"
    } else {
        "mount on a directory that you own; a container also needs --cap-add SYS_ADMIN and an AppArmor profile that allows mounts"
    };
    Impossible(format!("cannot mount on {}: {cause}; {remedy}", spec.point)).into()
}
