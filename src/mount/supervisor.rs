//! The small parent that holds the mount, and replaces its server without letting go of it.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use jiff::Timestamp;
use signal_hook::iterator::Signals;

use super::handover::{self, Handover, MADE_WAY, RELOAD_SIGNAL};
use super::launch::{self, Plan, Role, launch};
use super::{State, apparmor, machine};
use crate::fuse::{self, Connection, Pinner};
use crate::mount_options::Impossible;
use crate::sys;

/// A server that dies this soon after its start has died quickly.
const QUICK_DEATH: Duration = Duration::from_secs(1);
/// After this many quick deaths in a row, the supervisor gives up.
const MAX_QUICK_DEATHS: u32 = 10;

struct Supervisor<'a> {
    plan: &'a Plan,
    signals: Signals,
    pinner: Pinner,
    /// Where this program was at the start, which is where an upgrade puts the next one.
    installed: Option<PathBuf>,
    is_stopping: bool,
}

/// One connection to the kernel.
struct Mounted {
    connection: Connection,
    handover: Handover,
    _journal: File,
}

/// Returns when the mount has gone. The caller must hold the mount point's lock until `serving` is called.
pub fn supervise(plan: &Plan, serving: impl FnOnce()) -> Result<()> {
    let signals: Signals = sys::daemon::stop_signals()?;
    [libc::SIGCHLD, RELOAD_SIGNAL].into_iter().try_for_each(|signal| signals.add_signal(signal))?;
    let pinner: Pinner = Pinner::start(plan.point.path())?;
    // Commands reach what the mount hides through this descriptor.
    let _underneath: Option<File> = File::open(plan.point.path()).ok();
    // The server keeps a fixed generation from collection too, but cannot while it is being replaced.
    let _lease = plan.options.generation.map(|number| plan.store.keep_generation(number)).transpose()?;
    let mut supervisor: Supervisor<'_> =
        Supervisor { plan, signals, pinner, installed: std::env::current_exe().ok(), is_stopping: false };
    let mut outcome: Result<()> = supervisor.mount_and_serve(serving)?;
    loop {
        if plan.point.entry()?.is_none() {
            return outcome;
        }
        let lock = plan.point.lock()?;
        // This mount's connection has ended, so a mount that is not dead is a later one of somebody else's.
        let is_ours: bool = matches!(plan.point.state()?, State::Dead);
        plan.point.clear_dead()?;
        if !is_ours || supervisor.is_stopping || outcome.is_err() {
            return outcome;
        }
        tracing::error!("the connection to the kernel was aborted; mounting {} again", plan.point);
        outcome = supervisor.mount_and_serve(|| drop(lock))?;
    }
}

impl Supervisor<'_> {
    /// Mounts, and returns when the connection has been closed. The outer error is a failure to start,
    /// after which nothing is mounted.
    fn mount_and_serve(&mut self, serving: impl FnOnce()) -> Result<Result<()>> {
        let mut mounted: Mounted = self.mount()?;
        match self.start(&mut mounted, sys::daemon::THIS_PROGRAM.as_ref()) {
            Ok(server) => {
                serving();
                Ok(self.keep_serving(&mut mounted, server))
            }
            Err(error) => {
                drop(mounted);
                self.plan.point.clear_dead().and(Err(error))
            }
        }
    }

    fn mount(&self) -> Result<Mounted> {
        let Plan { store, point, options, .. } = self.plan;
        let options: fuse::Options = fuse::Options {
            read_only: options.is_read_only(),
            allow_other: options.is_shared(),
            passthrough: !options.no_passthrough,
        };
        let (journal, path) = sys::daemon::inherited_memory().context("cannot make a file in memory")?;
        let connection: Connection =
            Connection::mount(store, point.path(), &options).map_err(|error| explain(self.plan, &error))?;
        let device: String =
            point.entry()?.with_context(|| format!("the new mount on {point} is not in the mount table"))?.device;
        let handover = Handover {
            params: connection.params.clone(),
            device,
            seed: RandomState::new().hash_one(()),
            epoch: 0,
            mounted: Timestamp::now(),
            mounted_since_boot: Some(sys::process::time_since_boot()),
            journal: path,
        };
        Ok(Mounted { connection, handover, _journal: journal })
    }

    fn start(&self, mounted: &mut Mounted, program: &Path) -> Result<Child> {
        let mut command: Command = launch::command(self.plan, Role::Server, program);
        command.env(handover::VARIABLE, serde_json::to_string(&mounted.handover)?);
        command.stdin(mounted.connection.lend().context("cannot pass the connection on")?);
        mounted.handover.epoch += 1;
        let pinner: Pinner = self.pinner.clone();
        launch(self.plan, Role::Server, command, move |line| pinner.hear(&line))
    }

    /// Replaces each server that ends before the mount does.
    fn keep_serving(&mut self, mounted: &mut Mounted, first: Child) -> Result<()> {
        let (mut server, mut quick_deaths): (Result<Child>, u32) = (Ok(first), 0);
        // After a reload, servers are started from the installed program. If that fails, this program serves again.
        let mut upgraded: Option<PathBuf> = None;
        loop {
            let started: Instant = Instant::now();
            let death: Option<String> = match server.and_then(|mut server| self.wait(&mut server)) {
                Ok(status) if status.success() || self.is_stopping => return Ok(()),
                Ok(status) if status.code() == Some(MADE_WAY.into()) => None,
                Ok(status) => Some(status.to_string()),
                Err(error) => {
                    upgraded = None;
                    std::thread::sleep(Duration::from_millis(50) * quick_deaths);
                    Some(format!("{error:#}"))
                }
            };
            // Open files have lost their leases with the server, so nothing may be collected until the next has started.
            let _everything = self.plan.store.leases().and_then(|leases| leases.hold_everything());
            if let Some(death) = death {
                quick_deaths = if started.elapsed() < QUICK_DEATH { quick_deaths + 1 } else { 0 };
                if quick_deaths >= MAX_QUICK_DEATHS {
                    let point = &self.plan.point;
                    return Err(anyhow!(
                        "the server died {quick_deaths} times in a row ({death}), so {point} is unmounted; the log has the cause"
                    ));
                }
                tracing::error!("the server died ({death}); starting another");
            } else {
                upgraded.clone_from(&self.installed);
            }
            server = self.start(mounted, upgraded.as_deref().unwrap_or(sys::daemon::THIS_PROGRAM.as_ref()));
        }
    }

    /// Passes signals on until the server has ended.
    fn wait(&mut self, server: &mut Child) -> Result<ExitStatus> {
        loop {
            if let Some(status) = server.try_wait()? {
                return Ok(status);
            }
            for signal in self.signals.wait().filter(|signal| *signal != libc::SIGCHLD) {
                self.is_stopping |= signal != RELOAD_SIGNAL;
                sys::child::signal_child(server, if signal == RELOAD_SIGNAL { signal } else { libc::SIGTERM });
            }
        }
    }
}

fn explain(plan: &Plan, error: &io::Error) -> anyhow::Error {
    let cause: String = error.to_string().split_whitespace().collect::<Vec<&str>>().join(" ");
    if cause.contains("user_allow_other") {
        let remedy: &str = "add that line to the file, or mount without --allow-other and --allow-install";
        return anyhow!("cannot mount on {}: {cause}; {remedy}", plan.point);
    }
    if let Some(obstacle) = apparmor::obstacle(plan.point.path()).filter(|_| error.kind() != io::ErrorKind::NotFound) {
        return Impossible(format!("cannot mount on {}: {cause}; {obstacle}", plan.point)).into();
    }
    if let Err(obstacle) = machine::check_privileges() {
        return Impossible(format!("cannot mount on {}: {obstacle}", plan.point)).into();
    }
    let remedy: &str = if error.kind() == io::ErrorKind::NotFound {
        "mounting without CAP_SYS_ADMIN needs fusermount3, from the fuse3 package"
    } else {
        "mount on a directory that you own; a container also needs --cap-add SYS_ADMIN and an AppArmor profile that allows mounts"
    };
    Impossible(format!("cannot mount on {}: {cause}; {remedy}", plan.point)).into()
}
