//! A server's background threads.

use std::io::Write;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use parking_lot::Mutex;

use crate::fs::{Blocking, Fs};
use crate::mount::fuse::Gate;
use crate::mount::handover::Handover;
use crate::mount::launch::{self, HEARTBEAT, MountSpec};
use crate::mount::listener::{Listener, spawn};
use crate::mount::{blocker, collector, metrics};
use crate::store::{Sockets, Store};
use crate::sys;

const POLL: Duration = Duration::from_millis(200);
const SWEEP_EVERY: Duration = Duration::from_secs(5);
const BEAT: Duration = Duration::from_secs(1);

/// Take the listener out to remove its socket.
pub type NotifySocket = Arc<Mutex<Option<Listener>>>;

pub fn listen_for_metrics(address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address)
        .map_err(|error| anyhow!("cannot serve metrics on {address}: {error}; give --metrics another address"))
}

/// Starts the notify socket and the background threads. `metrics` is the metrics listener, if it is bound already.
pub fn start(spec: &MountSpec, fs: &'static Fs, metrics: Option<TcpListener>) -> Result<NotifySocket> {
    let refresh = move || fs.refresh(Blocking::not_a_request_thread());
    let mut listener = Listener::new(Sockets::notify_sockets(spec.store.root()), move |_open_until_done| refresh());
    if let Err(error) = listener.renew() {
        tracing::warn!("changes to the store will show a moment late: {error:#}");
    }
    // Something may have been published before the socket existed.
    refresh();
    let notify_socket: NotifySocket = Arc::new(Mutex::new(Some(listener)));
    let (store, shared): (Store, NotifySocket) = (spec.store.clone(), Arc::clone(&notify_socket));
    spawn("store", move || follow_store(&store, fs, &shared))?;

    if let Some(address) = spec.options.metrics {
        let store: Store = spec.store.clone();
        spawn("metrics", move || metrics::serve(&metrics.unwrap_or_else(|| wait_for_port(address)), fs, &store))?;
    }
    let (store, options) = (spec.store.clone(), spec.options.clone());
    spawn("blocker", move || blocker::keep_out(&store, fs, &options))?;
    if let Some(max_size) = spec.options.max_size {
        let (store, min_idle) = (spec.store.clone(), spec.options.min_idle);
        spawn("collector", move || collector::keep_within(&store, fs, max_size, min_idle))?;
    }
    Ok(notify_socket)
}

/// Retries until the metrics port is free. Losing the port between two servers must not end the mount.
fn wait_for_port(address: SocketAddr) -> TcpListener {
    let mut failures: u32 = 0;
    loop {
        match listen_for_metrics(address) {
            Ok(listener) => return listener,
            // The last server may not have closed it yet.
            Err(error) if failures == 2 => tracing::warn!("{error}, or free that one; the cache is served meanwhile"),
            Err(_) => {}
        }
        failures += 1;
        std::thread::sleep(POLL);
    }
}

/// Polls the store, in case a command dies before it connects to the notify socket, and sweeps. Runs on its own thread
/// because the store's disk may stall.
fn follow_store(store: &Store, fs: &Fs, notify_socket: &NotifySocket) {
    let blocking = Blocking::not_a_request_thread();
    let _ = store.sweep_staging();
    let mut swept: Instant = Instant::now();
    loop {
        fs.refresh(blocking);
        if swept.elapsed() >= SWEEP_EVERY {
            swept = Instant::now();
            fs.sweep(blocking);
            let _ = notify_socket.lock().as_mut().map(Listener::renew);
            sys::daemon::release_free_memory();
        }
        std::thread::sleep(POLL);
    }
}

/// Sends the supervisor a heartbeat every second, and starts a new supervisor if nobody reads it. Never returns.
pub fn beat(spec: &MountSpec, fs: &Fs, gate: &Gate, handover: &Handover) {
    let (mut unheard, mut progress): (u32, u64) = (0, 0);
    loop {
        std::thread::sleep(BEAT);
        // Deadlock check: `status` takes the locks that requests need, but none that is held during disk I/O.
        fs.status();
        if gate.is_stuck(&mut progress) {
            continue;
        }
        unheard = if writeln!(std::io::stdout(), "{HEARTBEAT}").is_ok() { 0 } else { unheard + 1 };
        // Wait for the second failure: a service manager that saw the supervisor die is about to kill us too.
        if unheard % 10 == 2 && spec.point.has(&handover.params.device) {
            tracing::error!("the supervisor has died; starting another");
            if let Err(error) = launch::start_supervisor(spec, Some(handover)) {
                tracing::error!("{error:#}");
            }
        }
    }
}
