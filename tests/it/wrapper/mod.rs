//! The wrapper, in front of real clients.

mod cases;
pub mod faults;
pub mod in_place;
pub mod inputs;
pub mod later;
pub mod managers;
pub mod parity;
pub mod placing;
pub mod privacy;
pub mod process;
pub mod savings;
pub mod traces;
pub mod trust;
pub mod users;
pub mod waiting;

use crate::support::*;

/// A registry with `acme/demo` for three platforms, the mount if there can be one, and a project `p` that needs that provider.
fn demo() -> (Registry, Package, Release) {
    let registry = Registry::public();
    let (package, release) = registry.everywhere("demo", "1.0.0");
    demo_project("p");
    if harness::mode() != harness::Mode::Alone {
        mount("");
    }
    (registry, package, release)
}

/// It names no host, so each client takes the provider from its own registry.
fn demo_project(directory: &str) {
    project_of(directory, &[&Package { address: "acme/demo".into(), ..Package::small("demo", "1.0.0") }]);
}

fn saved(name: &str) -> u64 {
    status()["savings"][name].as_u64().unwrap()
}

/// Standard error, without the lines that tell of the wrapper's usual work.
fn remarks(run: &Run) -> String {
    let usual = ["providerfs: downloading", CORRECTION, "going on with the wrapper alone"];
    run.err.split_inclusive('\n').filter(|line| !usual.iter().any(|start| line.starts_with(start))).collect()
}

/// What the wrapper says after a client's warning that the lock file is incomplete.
const CORRECTION: &str = "providerfs: checked and locked for every platform";

/// What the project's only provider says when it runs.
fn provider_says(directory: &str) -> String {
    sh(format!("{directory}/.terraform/providers/*/*/*/*/*/terraform-provider-demo")).ok()
}

/// A project that calls a git module, which alone names `acme/demo`.
fn indirect_project(directory: &str) {
    if !fs::exists("module").unwrap() {
        demo_project("module");
        commit("module");
    }
    write(format!("{directory}/main.tf"), "module \"remote\" {\n  source = \"git::file:///tmp/module\"\n}\n");
}

/// Puts a script on `PATH` as `name`. It gives the real client's version, and otherwise runs `body`.
fn stand_in(name: &str, client: &str, body: &str) {
    write_script(&format!("bin/{name}"), &format!("[ $1 = version ] && exec /tmp/bin/{client} version\n{body}"));
}
