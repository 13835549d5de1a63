//! Regression tests, each reduced to the calls that trigger the failure.

use std::time::Duration;

use libc::{ENOENT, EROFS};

use super::process::{CREATE, Process, READ, RUN};
use super::programs::PROVIDER;
use super::{Mode, Sim};
use crate::fs::host::Queue;

/// The retry after `ESTALE` looks the package's directory up again, which must not still be missing for the caller.
#[test]
fn an_installer_that_found_a_package_missing_can_open_it_later() {
    for flags in [READ, CREATE] {
        Sim::run(Mode::Fallback, |sim| {
            let late = Process::start(sim, "terraform");
            late.call(async |late| late.mkdir_all(PROVIDER.parent()).await).unwrap();
            assert_eq!(late.call(async |late| late.lstat(PROVIDER.path()).await.map(drop)), Err(ENOENT));
            sim.import(PROVIDER);
            Process::start(sim, "terraform").call(async |other| other.scan("").await).unwrap();
            late.call(async move |late| late.open(&PROVIDER.executable(), flags).await.map(drop)).unwrap();
        });
    }
}

#[test]
fn a_package_that_a_copier_has_deleted_and_made_again_is_not_missing() {
    Sim::run(Mode::Passthrough, |sim| {
        sim.import(PROVIDER);
        Process::start(sim, "terraform").call(async |copier| {
            assert_eq!(copier.rmdir(PROVIDER.path()).await, Err(ENOENT));
            assert_eq!(copier.symlink(PROVIDER.path()).await, Err(EROFS));
            copier.mkdir(PROVIDER.path()).await.unwrap();
            copier.sim.kernel.drop_caches();
            copier.lstat(PROVIDER.path()).await.unwrap();
        });
    });
}

/// An exec asks for attributes between its lookup and its open, which must not end its retry.
#[test]
fn a_start_survives_a_restart_at_each_of_its_steps() {
    for rounds in 0..60 {
        Sim::run(Mode::Fallback, |sim| {
            sim.import(PROVIDER);
            let starting = Process::start(sim, "sh").begin(async |sh| sh.open(&PROVIDER.executable(), RUN).await);
            (0..rounds).for_each(|_| sim.round());
            sim.restart();
            assert!(sim.finish(starting).is_ok(), "after {rounds} rounds");
        });
    }
}

/// The kernel may forget an earlier server's lookups of an inode after this server has given that inode out again.
#[test]
fn a_late_forget_takes_no_inode_from_a_retry() {
    for rounds in 0..60 {
        Sim::run(Mode::Fallback, |sim| {
            sim.import(PROVIDER);
            sim.restart();
            let reader = Process::start(sim, "cat");
            let opening = reader.begin(async |reader| reader.open(&PROVIDER.executable(), READ).await);
            sim.until(|| reader.requests().contains(&"open"));
            (0..rounds).for_each(|_| sim.round());
            let (fs, package) = (sim.fs(), sim.store.current().unwrap().packages[PROVIDER.path()].clone());
            let file = crate::fs::path::PublishedFile::find(&package, "terraform-provider-p").unwrap();
            fs.forget(fs.parts().inodes().numbers.of_path(PROVIDER.path()), 9);
            fs.forget(fs.parts().inodes().numbers.of_file(&file), 9);
            sim.wait(Duration::ZERO);
            assert!(sim.finish(opening).is_ok(), "after {rounds} rounds");
        });
    }
}

/// OpenTofu hashes what it finds under its lock, skips the unzip, and hashes it again after unlocking.
#[test]
fn a_package_that_was_found_under_its_lock_stays_for_that_process() {
    Sim::run(Mode::Passthrough, |sim| {
        sim.import(PROVIDER);
        let [locker, reader] = ["tofu"; 2].map(|name| Process::start(sim, name));
        locker.call(async |locker| {
            let lock = locker.open_lock(PROVIDER).await.unwrap();
            locker.lock(&lock, true).await.unwrap();
            locker.read_back(PROVIDER).await.unwrap();
            locker.unlock(&lock).await.unwrap();
        });
        reader.call(async |reader| reader.read_back(PROVIDER).await).unwrap();
        sim.settle();
        sim.remove(PROVIDER);
        sim.collect();
        assert_eq!(locker.call(async |locker| locker.read_back(PROVIDER).await), Ok(()));
        assert_eq!(reader.call(async |reader| reader.read_back(PROVIDER).await), Err(ENOENT));
    });
}

#[test]
fn a_restart_just_after_a_release_leaves_no_backing() {
    Sim::run(Mode::Passthrough, |sim| {
        sim.import(PROVIDER);
        let reader = Process::start(sim, "cat");
        let file = reader.call(async |reader| reader.open(&PROVIDER.executable(), READ).await).unwrap();
        sim.host.state().stalled = vec![Queue::Read];
        reader.call(async |reader| reader.close(file).await).unwrap();
        sim.settle();
        sim.restart();
        assert!(sim.kernel.notices.lock().backings.is_empty());
    });
}

/// The kernel forgets lookups that the last server has counted, while a frozen retry still has the directory.
#[test]
fn a_directory_in_a_retry_outlasts_a_restart_and_a_late_forget() {
    Sim::run(Mode::Fallback, |sim| {
        sim.import(PROVIDER);
        let reader = Process::start(sim, "cat").on_one_thread();
        let reading = reader.begin(async |reader| reader.read_file(&PROVIDER.executable()).await);
        // The retry has gone through the first two directories, and is about to ask for the third.
        sim.until(|| reader.requests().ends_with(&["open", "lookup", "lookup", "lookup"]));
        sim.restart();
        sim.fs().forget(sim.fs().parts().inodes().numbers.of_path("h/n"), 1);
        sim.wait(Duration::from_secs(5));
        assert_eq!(sim.finish(reading), Ok(PROVIDER.bytes()));
    });
}
