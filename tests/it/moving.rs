//! Moving in, moving out, and moving a store's packages to another host.

use crate::support::*;

tests![
    a_user_moves_in_reboots_and_moves_out_with_no_new_init: ROOTLESS,
    the_readmes_steps_adopt_the_configured_cache_and_tflints_plugins: ANY,
    a_mount_comes_back_as_it_was_unless_it_was_unmounted: ANY,
    only_originals_that_the_store_has_are_freed: ALL,
    moving_out_fixes_the_plain_cache_or_changes_nothing: ANY,
    moving_out_works_with_no_mount_or_no_supervisor: ANY,
    an_imported_export_serves_a_mac_lock_with_no_network: MOUNTED_AND_ALONE,
    a_zips_record_is_believed_only_from_the_owner: ANY,
];

/// A shutdown stops the mount with SIGTERM.
fn reboot() {
    signal(server_pid(), Signal::SIGTERM);
    wait_until("the mount has gone", || mounts() == 0 && processes("providerfs").is_empty());
}

fn a_user_moves_in_reboots_and_moves_out_with_no_new_init() {
    let upstream = Upstream::mirror(&[NULL, RANDOM]);
    let client = terraform();
    write("before/main.tf", "resource \"null_resource\" \"a\" {}\n");
    project("after");
    sh(format!("mkdir cache && {}", init(client, "before"))).ok();
    let work = format!("for project in before after; do {client} -chdir=$project plan || exit; done");

    sh("providerfs mount").says(&["imported 1 package", "originals --delete"]);
    let profile = sh("providerfs env").ok();
    sh(format!("{profile}; {}", init(client, "after"))).ok();
    sh(format!("{profile}; {work}")).ok();
    sh("providerfs originals --delete").says(&["freed"]);
    let downloads = upstream.downloads();

    reboot();
    sh(format!("{profile}; {work}")).says(&["mounted /tmp/cache"]);
    reboot();
    sh(wrapped(&work)).ok();

    sh("providerfs unmount --keep-packages && rm -r store").ok();
    sh(&work).ok();
    sh(format!("{profile}; {work}")).ok();
    assert_eq!((mounts(), upstream.downloads()), (0, downloads));
    sh(format!("rm -r before/.terraform* && {}", init_and_plan(client, "before"))).ok();
}

fn the_readmes_steps_adopt_the_configured_cache_and_tflints_plugins() {
    need_fuse();
    let package = Package::small("demo", "1.0.0");
    package.unpack_into("home/my cache");
    write("home/.terraformrc", "plugin_cache_dir = \"$HOME/my cache\"\n");
    let upstream = Upstream::start();
    let lint = lint(&upstream.release_ruleset(program("")), "p").replace("export TFLINT_PLUGIN_DIR=/tmp/cache &&", "");
    sh(&lint).ok();
    let by_hand = "home/.tflint.d/plugins/tflint-ruleset-own";
    write(by_hand, "#!/bin/sh\necho first\n");

    let steps = "unset TF_PLUGIN_CACHE_DIR PROVIDERFS_STORE; providerfs mount && eval \"$(providerfs env)\"";
    let check = "cd /tmp/p && tflint-0.62.1 --force >&2 && \"$TFLINT_PLUGIN_DIR\"/tflint-ruleset-own && echo \"$TF_PLUGIN_CACHE_DIR\"";
    let run = sh(format!("{steps} && {check}")).exits(0);
    assert_has(&run.err, &["imported 1 package from /tmp/home/my cache", "imported 2 TFLint plugins"]);
    assert_eq!(run.out, "first\n/tmp/home/my cache\n");
    write(by_hand, "#!/bin/sh\necho rebuilt\n");
    assert_has(&sh(format!("{steps} && {check}")).ok(), &["rebuilt"]);

    // A project's own plugins stay in force.
    sh("mkdir -p own/.tflint.d/plugins").ok();
    assert_eq!(sh("cd own && providerfs run -- sh -c 'echo $TFLINT_PLUGIN_DIR'").ok(), "");
}

fn a_mount_comes_back_as_it_was_unless_it_was_unmounted() {
    let package = Package::small("demo", "1.0.0").import();
    mount("--max-size 5G");
    sh(format!("providerfs wrap wrappers --name {}", terraform())).ok();
    let wrapper = format!("wrappers/{} version", terraform());
    for command in ["providerfs run true", "providerfs env", &wrapper] {
        reboot();
        assert_eq!(sh("unset PROVIDERFS_STORE; providerfs list").ok().lines().count(), 2);
        all_pass(in_parallel(4, vec![format!("unset PROVIDERFS_STORE; {command} && {}", package.executable()); 4]));
        assert_has(&sh("providerfs status").ok(), &["/tmp/cache --max-size=5G", "Store /tmp/store"]);
        assert_eq!(mounts(), 1);
    }
    processes("providerfs").into_iter().for_each(|pid| signal(pid, Signal::SIGKILL));
    wait_until("they have died", || processes("providerfs").is_empty());
    sh(format!("{wrapper} && {}", package.executable())).ok();
    unmount();
    sh(format!("{wrapper} && providerfs env")).ok();
    assert_eq!(mounts(), 0);
}

fn only_originals_that_the_store_has_are_freed() {
    let [same, removed, healed, rotten] =
        ["same", "removed", "healed", "rotten"].map(|name| Package::new(name, "1.0.0", name.repeat(1000)));
    for package in [&same, &removed, &healed, &rotten] {
        package.unpack_into("cache");
    }
    write("cache/notes", "mine");
    mount("");
    assert_has(&sh("providerfs originals").ok(), &["hides 22.5 KiB in 4 originals", "--delete"]);
    sh("providerfs remove removed").ok();
    Puppet::named("terraform").install(&Package::small("healed", "1.0.0")).unwrap();
    damage(&rotten.entries[1].2);
    sh("providerfs originals --delete").says(&[
        "freed 3.9 KiB in 1 original",
        "does not have it",
        "other contents",
        "is damaged",
    ]);
    assert_eq!(sh("providerfs originals --json").json()["originals"].as_array().unwrap().len(), 3);
    assert!(fs::read(same.executable()).unwrap() == same.entries[1].2);
    unmount();
    assert_eq!(
        sh(format!("ls -A cache cache/{HOST}/acme | xargs")).ok(),
        format!("cache: notes {HOST} cache/{HOST}/acme: healed removed rotten")
    );
    sh("providerfs originals").fails(&["not mounted"]);
}

fn moving_out_fixes_the_plain_cache_or_changes_nothing() {
    sh("mkdir cache && mount -t tmpfs -o size=1m none cache").ok();
    let [cut, modeless, dangling] = ["cut", "modeless", "dangling"].map(|name| Package::small(name, "1.0.0"));
    for package in [&cut, &modeless, &dangling] {
        package.unpack_into("cache");
    }
    sh(format!("truncate -s 3 {} && chmod -x {}", cut.executable(), modeless.executable())).ok();
    sh(format!("rm -r {0} && ln -s /tmp/gone {0}", dangling.directory())).ok();
    sh("mkdir volume && mount --bind cache volume").ok();
    mount("");
    for package in [&cut, &dangling, &Package::new("large", "1.0.0", noise(1, 2 << 20))] {
        Puppet::named("terraform").install(package).unwrap();
    }
    let served = tree("cache");
    sh("providerfs unmount --keep-packages").fails(&["still mounted", "cannot write /tmp/cache/", "No space left"]);
    assert_eq!(tree("cache"), served);
    sh("mount -o remount,size=8m volume && providerfs unmount --keep-packages")
        .says(&["plain cache with the store's 4 packages"]);
    assert_eq!((mounts(), tree("cache")), (1, served.clone()));

    // Moving in again needs nothing of the old store's.
    sh("providerfs gc --max-size 0 --min-idle 0").ok();
    mount("");
    assert_eq!(tree("cache"), served);
}

fn moving_out_works_with_no_mount_or_no_supervisor() {
    let package = Package::small("demo", "1.0.0").import();
    let kill_supervisor = || signal(supervisor_pid(), Signal::SIGKILL);
    for mishap in [reboot as fn(), kill_supervisor] {
        mount("");
        mishap();
        sh("unset PROVIDERFS_STORE; providerfs unmount --keep-packages").ok();
        assert_eq!((mounts(), sh(package.executable()).ok()), (0, "demo 1.0.0".into()));
        sh("rm -r cache").ok();
    }
}

fn an_imported_export_serves_a_mac_lock_with_no_network() {
    let registry = Registry::public();
    let (package, _) = registry.everywhere("demo", "1.0.0");
    project_of("p", &[&package]);
    let mac = LockKind::Mac.make(terraform(), "p").unwrap();
    sh("cp -r p bare").ok();
    let expected = bare_lock_file(terraform(), "bare");
    sh("providerfs fetch --lock p && providerfs export --lock p out && tar -cf out.tar out").ok();
    let fetched = list().remove(0);

    sh("rm -r store out && tar -xf out.tar && providerfs import out").ok();
    for field in ["/zh", "/zip_h1", "/rank", "/origin/signing_key"] {
        assert!(
            fetched.pointer(field).is_some_and(|value| value.is_string() && list()[0].pointer(field) == Some(value)),
            "{field}"
        );
    }
    assert_eq!(read(format!("p/{LOCK_FILE}")), mac);
    let script = wrapped(&format!("cd p && {0} init && {0} output", terraform()));
    sh(format!("unshare --net sh -c {}", shlex::try_quote(&script).unwrap())).says(&["source is down"]);
    assert_eq!(read(format!("p/{LOCK_FILE}")), expected);
}

fn a_zips_record_is_believed_only_from_the_owner() {
    need_root();
    let package = Package::small("demo", "1.0.0").import();
    sh("providerfs export out && cp -a out cache && cp -a out changed").ok();
    let zh_after = |script: &str, parts: &[&str]| {
        sh(script).says(parts);
        list()[0]["zh"].as_str().map(str::to_owned)
    };
    write(format!("changed/{}/LICENSE", package.path()), "other");
    assert_eq!(zh_after("rm -r store && providerfs import changed", &["without its zh:", "export it again"]), None);
    assert_eq!(zh_after("rm -r store && chown -R 1001 out && providerfs import out", &["chown -R 0"]), None);
    assert_eq!(zh_after("chown -R 0 out && providerfs import out", &[]), Some(package.zh()));
    need_fuse();
    assert_eq!(zh_after("rm -r store && providerfs mount", &["imported 1 package"]), None);
}
