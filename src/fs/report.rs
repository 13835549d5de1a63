//! The counters and the latest refusals, for `status` and the log. Nothing here changes what the mount does.

use std::collections::VecDeque;

use parking_lot::Mutex;

use super::host::Blocking;
use crate::control::status::{Counters, MountInfo, Refusal};
use crate::text::log_queue;

const KEPT_REFUSALS: usize = 10;
/// The most refusals that are logged between two sweeps. One `rm -rf` is refused once for each file.
const LOGGED_REFUSALS: u64 = 200;

pub struct Report {
    info: MountInfo,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    counters: Counters,
    refusals: VecDeque<Refusal>,
    refusals_since_sweep: u64,
}

impl Report {
    pub fn new(info: MountInfo) -> Self {
        Self { info, state: Mutex::default() }
    }

    pub fn info(&self) -> &MountInfo {
        &self.info
    }

    pub fn count(&self, update: impl FnOnce(&mut Counters)) {
        update(&mut self.state.lock().counters);
    }

    pub fn refusal(&self, _: Blocking, refusal: Refusal) {
        let mut state = self.state.lock();
        state.counters.refusals += 1;
        state.refusals_since_sweep += 1;
        state.refusals.truncate(KEPT_REFUSALS - 1);
        state.refusals.push_front(refusal.clone());
        let is_logged: bool = state.refusals_since_sweep <= LOGGED_REFUSALS;
        drop(state);
        if is_logged {
            let Refusal { operation, path, program, pid, uid, reason, .. } = refusal;
            let message = format!("refused {operation} of {path:?} by {program} (pid {pid}, uid {uid}): {reason}");
            tracing::warn!(operation, path, program, pid, uid, "{message}");
        }
    }

    pub fn sweep(&self, _: Blocking) {
        let recent: u64 = std::mem::take(&mut self.state.lock().refusals_since_sweep);
        if recent > LOGGED_REFUSALS {
            tracing::warn!("{} more refusals were not logged", recent - LOGGED_REFUSALS);
        }
    }

    pub fn read(&self) -> (Counters, Vec<Refusal>) {
        let state = self.state.lock();
        let counters = Counters { dropped_log_lines: log_queue::dropped_lines(), ..state.counters.clone() };
        (counters, state.refusals.iter().cloned().collect())
    }
}
