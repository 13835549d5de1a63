//! `gc` and `mount --max-size`.

use serde_json::Value;

use crate::support::*;

tests![
    a_bounded_mount_drops_the_least_recently_used_but_not_the_running: BOTH,
    forty_versions_shrink_while_the_oldest_runs: ANY,
    what_is_held_stays_and_is_named: ANY,
    history_goes_first_and_never_holds_the_space: ANY,
    age_counts_from_the_last_use_and_a_scan_is_none: ANY,
    leftovers_go_but_live_staging_stays: ANY,
    a_mounted_generation_outlasts_its_history: ANY,
    a_full_store_still_serves_and_collects: BOTH,
    with_no_free_inode_a_repeated_use_is_recorded_and_gc_makes_room: ANY,
];

const SIZE: usize = 100_000;

fn sized(version: u64) -> Package {
    Package::new("demo", &format!("{version}.0.0"), noise(version, SIZE))
}

fn majors() -> Vec<u64> {
    list().iter().map(|row| row["version"].as_str().unwrap().split('.').next().unwrap().parse().unwrap()).collect()
}

/// Collects, and checks that a dry run said the same and changed nothing.
fn gc(flags: &str) -> Value {
    let before = tree("store/blobs") + &tree("store/generations") + &tree("store/staging");
    let mut planned = sh(format!("providerfs gc --json --dry-run {flags}")).json();
    assert_eq!(tree("store/blobs") + &tree("store/generations") + &tree("store/staging"), before);
    let done = sh(format!("providerfs gc --json {flags}")).json();
    planned["dry_run"] = false.into();
    assert_eq!((&planned, &done["size"]), (&done, &bytes_in("store/blobs").into()));
    done
}

fn a_bounded_mount_drops_the_least_recently_used_but_not_the_running() {
    let build = |version: u64| Package::new("demo", &format!("{version}.0.0"), program(&version.to_string()));
    let upstream = Upstream::mirror(&[]);
    let limit = program("").len() as u64 * 7 / 2;
    mount(&format!("--max-size {limit} --min-idle 1s"));
    let mut running = None;
    for version in 1..=10 {
        upstream.add(&build(version));
        project_of(&version.to_string(), &[&build(version)]);
        sh(init(terraform(), &version.to_string())).ok();
        running.get_or_insert_with(|| Puppet::run(&build(1).executable()).unwrap());
    }
    wait_until("the store is within its limit", || bytes_in("store/blobs") <= limit && counter("collected") == 7);
    assert_eq!(majors(), [1, 9, 10]);
    assert_eq!(running.unwrap().must(&["hash", "/proc/self/exe"]), sha256(&program("1")));
    let log = read(status()["log"].as_str().unwrap());
    let order =
        log.lines().filter(|line| line.contains(" collected ")).map(|line| line.split(['@', '.']).nth(4).unwrap());
    assert_eq!(order.collect::<String>(), "2345678");
}

fn forty_versions_shrink_while_the_oldest_runs() {
    Package::new("demo", "0.1.0", program("")).import();
    mount("");
    let mut running = Puppet::run(&Package::small("demo", "0.1.0").executable()).unwrap();
    (1..40).for_each(|version| drop(sized(version).import()));
    Puppet::named("terraform").read_back(&sized(5)).unwrap();
    gc(&format!("--min-idle 0 --max-size {}", program("").len() + SIZE * 7 / 2));
    assert_eq!(majors(), [0, 5, 38, 39]);
    running.must(&["ping"]);
}

fn what_is_held_stays_and_is_named() {
    let packages = [1, 2, 3, 4].map(|version| sized(version).import());
    backdate(9);
    sized(5).import();
    mount("");
    let _open = fs::File::open(packages[1].executable()).unwrap();
    sh("find store/used -type f -delete && providerfs pin demo@1").ok();
    write(format!("repo/{LOCK_FILE}"), lock_text(&packages[2], &[]));
    write("broken", "{");
    sh("providerfs gc --max-size 0 --keep-lock repo broken").fails(&["broken:1", "nothing was collected"]);
    assert_eq!(gc("--max-size 1KiB --keep-lock repo")["within_limit"], false);
    assert_eq!(majors(), [1, 2, 3, 5]);
    sh("providerfs gc --max-size '1 kB' --keep-lock repo").says(&[
        "above the limit of 1000 B",
        "is pinned (see `providerfs unpin`): registry.terraform.io/acme/demo@1.0.0",
        "(see `providerfs ps`): registry.terraform.io/acme/demo@2.0.0",
        "--keep-lock: registry.terraform.io/acme/demo@3.0.0",
        "--min-idle: registry.terraform.io/acme/demo@5.0.0",
    ]);
}

fn history_goes_first_and_never_holds_the_space() {
    (1..=4).for_each(|version| drop(sized(version).import()));
    sh("providerfs remove demo@4 && providerfs remove demo@3").ok();
    assert_eq!(gc("")["blobs"], 0);
    assert_eq!(gc(&format!("--min-idle 0 --max-size {}", SIZE * 7 / 2))["blobs"], 1);
    sh("providerfs rollback && providerfs rollback").ok();
    assert_eq!((&gc(&format!("--max-size {}", SIZE * 5 / 2))["within_limit"], majors()), (&true.into(), vec![1, 2]));

    // With no limit, a blob goes with the last generation that has it.
    sh("providerfs remove demo@2").ok();
    assert_eq!((&gc("--keep-generations 1")["blobs"], bytes_in("store/generations") < 2000), (&1.into(), true));
    assert_eq!(majors(), [1]);
}

fn age_counts_from_the_last_use_and_a_scan_is_none() {
    (1..=3).for_each(|version| drop(sized(version).import()));
    backdate(40);
    sized(4).import();
    mount("");
    Puppet::named("terraform").read_back(&sized(2)).unwrap();
    install_from_directory("/tmp/imported");
    project_of("p", &[&sized(4)]);
    sh(init(terraform(), "p")).ok();
    gc("--older-than 50d");
    assert_eq!(majors(), [1, 2, 3, 4]);
    gc("--older-than '30 days'");
    assert_eq!((majors(), sh(format!("ls cache/{HOST}/acme/demo")).ok()), (vec![2, 4], "2.0.0\n4.0.0".to_owned()));
}

fn leftovers_go_but_live_staging_stays() {
    mount("");
    let mut installer = Puppet::named("terraform");
    installer.unzip(&sized(1)).unwrap();
    write("store/staging/area-dead/0", "12345");
    write(format!("store/blobs/{}", sha256(b"stray")), "stray");
    write("store/generations/1.json", "{");
    assert_eq!(gc("")["freed"], 10);
    assert_eq!(sh("ls store/generations store/blobs").ok(), "store/blobs:\n\nstore/generations:");
    installer.read_back(&sized(1)).unwrap();
    assert_eq!(majors(), [1]);
}

fn a_mounted_generation_outlasts_its_history() {
    (1..=3).for_each(|version| drop(sized(version).import()));
    mount("--generation 2");
    sh("providerfs remove demo@1").ok();
    gc("--max-size 0 --min-idle 0 --keep-generations 1");
    assert_eq!(majors(), [2]);
    kill_server();
    assert!([1, 2].map(sized).iter().all(|package| fs::read(package.executable()).unwrap() == package.entries[1].2));
    unmount();
    gc("--max-size 0 --min-idle 0 --keep-generations 1");
    assert_eq!((bytes_in("store/blobs"), fs::read_dir("store/generations").unwrap().count()), (0, 2));
}

fn a_full_store_still_serves_and_collects() {
    small_store("2m");
    (1..=3).for_each(|version| drop(sized(version).import()));
    let fill = || sh("cat /dev/zero >>store/filler").fails(&["No space left"]);
    fill();
    mount("");
    assert!(fs::read(sized(3).executable()).unwrap() == sized(3).entries[1].2);
    assert_eq!(Puppet::named("terraform").install(&sized(4)), Err(libc::ENOSPC));
    Puppet::named("terraform").install(&sized(2)).unwrap();
    for left in [2, 1] {
        fill();
        sh(format!("providerfs gc --min-idle 0 --max-size {}", SIZE * left + 100)).says(&["collected"]);
        assert_eq!(majors().len(), left);
    }
    sh("providerfs verify").ok();
}

fn with_no_free_inode_a_repeated_use_is_recorded_and_gc_makes_room() {
    small_store("8m,nr_inodes=80");
    (1..=4).for_each(|version| drop(sized(version).import()));
    mount("");
    Puppet::named("terraform").read_back(&sized(1)).unwrap();
    wait_until("it is closed", || list().iter().all(|row| row["open"] == false));
    unmount();
    backdate(9);
    mount("");
    let fill = || sh("for n in $(seq 80); do mktemp -p store || exit 1; done").fails(&["No space left"]);
    fill();
    Puppet::named("terraform").read_back(&sized(1)).unwrap();
    wait_until("it is closed", || list().iter().all(|row| row["open"] == false));
    sh("providerfs remove demo@4").ok();
    fill();
    sh("providerfs gc --max-size 0").says(&["collected"]);
    assert_eq!(majors(), [1]);
    sh("providerfs verify").ok();
}
