//! A live mount of an earlier release, reloaded into this build. `tests/upgrade` builds that release.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use crate::support::*;

tests![a_live_mount_of_the_first_release_reloads_into_this_build: ALL];

const FIRST_RELEASE: &str = "/tmp/tools/releases/642a023/providerfs";

fn a_live_mount_of_the_first_release_reloads_into_this_build() {
    if !fs::exists(FIRST_RELEASE).unwrap() {
        harness::leave_out("needs a build of the first release: run tests/upgrade");
    }
    need_fuse();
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
        let reload = sh("cp bin/providerfs home/new && mv home/new home/providerfs && providerfs reload");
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
