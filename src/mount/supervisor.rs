//! The small parent that keeps a dead mount from being left behind.

use std::process::{Child, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use signal_hook::iterator::Signals;

use super::State;
use super::launch::{Plan, Role, launch};
use crate::sys;

/// This many deaths in a row, each this soon after its start, are a crash loop.
const CRASH_LOOP: (u32, Duration) = (10, Duration::from_secs(1));

/// Returns when the mount has gone. The caller must have its turn until `serving` is called.
pub fn supervise(plan: &Plan, serving: impl FnOnce()) -> Result<()> {
    let mut signals: Signals = sys::daemon::stop_signals()?;
    signals.add_signal(libc::SIGCHLD)?;
    // The server holds it too, but not while it is being replaced.
    let _pin = plan.options.generation.map(|number| plan.store.leases()?.hold_generation(number)).transpose()?;
    let launch_server = || launch(plan, Role::Server).inspect_err(|_| drop(plan.point.clear_dead()));
    let mut server: Child = launch_server()?;
    serving();
    let mut quick_deaths: u32 = 0;
    loop {
        let started: Instant = Instant::now();
        let (status, stopping) = wait(&mut server, &mut signals)?;
        if plan.point.entry()?.is_none() {
            return Ok(());
        }
        let _turn = plan.point.take_turn()?;
        // Anything but a dead mount is somebody else's doing.
        if !matches!(plan.point.state()?, State::Dead) {
            return Ok(());
        }
        if stopping {
            return plan.point.clear_dead().map(drop);
        }
        quick_deaths = if started.elapsed() < CRASH_LOOP.1 { quick_deaths + 1 } else { 0 };
        if quick_deaths >= CRASH_LOOP.0 {
            plan.point.clear_dead()?;
            bail!(
                "the server died {quick_deaths} times in a row ({status}), so {} is unmounted; the log has the cause",
                plan.point
            );
        }
        tracing::error!("the server died ({status}); mounting {} again", plan.point);
        server = launch_server().context("cannot mount again")?;
    }
}

/// Passes stop signals on until the server has ended. Returns its status, and whether it was told to.
fn wait(server: &mut Child, signals: &mut Signals) -> Result<(ExitStatus, bool)> {
    let mut stopping: bool = false;
    loop {
        if let Some(status) = server.try_wait()? {
            return Ok((status, stopping));
        }
        if signals.wait().filter(|signal| *signal != libc::SIGCHLD).count() > 0 {
            stopping = true;
            sys::daemon::terminate_child(server);
        }
    }
}
