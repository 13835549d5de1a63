//! The fast paths: a shared staging file, a scan's inode, and a known thread.

use std::time::Duration;

use super::kernel::Outcome;
use super::process::{CREATE, File, Process, READ, RUN};
use super::programs::PROVIDER;
use super::{Mode, Sim, blocking};
use crate::fs::host::{Host, Queue};
use crate::fs::ids::{Caller, RequestId, ThreadId};

const WRITE: usize = 50_000;

fn large() -> Vec<u8> {
    (0..13 * WRITE).map(|index| (index % 251) as u8).collect()
}

async fn write_in_pieces(process: &Process, path: &str, bytes: &[u8]) -> Outcome<File> {
    process.mkdir_all(crate::package::parent(path).unwrap()).await?;
    let file = process.open(path, CREATE).await?;
    for (index, piece) in bytes.chunks(WRITE).enumerate() {
        process.write(&file, index * WRITE, piece).await?;
    }
    Ok(file)
}

#[test]
fn two_installers_keep_their_own_bytes_whenever_the_server_dies() {
    let mut other = large();
    other[11 * WRITE + 7] ^= 1;
    // Workers are held up for a few rounds at a time, so that either installer can be ahead.
    for (death, held_up) in (0..).step_by(2).zip([0, 5, 29].into_iter().cycle()) {
        let mut has_died = false;
        Sim::run(Mode::Passthrough, |sim| {
            let installs = [large(), other.clone()].map(|bytes| {
                Process::start(sim, "terraform").begin(async move |installer| {
                    // Without a `chmod` nothing is published, so each reads what it has staged.
                    write_in_pieces(installer, &PROVIDER.executable(), &bytes).await?;
                    installer.read_file(&PROVIDER.executable()).await.map(|read| read == bytes)
                })
            });
            for round in (0..).take_while(|_| !installs.iter().all(|install| install.is_done())) {
                sim.host.state().stalled = if round % (held_up + 1) == 0 { vec![] } else { vec![Queue::Install] };
                sim.round();
                if round == death {
                    sim.restart();
                    has_died = true;
                }
            }
            assert_eq!(installs.map(|install| sim.finish(install)), [Ok(true), Ok(true)], "{death} {held_up}");
        });
        if !has_died && held_up == 29 {
            return assert!(death > 100);
        }
    }
}

#[test]
fn a_file_that_is_created_again_gets_nothing_from_its_first_writer() {
    Sim::run(Mode::Passthrough, |sim| {
        Process::start(sim, "terraform").call(async |installer| {
            let path = PROVIDER.executable();
            let first = installer.start_file(&path, b"the first try").await.unwrap();
            installer.start_file(&path, b"the other try").await.unwrap();
            assert_eq!(installer.read_file(&path).await.unwrap(), b"the other try");
            assert_eq!(installer.write(&first, 13, b"more").await, Err(libc::EROFS));
        });
    });
}

#[test]
fn a_client_looks_a_scanned_file_up_once_and_can_still_run_or_rewrite_it() {
    for (name, lookups) in [("terraform", 1), ("find", 2)] {
        Sim::run(Mode::Passthrough, |sim| {
            sim.import(PROVIDER);
            let scanner = Process::start(sim, name);
            scanner.call(async |scanner| scanner.scan("").await).unwrap();
            let before = scanner.requests().len();
            scanner.call(async |scanner| scanner.lstat(&PROVIDER.executable()).await.map(drop)).unwrap();
            assert_eq!(scanner.requests()[before..], [vec!["lookup"; lookups], vec!["stat"]].concat());
            scanner.call(async |scanner| scanner.open(&PROVIDER.executable(), RUN).await.map(drop)).unwrap();
            let installer = Process::start(sim, "terraform");
            installer.call(async |installer| installer.scan("").await).unwrap();
            installer.call(async |installer| installer.open(&PROVIDER.executable(), CREATE).await.map(drop)).unwrap();
        });
    }
}

#[test]
fn a_restart_retires_a_contended_inode_only_if_it_runs() {
    for flags in [vec![READ], vec![RUN, READ], vec![READ, RUN]] {
        Sim::run(Mode::Passthrough, |sim| {
            sim.import(PROVIDER);
            let holder = Process::start(sim, "cp");
            let contended = holder.find_contended();
            for flags in flags.clone() {
                let inode = contended.clone();
                holder.call(async move |holder| holder.reopen(&inode, flags).await).unwrap();
            }
            sim.restart();
            let found = Process::start(sim, "cp").find_contended();
            assert_eq!(found.number == contended.number, !flags.contains(&RUN), "{flags:?}");
        });
    }
}

#[test]
fn a_pin_that_comes_after_the_kernel_has_forgotten_its_inode_still_holds() {
    Sim::run(Mode::Fallback, |sim| {
        sim.import(PROVIDER);
        let reader = Process::start(sim, "cat");
        let read_and_replace_the_dentry = || {
            reader.call(async |reader| reader.read_file(&PROVIDER.executable()).await).unwrap();
            reader.call(async |reader| reader.lstat(&PROVIDER.executable()).await.map(drop)).unwrap();
            sim.settle();
        };
        sim.host.state().stalled = vec![Queue::Background];
        (0..3).for_each(|_| read_and_replace_the_dentry());
        assert_eq!(sim.host.job_count(), 1);
        sim.host.state().stalled.clear();
        sim.settle();
        sim.wait(std::time::Duration::ZERO);
        sim.host.state().stalled = vec![Queue::Background];
        read_and_replace_the_dentry();
        assert_eq!(sim.host.job_count(), 0);
    });
}

#[test]
fn busy_threads_need_one_reading_of_their_process_and_an_idle_one_needs_its_own() {
    Sim::run(Mode::Passthrough, |sim| {
        let _process = Process::start(sim, "terraform");
        let (fs, pid) = (sim.fs(), *sim.host.state().processes.keys().next_back().unwrap());
        let clients = fs.parts().clients();
        let identify = |thread| clients.identify(blocking(), &*sim.host, ThreadId(thread), 0).unwrap().unwrap();
        let is_known = |thread| {
            let caller = Caller { thread: ThreadId(thread), uid: 0, request: RequestId(0) };
            clients.recall(caller, sim.host.now()).is_some()
        };
        let (first, busy, idle) = (pid, pid + 1, pid + 2);
        let _identified = [first, busy, idle].map(identify);
        sim.host.advance(Duration::from_millis(150));
        assert!(is_known(busy));
        sim.host.advance(Duration::from_millis(150));
        assert!(!is_known(busy), "its process may have become another program");
        identify(first);
        assert!(is_known(busy));
        assert!(!is_known(idle), "its id may be another thread's");
    });
}
