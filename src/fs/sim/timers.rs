//! Each timer of the core, just before it runs out and just after.

use std::time::Duration;

use libc::{EEXIST, ENOENT, ETXTBSY};

use super::kernel::Thread;
use super::process::{CREATE, Process, READ, RUN};
use super::programs::PROVIDER;
use super::{Mode, Sim};
use crate::fs::ThreadId;

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn exists(process: &Process, path: &'static str) -> bool {
    process.call(async move |process| process.lstat(path).await.is_ok())
}

#[test]
fn a_package_stays_missing_for_ten_seconds() {
    for (waited, expected) in [(9, Ok(())), (10, Err(EEXIST))] {
        Sim::run(Mode::Passthrough, |sim| {
            let copier = Process::start(sim, "terraform");
            copier.call(async |copier| copier.mkdir_all(PROVIDER.parent()).await).unwrap();
            assert!(!exists(&copier, PROVIDER.path()));
            sim.import(PROVIDER);
            sim.wait(seconds(waited));
            assert_eq!(copier.call(async |copier| copier.mkdir(PROVIDER.path()).await), expected);
        });
    }
}

#[test]
fn a_lock_is_held_back_for_fifteen_seconds() {
    Sim::run(Mode::Passthrough, |sim| {
        let [holder, waiter] = ["tofu"; 2].map(|name| Process::start(sim, name));
        holder.call(async |holder| {
            let lock = holder.open_lock(PROVIDER).await.unwrap();
            holder.lock(&lock, true).await.unwrap();
            holder.unzip(PROVIDER).await.unwrap();
            holder.unlock(&lock).await.unwrap();
        });
        let locking = waiter.begin(async |waiter| waiter.lock(&waiter.open_lock(PROVIDER).await?, true).await);
        sim.wait(seconds(15));
        sim.settle();
        assert!(!locking.is_done());
        sim.wait(seconds(1));
        sim.finish(locking).unwrap();
    });
}

#[test]
fn the_kernel_keeps_a_directorys_attributes_for_thirty_seconds() {
    Sim::run(Mode::Passthrough, |sim| {
        sim.import(PROVIDER);
        let process = Process::start(sim, "ls");
        for (waited, requests) in [(0, 1), (29, 1), (1, 2)] {
            sim.wait(seconds(waited));
            assert!(exists(&process, "h"));
            assert_eq!(process.requests().len(), requests);
        }
    });
}

#[test]
fn a_listed_name_resolves_for_a_minute() {
    Sim::run(Mode::Passthrough, |sim| {
        sim.import(PROVIDER);
        let (scanner, other) = (Process::start(sim, "terraform"), Process::start(sim, "ls"));
        scanner.call(async |scanner| scanner.list("").await).unwrap();
        sim.remove(PROVIDER);
        let outsider_finds_it = || {
            let outsider = Thread { sim: sim.clone(), id: ThreadId::OUTSIDER, uid: 0 };
            sim.finish(sim.spawn(async move { outsider.walk(PROVIDER.path(), true).await.is_ok() }))
        };
        for (waited, expected) in [(59, true), (2, false)] {
            sim.wait(seconds(waited));
            assert_eq!([exists(&scanner, PROVIDER.path()), outsider_finds_it()], [expected; 2]);
            assert!(!exists(&other, PROVIDER.path()));
        }
    });
}

#[test]
fn an_empty_directory_is_listed_for_ten_minutes_and_serves_installers_for_an_hour_more() {
    Sim::run(Mode::Passthrough, |sim| {
        let (installer, other) = (Process::start(sim, "terraform"), Process::start(sim, "ls"));
        installer.call(async |installer| installer.mkdir_all("h/n").await).unwrap();
        for (waited, expected) in [(600, [true, true]), (1, [true, false]), (3599, [true, false]), (1, [false, false])]
        {
            sim.wait(seconds(waited));
            assert_eq!([exists(&installer, "h/n"), exists(&other, "h/n")], expected);
        }
    });
}

#[test]
fn an_installer_keeps_its_package_for_ten_minutes() {
    Sim::run(Mode::Fallback, |sim| {
        let installer = Process::start(sim, "terraform");
        installer.call(async |installer| installer.install(PROVIDER).await).unwrap();
        sim.remove(PROVIDER);
        assert!(!exists(&Process::start(sim, "terraform"), PROVIDER.path()));
        for (waited, expected) in [(600, Ok(())), (61, Err(ENOENT))] {
            sim.settle();
            sim.collect();
            sim.wait(seconds(waited));
            assert_eq!(installer.call(async |installer| installer.read_back(PROVIDER).await), expected);
        }
        sim.settle();
        sim.collect();
        assert_eq!(sim.store.size().unwrap(), 0);
    });
}

#[test]
fn a_retry_leads_to_the_shared_inode_for_five_seconds_and_is_never_forgotten() {
    for (frozen, is_shared) in [(4, true), (5, false), (48 * 3600, false)] {
        Sim::run(Mode::Fallback, |sim| {
            sim.import(PROVIDER);
            let (first, reader) = (Process::start(sim, "cat"), Process::start(sim, "cat"));
            let shared = first.call(async |first| first.open(&PROVIDER.executable(), READ).await).unwrap().inode;
            let opening = reader.begin(async |reader| reader.open(&PROVIDER.executable(), READ).await);
            sim.until(|| reader.requests().ends_with(&["open", "lookup"]));
            sim.wait(seconds(frozen));
            assert_eq!(sim.finish(opening).unwrap().inode.number == shared.number, is_shared);
        });
    }
}

#[test]
fn the_record_of_a_retry_goes_a_second_after_it() {
    Sim::run(Mode::Fallback, |sim| {
        sim.import(PROVIDER);
        Process::start(sim, "cat").call(async |reader| reader.read_file(&PROVIDER.executable()).await).unwrap();
        sim.settle();
        for (waited, pages) in [(1000, 2), (1, 1)] {
            sim.wait(Duration::from_millis(waited));
            assert_eq!(sim.journal_bytes() / 4096, pages);
        }
    });
}

#[test]
fn a_reused_process_id_is_noticed_after_a_fifth_of_a_second() {
    Sim::run(Mode::Passthrough, |sim| {
        let installer = Process::start(sim, "terraform");
        installer.call(async |installer| installer.unzip(PROVIDER).await).unwrap();
        sim.host.state().processes.get_mut(&installer.pid).unwrap().started += seconds(1);
        for (waited, expected) in [(199, true), (1, false)] {
            sim.host.advance(Duration::from_millis(waited));
            assert_eq!(exists(&installer, PROVIDER.path()), expected);
        }
    });
}

#[test]
fn a_start_without_a_path_waits_a_second_for_those_who_may_write_its_inode() {
    Sim::run(Mode::Passthrough, |sim| {
        sim.import(PROVIDER);
        let [starter, idle, writer] = ["runc", "runc", "terraform"].map(|name| Process::start(sim, name));
        let (contended, _) = (starter.find_contended(), idle.find_contended());
        writer.find_contended();
        // The writer stands between its lookup and its open.
        sim.host.state().in_path_calls.extend(writer.pid..writer.pid + super::host::THREADS);
        let start = || {
            let (inode, before) = (contended.clone(), sim.host.elapsed());
            let outcome = starter.call(async move |starter| starter.reopen(&inode, RUN).await.map(drop));
            (outcome, sim.host.elapsed() - before)
        };
        assert_eq!(start(), (Err(ETXTBSY), seconds(1)));
        sim.host.state().in_path_calls.clear();
        assert_eq!(start(), (Ok(()), seconds(1)));
        // No lookup gets the running inode again.
        assert!(writer.find_contended().number != contended.number);
        writer.call(async |writer| writer.open(&PROVIDER.executable(), CREATE).await.map(drop)).unwrap();
    });
}

#[test]
fn a_use_is_recorded_once_a_second() {
    Sim::run(Mode::Passthrough, |sim| {
        sim.import(PROVIDER);
        let (reader, used) = (Process::start(sim, "terraform"), sim.store.root().join("used"));
        for (waited, records) in [(0, 1), (999, 0), (1, 1)] {
            sim.wait(Duration::from_millis(waited));
            reader.call(async |reader| reader.read_file(&PROVIDER.executable()).await).unwrap();
            sim.settle();
            assert_eq!(
                used.read_dir()
                    .unwrap()
                    .filter(|file| std::fs::remove_file(file.as_ref().unwrap().path()).is_ok())
                    .count(),
                records
            );
        }
    });
}

#[test]
fn at_its_limit_a_uid_waits_a_second_for_a_release() {
    Sim::run(Mode::Passthrough, |sim| {
        let (reader, fs) = (Process::start(sim, "ls"), sim.fs());
        let mut held: Vec<_> = std::iter::from_fn(|| fs.parts().handles().quota.take(0).ok()).collect();
        let list = || reader.call(async |reader| reader.list("").await.map(drop));
        assert_eq!((list(), sim.host.elapsed()), (Err(libc::EMFILE), seconds(1)));
        sim.host.state().dropped_in_a_sleep = Some(Box::new(held.pop()));
        assert_eq!((list(), sim.host.elapsed()), (Ok(()), Duration::from_millis(1010)));
    });
}
