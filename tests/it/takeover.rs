//! Handing a mount's connection to other processes. `tests/deploy` does the same under systemd and a kubelet.

use crate::support::*;

tests![
    a_foreground_mount_takes_over_a_live_one: ALL,
    a_takeover_that_cannot_work_changes_nothing: ANY,
    a_held_mount_outlives_both_of_its_processes: ALL,
    clients_fail_when_nobody_takes_over: ANY,
    a_holder_that_stops_leaves_only_a_live_mount: ANY,
    other_lasting_flags_need_a_new_mount: ANY,
    only_the_owner_gets_the_connection: ANY,
    a_rolling_mount_stands_by_and_the_last_process_unmounts: ANY,
    a_rolling_mount_waits_for_one_that_it_cannot_take_over: ANY,
    a_rolling_mount_is_ready_only_when_its_own_server_serves: ANY,
    two_holders_do_not_keep_clients_waiting_for_ever: ANY,
];

fn foreground(flags: &str) -> Background {
    let mounting = background(format!("exec providerfs mount --foreground {} {flags}", read_path_flag()));
    wait_until("its server serves", || sh("providerfs status").code == 0 && supervisor_pid() == mounting.pid());
    mounting
}

fn hold(flags: &str) -> Background {
    let holder = background(format!("exec providerfs hold {flags}"));
    let offer = format!("ls store/mounts/{}-*.holder", holder.pid());
    wait_until("it has the connection", || sh(&offer).code == 0);
    holder
}

fn a_foreground_mount_takes_over_a_live_one() {
    let (running, new) = (Package::new("demo", "1.0.0", program("")).import(), Package::small("new", "1.0.0"));
    mount("");
    let (mut running, mut installer) = (Puppet::run(&running.executable()).unwrap(), Puppet::between_files(&new));
    let first = foreground("--max-size 5G");
    let second = foreground("");
    first.wait().says(&["took over the mount", "another supervisor has taken over"]);
    installer.finish(&new);
    assert_eq!(running.must(&["hash", "/proc/self/exe"]), sha256(&program("")));
    wait_until("only they are left", || processes("providerfs").len() == 2);
    assert_eq!((mounts(), &status()["restarts"]), (1, &2.into()));
    drop(running);
    signal(second.pid(), Signal::SIGTERM);
    second.wait().ok();
    assert_eq!(mounts(), 0);
}

fn a_takeover_that_cannot_work_changes_nothing() {
    Package::small("demo", "1.0.0").import();
    mount("");
    let server = server_pid();
    sh("providerfs mount --foreground --read-only").fails(&["already mounted without --read-only"]);
    sh("providerfs --store other mount --foreground").fails(&["already mounted from the store /tmp/store"]);
    sh("unshare --pid --fork --mount-proc providerfs mount --foreground").says(&["already mounted"]);
    write("store/generations/1.json", "damaged");
    sh("providerfs mount --foreground").fails(&["is damaged"]);
    assert_eq!((server_pid(), mounts()), (server, 1));
}

fn a_held_mount_outlives_both_of_its_processes() {
    let (package, new) = (Package::new("demo", "1.0.0", program("")).import(), Package::small("new", "1.0.0"));
    mount("");
    let _holder = hold("");
    let (mut running, mut installer) = (Puppet::run(&package.executable()).unwrap(), Puppet::between_files(&new));
    let script = format!("providerfs mount {}", read_path_flag());
    for end in
        [kill_supervisor_and_server as fn(), || signal(supervisor_pid(), Signal::SIGUSR2), kill_supervisor_and_server]
    {
        end();
        wait_until("only the holder is left", || processes("providerfs").len() == 1);
        let mut waiting = background(format!("cat {}/LICENSE", package.directory()));
        sh("providerfs gc --max-size 0 --min-idle 0").says(&["is open or running"]);
        assert!(waiting.is_running());
        sh(&script).says(&["mounted /tmp/cache"]);
        assert_eq!(waiting.wait().exits(0).out.as_bytes(), package.entries[0].2);
    }
    installer.finish(&new);
    assert_eq!((running.must(&["hash", "/proc/self/exe"]), mounts()), (sha256(&program("")), 1));
    // A mount that is well is left as it is.
    sh(&script).says(&["already mounted"]);
}

fn clients_fail_when_nobody_takes_over() {
    let package = Package::small("demo", "1.0.0").import();
    mount("");
    let holder = hold("--takeover-timeout 1s");
    kill_supervisor_and_server();
    sh(format!("cat {}", package.executable())).fails(&["onnect"]);
    sh("providerfs status").fails(&["is dead"]);
    mount("");
    wait_until("it holds the new mount", || sh("ls store/mounts/*.holder").code == 0);
    signal(holder.pid(), Signal::SIGTERM);
    holder.wait().says(&["nobody has taken over /tmp/cache in 1s", "providerfs mount"]);
}

fn a_holder_that_stops_leaves_only_a_live_mount() {
    for (timeout, is_killed) in [("1h", false), ("1h", true), ("0s", true)] {
        mount("");
        let holder = hold(&format!("--takeover-timeout {timeout}"));
        is_killed.then(kill_supervisor_and_server);
        wait_until("it has given up, if it is to", || timeout != "0s" || sh("ls store/mounts/*.holder").code != 0);
        signal(holder.pid(), Signal::SIGTERM);
        holder.wait().ok();
        assert_eq!(mounts(), usize::from(!is_killed), "{timeout}");
        unmount();
    }
}

fn other_lasting_flags_need_a_new_mount() {
    let package = Package::small("demo", "1.0.0").import();
    mount("");
    let _holder = hold("");
    kill_supervisor_and_server();
    sh("providerfs mount --read-only").fails(&["is waiting for a server", "cannot change", "unmount --lazy"]);
    let new = background("exec providerfs mount --foreground --read-only");
    wait_until("it serves", || sh("providerfs status --timeout 100ms").code == 0);
    assert_eq!((mounts(), &status()["read_only"], sh(package.executable()).code), (1, &true.into(), 0));
    unmount();
    new.wait().says(&["making a new mount in place of the one that was held"]);
}

fn only_the_owner_gets_the_connection() {
    need_root();
    harness::open_fuse_to_everybody();
    mount("--allow-other");
    let server = server_pid();
    // Even a store whose modes have been opened up gives nothing away.
    sh("chmod -R a+rwX store").ok();
    let ask = |request: &str, uid: u32| {
        let device = sh("mountpoint --fs-devno cache").ok();
        let mut puppet = Puppet::named_as("asker", uid);
        puppet.must(&["ask", &sh("ls store/mounts/*.supervisor").ok(), &format!("{request} {device}")])
    };
    assert_eq!([ask("take", 1001), ask("reload", 1001), ask("take", 0)], ["0", "0", "1"]);
    assert_eq!(server_pid(), server);
}

fn a_rolling_mount_stands_by_and_the_last_process_unmounts() {
    let new = Package::small("new", "1.0.0");
    let end = |process: Background| {
        signal(process.pid(), Signal::SIGTERM);
        process.wait().ok();
    };
    let (mut old, mut installer) = (foreground("--rolling"), Puppet::between_files(&new));
    let failing = foreground("--rolling");
    sh("providerfs reload").ok();
    assert!(old.is_running());
    stop(failing.pid());
    [server_pid(), failing.pid()].into_iter().for_each(|pid| signal(pid, Signal::SIGKILL));
    wait_until("the old one serves again", || sh("providerfs status").code == 0 && supervisor_pid() == old.pid());
    let next = foreground("--rolling");
    end(old);
    let holder = hold("");
    end(next);
    let last = foreground("--rolling");
    installer.finish(&new);
    drop(installer);

    [last.pid(), holder.pid()].into_iter().for_each(|pid| signal(pid, Signal::SIGTERM));
    let _ = (last.wait().ok(), holder.wait().ok());
    assert_eq!(mounts(), 0);
    end(foreground("--rolling"));
    assert_eq!(mounts(), 0);

    // A standby does not go on with a mount that has been detached, although that is still in use.
    let (standby, plain) = (foreground("--rolling"), foreground(""));
    let _in_use = fs::File::open("cache").unwrap();
    end(plain);
    standby.wait().ok();
}

fn a_rolling_mount_is_ready_only_when_its_own_server_serves() {
    let (_old, is_ready) = (foreground("--rolling"), || std::net::TcpStream::connect("127.0.0.1:9743").is_ok());
    let server = server_pid();
    stop(server);
    let new = background("exec providerfs mount --foreground --rolling --ready-port 9743");
    wait_until("its server waits for the turn", || processes("providerfs").len() == 4);
    assert!(!is_ready());
    signal(server, Signal::SIGCONT);
    wait_until("it is ready", is_ready);
    assert_eq!(supervisor_pid(), new.pid());
}

fn a_rolling_mount_waits_for_one_that_it_cannot_take_over() {
    let (old, _holder) = (foreground("--rolling"), hold(""));
    let new = background("exec providerfs mount --foreground --rolling --ready-port 9743 --read-only 2>log");
    wait_until("it is ready", || std::net::TcpStream::connect("127.0.0.1:9743").is_ok());
    wait_until("it says why it waits", || read("log").contains("waiting for the mount"));
    assert_eq!(supervisor_pid(), old.pid());
    signal(old.pid(), Signal::SIGTERM);
    old.wait().ok();
    wait_until("it has mounted", || read("log").contains("serving generation"));
    wait_until("it serves", || sh("providerfs status").code == 0);
    assert_eq!((supervisor_pid(), mounts(), &status()["read_only"]), (new.pid(), 1, &true.into()));
}

fn two_holders_do_not_keep_clients_waiting_for_ever() {
    let package = Package::small("demo", "1.0.0").import();
    mount("");
    let _holders = (hold("--takeover-timeout 1s"), hold("--takeover-timeout 2s"));
    kill_supervisor_and_server();
    sh(format!("cat {}", package.executable())).fails(&["onnect"]);
}
