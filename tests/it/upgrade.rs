//! Live mounts of earlier releases, reloaded into this build. `tests/run` builds those releases.

use crate::support::*;

tests![
    a_live_mount_of_the_last_release_reloads_into_this_build: ALL,
    an_install_goes_on_with_the_bytes_that_it_had_written: ANY,
    no_run_fails_meanwhile: BOTH,
    a_mount_that_cannot_be_handed_over_is_left_as_it_is: ANY,
];

const LAST_RELEASE: &str = "2c4b53a";
/// Its supervisor has no socket to hand its mount over on.
const FIRST_RELEASE: &str = "642a023";

const UPGRADE: &str = "cp bin/providerfs home/new && mv home/new home/providerfs && providerfs reload";

fn mount_with(release: &str) {
    let program = format!("/tmp/tools/releases/{release}/debug");
    if !fs::exists(&program).unwrap() {
        harness::leave_out("needs builds of earlier releases: run tests/run in a full clone");
    }
    need_fuse();
    sh(format!("cp {program} home/providerfs && home/providerfs mount {}", read_path_flag())).ok();
}

fn a_live_mount_of_the_last_release_reloads_into_this_build() {
    mount_with(LAST_RELEASE);
    let _upstream = Upstream::mirror(&[NULL, RANDOM]);
    let package = Package::small("demo", "1.0.0").import();
    let apply = paused_apply("project");
    let unread = fs::File::open(format!("{}/LICENSE", package.directory())).unwrap();
    // This build's wrapper works on that release's server too.
    project("before");
    sh(wrapped(&init_and_plan(terraform(), "before"))).ok();

    sh(UPGRADE).says(&["serves /tmp/cache"]);
    sh(format!("cmp /proc/{}/exe bin/providerfs", server_pid())).ok();
    assert_eq!(std::io::read_to_string(unread).unwrap().as_bytes(), package.entries[0].2);
    project("after");
    sh(wrapped(&init_and_plan(terraform(), "after"))).ok();
    kill_server();
    write("project/go", "");
    assert_has(&apply.wait().ok(), &["4 added"]);
}

/// That release keeps a file's last bytes in the journal. These go round the end of its ring buffer.
fn an_install_goes_on_with_the_bytes_that_it_had_written() {
    mount_with(LAST_RELEASE);
    let package = Package::new("demo", "1.0.0", noise(1, 540_000));
    let mut installer = Puppet::between_files(&package);
    installer.must(&["create", &package.executable(), "493"]);
    let (first, last) = package.entries[1].2.split_at(500_000);
    for (index, piece) in [first, &last[..30_000], &last[30_000..]].into_iter().enumerate() {
        if index == 2 {
            sh(UPGRADE).says(&["serves /tmp/cache"]);
        }
        write("piece", piece);
        installer.must(&["write-from", "/tmp/piece"]);
    }
    installer.must(&["chmod", &package.executable(), "493"]);
    installer.must(&["close"]);
    installer.read_back(&package).unwrap();
    assert_eq!(tree(&package.directory()), tree(&package.unpack_into("plain")));
}

fn no_run_fails_meanwhile() {
    mount_with(LAST_RELEASE);
    all_pass(cold_runs_beside(harness::size("LOOPS", 3, 12), || {
        sh(UPGRADE).says(&["serves /tmp/cache"]);
        kill_server();
    }));
    assert_nothing_leaks();
}

fn a_mount_that_cannot_be_handed_over_is_left_as_it_is() {
    mount_with(FIRST_RELEASE);
    let package = Package::small("demo", "1.0.0").import();
    let server = server_pid();
    sh(UPGRADE).fails(&["nothing has changed", "`providerfs unmount` and mount again"]);
    assert_eq!((server_pid(), sh(package.executable()).ok().as_str()), (server, "demo 1.0.0"));
    sh(format!("providerfs unmount && providerfs mount && providerfs reload && {}", package.executable())).ok();
}
