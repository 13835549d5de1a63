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

use super::handover::{Handover, MADE_WAY, RELOAD_SIGNAL};
use super::launch::Plan;
use super::{collector, metrics};
use crate::fs::{Fs, Lineage, Policy};
use crate::status::{MountInfo, Status};
use crate::store::Doorbell;
use crate::sys::mounts::TableWatch;
use crate::{fuse, sys};

const TICK: Duration = Duration::from_millis(200);
const TIDY: Duration = Duration::from_secs(5);
/// After a stop signal, how long open files are still served.
const STOP_GRACE: Duration = Duration::from_secs(5);

/// The longest that a reload waits for the installs in progress.
const RELOAD_GRACE: Duration = Duration::from_secs(30);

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
    let Handover { terms, device, seed, epoch, mounted, journal } = Handover::receive()?;
    let info: MountInfo = MountInfo {
        mountpoint: plan.point.to_string(),
        store: plan.store.root().to_string_lossy().into_owned(),
        log: plan.log.as_ref().map(|log| log.to_string_lossy().into_owned()),
        options: plan.options.arguments(),
        pid: std::process::id(),
        started: Timestamp::now(),
        restarts: epoch,
        version: env!("CARGO_PKG_VERSION").to_owned(),
    };
    let lineage: Lineage =
        Lineage { seed, epoch, mounted, journal: File::options().read(true).write(true).open(journal)? };
    let (fs, backings) =
        Fs::new(plan.store.clone(), info, Policy::new(&plan.options), plan.options.generation, lineage)?;
    let fs: Arc<Fs> = Arc::new(fs);
    let listen_on = |address: SocketAddr| {
        TcpListener::bind(address)
            .map_err(|error| anyhow!("cannot serve metrics on {address}: {error}; give --metrics another address"))
    };
    let metrics: Option<TcpListener> = plan.options.metrics.map(listen_on).transpose()?;
    let server: fuse::Server =
        fuse::Server::join(&fs, io::stdin().as_fd().try_clone_to_owned()?.into(), &terms, backings)?;
    let traffic: Arc<AtomicU64> = Arc::clone(&server.traffic);

    let (events, inbox) = channel::<Event>();
    let ended = events.clone();
    let event = |signal: i32| if signal == RELOAD_SIGNAL { Event::Reload } else { Event::Stop };
    spawn("signals", move || signals.forever().for_each(|signal| drop(events.send(event(signal)))))?;
    let doorbell: Option<Arc<Doorbell>> = listen(plan, &fs)?;
    start_extras(plan, &fs, metrics)?;
    log_start(&fs.status());
    serving();
    spawn("session", move || drop(ended.send(Event::Ended(server.serve()))))?;
    let _ = plan.store.sweep_staging();

    let outcome: Result<Ending> = Upkeep { plan, fs: &fs, device, traffic }.run(&inbox);
    fs.abandon_all_installs();
    doorbell.inspect(|doorbell| doorbell.remove());
    if outcome? == Ending::MadeWay {
        tracing::info!("making way for a new server");
        std::process::exit(MADE_WAY.into());
    }
    tracing::info!("stopped serving {}", plan.point);
    Ok(())
}

fn listen(plan: &Plan, fs: &Arc<Fs>) -> Result<Option<Arc<Doorbell>>> {
    let doorbell = plan
        .store
        .doorbell()
        .inspect_err(|error| tracing::warn!("changes to the store will show a moment late: {error}"));
    let Ok(doorbell) = doorbell.map(Arc::new) else {
        return Ok(None);
    };
    let (listener, served) = (Arc::clone(&doorbell), Arc::clone(fs));
    spawn("doorbell", move || listener.answer(|| served.refresh()))?;
    // Whatever was published before the socket existed.
    fs.refresh();
    Ok(Some(doorbell))
}

fn start_extras(plan: &Plan, fs: &Arc<Fs>, listener: Option<TcpListener>) -> Result<()> {
    if let Some(listener) = listener {
        let (fs, store) = (Arc::clone(fs), plan.store.clone());
        spawn("metrics", move || metrics::serve(&listener, &fs, &store))?;
    }
    if let Some(max_size) = plan.options.max_size {
        let (fs, store, min_idle) = (Arc::clone(fs), plan.store.clone(), plan.options.min_idle);
        spawn("collector", move || collector::keep_within(&store, &fs, max_size, min_idle))?;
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

struct Upkeep<'a> {
    plan: &'a Plan,
    fs: &'a Fs,
    device: String,
    traffic: Arc<AtomicU64>,
}

impl Upkeep<'_> {
    fn run(&self, inbox: &Receiver<Event>) -> Result<Ending> {
        let watch: Option<TableWatch> = TableWatch::new().ok();
        let (mut attached, mut traffic): (bool, u64) = (self.is_attached(), 0);
        let mut tidied: Instant = Instant::now();
        let (mut stopped, mut reloaded): (Option<Instant>, Option<Instant>) = (None, None);
        loop {
            match inbox.recv_timeout(TICK) {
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
            self.fs.tick();
            if stopped.is_some_and(|since| self.fs.open_files() == 0 || since.elapsed() > STOP_GRACE) {
                return Ok(Ending::Unmounted);
            }
            if stopped.is_none()
                && reloaded.is_some_and(|since| !self.fs.is_installing() || since.elapsed() > RELOAD_GRACE)
            {
                return Ok(Ending::MadeWay);
            }
            if tidied.elapsed() < TIDY {
                continue;
            }
            tidied = Instant::now();
            self.fs.tidy();
            // A mount namespace that was cloned meanwhile keeps the connection alive after an
            // unmount, perhaps for ever. Leave once nobody uses it.
            let earlier: u64 = std::mem::replace(&mut traffic, self.traffic.load(Ordering::Relaxed));
            if !attached && earlier == traffic && self.fs.open_files() == 0 {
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
