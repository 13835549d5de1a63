//! Many projects with `null` and `random`, 15 at a time, `init` then `plan`, from a loopback registry.

use crate::measure::*;
use crate::support::*;

tests![warm_with_lock_files: ANY, cold_with_prefetch: ANY, cold_with_reuse_cached: ANY, cold_with_no_settings: ANY];

fn registry() -> Registry {
    let registry: Registry = Registry::public();
    registry.release_real(&[NULL, RANDOM]);
    project("model");
    sh(format!("mkdir warm && export TF_PLUGIN_CACHE_DIR=/tmp/warm && {}", init(terraform(), "model"))).ok();
    registry
}

fn fresh_projects(are_locked: bool) -> Vec<String> {
    sh("rm -rf repo").ok();
    let directories: Vec<String> = projects("/tmp/repo", storm_size());
    for directory in &directories {
        write(format!("{directory}/terragrunt.hcl"), "");
        are_locked.then(|| write(format!("{directory}/{LOCK_FILE}"), read(format!("model/{LOCK_FILE}"))));
    }
    sh("sync").ok();
    directories
}

fn run_all(cache: &str, directories: &[String]) {
    let script =
        |directory: &String| format!("export TF_PLUGIN_CACHE_DIR={cache}; {}", init_and_plan(terraform(), directory));
    in_parallel(15, directories.iter().map(script)).into_iter().for_each(|run| drop(run.ok()));
}

fn clear(subject: Subject) {
    subject.note_memory();
    sh(format!("{} && rm -rf {1} {1}.store", subject.command("unmount"), subject.directory())).ok();
}

fn rounds() -> usize {
    harness::setting("ROUNDS", 3)
}

fn warm_with_lock_files() {
    let _registry: Registry = registry();
    SUBJECTS.iter().for_each(|subject| subject.fill("warm"));
    compare("Storm: warm, lock files", "plain directory", &[1.03, 1.10], rounds(), |subject| {
        let directories: Vec<String> = fresh_projects(true);
        time(|| run_all(subject.directory(), &directories))
    });
    SUBJECTS.into_iter().for_each(clear);
}

/// Terragrunt drives both sides, so that only the cache differs.
fn against_terragrunt(work: &str, flag: &str, are_locked: bool) {
    let _registry: Registry = registry();
    let terragrunt: String =
        format!("{} run --all --non-interactive --parallelism 15 --tf-path {}", tool("terragrunt-1.0.6"), terraform());
    compare(work, "Terragrunt's provider cache", &[0.90, 1.00], rounds(), |subject| {
        fresh_projects(are_locked);
        let command: String = match subject {
            Subject::Peer => {
                format!("TF_PLUGIN_CACHE_DIR= {terragrunt} --provider-cache --provider-cache-dir /tmp/plain -- plan")
            }
            _ => subject.command(&format!("run {flag} {} -- {terragrunt} -- plan", subject.flag())),
        };
        let sample: Sample =
            time(|| assert_eq!(sh(format!("cd repo && {command}")).ok().matches("2 to add").count(), storm_size()));
        clear(subject);
        sample
    });
}

fn cold_with_prefetch() {
    against_terragrunt("Storm: cold, lock files, `--prefetch`", "--prefetch", true);
}

fn cold_with_reuse_cached() {
    against_terragrunt("Storm: cold, no lock files, `--reuse-cached`", "--reuse-cached", false);
}

fn cold_with_no_settings() {
    let _registry: Registry = registry();
    compare("Storm: cold, no lock files, no settings", "no cache", &[0.95, 1.00], rounds(), |subject| {
        let directories: Vec<String> = fresh_projects(false);
        let sample: Sample = time(|| match subject {
            Subject::Peer => run_all("", &directories),
            _ => {
                sh(subject.command(&format!("mount {}", subject.flag()))).ok();
                run_all(subject.directory(), &directories);
            }
        });
        clear(subject);
        sample
    });
}
