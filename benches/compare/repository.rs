//! A storm: many projects with `null` and `random`, 15 at a time, `init` then `plan`, from a loopback registry.

use crate::support::*;

pub fn rounds() -> usize {
    harness::setting("ROUNDS", 3)
}

/// Also leaves a plain cache of both providers in `warm`.
pub fn registry() -> Registry {
    let registry: Registry = Registry::public();
    registry.release_real(&[NULL, RANDOM]);
    project("model");
    sh(format!("mkdir warm && export TF_PLUGIN_CACHE_DIR=/tmp/warm && {}", init(terraform(), "model"))).ok();
    registry
}

/// Makes the projects in `repo` anew.
pub fn fresh_projects(count: usize, kind: LockKind) -> Vec<String> {
    mixed_projects(count, &[kind])
}

/// The same, with these kinds of lock file in turn.
pub fn mixed_projects(count: usize, kinds: &[LockKind]) -> Vec<String> {
    sh("rm -rf repo").ok();
    let locks: Vec<Option<String>> = kinds.iter().map(|kind| kind.make(terraform(), "model")).collect();
    let directories: Vec<String> = projects("/tmp/repo", count);
    for (directory, lock) in directories.iter().zip(locks.iter().cycle()) {
        write(format!("{directory}/terragrunt.hcl"), "");
        lock.iter().for_each(|text| write(format!("{directory}/{LOCK_FILE}"), text));
    }
    sh("sync").ok();
    directories
}

/// `variables` are exported to each client.
pub fn run_all(variables: &str, directories: &[String]) {
    let script = |directory: &String| format!("export {variables}; {}", init_and_plan(terraform(), directory));
    in_parallel(15, directories.iter().map(script)).into_iter().for_each(|run| drop(run.ok()));
}
