//! What survives the death, or the replacement, of a mount's server.

use std::io::ErrorKind::ConnectionAborted;
use std::io::{self, Read};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use libc::EIO;

use crate::support::*;

tests![
    open_files_and_running_programs_outlive_the_server: ALL,
    readers_never_notice_a_kill: ALL,
    an_open_in_its_retry_survives_a_kill: BOTH,
    control_readers_notice_a_new_mount: RACE,
    an_install_that_began_before_the_mount_publishes_nothing: ANY,
    a_crash_loop_ends_in_a_clean_unmount: ALL,
    an_aborted_connection_is_mounted_again: ANY,
    a_reload_changes_the_build_under_a_running_program: ALL,
];

fn open_files_and_running_programs_outlive_the_server() {
    let package = Package::new("demo", "1.0.0", program("")).with("data", 0o644, noise(1, 1 << 20)).import();
    for flags in ["", "--read-only"] {
        mount(flags);
        let mut running = Puppet::run(&package.executable()).unwrap();
        let mut unread = fs::File::open(format!("{}/data", package.directory())).unwrap();
        let listing = fs::read_dir(package.directory()).unwrap();
        kill_server();
        kill_server();
        assert_eq!((listing.map(Result::unwrap).count(), &list()[0]["open"]), (3, &true.into()));
        Puppet::run(&package.executable()).unwrap();
        sh("providerfs gc --max-size 0 --min-idle 0 && providerfs remove acme/demo && providerfs gc --max-size 0").ok();
        kill_server();
        let mut bytes = Vec::new();
        unread.read_to_end(&mut bytes).unwrap();
        assert!(bytes == package.entries[2].2);
        assert_eq!(running.must(&["hash", "/proc/self/exe"]), sha256(&program("")));
        drop((running, unread));
        wait_until("nothing is open", || status()["open_files"] == 0);
        unmount();
        package.clone().import();
    }
}

/// The errors of two threads that scan, read and run while `disturb` is called again and again.
fn errors_beside(disturb: impl Fn() + Sync) -> Vec<String> {
    let package = Package::small("demo", "1.0.0").import();
    mount("");
    let done = AtomicBool::new(false);
    let script = format!("ls -lR {0} && cat {0}/LICENSE && {1}", package.directory(), package.executable());
    let runs = || std::iter::from_fn(|| (!done.load(Ordering::Relaxed)).then(|| sh(&script))).collect::<Vec<_>>();
    let runs: Vec<Run> = thread::scope(|scope| {
        let readers = [scope.spawn(runs), scope.spawn(runs)];
        let disturbed = scope.spawn(|| (0..8).for_each(|_| disturb())).join();
        done.store(true, Ordering::Relaxed);
        disturbed.unwrap();
        readers.into_iter().flat_map(|reader| reader.join().unwrap()).collect()
    });
    assert!(runs.len() >= 2);
    runs.into_iter().filter(|run| run.code != 0).map(|run| run.err).collect()
}

fn readers_never_notice_a_kill() {
    let mut errors = errors_beside(kill_server);
    if harness::kernel() < (6, 9) {
        // There the requests that the server had taken cannot be sent again.
        errors.retain(|error| !error.contains("connection abort"));
    }
    assert_eq!(errors, [""; 0]);
}

/// The kernel retries once after ESTALE, so the next server must know the inode that the retry has found.
fn an_open_in_its_retry_survives_a_kill() {
    let package = Package::small("demo", "1.0.0").import();
    let scan_and_open = || {
        fs::read_dir(package.directory())?;
        fs::symlink_metadata(package.executable())?;
        fs::File::open(package.executable()).map(drop)
    };
    for _ in 0..12 {
        mount("--installer it");
        let done = AtomicBool::new(false);
        let errors = || {
            let outcomes = std::iter::from_fn(|| (!done.load(Ordering::Relaxed)).then(scan_and_open));
            let was_lost = |error: &io::Error| harness::kernel() < (6, 9) && error.kind() == ConnectionAborted;
            outcomes.filter_map(Result::err).filter(|error| !was_lost(error)).collect::<Vec<_>>()
        };
        thread::scope(|scope| {
            // Threads whose ids agree modulo 128 must not share a retry.
            let (chosen, choices) = std::sync::mpsc::channel();
            let candidate = || {
                let chosen = chosen.clone();
                let opener = scope.spawn(move || {
                    let is_chosen = nix::unistd::gettid().as_raw() % 128 == 0;
                    chosen.send(is_chosen).unwrap();
                    if is_chosen { errors() } else { Vec::new() }
                });
                choices.recv().unwrap().then_some(opener)
            };
            let openers: Vec<_> = std::iter::repeat_with(candidate).flatten().take(4).collect();
            let killed = scope.spawn(kill_server).join();
            done.store(true, Ordering::Relaxed);
            killed.unwrap();
            let errors: Vec<_> = openers.into_iter().flat_map(|opener| opener.join().unwrap()).collect();
            assert!(errors.is_empty(), "{errors:?}");
        });
        unmount();
    }
}

fn control_readers_notice_a_new_mount() {
    assert_ne!(errors_beside(|| drop(sh("providerfs unmount --lazy && providerfs mount").ok())), [""; 0]);
}

fn an_install_that_began_before_the_mount_publishes_nothing() {
    let [cut, next] = ["cut", "next"].map(|name| Package::small(name, "1.0.0"));
    let mut installer = Puppet::between_files(&cut);
    // Ages are known to a hundredth of a second.
    sh("sleep 0.1").ok();
    mount("");
    assert_eq!(installer.extract(&cut.executable(), 0o755, &cut.entries[1].2), Err(EIO));
    installer.must(&["list", "cache"]);
    installer.install(&next).unwrap();
    assert_eq!(published(), [next.path()]);
}

fn a_crash_loop_ends_in_a_clean_unmount() {
    Package::small("demo", "1.0.0").import();
    mount("--takeover-timeout 1s");
    let (server, log) = (server_pid(), status()["log"].as_str().unwrap().to_owned());
    write("store/current", "damaged");
    write("store/generations/1.json", "damaged");
    signal(server, Signal::SIGKILL);
    wait_until("the daemons have ended", || processes("providerfs").is_empty());
    assert_eq!((mounts(), sh("ls cache").ok()), (0, String::new()));
    assert_has(&read(log), &["no server has lasted for 1s", "is unmounted", "current is damaged"]);
}

fn an_aborted_connection_is_mounted_again() {
    need_root();
    let package = Package::small("demo", "1.0.0").import();
    mount("");
    let (before, _busy) = (server_pid(), fs::File::open(package.executable()).unwrap());
    assert_ne!(sh("umount --force cache").code, 0);
    wait_until("it serves again", || sh("providerfs status").code == 0);
    assert_eq!((server_pid() != before, mounts(), sh(package.executable()).ok()), (true, 1, "demo 1.0.0".to_owned()));
}

fn a_reload_changes_the_build_under_a_running_program() {
    let package = Package::new("demo", "1.0.0", program("")).import();
    let flag = read_path_flag();
    need_fuse();
    sh(format!("cp bin/providerfs home && home/providerfs mount {flag}")).ok();
    let mut running = Puppet::run(&package.executable()).unwrap();
    let other = Package::small("other", "1.0.0");
    let mut installer = Puppet::between_files(&other);
    sh("cp bin/providerfs home/new && echo new >>home/new && mv home/new home/providerfs").ok();
    sh("providerfs reload").says(&["serves /tmp/cache"]);
    installer.finish(&other);
    sh(format!("cmp /proc/{}/exe home/providerfs", server_pid())).ok();

    sh("cp /bin/false home/new && mv home/new home/providerfs && providerfs reload").fails(&["did not start"]);
    assert_eq!((running.must(&["hash", "/proc/self/exe"]), mounts()), (sha256(&program("")), 1));
}
