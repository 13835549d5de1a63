//! `providerfs stats`, against what the servers themselves have counted.

use serde_json::{Value, json};

use crate::support::*;

tests![
    a_mixed_storm_agrees_with_the_registry: ANY,
    counts_outlive_restarts_and_match_the_metrics: ANY,
    a_client_that_is_started_by_its_path_is_named_with_a_remedy: ANY,
    each_download_has_its_reason: MOUNTED_AND_ALONE,
    modules_are_counted_and_listed: MOUNTED_AND_ALONE,
    nobody_sees_another_users_directories: ANY,
    counts_that_cannot_be_kept_fail_no_run: ALONE,
];

fn stats() -> Value {
    sh("providerfs stats --json").json()
}

fn demo_project(directory: &str) {
    let _ = fs::remove_dir_all(directory);
    project_of(directory, &[&Package { address: "acme/demo".into(), ..Package::small("demo", "1.0.0") }]);
}

/// What the latest run says of its providers or modules, as `NAME RESULT [REASON]`. The modules `a` and `b` share one
/// download, and a client may begin with either.
fn latest(kind: &str) -> Vec<String> {
    let describe = |item: &Value| {
        let words = ["name", "result", "reason"].into_iter().filter_map(|field| item[field].as_str());
        words.collect::<Vec<_>>().join(" ").replace("registry.terraform.io/", "").replace("module.b ", "module.a ")
    };
    let stats = sh("providerfs stats --json --recent 1").json();
    let mut items: Vec<String> = stats["recent"][0][kind].as_array().unwrap().iter().map(describe).collect();
    items.sort();
    items
}

fn a_mixed_storm_agrees_with_the_registry() {
    let registry = Registry::public();
    registry.release_real(&[NULL, RANDOM]);
    mount("");
    let clients = [terraform(), tofu(), tool("terraform-1.5.7"), tool("tofu-1.9.1")];
    project("model");
    let locks = clients.map(|client| LOCK_KINDS.map(|kind| kind.make(client, "model")));
    let before = registry.downloads();
    let script = |(index, directory): (usize, &String)| {
        locks[index % 4][index % 3].iter().for_each(|text| write(format!("{directory}/{LOCK_FILE}"), text));
        let script = init(clients[index % 4], directory);
        if index / 4 % 2 == 0 { script } else { wrapped(&script) }
    };
    all_pass(in_parallel(15, projects("p", storm_size().max(16)).iter().enumerate().map(script)));
    let stats = stats();
    assert_eq!(stats["providers"]["downloads"], registry.downloads() - before, "{stats:#}");
    let by_program = stats["not_wrapped"].as_object().unwrap();
    // These names are symlinks, so the kernel's 15 bytes are all that is known.
    assert_eq!(by_program.keys().collect::<Vec<_>>(), [&clients[0][..15], clients[2], clients[1], clients[3]]);
    assert_eq!(stats["providers"]["reasons"]["not_wrapped"], by_program.values().flat_map(Value::as_u64).sum::<u64>());
    assert_has(
        &sh("providerfs stats").ok(),
        &["MISSED THE WRAPPER", clients[1], "not_wrapped the client was started without"],
    );
}

fn counts_outlive_restarts_and_match_the_metrics() {
    let registry = Registry::public();
    let size = registry.everywhere("demo", "1.0.0").0.zip().len();
    sh("providerfs stats").says(&["nothing has been counted yet"]);
    assert!(!fs::exists("store").unwrap());
    mount("--metrics 127.0.0.1:9742");
    let mut rounds = 0;
    let mut round = || {
        for script in [wrapped(&init(terraform(), "p")), init(terraform(), "p")] {
            demo_project("p");
            sh(script).ok();
        }
        rounds += 1;
        let providers = &stats()["providers"];
        assert_eq!(providers["reasons"], json!({ "first_use": 1, "not_wrapped": rounds }));
        assert_eq!([&providers["hits"], &providers["downloaded_bytes"]], [rounds - 1, (rounds + 1) * size]);
        assert_eq!(status()["savings"]["downloads"], registry.downloads());
        let bare = format!("providerfs_downloads_total{{reason=\"not_wrapped\"}} {rounds} ");
        let hits = format!("providerfs_hits_total {} ", rounds - 1);
        assert_has(
            &ask_metrics_port("/metrics"),
            &[&bare, &hits, "providerfs_module_downloads_total{reason=\"first_use\"} 0"],
        );
    };
    round();
    kill_server();
    round();
    sh("providerfs reload").ok();
    round();
    unmount();
    assert_eq!(stats()["providers"]["downloads"], 4);
    mount("--metrics 127.0.0.1:9742");
    round();
}

fn a_client_that_is_started_by_its_path_is_named_with_a_remedy() {
    let registry = Registry::public();
    registry.everywhere("demo", "1.0.0");
    mount("");
    sh(format!("install -D bin/{} 'my tools/terraform'", tool("terraform-1.5.7"))).ok();
    let run = || {
        demo_project("p");
        sh(wrapped("cd p; '../my tools/terraform' init")).ok();
    };
    run();
    let named =
        "/tmp/my tools/terraform in /tmp/p ran without the wrapper registry.terraform.io/acme/demo@1.0.0: downloaded";
    assert_has(&sh("providerfs stats").ok(), &[named]);
    let advice = || sh(wrapped("providerfs doctor | grep ^wrapper")).ok();
    sh(advice().split('`').nth(1).unwrap()).says(&["wrapped /tmp/my tools/terraform"]);
    assert_has(&advice(), &["wrapper ok"]);
    run();
    run();
    assert_eq!(latest("providers"), ["acme/demo@1.0.0 hit"]);
}

fn each_download_has_its_reason() {
    let registry = Registry::public();
    let (package, _) = registry.everywhere("demo", "1.0.0");
    let client = terraform();
    let run = |script: &str, expected: &str| {
        sh(wrapped(&format!("cd p; {script}"))).ok();
        assert_eq!(latest("providers"), [format!("acme/demo@1.0.0 {expected}")], "{script}");
        assert_eq!(stats()["providers"]["downloads"], registry.downloads(), "{script}");
    };
    let fresh = |script: &str, expected: &str| {
        demo_project("p");
        run(script, expected);
    };
    let (init, empty) = (format!("{client} init"), "providerfs gc --max-size 0 --min-idle 0s");
    fresh(&init, "download first_use");
    fresh(&init, "hit");
    run(&init, "installed");
    fresh(&format!("TF_CLI_CONFIG_FILE=/dev/fd/0 {init} <<EOF\nEOF"), "download piped_config");
    fresh(&format!("TF_PLUGIN_CACHE_DIR= PROVIDERFS_NO_MOUNT= {init}"), "download no_cache");

    fresh(&init, "hit");
    sh(wrapped(&format!("cd p; {empty}; {client} providers; {empty}; providerfs fetch acme/demo; {empty}"))).ok();
    assert_eq!(["restored", "fetched"].map(|why| stats()["providers"]["reasons"][why].clone()), [1, 1]);

    demo_project("module");
    commit("module");
    sh("rm -rf p").ok();
    write("p/main.tf", "module \"remote\" {\n  source = \"git::file:///tmp/module\"\n}\n");
    run(&init, "download unforeseen");
    assert_eq!(latest("modules"), ["module.remote local"]);

    // The registry gives other bytes under that name. Those replace what a client installed, but not what was verified.
    for (bytes, reason) in [("new", "unproven"), ("newer", "not_stored")] {
        registry.release(&package.clone().with("extra", 0o644, bytes));
        fresh(&init, &format!("download {reason}"));
    }
    sh(empty).ok();

    registry.add(&package);
    registry.put(&format!("/mirror/{}/1.0.0.zip", package.address), Reply::bytes(package.zip()));
    install_from(&format!("network_mirror {{\n  url = {:?}\n}}", registry.url("/mirror/")));
    fresh(&init, "download first_use");
    fresh(&init, "download no_hash");
    package.unpack_into("unpacked");
    install_from_directory("/tmp/unpacked");
    fresh(&init, "local");
    assert_has(
        &sh("providerfs stats --recent 2").ok(),
        &["no_hash the source gives no hash", "demo@1.0.0: downloaded (no_hash)"],
    );
}

fn modules_are_counted_and_listed() {
    let (host, files) = (GitHost::start(), Upstream::start());
    release_module("private", "v1", &[("main.tf", ""), ("part/main.tf", "")]);
    let archive = Package { entries: vec![("main.tf".into(), 0o644, Vec::new())], ..Package::small("m", "1.0.0") };
    files.put("/m.zip", Reply::bytes(archive.zip()));
    let (url, zip) = (host.url("private").replace("://", &format!("://{GIT_LOGIN}@")), files.url("/m.zip"));
    let sources = [
        ("a", format!("git::{url}?ref=v1")),
        ("b", format!("git::{url}//part?ref=v1")),
        ("c", format!("git::{url}?depth=1")),
        ("d", zip),
    ];
    let calls: String =
        sources.iter().map(|(name, source)| format!("module {name:?} {{\n  source = {source:?}\n}}\n")).collect();
    // A directory's name is outside text too.
    let directory = "p\u{1b}[2J\nq";
    write(format!("{directory}/main.tf"), calls);
    let run =
        |command: &str| sh(wrapped(&format!("cd '{directory}'; {}", command.replace("CLIENT", terraform())))).ok();
    let others = ["module.c download shallow", "module.d download not_cacheable"];
    let expect = |first: &str| {
        assert_eq!(latest("modules"), [&format!("module.a ({}) {first}", host.url("private")), others[0], others[1]]);
    };
    run("CLIENT init");
    expect("download first_use");
    run("CLIENT get -update");
    expect("hit");
    release_module("private", "v2", &[("new.tf", "")]);
    run("CLIENT init -upgrade");
    expect("download changed");
    run("CLIENT init");
    assert!(latest("modules").is_empty());
    run("PROVIDERFS_NO_MODULE_CACHE=1 CLIENT get -update");
    assert_eq!(latest("modules"), ["a", "c", "d"].map(|name| format!("module.{name} download turned_off")));
    write("gone/main.tf", format!("module \"m\" {{\n  source = \"git::{}?depth=1\"\n}}\n", host.url("gone")));
    sh(wrapped(&init(terraform(), "gone"))).fails(&["Failed to download module"]);

    let modules = &stats()["modules"];
    assert_eq!([&modules["hits"], &modules["downloads"], &modules["unmeasured"]], [1, 11, 9]);
    assert!(["saved_bytes", "downloaded_bytes", "download_milliseconds"].iter().all(|field| modules[field] != 0));
    assert_has(&sh("providerfs stats").ok(), &["terraform-1.15.5 get in /tmp/p\\u{1b}[2J\\nq passed in"]);
    assert_eq!(sh("grep -rl s3cr3t store").out, "");
}

fn nobody_sees_another_users_directories() {
    need_root();
    let registry = Registry::public();
    registry.everywhere("demo", "1.0.0");
    mount("--allow-other --allow-install 1001,1002");
    let script =
        |uid: u32, script: &str| sh(as_user(uid, &format!("unset PROVIDERFS_STORE; export HOME=/tmp/{uid}; {script}")));
    // The last may not install, so it keeps its counts too.
    for uid in [1001, 1002, 1003] {
        demo_project(&format!("{uid}/secret-{uid}"));
        sh(format!("chown -R {uid} {uid}")).ok();
        script(uid, &wrapped(&init(terraform(), &format!("{uid}/secret-{uid}")))).ok();
    }
    for (uid, hits) in [(1001, 1), (1002, 1), (1003, 2)] {
        let stats = script(uid, "providerfs stats --json").json();
        assert_eq!([&stats["providers"]["hits"], &stats["providers"]["downloads"]], [hits, 1]);
        let directories: Vec<&Value> =
            stats["recent"].as_array().unwrap().iter().map(|run| &run["directory"]).collect();
        assert_eq!(directories, [&json!(format!("/tmp/{uid}/secret-{uid}"))]);
    }
    script(1001, &format!("rm -r 1001/secret-1001/.terraform*; {}", init(terraform(), "1001/secret-1001"))).ok();
    assert_eq!(stats()["providers"]["reasons"]["not_wrapped"], 1);
    assert!(!sh("providerfs stats --json; providerfs status --json; cat store/savings.json").ok().contains("secret"));
}

fn counts_that_cannot_be_kept_fail_no_run() {
    let registry = Registry::public();
    registry.everywhere("demo", "1.0.0");
    let run = || {
        demo_project("p");
        sh(wrapped(&init(terraform(), "p"))).exits(0).err
    };
    run();
    let usual = run();
    sh("head -c 999 /dev/urandom | tee store/savings.json >store/runs.jsonl").ok();
    assert_eq!(run(), usual);
    assert_eq!((&stats()["providers"]["hits"], latest("providers").len()), (&json!(1), 1));
    let held = fs::File::open("store/savings.json").unwrap();
    held.lock().unwrap();
    assert_eq!(run(), usual);
    sh("rm store/savings.json store/runs.jsonl; mkdir store/savings.json store/runs.jsonl").ok();
    assert_eq!(run(), usual);

    write("p/broken.tf", "{");
    sh("rmdir store/runs.jsonl").ok();
    sh(wrapped(&init(terraform(), "p"))).fails(&["Error"]);
    assert_has(&sh("providerfs stats").ok(), &["init in /tmp/p failed after"]);
}
