//! The server: the process that answers the kernel.
//!
//! A server reads the store before it asks for the server lock, so its predecessor goes on if the store cannot be read.

mod ending;
mod extras;

use std::net::TcpListener;
use std::sync::Arc;
use std::sync::mpsc::channel;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;

use super::blocker;
use super::handover::{Handover, LEAVE_SIGNAL, MADE_WAY, ServerLock};
use super::launch::{MountSpec, START_TIMEOUT};
use super::listener::spawn;
use crate::control::status::{MountInfo, Status};
use crate::fs::{self, Blocking, Fs, Linux, Policy, Setup};
use crate::mount::fuse::{self, Gate};
use crate::sys;
use ending::{Ending, Event, MainLoop};

/// Serves until the mount has gone. The caller must then exit, because the server's threads are still running.
pub fn serve(spec: &MountSpec, handover: Handover, serving: impl FnOnce()) -> Result<()> {
    sys::daemon::raise_descriptor_limit();
    sys::buffers::map_large_allocations();
    let mut signals = sys::daemon::stop_signals()?;
    signals.add_signal(LEAVE_SIGNAL)?;
    let mut setup: Setup = load(spec, &handover)?;

    // Leak both. Dropping `lock` would let the next server start early, and dropping `fs` would close its backings.
    let lock: &'static ServerLock = Box::leak(Box::new(ServerLock::take(&handover.journal, START_TIMEOUT)?));
    setup.epoch = fs::last_server(&handover.journal).map_or(0, |last| last.epoch + 1);
    setup.info.restarts = setup.epoch;
    let is_first: bool = setup.epoch == 0;
    let fs: &'static Fs = Box::leak(Box::new(Fs::new(Blocking::not_a_request_thread(), setup)?));

    let metrics: Option<TcpListener> =
        spec.options.metrics.filter(|_| is_first).map(extras::listen_for_metrics).transpose()?;
    let session = fuse::Session::join(fs.clone(), &handover.device, &handover.params.init)?;
    let (gate, can_resend): (Arc<Gate>, bool) = (Arc::clone(&session.gate), session.can_resend);
    let (sender, events) = channel::<Event>();
    let ended = sender.clone();
    spawn("signals", move || signals.forever().for_each(|signal| drop(sender.send(Event::Signal(signal)))))?;
    let notify_socket = extras::start(spec, fs, metrics)?;
    log_start(&fs.status());
    lock.announce_serving()?;
    serving();
    spawn("session", move || drop(ended.send(Event::Ended(session.serve()))))?;
    let handover: &'static Handover = Box::leak(Box::new(handover));
    let (own_spec, own_gate) = (spec.clone(), Arc::clone(&gate));
    spawn("heartbeat", move || extras::beat(&own_spec, fs, &own_gate, handover))?;

    let outcome = MainLoop { fs, gate: &gate, lock, handover, can_resend }.run(&events);
    // Remove the notify socket, unless the store thread is stuck with its mutex. Whoever finds it dead removes it then.
    drop(notify_socket.try_lock().and_then(|mut listener| listener.take()));
    if outcome? == Ending::MadeWay {
        tracing::info!("making way for a new server");
        std::process::exit(MADE_WAY.into());
    }
    fs.abandon_installs(Blocking::not_a_request_thread());
    tracing::info!("stopped serving {}", spec.point);
    Ok(())
}

/// Reads the store while the previous server may still be serving. The caller sets the epoch once that one has ended.
fn load(spec: &MountSpec, handover: &Handover) -> Result<Setup> {
    let version: u32 = fs::journal_version(&handover.journal);
    ensure!(
        version <= fs::JOURNAL_VERSION,
        "the mount's journal has version {version}, which is newer than this build's {}; use the later providerfs",
        fs::JOURNAL_VERSION
    );
    if let Some(file) = &spec.options.block_file {
        blocker::read_file(&spec.store, file);
    }
    let info: MountInfo = MountInfo {
        mountpoint: spec.point.to_string(),
        store: spec.store.root().to_string_lossy().into_owned(),
        log: spec.log.as_ref().map(|log| log.to_string_lossy().into_owned()),
        options: spec.options.arguments(),
        pid: std::process::id(),
        started: Timestamp::now(),
        restarts: 0,
        version: env!("CARGO_PKG_VERSION").to_owned(),
    };
    Ok(Setup {
        host: Arc::new(Linux::start(spec.point.path()).context("cannot start a thread")?),
        kernel: Arc::new(fuse::Link::new(handover.device.try_clone()?, &handover.params.init)),
        store: spec.store.clone(),
        info,
        policy: Policy::new(&spec.options, sys::user::uid(), sys::user::gid()),
        first: fs::first_generation(&spec.store, spec.options.generation, &handover.journal)?,
        is_fixed: spec.options.generation.is_some(),
        seed: handover.params.seed,
        epoch: 0,
        mounted: handover.params.mounted,
        journal: Arc::new(handover.journal.try_clone()?),
        leases: Some(handover.leases.try_clone()?),
    })
}

fn log_start(status: &Status) {
    let MountInfo { mountpoint, store, pid, .. } = &status.mount;
    let reads: String =
        status.fallback_reason.as_ref().map_or_else(|| "passthrough".to_owned(), |why| format!("fallback ({why})"));
    tracing::info!("serving generation {} of {store} on {mountpoint}; pid {pid}, read path {reads}", status.generation);
    if status.read_only {
        tracing::info!(
            "the mount is read-only, so the kernel answers every install with EROFS and none is logged here; give each \
             project a lock file with this platform's h1: hash, and add what is missing with `providerfs fetch --lock`"
        );
    }
}
