//! The process that answers the kernel.
//!
//! It reads the store before it asks for its turn, so the last server goes on if this one cannot load.

mod ending;
mod extras;

use std::net::TcpListener;
use std::sync::Arc;
use std::sync::mpsc::channel;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;

use super::blocker;
use super::handover::{Handover, LEAVE_SIGNAL, MADE_WAY, Turn};
use super::launch::{Plan, START_TIMEOUT};
use super::listener::spawn;
use crate::control::status::{MountInfo, Status};
use crate::fs::{self, Blocking, Fs, Linux, Policy, Setup};
use crate::mount::fuse::{self, Gate};
use crate::sys;
use ending::{Ending, Event, MainLoop};

/// Returns when the mount has gone. Its threads are still running then, so the process must exit.
pub fn serve(plan: &Plan, handover: Handover, serving: impl FnOnce()) -> Result<()> {
    sys::daemon::raise_descriptor_limit();
    sys::buffers::map_large_allocations();
    let mut signals = sys::daemon::stop_signals()?;
    signals.add_signal(LEAVE_SIGNAL)?;
    let mut setup: Setup = load(plan, &handover)?;

    // Neither of these may end before the process does: the next server would start, or find its backings closed.
    let turn: &'static Turn = Box::leak(Box::new(Turn::take(&handover.journal, START_TIMEOUT)?));
    setup.epoch = fs::last_server(&handover.journal).map_or(0, |last| last.epoch + 1);
    setup.info.restarts = setup.epoch;
    let is_first: bool = setup.epoch == 0;
    let fs: &'static Fs = Box::leak(Box::new(Fs::new(Blocking::not_a_request_thread(), setup)?));

    let metrics: Option<TcpListener> =
        plan.options.metrics.filter(|_| is_first).map(extras::listen_for_metrics).transpose()?;
    let session = fuse::Session::join(fs.clone(), &handover.device, &handover.terms.params)?;
    let (gate, can_resend): (Arc<Gate>, bool) = (Arc::clone(&session.gate), session.can_resend);
    let (sender, events) = channel::<Event>();
    let ended = sender.clone();
    spawn("signals", move || signals.forever().for_each(|signal| drop(sender.send(Event::Signal(signal)))))?;
    let doorbell = extras::start(plan, fs, metrics)?;
    log_start(&fs.status());
    turn.announce_serving()?;
    serving();
    spawn("session", move || drop(ended.send(Event::Ended(session.serve()))))?;
    let handover: &'static Handover = Box::leak(Box::new(handover));
    let (own_plan, own_gate) = (plan.clone(), Arc::clone(&gate));
    spawn("heartbeat", move || extras::beat(&own_plan, fs, &own_gate, handover))?;

    let outcome = MainLoop { fs, gate: &gate, turn, handover, can_resend }.run(&events);
    // The thread that has it may be waiting for the disk. Whoever finds the socket dead removes it then.
    drop(doorbell.try_lock().and_then(|mut listener| listener.take()));
    if outcome? == Ending::MadeWay {
        tracing::info!("making way for a new server");
        std::process::exit(MADE_WAY.into());
    }
    fs.abandon_installs(Blocking::not_a_request_thread());
    tracing::info!("stopped serving {}", plan.point);
    Ok(())
}

/// Reads the store, while the last server may still be serving. The epoch is known only once that has ended.
fn load(plan: &Plan, handover: &Handover) -> Result<Setup> {
    let version: u32 = fs::journal_version(&handover.journal);
    ensure!(
        version <= fs::JOURNAL_VERSION,
        "the mount's journal has version {version}, which is newer than this build's {}; use the later providerfs",
        fs::JOURNAL_VERSION
    );
    if let Some(file) = &plan.options.block_file {
        blocker::read_file(&plan.store, file);
    }
    let info: MountInfo = MountInfo {
        mountpoint: plan.point.to_string(),
        store: plan.store.root().to_string_lossy().into_owned(),
        log: plan.log.as_ref().map(|log| log.to_string_lossy().into_owned()),
        options: plan.options.arguments(),
        pid: std::process::id(),
        started: Timestamp::now(),
        restarts: 0,
        version: env!("CARGO_PKG_VERSION").to_owned(),
    };
    Ok(Setup {
        host: Arc::new(Linux::start().context("cannot start a thread")?),
        kernel: Arc::new(fuse::Link::new(handover.device.try_clone()?, &handover.terms.params)),
        store: plan.store.clone(),
        info,
        policy: Policy::new(&plan.options, sys::user::uid(), sys::user::gid()),
        first: fs::first_generation(&plan.store, plan.options.generation, &handover.journal)?,
        is_fixed: plan.options.generation.is_some(),
        seed: handover.terms.seed,
        epoch: 0,
        mounted: handover.terms.mounted,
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
