//! `fetch` from a registry that real clients install from too.

use serde_json::json;

use crate::support::*;

tests![
    one_fetch_serves_a_storm_on_a_read_only_mount: ANY,
    fetches_at_the_same_moment_share_their_downloads: ANY,
    control_clients_at_the_same_moment_each_download: ANY,
    a_waiting_fetch_takes_over_from_a_killed_one: ANY,
    overlapping_fetches_do_not_wait_for_each_other: ANY,
    both_clients_agree_with_what_is_fetched: ANY,
    constraints_pick_what_terraform_picks: ANY,
    several_platforms_make_one_generation: ANY,
    what_a_client_installed_is_checked_once: ANY,
    what_is_unknown_says_what_there_is: ANY,
    prefetch_fills_the_mount_and_only_warns: ANY,
    downloads_report_their_progress: ANY,
];

/// Projects of `null` and `random`, with the lock file that Terraform makes from this registry.
fn locked_projects(count: usize) -> (Registry, Vec<String>) {
    let registry = Registry::public();
    registry.release_real(&[NULL, RANDOM]);
    project("model");
    sh(format!("unset TF_PLUGIN_CACHE_DIR; {}", init(terraform(), "model"))).ok();
    let directories = projects("repo", count);
    directories.iter().for_each(|one| write(format!("{one}/{LOCK_FILE}"), read(format!("model/{LOCK_FILE}"))));
    (registry, directories)
}

fn one_fetch_serves_a_storm_on_a_read_only_mount() {
    let (registry, directories) = locked_projects(storm_size());
    let before = registry.downloads();
    assert!(!sh("providerfs fetch --lock repo").exits(0).err.contains("warning"));
    assert_eq!((registry.downloads() - before, generation()), (2, 1));
    let requests = registry.requests().len();
    sh("providerfs fetch hashicorp/null@3.3.0 --lock repo").says(&["present"]);
    assert_eq!((registry.requests().len(), generation()), (requests, 1));
    mount("--read-only");
    all_pass(storm(&directories));
    assert_eq!(registry.downloads() - before, 2);
}

fn fetches_at_the_same_moment_share_their_downloads() {
    let (registry, _) = locked_projects(storm_size());
    let before = registry.downloads();
    registry.hold_zips(true);
    let fetches: Vec<_> =
        (0..15).map(|index| background(format!("providerfs fetch --lock repo 2>{index}.log"))).collect();
    let waits = |index| fs::read_to_string(format!("{index}.log")).is_ok_and(|log| log.contains("waiting for another"));
    wait_until("all but the downloaders wait", || (0..15).filter(|index| waits(*index)).count() >= 13);
    registry.hold_zips(false);
    all_pass(fetches.into_iter().map(Background::wait).collect());
    assert_eq!((registry.downloads() - before, published()), (2, vec![NULL.path(), RANDOM.path()]));
    assert_eq!(bytes_in("store/staging"), 0);
}

fn control_clients_at_the_same_moment_each_download() {
    let registry = Registry::private();
    let (package, _) = registry.small("demo", "1.0.0");
    fs::create_dir("cache").unwrap();
    registry.hold_zips(true);
    let _clients = ["a", "b"].map(|name| {
        project_of(name, &[&package]);
        background(init(terraform(), name))
    });
    wait_until("both download", || registry.downloads() == 2);
}

fn a_waiting_fetch_takes_over_from_a_killed_one() {
    let registry = Registry::private();
    let (package, _) = registry.small("demo", "1.0.0");
    registry.hold_zips(true);
    let first = background(format!("exec providerfs fetch {}", package.selector()));
    wait_until("it downloads", || registry.downloads() == 1);
    let second = background(format!("touch log; providerfs fetch {} 2>log", package.selector()));
    wait_until("the second waits", || fs::read_to_string("log").is_ok_and(|log| log.contains("waiting for another")));
    signal(first.pid(), Signal::SIGKILL);
    assert_eq!(first.wait().code, 137);
    registry.hold_zips(false);
    second.wait().ok();
    assert_eq!((published(), fs::read_dir("store/staging").unwrap().count()), (vec![package.path()], 0));
}

fn overlapping_fetches_do_not_wait_for_each_other() {
    let registry = Registry::private();
    let names: Vec<String> = (0..8).map(|index| registry.small(&format!("p{index}"), "1.0.0").0.selector()).collect();
    let script = |index: usize| {
        format!("providerfs fetch {} {} {}", names[index % 8], names[(index + 3) % 8], names[7 - index % 8])
    };
    all_pass(in_parallel(16, (0..16).map(script)));
    assert_eq!((registry.downloads(), published().len()), (8, 8));
}

fn both_clients_agree_with_what_is_fetched() {
    let registry = Registry::public();
    registry.release_real(&[NULL, RANDOM]);
    for (client, flag) in [(terraform(), ""), (tofu(), "--client opentofu")] {
        project(client);
        let output = sh(format!("unset TF_PLUGIN_CACHE_DIR; {}", init_and_plan(client, client))).ok();
        let report = sh(format!("providerfs fetch {flag} --json hashicorp/null random@'~> 3.0'")).json();
        let lock = read(format!("{client}/{LOCK_FILE}"));
        for package in report["packages"].as_array().unwrap() {
            let row = list().into_iter().find(|row| row["address"] == package["address"]).unwrap();
            assert_has(&lock, &["address", "h1", "zh"].map(|field| row[field].as_str().unwrap()));
            assert_has(&output, &[&format!("key ID {}", row["origin"]["signing_key"].as_str().unwrap())]);
        }
    }
    assert_eq!((published().len(), generation()), (4, 2));
    assert_has(&sh("providerfs list").ok(), &[&format!("{} fetch registry.opentofu.org", registry.key.id())]);
}

fn constraints_pick_what_terraform_picks() {
    let registry = Registry::private();
    let versions = "0.0.0 0.0.3 0.1.0 0.1.7 0.9.0 1.0.0 1.2.0 1.2.3 1.2.9 1.3.0-rc1 1.3.0 1.10.0 2.0.0-alpha 2.0.0 2.1.0-beta1 \
                    2.1.0-beta.2 2.5.1 3.0.0+m 4.0.0-rc1";
    let address = versions.split(' ').map(|version| registry.small("demo", version).0.address).last().unwrap();
    let table = [
        "1.2",
        "= 1.2",
        "=1.2.3",
        "1",
        "1.02",
        " 1.2.3 ",
        "1.2.4",
        "0.0.0",
        "3.0.0",
        "3.0.0+m",
        "!= 3.0.0",
        "!= 3.0.0+m",
        "> 1",
        "> 3",
        ">= 3",
        ">= 0",
        "< 2",
        "< 1.3",
        "<= 1.2",
        "<= 1.2.3",
        "< 0.0.3",
        "<= 3.0.0",
        "< 1.3.0-rc2",
        "~> 0",
        "~> 0.0",
        "~> 0.1",
        "~> 0.0.1",
        "~> 0.1.0",
        "~> 1",
        "~> 1.2",
        "~>1.2.0",
        "~> 1.2.3",
        "~> 1.3.0",
        "~> 2",
        "~> 2.1.0",
        "~> 3.0",
        "~> 4.0",
        "~> 1.3.0-rc1",
        "~> 2.1.0-beta1",
        "~> 2.0-alpha",
        "2.1.0-beta1",
        "= 2.1.0-beta.2",
        ">= 2.1.0-beta1, < 2.2",
        ">= 4.0.0-rc1",
        "2.1.0-beta1, >= 2.0",
        "2.1.0-beta1, >= 2.1",
        "2.0.0-alpha, ~> 1.0",
        "1.3.0-rc1, ~> 1.2.0",
        "1.3.0-rc1, < 1.3",
        "1.3.0-rc1, != 1.3.0-rc1",
        ">= 1.0, < 2.0, != 1.10.0",
        ">1.2,<1.3",
        "~> 1.2, ~> 1.2.3",
        "1.2.3, 1.2.9",
        "1.2.3, 1.2.3",
        "> 2, < 1",
        "~> 1.0, != 1.10",
        "v1.2.3",
        "^1.2",
        "1.*",
        "1.x",
        "1 || 2",
        "1.0 - 2.0",
        ">=  1.0",
        "=> 1",
        "== 1.2.3",
        "~ 1.2",
        "1.2.3.4",
        ">= 1 < 2",
        "1.2.3,",
        ",",
    ];
    let mut picks = 0;
    for (index, constraint) in table.into_iter().enumerate() {
        let wanted = Package { address: address.clone(), version: constraint.into(), entries: vec![] };
        project_of(&index.to_string(), &[&wanted]);
        let theirs = sh(format!("unset TF_PLUGIN_CACHE_DIR; {}", init(terraform(), &index.to_string())));
        let theirs =
            (theirs.code == 0).then(|| read(format!("{index}/{LOCK_FILE}")).split('"').nth(5).unwrap().to_owned());
        let ours = sh(format!("providerfs fetch --json '{address}@{constraint}'"));
        let ours = (ours.code == 0).then(|| ours.json()["packages"][0]["version"].as_str().unwrap().to_owned());
        assert_eq!(ours, theirs, "{constraint:?}");
        if theirs.is_some() {
            picks += 1;
            sh(format!("providerfs fetch --lock {index}")).ok();
        }
    }
    println!("{} constraints agree; {picks} of them pick a version", table.len());
    assert!(picks >= 40);
}

fn several_platforms_make_one_generation() {
    let registry = Registry::private();
    let package = registry.own(Package::small("demo", "1.0.0"));
    registry.release_for(&package, &[PLATFORM, "darwin_arm64", "windows_amd64"]);
    project_of("p", &[&package]);
    sh(format!("unset TF_PLUGIN_CACHE_DIR; {}", init(terraform(), "p"))).ok();
    let run = sh(format!("providerfs fetch --lock p --platform {PLATFORM} --platform darwin_arm64")).exits(0);
    assert_eq!((published().len(), generation(), run.err.matches("warning").count()), (2, 1, 1));

    // The command that it gives does fix the lock file.
    assert_has(&run.err, &["an h1: hash for darwin_arm64 is missing", "downloads again"]);
    sh(run.err.split('`').nth(1).unwrap()).ok();
    assert!(!sh("providerfs fetch --lock p --platform darwin_arm64").exits(0).err.contains("warning"));
}

fn what_a_client_installed_is_checked_once() {
    let registry = Registry::private();
    let (package, _) = registry.small("demo", "1.0.0");
    mount("");
    project_of("p", &[&package]);
    sh(init(terraform(), "p")).ok();
    write("only-zh.hcl", lock_text(&package, &[&package.zh()]));
    for _ in 0..2 {
        sh("providerfs fetch --lock only-zh.hcl").says(&["present"]);
        assert_eq!((registry.downloads(), generation()), (2, 2));
    }
    assert_eq!(list()[0]["origin"]["signing_key"], registry.key.id());

    let other = registry.own(Package::new("demo", "1.0.0", "published again"));
    registry.release(&other);
    write("other.hcl", lock_text(&other, &[&other.zh()]));
    sh("providerfs fetch --lock other.hcl").fails(&["other contents", "providerfs remove"]);
    assert_eq!(sh(package.executable()).ok(), "demo 1.0.0");
}

fn what_is_unknown_says_what_there_is() {
    let registry = Registry::public();
    registry.small("demo", "1.0.0");
    registry.release_for(&Package::small("demo", "1.1.0"), &["darwin_arm64", "freebsd_386"]);
    registry.put("/v1/providers/-/demo/versions", Reply::json(&json!({ "id": "acme/demo", "versions": [] })));
    for (wanted, parts) in [
        ("hashicorp/demo", ["no such provider in registry.terraform.io", "there is registry.terraform.io/acme/demo"]),
        ("acme/missing@1.0.0", ["acme/missing", "no such provider"]),
        ("acme/demo@'~> 2'", ["acme/demo@~> 2.0", "there is 1.1.0, 1.0.0"]),
        ("acme/demo@1.0.1", ["no version", "there is 1.1.0, 1.0.0"]),
        ("acme/demo", ["acme/demo@1.1.0", "it has darwin_arm64, freebsd_386"]),
    ] {
        sh(format!("providerfs fetch {wanted}")).fails(&parts);
    }
    assert_has(&sh("providerfs fetch acme/demo@^1").exits(2).err, &["version constraint", "~> 1.2"]);
    assert_eq!(generation(), 0);
    let run = sh("providerfs fetch --json acme/missing acme/demo@1").exits(1);
    assert_has(&run.out, &["\"outcome\": \"added\"", "\"source\": \"registry.terraform.io/acme/missing\""]);
    assert_eq!(published().len(), 1);
}

fn prefetch_fills_the_mount_and_only_warns() {
    let (registry, _) = locked_projects(3);
    write(format!("repo/broken/{LOCK_FILE}"), "provider {");
    write(format!("repo/gone/{LOCK_FILE}"), lock_text(&Package::small("gone", "1.0.0"), &[]));
    // The store is the live mount's, although the command names none.
    mount("--read-only");
    let before = registry.downloads();
    let command = format!("{} -chdir=0 init", terraform());
    let run = sh(format!("unset PROVIDERFS_STORE; cd repo && providerfs run --prefetch -- {command}")).exits(0);
    assert_has(
        &run.err,
        &["warning: ./broken/.terraform.lock.hcl:1", "warning: cannot fetch registry.terraform.io/acme/gone"],
    );
    assert_eq!(registry.downloads() - before, 2);
}

fn downloads_report_their_progress() {
    let registry = Registry::private();
    let packages = ["a", "b", "c"].map(|name| registry.own(Package::new(name, "1.0.0", noise(1, 1 << 20))));
    let all: String =
        packages.iter().map(|package| (registry.release(package), format!(" {}", package.address)).1).collect();
    registry.hold_zips(true);
    let plain = background(format!("providerfs fetch {all}"));
    wait_until("all three download at once", || registry.downloads() == 3);
    registry.hold_zips(false);
    let plain = plain.wait().exits(0).err;
    assert!(plain.matches("downloading").count() == 3 && !plain.contains(['\r', '\x1b']), "{plain}");
    let script =
        format!("TERM=xterm script -qec 'stty cols 150 rows 9; providerfs --store other fetch {all}' /dev/null");
    assert_has(&sh(script).ok(), &["downloading", "/1.00 MiB"]);
}
