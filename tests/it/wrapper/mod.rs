//! The wrapper, in front of real clients.

mod cases;
pub mod faults;
pub mod memory;
pub mod parity;
pub mod placing;
pub mod process;
pub mod savings;
pub mod users;

use crate::support::*;

/// A registry with `acme/demo` for three platforms, the mount, and a project `p` that needs that provider.
fn demo() -> (Registry, Package, Release) {
    let registry = Registry::public();
    let (package, release) = registry.everywhere("demo", "1.0.0");
    demo_project("p");
    mount("");
    (registry, package, release)
}

/// It names no host, so each client takes the provider from its own registry.
fn demo_project(directory: &str) {
    project_of(directory, &[&Package { address: "acme/demo".into(), ..Package::small("demo", "1.0.0") }]);
}

fn saved(name: &str) -> u64 {
    status()["savings"][name].as_u64().unwrap()
}

/// Standard error, without the lines that announce a download.
fn remarks(run: &Run) -> String {
    run.err.split_inclusive('\n').filter(|line| !line.starts_with("providerfs: downloading")).collect()
}
