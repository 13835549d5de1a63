//! Storms of bare clients on the mount.

use std::cell::RefCell;

use crate::measure::*;
use crate::repository::*;
use crate::support::*;

tests![warm_with_lock_files: ANY, cold_with_no_lock_files: ANY];

/// Also records the servers' share of all the CPU time.
fn compare_storms(work: &str, peer: &str, run: impl Fn(Subject) -> Sample) {
    let shares: RefCell<[Vec<f64>; 5]> = RefCell::default();
    Comparison::of_the_mount(&format!("Storm: {work}"), peer, rounds()).run(|subject| {
        let sample: Sample = run(subject);
        if subject != Subject::Peer {
            shares.borrow_mut()[subject as usize].push(100.0 * subject.server_seconds() / sample.cpu);
        }
        subject.clear();
        sample
    });
    let [_, passthrough, fallback, ..] = shares.into_inner();
    let value: String = format!("passthrough {:.1}%, fallback {:.1}%", median(passthrough), median(fallback));
    figure(&format!("The server's share of the CPU time: {work}"), value);
}

fn warm_with_lock_files() {
    let _registry: Registry = registry();
    compare_storms("warm, lock files", "plain directory", |subject| {
        subject.fill("warm");
        let directories: Vec<String> = fresh_projects(storm_size(), LockKind::Full);
        time(|| run_all(&format!("TF_PLUGIN_CACHE_DIR={}", subject.directory()), &directories))
    });
}

fn cold_with_no_lock_files() {
    let _registry: Registry = registry();
    compare_storms("cold, no lock files", "no cache", |subject| {
        let directories: Vec<String> = fresh_projects(storm_size(), LockKind::Missing);
        time(|| match subject {
            Subject::Peer => run_all("TF_PLUGIN_CACHE_DIR=", &directories),
            _ => {
                sh(subject.command(&format!("mount {}", subject.flag()))).ok();
                run_all(&format!("TF_PLUGIN_CACHE_DIR={}", subject.directory()), &directories);
            }
        })
    });
}
