//! Wrapped clients, with each kind of lock file.

use std::process::{Command, Stdio};

use crate::measure::*;
use crate::repository::*;
use crate::support::*;

tests![
    aws_with_terraform: ANY,
    aws_with_tofu: ANY,
    warm_storm: ANY,
    no_mount_warm_storm: ANY,
    large_cold_storm: ANY,
    small_cold_storm: ANY,
    small_init_on_a_large_store: ANY,
    other_command: ANY,
    no_mount_other_command: ANY,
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
    let directory: &str = subject.directory();
    match subject {
        Subject::Peer => format!("TF_PLUGIN_CACHE_DIR={directory}"),
        Subject::NoMount => format!("PROVIDERFS_NO_MOUNT=1 PROVIDERFS_STORE={directory} PATH=/tmp/wrappers:$PATH"),
        _ => format!("TF_PLUGIN_CACHE_DIR={directory} PATH=/tmp/wrappers:$PATH"),
    }
}

/// Fills the subject's cache as its users would, by one `init` with no lock file.
fn warm_up(subject: Subject, client: &str, directory: &str) {
    let start: String = match subject {
        Subject::Peer | Subject::NoMount => format!("mkdir {}", subject.directory()),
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

fn no_mount_warm_storm() {
    let registry: Registry = registry();
    install_wrapper(terraform());
    [Subject::Peer, Subject::NoMount].into_iter().for_each(|subject| warm_up(subject, terraform(), "model"));
    for (name, kinds) in [("full lock file", &[LockKind::Full][..]), ("a third of each kind", &LOCK_KINDS)] {
        let work: String = format!("Warm storm of {}, {name}", storm_size());
        Comparison::of_the_wrapper_alone(&work, WARM_PEER, rounds()).run(|subject| {
            let kinds: &[LockKind] = if subject == Subject::Peer { &[LockKind::Full] } else { kinds };
            let directories: Vec<String> = mixed_projects(storm_size(), kinds);
            time_with(&registry, 0, || run_all(&variables(subject), &directories))
        });
    }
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

/// Records how much longer an `init` with no lock file takes when the store has 5,000 packages than when it has 5.
fn small_init_on_a_large_store() {
    let registry: Registry = Registry::public();
    install_wrapper(terraform());
    project_of("p", &[&registry.everywhere("demo", "1.0.0").0]);
    // A fifth of the packages are fetched, so that the wrapper has more than it may offer.
    let fill = |count: usize| {
        let package = |index: usize| Package::small(&format!("p{}", index / 10), &format!("1.0.{}", index % 10));
        let is_fetched = |index: &usize| index.is_multiple_of(5);
        (1..count)
            .filter(|index| !is_fetched(index))
            .for_each(|index| drop(package(index).pack_into(&format!("zips-{count}"))));
        let fetched: Vec<Package> =
            (1..count).filter(is_fetched).map(package).inspect(|package| registry.add(package)).collect();
        let selectors: String = fetched.iter().map(|package| format!(" {}", package.selector())).collect();
        let fetch: String = format!("&& providerfs fetch --mirror {} {selectors}", registry.url("/mirror/"));
        let fetch: &str = if fetched.is_empty() { "" } else { &fetch };
        sh(format!("export PROVIDERFS_STORE=store-{count}; providerfs import zips-{count} {fetch} && providerfs mount cache-{count}")).ok();
    };
    [5, 5000].into_iter().for_each(fill);
    for (name, setting) in [
        ("on a mount", "TF_PLUGIN_CACHE_DIR=/tmp/cache"),
        ("with no mount", "TF_PLUGIN_CACHE_DIR= PROVIDERFS_NO_MOUNT=1 PROVIDERFS_STORE=/tmp/store"),
    ] {
        let milliseconds = |count: usize| {
            sh("rm -rf p/.terraform*").ok();
            1000.0
                * time(|| {
                    drop(
                        sh(format!("export PATH=/tmp/wrappers:$PATH {setting}-{count}; {}", init(terraform(), "p")))
                            .ok(),
                    )
                })
                .seconds
        };
        let (small, large): (Vec<f64>, Vec<f64>) =
            (0..31).map(|_| (milliseconds(5), milliseconds(5000))).skip(1).unzip();
        let extra: f64 = median(large.iter().zip(&small).map(|(large, small)| large - small).collect());
        let value: String = format!("{extra:.0} ms more than the {:.0} ms with 5", median(small));
        figure(&format!("A small `init` with 5,000 packages stored, {name}, median of 30"), value);
    }
}

/// Records how much longer a command takes through the wrapper, in the project `model`.
fn overhead(arguments: &[&str], name: &str) {
    let milliseconds = |directory: &str| {
        let mut command = Command::new(format!("/tmp/{directory}/{}", terraform()));
        command.args(arguments).current_dir("model").env("PROVIDERFS_STORE", Subject::NoMount.directory());
        command.env_remove("TF_PLUGIN_CACHE_DIR").env_remove("TF_CLI_ARGS").stdout(Stdio::null());
        1000.0 * time(|| assert!(command.status().unwrap().success())).seconds
    };
    let (bare, extra): (Vec<f64>, Vec<f64>) = (0..200)
        .map(|_| {
            let bare: f64 = milliseconds("bin");
            (bare, milliseconds("wrappers") - bare)
        })
        .unzip();
    let value: String = format!("{:.1} ms more than the bare client's {:.0} ms", median(extra), median(bare));
    figure(&format!("`terraform {}` {name}, median of 200", arguments.join(" ")), value);
}

fn other_command() {
    install_wrapper(terraform());
    project("model");
    overhead(&["version"], "through the wrapper");
}

fn no_mount_other_command() {
    let _registry: Registry = registry();
    install_wrapper(terraform());
    warm_up(Subject::NoMount, terraform(), "model");
    overhead(&["workspace", "show"], "with two shared copies to check and hold");
}
