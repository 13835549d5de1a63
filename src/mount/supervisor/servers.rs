//! Keeping one connection served: starting servers, watching them, and replacing them.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, ExitStatus};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use crate::mount::fuse::Pinner;
use crate::mount::handover::{Handover, LEAVE_SIGNAL, MADE_WAY, offers};
use crate::mount::launch::{self, HEARTBEAT, MountSpec, Role, START_TIMEOUT};
use crate::mount::listener::Listener;
use crate::store::Lease;
use crate::text::units;
use crate::{fs, sys};

const TICK: Duration = Duration::from_secs(1);
/// A server that is silent for this many ticks is killed. Counting ticks instead of time spares a server that was
/// frozen together with its supervisor.
const SILENT_TICKS: u32 = 15;
/// For this long after a server's death, a child that it has just forked may still hold its locks.
const LOCKS_LINGER: Duration = Duration::from_millis(250);
/// After each failure in a row, the next start waits this much longer, up to a tick.
const BACKOFF: Duration = Duration::from_millis(20);
/// After this many failures in a row, the supervisor falls back from a reloaded build to its own.
const FAILURES_BEFORE_GOING_BACK: u32 = 10;

pub enum Event {
    Signal(i32),
    /// A line from the server with this process id, or the end of its output.
    Line(u32, Option<String>),
    /// A reload request, with the connection on which to answer it.
    Reload(UnixStream),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// The connection has ended, or the mount is detached and of no more use.
    Closed,
    Stopped,
    /// The mount goes on without this process.
    Left,
}

/// State that lasts for the supervisor's whole life, across remounts.
pub struct Surroundings<'a> {
    pub spec: &'a MountSpec,
    pub events: (Sender<Event>, Receiver<Event>),
    pub pinner: Pinner,
    /// The path that this program was started from, where an upgrade puts the next build.
    pub installed: PathBuf,
}

struct Server {
    child: Child,
    program: PathBuf,
    since: Instant,
}

pub struct Servers<'a> {
    around: &'a Surroundings<'a>,
    handover: Arc<Handover>,
    offer: Listener,
    serving: Option<Server>,
    /// A server that has not reported its start yet and, in a reload, the connections that wait for the outcome.
    starting: Option<(Server, Option<Vec<UnixStream>>)>,
    /// The connections of reload requests that have not been acted on yet.
    reload: Option<Vec<UnixStream>>,
    /// The executable for the next server.
    program: PathBuf,
    silent_ticks: u32,
    /// When the current run of failures began, and the latest cause. A heartbeat clears it.
    failing: Option<(Instant, String)>,
    failures: u32,
    next_start: Instant,
    last_end: Instant,
    /// Blocks collection between two servers if the store was replaced, so that the last one's leases ended with it.
    gap_lease: Option<Lease>,
    planned_end: Option<Ending>,
}

fn this_program() -> PathBuf {
    sys::daemon::THIS_PROGRAM.into()
}

fn offer(around: &Surroundings<'_>, handover: &Arc<Handover>) -> Listener {
    let events: Sender<Event> = around.events.0.clone();
    let mut offer = offers::offer(handover, offers::SUPERVISOR, move |asker| drop(events.send(Event::Reload(asker))));
    if let Err(error) = handover.store_in_systemd().map_err(anyhow::Error::from).and(offer.renew()) {
        tracing::warn!("no other process can take over this mount for now: {error:#}");
    }
    offer
}

impl<'a> Servers<'a> {
    /// Starts the first server and waits until it serves. Until then, any other supervisor or holder keeps the mount.
    pub fn start(around: &'a Surroundings<'a>, handover: Arc<Handover>) -> Result<Self> {
        let first: Server = Self::spawn(around, &handover, &this_program())?;
        let mut others: Vec<Event> = Vec::new();
        let line: Option<String> = loop {
            match around.events.1.recv_timeout(START_TIMEOUT.saturating_sub(first.since.elapsed())) {
                Ok(Event::Line(pid, line)) if pid == first.child.id() => break line,
                Ok(other) => others.push(other),
                Err(_) => break None,
            }
        };
        others.into_iter().for_each(|event| drop(around.events.0.send(event)));
        let child: Child = launch::conclude(around.spec, Role::Server, first.child, line.as_deref())?;
        Ok(Self {
            around,
            offer: offer(around, &handover),
            handover,
            serving: Some(Server { child, program: this_program(), since: Instant::now() }),
            starting: None,
            reload: None,
            program: this_program(),
            silent_ticks: 0,
            failing: None,
            failures: 0,
            next_start: Instant::now(),
            last_end: Instant::now(),
            gap_lease: None,
            planned_end: None,
        })
    }

    fn spawn(around: &Surroundings<'_>, handover: &Handover, program: &Path) -> Result<Server> {
        let events: Sender<Event> = around.events.0.clone();
        let hear = move |pid: u32, line: Option<String>| drop(events.send(Event::Line(pid, line)));
        let child: Child = launch::spawn(around.spec, Role::Server, program, Some(handover), hear)?;
        Ok(Server { child, program: program.to_owned(), since: Instant::now() })
    }

    /// Supervises until the mount ends or is left. Fails if servers keep dying for longer than the takeover timeout.
    pub fn run(mut self) -> Result<Ending> {
        let mut ticked: Instant = Instant::now();
        loop {
            let is_idle: bool = self.serving.is_none() && self.starting.is_none();
            if let Ok(event) = self.around.events.1.recv_timeout(if is_idle { BACKOFF } else { TICK }) {
                self.handle(event);
            }
            if ticked.elapsed() >= TICK {
                ticked = Instant::now();
                self.tick();
            }
            if let Some(status) = self.serving.as_mut().map(|server| server.child.try_wait()).transpose()?.flatten() {
                self.note_end(status);
            }
            if let Some(ending) = self.proceed()? {
                return Ok(ending);
            }
        }
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Signal(libc::SIGCHLD) => {}
            Event::Signal(LEAVE_SIGNAL) => self.end(Ending::Left, LEAVE_SIGNAL),
            Event::Signal(_) if self.around.spec.is_rolling => self.end(Ending::Left, LEAVE_SIGNAL),
            Event::Signal(_) => self.end(Ending::Stopped, libc::SIGTERM),
            Event::Reload(asker) => self.reload.get_or_insert_default().push(asker),
            Event::Line(pid, line) if self.starting.as_ref().is_some_and(|(server, _)| server.child.id() == pid) => {
                self.conclude_start(line.as_deref());
            }
            Event::Line(_, Some(line)) => {
                self.silent_ticks = 0;
                self.around.pinner.hear(&line);
                if line == HEARTBEAT {
                    (self.failing, self.failures) = (None, 0);
                }
            }
            Event::Line(_, None) => {}
        }
    }

    fn end(&mut self, planned_end: Ending, signal: i32) {
        self.planned_end = self.planned_end.filter(|earlier| *earlier == Ending::Stopped).or(Some(planned_end));
        self.conclude_start(None);
        if let Some(server) = &self.serving {
            sys::child::signal_child(&server.child, signal);
        }
    }

    /// Promotes or reaps the starting server, according to its first line of output. `None` kills it.
    fn conclude_start(&mut self, line: Option<&str>) {
        let Some((Server { child, program, .. }, askers)) = self.starting.take() else { return };
        let outcome = launch::conclude(self.around.spec, Role::Server, child, line).map(|child| {
            (self.program, self.silent_ticks, self.gap_lease) = (program.clone(), 0, None);
            // The new server has the server lock, so the old one has ended.
            if let Some(mut old) = self.serving.replace(Server { child, program, since: Instant::now() }) {
                let _ = old.child.wait();
            }
        });
        self.report_start(outcome, askers);
    }

    fn report_start(&mut self, outcome: Result<()>, askers: Option<Vec<UnixStream>>) {
        let outcome: Result<(), String> = outcome.map_err(|error| format!("{error:#}"));
        match (&outcome, &askers) {
            (Err(_), _) if self.planned_end.is_some() => {}
            (Err(cause), Some(_)) => tracing::error!("the reload has failed, and nothing has changed: {cause}"),
            (Err(cause), None) => {
                // The reloaded build may be gone or broken by now.
                self.go_back();
                self.note_failure(cause.clone());
            }
            (Ok(()), _) => {}
        }
        askers.into_iter().flatten().for_each(|asker| offers::answer_reload(asker, &outcome));
    }

    fn note_end(&mut self, status: ExitStatus) {
        self.serving = None;
        let store = &self.around.spec.store;
        if !store.has_leases(&self.handover.leases) {
            self.gap_lease = store.leases().and_then(|leases| leases.hold_everything()).ok();
        }
        self.last_end = Instant::now();
        if status.success() {
            self.planned_end =
                self.planned_end.filter(|planned_end| *planned_end == Ending::Stopped).or(Some(Ending::Closed));
            self.conclude_start(None);
        } else if status.code() != Some(MADE_WAY.into()) && self.planned_end.is_none() {
            self.note_failure(status.to_string());
        }
    }

    fn note_failure(&mut self, cause: String) {
        if self.failing.as_ref().is_none_or(|(_, earlier)| *earlier != cause) {
            tracing::error!("the server died ({cause}); starting another");
        }
        self.failing = Some((self.failing.take().map_or_else(Instant::now, |(since, _)| since), cause));
        self.next_start = Instant::now() + (BACKOFF * self.failures).min(TICK);
        self.failures += 1;
        if self.failures >= FAILURES_BEFORE_GOING_BACK {
            self.go_back();
        }
    }

    /// Falls back to the supervisor's own build, or to the installed one if the journal is too new for ours.
    fn go_back(&mut self) {
        let is_too_new: bool = fs::journal_version(&self.handover.journal) > fs::JOURNAL_VERSION;
        self.program = if is_too_new { self.around.installed.clone() } else { this_program() };
    }

    fn tick(&mut self) {
        self.silent_ticks += 1;
        if let Some(server) = self.serving.as_mut().filter(|_| self.silent_ticks == SILENT_TICKS) {
            tracing::error!("the server has not been heard from for {SILENT_TICKS} seconds, so it is killed");
            let _ = server.child.kill();
            // Fall back early: ten hangs in a row would take longer than clients wait.
            if self.failures > 0 {
                self.go_back();
            }
        }
        if self.starting.as_ref().is_some_and(|(server, _)| server.since.elapsed() > START_TIMEOUT) {
            self.conclude_start(None);
        }
        let _ = self.offer.renew();
    }

    /// Starts a server if one is due. Returns the ending once the supervisor is done with this connection.
    fn proceed(&mut self) -> Result<Option<Ending>> {
        match (&self.serving, &self.starting, self.planned_end) {
            (None, None, Some(Ending::Stopped)) if self.handover.is_claimed() => return Ok(Some(Ending::Left)),
            (None, None, Some(planned_end)) => return Ok(Some(planned_end)),
            (_, Some(_), _) | (_, _, Some(_)) => {}
            (Some(_), None, None) => {
                if let Some(askers) = self.reload.take() {
                    self.start_from(&self.around.installed, Some(askers));
                }
            }
            (None, None, None) if self.handover.is_served() && self.last_end.elapsed() > LOCKS_LINGER => {
                if !self.around.spec.is_rolling {
                    tracing::info!("another supervisor has taken over {}", self.around.spec.point);
                    return Ok(Some(Ending::Left));
                }
                // Stand by: after an exit the kubelet would restart us, and we would take the mount back from our
                // successor. Hanging up on reload requests sends them on to the other supervisor.
                (self.failing, self.failures, self.reload) = (None, 0, None);
            }
            // Another supervisor's server is starting. If that fails, this one carries on.
            (None, None, None) if self.handover.is_claimed() => {}
            (None, None, None) => {
                let (point, timeout) = (&self.around.spec.point, self.around.spec.options.takeover_timeout());
                if let Some((_, cause)) =
                    self.failing.as_ref().filter(|(since, _)| since.elapsed() > timeout && self.failures > 1)
                {
                    bail!(
                        "no server has lasted for {} ({cause}), so {point} is unmounted",
                        units::write_duration(timeout)
                    );
                }
                // The supervisor that we stood by for has unmounted. Serving on would block a new mount.
                if self.around.spec.is_rolling && !point.has(&self.handover.params.device) {
                    return Ok(Some(Ending::Closed));
                }
                if Instant::now() >= self.next_start {
                    self.start_from(&self.program.clone(), None);
                }
            }
        }
        Ok(None)
    }

    fn start_from(&mut self, program: &Path, askers: Option<Vec<UnixStream>>) {
        if let Err(error) = self.follow_store() {
            tracing::debug!("the next server's leases will end with it: {error:#}");
        }
        match Self::spawn(self.around, &self.handover, program) {
            Ok(server) => self.starting = Some((server, askers)),
            Err(error) => self.report_start(Err(error), askers),
        }
    }

    /// If the store has been replaced, puts the new store's lease file into the handover for the next server.
    fn follow_store(&mut self) -> Result<()> {
        let (store, old) = (&self.around.spec.store, &self.handover);
        if store.has_leases(&old.leases) {
            return Ok(());
        }
        self.handover = Arc::new(old.with_leases(store.open_leases()?)?);
        self.offer = offer(self.around, &self.handover);
        Ok(())
    }
}
