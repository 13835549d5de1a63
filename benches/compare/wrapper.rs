//! Wrapped clients, with each kind of lock file.

use std::process::{Command, Stdio};

use crate::measure::*;
use crate::repository::*;
use crate::support::*;

tests![
    aws_with_terraform: ANY,
    aws_with_tofu: ANY,
    warm_storm: ANY,
    large_cold_storm: ANY,
    small_cold_storm: ANY,
    other_command: ANY,
];

/// The best that a bare client can have.
const WARM_PEER: &str = "warm plain cache, full lock file";

fn describe(kind: LockKind) -> &'static str {
    match kind {
        LockKind::Full => "full lock file",
        LockKind::Mac => "Mac lock",
        LockKind::Missing => "no lock file",
    }
}

fn install_wrapper(client: &str) {
    sh(format!("providerfs wrap wrappers --name {client}")).ok();
}

fn variables(subject: Subject) -> String {
    let path: &str = if subject == Subject::Peer { "" } else { "PATH=/tmp/wrappers:$PATH" };
    format!("TF_PLUGIN_CACHE_DIR={} {path}", subject.directory())
}

/// Fills the subject's cache as its users would, by one `init` with no lock file.
fn warm_up(subject: Subject, client: &str, directory: &str) {
    let start: String = match subject {
        Subject::Peer => format!("mkdir {}", subject.directory()),
        _ => subject.command(&format!("mount {}", subject.flag())),
    };
    sh(format!("{start} && rm -rf {directory}/.terraform*")).ok();
    sh(format!("export {}; {}", variables(subject), init(client, directory))).ok();
}

/// Times the work, which must make exactly so many downloads.
fn time_with(registry: &Registry, downloads: usize, work: impl FnOnce()) -> Sample {
    let before: usize = registry.downloads();
    let sample: Sample = time(work);
    assert_eq!(registry.downloads() - before, downloads);
    sample
}

fn aws(client: &str, name: &str) {
    let registry: Registry = Registry::public();
    registry.release_real(&[AWS]);
    install_wrapper(client);
    write("p/main.tf", "resource \"aws_vpc\" \"a\" {}\n");
    wrapped_subjects().iter().copied().for_each(|subject| warm_up(subject, client, "p"));
    let full: Option<String> = Some(read(format!("p/{LOCK_FILE}")));
    let locks: [Option<String>; 3] = [full.clone(), LockKind::Mac.make(client, "p"), None];
    sh("sync").ok();
    for (kind, lock) in LOCK_KINDS.into_iter().zip(locks) {
        let work: String = format!("AWS: warm `init`, {name}, {}", describe(kind));
        Comparison::of_the_wrapper(&work, WARM_PEER, rounds()).run(|subject| {
            sh("rm -rf p/.terraform*").ok();
            let lock: &Option<String> = if subject == Subject::Peer { &full } else { &lock };
            lock.iter().for_each(|text| write(format!("p/{LOCK_FILE}"), text));
            time_with(&registry, 0, || drop(sh(format!("export {}; {}", variables(subject), init(client, "p"))).ok()))
        });
    }
    wrapped_subjects().iter().copied().for_each(Subject::note_memory);
}

fn aws_with_terraform() {
    aws(terraform(), "Terraform");
}

fn aws_with_tofu() {
    aws(tofu(), "OpenTofu");
}

fn warm_storm() {
    let registry: Registry = registry();
    install_wrapper(terraform());
    wrapped_subjects().iter().copied().for_each(|subject| warm_up(subject, terraform(), "model"));
    for kind in LOCK_KINDS {
        let work: String = format!("Warm storm of {}, {}", storm_size(), describe(kind));
        Comparison::of_the_wrapper(&work, WARM_PEER, rounds()).run(|subject| {
            let directories: Vec<String> =
                fresh_projects(storm_size(), if subject == Subject::Peer { LockKind::Full } else { kind });
            time_with(&registry, 0, || run_all(&variables(subject), &directories))
        });
    }
    wrapped_subjects().iter().copied().for_each(Subject::note_memory);
}

/// Terragrunt drives both sides, so that only the cache differs. Each side downloads each provider once.
fn against_terragrunt(count: usize) {
    let registry: Registry = registry();
    let terragrunt: String =
        format!("{} run --all --non-interactive --parallelism 15 --tf-path {}", tool("terragrunt-1.0.6"), terraform());
    for kind in LOCK_KINDS {
        let work: String = format!("Cold storm of {count}, {}", describe(kind));
        // Terragrunt's cache fails every project that has a Mac lock, so it gets full ones instead.
        let (peer, peers_kind): (&str, LockKind) = match kind {
            LockKind::Mac => ("Terragrunt's provider cache, full lock file", LockKind::Full),
            _ => ("Terragrunt's provider cache", kind),
        };
        Comparison::of_the_wrapper(&work, peer, rounds()).run(|subject| {
            fresh_projects(count, if subject == Subject::Peer { peers_kind } else { kind });
            let command: String = match subject {
                Subject::Peer => {
                    format!(
                        "TF_PLUGIN_CACHE_DIR= {terragrunt} --provider-cache --provider-cache-dir /tmp/plain -- plan"
                    )
                }
                _ => subject.command(&format!("run {} -- {terragrunt} -- plan", subject.flag())),
            };
            let sample: Sample = time_with(&registry, 2, || {
                assert_eq!(sh(format!("cd repo && {command}")).ok().matches("2 to add").count(), count);
            });
            subject.clear();
            sample
        });
    }
}

fn large_cold_storm() {
    against_terragrunt(storm_size());
}

fn small_cold_storm() {
    against_terragrunt(30);
}

fn other_command() {
    install_wrapper(terraform());
    let milliseconds = |directory: &str| {
        let mut command = Command::new(format!("/tmp/{directory}/{}", terraform()));
        1000.0 * time(|| assert!(command.arg("version").stdout(Stdio::null()).status().unwrap().success())).seconds
    };
    let (bare, extra): (Vec<f64>, Vec<f64>) = (0..200)
        .map(|_| {
            let bare: f64 = milliseconds("bin");
            (bare, milliseconds("wrappers") - bare)
        })
        .unzip();
    let value: String = format!("{:.1} ms more than the bare client's {:.0} ms", median(extra), median(bare));
    figure("`terraform version` through the wrapper, median of 200", value);
}
