//! The packages that an installer has just found missing, which stay missing for it a little longer.
//!
//! With an unpacked mirror a client deletes a package, and then takes EEXIST from its `mkdir` as
//! fatal. If there was nothing to delete, the daemon has seen only lookups, and another installer
//! may publish in between.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::callers::Caller;
use crate::sys::process::Process;

const LASTS: Duration = Duration::from_secs(10);
const MAX_ABSENCES: usize = 1024;

#[derive(Default)]
pub struct Absences(Mutex<VecDeque<(String, Arc<Process>, Instant)>>);

impl Absences {
    pub fn note(&self, process: Arc<Process>, position: &str) {
        let mut absences = self.0.lock();
        absences.retain(|(other, owner, _)| other != position || !Arc::ptr_eq(owner, &process));
        absences.truncate(MAX_ABSENCES - 1);
        absences.push_front((position.to_owned(), process, Instant::now()));
    }

    pub fn holds(&self, caller: Caller, position: &str) -> bool {
        let absences = self.0.lock();
        absences.iter().any(|(other, owner, at)| other == position && at.elapsed() < LASTS && caller.belongs_to(owner))
    }

    /// The caller has taken a fresh look at the positions that `picks` chooses.
    pub fn forget(&self, caller: Caller, picks: impl Fn(&str) -> bool) {
        self.0.lock().retain(|(position, owner, _)| !(picks(position) && caller.belongs_to(owner)));
    }

    pub fn expire(&self) {
        self.0.lock().retain(|(.., at)| at.elapsed() < LASTS);
    }
}
