//! The simulated clock, workers and `/proc`, and the server's line to the simulated kernel.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use parking_lot::{Mutex, MutexGuard};

use super::{Mode, blocking};
use crate::fs::host::{Blocking, Details, Host, Job, Kernel, Process, Queue};
use crate::fs::ids::{BackingId, InodeNo, ProcessId, ThreadId};

/// The machine has run for this long when the simulation begins.
pub const MOUNTED: Duration = Duration::from_secs(100);
/// A process has the thread ids from its own id up to the next multiple of this.
pub const THREADS: u32 = 4;

pub struct FakeHost {
    start: Instant,
    state: Mutex<State>,
}

#[derive(Default)]
pub struct State {
    pub processes: BTreeMap<u32, Entry>,
    pub in_path_calls: BTreeSet<u32>,
    pub dropped_in_a_sleep: Option<Box<dyn Send>>,
    pub is_out_of_descriptors: bool,
    /// Jobs of these queues do not run.
    pub stalled: Vec<Queue>,
    pub wall_clock_step: jiff::SignedDuration,
    elapsed: Duration,
    step: u64,
    jobs: Vec<(Queue, Job)>,
    is_on_request_thread: bool,
}

pub struct Entry {
    pub name: &'static str,
    pub started: Duration,
    pub pending_signal: Option<i32>,
    pub is_exiting: bool,
}

impl FakeHost {
    pub fn new() -> Self {
        Self { start: Instant::now(), state: Mutex::default() }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub fn elapsed(&self) -> Duration {
        self.state().elapsed
    }

    pub fn advance(&self, time: Duration) {
        self.state().elapsed += time;
    }

    pub fn step(&self) -> u64 {
        self.state().step
    }

    pub fn next_step(&self) {
        self.state().step += 1;
    }

    pub fn as_request_thread(&self, work: impl FnOnce()) {
        self.state().is_on_request_thread = true;
        work();
        self.state().is_on_request_thread = false;
    }

    pub fn job_count(&self) -> usize {
        self.state().jobs.len()
    }

    /// Runs one job to its end.
    pub fn work(&self, index: usize) {
        self.next_step();
        let mut state = self.state();
        let ready: Vec<usize> =
            (0..state.jobs.len()).filter(|index| !state.stalled.contains(&state.jobs[*index].0)).collect();
        let Some(index) = index.checked_rem(ready.len()) else { return };
        let (_, job) = state.jobs.remove(ready[index]);
        drop(state);
        job(blocking());
    }

    pub fn drop_jobs(&self) {
        let _jobs = std::mem::take(&mut self.state().jobs);
    }

    fn read_proc<T>(&self, id: u32, read: impl FnOnce(&Entry) -> T) -> Option<T> {
        let state = self.state();
        assert!(!state.is_on_request_thread, "a request thread has read /proc");
        state.processes.get(&(id - id % THREADS)).map(read)
    }
}

impl Host for FakeHost {
    fn now(&self) -> Instant {
        self.start + self.elapsed()
    }

    fn wall_clock(&self) -> Timestamp {
        Timestamp::now() + self.elapsed() + self.state().wall_clock_step
    }

    fn spawn(&self, queue: Queue, _: u32, job: Job) {
        self.state().jobs.push((queue, job));
    }

    fn sleep(&self, _: Blocking, duration: Duration) {
        assert!(!self.state().is_on_request_thread, "a request thread has slept");
        self.advance(duration);
        let _dropped = self.state().dropped_in_a_sleep.take();
    }

    fn identify(&self, blocking: Blocking, thread: ThreadId) -> io::Result<Option<Process>> {
        let Some(id) = self.process_of(blocking, thread)? else { return Ok(None) };
        let details = |name: &str| Details {
            name: name.to_owned(),
            executable: Some(format!("/bin/{name}").into()),
            working_directory: Some("/project".into()),
        };
        Ok(self.read_proc(thread.0, |entry| Process { id, started: entry.started, details: details(entry.name) }))
    }

    fn process_of(&self, _: Blocking, thread: ThreadId) -> io::Result<Option<ProcessId>> {
        if self.state().is_out_of_descriptors {
            return Err(io::Error::from_raw_os_error(libc::EMFILE));
        }
        Ok(self.read_proc(thread.0, |_| ProcessId(thread.0 - thread.0 % THREADS)))
    }

    fn read_mirror(
        &self,
        _: Blocking,
        _: ProcessId,
        _: u32,
        _: &Path,
    ) -> io::Result<crate::sys::mirror_reader::Reader> {
        Err(io::ErrorKind::NotFound.into())
    }

    fn trusts_any_cache(&self, _: Blocking, _: ProcessId) -> bool {
        false
    }

    fn open_download(&self, _: Blocking, _: ProcessId) -> Option<std::path::PathBuf> {
        None
    }

    fn has_read_only_view(&self, _: Blocking, _: ProcessId) -> bool {
        false
    }

    fn is_alive(&self, _: Blocking, process: ProcessId) -> bool {
        self.read_proc(process.0, |_| ()).is_some()
    }

    fn is_busy(&self, _: Blocking, thread: ThreadId) -> bool {
        self.read_proc(thread.0, |_| ()).is_some() && self.state().in_path_calls.contains(&thread.0)
    }

    fn is_exiting(&self, _: Blocking, thread: ThreadId) -> bool {
        self.read_proc(thread.0, |entry| entry.is_exiting).unwrap_or(true)
    }

    fn has_pending_signal(&self, _: Blocking, thread: ThreadId, signal: i32) -> bool {
        self.read_proc(thread.0, |entry| entry.pending_signal == Some(signal)).unwrap_or(false)
    }
}

/// What the servers have told the kernel.
#[derive(Default)]
pub struct Notices {
    pub invalidated: Vec<InodeNo>,
    pub pins: Vec<String>,
    pub backings: BTreeSet<u32>,
    registrations: u32,
}

pub struct FakeLink {
    mode: Mode,
    notices: Arc<Mutex<Notices>>,
    is_connected: AtomicBool,
}

impl FakeLink {
    pub fn new(mode: Mode, notices: &Arc<Mutex<Notices>>) -> Self {
        Self { mode, notices: notices.clone(), is_connected: AtomicBool::new(true) }
    }

    /// Ignores later closes of backings. A killed server runs no destructors, so a dropped core's must have no effect.
    pub fn disconnect(&self) {
        self.is_connected.store(false, Ordering::Relaxed);
    }
}

impl Kernel for FakeLink {
    fn invalidate_attributes(&self, inode: InodeNo) {
        self.notices.lock().invalidated.push(inode);
    }

    fn pin_inode(&self, _: Blocking, name: String) {
        self.notices.lock().pins.push(name);
    }

    fn open_backing(&self, _: &File) -> io::Result<BackingId> {
        let notices = &mut *self.notices.lock();
        notices.registrations += 1;
        notices.backings.insert(notices.registrations);
        Ok(BackingId(notices.registrations))
    }

    fn close_backing(&self, backing: BackingId) {
        if self.is_connected.load(Ordering::Relaxed) {
            assert!(self.notices.lock().backings.remove(&backing.0), "a backing was closed twice");
        }
    }

    fn fallback_reason(&self) -> Option<&str> {
        (self.mode != Mode::Passthrough).then_some("simulated")
    }

    fn may_cache_dentries(&self) -> bool {
        self.mode != Mode::OldKernel
    }
}
