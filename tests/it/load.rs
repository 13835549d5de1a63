//! A stalled disk, a full pipe, a greedy user and a crowd: nobody else waits or fails.
//!
//! Each stall lasts until the test ends it, so a caller that depended on it would never return.

use std::io::{BufRead, BufReader};
use std::net::TcpStream;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;

use libc::EMFILE;

use crate::support::*;

tests![
    a_reader_holds_up_neither_opentofu_nor_the_probe: ANY,
    a_stalled_write_delays_no_reader_and_no_probe: BOTH,
    a_log_that_nobody_reads_loses_lines_and_counts_them: ANY,
    an_installer_that_waits_for_the_store_dies_when_it_is_killed: ANY,
    a_uid_has_a_limit_of_open_files_and_their_memory_comes_back: ANY,
    many_callers_need_no_descriptors: ANY,
    a_crowd_on_one_file_fails_no_rewrite_and_no_start: BOTH,
    idle_connections_do_not_keep_a_scrape_waiting: ANY,
    an_installer_keeps_what_it_has_just_installed: BOTH,
    inits_pass_while_their_package_is_removed_and_brought_back: BOTH,
];

fn a_stalled_write_delays_no_reader_and_no_probe() {
    let other = Package::small("other", "1.0.0").import();
    let faults = preload_faults();
    need_fuse();
    sh(format!("LD_PRELOAD=/tmp/faults.so providerfs mount {}", read_path_flag())).ok();
    let package = Package::new("demo", "1.0.0", noise(1, 300_000));
    let from = package.unpack_into("sources");
    faults.write_all_at([0, 1, -1].map(i32::to_ne_bytes).as_flattened(), 0).unwrap();
    // More than there are request threads. They share one staging file, so all of them wait for the one write.
    let mut installers: Vec<Puppet> = (0..16).map(|_| Puppet::named("terraform")).collect();
    let calls: Vec<usize> = installers.iter_mut().map(|installer| installer.send_install(&package, &from)).collect();
    wait_until("all are in a write", || {
        let installs = status()["installs"].as_array().unwrap().clone();
        let is_waiting = |install: &serde_json::Value| {
            let threads = fs::read_dir(format!("/proc/{}/task", install["pid"])).unwrap().flatten();
            let call = |thread: fs::DirEntry| fs::read_to_string(thread.path().join("syscall")).unwrap_or_default();
            threads.map(call).any(|call| call.starts_with(&format!("{} ", libc::SYS_write)))
        };
        installs.len() == 16 && installs.iter().all(is_waiting)
    });

    assert_eq!(sh(other.executable()).ok(), "other 1.0.0");
    sh("providerfs status --check --timeout 60s && ls -lR cache && stat -f cache").ok();
    Puppet::named("terraform").install(&other).unwrap();
    drop(installers.pop());
    assert_eq!(published(), [other.path()]);

    faults.write_all_at(&[0; 12], 0).unwrap();
    for (installer, calls) in installers.iter_mut().zip(calls) {
        (0..calls).for_each(|_| drop(installer.receive().unwrap()));
    }
    assert_eq!(tree(&package.directory()), tree(&from));
}

fn a_log_that_nobody_reads_loses_lines_and_counts_them() {
    need_fuse();
    let mut mounting =
        Command::new("providerfs").args(["mount", "--foreground"]).stderr(Stdio::piped()).spawn().unwrap();
    wait_until("it serves", || sh("providerfs status").code == 0);
    let name = format!("cache/{}", "x".repeat(250));
    wait_until("lines are dropped", || {
        assert!((0..200).all(|_| fs::create_dir(&name).is_err()));
        counter("dropped_log_lines") > 0
    });
    Puppet::named("terraform").install(&Package::small("demo", "1.0.0")).unwrap();
    assert_has(&sh("providerfs status").ok(), &["lines of the log, while nothing read it"]);

    let log = BufReader::new(mounting.stderr.take().unwrap());
    let reader =
        thread::spawn(|| log.lines().map(Result::unwrap).filter(|line| line.contains("refused mkdir")).count());
    unmount();
    assert!(mounting.wait().unwrap().success() && reader.join().unwrap() > 0);
}

fn an_installer_that_waits_for_the_store_dies_when_it_is_killed() {
    let package = Package::small("demo", "1.0.0");
    mount("");
    let lock = fs::File::open("store/lock").unwrap();
    lock.lock().unwrap();
    let mut installer = Puppet::named("terraform");
    installer.send_install(&package, &package.unpack_into("sources"));
    let log = status()["log"].as_str().unwrap().to_owned();
    wait_until("it waits for the lock", || read(&log).contains("waiting for another providerfs process"));
    drop(installer);
    assert_eq!(generation(), 0);
    drop(lock);
    wait_until("the publication has gone on", || generation() == 1 && status()["open_files"] == 0);
    unmount();
    assert_nothing_leaks();
}

fn a_uid_has_a_limit_of_open_files_and_their_memory_comes_back() {
    need_root();
    let package = (0..500).fold(Package::small("demo", "1.0.0"), |one, n| one.with(&n.to_string(), 0o644, "")).import();
    mount("--allow-other");
    let pid = server_pid();
    let kib = |field: &str| process_field(pid, field).unwrap().trim_end_matches(" kB").parse::<u64>().unwrap();
    let descriptors = || fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten().map(|entry| entry.path());
    let journal =
        descriptors().find(|path| path.read_link().is_ok_and(|to| to.to_string_lossy().contains("memfd"))).unwrap();
    let (before, journal_kib) = (kib("RssAnon"), || fs::metadata(&journal).unwrap().blocks() / 2);

    // Each may have 1,024 descriptors.
    let mut greedy: Vec<Puppet> = (0..19).map(|_| Puppet::named_as("greedy", 1001)).collect();
    let paths = [package.directory(), package.executable()];
    let opens = (0..19_000).map(|index| greedy[index / 1000].call(&["keep-open", &paths[index % 2]]));
    assert_eq!(opens.enumerate().find(|(_, outcome)| outcome.is_err()), Some((8192, Err(EMFILE))));
    assert_logged(&["uid 1001 has reached its limit of 8192 open files"]);
    sh(as_user(1001, "providerfs status --check")).ok();
    assert_eq!(sh(as_user(1002, &package.executable())).ok(), "demo 1.0.0");
    println!("KiB at the limit: heap {}, journal {}", kib("RssAnon"), journal_kib());
    assert!(kib("VmHWM") < 64 << 10 && journal_kib() > 8 << 10);

    drop(greedy);
    wait_until("the memory is back", || kib("RssAnon") < before + 2048 && journal_kib() < 64);
    assert_eq!(sh(as_user(1001, &package.executable())).ok(), "demo 1.0.0");
}

fn many_callers_need_no_descriptors() {
    need_root();
    need_fuse();
    Package::small("other", "1.0.0").import();
    sh("ulimit -n 256 && providerfs mount --allow-other").ok();
    // Each lists the cache, and then lives on.
    let listers =
        background(as_user(1001, "for n in $(seq 600); do (echo cache/*; exec sleep 600) & done >/tmp/listed; wait"));
    wait_until("all have listed", || fs::read_to_string("listed").is_ok_and(|text| text.matches(HOST).count() == 600));
    Puppet::named("terraform").install(&Package::small("demo", "1.0.0")).unwrap();
    assert!(fs::read_dir(format!("/proc/{}/fd", server_pid())).unwrap().count() < 30);
    signal(listers.pid(), Signal::SIGKILL);
}

fn a_crowd_on_one_file_fails_no_rewrite_and_no_start() {
    let package = Package::new("demo", "1.0.0", fs::read("/bin/dash").unwrap()).import();
    mount("");
    let (path, done) = (package.executable(), AtomicBool::new(false));
    let read = || {
        while !done.load(Ordering::Relaxed) {
            assert_eq!(fs::File::open(&path).unwrap().metadata().unwrap().len(), package.entries[1].2.len() as u64);
        }
    };
    let rewrite_and_start = || {
        let mut installer = Puppet::named("terraform");
        for _ in 0..10 {
            let running = background(format!("{path} -c 'sleep 0.1'"));
            installer.install(&package).unwrap();
            assert_eq!(Puppet::named("cp").call(&["create", &path, "493"]), Err(libc::EROFS));
            running.wait().ok();
        }
    };
    thread::scope(|scope| {
        (0..32).for_each(|_| drop(scope.spawn(read)));
        let outcome = scope.spawn(rewrite_and_start).join();
        done.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });
    assert_eq!(counter("rewrites"), 10);
}

fn idle_connections_do_not_keep_a_scrape_waiting() {
    mount("--metrics :9742");
    // Answered in turn, these would take longer than the test may.
    let idle = (0..400).map(|_| TcpStream::connect("127.0.0.1:9742").unwrap()).collect::<Vec<_>>();
    assert_has(&ask_metrics_port("/metrics"), &["200 OK", "providerfs_dropped_log_lines_total 0"]);
    drop(idle);
}

fn an_installer_keeps_what_it_has_just_installed() {
    let package = Package::small("demo", "1.0.0");
    mount("");
    let mut installer = Puppet::named("terraform");
    installer.install(&package).unwrap();
    sh("providerfs remove acme/demo && providerfs gc --max-size 0 --min-idle 0").ok();
    assert_eq!(Puppet::named("terraform").call(&["lstat", &package.directory()]), Err(libc::ENOENT));
    assert_eq!(installer.must(&["list", "cache"]), HOST);
    installer.read_back(&package).unwrap();
    drop(installer);
    wait_until("its blobs can go", || {
        sh("providerfs gc --max-size 0 --min-idle 0").code == 0 && bytes_in("store/blobs") == 0
    });
}

fn inits_pass_while_their_package_is_removed_and_brought_back() {
    let (upstream, package) = (Upstream::mirror(&[]), Package::small("demo", "1.0.0"));
    upstream.add(&package);
    mount("");
    let (done, removals) = (AtomicBool::new(false), AtomicUsize::new(0));
    let inits = (0..storm_size().max(12)).map(|index| {
        project_of(&format!("p{index}"), &[&package]);
        init([terraform(), tofu()][index % 2], &format!("p{index}"))
    });
    let inits: Vec<String> = inits.collect();
    let runs = thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                removals.fetch_add((sh("providerfs remove acme/demo").code == 0).into(), Ordering::Relaxed);
                // It fails until there is an earlier generation.
                let _ = sh("providerfs rollback");
            }
        });
        let runs = in_parallel(3, inits);
        done.store(true, Ordering::Relaxed);
        runs
    });
    println!("beside {removals:?} removals");
    all_pass(runs);
    assert!(removals.into_inner() > 0);
}

fn a_reader_holds_up_neither_opentofu_nor_the_probe() {
    let lock = format!("{}.lock", Package::small("demo", "1.0.0").import().directory());
    mount("");
    let (mut installer, mut reader) = (Puppet::named("tofu"), Puppet::named("reader"));
    installer.must(&["hold", &lock]);
    reader.must(&["share", &lock]);
    installer.must(&["try-lock"]);

    let held: Vec<fs::File> = std::iter::from_fn(|| fs::File::open("cache/.providerfs-status").ok()).collect();
    sh("providerfs status").fails(&["open too many times"]);
    sh("providerfs status --check").ok();
    drop(held);
    sh("providerfs status").ok();
}
