//! Random interleavings of clients, commands, kills, restarts and time, against a model of the promises.
//!
//! A failure is shrunk to a few steps, and printed. Turn those into a test in `regressions`.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::time::Duration;

use libc::{ENOENT, EROFS, ESTALE, ETXTBSY, SIGKILL};

use super::kernel::Outcome;
use super::process::{CREATE, KERNEL_ETXTBSY, Process, READ, RUN};
use super::programs::{Build, PLUGIN};
use super::{Mode, Sim, blocking, pause};
use crate::package::Rank;
use crate::package::digest::Digest;

const EPISODES: u64 = 40;
const STEPS: usize = 2500;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Program {
    /// Terraform, or TFLint for the plugin.
    Install,
    /// OpenTofu, which locks.
    LockAndInstall,
    /// A client with an unpacked mirror.
    DeleteAndCopy,
    Scan,
    /// This and `ListAndRun` list the directory first, so they get the contended inode as a scan does.
    ListAndInstall,
    ListAndRun,
    Read,
    Run,
    RunWithoutPath,
    /// A program that may not install.
    Overwrite,
}

#[derive(Clone, Copy, Debug)]
pub enum Step {
    Start(Program, Build),
    /// `Poll`, `Work` and `Kill` pick the task, job or process with this index, modulo their number.
    Poll(usize),
    Work(usize),
    Kill(usize),
    /// The newest process is killed when it comes to the system call with this number.
    KillAtCall(u32),
    WaitMillis(u64),
    Restart,
    Import(Build),
    /// The package is found in a plain cache.
    Adopt(Build),
    Remove(Build),
    RollBack,
    Collect,
    DropCaches,
}

/// Which build of each package is published.
type View = [Option<usize>; 3];

struct Model {
    sim: Rc<Sim>,
    /// Every view so far.
    views: RefCell<Vec<View>>,
    processes: RefCell<Vec<Process>>,
    /// The installs that have written everything, and so may be published.
    complete: RefCell<Vec<(u32, Build)>>,
    running: RefCell<Vec<(u32, Build)>>,
    lock_holders: RefCell<[Option<Process>; 3]>,
    /// Who has unlocked a package and not yet read it back, and since when.
    unlocked: RefCell<[Option<(Process, Moment)>; 3]>,
    /// When each package was last withdrawn.
    withdrawals: RefCell<[Option<Moment>; 3]>,
    successes: RefCell<BTreeMap<Program, usize>>,
    generation: Cell<u64>,
    /// The ranks in that generation.
    ranks: Cell<[Option<Rank>; 3]>,
}

#[derive(Clone, Copy)]
struct Moment {
    view: usize,
    epoch: u64,
    time: Duration,
}

impl Model {
    fn view(&self) -> View {
        *self.views.borrow().last().unwrap()
    }

    fn now(&self) -> Moment {
        Moment { view: self.views.borrow().len() - 1, epoch: self.sim.epoch.get(), time: self.sim.host.elapsed() }
    }

    fn builds_since(&self, start: Moment, package: usize) -> Vec<Option<usize>> {
        self.views.borrow()[start.view..].iter().map(|view| view[package]).collect()
    }

    /// Whether the package has been missing, or has changed.
    fn has_wavered(&self, start: Moment, package: usize) -> bool {
        let builds = self.builds_since(start, package);
        builds.iter().any(|build| build.is_none() || *build != builds[0])
    }

    fn has_restarted(&self, start: Moment) -> bool {
        self.sim.epoch.get() != start.epoch
    }

    fn has_lapsed(&self, start: Moment, seconds: u64) -> bool {
        self.sim.host.elapsed() - start.time >= Duration::from_secs(seconds)
    }

    /// Reads the store, in which every package must be one whole build.
    fn stored_view(&self) -> View {
        let generation = self.sim.store.current().unwrap();
        self.generation.set(generation.number);
        self.ranks.set([0, 1, 2].map(|package| generation.packages.get(Build(package, 0).path())?.origin.rank));
        [0, 1, 2].map(|package| {
            let stored = generation.packages.get(Build(package, 0).path())?;
            let files: Vec<_> = stored.files.iter().map(|file| (file.path.as_str(), file.blob)).collect();
            let is_it = |build: &usize| {
                Build(package, *build).files().iter().map(|(name, bytes)| (*name, Digest::of(bytes))).eq(files.clone())
            };
            assert!(
                stored.files.iter().all(|file| self.sim.store.open_blob(file.blob, file.size).is_ok()),
                "a blob has gone"
            );
            Some((0..2).find(is_it).expect("part of a package was published"))
        })
    }

    /// Checks a new generation that no command made: a complete install must have added or superseded the package.
    fn note_publications(&self) {
        if self.sim.store.current_number().unwrap() == self.generation.get() {
            return;
        }
        let (ranks, before, after) = (self.ranks.get(), self.view(), self.stored_view());
        for package in (0..3).filter(|package| before[*package] != after[*package]) {
            let is_due =
                self.complete.borrow().iter().any(|(_, build)| after[package] == Some(build.1) && build.0 == package);
            let gives_way = matches!(
                (ranks[package], self.ranks.get()[package]),
                (None | Some(Rank::Adopted), _) | (Some(Rank::Copied), Some(Rank::Copied))
            );
            assert!(gives_way && is_due, "{before:?} became {after:?}");
        }
        self.views.borrow_mut().push(after);
    }

    fn step(self: &Rc<Self>, step: Step) {
        let (sim, mut expected) = (&self.sim, self.view());
        match step {
            Step::Start(program, build) => return self.start(program, build),
            Step::Poll(index) => return sim.poll(index),
            Step::Work(index) => {
                sim.host.work(index);
                return self.note_publications();
            }
            Step::Kill(index) => {
                let processes = self.processes.borrow();
                return index
                    .checked_rem(processes.len())
                    .into_iter()
                    .for_each(|index| processes[index].signal(SIGKILL));
            }
            Step::KillAtCall(call) => {
                return self.processes.borrow().last().into_iter().for_each(|one| one.killed_at_call.set(Some(call)));
            }
            Step::Restart => return sim.restart(),
            Step::DropCaches => return sim.kernel.drop_caches(),
            Step::WaitMillis(millis) => sim.wait(Duration::from_millis(millis)),
            Step::Import(build) | Step::Adopt(build) => {
                sim.add(build, if matches!(step, Step::Adopt(_)) { Rank::Adopted } else { Rank::Verified });
                expected[build.0] = Some(build.1);
            }
            Step::Remove(build) => {
                sim.remove(build);
                expected[build.0] = None;
            }
            Step::RollBack => {
                // A rollback is refused if the earlier blobs have been collected.
                let _ = sim.store.roll_back(None);
                sim.fs().refresh(blocking());
                expected = self.stored_view();
            }
            Step::Collect => {
                for taken in sim.collect() {
                    let package = (0..3).find(|package| Build(*package, 0).id() == taken.id).unwrap();
                    let build = Build(package, expected[package].take().unwrap());
                    assert!(!self.running.borrow().iter().any(|(_, open)| *open == build), "gc took what is open");
                }
            }
        }
        // No reply from before this step can be lost any more.
        sim.host.next_step();
        assert_eq!(self.stored_view(), expected);
        for package in (0..3).filter(|package| self.view()[*package].is_some() && expected[*package].is_none()) {
            self.withdrawals.borrow_mut()[package] = Some(self.now());
        }
        self.views.borrow_mut().push(expected);
    }

    fn start(self: &Rc<Self>, program: Program, build: Build) {
        let is_plugin = !build.id().is_provider();
        let program = if is_plugin && program <= Program::DeleteAndCopy { Program::Install } else { program };
        let name = match program {
            Program::Overwrite | Program::RunWithoutPath => "cp",
            Program::LockAndInstall => "tofu",
            _ if is_plugin => "tflint",
            _ => "terraform",
        };
        let (model, process) = (self.clone(), Process::start(&self.sim, name));
        self.processes.borrow_mut().push(process.clone());
        process.begin(async move |process| {
            let start = model.now();
            let outcome = model.run(process, program, build, start).await;
            match outcome {
                Ok(()) => *model.successes.borrow_mut().entry(program).or_default() += 1,
                Err(errno) => assert!(
                    process.is_killed() || model.excuses(process, program, build, start, errno),
                    "{program:?} of {build:?} failed with {errno} after {:?}",
                    process.requests()
                ),
            }
            model.running.borrow_mut().retain(|(pid, _)| *pid != process.pid);
            model.processes.borrow_mut().retain(|other| other.pid != process.pid);
            process.signal(SIGKILL);
            process.exit().await;
        });
    }

    /// Whether `docs/reliability.md` or `docs/semantics.md` allows this failure.
    fn excuses(&self, process: &Process, program: Program, build: Build, start: Moment, errno: i32) -> bool {
        let is_gone = errno == ENOENT && self.has_wavered(start, build.0);
        let has_met_other_bytes = self.builds_since(start, build.0).contains(&Some(1 - build.1));
        match program {
            _ if errno == KERNEL_ETXTBSY => false,
            Program::Install | Program::ListAndInstall | Program::LockAndInstall | Program::DeleteAndCopy => {
                let seconds = if program == Program::DeleteAndCopy { 10 } else { 600 };
                // The directory that the installer has just found can be gone before its first file is made: either it
                // was withdrawn, or the call that missed it then found the dentry of its publication.
                let has_come_or_gone =
                    self.builds_since(start, build.0).windows(2).any(|pair| pair[0].is_some() != pair[1].is_some());
                let has_begun = process.requests().contains(&"write");
                // A reply that races a withdrawal leaves the directory cached, and the next server does not know it.
                let may_be_cached = self.withdrawals.borrow()[build.0]
                    .is_some_and(|then| self.has_restarted(then) && start.time < then.time + Duration::from_secs(30));
                (errno == ENOENT && (has_come_or_gone || may_be_cached) && !has_begun)
                    || (errno == EROFS && has_met_other_bytes)
                    || self.has_lapsed(start, seconds)
            }
            Program::Scan => self.has_lapsed(start, 60),
            Program::Read | Program::Run | Program::ListAndRun | Program::Overwrite => is_gone,
            Program::RunWithoutPath => is_gone || errno == ETXTBSY || (errno == ESTALE && self.has_restarted(start)),
        }
    }

    async fn run(&self, process: &Process, program: Program, build: Build, start: Moment) -> Outcome<()> {
        let path = build.executable();
        if matches!(program, Program::ListAndInstall | Program::ListAndRun) {
            // The directory need not exist.
            let _ = process.list(crate::package::parent(&path).unwrap()).await;
        }
        let file = match program {
            Program::Install | Program::ListAndInstall => {
                return self.install(process, build, start, async || Ok(())).await;
            }
            Program::LockAndInstall => return self.lock_and_install(process, build, start).await,
            Program::DeleteAndCopy => {
                process.mkdir_all(build.parent()).await?;
                expect(process.rmdir(build.path()).await, ENOENT)?;
                expect(process.symlink(build.path()).await, EROFS)?;
                process.mkdir(build.path()).await?;
                return self.install(process, build, start, async || Ok(())).await;
            }
            Program::Scan => return process.scan("").await,
            Program::Overwrite => {
                expect(process.open(&path, CREATE).await.map(drop), EROFS)?;
                return expect(process.unlink(&path).await, EROFS);
            }
            Program::Read => process.open(&path, READ).await?,
            Program::Run | Program::ListAndRun => process.open(&path, RUN).await?,
            Program::RunWithoutPath => process.reopen(&process.find(&path).await?, RUN).await?,
        };
        let bytes = process.read(&file).await?;
        let mut builds = self.builds_since(start, build.0).into_iter().flatten().map(|found| Build(build.0, found));
        let opened = builds.find(|found| found.bytes() == bytes).expect("it read bytes that were not published");
        self.running.borrow_mut().push((process.pid, opened));
        for _ in 0..10 {
            pause().await;
        }
        assert_eq!(process.read(&file).await?, bytes, "an open file changed");
        Ok(())
    }

    async fn install(
        &self,
        process: &Process,
        build: Build,
        start: Moment,
        after_unzip: impl AsyncFnOnce() -> Outcome<()>,
    ) -> Outcome<()> {
        if build.id().is_provider() {
            process.unzip(build).await?;
            after_unzip().await?;
            self.complete.borrow_mut().push((process.pid, build));
            process.read_back(build).await?;
            // Whatever has happened to the package, its installer still has it.
            process.read_back(build).await?;
        } else {
            let file = process.start_file(build.path(), &build.bytes()).await?;
            self.complete.borrow_mut().push((process.pid, build));
            process.close(file).await?;
        }
        let is_published = self.builds_since(start, build.0).contains(&Some(build.1));
        assert!(is_published, "an install passed, and published nothing");
        Ok(())
    }

    async fn lock_and_install(&self, process: &Process, build: Build, start: Moment) -> Outcome<()> {
        let is_at_work =
            |other: &Process| self.processes.borrow().iter().any(|one| one.pid == other.pid) && !other.is_killed();
        let lock = process.open_lock(build).await?;
        process.lock(&lock, true).await?;
        let earlier = self.lock_holders.borrow_mut()[build.0].replace(process.clone());
        assert!(!earlier.is_some_and(|other| is_at_work(&other)), "two processes hold one lock");
        if let Some((other, since)) = self.unlocked.borrow_mut()[build.0].take() {
            let has_ended = self.builds_since(since, build.0).iter().any(Option::is_some);
            assert!(has_ended || !is_at_work(&other) || self.has_lapsed(since, 15), "the lock passed on too early");
        }
        let unlock = async || {
            self.lock_holders.borrow_mut()[build.0] = None;
            self.unlocked.borrow_mut()[build.0] = Some((process.clone(), start));
            process.unlock(&lock).await
        };
        self.install(process, build, start, unlock).await
    }

    /// Lets every process end and every timer run out. Nothing may be left then.
    fn wind_down(&self) {
        let sim = &self.sim;
        for _ in 0..3 {
            for round in 0.. {
                assert!(round < 20_000, "a process waits for ever");
                (0..sim.task_count().max(1)).for_each(|index| sim.poll(index));
                while sim.host.job_count() > 0 {
                    sim.host.work(0);
                    self.note_publications();
                }
                if round % 50 == 49 {
                    sim.wait(Duration::from_millis(200));
                }
                if sim.task_count() == 0 && round >= 50 {
                    break;
                }
            }
            sim.kernel.drop_caches();
            sim.wait(Duration::from_secs(4000));
        }
        let (fs, status) = (sim.fs(), sim.fs().status());
        assert!(status.installs.is_empty() && !fs.is_working() && fs.parts().clients().all().is_empty());
        assert_eq!(sim.store.root().join("staging").read_dir().unwrap().count(), 0);
        let backings = sim.kernel.notices.lock().backings.len();
        assert_eq!((status.open_files, backings, sim.journal_bytes() <= 2 * 4096), (0, 0, true));
        // A new server counts inodes that the kernel may not know.
        assert!(status.inodes == 0 || sim.epoch.get() > 0, "{} inodes are left", status.inodes);
    }
}

/// Turns the expected `errno` into `Ok`, and returns any other error. Panics on a success.
fn expect(outcome: Outcome<()>, errno: i32) -> Outcome<()> {
    Some(outcome.expect_err("a forbidden change has succeeded")).filter(|found| *found != errno).map_or(Ok(()), Err)
}

/// Returns how often each program has succeeded.
pub fn replay(mode: Mode, steps: &[Step]) -> BTreeMap<Program, usize> {
    let mut successes = BTreeMap::new();
    Sim::run(mode, |sim| {
        let (processes, complete, running, lock_holders, unlocked, counts, generation) = Default::default();
        let (sim, views) = (sim.clone(), RefCell::new(vec![View::default()]));
        let model = Rc::new(Model {
            sim,
            views,
            processes,
            complete,
            running,
            lock_holders,
            unlocked,
            withdrawals: RefCell::default(),
            successes: counts,
            generation,
            ranks: Cell::default(),
        });
        steps.iter().for_each(|step| model.step(*step));
        model.wind_down();
        successes = model.successes.take();
    });
    successes
}

fn random_steps(seed: u64) -> Vec<Step> {
    use Program::*;
    let mut random = fastrand::Rng::with_seed(seed);
    // Restarts and long waits excuse much, so each is left out of half the episodes.
    let (has_restarts, waits) = (seed & 1 == 0, if seed & 2 == 0 { 3 } else { 9 });
    let mut steps = Vec::new();
    while steps.len() < STEPS {
        let build = Build([0, 0, 0, 1, 2][random.usize(..5)], usize::from(random.u8(..8) == 0));
        // Taking the lowest index often lets one task run on while others are held up.
        let index = if random.bool() { random.usize(..64) } else { random.usize(..3) };
        let any = [
            Install,
            ListAndInstall,
            ListAndRun,
            LockAndInstall,
            LockAndInstall,
            DeleteAndCopy,
            Scan,
            Read,
            Run,
            RunWithoutPath,
            Overwrite,
        ];
        match random.u32(..2000) {
            0..12 => steps.push(Step::Start(random.choice(any).unwrap(), build)),
            12..15 => {
                let crowd = [Read, Read, Run, RunWithoutPath, Overwrite, Install, ListAndInstall, ListAndRun];
                steps.extend((0..6).map(|_| Step::Start(random.choice(crowd).unwrap(), build)));
            }
            15..17 => steps.push(Step::Kill(index)),
            17..27 => {
                let millis = [50, 250, 1100, 5100, 10_100, 15_100, 61_000, 601_000, 3_601_000];
                steps.push(Step::WaitMillis(millis[random.usize(..waits).min(random.usize(..waits))]));
            }
            27..35 if has_restarts => steps.push(Step::Restart),
            35..37 => steps.push(Step::Import(build)),
            37 => steps.push(Step::Adopt(Build(build.0, random.usize(..2)))),
            38..41 => steps.push(Step::Remove(build)),
            41 => steps.push(Step::RollBack),
            42 => steps.push(Step::Collect),
            43 => steps.push(Step::DropCaches),
            44..48 => {
                let program = random.choice([Install, LockAndInstall, DeleteAndCopy]).unwrap();
                let build = Build(random.usize(..3), build.1);
                steps.extend([Step::Start(program, build), Step::KillAtCall(random.u32(2..20).min(random.u32(2..20)))]);
            }
            // A killed TFLint and lock waiters matter only while the package is missing, which is rare by chance.
            48..52 => {
                steps.extend([Step::Remove(PLUGIN), Step::Start(Install, PLUGIN), Step::KillAtCall(random.u32(4..12))]);
            }
            52..55 => {
                let (other, install) = (Build(1, 0), Step::Start(LockAndInstall, Build(1, 0)));
                steps.extend([Step::Remove(other), install, install]);
            }
            55..350 => steps.push(Step::Work(index)),
            _ => steps.push(Step::Poll(index)),
        }
    }
    steps
}

fn fails(mode: Mode, steps: &[Step]) -> bool {
    catch_unwind(AssertUnwindSafe(|| replay(mode, steps))).is_err()
}

/// Leaves out ever shorter runs of steps, for as long as the rest still fails.
fn shrink(mode: Mode, mut steps: Vec<Step>) -> Vec<Step> {
    for length in [512, 128, 32, 8, 1] {
        // The last steps go first, as the earlier ones do not depend on them.
        for start in (0..steps.len().min(200 * length)).step_by(length).rev() {
            let shorter = [&steps[..start], &steps[(start + length).min(steps.len())..]].concat();
            if fails(mode, &shorter) {
                steps = shorter;
            }
        }
    }
    steps
}

fn random_steps_keep_the_promises(mode: Mode) {
    let episodes = std::env::var("PROVIDERFS_TEST_EPISODES").map_or(EPISODES, |count| count.parse().unwrap());
    let mut successes = BTreeMap::<Program, usize>::new();
    for seed in 0..episodes {
        let Ok(counts) = catch_unwind(|| replay(mode, &random_steps(seed))) else {
            let steps = shrink(mode, random_steps(seed));
            println!("episode {seed} fails, and so does replay(Mode::{mode:?}, &{steps:?})");
            replay(mode, &steps);
            unreachable!("the same steps gave another result");
        };
        counts.into_iter().for_each(|(program, count)| *successes.entry(program).or_default() += count);
    }
    println!("{} steps; successes: {successes:?}", episodes as usize * STEPS);
    assert!(successes.len() == 10 && successes.values().all(|count| *count as u64 > episodes / 5), "{successes:?}");
}

#[test]
fn with_passthrough() {
    random_steps_keep_the_promises(Mode::Passthrough);
}

#[test]
fn on_the_fallback_path() {
    random_steps_keep_the_promises(Mode::Fallback);
}

#[test]
fn on_an_old_kernel() {
    random_steps_keep_the_promises(Mode::OldKernel);
}
