//! Parallel runs share one transfer, and do not wait for one that is in trouble.

use std::time::Duration;

use super::*;

tests![
    a_cold_storm_transfers_each_history_once: MOUNTED_AND_ALONE,
    nobody_waits_for_a_stalled_clone: ANY,
    everybody_waits_for_a_slow_clone_that_makes_progress: ANY,
];

fn a_cold_storm_transfers_each_history_once() {
    let (host, commit) = host_with("net");
    release_module("label", "v1", &[("main.tf", &output("label"))]);
    let _sshd = host.start_ssh();
    sh("cp key home/.ssh/id_ed25519").ok();
    let sources =
        [format!("git::{}?ref={commit}", host.url("net")), "git::ssh://git@localhost/tmp/git/label?ref=v1".into()];
    let storm = |expected: &str| {
        let run = |index: usize| {
            project_calling(&format!("p/{index}"), &[&sources[0], &sources[1]]);
            wrapped(&init(clients()[index % 3], &format!("p/{index}")))
        };
        all_pass(in_parallel(15, (0..storm_size()).map(run)));
        assert_eq!(
            sh("cat p/*/.terraform/modules/m1/main.tf | sort -u | grep value").ok().trim(),
            format!("value = {expected:?}")
        );
    };
    storm("label");
    assert_eq!(host.packs(), 2);
    release_module("label", "v1", &[("main.tf", &output("moved"))]);
    storm("moved");
    assert_eq!(host.packs(), 3);
}

fn nobody_waits_for_a_stalled_clone() {
    let (host, _) = host_with("net");
    let source = format!("git::{}?ref=v1", host.url("net"));
    host.traffic().fault = Some(Fault::Stall(100));
    project_calling("stalled", &[&source]);
    let mut stalled = background(wrapped(&init(terraform(), "stalled")));
    wait_until("the clone stalls", || host.traffic().fault.is_none());
    assert_eq!(["a", "b"].map(|directory| packs_of_init(&host, directory, &source)), [1, 0]);
    assert!(stalled.is_running());
}

fn everybody_waits_for_a_slow_clone_that_makes_progress() {
    let host = GitHost::start();
    sh("mkdir git/big; head -c 12M /dev/urandom >git/big/blob").ok();
    release_module("big", "v1", &[("main.tf", "")]);
    let source = format!("git::{}?ref=v1", host.url("big"));
    // The transfer takes longer than anybody waits for a silent one.
    host.traffic().pace = Some((128 << 10, Duration::from_millis(100)));
    project_calling("slow", &[&source]);
    let slow = background(wrapped(&init(terraform(), "slow")));
    wait_until("the transfer begins", || host.traffic().pace.is_none());
    assert_eq!(packs_of_init(&host, "p", &source), 0);
    slow.wait().ok();
}
