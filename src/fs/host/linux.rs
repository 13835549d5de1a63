//! The real host.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::{Blocking, Details, Host, Job, Process, Queue};
use crate::fs::ids::{ProcessId, ThreadId};
use crate::sys::mirror_reader::Reader;
use crate::sys::process::{self, Process as Proc};
use crate::sys::workers::Workers;
use crate::sys::{mounts, volumes};
use crate::terraform::config::{CACHE_VARIABLE, MAY_BREAK_VARIABLE};

pub struct Linux {
    workers: Arc<Workers<(Queue, u32)>>,
    mount_point: PathBuf,
}

impl Linux {
    pub fn start(mount_point: &Path) -> io::Result<Self> {
        Ok(Self { workers: Workers::start()?, mount_point: mount_point.to_owned() })
    }
}

fn if_visible<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if process::is_gone_or_hidden(&error) => Ok(None),
        outcome => outcome.map(Some),
    }
}

impl Host for Linux {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn wall_clock(&self) -> Timestamp {
        Timestamp::now()
    }

    fn spawn(&self, queue: Queue, uid: u32, job: Job) {
        self.workers.run((queue, uid), Box::new(|| job(Blocking::not_a_request_thread())));
    }

    fn sleep(&self, _: Blocking, duration: Duration) {
        std::thread::sleep(duration);
    }

    fn identify(&self, _: Blocking, thread: ThreadId) -> io::Result<Option<Process>> {
        let read = || -> io::Result<Process> {
            let found: Proc = Proc::open(Proc::id_of_thread(thread.0)?)?;
            let (name, started) = found.name_and_start()?;
            let details =
                Details { name, executable: found.executable(), working_directory: found.working_directory() };
            Ok(Process { id: ProcessId(found.pid), started, details })
        };
        if_visible(read())
    }

    fn process_of(&self, _: Blocking, thread: ThreadId) -> io::Result<Option<ProcessId>> {
        if_visible(Proc::id_of_thread(thread.0).map(ProcessId))
    }

    fn read_mirror(&self, _: Blocking, process: ProcessId, uid: u32, package: &Path) -> io::Result<Reader> {
        Reader::start(process.0, uid, package)
    }

    /// Searches the executable for `MAY_BREAK_VARIABLE`, which came with the release that stopped trusting the cache.
    fn trusts_any_cache(&self, _: Blocking, process: ProcessId) -> bool {
        !Proc::open(process.0).and_then(|found| found.program_has(MAY_BREAK_VARIABLE.as_bytes())).unwrap_or(false)
    }

    fn has_read_only_view(&self, _: Blocking, process: ProcessId) -> bool {
        let Ok(found) = Proc::open(process.0) else { return false };
        let cache_dir = || found.variable(CACHE_VARIABLE).map(PathBuf::from);
        volumes::is_read_only_in(&found.mounts(), &mounts::table().unwrap_or_default(), &self.mount_point, cache_dir)
    }

    fn open_download(&self, _: Blocking, process: ProcessId) -> Option<PathBuf> {
        let is_download = |path: &PathBuf| {
            let number = path.file_name().and_then(|name| name.to_str()?.strip_prefix("terraform-provider"));
            number.is_some_and(|number| number.parse::<u64>().is_ok())
        };
        Proc::open(process.0).ok()?.descriptors()?.into_iter().find(is_download)
    }

    fn is_alive(&self, _: Blocking, process: ProcessId) -> bool {
        Proc::open(process.0).map_or_else(|error| !process::is_gone_or_hidden(&error), |found| found.is_alive())
    }

    fn is_busy(&self, _: Blocking, thread: ThreadId) -> bool {
        Proc::open(thread.0).is_ok_and(|found| found.is_busy())
    }

    fn is_exiting(&self, _: Blocking, thread: ThreadId) -> bool {
        Proc::open(thread.0).map_or(true, |found| found.is_exiting(thread.0))
    }

    fn has_pending_signal(&self, _: Blocking, thread: ThreadId, signal: i32) -> bool {
        Proc::open(thread.0).is_ok_and(|found| found.has_pending(signal))
    }
}
