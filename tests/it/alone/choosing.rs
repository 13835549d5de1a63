//! When the wrapper works alone, and what the clients are then given.

use super::{alone, copy_of, demo, link_of};
use crate::support::harness::{NOBODY, open_fuse_to_everybody};
use crate::support::*;

tests![
    run_and_env_say_so_in_one_line_and_go_on: ANY,
    a_refused_mount_is_no_failure_either: ANY,
    flags_ask_for_it_or_insist_on_a_mount: ANY,
    a_mount_that_another_has_made_is_still_used: ANY,
    a_plain_cache_is_never_shared: ANY,
    an_installed_wrapper_works_alone_if_its_cache_is_plain: ANY,
    a_store_that_cannot_be_used_fails_no_run: ANY,
    doctor_checks_what_matters_without_a_mount: ANY,
];

fn run_and_env_say_so_in_one_line_and_go_on() {
    let (_registry, package) = demo();
    hide_fuse();
    for start in ["providerfs run --", "eval \"$(providerfs env)\";"] {
        let run = sh(format!("rm -rf p/.terraform*; cd p; {start} {} init", terraform())).exits(0);
        let lines: Vec<&str> = run.err.lines().filter(|line| !line.starts_with("providerfs: ")).collect();
        assert!(matches!(lines[..], [line] if has(line, "wrapper alone") && has(line, "/dev/fuse")), "{run:?}");
        assert_eq!(link_of("p", &package), Some(copy_of(&package)));
    }
    sh("providerfs mount").fails(&["/dev/fuse", "providerfs run --no-mount -- CMD"]);
    // A relative store is the same one after a change of directory, and an inner `run` has nothing new to say.
    let inner = sh("providerfs --store here run -- sh -c 'cd p; providerfs run -- printenv PROVIDERFS_STORE'").exits(0);
    assert_eq!((inner.out.as_str(), inner.err.lines().count()), ("/tmp/here\n", 1));
    sh(alone("providerfs status")).fails(&["PROVIDERFS_NO_MOUNT", "providerfs list"]);
    sh("providerfs --store /proc/none run -- true").fails(&["/proc/none"]);
    assert!(!fs::exists("cache").unwrap());
}

fn a_refused_mount_is_no_failure_either() {
    need_root();
    open_fuse_to_everybody();
    // As in a container that has the device, but may gain no privileges.
    let confined = |script: &str| sh(as_user(NOBODY, &format!("setpriv --no-new-privs {script}")));
    confined("providerfs run -- printenv PROVIDERFS_NO_MOUNT").says(&["wrapper alone", "cannot mount on /tmp/cache"]);
    confined("providerfs mount").fails(&["cannot mount on /tmp/cache", "--no-mount"]);
    confined("env PATH=/tmp/bin providerfs env").says(&["wrapper alone", "fusermount3"]);
    // A flag that is refused is the user's mistake, and not the machine's limit.
    sh("touch empty && { ! test -e /etc/fuse.conf || mount --bind empty /etc/fuse.conf; }").ok();
    sh(as_user(NOBODY, "providerfs run --allow-other -- true")).fails(&["user_allow_other"]);
    assert_eq!(mounts(), 0);
}

fn flags_ask_for_it_or_insist_on_a_mount() {
    need_fuse();
    for command in ["providerfs env --json --no-mount", "PROVIDERFS_NO_MOUNT=true providerfs env --json"] {
        let run = sh(command);
        assert_eq!(run.err, "");
        let variables = run.json();
        assert_eq!((&variables["PROVIDERFS_NO_MOUNT"], &variables["TF_PLUGIN_CACHE_DIR"]), (&"1".into(), &"".into()));
    }
    sh("providerfs env --require-mount").fails(&["not mounted", "providerfs mount"]);
    let insisting = ["--require-mount", "--read-only", "--generation 0", "--no-wrapper"];
    for flag in insisting {
        assert_has(&sh(format!("providerfs run --no-mount {flag} -- true")).exits(2).err, &["cannot be used with"]);
    }
    sh(alone("true")).says(&["no terraform, tofu or tflint on PATH"]);
    terraform();
    assert_eq!((sh(alone("true")).exits(0).err.as_str(), mounts()), ("", 0));
    let shown = "sh -c 'echo $PROVIDERFS_NO_MOUNT$TF_PLUGIN_CACHE_DIR'";
    assert_eq!(sh(format!("PROVIDERFS_NO_MOUNT=1 providerfs run --require-mount -- {shown}")).ok(), "/tmp/cache");
    assert_eq!(sh(format!("PROVIDERFS_NO_MOUNT=False providerfs run -- {shown}")).ok(), "False/tmp/cache");
    unmount();
    hide_fuse();
    for flag in insisting {
        sh(format!("providerfs run {flag} -- touch ran")).fails(&["need a mount", "/dev/fuse"]);
    }
    assert!(!fs::exists("ran").unwrap());
    assert_eq!(sh("providerfs env --no-wrapper --json").json()["TF_PLUGIN_CACHE_DIR"], "/tmp/cache");
}

fn a_mount_that_another_has_made_is_still_used() {
    let (registry, package) = demo();
    mount("");
    hide_fuse();
    assert_eq!(sh("providerfs env").exits(0).err, "");
    sh(wrapped(&init(terraform(), "p"))).ok();
    assert_eq!(link_of("p", &package), Some(package.directory()));
    // One store serves both ways at once.
    project_of("q", &[&package]);
    sh(alone(&init(terraform(), "q"))).ok();
    assert_eq!((link_of("q", &package), registry.downloads()), (Some(copy_of(&package)), 1));
}

fn a_plain_cache_is_never_shared() {
    let (_registry, package) = demo();
    write("home/.terraformrc", "plugin_cache_dir = \"/tmp/configured\"\n");
    write(
        "bin/terraform-2.0.0",
        format!("#!/bin/sh\n[ $1 = version ] && echo Something else || {} \"$@\"\n", terraform()),
    );
    sh("mkdir cache configured && chmod +x bin/terraform-2.0.0").ok();
    // The wrapper helps the first two clients, and does not know the third.
    for client in [terraform(), tofu(), "terraform-2.0.0"] {
        for variable in ["/tmp/cache", ""] {
            sh("rm -rf p/.terraform* store").ok();
            sh(alone(&format!("export TF_PLUGIN_CACHE_DIR={variable}; {}", init(client, "p")))).ok();
            assert_eq!(sh("find cache configured -mindepth 1").ok(), "", "{client}");
            assert_eq!(link_of("p", &package), Some(copy_of(&package)), "{client}");
        }
    }
    write("p/variables.tf", "variable \"a\" {}\n");
    for rest in ["providers lock -enable-plugin-cache", "init -var \"a=$(printf '\\377')\""] {
        sh(alone(&format!("cd p && rm -rf .terraform* && {} {rest}", terraform()))).ok();
        assert_eq!(sh("find cache configured -mindepth 1").ok(), "", "{rest}");
    }
    sh(format!("rm -r p/.terraform* home/.terraformrc; {}", alone(&init(&format!("/tmp/bin/{}", terraform()), "p"))))
        .ok();
    assert_eq!((sh("ls -A cache").ok().as_str(), link_of("p", &package)), ("", None));
}

fn an_installed_wrapper_works_alone_if_its_cache_is_plain() {
    let (_registry, package) = demo();
    sh(format!("mkdir cache && providerfs wrap wrappers --name {}", terraform())).ok();
    let run = |variables: &str| {
        sh(format!("rm -rf p/.terraform*; export PATH=/tmp/wrappers:$PATH {variables}; {}", init(terraform(), "p")))
            .exits(0)
            .err
    };
    assert_has(&run(""), &["no mount serves /tmp/cache", "providerfs mount", "PROVIDERFS_NO_MOUNT=1"]);
    assert_eq!(link_of("p", &package), Some(copy_of(&package)));
    assert_eq!(
        (has(&run("PROVIDERFS_NO_MOUNT=1"), "no mount"), link_of("p", &package)),
        (false, Some(copy_of(&package)))
    );
    assert_has(&run("TF_PLUGIN_CACHE_DIR="), &["leaving this init", "PROVIDERFS_NO_MOUNT=1"]);
    assert_eq!(link_of("p", &package), None);
    // With no store to be had, the provider goes into the working directory.
    assert_has(&run("PROVIDERFS_STORE=/proc/none"), &["leaving this init", "/proc/none"]);
    assert_eq!(tree("p/.terraform/providers"), tree(&format!("{}/../../../../..", package.unpack_into("expected"))));
    assert_eq!(sh("ls -A cache").ok(), "");
}

fn a_store_that_cannot_be_used_fails_no_run() {
    let (_registry, package) = demo();
    let script = alone(&format!(
        "{} && .terraform/providers/*/*/*/*/*/terraform-*",
        init(terraform(), "p").replace("exec ", "")
    ));
    sh(format!("export HOME=/proc/none PROVIDERFS_STORE=; {script}"))
        .says(&["using the store /tmp/providerfs-0/store"]);
    assert!(link_of("p", &package).unwrap().starts_with("/tmp/providerfs-0/store/copies/"));

    sh("rm -r p/.terraform && mkdir store && mount -t tmpfs -o noexec none store").ok();
    sh(&script).says(&["leaving", "noexec", "PROVIDERFS_STORE"]);
    assert_has(&sh("providerfs doctor").exits(1).out, &["mounted noexec"]);
}

fn doctor_checks_what_matters_without_a_mount() {
    hide_fuse();
    sh(format!("ln -s {} bin/terraform", terraform())).ok();
    let table = sh("providerfs doctor").ok();
    assert_has(
        &table,
        &["mount ok none can be made", "share unsafely; unset it", "not in front of /tmp/bin/terraform"],
    );
    let table = sh("eval \"$(providerfs env)\"; providerfs doctor").ok();
    assert!(table.lines().skip(1).all(|line| line.split_whitespace().nth(1) == Some("ok")), "{table}");
}
