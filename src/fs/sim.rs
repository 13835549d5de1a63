//! A simulated machine for the unit tests: the real core and a real store, under a kernel, processes and a clock that
//! the test moves one step at a time. Nothing here has a thread, so the same steps always give the same result.
//!
//! A simulated process is an `async` block. It stops before the server takes each of its requests, and again before it
//! sees the answer. A test can put anything between those moments.

mod host;
mod kernel;
mod model;
mod process;
mod programs;
mod regressions;
mod scenarios;
mod shortcuts;
mod timers;

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::fs::File;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use tempfile::TempDir;

use super::{Blocking, Fs, Policy, Setup};
use crate::control::mount_options::MountOptions;
use crate::package::{FileEntry, Origin, Package, Rank};
use crate::store::{Candidate, Cause, Existing, Store, StoreError};
use host::{FakeHost, FakeLink};
use kernel::Kernel;
use programs::Build;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Passthrough,
    Fallback,
    /// The fallback path on a kernel that may not cache directories' dentries.
    OldKernel,
}

type Task = Pin<Box<dyn Future<Output = ()>>>;

pub struct Sim {
    pub host: Arc<FakeHost>,
    pub kernel: Kernel,
    pub store: Store,
    pub mode: Mode,
    pub epoch: Cell<u64>,
    server: RefCell<Option<(Fs, Arc<FakeLink>)>>,
    tasks: RefCell<Vec<Task>>,
    journal: File,
    _scratch: TempDir,
}

/// The result of a task, once it has ended.
pub struct Pending<T>(Rc<RefCell<Option<T>>>);

impl<T> Pending<T> {
    pub fn is_done(&self) -> bool {
        self.0.borrow().is_some()
    }
}

pub fn blocking() -> Blocking {
    Blocking::not_a_request_thread()
}

/// Yields once, so that other tasks, workers and commands can run.
pub async fn pause() {
    let mut has_paused = false;
    std::future::poll_fn(|_| if std::mem::replace(&mut has_paused, true) { Poll::Ready(()) } else { Poll::Pending })
        .await;
}

impl Sim {
    pub fn run(mode: Mode, test: impl FnOnce(&Rc<Self>)) {
        // In memory, a sync costs nothing.
        let scratch = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        let sim = Rc::new(Self {
            host: Arc::new(FakeHost::new()),
            kernel: Kernel::new(),
            store: Store::open(&scratch.path().join("store")).unwrap(),
            mode,
            epoch: Cell::new(0),
            server: RefCell::default(),
            tasks: RefCell::default(),
            journal: crate::sys::daemon::memory_file().unwrap(),
            _scratch: scratch,
        });
        sim.start_server();
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| test(&sim)));
        // Tasks and jobs refer back to the simulation, and would keep its directory.
        sim.tasks.take();
        sim.host.drop_jobs();
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    }

    fn start_server(&self) {
        let link = Arc::new(FakeLink::new(self.mode, &self.kernel.notices));
        let options = MountOptions { allow_install: vec!["1000".parse().unwrap()], ..MountOptions::default() };
        let setup = Setup {
            host: self.host.clone(),
            kernel: link.clone(),
            store: self.store.clone(),
            info: Default::default(),
            policy: Policy::new(&options, 0, 0),
            first: super::first_generation(&self.store, None, &self.journal).unwrap(),
            is_fixed: false,
            leases: None,
            seed: 7,
            epoch: self.epoch.get(),
            mounted: host::MOUNTED,
            journal: Arc::new(self.journal.try_clone().unwrap()),
        };
        self.server.replace(Some((Fs::new(blocking(), setup).unwrap(), link)));
    }

    /// Kills the server as `kill -9` would, and starts the next. A reply from the very last step is lost.
    pub fn restart(&self) {
        let (fs, link) = self.server.take().unwrap();
        link.disconnect();
        // A kill deletes nothing, so the staged files are kept from the destructors.
        let [staging, aside] = ["staging", "aside"].map(|name| self.store.root().join(name));
        std::fs::rename(&staging, &aside).unwrap();
        self.host.drop_jobs();
        drop(fs);
        std::fs::rename(aside, staging).unwrap();
        self.kernel.note_death(self.host.step());
        self.epoch.set(self.epoch.get() + 1);
        self.start_server();
        self.store.sweep_staging().unwrap();
    }

    pub fn fs(&self) -> Fs {
        self.server.borrow().as_ref().unwrap().0.clone()
    }

    pub fn spawn<T: 'static>(&self, task: impl Future<Output = T> + 'static) -> Pending<T> {
        let result = Rc::new(RefCell::new(None));
        let slot = result.clone();
        self.tasks.borrow_mut().push(Box::pin(async move { _ = slot.replace(Some(task.await)) }));
        Pending(result)
    }

    pub fn task_count(&self) -> usize {
        self.tasks.borrow().len()
    }

    /// Runs one task until it next stops.
    pub fn poll(self: &Rc<Self>, index: usize) {
        self.host.next_step();
        self.kernel.start_background_requests(self);
        let Some(index) = index.checked_rem(self.task_count()) else { return };
        let mut task = self.tasks.borrow_mut().remove(index);
        if task.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
            self.tasks.borrow_mut().insert(index, task);
        }
    }

    /// Runs every task, and every worker that is not stalled, for one step.
    pub fn round(self: &Rc<Self>) {
        (0..self.task_count().max(1)).rev().for_each(|index| self.poll(index));
        (0..self.host.job_count()).for_each(|_| self.host.work(0));
    }

    /// Runs enough rounds for everything that is not blocked to finish.
    pub fn settle(self: &Rc<Self>) {
        (0..400).for_each(|_| self.round());
    }

    #[track_caller]
    pub fn until(self: &Rc<Self>, condition: impl Fn() -> bool) {
        for _ in 0..1_000_000 {
            if condition() {
                return;
            }
            self.round();
        }
        panic!("it never happened");
    }

    #[track_caller]
    pub fn finish<T>(self: &Rc<Self>, pending: Pending<T>) -> T {
        self.until(|| pending.is_done());
        pending.0.take().unwrap()
    }

    /// Moves the clock, and does the server's upkeep.
    pub fn wait(&self, time: Duration) {
        self.host.advance(time);
        self.fs().watch_processes(blocking());
        self.fs().sweep(blocking());
    }

    /// `providerfs import --replace`, of a zip.
    pub fn import(&self, build: Build) {
        self.add(build, Rank::Verified);
    }

    pub fn add(&self, build: Build, rank: Rank) {
        let (mut files, mut blobs) = (Vec::new(), Vec::new());
        for (path, bytes) in build.files() {
            let mut writer = self.store.staging().writer().unwrap();
            writer.write(&bytes).unwrap();
            let blob = blobs.push_mut(writer.finish().unwrap()).digest;
            files.push(FileEntry { path: path.to_owned(), size: bytes.len() as u64, blob, executable: true });
        }
        let origin = Origin { rank: Some(rank), ..Origin::new("import", "test") };
        let package = Package::new(build.id(), files, BTreeSet::new(), origin);
        let candidates = [Candidate { package: Arc::new(package), blobs }];
        self.store
            .publish(&self.store.current().unwrap(), &candidates, Existing::Replace, Cause::command("import"))
            .unwrap();
        self.fs().refresh(blocking());
    }

    /// `providerfs remove`.
    pub fn remove(&self, build: Build) {
        let choose = |generation: &crate::store::Generation| {
            Ok::<_, StoreError>(generation.packages.get(&build.id()).cloned().into_iter().collect())
        };
        self.store.withdraw(Cause::command("remove"), choose).unwrap();
        self.fs().refresh(blocking());
    }

    /// `providerfs gc --max-size 0 --min-idle 0`. Returns what it has withdrawn.
    pub fn collect(&self) -> Vec<Arc<Package>> {
        let limits = crate::store::Limits::of_size(0, Some(Duration::ZERO));
        let withdrawn = self.store.collect(&limits, false, Cause::command("gc")).unwrap().withdrawn;
        self.fs().refresh(blocking());
        withdrawn
    }

    pub fn journal_bytes(&self) -> u64 {
        self.journal.metadata().unwrap().len()
    }
}
