//! `block`, block files, and `users`.

use libc::EPERM;

use crate::support::*;

tests![
    a_blocked_version_fails_for_each_client_and_is_named: MOUNTED_AND_ALONE,
    so_does_one_that_the_wrapper_leaves_to_the_client: MOUNTED_AND_ALONE,
    no_command_brings_a_blocked_version_back: ANY,
    what_runs_goes_on_but_nothing_starts: BOTH,
    a_mount_follows_its_block_file: ANY,
    the_wrapper_obeys_a_block_file_of_its_own: MOUNTED_AND_ALONE,
    a_file_that_is_misspelt_or_gone_keeps_the_release_out: MOUNTED_AND_ALONE,
    so_does_a_store_that_is_out_of_reach: ALONE,
    the_rules_outlive_a_deleted_store: MOUNTED_AND_ALONE,
    a_rule_that_could_match_nothing_is_refused: ANY,
    a_blocked_tflint_plugin_is_not_installed: MOUNTED_AND_ALONE,
    users_are_remembered_after_the_package_has_gone: MOUNTED_AND_ALONE,
    the_record_of_users_is_bounded: ANY,
];

fn is_alone() -> bool {
    harness::mode() == harness::Mode::Alone
}

/// A registry with versions 1.0.0 and 1.1.0 of `acme/demo`, which is the bad one.
fn start() -> Registry {
    let registry = Registry::public();
    registry.everywhere("demo", "1.0.0");
    registry.everywhere("demo", "1.1.0");
    if !is_alone() {
        mount("");
    }
    registry
}

fn needs(directory: &str, version: &str) {
    project_of(directory, &[&Package { address: "acme/demo".into(), ..Package::small("demo", version) }]);
}

const NAMED: [&str; 2] = ["acme/demo@1.1.0 is blocked: deletes buckets", "providerfs unblock"];

fn a_blocked_version_fails_for_each_client_and_is_named() {
    let registry = start();
    for client in [terraform(), tofu()] {
        needs("old", ">= 1.0");
        sh(wrapped(&format!("rm -rf old/.terraform* && {}", init(client, "old")))).ok();
        sh("providerfs block 'acme/demo@> 1.0' --reason 'deletes buckets'").says(&["removed", "providerfs users"]);
        let (downloads, lock) = (registry.downloads(), read(format!("old/{LOCK_FILE}")));
        sh(format!("cd old && {client} output")).fails(&["Required plugins are not installed"]);
        sh(wrapped(&format!("cd old && {client} output"))).fails(&NAMED);
        sh(wrapped(&init(client, "old"))).fails(&NAMED);
        needs("new", ">= 1.0");
        sh(wrapped(&init(client, "new"))).fails(&NAMED);
        assert_eq!((registry.downloads(), read(format!("old/{LOCK_FILE}"))), (downloads, lock));
        if !is_alone() {
            for project in ["old", "new"] {
                sh(init(client, project)).fails(&["operation not permitted"]);
            }
            assert_has(&sh("providerfs status").ok(), &["Blocked acme/demo@> 1.0: deletes buckets", NAMED[0]]);
        }
        assert!(!published().iter().any(|path| path.contains("1.1.0")));

        // Both remedies work.
        needs("old", "!= 1.1.0");
        sh(wrapped(&format!("cd old && {client} init -upgrade && {client} output"))).ok();
        sh("providerfs unblock 'Acme/Demo@>1.0.0'").ok();
        sh(wrapped(&format!("{} && rm -r /tmp/new", init(client, "new").replace("exec ", "")))).ok();
    }
}

fn so_does_one_that_the_wrapper_leaves_to_the_client() {
    let _registry = start();
    Package::small("demo", "1.1.0").unpack_into("mirror");
    needs("p", "1.1.0");
    sh("providerfs block acme/demo@1.1.0 --reason 'deletes buckets'").ok();
    sh(wrapped(&format!("{} -plugin-dir=/tmp/mirror", init(terraform(), "p")))).fails(&["leaving"]);
    assert_ne!(sh(wrapped(&format!("cd p && {} validate", terraform()))).code, 0);
    sh(wrapped(&format!("unset TF_PLUGIN_CACHE_DIR; {} -plugin-dir=/tmp/mirror", init(terraform(), "p"))))
        .fails(&["leaving"]);
    assert_eq!(published(), [""; 0]);
}

fn no_command_brings_a_blocked_version_back() {
    let registry = Registry::public();
    let (package, _) = registry.small("demo", "1.1.0");
    let good = Package::small("good", "1.0.0").import();
    sh("providerfs fetch acme/demo && providerfs pin demo && providerfs block '*/demo' --reason 'deletes buckets'")
        .ok();
    let zip = package.pack_into("zips");
    for command in [
        "fetch acme/demo",
        &format!("import {zip}"),
        &format!("import --replace {zip}"),
        "rollback",
        "export --generation 2 out",
    ] {
        sh(format!("providerfs {command}")).fails(&NAMED);
    }
    package.unpack_into("cache");
    mount("");
    assert_eq!((published(), registry.downloads()), (vec![good.path()], 1));
    assert!(!fs::exists(format!("out/{}", package.path())).unwrap());
    assert_has(&sh("providerfs block").ok(), &["*/demo the store deletes buckets"]);
    sh("providerfs unblock acme/demo").fails(&["no rule is acme/demo", "*/demo"]);
    sh("providerfs unblock '*/demo' && providerfs rollback").says(&["restored"]);
}

fn what_runs_goes_on_but_nothing_starts() {
    let package = Package::new("demo", "1.1.0", program("")).import();
    mount("");
    sh("providerfs mount --generation 1 fixed").ok();
    let mut running = Puppet::run(&package.executable()).unwrap();
    let (mut finished, mut unfinished) = (Puppet::named("terraform"), Puppet::named("terraform"));
    finished.install(&package).unwrap();
    unfinished.unzip(&package).unwrap();
    sh("providerfs block acme/demo --reason bad").says(&["is in use now"]);
    assert_eq!([finished.read_back(&package), unfinished.read_back(&package)], [Err(EPERM), Err(EPERM)]);
    let fixed = package.executable().replace("cache", "fixed");
    assert_eq!(Puppet::run(&fixed).err().unwrap().raw_os_error(), Some(EPERM));
    assert_eq!(running.must(&["ping"]), "");
    assert_eq!(published(), [""; 0]);
}

fn a_mount_follows_its_block_file() {
    let [first, second] = ["1.0.0", "2.0.0"].map(|version| Package::small("demo", version).import());
    write("rules", "acme/demo@^1 # typo\n");
    need_fuse();
    sh("providerfs mount --block-file rules").fails(&["/tmp/rules:1 cannot be read", "nothing was mounted"]);
    write("rules", "\u{feff}# The fleet's rules\r\nacme/demo@< 2 # old\r\n");
    mount("--block-file rules");
    assert_eq!(published(), [second.path()]);
    sh("providerfs import imported").fails(&["is blocked: old", "delete the rule at /tmp/rules:2"]);
    sh("providerfs unblock 'acme/demo@< 2'").fails(&["comes from a block file", "/tmp/rules:2"]);

    // A mistake lifts no rule, and the other lines still apply.
    write("rules", "acme/demo@<< 2 # old\nacme/demo@2.0.0 # new\n");
    wait_until("the second has gone", || published().is_empty() && status()["blocks"].as_array().unwrap().len() == 2);
    assert_has(&sh("providerfs status").ok(), &["Block file /tmp/rules:1 cannot be read"]);
    assert_eq!(Puppet::named("terraform").install(&first), Err(EPERM));
    kill_server();
    assert_eq!(Puppet::named("terraform").install(&second), Err(EPERM));
    write("rules", "");
    wait_until("nothing is blocked", || status()["blocks"] == serde_json::json!([]));
    Puppet::named("terraform").install(&first).unwrap();
}

fn the_wrapper_obeys_a_block_file_of_its_own() {
    let _registry = start();
    needs("p", "1.1.0");
    sh(wrapped(&init(terraform(), "p"))).ok();
    write("rules", "what is this\nacme/demo@1.1.* # deletes buckets\n");
    for command in ["output", "init"] {
        let script = wrapped(&format!("cd p && {} {command}", terraform()));
        sh(format!("export PROVIDERFS_BLOCK_FILE=rules; {script}")).fails(&[
            NAMED[0],
            "/tmp/rules:2",
            "rules:1 cannot be read",
        ]);
    }
    sh("PROVIDERFS_BLOCK_FILE=rules providerfs block").fails(&["rules:1 cannot be read"]);
    sh("providerfs --store none block --check rules").fails(&["rules:1 cannot be read"]);
    write("rules", "acme/demo v1.1.0 # deletes buckets\n");
    assert_has(&sh("providerfs --store none block --check rules").ok(), &["acme/demo@1.1.0", "deletes buckets"]);
    assert!(!fs::exists("none").unwrap());
}

fn a_file_that_is_misspelt_or_gone_keeps_the_release_out() {
    let registry = Registry::public();
    registry.everywhere("demo", "1.0.0");
    registry.everywhere("demo", "1.1.0");
    needs("old", "1.0.0");
    needs("new", "1.1.0");
    write("rules", "");
    // On a mount, as in the chart, only the server knows of the file.
    let setting = if is_alone() { "export PROVIDERFS_BLOCK_FILE=/tmp/rules" } else { ":" };
    if !is_alone() {
        mount("--block-file rules");
    }
    let (client, run) = (terraform(), |script: &str| sh(format!("{setting}; {}", wrapped(script))));
    run(&init(client, "old")).ok();
    let cases = [
        (Some("\nacme/demo@^1.1"), "/tmp/rules:2 cannot be read"),
        (None, "cannot read the block file /tmp/rules"),
        (Some("acme/demo@v1.1.0 # one"), "is blocked: one"),
        (Some("acme/demo 1.1.0 # two"), "is blocked: two"),
    ];
    for (text, message) in cases {
        sh(text.map_or("rm rules".to_owned(), |text| format!("echo '{text}' >next && mv next rules"))).ok();
        let mark = message.trim_start_matches("is blocked");
        wait_until("the mount has read it", || is_alone() || has(&sh("providerfs status").ok(), mark));
        run(&init(client, "new")).fails(&[message]);
        assert!(is_alone() || sh(init(client, "new")).code == 1);
        run(&format!("cd old && {client} init && {client} output")).ok();
        assert!(!published().iter().any(|path| path.contains("1.1.0")));
    }
    write("rules", "");
    wait_until("the mount has read it", || is_alone() || status()["blocks"] == serde_json::json!([]));
    run(&init(client, "new")).ok();
}

fn so_does_a_store_that_is_out_of_reach() {
    need_root();
    let _registry = start();
    needs("1001/p", "1.1.0");
    let run = |script: &str| sh(as_user(1001, &format!("export HOME=/tmp/1001; unset PROVIDERFS_STORE; cd; {script}")));
    sh("chown -R 1001 1001").ok();
    run("providerfs block acme/demo@1.1.0 --reason 'deletes buckets'").ok();
    sh("chown -R 0 1001/.local/share/providerfs").ok();
    run(&wrapped(&init(terraform(), "p"))).fails(&["may be blocked", "/tmp/1001/.local/share/providerfs"]);
    assert_eq!(sh("find 1001/p -name terraform-provider-demo").ok(), "");
    sh("chown -R 1001 1001").ok();
    run(&wrapped(&init(terraform(), "p"))).fails(&NAMED);
}

fn the_rules_outlive_a_deleted_store() {
    let _registry = start();
    needs("p", "1.1.0");
    let init = wrapped(&init(terraform(), "p"));
    sh("providerfs block acme/demo@1.1.0 --reason 'deletes buckets' && rm -r store").ok();
    sh(&init).fails(&NAMED);
    if !is_alone() {
        // A live mount remembers them even without the copy, and the next mount has the copy again.
        sh("rm -r store store.blocks.json && providerfs mount").ok();
        sh(&init).fails(&NAMED);
        sh("providerfs unmount && rm -r store").ok();
        sh(&init).fails(&NAMED);
    }
    sh("providerfs unblock acme/demo@1.1.0 && test ! -e store.blocks.json").ok();
    sh(&init).ok();
}

fn a_rule_that_could_match_nothing_is_refused() {
    for arguments in [
        "a/b@latest --reason x",
        "a/b@1.0.0,2.0.0 --reason x",
        "'a/b@^1' --reason x",
        "a/b",
        "a/b --reason ''",
        "--reason x",
    ] {
        assert_has(&sh(format!("providerfs block {arguments}")).exits(2).err, &["error:"]);
    }
    sh("providerfs block a/b --reason \"$(printf 'one\\nforged \\033[2J')\"")
        .says(&["matches nothing that is in the store now"]);
    assert_eq!(sh("providerfs block").ok().lines().count(), 2);
    write("store/blocks.json", "{");
    sh("providerfs block").fails(&["blocks.json is damaged", "delete it"]);
    sh("rm store/blocks.json && providerfs block | grep -q a/b").ok();
}

fn a_blocked_tflint_plugin_is_not_installed() {
    let upstream = Upstream::start();
    let script = wrapped(&lint(&upstream.release_ruleset(program("")), "p"));
    sh("providerfs block acme/tflint-ruleset-demo@0.1.0 --reason bad").ok();
    sh(&script).fails(&[if is_alone() { "is blocked: bad" } else { "operation not permitted" }]);
    assert_eq!(sh("find cache -type f").ok(), "");
    sh("providerfs unblock acme/tflint-ruleset-demo@0.1.0").ok();
    sh(&script).ok();
}

fn users(selector: &str) -> Vec<String> {
    let rows = sh(format!("providerfs users --json {selector}")).json();
    let mut all: Vec<String> = rows
        .as_array()
        .unwrap()
        .iter()
        .map(|row| format!("{} {}", row["uid"], row["directory"].as_str().unwrap()))
        .collect();
    all.sort();
    all
}

fn users_are_remembered_after_the_package_has_gone() {
    let _registry = start();
    for (project, version) in [("a", "1.1.0"), ("b c", "1.1.0"), ("d", "1.0.0")] {
        needs(project, version);
        sh(wrapped(&init(terraform(), &format!("'{project}'")))).ok();
    }
    wait_until("all are recorded", || users("").len() == 3);
    sh("providerfs remove --dry-run 'acme/*@> 1.0'").says(&["would remove", "acme/demo@1.1.0", "providerfs users"]);
    assert_eq!(published().len(), 2);
    sh("providerfs block demo@1.1.0 --reason bad && providerfs gc --keep-generations 1").ok();
    assert_eq!(users("'acme/*@> 1.0'"), ["0 /tmp/a", "0 /tmp/b c"]);
    assert_has(&sh("providerfs users demo@1.0.0").ok(), &["acme/demo@1.0.0", "root /tmp/d"]);
    sh("touch -d '31 days ago' store/used/* && providerfs gc").ok();
    assert_eq!(users(""), ["0 /tmp/d"]);
}

fn the_record_of_users_is_bounded() {
    need_root();
    let package = Package::small("demo", "1.0.0").import();
    mount("--allow-other");
    sh(format!("for n in $(seq 140); do mkdir $n && (cd $n && {}); done", package.executable())).ok();
    sh(as_user(1001, &package.executable())).ok();
    wait_until("the last is recorded", || users("").contains(&"1001 /tmp".to_owned()) && users("").len() == 128);
}
