//! The process that answers the kernel, and its upkeep. The device is its standard input.

use std::fs::File;
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use jiff::Timestamp;
use parking_lot::Mutex;

use super::handover::{Handover, MADE_WAY, RELOAD_SIGNAL};
use super::launch::Plan;
use super::{blocker, collector, metrics};
use crate::fs::{Blocking, Fs, Linux, Policy, Setup};
use crate::status::{MountInfo, Status};
use crate::store::{Doorbell, Store};
use crate::sys::mounts::TableWatch;
use crate::{fuse, sys};

const TICK: Duration = Duration::from_millis(200);
const SWEEP_EVERY: Duration = Duration::from_secs(5);
/// After a stop signal, how long open files are still served.
const STOP_GRACE: Duration = Duration::from_secs(5);

/// The longest that a reload waits for the installs in progress.
const RELOAD_GRACE: Duration = Duration::from_secs(30);

type SharedDoorbell = Arc<Mutex<Option<Arc<Doorbell>>>>;

enum Event {
    Stop,
    Reload,
    Ended(io::Result<()>),
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    std::thread::Builder::new().name(name.to_owned()).spawn(work).map(drop).context("cannot start a thread")
}

/// Returns when the mount has gone. Its threads are still running then, so the process must exit.
pub fn serve(plan: &Plan, serving: impl FnOnce()) -> Result<()> {
    sys::daemon::raise_descriptor_limit();
    sys::daemon::map_large_allocations();
    let mut signals = sys::daemon::stop_signals()?;
    signals.add_signal(RELOAD_SIGNAL)?;
    let handover: Handover = Handover::receive()?;
    let info: MountInfo = MountInfo {
        mountpoint: plan.point.to_string(),
        store: plan.store.root().to_string_lossy().into_owned(),
        log: plan.log.as_ref().map(|log| log.to_string_lossy().into_owned()),
        options: plan.options.arguments(),
        pid: std::process::id(),
        started: Timestamp::now(),
        restarts: handover.epoch,
        version: env!("CARGO_PKG_VERSION").to_owned(),
    };
    if let Some(file) = &plan.options.block_file {
        blocker::read_file(&plan.store, file);
    }
    let blocking = Blocking::not_a_request_thread();
    let device: File = io::stdin().as_fd().try_clone_to_owned()?.into();
    let setup = Setup {
        host: Arc::new(Linux::start().context("cannot start a thread")?),
        kernel: Arc::new(fuse::Link::new(device.try_clone()?, &handover.params)),
        store: plan.store.clone(),
        info,
        policy: Policy::new(&plan.options, sys::user::uid(), sys::user::gid()),
        fixed_generation: plan.options.generation,
        seed: handover.seed,
        epoch: handover.epoch,
        mounted: handover.mounted_since_boot(),
        journal: File::options().read(true).write(true).open(&handover.journal)?,
    };
    // If this server fails to start, dropping its core would close the backings that the next one needs.
    let fs: &'static Fs = Box::leak(Box::new(Fs::new(blocking, setup)?));
    let listen_on = |address: SocketAddr| {
        TcpListener::bind(address)
            .map_err(|error| anyhow!("cannot serve metrics on {address}: {error}; give --metrics another address"))
    };
    let metrics: Option<TcpListener> = plan.options.metrics.map(listen_on).transpose()?;
    let session = fuse::Session::join(fs.clone(), device, &handover.params)?;
    let lookups: Arc<AtomicU64> = Arc::clone(&session.lookups);

    let (sender, events) = channel::<Event>();
    let ended = sender.clone();
    spawn("signals", move || {
        for signal in signals.forever() {
            let _ = sender.send(if signal == RELOAD_SIGNAL { Event::Reload } else { Event::Stop });
        }
    })?;
    let warn = |error: &anyhow::Error| tracing::warn!("changes to the store will show a moment late: {error}");
    let doorbell: SharedDoorbell = Arc::new(Mutex::new(listen(&plan.store, fs).inspect_err(warn).ok()));
    start_extras(plan, fs, metrics)?;
    let (store, shared): (Store, SharedDoorbell) = (plan.store.clone(), Arc::clone(&doorbell));
    spawn("store", move || follow_store(&store, fs, &shared))?;
    log_start(&fs.status());
    serving();
    spawn("session", move || drop(ended.send(Event::Ended(session.serve()))))?;

    let outcome: Result<Ending> = MainLoop { plan, fs, device: handover.device, lookups }.run(&events);
    fs.abandon_installs(blocking);
    if let Some(doorbell) = doorbell.lock().take() {
        doorbell.remove();
    }
    if outcome? == Ending::MadeWay {
        tracing::info!("making way for a new server");
        std::process::exit(MADE_WAY.into());
    }
    tracing::info!("stopped serving {}", plan.point);
    Ok(())
}

/// Polls the store, in case a command dies before it rings the doorbell, and sweeps. This has a thread of its own
/// because the store's disk may stall.
fn follow_store(store: &Store, fs: &'static Fs, doorbell: &SharedDoorbell) {
    let blocking = Blocking::not_a_request_thread();
    let _ = store.sweep_staging();
    let _ = store.make_missing_use_records(&fs.generation());
    let mut swept: Instant = Instant::now();
    loop {
        std::thread::sleep(TICK);
        fs.refresh(blocking);
        if swept.elapsed() >= SWEEP_EVERY {
            swept = Instant::now();
            fs.sweep(blocking);
            renew_doorbell(store, fs, doorbell);
            sys::daemon::release_free_memory();
        }
    }
}

/// A store that has taken the first one's place has no socket of this mount.
fn renew_doorbell(store: &Store, fs: &'static Fs, doorbell: &SharedDoorbell) {
    let Some(old) = doorbell.lock().clone() else { return };
    if !old.is_in_place()
        && store.reopen().is_ok()
        && let Ok(new) = listen(store, fs)
    {
        old.remove();
        *doorbell.lock() = Some(new);
    }
}

fn listen(store: &Store, fs: &'static Fs) -> Result<Arc<Doorbell>> {
    let doorbell: Arc<Doorbell> = Arc::new(store.doorbell()?);
    let refresh = move || fs.refresh(Blocking::not_a_request_thread());
    let listener: Arc<Doorbell> = Arc::clone(&doorbell);
    spawn("doorbell", move || listener.answer(refresh))?;
    // Something may have been published before the socket existed.
    refresh();
    Ok(doorbell)
}

fn start_extras(plan: &Plan, fs: &'static Fs, listener: Option<TcpListener>) -> Result<()> {
    if let Some(listener) = listener {
        let store: Store = plan.store.clone();
        spawn("metrics", move || metrics::serve(&listener, fs, &store))?;
    }
    let (store, file) = (plan.store.clone(), plan.options.block_file.clone());
    spawn("blocker", move || blocker::keep_out(&store, fs, file.as_deref()))?;
    if let Some(max_size) = plan.options.max_size {
        let (store, min_idle) = (plan.store.clone(), plan.options.min_idle);
        spawn("collector", move || collector::keep_within(&store, fs, max_size, min_idle))?;
    }
    Ok(())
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

#[derive(PartialEq, Eq)]
enum Ending {
    Unmounted,
    MadeWay,
}

/// Watches the callers' processes, and decides when the server ends.
struct MainLoop<'a> {
    plan: &'a Plan,
    fs: &'a Fs,
    device: String,
    lookups: Arc<AtomicU64>,
}

impl MainLoop<'_> {
    fn run(&self, events: &Receiver<Event>) -> Result<Ending> {
        let watch: Option<TableWatch> = TableWatch::new().ok();
        let (mut attached, mut lookups): (bool, u64) = (self.is_attached(), 0);
        let mut checked: Instant = Instant::now();
        let (mut stopped, mut reloaded): (Option<Instant>, Option<Instant>) = (None, None);
        loop {
            match events.recv_timeout(TICK) {
                Ok(Event::Ended(outcome)) => {
                    return outcome.map(|()| Ending::Unmounted).context("the FUSE connection failed");
                }
                Ok(Event::Stop) if stopped.is_none() => {
                    self.plan.point.detach(&self.device);
                    stopped = Some(Instant::now());
                }
                Ok(Event::Reload) => reloaded = reloaded.or(Some(Instant::now())),
                Ok(Event::Stop) | Err(_) => {}
            }
            self.fs.watch_processes(Blocking::not_a_request_thread());
            if stopped.is_some_and(|since| self.fs.open_files() == 0 || since.elapsed() > STOP_GRACE) {
                return Ok(Ending::Unmounted);
            }
            if stopped.is_none()
                && reloaded.is_some_and(|since| !self.fs.is_installing() || since.elapsed() > RELOAD_GRACE)
            {
                return Ok(Ending::MadeWay);
            }
            if checked.elapsed() < SWEEP_EVERY {
                continue;
            }
            checked = Instant::now();
            // A mount namespace that was cloned meanwhile keeps the connection alive after an
            // unmount, perhaps for ever. So the server leaves once nobody uses it.
            let earlier: u64 = std::mem::replace(&mut lookups, self.lookups.load(Ordering::Relaxed));
            if !attached && earlier == lookups && self.fs.open_files() == 0 {
                return Ok(Ending::Unmounted);
            }
            if watch.as_ref().is_some_and(TableWatch::changed) {
                attached = self.is_attached();
            }
        }
    }

    fn is_attached(&self) -> bool {
        sys::mounts::table().map_or(true, |table| table.iter().any(|entry| entry.device == self.device))
    }
}
