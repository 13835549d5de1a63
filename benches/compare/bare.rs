//! What the mount costs a client that runs without the wrapper.

use crate::measure::*;
use crate::repository::*;
use crate::support::*;

tests![storm: ANY, first_install: ANY, large_cache: ANY];

const MOUNTS_AND_PEER: [Subject; 3] = [Subject::Peer, Subject::Passthrough, Subject::Fallback];
const PEER: &str = "a plain cache";

/// Gives each subject the packages of a directory that is laid out as a cache.
fn start_with(packages: &str) {
    for subject in MOUNTS_AND_PEER {
        sh(format!("cp -r {packages} {}", subject.directory())).ok();
        subject.start();
    }
}

fn timed_init(subject: Subject) -> f64 {
    sh("rm -rf p/.terraform").ok();
    seconds(|| drop(sh(format!("{}; {}", subject.for_bare_client(), init(terraform(), "p"))).ok()))
}

fn storm() {
    let _registry: Registry = registry();
    start_with("warm");
    compare("Bare client: warm storm, lock files", PEER, &MOUNTS_AND_PEER, rounds(), |subject| {
        let directories: Vec<String> = fresh_projects(LockKind::Full);
        seconds(|| run_all(&subject.for_bare_client(), &directories))
    });
}

fn first_install() {
    let _registry: Registry = registry();
    project("p");
    compare("Bare client: `init` that installs two new providers", PEER, &MOUNTS_AND_PEER, 4 * rounds(), |subject| {
        subject.start();
        let seconds: f64 = timed_init(subject);
        subject.clear();
        seconds
    });
}

fn large_cache() {
    let _registry: Registry = registry();
    for index in 0..998 {
        Package::small(&format!("p{}", index / 10), &format!("1.{}.0", index % 10)).unpack_into("warm");
    }
    sh("cp -r model p").ok();
    start_with("warm");
    sh("sync").ok();
    compare("Bare client: `init` with 1,000 packages cached", PEER, &MOUNTS_AND_PEER, 4 * rounds(), timed_init);
}
