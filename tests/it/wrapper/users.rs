//! Users who do not own the store.

use super::{provider_says, remarks, saved, stand_in};
use crate::support::*;

tests![
    two_users_share_one_download_with_their_own_credentials: ANY,
    a_false_package_passes_nobody_else: ANY,
    a_mirror_with_no_hashes_costs_each_user_one_download: ANY,
    a_user_who_may_not_install_still_reuses: ANY,
    a_distrusted_root_installs_only_as_allowed: ANY,
];

/// Runs a wrapped `init` in the user's own project, `UID`, with no access to the store.
pub fn init_as(uid: u32, variables: &str) -> String {
    sh(format!("chown -R {uid} {uid} && chmod 700 store")).ok();
    let script =
        format!("export HOME=/tmp/{uid} PATH=/tmp/wrappers:$PATH {variables}; {}", init(terraform(), &uid.to_string()));
    as_user(uid, &script)
}

pub fn start(flags: &str) -> (Registry, Package, Release) {
    need_root();
    let registry = Registry::public();
    let (package, release) = registry.everywhere("demo", "1.0.0");
    ["1001", "1002", "bare"].iter().for_each(|directory| project_of(directory, &[&package]));
    mount(flags);
    sh(format!("providerfs wrap wrappers --name {}", terraform())).ok();
    (registry, package, release)
}

fn two_users_share_one_download_with_their_own_credentials() {
    let (registry, _, release) = start("--allow-install 1001,1002 --share-authenticated");
    let bare = bare_lock_file(terraform(), "bare");
    registry.hold_zips(true);
    let first = background(init_as(1001, "TF_TOKEN_registry_terraform_io=first-token"));
    wait_until("the first downloads", || registry.downloads() == 2);
    assert_eq!(registry.authorized()[&release.download], "Bearer first-token");
    let second = background(init_as(1002, "TF_TOKEN_registry_terraform_io=second-token"));
    wait_until("the second has asked too", || registry.authorized()[&release.download] == "Bearer second-token");
    registry.hold_zips(false);
    for (uid, run) in [(1001, first.wait()), (1002, second.wait())] {
        assert_eq!((run.code, remarks(&run).as_str()), (0, ""));
        assert_eq!(read(format!("{uid}/{LOCK_FILE}")), bare);
    }
    assert_eq!((registry.downloads(), saved("downloads"), saved("hits"), counter("rewrites")), (2, 1, 1, 0));
    assert_eq!(sh("grep -rl -e first-token -e second-token store").out, "");
}

fn a_false_package_passes_nobody_else() {
    let (_registry, package, _) = start("--allow-install any");
    Package::new("demo", "1.0.0", "#!/bin/sh\necho false\n").pack_into("1001/mirror");
    write("1001/.terraformrc", "provider_installation {\nfilesystem_mirror {\npath = \"/tmp/1001/mirror\"\n}\n}\n");
    sh(init_as(1001, "")).ok();
    assert_eq!(sh(package.executable()).ok(), "false");

    for kind in LOCK_KINDS {
        kind.make(terraform(), "1002");
        sh(format!("rm -rf 1002/.terraform; {}", init_as(1002, ""))).says(&["leaving", "other contents"]);
        assert_eq!(provider_says("1002"), "demo 1.0.0", "{kind:?}");
    }
    // Nor is it offered unchecked, for a module to take.
    stand_in("terraform", terraform(), "find $TF_PLUGIN_CACHE_DIR -type l");
    write("1003/main.tf", "");
    sh("providerfs wrap wrappers --name terraform").ok();
    assert_eq!(sh(init_as(1003, "").replace(terraform(), "terraform")).ok(), "");

    sh(format!("rm -r 1002/.terraform && providerfs remove {}", package.selector())).ok();
    sh(init_as(1002, "")).ok();
    assert_eq!(sh(package.executable()).ok(), "demo 1.0.0");
}

fn a_mirror_with_no_hashes_costs_each_user_one_download() {
    let (registry, package, _) = start("--allow-install any");
    registry.add(&package);
    install_from("network_mirror {\nurl = \"https://localhost/mirror/\"\n}");
    for uid in [1001, 1002, 1001, 1002] {
        sh(format!("rm -rf {uid}/.terraform* && cp home/.terraformrc {uid}")).ok();
        sh(init_as(uid, "")).ok();
    }
    assert_eq!((registry.downloads(), saved("hits")), (2, 2));
}

fn a_user_who_may_not_install_still_reuses() {
    let (registry, package, _) = start("--allow-other");
    let bare = bare_lock_file(terraform(), "bare");
    sh(init_as(1001, "")).says(&["leaving", "may not add to the mount", "providerfs fetch"]);
    assert_eq!((provider_says("1001").as_str(), published().len()), ("demo 1.0.0", 0));
    sh("rm -r 1001/.terraform*").ok();
    sh(format!("providerfs fetch {}", package.selector())).ok();
    let before = registry.downloads();
    sh(init_as(1001, "")).ok();
    assert_eq!((read(format!("1001/{LOCK_FILE}")), registry.downloads()), (bare, before));
}

fn a_distrusted_root_installs_only_as_allowed() {
    let (_registry, package, _) = start("--allow-install 1001 --distrust-root");
    project_of("0", &[&package]);
    sh(init_as(0, "")).says(&["may not add to the mount", "--allow-install"]);
    sh("rm -r 0/.terraform*").ok();
    unmount();
    mount("--allow-install 0 --distrust-root");
    sh(init_as(0, "")).ok();
    assert_eq!(list()[0]["rank"], "installed");
    // An imported directory gives way only to the owner, with the wrapper or without.
    Package::new("demo", "1.0.0", "#!/bin/sh\necho local\n").unpack_into("local");
    sh("rm -r 0/.terraform* && providerfs import --replace local").ok();
    sh(init_as(0, "")).says(&["other contents"]);
    assert_eq!([sh(package.executable()).ok(), provider_says("0")], ["local", "demo 1.0.0"]);
    sh("rm -r 0/.terraform*").ok();
    unmount();
    mount("");
    sh(init_as(0, "")).ok();
    assert_eq!(sh(package.executable()).ok(), "demo 1.0.0");
}
