//! The wrapper alone, where nothing can be mounted.

pub mod choosing;
pub mod copies;
pub mod faults;
pub mod tflint;

use crate::support::*;

/// A script that runs `script` with the wrapper alone.
fn alone(script: &str) -> String {
    format!("exec providerfs run --no-mount -- sh -c {}", shlex::try_quote(script).unwrap())
}

/// A registry with `acme/demo` for three platforms, and a project `p` that needs that provider.
fn demo() -> (Registry, Package) {
    let registry = Registry::public();
    let (package, _) = registry.everywhere("demo", "1.0.0");
    project_of("p", &[&package]);
    (registry, package)
}

fn copy_of(package: &Package) -> String {
    format!("/tmp/store/copies/{}", package.path())
}

/// Where the project's provider is linked to, if it is a link.
fn link_of(project: &str, package: &Package) -> Option<String> {
    Some(fs::read_link(format!("{project}/.terraform/providers/{}", package.path())).ok()?.display().to_string())
}

/// Requires a copy with the package's own files and no others, none of them writable.
#[track_caller]
fn assert_whole(package: &Package) {
    assert_eq!(tree(&copy_of(package)), tree(&package.unpack_into("expected")));
    assert_eq!(sh("find store/copies -type l -o -type f \\( -perm /222 -o -links +1 \\)").ok(), "");
}
