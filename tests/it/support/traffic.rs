//! Loops of real clients, each run of which installs what the cache has never held.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;

use super::*;

/// Runs cold `init` and `plan`, and `tflint --init`, in so many loops until `disturb` has returned. Each package is new to two
/// runs at once. They take turns with Terraform, OpenTofu and the wrapper.
pub fn cold_runs_beside(loops: usize, disturb: impl FnOnce() + Send) -> Vec<Run> {
    let (upstream, plugin) = (Upstream::start(), noise(1, 1 << 20));
    write("plugin", &plugin);
    let zip = NULL.zip().file_name().unwrap().to_owned();
    fs::copy(NULL.zip(), "null.zip").unwrap();
    install_from_directory("/tmp/mirror");
    sh(format!("mkdir mirror && providerfs wrap wrappers --name {}", terraform())).ok();
    let (next, ended, is_done) = (AtomicUsize::new(0), AtomicUsize::new(0), AtomicBool::new(false));
    let run = || {
        let index = next.fetch_add(1, Ordering::Relaxed);
        let (directory, owner) = (format!("/tmp/p/{index}"), format!("cold{}", index / 2));
        if index % 4 == 3 {
            let source = upstream.release_ruleset_of(&owner, plugin.clone());
            let init = lint(&source, &directory).split(" && ").take(3).collect::<Vec<_>>().join(" && ");
            return sh(format!("{init} && cmp /tmp/plugin /tmp/cache/{source}/0.1.0/tflint-ruleset-demo"));
        }
        let providers =
            format!("terraform {{\nrequired_providers {{\nnull = {{ source = \"{HOST}/{owner}/null\" }}\n}}\n}}\n");
        write(format!("{directory}/main.tf"), providers + "resource \"null_resource\" \"a\" {}\n");
        let mirror = format!("/tmp/mirror/{HOST}/{owner}/null");
        fs::create_dir_all(&mirror).unwrap();
        let _the_other_run_has_made_it = fs::hard_link("/tmp/null.zip", format!("{mirror}/{}", zip.display()));
        let client = [terraform(), tofu(), tofu(), &format!("/tmp/wrappers/{}", terraform())][index / 4 % 4].to_owned();
        sh(format!("cd {directory} && {client} init -no-color && {client} plan -no-color"))
    };
    let repeat = || {
        let runs = std::iter::from_fn(|| (!is_done.load(Ordering::Relaxed)).then(run));
        runs.inspect(|_| _ = ended.fetch_add(1, Ordering::Relaxed)).collect::<Vec<Run>>()
    };
    thread::scope(|scope| {
        let loops: Vec<_> = (0..loops).map(|_| scope.spawn(repeat)).collect();
        let disturbed = scope.spawn(|| {
            wait_until("a run has ended", || ended.load(Ordering::Relaxed) > 0);
            disturb();
        });
        let disturbed = disturbed.join();
        is_done.store(true, Ordering::Relaxed);
        disturbed.unwrap();
        loops.into_iter().flat_map(|one| one.join().unwrap()).collect()
    })
}
