//! What a wrapped `init` leaves in a project when it fails or is killed, and what it keeps others from doing.

use super::{demo, demo_project, indirect_project, provider_says, remarks, stand_in};
use crate::support::*;

tests![
    a_failed_init_leaves_the_very_same_lock_file: MOUNTED_AND_ALONE,
    a_failed_init_leaves_the_locked_providers_installed: MOUNTED_AND_ALONE,
    a_get_that_cannot_tidy_up_says_so_and_the_next_does: ANY,
    a_failed_init_takes_nothing_from_one_that_overlaps: MOUNTED_AND_ALONE,
    the_next_command_finishes_a_killed_init: MOUNTED_AND_ALONE,
    projects_can_share_a_data_directory: MOUNTED_AND_ALONE,
    the_callers_own_lock_is_not_waited_for: MOUNTED_AND_ALONE,
];

fn a_failed_init_leaves_the_very_same_lock_file() {
    need_root();
    let _demo = demo();
    let mac = LockKind::Mac.make(terraform(), "p").unwrap();
    write("p/backend.tf", "terraform {\n  backend \"none\" {}\n}\n");
    sh(format!("chown 1001:1001 p/{LOCK_FILE} && chmod 660 p/{LOCK_FILE}")).ok();
    let look = || sh(format!("ls -A p && stat -c '%u %g %a %i %h %y' p/{LOCK_FILE}")).ok();
    let before = look();
    sh(wrapped(&init(terraform(), "p"))).fails(&["backend"]);
    assert_eq!((look(), read(format!("p/{LOCK_FILE}"))), (before, mac));
}

fn a_failed_init_leaves_the_locked_providers_installed() {
    let _demo = demo();
    LockKind::Full.make(terraform(), "p");
    write("p/backend.tf", "terraform {\n  backend \"http\" {}\n}\n");
    let [bare, wrapped] =
        [format!("unset TF_PLUGIN_CACHE_DIR; {}", init(terraform(), "p")), wrapped(&init(terraform(), "p"))].map(
            |script| {
                sh(format!("rm -rf p/.terraform; umask 002; {script}")).fails(&["address"]);
                (provider_says("p"), sh("stat -c %a p/.terraform p/.terraform/providers/*").ok())
            },
        );
    assert_eq!(bare, wrapped);
}

fn a_get_that_cannot_tidy_up_says_so_and_the_next_does() {
    need_root();
    write("p/main.tf", "");
    stand_in("terraform", terraform(), "cd .terraform/.providerfs-init-* && mkdir busy && mount -t tmpfs none busy");
    sh(wrapped("cd p && terraform get")).says(&["cannot clear", "the next command tries again"]);
    sh("umount p/.terraform/.providerfs-init-*/busy").ok();
    sh(wrapped(&format!("cd p && {} get", terraform()))).ok();
    assert_eq!(sh("find p -name '.providerfs*'").ok(), "");
}

fn a_failed_init_takes_nothing_from_one_that_overlaps() {
    let _demo = demo();
    LockKind::Mac.make(terraform(), "p");
    stand_in("terraform", terraform(), "touch /tmp/started; until [ -e /tmp/go ]; do sleep 0.05; done; exit 1");
    let failing = background(format!("export TF_DATA_DIR=first; {}", wrapped(&init("terraform", "p"))));
    wait_until("the first runs", || fs::exists("started").unwrap());
    sh(wrapped(&init(terraform(), "p"))).says(&["waiting for another init"]);
    write("go", "");
    let _ = failing.wait().exits(1);
    sh(wrapped(&format!("cd p && {} providers", terraform()))).ok();
}

fn the_next_command_finishes_a_killed_init() {
    let (registry, _, release) = demo();
    let bare = bare_lock_file(terraform(), "p");
    stand_in("terraform", terraform(), &format!("/tmp/bin/{} init && kill -9 $PPID", terraform()));
    let kill = |directory: &str| {
        let _ = sh(format!("rm -rf {directory}/.terraform*; {}", wrapped(&init("terraform", directory)))).exits(137);
        assert!(!read(format!("{directory}/{LOCK_FILE}")).contains("zh:"));
    };
    let next = |directory: &str, command: &str| sh(wrapped(&format!("cd {directory} && {} {command}", terraform())));
    indirect_project("q");
    for (directory, command) in [("p", "init"), ("p", "providers"), ("q", "init"), ("q", "providers")] {
        kill(directory);
        next(directory, command).ok();
        assert_eq!(
            (read(format!("{directory}/{LOCK_FILE}")), provider_says(directory)),
            (bare.clone(), "demo 1.0.0".into())
        );
        assert_eq!(sh(format!("find {directory} -name '.providerfs*' -o -lname '*.providerfs*'")).ok(), "");
    }
    // A lock file that has been checked out since is not the killed client's.
    kill("q");
    write(format!("q/{LOCK_FILE}"), format!("# ours\n{bare}"));
    registry.put(&release.download, Reply::status(403));
    next("q", "providers").ok();
    assert_eq!(read(format!("q/{LOCK_FILE}")), format!("# ours\n{bare}"));
    // What fails its check is taken back, as the bare client would never have locked it.
    kill("q");
    assert_has(&next("q", "providers").err, &["has been undone", "403"]);
    assert!(!fs::exists(format!("q/{LOCK_FILE}")).unwrap());
}

fn projects_can_share_a_data_directory() {
    let _demo = demo();
    let directories = ["a", "b", "c"];
    directories.iter().for_each(|directory| demo_project(directory));
    let bare = bare_lock_file(terraform(), "p");
    for _ in 0..16 {
        sh("rm -rf data ?/.terraform*").ok();
        let script = |directory| format!("export TF_DATA_DIR=/tmp/data; {}", wrapped(&init(terraform(), directory)));
        all_pass(in_parallel(3, directories.map(script)));
        assert!(directories.iter().all(|directory| read(format!("{directory}/{LOCK_FILE}")) == bare));
        assert_eq!(sh("ls -A data && data/providers/*/*/*/*/*/terraform-provider-demo").ok(), "providers\ndemo 1.0.0");
    }
}

/// A wrapper that waits says so after two seconds.
fn the_callers_own_lock_is_not_waited_for() {
    let (registry, ..) = demo();
    let run = sh(wrapped(&format!("mkdir p/.terraform && cd p && flock . flock .terraform {} init", terraform())));
    assert_eq!(remarks(&run.exits(0)), "");
    drop(lint(&registry.release_ruleset(b"#!/bin/sh\n".to_vec()), "q"));
    let tflint = format!("TFLINT_PLUGIN_DIR=/tmp/plugins flock /tmp/plugins {} --init", tool("tflint-0.62.1"));
    assert_eq!(remarks(&sh(wrapped(&format!("mkdir plugins && cd q && {tflint}"))).exits(0)), "");
}
