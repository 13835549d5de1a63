//! Wrapped clients, against the best that a bare client or Terragrunt can have.

use std::process::{Command, Stdio};

use crate::measure::*;
use crate::repository::*;
use crate::support::*;

tests![aws_with_terraform: ANY, aws_with_tofu: ANY, warm_storm: ANY, cold_storm: ANY, other_commands: ANY];

pub const WARM_PEER: &str = "a warm plain cache, with lock files";
const KINDS: [(LockKind, &str); 2] = [(LockKind::Full, "lock file"), (LockKind::Missing, "no lock file")];

/// Fills each subject's cache as its users would, by one `init` with no lock file.
fn warm_up(client: &str, directory: &str) {
    install_wrapper(client);
    for subject in SUBJECTS {
        subject.start();
        sh(format!("rm -rf {directory}/.terraform*; {}; {}", subject.for_client(), init(client, directory))).ok();
    }
    sh("sync").ok();
}

/// Times the work, which must make exactly so many downloads.
fn seconds_with(registry: &Registry, downloads: usize, work: impl FnOnce()) -> f64 {
    let before: usize = registry.downloads();
    let seconds: f64 = seconds(work);
    assert_eq!(registry.downloads() - before, downloads);
    seconds
}

fn aws(client: &str, name: &str) {
    let registry: Registry = Registry::public();
    registry.release_real(&[AWS]);
    write("p/main.tf", "resource \"aws_vpc\" \"a\" {}\n");
    warm_up(client, "p");
    let lock: String = read(format!("p/{LOCK_FILE}"));
    for (kind, kind_name) in KINDS {
        compare(&format!("{name}'s `init` with AWS, {kind_name}"), WARM_PEER, &SUBJECTS, rounds(), |subject| {
            sh("rm -rf p/.terraform*").ok();
            if subject == Subject::Peer || kind == LockKind::Full {
                write(format!("p/{LOCK_FILE}"), &lock);
            }
            seconds_with(&registry, 0, || drop(sh(format!("{}; {}", subject.for_client(), init(client, "p"))).ok()))
        });
    }
    SUBJECTS.into_iter().for_each(Subject::clear);
}

fn aws_with_terraform() {
    aws(terraform(), "Terraform");
}

fn aws_with_tofu() {
    aws(tofu(), "OpenTofu");
}

fn warm_storm() {
    let registry: Registry = registry();
    warm_up(terraform(), "model");
    compare("Warm storm, lock files", WARM_PEER, &SUBJECTS, rounds(), |subject| {
        let directories: Vec<String> = fresh_projects(LockKind::Full);
        seconds_with(&registry, 0, || run_all(&subject.for_client(), &directories))
    });
    SUBJECTS.into_iter().for_each(Subject::clear);
}

/// Terragrunt drives both sides, so that only the cache differs. Each side downloads each provider once.
fn cold_storm() {
    let registry: Registry = registry();
    install_wrapper(terraform());
    let terragrunt: String =
        format!("{} run --all --non-interactive --parallelism 15 --tf-path {}", tool("terragrunt-1.0.6"), terraform());
    for (kind, kind_name) in KINDS {
        compare(&format!("Cold storm, {kind_name}s"), "Terragrunt's cache server", &SUBJECTS, rounds(), |subject| {
            fresh_projects(kind);
            subject.start();
            let command: String = match subject {
                Subject::Peer => {
                    format!("TF_PLUGIN_CACHE_DIR= {terragrunt} --provider-cache --provider-cache-dir /tmp/plain")
                }
                _ => format!("{}; {terragrunt}", subject.for_client()),
            };
            let seconds: f64 = seconds_with(&registry, 2, || {
                assert_eq!(sh(format!("cd repo; {command} -- plan")).ok().matches("2 to add").count(), PROJECTS);
            });
            subject.clear();
            seconds
        });
    }
}

/// Records how much longer a command other than `init` takes through the wrapper, in a project with two providers.
fn other_commands() {
    let _registry: Registry = registry();
    let client: &str = terraform();
    warm_up(client, "model");
    sh(format!("mkdir in-place && cp -L bin/{client} in-place && providerfs wrap --in-place in-place")).ok();
    for (subject, way, name) in [
        (Subject::Passthrough, "wrappers", "on a mount"),
        (Subject::NoMount, "wrappers", "with no mount"),
        (Subject::Passthrough, "in-place", "wrapped in place, on a mount"),
        (Subject::NoMount, "in-place", "wrapped in place, with no mount"),
    ] {
        sh(format!("rm -rf model/.terraform; {}; {}", subject.for_client(), init(client, "model"))).ok();
        // Both sides run one file, since two copies of a program can differ by more than the wrapper costs.
        let bare: String =
            if way == "in-place" { sh("ls /tmp/in-place/*unwrapped*").ok() } else { format!("/tmp/bin/{client}") };
        let exports: String = subject.for_bare_client();
        for words in ["workspace show", "get"] {
            let milliseconds = |program: &str| {
                let mut command = Command::new(program);
                command.envs(exports.split(' ').filter_map(|word| word.split_once('=')));
                command.args(words.split(' ')).current_dir("model").env_remove("TF_CLI_ARGS").stdout(Stdio::null());
                1000.0 * seconds(|| assert!(command.status().unwrap().success()))
            };
            let pair = |_| (milliseconds(&bare), milliseconds(&format!("/tmp/{way}/{client}")));
            let (alone, extra): (Vec<f64>, Vec<f64>) =
                (0..200).map(pair).map(|(bare, ours)| (bare, ours - bare)).unzip();
            figure(
                &format!("`terraform {words}` {name}"),
                format!("{:.1} ms more than {:.0} ms", median(extra), median(alone)),
            );
        }
    }
}
