//! The process that holds the FUSE connection, and its upkeep.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use jiff::Timestamp;

use super::launch::Plan;
use super::{collector, metrics};
use crate::fs::{Fs, MountInfo, Status};
use crate::store::Doorbell;
use crate::sys::mounts::{MountEntry, TableWatch};
use crate::{fuse, sys};

const TICK: Duration = Duration::from_millis(200);
const TIDY: Duration = Duration::from_secs(5);
/// After a stop signal, how long open files are still served.
const STOP_GRACE: Duration = Duration::from_secs(5);

enum Event {
    Stop,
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
    let info: MountInfo = MountInfo {
        mountpoint: plan.point.to_string(),
        store: plan.store.root().to_string_lossy().into_owned(),
        log: plan.log.as_ref().map(|log| log.to_string_lossy().into_owned()),
        options: plan.options.arguments(),
        pid: std::process::id(),
        started: Timestamp::now(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
    };
    let fs: Arc<Fs> = Arc::new(Fs::new(plan.store.clone(), info, plan.options.policy(), plan.options.generation)?);
    let options: fuse::Options = fuse::Options {
        read_only: plan.options.is_read_only(),
        allow_other: plan.options.is_shared(),
        passthrough: !plan.options.no_passthrough,
    };
    let listen_on = |address: SocketAddr| {
        TcpListener::bind(address)
            .map_err(|error| anyhow!("cannot serve metrics on {address}: {error}; give --metrics another address"))
    };
    let metrics: Option<TcpListener> = plan.options.metrics.map(listen_on).transpose()?;
    // As late as possible: until the new mount is there, clients see the bare directory.
    plan.point.clear_dead()?;
    let connection: fuse::Connection =
        fuse::mount(&fs, &plan.store, plan.point.path(), &options).map_err(|error| explain(plan, &error))?;
    let traffic: Arc<AtomicU64> = Arc::clone(&connection.traffic);
    let device: Option<String> = plan.point.entry()?.map(|entry| entry.device);

    let (events, inbox) = channel::<Event>();
    let ended = events.clone();
    spawn("session", move || drop(ended.send(Event::Ended(connection.serve()))))?;
    spawn("signals", move || signals.forever().for_each(|_| drop(events.send(Event::Stop))))?;
    let doorbell: Option<Arc<Doorbell>> = listen(plan, &fs)?;
    start_extras(plan, &fs, metrics)?;
    log_start(&fs.status());
    serving();
    let _ = plan.store.sweep_staging();

    let outcome: Result<()> = Upkeep { plan, fs: &fs, device, traffic }.run(&inbox);
    fs.discard_all_installs();
    doorbell.inspect(|doorbell| doorbell.remove());
    outcome.inspect(|()| tracing::info!("stopped serving {}", plan.point))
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

fn explain(plan: &Plan, error: &io::Error) -> anyhow::Error {
    let cause: String = error.to_string().split_whitespace().collect::<Vec<&str>>().join(" ");
    let remedy: &str = if cause.contains("user_allow_other") {
        "add that line to the file, or mount without --allow-other and --allow-install"
    } else if error.kind() == io::ErrorKind::NotFound {
        "mounting without CAP_SYS_ADMIN needs fusermount3, from the fuse3 package"
    } else {
        "mount on a directory that you own; a container also needs --cap-add SYS_ADMIN and an AppArmor profile that allows mounts"
    };
    anyhow!("cannot mount on {}: {cause}; {remedy}", plan.point)
}

struct Upkeep<'a> {
    plan: &'a Plan,
    fs: &'a Fs,
    device: Option<String>,
    traffic: Arc<AtomicU64>,
}

impl Upkeep<'_> {
    fn run(&self, inbox: &Receiver<Event>) -> Result<()> {
        let watch: Option<TableWatch> = TableWatch::new().ok();
        let (mut attached, mut traffic): (bool, u64) = (self.is_attached(), 0);
        let mut tidied: Instant = Instant::now();
        let mut stopped: Option<Instant> = None;
        loop {
            match inbox.recv_timeout(TICK) {
                Ok(Event::Ended(outcome)) => return outcome.context("the FUSE connection failed"),
                Ok(Event::Stop) if stopped.is_none() => {
                    self.detach();
                    stopped = Some(Instant::now());
                }
                Ok(Event::Stop) | Err(_) => {}
            }
            self.fs.tick();
            if stopped.is_some_and(|since| self.fs.open_files() == 0 || since.elapsed() > STOP_GRACE) {
                return Ok(());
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
                return Ok(());
            }
            if watch.as_ref().is_some_and(TableWatch::changed) {
                attached = self.is_attached();
            }
        }
    }

    fn is_ours(&self, entry: &MountEntry) -> bool {
        self.device.as_ref().is_none_or(|device| *device == entry.device)
    }

    fn is_attached(&self) -> bool {
        sys::mounts::table().map_or(true, |table| table.iter().any(|entry| self.is_ours(entry)))
    }

    /// Lazily, so that it cannot fail on a busy mount, and never somebody else's later mount.
    fn detach(&self) {
        if self.plan.point.entry().ok().flatten().is_some_and(|entry| self.is_ours(&entry))
            && let Err(error) = sys::mounts::unmount(self.plan.point.path(), true)
        {
            tracing::error!("cannot unmount {}: {error}", self.plan.point);
        }
    }
}
