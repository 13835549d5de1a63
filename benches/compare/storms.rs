//! Many projects with `null` and `random`, 15 at a time, `init` then `plan`, from a loopback registry.

use std::cell::RefCell;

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

/// Also records the servers' share of all the CPU time.
fn compare_storms(work: &str, peer: &str, targets: &[f64], run: impl Fn(Subject) -> Sample) {
    let shares: RefCell<[Vec<f64>; 3]> = RefCell::default();
    compare(&format!("Storm: {work}"), peer, targets, harness::setting("ROUNDS", 3), |subject| {
        let sample: Sample = run(subject);
        if subject != Subject::Peer {
            shares.borrow_mut()[subject as usize].push(100.0 * subject.server_seconds() / sample.cpu);
        }
        clear(subject);
        sample
    });
    let [_, passthrough, fallback] = shares.into_inner();
    let value: String = format!("passthrough {:.1}%, fallback {:.1}%", median(passthrough), median(fallback));
    figure(&format!("The server's share of the CPU time: {work}"), value);
}

fn warm_with_lock_files() {
    let _registry: Registry = registry();
    compare_storms("warm, lock files", "plain directory", &[1.03, 1.10], |subject| {
        subject.fill("warm");
        let directories: Vec<String> = fresh_projects(true);
        time(|| run_all(subject.directory(), &directories))
    });
}

/// Terragrunt drives both sides, so that only the cache differs.
fn against_terragrunt(work: &str, flag: &str, are_locked: bool) {
    let _registry: Registry = registry();
    let terragrunt: String =
        format!("{} run --all --non-interactive --parallelism 15 --tf-path {}", tool("terragrunt-1.0.6"), terraform());
    compare_storms(work, "Terragrunt's provider cache", &[0.90, 1.00], |subject| {
        fresh_projects(are_locked);
        let command: String = match subject {
            Subject::Peer => {
                format!("TF_PLUGIN_CACHE_DIR= {terragrunt} --provider-cache --provider-cache-dir /tmp/plain -- plan")
            }
            _ => subject.command(&format!("run {flag} {} -- {terragrunt} -- plan", subject.flag())),
        };
        time(|| assert_eq!(sh(format!("cd repo && {command}")).ok().matches("2 to add").count(), storm_size()))
    });
}

fn cold_with_prefetch() {
    against_terragrunt("cold, lock files, `--prefetch`", "--prefetch", true);
}

fn cold_with_reuse_cached() {
    against_terragrunt("cold, no lock files, `--reuse-cached`", "--reuse-cached", false);
}

fn cold_with_no_settings() {
    let _registry: Registry = registry();
    compare_storms("cold, no lock files, no settings", "no cache", &[0.95, 1.00], |subject| {
        let directories: Vec<String> = fresh_projects(false);
        time(|| match subject {
            Subject::Peer => run_all("", &directories),
            _ => {
                sh(subject.command(&format!("mount {}", subject.flag()))).ok();
                run_all(subject.directory(), &directories);
            }
        })
    });
}
