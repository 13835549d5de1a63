//! Installs that go on through kills and reloads, and starts that fail without costing the mount.

use std::net::TcpListener;
use std::thread;
use std::time::Duration;

use libc::EIO;

use crate::support::harness::{setting, size};
use crate::support::*;

tests![
    real_clients_never_notice_kills_and_reloads: BOTH,
    nor_reloads_alone_on_any_kernel: BOTH,
    an_install_goes_on_after_a_restart_at_each_call: ALL,
    a_write_that_the_server_takes_as_it_is_killed_is_sent_again: ANY,
    an_install_whose_staging_is_lost_publishes_nothing: ANY,
    nothing_is_collected_between_two_servers: BOTH,
    a_damaged_current_costs_no_mount: ANY,
    nor_does_a_metrics_port_that_is_taken: ANY,
    nor_does_a_journal_that_only_the_installed_build_can_read: ANY,
    a_server_that_hangs_is_replaced: ANY,
    so_is_a_supervisor_that_dies: ALL,
    an_unmount_never_leaves_part_of_a_package_to_adopt: ALL,
    a_strangers_lock_holds_up_no_mount: ANY,
];

/// Every package is whole, and the server and the store hold nothing for the clients that have gone.
fn assert_whole_and_idle() {
    let sizes = [fs::metadata(NULL.executable()).unwrap().len(), 1 << 20];
    let files = sh("find cache -type f -name '*-*' -printf '%s\\n'").ok();
    assert!(files.lines().all(|size| sizes.contains(&size.parse().unwrap())), "{files}");
    assert_eq!(files.lines().count(), published().len());
    let hashes: std::collections::HashSet<_> = list().iter().map(|row| row["h1"].to_string()).collect();
    assert_eq!(hashes.len(), 2, "{hashes:?}");
    wait_until("nothing is held", || status()["open_files"] == 0 && bytes_in("store/staging") == 0);
    assert_eq!((status()["installs"].as_array().unwrap().len(), counter("refusals")), (0, 0));
    assert!(list().iter().all(|row| row["open"] == false));
    assert_nothing_leaks();
}

fn disturb_real_clients(kills: usize, reloads: usize) {
    mount("");
    let (mut random, mut most) = (fastrand::Rng::with_seed(setting("SEED", 1) as u64), 0f64);
    let mut is_kill = [vec![true; kills], vec![false; reloads]].concat();
    random.shuffle(&mut is_kill);
    let mut hits = 0;
    let runs = cold_runs_beside(size("LOOPS", 3, 12), || {
        for (round, is_kill) in is_kill.into_iter().enumerate() {
            // Every eighth server lives for over a second, or this would be a crash loop.
            thread::sleep(Duration::from_millis(if round % 8 == 0 { 1100 } else { random.u64(..300) }));
            hits += usize::from(!status()["installs"].as_array().unwrap().is_empty());
            most = most.max(peak_resident_mib());
            if is_kill { kill_server() } else { sh("providerfs reload").says(&["serves /tmp/cache"]) }
        }
    });
    println!(
        "{kills} kills and {reloads} reloads, {hits} of them during an install; a server had {most:.0} MiB at most"
    );
    all_pass(runs);
    assert_eq!(status()["restarts"], kills + reloads);
    assert_whole_and_idle();
}

fn real_clients_never_notice_kills_and_reloads() {
    if harness::kernel() < (6, 9) {
        harness::leave_out("needs Linux 6.9, which sends a dead server's requests again");
    }
    disturb_real_clients(size("SERVER_KILLS", 16, 200), size("RELOADS", 4, 50));
}

fn nor_reloads_alone_on_any_kernel() {
    disturb_real_clients(0, size("RELOADS", 4, 50));
}

fn an_install_goes_on_after_a_restart_at_each_call() {
    let package = Package::new("demo", "1.0.0", noise(1, 100_000));
    let from = package.unpack_into("/tmp/plain");
    mount("");
    // The first round is a first install, and the second a rewrite.
    for _ in 0..2 {
        let (mut installer, mut restarts) = (Puppet::named("tofu"), 0);
        let mut step = |call: &[&str]| {
            restarts += 1;
            if restarts % 3 == 0 {
                sh("providerfs reload").says(&["serves"])
            } else {
                kill_server()
            }
            sh("providerfs gc").ok();
            installer.must(call)
        };
        step(&["mkdirs", package.directory().rsplit_once('/').unwrap().0]);
        step(&["hold", &format!("{}.lock", package.directory())]);
        step(&["lock"]);
        step(&["mkdirs", &package.directory()]);
        for (name, mode, _) in &package.entries {
            let (path, mode) = (format!("{}/{name}", package.directory()), mode.to_string());
            for call in [
                &["create", &path, &mode][..],
                &["write-from", &format!("{from}/{name}")],
                &["chmod", &path, &mode],
                &["close"],
            ] {
                step(call);
            }
        }
        step(&["unlock"]);
        for (name, _, bytes) in &package.entries {
            assert_eq!(step(&["hash", &format!("{}/{name}", package.directory())]), sha256(bytes));
        }
        assert_eq!((tree(&package.directory()), generation()), (tree(&from), 1));
    }
    assert_nothing_leaks();
}

/// A real-time process keeps the server from its core, so the kill finds a thread that the write has woken but that has not run.
fn a_write_that_the_server_takes_as_it_is_killed_is_sent_again() {
    need_root();
    if harness::kernel() < (6, 9) {
        harness::leave_out("needs Linux 6.9, which sends a dead server's requests again");
    }
    let package = Package::new("demo", "1.0.0", noise(1, 128 << 10));
    write("bytes", &package.entries[1].2);
    mount("");
    let (mut installer, server) = (Puppet::between_files(&package), server_pid());
    installer.must(&["create", &package.executable(), "493"]);
    let core = sh("taskset -cp $$ | grep -o '[0-9]*$'").ok();
    sh(format!("taskset -acp {} {server}", core.trim())).ok();
    let spin = "touch busy; end=$((${EPOCHREALTIME/./} + 300000)); while ((${EPOCHREALTIME/./} < end)); do :; done";
    thread::scope(|scope| {
        scope.spawn(|| sh(format!("chrt -f 1 taskset -c {} bash -c '{spin}; kill -9 {server}'", core.trim())).ok());
        wait_until("the server's core is taken", || fs::exists("busy").unwrap());
        installer.must(&["write-from", "/tmp/bytes"]);
    });
    installer.must(&["close"]);
    assert_eq!(installer.must(&["hash", &package.executable()]), sha256(&package.entries[1].2));
}

fn an_install_whose_staging_is_lost_publishes_nothing() {
    let [cut, next] = ["cut", "next"].map(|name| Package::small(name, "1.0.0"));
    mount("");
    let mut installer = Puppet::between_files(&cut);
    sh("rm -r store/staging/*").ok();
    kill_server();
    kill_server();
    assert!(matches!(installer.extract(&cut.executable(), 0o755, &cut.entries[1].2), Err(EIO)));
    assert_logged(&["refused install", "cannot take over"]);
    installer.install(&next).unwrap();
    Puppet::named("terraform").install(&cut).unwrap();
    assert_eq!(tree(&cut.directory()), tree(&cut.unpack_into("plain")));
    assert_nothing_leaks();
}

fn nothing_is_collected_between_two_servers() {
    let package = Package::new("demo", "1.0.0", noise(1, 100_000)).import();
    let other = Package::small("other", "1.0.0");
    mount("");
    let (unread, mut installer) = (fs::File::open(package.executable()).unwrap(), Puppet::between_files(&other));
    sh("providerfs remove demo").ok();
    let (server, supervisor) = (server_pid(), supervisor_pid());
    stop(supervisor);
    signal(server, Signal::SIGKILL);
    wait_until("it has died", || !is_alive(server));
    sh("providerfs gc --max-size 0 --min-idle 0 --keep-generations 1").ok();
    assert!(fs::exists(format!("store/blobs/{}", sha256(&package.entries[1].2))).unwrap());
    signal(supervisor, Signal::SIGCONT);
    let mut bytes = Vec::new();
    std::io::Read::read_to_end(&mut &unread, &mut bytes).unwrap();
    assert!(bytes == package.entries[1].2);
    installer.finish(&other);

    // The new server lets go of what the old one held.
    drop((unread, installer));
    wait_until("all is collected", || {
        sh("providerfs gc --max-size 0 --min-idle 0").code == 0 && bytes_in("store/blobs") == 0
    });
}

fn a_damaged_current_costs_no_mount() {
    let package = Package::small("demo", "1.0.0").import();
    mount("");
    write("store/current", "damaged");
    sh("providerfs reload").says(&["serves /tmp/cache"]);
    kill_server();
    assert_eq!(sh(package.executable()).ok(), "demo 1.0.0");
    assert_logged(&["still serving generation 1", "verify --repair"]);

    // With nothing that a new server could load, the old one goes on.
    let server = server_pid();
    write("store/generations/1.json", "damaged");
    sh("providerfs reload").fails(&["did not start", "still serves /tmp/cache", "is damaged"]);
    assert_eq!((server_pid(), sh(package.executable()).ok()), (server, "demo 1.0.0".to_owned()));
}

fn nor_does_a_metrics_port_that_is_taken() {
    mount("--metrics 127.0.0.1:9742");
    sh("providerfs reload").ok();
    let (server, supervisor, log) = (server_pid(), supervisor_pid(), status()["log"].as_str().unwrap().to_owned());
    stop(supervisor);
    signal(server, Signal::SIGKILL);
    let mut squatter = None;
    wait_until("the port is free", || squatter.insert(TcpListener::bind("127.0.0.1:9742")).is_ok());
    signal(supervisor, Signal::SIGCONT);
    Puppet::named("terraform").install(&Package::small("demo", "1.0.0")).unwrap();
    wait_until("it has warned", || read(&log).contains("cannot serve metrics"));
    drop(squatter);
    wait_until("it has the port", || std::net::TcpStream::connect("127.0.0.1:9742").is_ok());
    assert_has(&ask_metrics_port("/metrics"), &["providerfs_restarts_total 2"]);
}

fn nor_does_a_journal_that_only_the_installed_build_can_read() {
    let package = Package::small("demo", "1.0.0").import();
    need_fuse();
    sh("cp bin/providerfs home && home/providerfs mount --takeover-timeout 20s").ok();
    let journal = sh(format!("find /proc/{}/fd -lname '/memfd:*' -print -quit", supervisor_pid())).ok();
    let journal = journal.trim();
    let before_version = r#"{"server":{"version":"#;
    let position = read(journal).find(before_version).unwrap() + before_version.len();
    let set_version = |digit| format!("printf {digit} | dd of={journal} bs=1 seek={position} conv=notrunc status=none");
    // This script stands for a later build, whose first start fails.
    let start = format!("{} && exec /tmp/bin/providerfs \"$@\"", set_version(3));
    write("home/later", format!("#!/bin/sh\nmkdir /tmp/tried 2>/dev/null && exit 1\n{start}\n"));
    sh(format!("chmod +x home/later && mv home/later home/providerfs && {}", set_version(9))).ok();
    kill_server();
    assert_eq!(sh(package.executable()).ok(), "demo 1.0.0");
    assert_logged(&["journal has version 9", "did not start serving"]);
}

fn a_server_that_hangs_is_replaced() {
    let package = Package::small("demo", "1.0.0");
    mount("");
    let mut installer = Puppet::between_files(&package);
    stop(server_pid());
    installer.finish(&package);
    assert_logged(&["has not been heard from for 15 seconds"]);
    assert_eq!((published(), processes("providerfs").len()), (vec![package.path()], 2));
}

fn so_is_a_supervisor_that_dies() {
    let package = Package::small("demo", "1.0.0");
    Package::small("original", "1.0.0").unpack_into("cache");
    mount("");
    let mut installer = Puppet::between_files(&package);
    for round in 1..=2 {
        signal(supervisor_pid(), Signal::SIGKILL);
        wait_until("both are new", || {
            let run = sh("providerfs status --json");
            run.code == 0 && run.json()["restarts"] == round && processes("providerfs").len() == 2
        });
    }
    kill_server();
    sh("providerfs reload").ok();
    installer.finish(&package);
    assert_has(&sh("providerfs originals").ok(), &["in 1 original"]);
    assert_logged(&["the supervisor has died", "took over the mount"]);
    unmount();
    wait_until("the daemons have ended", || processes("providerfs").is_empty());
}

fn an_unmount_never_leaves_part_of_a_package_to_adopt() {
    let between_servers = || {
        let (server, supervisor) = (server_pid(), supervisor_pid());
        stop(supervisor);
        signal(server, Signal::SIGKILL);
        signal(supervisor, Signal::SIGTERM);
        signal(supervisor, Signal::SIGCONT);
    };
    let stops: [fn(); 4] = [
        between_servers,
        || drop(sh("providerfs unmount --lazy").ok()),
        || signal(supervisor_pid(), Signal::SIGTERM),
        || drop(sh("fusermount3 -u cache").ok()),
    ];
    for (index, stop) in stops.into_iter().enumerate() {
        let package = Package::small("demo", &format!("{index}.0.0"));
        mount("");
        let mut installer = Puppet::between_files(&package);
        sh("providerfs unmount --timeout 100ms")
            .fails(&["is busy", &format!("(pid {}) is installing {}", installer.pid(), package.path())]);
        stop();
        wait_until("the mount has gone", || processes("providerfs").is_empty());
        installer.extract(&package.executable(), 0o755, &package.entries[1].2).unwrap();
        for _ in 0..2 {
            sh("providerfs mount").says(&["not importing", "in the middle of its install", "run `init` again"]);
            assert!(!published().contains(&package.path()));
            unmount();
        }
        // A client that has installed it underneath has made it whole.
        Puppet::named("terraform").install(&package).unwrap();
        sh("providerfs mount && providerfs unmount").says(&["imported 1 package"]);
    }
}

fn a_strangers_lock_holds_up_no_mount() {
    need_root();
    need_fuse();
    for (kind, uid) in [("--shared", 1001), ("--exclusive", 1001), ("--exclusive", 0)] {
        let holder = background(as_user(uid, &format!("exec flock --no-fork {kind} /tmp sleep 600")));
        wait_until("it has the lock", || sh("flock --nonblock /tmp true").code != 0);
        all_pass(in_parallel(4, vec!["providerfs mount".to_owned(); 4]));
        assert_eq!(mounts(), 1);
        unmount();
        signal(holder.pid(), Signal::SIGKILL);
        drop(holder.wait());
    }
}
