//! Waits, limits and restarts, call by call.

use std::time::Duration;

use libc::{EAGAIN, ECANCELED, EINTR, EIO, EMFILE, SIGKILL};

use super::process::{CREATE, Process, READ, RUN};
use super::programs::{Build, PLUGIN, PROVIDER};
use super::{Mode, Sim};
use crate::fs::host::Queue;
use crate::fs::{Caller, Operation, Request, RequestId, ThreadId};

fn is_published(sim: &Sim, build: Build) -> bool {
    sim.store.current().unwrap().packages.contains_key(build.path())
}

#[test]
fn a_stalled_write_holds_up_no_reader_and_the_probe_needs_no_worker() {
    Sim::run(Mode::Fallback, |sim| {
        sim.import(PLUGIN);
        let installer = Process::start(sim, "terraform");
        let installing = installer.begin(async |installer| installer.install(PROVIDER).await);
        sim.until(|| installer.requests().contains(&"write"));
        sim.host.state().stalled = vec![Queue::Install, Queue::Publish, Queue::Background];
        let reader = Process::start(sim, "terraform");
        reader.call(async |reader| reader.scan("").await).unwrap();
        assert_eq!(reader.call(async |reader| reader.read_file(PLUGIN.path()).await), Ok(PLUGIN.bytes()));
        sim.host.state().stalled.extend([Queue::Process, Queue::Read]);
        let status = Process::start(sim, "providerfs").call(async |probe| probe.read_file(".providerfs-status").await);
        assert!(String::from_utf8(status.unwrap()).unwrap().contains(PROVIDER.path()) && !installing.is_done());
        sim.host.state().stalled.clear();
        sim.finish(installing).unwrap();
    });
}

#[test]
fn only_a_fatal_signal_ends_the_wait_for_a_publication_which_then_goes_on() {
    Sim::run(Mode::Passthrough, |sim| {
        let installer = Process::start(sim, "terraform");
        installer.call(async |installer| installer.unzip(PROVIDER).await).unwrap();
        installer.call(async |installer| installer.read_file(&format!("{}/LICENSE", PROVIDER.path())).await).unwrap();
        sim.settle();
        sim.host.state().stalled = vec![Queue::Publish];
        let opening = installer.begin(async |installer| installer.open(&PROVIDER.executable(), READ).await.map(drop));
        installer.signal(libc::SIGURG);
        sim.settle();
        assert!(!opening.is_done());
        installer.signal(SIGKILL);
        assert_eq!(sim.finish(opening), Err(EINTR));
        sim.host.state().stalled.clear();
        sim.settle();
        assert_eq!((is_published(sim, PROVIDER), sim.fs().open_files()), (true, 0));
    });
}

#[test]
fn a_file_that_is_still_open_for_writing_is_not_published() {
    Sim::run(Mode::Passthrough, |sim| {
        let installer = Process::start(sim, "terraform");
        installer.call(async |installer| {
            let path = PROVIDER.executable();
            let file = installer.start_file(&path, b"the first part").await.unwrap();
            installer.chmod(&path).await.unwrap();
            assert_eq!(installer.read_file(&path).await.unwrap(), b"the first part");
            assert!(!is_published(&installer.sim, PROVIDER));
            installer.write(&file, 14, b" and the rest").await.unwrap();
            installer.chmod(&path).await.unwrap();
            installer.close(file).await.unwrap();
            assert_eq!(installer.read_file(&path).await.unwrap(), b"the first part and the rest");
        });
        assert!(is_published(sim, PROVIDER));
    });
}

#[test]
fn a_stat_that_met_estale_leaves_nothing_for_the_next_call() {
    Sim::run(Mode::Fallback, |sim| {
        sim.import(PROVIDER);
        let (first, process) = (Process::start(sim, "cat"), Process::start(sim, "ls").on_one_thread());
        let shared = first.call(async |first| first.open(&PROVIDER.executable(), READ).await).unwrap().inode;
        let stat = process.begin(async |process| process.lstat(&PROVIDER.executable()).await.map(drop));
        sim.until(|| process.requests().ends_with(&["stat"]));
        sim.restart();
        sim.finish(stat).unwrap();
        assert_eq!(process.requests().iter().filter(|name| **name == "stat").count(), 2);
        let opened = process.call(async |process| process.open(&PROVIDER.executable(), READ).await).unwrap();
        assert_eq!(opened.inode.number, shared.number);
    });
}

#[test]
fn the_open_that_publishes_remembers_that_it_is_a_retry() {
    Sim::run(Mode::Fallback, |sim| {
        let installer = Process::start(sim, "terraform");
        installer.call(async |installer| installer.unzip(PROVIDER).await).unwrap();
        installer.call(async |installer| installer.read_file(&format!("{}/LICENSE", PROVIDER.path())).await).unwrap();
        let reading = installer.begin(async |installer| installer.read_file(&PROVIDER.executable()).await);
        // Make the read's first walk meet an inode that the server does not know.
        let directory = sim.fs().parts().inodes().numbers.of_path(PROVIDER.path());
        sim.until(|| sim.fs().parts().inodes().get(directory).is_some());
        sim.fs().forget(directory, u64::MAX);
        assert_eq!(sim.finish(reading), Ok(PROVIDER.bytes()));
        assert!(is_published(sim, PROVIDER));
    });
}

#[test]
fn a_lock_and_its_waiters_outlive_the_server() {
    Sim::run(Mode::Passthrough, |sim| {
        let [holder, waiter, other] = ["tofu"; 3].map(|name| Process::start(sim, name));
        let lock = |process: &Process, wait| {
            process.begin(async move |process| process.lock(&process.open_lock(PROVIDER).await?, wait).await)
        };
        sim.finish(lock(&holder, true)).unwrap();
        let waiting = lock(&waiter, true);
        sim.settle();
        sim.restart();
        sim.settle();
        assert_eq!((waiting.is_done(), sim.finish(lock(&other, false))), (false, Err(EAGAIN)));
        holder.call(async |holder| holder.install(PROVIDER).await).unwrap();
        holder.call(async |holder| holder.exit().await);
        sim.finish(waiting).unwrap();
    });
}

#[test]
fn a_signal_ends_the_wait_for_a_lock() {
    Sim::run(Mode::Passthrough, |sim| {
        let lock = async |process: &Process| process.lock(&process.open_lock(PROVIDER).await?, true).await;
        Process::start(sim, "tofu").call(lock).unwrap();
        for (signal, errno) in [(libc::SIGINT, EINTR), (libc::SIGUSR1, ECANCELED)] {
            let waiter = Process::start(sim, "tofu");
            let waiting = waiter.begin(lock);
            sim.settle();
            waiter.signal(signal);
            sim.wait(Duration::ZERO);
            assert_eq!(sim.finish(waiting), Err(errno));
        }
    });
}

#[test]
fn at_its_limit_of_installs_a_uid_finishes_those_that_it_has_begun() {
    Sim::run(Mode::Passthrough, |sim| {
        let installer = Process::start_as(sim, "terraform", 1000);
        installer.call(async |installer| installer.mkdir_all(PROVIDER.path()).await).unwrap();
        let fs = sim.fs();
        let others: Vec<_> = std::iter::from_fn(|| fs.parts().clients().install_quota.take(1000).ok()).collect();
        assert_eq!(others.len(), 4095);
        assert_eq!(installer.call(async |installer| installer.install(Build(1, 0)).await), Err(EMFILE));
        Process::start(sim, "tflint").call(async |root| root.install(PLUGIN).await).unwrap();
        installer.call(async |installer| installer.install(PROVIDER).await).unwrap();
        installer.call(async |installer| installer.install(Build(1, 0)).await).unwrap();
    });
}

#[test]
fn only_a_process_that_is_older_than_the_mount_is_doubted_whatever_the_wall_clock_does() {
    for step in [-60, 60] {
        Sim::run(Mode::Passthrough, |sim| {
            let [older, younger] = ["terraform"; 2].map(|name| Process::start(sim, name));
            sim.host.state().processes.get_mut(&older.pid).unwrap().started -= Duration::from_secs(1);
            sim.host.state().wall_clock_step = jiff::SignedDuration::from_secs(step);
            sim.wait(Duration::from_secs(2));
            assert_eq!(older.call(async |older| older.install(PROVIDER).await), Err(EIO));
            younger.call(async |younger| younger.install(PROVIDER).await).unwrap();
            older.call(async |older| older.list("").await).unwrap();
            sim.wait(Duration::from_secs(3600));
            older.call(async |older| older.install(Build(1, 0)).await).unwrap();
        });
    }
}

#[test]
fn a_crowd_on_one_file_needs_few_lookups_and_disturbs_no_writer() {
    for mode in [Mode::Passthrough, Mode::Fallback] {
        Sim::run(mode, |sim| {
            sim.import(PROVIDER);
            let flags = |index: usize| [RUN, CREATE].get(index % 50).copied().unwrap_or(READ);
            let crowd: Vec<Process> = (0..100).map(|_| Process::start(sim, "terraform")).collect();
            let open = |(index, process): (usize, &Process)| {
                process.begin(async move |process| process.open(&PROVIDER.executable(), flags(index)).await.map(drop))
            };
            for opening in crowd.iter().enumerate().map(open).collect::<Vec<_>>() {
                sim.finish(opening).unwrap();
            }
            // With a private inode for each lookup, the average would be over 50.
            let requests: usize = crowd.iter().map(|process| process.requests().len()).sum();
            assert!(requests < 20 * crowd.len(), "{requests}");
        });
    }
}

#[test]
fn a_rewrite_does_not_wait_behind_those_who_wait_for_the_stores_lock() {
    Sim::run(Mode::Passthrough, |sim| {
        sim.import(PROVIDER);
        sim.host.state().stalled = vec![Queue::Publish];
        let first_install = Process::start(sim, "tflint").begin(async |tflint| tflint.install(PLUGIN).await);
        Process::start(sim, "terraform").call(async |rewriter| rewriter.install(PROVIDER).await).unwrap();
        sim.settle();
        assert!(!first_install.is_done());
        sim.host.state().stalled.clear();
        sim.finish(first_install).unwrap();
    });
}

#[test]
fn the_release_of_a_written_file_does_not_wait_for_the_store() {
    Sim::run(Mode::Passthrough, |sim| {
        let installer = Process::start(sim, "terraform");
        let file = installer.call(async |one| one.start_file(&PROVIDER.executable(), b"a part").await).unwrap();
        sim.host.state().stalled = vec![Queue::Install, Queue::Publish];
        installer.call(async |installer| installer.close(file).await).unwrap();
        sim.settle();
        assert_eq!((sim.task_count(), sim.fs().open_files()), (0, 1));
        sim.host.state().stalled.clear();
        sim.settle();
        assert_eq!(sim.fs().open_files(), 0);
    });
}

#[test]
fn a_server_that_cannot_read_proc_serves_what_is_published_and_refuses_installs_aloud() {
    Sim::run(Mode::Fallback, |sim| {
        sim.import(PROVIDER);
        let tflint = Process::start(sim, "tflint");
        let file = tflint.call(async |tflint| tflint.start_file(PLUGIN.path(), &PLUGIN.bytes()).await).unwrap();
        sim.host.state().is_out_of_descriptors = true;
        assert_eq!(tflint.call(async |tflint| tflint.close(file).await), Err(EMFILE));
        let client = Process::start(sim, "terraform");
        client.call(async |client| client.scan("h").await).unwrap();
        client.call(async |client| client.read_back(PROVIDER).await).unwrap();
        assert_eq!(client.call(async |client| client.install(Build(1, 0)).await), Err(EMFILE));
    });
}

#[test]
fn any_signal_ends_an_outsiders_wait_for_the_stores_lock_but_not_its_read() {
    Sim::run(Mode::Passthrough, |sim| {
        sim.host.state().stalled = vec![Queue::Read, Queue::Publish];
        for (id, queue, expected) in [(1, Queue::Read, None), (2, Queue::Publish, Some(Err(EINTR)))] {
            let caller = Caller { request: RequestId(id), thread: ThreadId::OUTSIDER, uid: 0 };
            let (sender, answer) = std::sync::mpsc::channel();
            let work = move |request: &Request| request.block_in(queue).map(drop);
            sim.fs().run(caller, Operation::ByHandle("read"), work, move |outcome| _ = sender.send(outcome));
            sim.fs().interrupt(caller.request);
            sim.settle();
            assert_eq!(answer.try_recv().ok(), expected);
        }
    });
}

#[test]
fn a_package_that_another_publishes_after_a_miss_is_still_installed() {
    Sim::run(Mode::Passthrough, |sim| {
        let late = Process::start(sim, "terraform");
        late.call(async |late| late.mkdir_all(PROVIDER.parent()).await).unwrap();
        late.call(async |late| late.lstat(PROVIDER.path()).await.map(drop)).unwrap_err();
        Process::start(sim, "terraform").call(async |first| first.install(PROVIDER).await).unwrap();
        late.call(async |late| late.install(PROVIDER).await).unwrap();
    });
}

#[test]
fn a_tflint_that_is_killed_in_its_file_publishes_nothing() {
    Sim::run(Mode::Passthrough, |sim| {
        Process::start(sim, "tflint").call(async |tflint| {
            tflint.start_file(PLUGIN.path(), &PLUGIN.bytes()).await.unwrap();
            tflint.signal(libc::SIGKILL);
            tflint.exit().await;
        });
        assert_eq!(sim.store.current_number().unwrap(), 0);
    });
}
