//! A server's main thread, which watches the callers' processes and decides when the server ends.

use std::io;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::fs::{Blocking, Fs};
use crate::mount::fuse::Gate;
use crate::mount::handover::{Handover, LEAVE_SIGNAL, ServerLock};
use crate::sys;
use crate::sys::mounts::TableWatch;

const TICK: Duration = Duration::from_millis(200);
const IDLE_CHECK_EVERY: Duration = Duration::from_secs(5);
/// After a stop signal, how long open files are still served.
const STOP_GRACE: Duration = Duration::from_secs(5);
/// How long a server that must make way keeps serving, so that its clients need not repeat a download.
const SETTLE_GRACE: Duration = Duration::from_secs(10);
/// How long a server that makes way waits for the requests in flight.
const DRAIN_GRACE: Duration = Duration::from_secs(2);
/// Replaces [`DRAIN_GRACE`] on a kernel that cannot resend requests.
const DRAIN_GRACE_WITHOUT_RESEND: Duration = Duration::from_secs(30);

pub enum Event {
    Signal(i32),
    Ended(io::Result<()>),
}

#[derive(PartialEq, Eq)]
pub enum Ending {
    Unmounted,
    MadeWay,
}

pub struct MainLoop<'a> {
    pub fs: &'a Fs,
    pub gate: &'a Gate,
    pub lock: &'a ServerLock,
    pub handover: &'a Handover,
    pub can_resend: bool,
}

impl MainLoop<'_> {
    pub fn run(&self, events: &Receiver<Event>) -> Result<Ending> {
        let watch: Option<TableWatch> = TableWatch::new().ok();
        let (mut is_attached, mut lookups): (bool, u64) = (self.check_attachment(), 0);
        let (mut checked, mut must_leave): (Instant, bool) = (Instant::now(), false);
        let (mut stopped, mut wanted): (Option<Instant>, Option<Instant>) = (None, None);
        loop {
            match events.recv_timeout(TICK) {
                Ok(Event::Ended(outcome)) => {
                    self.handover.note_cut_installs();
                    return outcome.map(|()| Ending::Unmounted).context("the FUSE connection failed");
                }
                Ok(Event::Signal(LEAVE_SIGNAL)) => must_leave = true,
                // Another server is taking the mount over, so leave without unmounting.
                Ok(Event::Signal(_)) if stopped.is_none() && self.lock.is_wanted() => must_leave = true,
                Ok(Event::Signal(_)) if stopped.is_none() => {
                    self.handover.detach();
                    stopped = Some(Instant::now());
                }
                Ok(Event::Signal(_)) | Err(_) => {}
            }
            let is_due: bool = checked.elapsed() >= IDLE_CHECK_EVERY;
            // A busy node's mount table changes constantly, so reread it at once only if an install could be cut short.
            // Do so before `watch_processes` drops the installs of ended processes.
            if (is_due || self.fs.is_installing()) && watch.as_ref().is_some_and(TableWatch::changed) {
                is_attached = self.check_attachment();
            }
            self.fs.watch_processes(Blocking::not_a_request_thread());
            if stopped.is_some_and(|since| self.fs.open_files() == 0 || since.elapsed() > STOP_GRACE) {
                return Ok(Ending::Unmounted);
            }
            let is_wanted: bool = stopped.is_none() && (must_leave || self.lock.is_wanted());
            wanted = is_wanted.then(|| wanted.unwrap_or_else(Instant::now));
            if wanted.is_some_and(|since| self.has_settled() || since.elapsed() > SETTLE_GRACE) {
                self.drain();
                return Ok(Ending::MadeWay);
            }
            if is_due {
                checked = Instant::now();
                // A mount namespace that was cloned meanwhile keeps the connection alive after an
                // unmount, perhaps for ever. So the server leaves once nobody uses it.
                let earlier: u64 = std::mem::replace(&mut lookups, self.gate.lookups());
                if !is_attached && earlier == lookups && self.fs.open_files() == 0 {
                    return Ok(Ending::Unmounted);
                }
            }
        }
    }

    fn has_settled(&self) -> bool {
        !self.fs.is_downloading() && (self.can_resend || !self.fs.has_lock_waiters())
    }

    /// Takes no more requests, and answers those that have been taken. The rest wait in the kernel for the next server.
    fn drain(&self) {
        self.gate.close();
        let (start, grace) = (Instant::now(), if self.can_resend { DRAIN_GRACE } else { DRAIN_GRACE_WITHOUT_RESEND });
        while self.fs.is_working() && start.elapsed() < grace {
            std::thread::sleep(Duration::from_millis(1));
        }
        if !self.can_resend {
            self.fs.let_installers_through();
        }
    }

    /// Returns whether the mount is still in the mount table. If not, records the installs that were cut short.
    fn check_attachment(&self) -> bool {
        let device: &str = &self.handover.params.device;
        let is_attached = sys::mounts::table().map_or(true, |table| table.iter().any(|entry| entry.device == device));
        if !is_attached {
            self.handover.note_cut_installs();
        }
        is_attached
    }
}
