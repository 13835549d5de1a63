//! Counters and refusals.

use std::collections::VecDeque;

use jiff::Timestamp;
use parking_lot::Mutex;

use super::Fs;
use super::callers::Caller;
use super::error::FsError;
use super::marks::Mark;
use crate::status::{Counters, InstallStatus, Refusal, Status};

const KEPT_REFUSALS: usize = 10;
/// Between two calls of `Fs::tidy`. One `rm -rf` is refused once for each file.
const LOGGED_REFUSALS: u64 = 200;

#[derive(Default)]
pub struct Activity {
    counters: Mutex<Counters>,
    /// The latest ones, and how many there have been since the log's budget was reset.
    refusals: Mutex<(VecDeque<Refusal>, u64)>,
}

impl Activity {
    pub fn count(&self, update: impl FnOnce(&mut Counters)) {
        update(&mut self.counters.lock());
    }

    /// Returns whether the log has room for it.
    fn note(&self, refusal: Refusal) -> bool {
        self.count(|counters| counters.refusals += 1);
        let (latest, recent) = &mut *self.refusals.lock();
        latest.truncate(KEPT_REFUSALS - 1);
        latest.push_front(refusal);
        *recent += 1;
        *recent <= LOGGED_REFUSALS
    }

    pub fn reset_log_budget(&self) {
        let recent: u64 = std::mem::take(&mut self.refusals.lock().1);
        if recent > LOGGED_REFUSALS {
            tracing::warn!("{} more refusals were not logged", recent - LOGGED_REFUSALS);
        }
    }
}

impl Fs {
    /// Logs a failure, if it is worth logging, and returns its error number.
    pub fn report(&self, caller: Caller, operation: &str, error: FsError) -> i32 {
        let (path, reason) = match error {
            FsError::Plain(errno) => return errno,
            FsError::Stale => {
                // This uses up the kernel's one retry.
                self.marks.set(caller.thread, Mark::default());
                return libc::ESTALE;
            }
            FsError::Refused { path, reason } => (path, reason),
        };
        let (program, pid): (String, u32) = self
            .callers
            .identify(caller)
            .map_or_else(|| ("a process".to_owned(), 0), |process| (process.name(), process.pid));
        let (operation, uid, cause) = (operation.to_owned(), caller.uid, reason.to_string());
        let refusal: Refusal = Refusal { time: Timestamp::now(), operation, path, program, pid, uid, reason: cause };
        if self.activity.note(refusal.clone()) {
            let Refusal { operation, path, program, .. } = refusal;
            tracing::warn!(
                operation,
                path,
                program,
                pid,
                uid,
                "refused {operation} of {path:?} by {program} (pid {pid}, uid {uid}): {reason}"
            );
        }
        reason.errno()
    }

    pub fn count_collected(&self, packages: usize) {
        self.activity.count(|counters| counters.collected += packages as u64);
    }

    pub fn status(&self) -> Status {
        let generation = self.generation();
        let fallback_reason: Option<String> =
            self.kernel.get().and_then(|kernel| kernel.passthrough().err()).map(str::to_owned);
        let pending = self.installs.all().into_iter().filter(|install| install.is_pending());
        let installs = pending.map(|install| InstallStatus {
            package: install.id.path().to_owned(),
            program: install.program.clone(),
            pid: install.owner.pid,
            uid: install.uid,
            bytes: install.bytes(),
            started: install.started,
        });
        let counters =
            Counters { dropped_log_lines: crate::log_queue::dropped_lines(), ..self.activity.counters.lock().clone() };
        let refusals: Vec<Refusal> = self.activity.refusals.lock().0.iter().cloned().collect();
        Status {
            mount: self.info.clone(),
            generation: generation.number,
            packages: generation.packages.len(),
            size: generation.size(),
            read_only: self.policy.read_only,
            read_path: if fallback_reason.is_some() { "fallback" } else { "passthrough" }.to_owned(),
            fallback_reason,
            open_files: self.open_files(),
            inodes: self.nodes.len(),
            installs: installs.collect(),
            counters,
            savings: self.inbox.savings(),
            refusals,
        }
    }
}
