//! providerfs leaves nothing in its user's way.

use crate::support::*;

tests![
    a_checkout_that_holds_the_cache_can_be_cleaned: MOUNTED_AND_ALONE,
    a_projects_own_tflint_plugins_are_found: MOUNTED_AND_ALONE,
    env_works_before_the_first_mount: MOUNTED_AND_ALONE,
    the_advice_of_unmount_is_true: ANY,
    a_cache_that_is_configured_later_is_taken: ANY,
    gc_bounds_what_jobs_leave_behind: MOUNTED_AND_ALONE,
];

/// A registry with `acme/demo`, and a project that needs it.
fn demo(directory: &str) -> Registry {
    let registry = Registry::public();
    project_of(directory, &[&registry.everywhere("demo", "1.0.0").0]);
    registry
}

fn a_checkout_that_holds_the_cache_can_be_cleaned() {
    let registry = demo("repo");
    commit("repo");
    let settings = "cd repo; unset PROVIDERFS_STORE; export TF_PLUGIN_CACHE_DIR=$PWD/.plugins";
    let job = format!("{settings}; rm -rf ../home/.local .terraform*; {}", wrapped(&init(terraform(), ".")));
    // A CI system that keeps that directory between jobs still spares the download.
    (0..2).for_each(|_| sh(&job).says(&["is inside a checkout", "--require-mount"]));
    assert_eq!(registry.downloads(), 1);
    assert_eq!(sh("cd repo && git clean -qffdx && ls -A").ok(), ".git\nmain.tf");
    if harness::mode() != harness::Mode::Alone {
        sh(format!("{settings}; providerfs run --require-mount -- providerfs status --check")).ok();
    }
}

fn a_projects_own_tflint_plugins_are_found() {
    let upstream = Upstream::start();
    let tflint = tool("tflint-0.62.1");
    lint(&upstream.release_ruleset(b"#!/bin/sh\ntouch /tmp/ran-released\n".into()), "repo/other");
    write("repo/app/main.tf", "");
    write("repo/app/.tflint.hcl", "plugin \"own\" {\nenabled = true\n}\n");
    write_script("repo/app/.tflint.d/plugins/tflint-ruleset-own", "touch /tmp/ran-own");
    sh(wrapped(&format!("cd repo/other && {tflint} --init"))).ok();
    // These plugins only show that they were started, so TFLint fails.
    let started = |script: String| sh(format!("rm -f ran-*; (cd repo; {script}) >&2; echo ran-*")).ok();
    for (arguments, expected) in
        [("--chdir=app", "ran-own"), ("--chdir other", "ran-released"), ("--recursive", "ran-own ran-released")]
    {
        assert_eq!(started(format!("providerfs run -- {tflint} {arguments}")), expected);
        assert_eq!(started(format!("eval \"$(providerfs env)\"; {tflint} {arguments}")), expected);
    }
}

fn env_works_before_the_first_mount() {
    let _registry = demo("p");
    let client = terraform();
    let script = format!("eval \"$(providerfs env)\"; cd p && {client} init && {client} output");
    let run = sh(format!("unset TF_PLUGIN_CACHE_DIR PROVIDERFS_STORE; {script}")).exits(0);
    assert!(!has(&format!("{}{}", run.out, run.err), "cannot be opened"), "{run:?}");
}

fn the_advice_of_unmount_is_true() {
    let _registry = demo("mounted");
    sh("cp -r mounted alone").ok();
    let client = terraform();
    sh(wrapped(&init(client, "mounted"))).ok();
    assert!(!has(&sh("providerfs unmount --keep-packages").exits(0).err, "needs a new"));
    sh(format!("export PROVIDERFS_NO_MOUNT=1; {}", wrapped(&init(client, "alone")))).ok();
    sh("providerfs unmount --keep-packages").says(&[
        "delete /tmp/store",
        "initialised without a mount",
        "needs a new `init`",
    ]);
    sh(format!("rm -r store && cd mounted && {client} output && cd ../alone && {client} init && {client} output")).ok();
}

fn a_cache_that_is_configured_later_is_taken() {
    need_fuse();
    sh("unset TF_PLUGIN_CACHE_DIR; providerfs mount && providerfs unmount").ok();
    write("home/.terraformrc", "plugin_cache_dir = \"/tmp/cache\"\n");
    sh("unset TF_PLUGIN_CACHE_DIR; providerfs mount").ok();
    assert_eq!(mounts(), 1);
}

fn gc_bounds_what_jobs_leave_behind() {
    let _registry = demo("p");
    let client = terraform();
    let files = || sh("find home/.cache home/.local store/logs -type f -o -type l").out;
    let job = |number: usize| {
        let path = format!("/tmp/job-{number}");
        sh(format!(
            "mkdir {path} && cp -L bin/{client} {path}/terraform && export TF_PLUGIN_CACHE_DIR={path}/cache && cd p \
             && providerfs run -- {path}/terraform init && providerfs unmount && rm -r {path}"
        ))
        .ok();
    };
    let age_and_collect = || sh("find home store/logs -exec touch -h -d '31 days ago' {} + && providerfs gc").ok();
    job(0);
    age_and_collect();
    let least = files();
    (1..3).for_each(job);
    assert!(files().lines().count() > least.lines().count());
    age_and_collect();
    assert_eq!(files(), least);
}
