//! Outages, kills and a full disk.

use super::{demo, demo_project, indirect_project, provider_says, remarks, saved};
use crate::support::*;

tests![
    a_locked_project_passes_with_the_registry_down: ANY,
    a_proxys_refusal_is_no_outage: MOUNTED_AND_ALONE,
    a_closed_registry_that_nothing_needs_is_no_outage: MOUNTED_AND_ALONE,
    a_full_store_leaves_the_package_in_the_working_directory: ANY,
    the_next_in_line_downloads_when_the_first_is_killed: ANY,
    a_download_outlives_the_server: ANY,
    a_kill_at_any_moment_leaves_a_sound_lock_file: ANY,
    a_damaged_package_is_not_locked: ANY,
    inits_in_one_directory_take_turns: ANY,
    a_store_in_the_data_directory_is_left_alone: ANY,
    a_panic_in_fetch_stops_nothing: ANY,
];

fn a_locked_project_passes_with_the_registry_down() {
    let (registry, ..) = demo();
    let discovery = "/.well-known/terraform.json";
    let up = registry.get(discovery);
    for client in CLIENTS.map(tool) {
        let run = |flags: &str| sh(wrapped(&format!("{} {flags}", init(client, "p"))));
        sh("rm -rf p/.terraform*").ok();
        let mac = LockKind::Mac.make(client, "p").unwrap();
        run("").ok();
        let complete = read(format!("p/{LOCK_FILE}"));

        registry.put(discovery, Reply::status(503));
        sh("rm -r p/.terraform").ok();
        sh(format!("export TF_REGISTRY_DISCOVERY_RETRY=0; {}", init(client, "p"))).fails(&["Error: Failed to"]);
        // With a `provider_installation` block, a client ignores implied mirrors.
        for (lock, rc) in [(&complete, "provider_installation {\ndirect {}\n}"), (&complete, ""), (&mac, "")] {
            write("home/.terraformrc", rc);
            sh("rm -rf p/.terraform").ok();
            write(format!("p/{LOCK_FILE}"), lock);
            let passed = run("").exits(0);
            assert!(!format!("{passed:?}").contains("Error") && has(&passed.err, "source is down"), "{passed:?}");
            assert_eq!(read(format!("p/{LOCK_FILE}")), complete, "{client}");
            assert_eq!(
                sh("ls p/.terraform; p/.terraform/providers/*/*/*/*/*/terraform-provider-demo").ok(),
                "providers\ndemo 1.0.0"
            );
        }
        run("-upgrade").fails(&["Error: Failed to"]);

        // A later run must be able to reach the registry again.
        registry.put(discovery, up.clone());
        let (other, _) = registry.small(&format!("for-{}", client.replace('.', "-")), "1.0.0");
        project_of("more", &[&other]);
        write("p/call.tf", "module \"more\" {\n  source = \"../more\"\n}\n");
        sh(init(client, "p")).ok();
        fs::remove_file("p/call.tf").unwrap();
    }
}

fn a_proxys_refusal_is_no_outage() {
    let (registry, ..) = demo();
    sh(wrapped(&init(terraform(), "p"))).ok();
    let through = |status: u16| {
        let proxy = Upstream::with(0, None);
        proxy.put(&format!("{HOST}:443"), Reply::status(status));
        sh(format!(
            "rm -rf p/.terraform; export HTTPS_PROXY=http://localhost:{}; {}",
            proxy.port,
            wrapped(&init(terraform(), "p"))
        ))
    };
    for status in [403, 405, 407] {
        through(status).fails(&["Error: Failed to query"]);
    }
    through(502).says(&["source is down"]);
    registry.put("/v1/providers/acme/demo/versions", Reply::status(403));
    sh(wrapped(&init(terraform(), "p"))).fails(&["Error: Failed to query"]);
}

fn a_closed_registry_that_nothing_needs_is_no_outage() {
    let (registry, demo, _) = demo();
    let closing = Registry::private();
    let (old, _) = closing.small("old", "1.0.0");
    project_of("p", &[&demo, &old]);
    sh(wrapped(&init(terraform(), "p"))).ok();
    closing.put("/.well-known/terraform.json", Reply::status(503));
    // The module that takes the old provider's place needs one that is not locked yet.
    project_of("module", &[&registry.small("new", "1.0.0").0]);
    commit("module");
    indirect_project("p");
    // The lock file may also have a provider that the configuration is seen to need.
    sh("cp -a p q && sed -i '/acme.demo/,/^}/d' p/.terraform.lock.hcl").ok();
    project_of("q/local", &[&demo]);
    write("q/call.tf", "module \"local\" {\n  source = \"./local\"\n}\n");
    sh("cp -a p r").ok();
    for (directory, rc) in [("p", ""), ("q", ""), ("r", "provider_installation {\ndirect {}\n}")] {
        write("home/.terraformrc", rc);
        sh(wrapped(&init(terraform(), directory))).ok();
        assert_has(&read(format!("{directory}/{LOCK_FILE}")), &["acme/new"]);
    }
}

fn a_full_store_leaves_the_package_in_the_working_directory() {
    small_store("2m");
    let (registry, demo, _) = demo();
    let large = registry.own(Package::new("large", "1.0.0", noise(1, 3 << 20)));
    registry.release(&large);
    ["p", "bare"].iter().for_each(|directory| project_of(directory, &[&demo, &large]));
    let bare = bare_lock_file(terraform(), "bare");
    for _lock_file in ["missing", "full"] {
        // The packages cannot be renamed into a volume.
        sh("umount p/.terraform/providers; mkdir -p p/.terraform/providers && mount -t tmpfs none p/.terraform/providers").ok();
        let run = sh(wrapped(&init(terraform(), "p"))).exits(0);
        assert!(remarks(&run).lines().count() == 1 && has(&run.err, "disk is full"), "{run:?}");
        assert_eq!((read(format!("p/{LOCK_FILE}")), tree_of_links("p")), (bare.clone(), tree_of_links("bare")));
    }
    assert_eq!(published(), [demo.path()]);
    assert_nothing_leaks();
}

fn tree_of_links(project: &str) -> String {
    sh(format!("cd {project} && find -L .terraform -type f -exec sha256sum {{}} + | sort")).ok()
}

fn the_next_in_line_downloads_when_the_first_is_killed() {
    let (registry, _, release) = demo();
    demo_project("second");
    registry.hold_zips(true);
    let first = background(wrapped(&init(terraform(), "p")));
    wait_until("the first downloads", || registry.downloads() == 1);
    // Its requests show how far it has come.
    let second = background(wrapped(&init(terraform(), "second")));
    let signatures = || registry.requests().iter().filter(|request| request.path == release.signature).count();
    wait_until("the second waits", || signatures() == 2);
    signal(first.pid(), Signal::SIGKILL);
    assert_eq!((first.wait().code, sh("ls p").ok().as_str()), (137, "main.tf"));
    wait_until("the second downloads", || registry.downloads() == 2);
    registry.hold_zips(false);
    assert_eq!((remarks(&second.wait().exits(0)).as_str(), saved("downloads")), ("", 1));
    assert_nothing_leaks();
}

fn a_download_outlives_the_server() {
    let (registry, package, _) = demo();
    registry.hold_zips(true);
    let run = background(wrapped(&init(terraform(), "p")));
    wait_until("it downloads", || registry.downloads() == 1);
    kill_server();
    registry.hold_zips(false);
    assert_eq!(remarks(&run.wait().exits(0)), "");
    assert_eq!((published(), counter("rewrites")), (vec![package.path()], 0));
}

fn a_kill_at_any_moment_leaves_a_sound_lock_file() {
    let (_registry, ..) = demo();
    let path = format!("p/{LOCK_FILE}");
    for kind in [LockKind::Mac, LockKind::Missing] {
        sh("rm -rf p/.terraform").ok();
        let before = kind.make(terraform(), "p");
        let bare = bare_lock_file(terraform(), "p");
        // Each round kills the wrapper at a later one of its calls that change a name, until it gets through.
        for round in 1.. {
            sh("rm -rf p/.terraform*").ok();
            before.iter().for_each(|text| write(&path, text));
            let calls = "?rename,renameat,renameat2,?symlink,symlinkat,?unlink,unlinkat";
            let strace = format!("strace -o /dev/null -e trace={calls} -e inject={calls}:signal=KILL:when={round}");
            let killed = sh(wrapped(&format!("cd p && {strace} {} init", terraform())));
            let left = fs::read_to_string(&path).ok();
            if left != before {
                let left = left.unwrap();
                assert!(
                    left.ends_with("}\n") && left.lines().all(|line| bare.contains(line)),
                    "{kind:?} {round}: {left}"
                );
            }
            sh(wrapped(&init(terraform(), "p"))).ok();
            assert_eq!(tree_of_links("p").lines().count(), 2, "{kind:?} {round}");
            assert_eq!(
                (read(&path), sh("find p -name '.[lp]*'").ok()),
                (bare.clone(), String::new()),
                "{kind:?} {round}"
            );
            if killed.code == 0 {
                assert!(round > 1);
                break;
            }
        }
    }
}

fn a_damaged_package_is_not_locked() {
    let (_registry, package, _) = demo();
    sh(format!("providerfs fetch {}", package.selector())).ok();
    demo_project("bare");
    let bare = bare_lock_file(terraform(), "bare");
    damage(&package.entries[1].2);
    let run = sh(wrapped(&init(terraform(), "p")));
    assert_has(&run.err, &["providerfs verify --repair"]);
    assert_eq!((run.code, read(format!("p/{LOCK_FILE}")), provider_says("p")), (0, bare.clone(), "demo 1.0.0".into()));
    sh("providerfs verify --repair").ok();
    assert_eq!(remarks(&sh(format!("rm -r p/.terraform*; {}", wrapped(&init(terraform(), "p")))).exits(0)), "");
    assert_eq!(read(format!("p/{LOCK_FILE}")), bare);
}

fn inits_in_one_directory_take_turns() {
    let (registry, ..) = demo();
    all_pass(in_parallel(6, vec![wrapped(&init(terraform(), "p")); 6]));
    assert_eq!(registry.downloads(), 1);
    demo_project("bare");
    assert_eq!(read(format!("p/{LOCK_FILE}")), bare_lock_file(terraform(), "bare"));
}

fn a_store_in_the_data_directory_is_left_alone() {
    let _demo = demo();
    unmount();
    let variables = "export TF_DATA_DIR=/tmp/data PROVIDERFS_STORE=/tmp/data/providerfs";
    sh(format!("{variables}; {}", wrapped(&init(terraform(), "p")))).ok();
    assert_eq!(sh(format!("{variables}; providerfs verify --json")).json()["blobs"], 2);
}

fn a_panic_in_fetch_stops_nothing() {
    let (_registry, package, _) = demo();
    // No thread can have such a stack, and the HTTP library panics when it cannot start the one that looks a name up.
    let fault = "export RUST_MIN_STACK=1000000000000000;";
    sh(format!("{fault} providerfs fetch acme/demo")).fails(&["panicked", "met a bug"]);
    sh(format!("{fault} providerfs fetch --optional acme/demo")).says(&["met a bug"]);
    write(format!("p/{LOCK_FILE}"), lock_text(&package, &[&package.zh()]));
    assert_has(
        &sh(format!("{fault} cd p; providerfs run --no-mount --prefetch -- sh -c 'exit 7'")).exits(7).err,
        &["met a bug"],
    );
    sh(format!("providerfs wrap wrappers --name {0} && {fault} cd p && ../wrappers/{0} init", terraform()))
        .says(&["leaving"]);
    assert_eq!(sh("p/.terraform/providers/*/*/*/*/*/terraform-provider-demo").ok(), "demo 1.0.0");
    sh("providerfs --store /proc/none fetch --optional acme/demo").says(&["nothing more was fetched"]);
}
