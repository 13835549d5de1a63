//! Nobody waits for a download that is in trouble, and everybody for one that is not.
//!
//! In each test the first download never ends until the other `init` has, so a wrapper that waits for it runs into the deadline.

use std::time::Duration;

use super::{demo, demo_project, provider_says};
use crate::support::*;

tests![
    a_stopped_download_is_not_waited_for: MOUNTED_AND_ALONE,
    nor_is_one_from_another_source: MOUNTED_AND_ALONE,
    nor_is_a_stopped_fetch: MOUNTED_AND_ALONE,
    a_long_healthy_download_is_made_once: MOUNTED_AND_ALONE,
];

fn a_stopped_download_is_not_waited_for() {
    let (registry, ..) = demo();
    demo_project("q");
    registry.hold_zips(true);
    let first = background(wrapped(&init(terraform(), "p")));
    wait_until("the first downloads", || registry.downloads() == 1);
    stop(first.pid());
    registry.hold_zips(false);
    sh(wrapped(&init(terraform(), "q"))).says(&["waiting for another process"]);
    signal(first.pid(), Signal::SIGCONT);
    first.wait().ok();
    assert_eq!([provider_says("p"), provider_says("q")], ["demo 1.0.0"; 2]);
}

fn nor_is_one_from_another_source() {
    let (registry, package, _) = demo();
    registry.add(&package);
    let zip = format!("/mirror/{}/1.0.0.zip", package.address);
    registry.put(&zip, Reply::bytes(package.zip()).with(Fault::Stall(10)));
    write("slow.rc", "provider_installation {\nnetwork_mirror {\nurl = \"https://localhost/mirror/\"\n}\n}\n");
    let mut first = background(format!("export TF_CLI_CONFIG_FILE=/tmp/slow.rc; {}", wrapped(&init(terraform(), "p"))));
    wait_until("the first downloads", || registry.downloads() == 1);
    demo_project("q");
    let run = sh(wrapped(&init(terraform(), "q"))).exits(0);
    assert!(!run.err.contains("waiting") && first.is_running(), "{run:?}");
}

fn nor_is_a_stopped_fetch() {
    let (registry, ..) = demo();
    let packages: Vec<Package> = (0..14).map(|index| registry.small(&format!("n{index}"), "1.0.0").0).collect();
    project_of("p", &packages.iter().collect::<Vec<_>>());
    registry.hold_zips(true);
    let selectors: Vec<String> = packages.iter().map(Package::selector).collect();
    let fetch = background(format!("exec providerfs fetch {}", selectors.join(" ")));
    wait_until("it downloads", || registry.downloads() > 0);
    stop(fetch.pid());
    registry.hold_zips(false);
    // Six packages are waited for at once, and after those none.
    let run = sh(wrapped(&init(terraform(), "p"))).exits(0);
    assert!((1..=6).contains(&run.err.matches("waiting for another").count()), "{run:?}");
}

fn a_long_healthy_download_is_made_once() {
    let (registry, ..) = demo();
    let package = registry.own(Package::new("large", "1.0.0", noise(1, 12 << 20)));
    let release = registry.release(&package);
    // It takes twelve seconds, which is longer than any silence is waited for.
    registry
        .put(&release.zip, Reply { pace: Some((64 << 10, Duration::from_millis(64))), ..Reply::bytes(package.zip()) });
    let directories = ["a", "b", "c"];
    directories.iter().for_each(|directory| project_of(directory, &[&package]));
    let fetch = format!("providerfs fetch {}", package.selector());
    all_pass(in_parallel(
        4,
        directories.map(|directory| wrapped(&init(terraform(), directory))).into_iter().chain([fetch]),
    ));
    assert_eq!(registry.downloads(), 1);
}
