//! A live mount of an earlier release, reloaded into this build. `tests/upgrade` builds that release.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use crate::support::*;

tests![
    a_live_mount_of_the_first_release_reloads_into_this_build: ALL,
    so_it_does_under_load: BOTH,
    no_reload_goes_back_to_it: ANY,
];

const FIRST_RELEASE: &str = "/tmp/tools/releases/642a023/providerfs";

const UPGRADE: &str = "cp bin/providerfs home/new && mv home/new home/providerfs && providerfs reload";

fn need_first_release() {
    if !fs::exists(FIRST_RELEASE).unwrap() {
        harness::leave_out("needs a build of the first release: run tests/upgrade");
    }
    need_fuse();
}

fn a_live_mount_of_the_first_release_reloads_into_this_build() {
    need_first_release();
    let _upstream = Upstream::mirror(&[NULL, RANDOM]);
    let package = Package::small("demo", "1.0.0");
    let zip = package.pack_into("zips");
    sh(format!("cp {FIRST_RELEASE} home/providerfs && home/providerfs import {zip}")).ok();
    sh(format!("home/providerfs mount {}", read_path_flag())).ok();
    let apply = paused_apply("project");
    let unread = fs::File::open(format!("{}/LICENSE", package.directory())).unwrap();
    // That release leaves cached dentries for the files that a client has scanned.
    Puppet::named("terraform").scan(&package);

    let (done, old_server) = (AtomicBool::new(false), server_pid());
    let starts = || std::iter::from_fn(|| (!done.load(Ordering::Relaxed)).then(|| sh(package.executable()))).collect();
    let (reload, runs): (Run, Vec<Run>) = thread::scope(|scope| {
        let starter = scope.spawn(starts);
        let reload = sh(UPGRADE);
        done.store(true, Ordering::Relaxed);
        (reload, starter.join().unwrap())
    });
    reload.says(&["serves /tmp/cache"]);
    assert_ne!(server_pid(), old_server);
    sh(format!("cmp /proc/{}/exe bin/providerfs", server_pid())).ok();
    all_pass(runs);

    assert_eq!(std::io::read_to_string(unread).unwrap().as_bytes(), package.entries[0].2);
    Puppet::named("terraform").install(&package).unwrap();
    project("next");
    sh(init_and_plan(terraform(), "next")).ok();
    kill_server();
    write("project/go", "");
    assert_has(&apply.wait().ok(), &["4 added"]);
}

/// That release keeps no install in its journal, and so can fail those that are under way when it makes way.
fn so_it_does_under_load() {
    need_first_release();
    sh(format!("cp {FIRST_RELEASE} home/providerfs && home/providerfs mount {}", read_path_flag())).ok();
    let (loops, mut first_new_run, mut service) = (harness::size("LOOPS", 3, 12), 0, None);
    let runs_begun = || fs::read_dir("p").unwrap().count();
    let runs = cold_runs_beside(loops, || {
        sh(UPGRADE).says(&["serves /tmp/cache"]);
        first_new_run = runs_begun() + loops;
        wait_until("every loop has begun a new run", || runs_begun() >= first_new_run + loops);
        // From here on nothing may fail, although the supervisor is still that release's.
        for _ in 0..5 {
            kill_server();
            sh("providerfs reload && sleep 1").says(&["serves /tmp/cache"]);
        }
        let (old, restarts) = (supervisor_pid(), status()["restarts"].as_u64().unwrap());
        signal(old, Signal::SIGKILL);
        wait_until("this build supervises", || status()["restarts"] == restarts + 1 && supervisor_pid() > 1);
        service = Some(supervisor_pid());
        kill_server();
    });
    sh(format!("cmp /proc/{}/exe bin/providerfs", service.unwrap())).ok();
    let number =
        |run: &Run| run.script.split("/tmp/p/").nth(1).unwrap().split(' ').next().unwrap().parse::<usize>().unwrap();
    let (early, late): (Vec<Run>, Vec<Run>) = runs.into_iter().partition(|run| number(run) < first_new_run);
    let failed: Vec<Run> = early.into_iter().filter(|run| run.code != 0).collect();
    println!(
        "the upgrade itself failed {} runs: {:?}",
        failed.len(),
        failed.iter().map(|run| &run.err).collect::<Vec<_>>()
    );
    assert!(failed.len() <= loops);
    all_pass(late);
    // Whatever it failed passes when it is run again, so nothing partial was published.
    failed.into_iter().for_each(|run| drop(sh(run.script).ok()));
    let hashes: std::collections::HashSet<_> = list().iter().map(|row| row["h1"].to_string()).collect();
    assert_eq!(hashes.len(), 2, "{hashes:?}");
    assert_nothing_leaks();
}

fn no_reload_goes_back_to_it() {
    need_first_release();
    sh("cp bin/providerfs home && home/providerfs mount").ok();
    let server = server_pid();
    sh(format!("cp {FIRST_RELEASE} home/new && mv home/new home/providerfs && providerfs reload"))
        .fails(&["still serves"]);
    assert_eq!(server_pid(), server);
}
