//! `export`.

use crate::support::*;

tests![
    an_export_is_a_mirror_and_a_cache_for_real_clients: ANY,
    a_second_export_copies_only_what_is_missing: ANY,
    lock_files_narrow_an_export: ANY,
    a_lock_file_that_the_export_would_fail_gets_a_warning: ANY,
    a_package_appears_whole_or_not_at_all: ANY,
];

/// Without the records of their zips.
fn packages_in(export: &str) -> String {
    tree(export).lines().filter(|line| !line.ends_with(".providerfs-zip")).collect::<Vec<_>>().join("\n")
}

fn an_export_is_a_mirror_and_a_cache_for_real_clients() {
    let upstream = Upstream::mirror(&[NULL, RANDOM]);
    sh("providerfs fetch null random && providerfs export cache && providerfs export mirror").ok();
    project("unlocked");
    sh(init_and_plan(terraform(), "unlocked")).ok();
    project("locked");
    fs::copy(format!("unlocked/{LOCK_FILE}"), format!("locked/{LOCK_FILE}")).unwrap();
    sh(init_and_plan(terraform(), "locked")).ok();
    assert_eq!(upstream.downloads(), 4);
    install_from_directory("/tmp/mirror");
    project("offline");
    sh(format!("unset TF_PLUGIN_CACHE_DIR; unshare --net sh -c '{}'", init_and_plan(terraform(), "offline"))).ok();
    assert_eq!(sh("find cache mirror store/blobs -type f -links +1").ok(), "");
    sh("providerfs verify").ok();
}

fn a_second_export_copies_only_what_is_missing() {
    let odd = Package::small("a", "1.0.0").with("docs/x", 0o644, "").with("bare/", 0o755, "").import();
    write("plugins/example.com/o/r/1.0.0/tflint-ruleset-x", "#!/bin/sh\n");
    sh("providerfs import plugins && providerfs export out").says(&["copied 2 packages"]);
    let inodes = sh("find out -type f -printf '%i %p\n'").ok();
    Package::small("b", "1.0.0").import();
    sh("providerfs export out").says(&["copied 1 package to out; 2 there already"]);
    assert!(inodes.lines().all(|line| sh("find out -type f -printf '%i %p\n'").ok().contains(line)));
    mount("");
    assert_eq!(packages_in("out"), tree("cache"));
    assert_eq!(sh("providerfs export --generation 1 --json first").json()["packages"].as_array().unwrap().len(), 1);

    write(format!("out/{}/LICENSE", odd.path()), "mine");
    sh("providerfs export out").fails(&["other contents", "delete it"]);
    assert_eq!(read(format!("out/{}/LICENSE", odd.path())), "mine");
    for place in ["cache/sub", "store/sub"] {
        sh(format!("providerfs export {place}")).fails(&["export to a plain directory"]);
    }
}

fn lock_files_narrow_an_export() {
    let [wanted, _] = ["1.0.0", "2.0.0"].map(|version| Package::small("demo", version).import());
    sh(format!("providerfs import {} --platform darwin_arm64", wanted.pack_into("zips"))).ok();
    write(format!("repo/a/{LOCK_FILE}"), lock_text(&wanted, &[]));
    assert_has(&sh("providerfs export --lock repo").exits(2).err, &["<DIR>"]);
    sh(format!("providerfs export --platform {PLATFORM} --lock repo out")).ok();
    wanted.unpack_into("plain");
    assert_eq!(packages_in("out"), tree("plain"));
    write(format!("repo/b/{LOCK_FILE}"), lock_text(&Package::small("absent", "1.0.0"), &[]));
    sh("providerfs export out --lock repo").fails(&["lacks", "acme/absent@1.0.0", "fetch --lock", "copied 1 package"]);
}

fn a_lock_file_that_the_export_would_fail_gets_a_warning() {
    let registry = Registry::public();
    let (package, _) = registry.everywhere("demo", "1.0.0");
    project_of("p", &[&package]);
    let mac = LockKind::Mac.make(terraform(), "p").unwrap();
    sh("providerfs fetch --lock p").ok();
    install_from_directory("/tmp/out");
    let export_and_init = || {
        let warning = sh("providerfs export out --lock p").exits(0).err;
        let passes =
            sh(format!("rm -rf p/.terraform; unset TF_PLUGIN_CACHE_DIR; {}", init(terraform(), "p"))).code == 0;
        assert_eq!(passes, !warning.contains("warning"), "{warning}");
        warning
    };
    let warning = export_and_init();
    assert_has(&warning, &["p/.terraform.lock.hcl lacks the h1: of", "acme/demo@1.0.0"]);
    sh(warning.split('`').nth(3).unwrap()).ok();
    assert!(!export_and_init().contains("warning"));
    write(format!("p/{LOCK_FILE}"), mac.lines().filter(|line| !line.contains("h1:")).collect::<Vec<_>>().join("\n"));
    export_and_init();
}

fn a_package_appears_whole_or_not_at_all() {
    let package = Package::new("demo", "1.0.0", noise(1, 2 << 20)).import();
    sh("mkdir out && mount -t tmpfs -o size=1m none out").ok();
    sh("providerfs export out").fails(&["No space left", "check the space"]);
    assert_eq!(sh("ls -A out").ok(), "");
    write("out/.providerfs-export-killed/package/part", "");
    sh("mount -o remount,size=64m out").ok();
    all_pass(in_parallel(8, vec!["providerfs export out".to_owned(); 8]));
    package.unpack_into("plain");
    assert_eq!(packages_in("out"), tree("plain"));
}
