//! Real clients, one situation at a time.

use crate::support::*;

tests![
    lock_files_and_trees_are_those_of_a_plain_directory: ANY,
    odd_addresses_get_the_tree_that_terraform_makes: ANY,
    an_unpacked_mirror_with_odd_files_is_copied_whole: ANY,
    a_read_only_mount_serves_locked_projects: BOTH,
    the_mount_is_a_filesystem_mirror_with_no_network: BOTH,
    the_aws_provider_installs_and_validates_in_little_memory: BOTH,
    a_killed_terraform_publishes_nothing: ANY,
    a_full_disk_fails_one_provider_and_a_retry_passes: ANY,
    tofu_passes_its_lock_on_and_an_interrupted_waiter_leaves: ANY,
    a_second_user_installs_only_if_allowed: ANY,
    a_version_published_again_needs_remove: BOTH,
    a_saved_plan_applies_after_gc_and_a_remount: ANY,
    working_directories_survive_the_first_mount: ANY,
    an_apply_finishes_although_the_server_is_killed: ALL,
    reuse_cached_stops_repeat_downloads: ANY,
];

/// Zips with everything that extraction treats specially.
fn odd_packages() -> Vec<Package> {
    let small = |name| Package::small(name, "1.0.0");
    vec![
        small("nested").with("docs/a/b.md", 0o644, "b").with("empty", 0o644, "").with("locked", 0o444, "read-only"),
        small("order").with("a/b", 0o644, "1").with("a.b", 0o644, "2").with("B", 0o755, "3"),
        small("directories").with("docs/", 0o755, "").with("docs/x", 0o644, "x").with("bare/", 0o755, ""),
        small("unclean").with("./x", 0o644, "x").with("a//y", 0o644, "y").with("back\\slash", 0o644, "z"),
        small("link").with("latest", libc::S_IFLNK | 0o777, "LICENSE"),
        small("twice").with("read_me", 0o755, "the first, and longer").with("read#me", 0o644, "the last"),
        small("names").with("sp ace é", 0o644, "1").with(".hidden", 0o644, "2"),
    ]
}

fn lock_files_and_trees_are_those_of_a_plain_directory() {
    let upstream = Upstream::mirror(&[NULL]);
    let packages = odd_packages();
    packages.iter().for_each(|package| upstream.add(package));
    let lock_file = |client: &str, cache: &str, name: &str| {
        let directory = format!("{client}/{name}");
        project_of(&directory, &packages.iter().collect::<Vec<_>>());
        write(format!("{directory}/null.tf"), "resource \"null_resource\" \"a\" {}\n");
        sh(format!("export TF_PLUGIN_CACHE_DIR={cache}; {}", init(tool(client), &directory))).ok();
        read(format!("{directory}/{LOCK_FILE}"))
    };
    for client in CLIENTS {
        sh("rm -rf plain store && mkdir plain").ok();
        mount("");
        let plain = lock_file(client, "/tmp/plain", "plain");
        assert_eq!(plain.matches("\"h1:").count(), packages.len() + 1);
        for (cache, name) in [("", "none"), ("/tmp/cache", "cold"), ("/tmp/cache", "warm")] {
            assert_eq!(lock_file(client, cache, name), plain, "{client}, {name}");
        }
        sh("find plain -name '*.lock' -delete").ok();
        assert_eq!(tree("cache"), tree("plain"), "{client}");
        assert!(list().iter().all(|package| plain.contains(package["h1"].as_str().unwrap())));
        unmount();
    }

    // An import of the same zips gives the same again.
    let installed = list();
    sh("rm -r store").ok();
    packages.iter().for_each(|package| drop(package.pack_into("zips")));
    sh("providerfs import zips").ok();
    mount("");
    assert_eq!(tree(&format!("cache/{HOST}")), tree(&format!("plain/{HOST}")));
    assert!(list().iter().all(|package| installed.iter().any(|other| other["h1"] == package["h1"])));
}

fn odd_addresses_get_the_tree_that_terraform_makes() {
    let odd = |address: &str, version| Package {
        address: address.to_owned(),
        ..Package::small(&address.rsplit('/').next().unwrap().to_lowercase(), version)
    };
    let typed = [
        odd("registry.terraform.io/DataDog/datadog", "6.0.0-beta1"),
        odd("registry.terraform.io/acme/vault", "1.0.0+ent"),
        odd("localhost:8443/a/b", "1.0.0"),
        odd("MÜNCHEN.example/a/c", "2.0.0"),
    ];
    for package in &typed {
        Package { address: package.address.to_lowercase(), ..package.clone() }.pack_into("mirror");
        write("loose.zip", package.zip());
        sh(format!("providerfs --store imported import loose.zip --as {}@{}", package.address, package.version)).ok();
    }
    install_from_directory("/tmp/mirror");
    mount("");
    sh("mkdir plain && providerfs --store imported mount second").ok();
    for cache in ["plain", "cache"] {
        project_of(&format!("for-{cache}"), &typed.iter().collect::<Vec<_>>());
        sh(format!("export TF_PLUGIN_CACHE_DIR=/tmp/{cache}; {}", init(terraform(), &format!("for-{cache}")))).ok();
    }
    assert_has(&tree("plain"), &["/datadog/datadog/6.0.0-beta1/", "1.0.0+ent", "./localhost:8443/a/b", "münchen"]);
    assert_eq!((tree("cache"), tree("second")), (tree("plain"), tree("plain")));
}

fn an_unpacked_mirror_with_odd_files_is_copied_whole() {
    let packages = &odd_packages()[..3];
    packages.iter().for_each(|package| drop(package.unpack_into("mirror")));
    install_from_directory("/tmp/mirror");
    mount("");
    for client in CLIENTS.map(tool) {
        for cache in ["", "/tmp/cache"] {
            let directory = format!("{client}/{}", cache.len());
            project_of(&directory, &packages.iter().collect::<Vec<_>>());
            sh(format!("export TF_PLUGIN_CACHE_DIR={cache}; {}", init(client, &directory))).ok();
        }
        sh(format!("cmp {client}/*/{LOCK_FILE}")).ok();
    }
    assert_eq!(tree("cache"), tree("mirror"));
}

/// Fills the store with `null` and `random` under both hosts, and leaves each client's lock file.
fn fill_and_lock() -> Upstream {
    let upstream = Upstream::mirror(&[NULL, RANDOM]);
    mount("");
    for client in CLIENTS.map(tool) {
        project(client);
        sh(init(client, client)).ok();
        fs::remove_dir_all(format!("{client}/.terraform")).unwrap();
    }
    unmount();
    upstream
}

fn a_read_only_mount_serves_locked_projects() {
    let upstream = fill_and_lock();
    let downloads = upstream.downloads();
    mount("--read-only");
    all_pass(in_parallel(5, CLIENTS.map(|client| init_and_plan(client, client))));
    assert_eq!(upstream.downloads(), downloads);
    project("unlocked");
    sh(init(terraform(), "unlocked")).fails(&["read-only file system"]);
    assert_logged(&["the mount is read-only", "lock file"]);
}

fn the_mount_is_a_filesystem_mirror_with_no_network() {
    fill_and_lock();
    mount("--read-only");
    install_from_directory("/tmp/cache");
    let script = |client| {
        let rest = init_and_plan(client, client);
        format!("rm {client}/{LOCK_FILE} && unset TF_PLUGIN_CACHE_DIR && unshare --net sh -c '{rest}'")
    };
    all_pass(in_parallel(5, CLIENTS.map(script)));
}

fn aws_project(directory: &str) {
    let requirement = "terraform {\nrequired_providers {\naws = { source = \"hashicorp/aws\" }\n}\n}";
    write(format!("{directory}/main.tf"), format!("{requirement}\nresource \"aws_vpc\" \"a\" {{}}\n"));
}

fn the_aws_provider_installs_and_validates_in_little_memory() {
    let _upstream = Upstream::mirror(&[AWS]);
    mount("");
    aws_project("first");
    sh(format!("cd first && {0} init && {0} validate", terraform())).ok();
    assert_eq!(published(), [AWS.path()]);
    assert!(list()[0]["size"].as_u64().unwrap() > 1_300_000_000);
    println!("{:.1} MiB resident at most", peak_resident_mib());
    assert!(peak_resident_mib() < 64.0);
}

fn a_killed_terraform_publishes_nothing() {
    let _upstream = Upstream::mirror(&[AWS, NULL, RANDOM]);
    mount("");
    aws_project("killed");
    let client = background(init(terraform(), "killed"));
    wait_until("it is in the executable", || status()["installs"][0]["bytes"].as_u64() > Some(1 << 20));
    signal(client.pid(), Signal::SIGKILL);
    assert_eq!(client.wait().code, 137);
    wait_until("the space is back", || bytes_in("store/blobs store/staging") == 0);
    assert_eq!(generation(), 0);
    project("next");
    sh(init_and_plan(terraform(), "next")).ok();
}

fn a_full_disk_fails_one_provider_and_a_retry_passes() {
    let upstream = Upstream::mirror(&[]);
    let (large, small) = (Package::new("large", "1.0.0", noise(1, 4 << 20)), Package::small("small", "1.0.0"));
    upstream.add(&large);
    upstream.add(&small);
    small_store("2m");
    mount("");
    // Terraform 1.5 leaves the cut file in place and lists it; 1.15 unlinks it.
    for client in CLIENTS.map(tool) {
        project_of(client, &[&large, &small]);
        sh(init(client, client)).fails(&["acme/large", "no space left on device"]);
        assert!(!published().contains(&large.path()), "{client}");
    }
    assert_eq!(published(), [small.path()]);
    assert_logged(&["No space left on device", "free some space"]);
    sh("mount -o remount,size=16m store").ok();
    sh(init(terraform(), terraform())).ok();
    assert_eq!(published(), [large.path(), small.path()]);
}

fn tofu_passes_its_lock_on_and_an_interrupted_waiter_leaves() {
    let upstream = Upstream::mirror(&[NULL]);
    let make = |name: &str| write(format!("{name}/main.tf"), "resource \"null_resource\" \"a\" {}\n");
    make("model");
    sh(format!("unset TF_PLUGIN_CACHE_DIR; {}", init(tofu(), "model"))).ok();
    mount("");
    upstream.hold_zips(true);
    let mut open_files = 0;
    let [holder, interrupted, waiter] = ["holder", "interrupted", "waiter"].map(|name| {
        make(name);
        fs::copy(format!("model/{LOCK_FILE}"), format!("{name}/{LOCK_FILE}")).unwrap();
        let client = background(init(tofu(), name));
        open_files += 1;
        wait_until("it has the lock file open", || upstream.downloads() == 2 && status()["open_files"] == open_files);
        client
    });
    signal(interrupted.pid(), Signal::SIGINT);
    assert_ne!(interrupted.wait().code, 0);
    upstream.hold_zips(false);
    holder.wait().ok();
    waiter.wait().ok();
    assert_eq!(upstream.downloads(), 2, "one for the model, and one for all the rest");
}

fn a_second_user_installs_only_if_allowed() {
    need_root();
    let _upstream = Upstream::mirror(&[NULL, RANDOM]);
    let mut serial = 0;
    let mut run_as = |uid| {
        serial += 1;
        project(&format!("p{serial}"));
        sh(format!("chown {uid} p{serial}")).ok();
        sh(as_user(uid, &init_and_plan(terraform(), &format!("p{serial}"))))
    };
    mount("--allow-install 1001");
    run_as(1001).ok();
    run_as(1002).fails(&["read-only file system"]);
    assert_logged(&["uid 1002 may not install", "--allow-install 1002"]);
    for flags in ["--allow-install 1001,1002", "--allow-install any"] {
        unmount();
        mount(flags);
        run_as(1002).ok();
    }
    assert_eq!(generation(), 2);
}

fn a_version_published_again_needs_remove() {
    let upstream = Upstream::mirror(&[]);
    let (old, new) = (Package::new("demo", "1.0.0", program("old")), Package::new("demo", "1.0.0", program("new")));
    mount("");
    upstream.add(&old);
    project_of("first", &[&old]);
    sh(init(terraform(), "first")).ok();
    let mut running = Puppet::run(&old.executable()).unwrap();

    upstream.add(&new);
    project_of("second", &[&new]);
    sh(init(terraform(), "second")).fails(&["read-only file system"]);
    assert_logged(&["other contents", "providerfs remove", "registry.terraform.io/acme/demo@1.0.0"]);
    assert!(fs::read(old.executable()).unwrap() == program("old"));
    sh("providerfs remove acme/demo@1.0.0").ok();
    sh(init(terraform(), "second")).ok();
    assert!(fs::read(new.executable()).unwrap() == program("new"));
    assert_eq!(running.must(&["hash", "/proc/self/exe"]), sha256(&program("old")));
}

fn a_saved_plan_applies_after_gc_and_a_remount() {
    let _upstream = Upstream::mirror(&[NULL, RANDOM]);
    mount("");
    project("p");
    sh(init(terraform(), "p")).ok();
    Package::small("idle", "1.0.0").import();
    unmount();
    backdate(60);
    mount("");
    sh(format!("cd p && {} plan -out saved", terraform())).ok();
    sh("providerfs gc --max-size 0 --older-than 0").says(&["collected registry.terraform.io/acme/idle"]);
    unmount();
    mount("");
    assert_has(&sh(format!("cd p && {} apply saved", terraform())).ok(), &["2 added"]);
}

fn working_directories_survive_the_first_mount() {
    let _upstream = Upstream::mirror(&[NULL, RANDOM]);
    fs::create_dir("cache").unwrap();
    project("p");
    sh(init(terraform(), "p")).ok();
    mount("");
    sh(format!("cd p && {} plan", terraform())).ok();
    assert!(counter("opens") > 0);
}

fn an_apply_finishes_although_the_server_is_killed() {
    let _upstream = Upstream::mirror(&[NULL, RANDOM]);
    mount("");
    let apply = paused_apply("p");
    kill_server();
    write("p/go", "");
    assert_has(&apply.wait().ok(), &["4 added"]);
    assert_eq!(mounts(), 1);
    sh(format!("cd p && {} plan", terraform())).ok();
}

fn reuse_cached_stops_repeat_downloads() {
    need_fuse();
    let upstream = Upstream::mirror(&[NULL, RANDOM]);
    for (index, (flag, downloads)) in [("", 2), ("", 4), ("--reuse-cached", 4)].into_iter().enumerate() {
        project(&format!("p{index}"));
        sh(format!("cd p{index} && providerfs run --no-wrapper {flag} -- {} init", terraform())).ok();
        assert_eq!(upstream.downloads(), downloads);
    }
    assert_has(&sh("providerfs run --help").ok(), &["only this platform's checksum"]);
}
