//! A storm: 30 projects with `null` and `random`, 15 at a time, `init` then `plan`, from a loopback registry.

use crate::support::*;

pub const PROJECTS: usize = 30;

/// Also leaves a plain cache of both providers in `warm`, and a locked project in `model`.
pub fn registry() -> Registry {
    let registry: Registry = Registry::public();
    registry.release_real(&[NULL, RANDOM]);
    project("model");
    sh(format!("mkdir warm && export TF_PLUGIN_CACHE_DIR=/tmp/warm && {}", init(terraform(), "model"))).ok();
    registry
}

/// Makes the projects in `repo` anew.
pub fn fresh_projects(kind: LockKind) -> Vec<String> {
    sh("rm -rf repo").ok();
    let lock: Option<String> = kind.make(terraform(), "model");
    let directories: Vec<String> = projects("/tmp/repo", PROJECTS);
    for directory in &directories {
        write(format!("{directory}/terragrunt.hcl"), "");
        lock.iter().for_each(|text| write(format!("{directory}/{LOCK_FILE}"), text));
    }
    sh("sync").ok();
    directories
}

/// `setup` is a script that runs before each client.
pub fn run_all(setup: &str, directories: &[String]) {
    let script = |directory: &String| format!("{setup}; {}", init_and_plan(terraform(), directory));
    in_parallel(15, directories.iter().map(script)).into_iter().for_each(|run| drop(run.ok()));
}
