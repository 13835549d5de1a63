//! Outages, kills and a full disk.

use super::{demo, demo_project, remarks, saved};
use crate::support::*;

tests![
    a_locked_project_passes_with_the_registry_down: ANY,
    a_full_store_leaves_the_download_to_the_client: ANY,
    the_next_in_line_downloads_when_the_first_is_killed: ANY,
    a_download_outlives_the_server: ANY,
    a_kill_at_any_moment_leaves_a_sound_lock_file: ANY,
    a_damaged_package_is_not_locked: ANY,
    inits_in_one_directory_take_turns: ANY,
    a_store_in_the_data_directory_is_left_alone: ANY,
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
        for lock in [&complete, &mac] {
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

fn a_full_store_leaves_the_download_to_the_client() {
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
    let second = background(format!("export PROVIDERFS_REMEMBER_FOR=0; {}", wrapped(&init(terraform(), "second"))));
    let signatures = || registry.requests().iter().filter(|request| request.path == release.signature).count();
    wait_until("the second waits", || signatures() == 2);
    signal(first.pid(), Signal::SIGKILL);
    assert_eq!((first.wait().code, sh("ls -A p").ok().as_str()), (137, "main.tf"));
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
    assert!(fs::read_to_string(format!("p/{LOCK_FILE}")).ok().is_none_or(|text| text == bare), "{run:?}");
    sh("providerfs verify --repair").ok();
    sh(wrapped(&init(terraform(), "p"))).ok();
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
