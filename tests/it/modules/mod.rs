//! The module cache, against the bare client, over smart HTTP and SSH.

pub mod credentials;
pub mod faults;
pub mod housekeeping;
pub mod parity;
pub mod sharing;

use crate::support::*;

/// Terraform 1.15 resolves a ref before it checks that out, Terraform 1.5 gives `clone` no `--`, and OpenTofu does neither.
fn clients() -> [&'static str; 3] {
    [terraform(), tool("terraform-1.5.7"), tofu()]
}

/// Makes a fresh project that calls each of these sources.
fn project_calling(directory: &str, sources: &[&str]) {
    let call = |(index, source): (usize, &&str)| format!("module \"m{index}\" {{\n  source = {source:?}\n}}\n");
    let _ = fs::remove_dir_all(directory);
    write(format!("{directory}/main.tf"), sources.iter().enumerate().map(call).collect::<String>());
}

fn output(value: &str) -> String {
    format!("output \"version\" {{\n  value = {value:?}\n}}\n")
}

/// A host with the repository `name`, whose tag `v1` is behind its default branch. Returns the id of `v1`'s commit.
fn host_with(name: &str) -> (GitHost, String) {
    let host = GitHost::start();
    let commit = release_module(name, "v1", &[("main.tf", &output("1")), ("modules/part/main.tf", &output("part"))]);
    release_module(name, "v2", &[("main.tf", &output("2")), ("new.txt", "new")]);
    (host, commit)
}

/// What a project's modules are: the manifest, each file with its mode, and what git says in each clone.
fn installed(directory: &str) -> String {
    sh(format!(
        "cd {directory}/.terraform/modules 2>/dev/null || exit 0
         tr '{{' '\\n' <modules.json | tr -d '[]}},' | sort
         find . -name .git -prune -o ! -name modules.json -printf '%p %y %m %n %l\\n' -type f -exec sha256sum {{}} + | sort
         for clone in $(find . -maxdepth 2 -name .git | sort); do (
             cd $clone/.. && cat .git/config .git/HEAD && git for-each-ref && git status --short && git fsck --no-dangling
         ) 2>&1; done"
    ))
    .ok()
}

/// Runs `command` in a fresh project, bare and then wrapped, and requires the same status and the same modules.
/// Returns the wrapped run, in the project `p`, and how many requests and packs it cost the host.
#[track_caller]
fn as_bare(host: &GitHost, command: &str, sources: &[&str]) -> (Run, usize, usize) {
    project_calling("bare", sources);
    let bare = sh(format!("cd bare; unset TF_PLUGIN_CACHE_DIR; {command}"));
    project_calling("p", sources);
    let (requests, packs) = (host.requests(), host.packs());
    let run = sh(wrapped(&format!("cd p; {command}"))).exits(bare.code);
    let cost = (host.requests() - requests, host.packs() - packs);
    if bare.code == 0 {
        assert_eq!(installed("p"), installed("bare"), "{command} with {sources:?}");
    }
    assert_eq!(sh("find p -name '*providerfs*'").ok(), "");
    (run, cost.0, cost.1)
}

/// Runs a wrapped `init` in a fresh project, and returns how many packs it cost the host.
#[track_caller]
fn packs_of_init(host: &GitHost, directory: &str, source: &str) -> usize {
    project_calling(directory, &[source]);
    let before = host.packs();
    sh(wrapped(&init(terraform(), directory))).ok();
    host.packs() - before
}

fn mirrors() -> Vec<serde_json::Value> {
    sh("providerfs list --modules --json").json().as_array().unwrap().clone()
}
