//! `ps`, probes, metrics, JSON logs and the generated manuals.

use std::net::TcpStream;

use serde_json::Value;

use crate::support::*;

tests![
    ps_finds_the_orphan_and_kills_no_other: BOTH,
    ps_sees_into_other_mount_namespaces: ANY,
    a_probe_fails_on_a_hung_or_dead_mount: ANY,
    metrics_count_and_escape: ANY,
    the_log_can_be_json: ANY,
    the_help_of_run_has_the_mounts_flags_apart: ANY,
    completions_and_manuals_cover_every_command: ANY,
];

fn ps(flags: &str) -> Vec<Value> {
    sh(format!("providerfs ps --json {flags}")).json().as_array().unwrap().clone()
}

fn ps_finds_the_orphan_and_kills_no_other() {
    let _upstream = Upstream::mirror(&[NULL, RANDOM]);
    let package = Package::new("demo", "1.0.0", program("")).import();
    mount("");
    let orphan = orphaned_provider("killed");
    let apply = paused_apply("alive");
    // One that was started by hand and left, and one that only reads.
    sh(format!("exec >/dev/null 2>&1; sleep 600 | {} --puppet | cat &", package.executable())).ok();
    let mut reader = Puppet::named("reader");
    reader.must(&["open", &package.executable()]);
    wait_until("all four are there", || ps("").len() == 4);
    let [found] = &ps("--orphans")[..] else { panic!("{:?}", ps("")) };
    assert_eq!((&found["pid"], &found["path"], &found["user"]), (&orphan.into(), &NULL.path().into(), &"root".into()));
    assert_has(
        &sh("providerfs ps").ok(),
        &["hashicorp/null@3.3.0", "orphan: its client is gone", "s running", "s open"],
    );
    assert_eq!(sh("providerfs --store other ps").ok(), "");
    assert_eq!(sh("providerfs ps --kill").code, 2);

    sh("providerfs ps --orphans --kill").says(&[&format!("ended pid {orphan}")]);
    assert_eq!((is_alive(orphan), ps("").len()), (false, 3));
    write("alive/go", "");
    assert_has(&apply.wait().ok(), &["4 added"]);
}

fn ps_sees_into_other_mount_namespaces() {
    let package = Package::small("demo", "1.0.0").import();
    mount("");
    let inside = format!(
        "mount --bind cache/{HOST} home && umount -l cache && exec sleep 600 <home/acme/demo/1.0.0/{PLATFORM}/LICENSE"
    );
    let holder = background(format!("exec unshare --mount sh -c '{inside}'"));
    wait_until("it is found", || ps("").len() == 1);
    assert_eq!((&ps("")[0]["pid"], &ps("")[0]["path"]), (&holder.pid().into(), &package.path().into()));
}

fn a_probe_fails_on_a_hung_or_dead_mount() {
    let probe = || sh("providerfs status --check --timeout 2s");
    probe().fails(&["not mounted"]);
    mount("");
    let passed = probe().exits(0);
    assert_eq!(passed.out + &passed.err, "");
    let daemons = processes("providerfs");
    daemons.iter().for_each(|pid| stop(*pid));
    probe().fails(&["does not answer"]);
    daemons.iter().for_each(|pid| signal(*pid, Signal::SIGKILL));
    wait_until("they have died", || processes("providerfs").is_empty());
    probe().fails(&["is dead"]);
}

fn metrics_count_and_escape() {
    need_fuse();
    sh("mkdir 'a\"b\nc' && ln -s a?b?c cache").ok();
    mount("--metrics :9742");
    Puppet::named("terraform").install(&Package::small("demo", "1.0.0")).unwrap();
    sh("mkdir cache/x").fails(&[]);
    let _silent = TcpStream::connect("127.0.0.1:9742").unwrap();
    let reply = ask_metrics_port("/metrics");
    let series = ["providerfs_published_total 1 ", "providerfs_refusals_total 1 ", "providerfs_store_bytes 38 "];
    assert_has(&reply, &series);
    assert_has(&reply, &["200 OK", "# TYPE providerfs_opens_total counter", r#"mountpoint="/tmp/a\"b\\nc""#]);
    let mut samples = reply.split_once("\r\n\r\n").unwrap().1.lines().filter(|line| !line.starts_with('#'));
    assert!(
        samples.all(|line| line.starts_with("providerfs_") && line.rsplit(' ').next().unwrap().parse::<u64>().is_ok())
    );
    assert_has(&ask_metrics_port("/"), &["404"]);
    sh("providerfs mount other --metrics 127.0.0.1:9742").fails(&["cannot serve metrics", "another address"]);
}

fn the_log_can_be_json() {
    mount("--log-format json");
    sh("mkdir 'cache/a\"\nb'").fails(&[]);
    let log = read(status()["log"].as_str().unwrap());
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!((&lines[0]["level"], &lines[1]["level"]), (&"info".into(), &"warn".into()));
    assert_eq!(
        (&lines[1]["path"], &lines[1]["program"], &lines[1]["uid"]),
        (&"a\"\nb".into(), &"mkdir".into(), &0.into())
    );
    let said = sh("PROVIDERFS_LOG_FORMAT=json providerfs remove a/b").exits(1).err;
    assert_eq!(serde_json::from_str::<Value>(&said).unwrap()["level"], "error");
}

fn the_help_of_run_has_the_mounts_flags_apart() {
    let help = sh("providerfs run -h").ok();
    let (own, mounts) = help.split_once("\nMount options:\n").unwrap();
    for flag in ["--dir ", "--no-mount ", "--prefetch "] {
        assert!(own.contains(flag) && !mounts.contains(flag), "{flag}");
    }
    for flag in ["--max-size <", "--allow-install <", "--metrics <"] {
        assert!(mounts.contains(flag) && !own.contains(flag), "{flag}");
    }
}

fn completions_and_manuals_cover_every_command() {
    sh("providerfs man pages && providerfs completions bash >bash && bash -n bash").ok();
    let help = sh("providerfs --help").ok();
    let listed = help.split("\nOptions:\n").next().unwrap().lines();
    let commands: Vec<&str> =
        listed.filter_map(|line| line.strip_prefix("  ")?.split(' ').next()).filter(|name| !name.is_empty()).collect();
    assert!(commands.len() > 20 && commands[0] == "run");
    let scripts = ["bash", "zsh", "fish"].map(|shell| sh(format!("providerfs completions {shell}")).ok());
    for command in commands {
        assert_has(&read(format!("pages/providerfs-{command}.1")), &["SYNOPSIS"]);
        assert!(scripts.iter().all(|script| script.contains(command)));
        assert!(
            read("source/docs/commands.md").lines().any(|line| line.starts_with("## ") && line.contains(command)),
            "{command}"
        );
    }
}
