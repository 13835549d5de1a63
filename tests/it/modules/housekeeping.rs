//! Git mirrors in `list`, `gc`, `verify` and `doctor`, and in a store that is kept between jobs.

use super::*;

tests![
    mirrors_are_listed_checked_and_collected: MOUNTED_AND_ALONE,
    a_mounts_size_limit_covers_mirrors: ANY,
    status_shows_the_owner_the_size_with_mirrors_beside_the_limit: ANY,
    a_stale_mirror_goes_with_no_gc: ALONE,
    a_store_that_a_ci_system_has_kept_needs_no_git_host: ALONE,
];

fn two_mirrors() -> (GitHost, [String; 2]) {
    let (host, commit) = host_with("net");
    release_module("old", "v1", &[("main.tf", "")]);
    let sources = [format!("git::{}?ref={commit}", host.url("net")), format!("git::{}?ref=v1", host.url("old"))];
    project_calling("p", &[&sources[0], &sources[1]]);
    sh(wrapped(&init(terraform(), "p"))).ok();
    (host, sources)
}

fn backdate_old(days: u32) {
    sh(format!("touch -d '{days} days ago' $(grep -l /old store/modules/*/mirror.json)")).ok();
}

fn doctor_says() -> String {
    sh("providerfs doctor | grep ^modules").ok()
}

fn mirrors_are_listed_checked_and_collected() {
    let (host, sources) = two_mirrors();
    let (whole, net, old) = (installed("p"), host.url("net"), host.url("old"));
    assert_has(&sh("providerfs list").ok(), &["MODULE REPOSITORY", &net, &old, "public"]);
    assert!(list().is_empty());
    assert_has(&doctor_says(), &["ok 2 git mirrors", "/tmp/store"]);
    sh("providerfs verify").says(&["all is sound", "2 git mirrors"]);

    backdate_old(3);
    let total: u64 = mirrors().iter().map(|mirror| mirror["size"].as_u64().unwrap()).sum();
    assert_eq!(total, bytes_in("store/modules"));
    for (flags, taken) in
        [("--older-than 4d".to_owned(), 0), (format!("--max-size {total}"), 0), ("--older-than 2d".to_owned(), 1)]
    {
        assert_eq!(
            sh(format!("providerfs gc --dry-run --json {flags}")).json()["modules"].as_array().unwrap().len(),
            taken
        );
    }
    sh(format!("providerfs gc --min-idle 0s --max-size {}", total - 1))
        .says(&[&format!("collected the git mirror of {old}")]);
    sh("providerfs gc --max-size 0").says(&[&format!("within --min-idle: {net}")]);
    assert_eq!(sh("providerfs gc --json --max-size 0 --min-idle 0s").json()["size"], 0);
    assert_eq!((bytes_in("store/modules"), installed("p")), (0, whole));
    sh(wrapped(&format!("cd p; {} plan", terraform()))).ok();

    assert_eq!(packs_of_init(&host, "q", &sources[0]), 1);
    sh("rm store/modules/*/repository/objects/pack/*.idx").ok();
    sh("providerfs verify").fails(&[&format!("the git mirror of {net} is damaged"), "verify --repair"]);
    let advice = doctor_says();
    assert_has(&advice, &["warning", &net]);
    sh(advice.split('`').nth(3).unwrap()).says(&["deleted the git mirror"]);
    sh("providerfs verify").ok();
}

fn a_mounts_size_limit_covers_mirrors() {
    let (host, commit) = host_with("net");
    sh("providerfs --store elsewhere mount --max-size 1 --min-idle 0s").ok();
    project_calling("p", &[&format!("git::{}?ref={commit}", host.url("net"))]);
    sh(format!("unset PROVIDERFS_STORE; {}", wrapped(&init(terraform(), "p")))).ok();
    wait_until("the mount collects", || sh("grep 'collected the git mirror' elsewhere/logs/*").code == 0);
    assert_eq!(read("p/.terraform/modules/m0/main.tf"), output("1"));
}

fn status_shows_the_owner_the_size_with_mirrors_beside_the_limit() {
    need_root();
    two_mirrors();
    let size = bytesize::ByteSize(bytes_in("store/modules")).display().iec();
    for (flags, limit) in [("", "with no limit"), ("--max-size 5Gi", "of a limit of 5.0 GiB")] {
        sh(format!("providerfs unmount && providerfs mount --allow-other {flags}")).ok();
        assert_has(&sh("providerfs status").ok(), &[&format!("Disk {size}, {limit}")]);
        assert!(!sh(as_user(1001, "providerfs status")).ok().contains("Disk"));
    }
}

fn a_stale_mirror_goes_with_no_gc() {
    let (host, _) = two_mirrors();
    backdate_old(31);
    release_module("new", "v1", &[("main.tf", "")]);
    packs_of_init(&host, "q", &format!("git::{}", host.url("new")));
    assert_eq!(
        mirrors().iter().map(|mirror| mirror["url"].clone()).collect::<Vec<_>>(),
        [host.url("net"), host.url("new")]
    );
}

fn a_store_that_a_ci_system_has_kept_needs_no_git_host() {
    let (host, sources) = two_mirrors();
    // Such a cache may keep neither times nor empty files and directories.
    sh("cp -r store kept && find kept -empty -delete && rm -rf store p").ok();
    host.traffic().is_down = true;
    project_calling("p", &[&sources[0]]);
    sh(format!("export PROVIDERFS_STORE=kept; {}", wrapped(&init(terraform(), "p")))).ok();
    assert_eq!(read("p/.terraform/modules/m0/main.tf"), output("1"));
}
