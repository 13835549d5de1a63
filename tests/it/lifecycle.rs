//! Mounting, unmounting, and what happens in between.

use crate::support::harness::NOBODY;
use crate::support::*;

tests![
    mounting_twice_is_harmless_also_at_the_same_moment: ALL,
    a_second_mount_that_asks_for_more_says_so: ANY,
    the_defaults_are_in_the_home_directory: ANY,
    a_stop_signal_unmounts: ALL,
    the_mount_keeps_nothing_of_its_caller: ANY,
    an_existing_cache_is_imported_once_and_left_alone: ANY,
    unmount_waits_for_a_process_that_is_leaving: ALL,
    unmount_names_who_holds_the_mount: ALL,
    a_killed_server_is_replaced_on_the_same_path: ALL,
    a_dead_mount_is_replaced_by_the_next_mount: ALL,
    a_cloned_namespace_does_not_keep_the_server: ANY,
    a_fixed_generation_never_changes: ANY,
    a_start_that_cannot_work_says_why: ANY,
    a_missing_fuse_device_says_why: ANY,
    a_failed_rootless_start_is_reported_in_full: ANY,
];

fn assert_gone() {
    assert_eq!(mounts(), 0);
    wait_until("the daemons have ended", || processes("providerfs").is_empty());
}

fn mounting_twice_is_harmless_also_at_the_same_moment() {
    need_fuse();
    let package = Package::small("demo", "1.0.0");
    package.unpack_into("cache");
    let script = format!("providerfs mount && providerfs status && {}", package.executable());
    all_pass(in_parallel(8, vec![script; 8]));
    sh("providerfs mount").says(&["already mounted"]);
    assert_eq!((mounts(), processes("providerfs").len(), generation()), (1, 2, 1));
    all_pass(in_parallel(4, vec!["providerfs unmount".to_owned(); 4]));
    assert_gone();
    sh("providerfs unmount").says(&["not mounted"]);
}

fn a_second_mount_that_asks_for_more_says_so() {
    mount("");
    sh("providerfs mount --read-only").fails(&["without --read-only", "providerfs unmount /tmp/cache"]);
    sh("providerfs --store other mount").fails(&["from the store /tmp/store, not /tmp/other"]);
    assert_eq!(mounts(), 1);
}

fn the_defaults_are_in_the_home_directory() {
    need_fuse();
    let report = sh("unset PROVIDERFS_STORE TF_PLUGIN_CACHE_DIR; providerfs mount && providerfs status --json").json();
    assert_eq!(report["mountpoint"], "/tmp/home/.terraform.d/plugin-cache");
    assert_eq!(report["store"], "/tmp/home/.local/share/providerfs");
    assert_has(&read(report["log"].as_str().unwrap()), &["serving generation 0"]);
    sh("PROVIDERFS_STORE= XDG_DATA_HOME=/tmp/data providerfs list && test -e data/providerfs/format").ok();
}

fn a_stop_signal_unmounts() {
    need_fuse();
    let package = Package::small("demo", "1.0.0").import();
    for (stop, busy) in [(Signal::SIGTERM, false), (Signal::SIGINT, true)] {
        let daemon = background("exec providerfs mount --foreground");
        wait_until("it serves", || sh("providerfs status").code == 0);
        let held = busy.then(|| fs::File::open(package.executable()).unwrap());
        signal(daemon.pid(), stop);
        wait_until("it is unmounted", || mounts() == 0);
        drop(held);
        daemon.wait().says(&["serving generation 1", "stopped serving"]);
        assert_gone();
    }
    for pick in [0, 1] {
        mount("");
        signal(processes("providerfs")[pick], Signal::SIGTERM);
        wait_until("it is unmounted", || mounts() == 0);
        assert_gone();
    }
}

fn the_mount_keeps_nothing_of_its_caller() {
    need_fuse();
    sh("mkdir volume && mount -t tmpfs none volume").ok();
    // Each of these would wait for ever on a daemon that held the pipe, the lock or the directory.
    sh("cd volume && flock /tmp/step.lock providerfs mount 3>&1 | cat").ok();
    sh("flock --nonblock step.lock true && umount volume && providerfs status").ok();
}

fn an_existing_cache_is_imported_once_and_left_alone() {
    let (kept, removed) = (Package::small("kept", "1.0.0"), Package::small("removed", "1.0.0"));
    kept.unpack_into("cache");
    removed.unpack_into("cache");
    Package::new("cut", "1.0.0", &program("")[..5000]).unpack_into("cache");
    let linked = Package::small("linked", "1.0.0");
    let link = format!("cache/{}", linked.path());
    sh(format!("mkdir -p $(dirname {link}) && ln -s {} {link}", linked.unpack_into("/tmp/mirror"))).ok();
    sh(format!("ln -s /tmp/gone cache/{HOST}/acme/linked/1.0.0/darwin_arm64")).ok();
    let before = tree("cache");
    need_fuse();
    sh("providerfs mount").says(&["imported 3 packages", "dangling symlink", "is truncated"]);
    assert_eq!(published(), [kept.path(), linked.path(), removed.path()]);
    sh("providerfs remove acme/removed").ok();
    unmount();
    assert_eq!(tree("cache"), before);

    // What a client added while nothing was mounted comes in, and nothing else.
    let later = Package::small("later", "1.0.0");
    later.unpack_into("cache");
    sh("providerfs mount").says(&["imported 1 package "]);
    assert_eq!(published(), [kept.path(), later.path(), linked.path()]);
}

fn unmount_waits_for_a_process_that_is_leaving() {
    let package = Package::new("demo", "1.0.0", program("")).import();
    mount("");
    let running = Puppet::run(&package.executable()).unwrap();
    let mut unmounting = background("providerfs unmount --timeout 2m");
    // Its retries hold up neither reads, nor installs, nor another mount.
    for version in 0..5 {
        Puppet::named("terraform").install(&Package::small("other", &format!("{version}.0.0"))).unwrap();
        sh("providerfs mount beside && providerfs unmount beside").ok();
    }
    assert!(unmounting.is_running() && mounts() == 1);
    drop(running);
    unmounting.wait().ok();
    assert_gone();
}

fn unmount_names_who_holds_the_mount() {
    let package = Package::new("demo", "1.0.0", program("")).import();
    mount("");
    let mut running = Puppet::run(&package.executable()).unwrap();
    let mut reader = Puppet::named("reader");
    reader.must(&["open", &format!("{}/LICENSE", package.directory())]);
    let holders =
        [format!("(pid {}) holds {}", running.pid(), package.executable()), format!("(pid {})", reader.pid())];
    sh("providerfs unmount --timeout 100ms").fails(&["is busy", &holders[0], "reader", &holders[1], "--lazy"]);
    sh("providerfs unmount --lazy").ok();
    assert_eq!(mounts(), 0);
    assert_eq!(running.must(&["hash", "/proc/self/exe"]), sha256(&program("")));
    drop((running, reader));
    assert_gone();
}

fn a_killed_server_is_replaced_on_the_same_path() {
    let package = Package::small("demo", "1.0.0").import();
    mount("");
    for round in 0..3 {
        kill_server();
        assert_eq!((mounts(), sh(package.executable()).ok()), (1, "demo 1.0.0".to_owned()));
        Puppet::named("terraform").install(&Package::small("other", &format!("{round}.0.0"))).unwrap();
    }
    assert_logged(&["the server died"]);
    unmount();
    assert_gone();
}

fn a_dead_mount_is_replaced_by_the_next_mount() {
    let package = Package::small("demo", "1.0.0").import();
    for next in ["mount", "unmount"] {
        mount("");
        sh("stat cache").ok();
        processes("providerfs").into_iter().for_each(|pid| signal(pid, Signal::SIGKILL));
        wait_until("they have died", || processes("providerfs").is_empty());
        sh("providerfs status").fails(&["is dead", "providerfs mount /tmp/cache"]);
        sh(format!("providerfs {next}")).ok();
        assert_eq!((mounts() == 1, fs::exists(package.executable()).unwrap()), (next == "mount", next == "mount"));
        unmount();
    }
}

fn a_cloned_namespace_does_not_keep_the_server() {
    mount("");
    let _clone = background("exec unshare --mount sleep 600");
    wait_until("the namespace is cloned", || !processes("sleep").is_empty());
    unmount();
    assert_gone();
}

fn a_fixed_generation_never_changes() {
    let first = Package::small("first", "1.0.0").import();
    Package::small("second", "1.0.0").import();
    mount("--generation 1");
    sh("providerfs remove acme/first").ok();
    assert_eq!(tree("cache"), tree(first.unpack_into("plain").trim_end_matches(&first.path())));
    assert_eq!(Puppet::named("terraform").install(&first), Err(libc::EROFS));
    sh("providerfs mount --generation 9 other").fails(&["no generation 9", "the current one is 3"]);
}

fn a_start_that_cannot_work_says_why() {
    need_fuse();
    write("file", "");
    write("busy/notes.txt", "mine");
    sh("ln -s cache alias && providerfs --store newer list && echo 'providerfs store format 99' >newer/format").ok();
    for (arguments, parts) in [
        ("--store cache/store mount", ["inside the mount point", "--store"]),
        ("--store alias/store mount", ["inside the mount point", "--store"]),
        ("mount store/cache", ["inside the store", "mount elsewhere"]),
        ("--store newer mount", ["format 99", "upgrade providerfs"]),
        ("--store newer list", ["format 99", "upgrade providerfs"]),
        ("--store busy mount", ["not a providerfs store", "notes.txt"]),
        ("mount file", ["/tmp/file", "give a directory"]),
    ] {
        sh(format!("providerfs {arguments}")).fails(&parts);
        assert_gone();
    }
    assert_eq!(sh("ls busy").ok(), "notes.txt");
}

fn a_missing_fuse_device_says_why() {
    sh("mount -t tmpfs none /dev; providerfs mount").fails(&["/dev/fuse", "modprobe fuse", "--device /dev/fuse"]);
}

fn a_failed_rootless_start_is_reported_in_full() {
    need_root();
    harness::open_fuse_to_everybody();
    sh("mkdir roots && touch empty && { ! test -e /etc/fuse.conf || mount --bind empty /etc/fuse.conf; }").ok();
    let attempt = |script| sh(as_user(NOBODY, script));
    attempt("providerfs mount --allow-other").fails(&["user_allow_other", "/etc/fuse.conf"]);
    attempt("providerfs mount roots").fails(&["/tmp/roots", "a directory that you own"]);
    attempt("PATH=/tmp/bin FUSERMOUNT_PATH=/missing providerfs mount").fails(&["fusermount3", "fuse3 package"]);
    assert_gone();
}
