//! OpenTofu's OCI mirrors.

pub mod mocked;
pub mod real;

use serde_json::{Value, json};

use crate::support::*;

const INDEX: &str = "application/vnd.oci.image.index.v1+json";
const TARGET: &str = "application/vnd.opentofu.provider-target";

/// The index of a provider that has this one build.
fn index_of(mut descriptor: Value) -> Value {
    let (os, architecture) = PLATFORM.split_once('_').unwrap();
    (descriptor["artifactType"], descriptor["platform"]) =
        (TARGET.into(), json!({ "os": os, "architecture": architecture }));
    json!({ "schemaVersion": 2, "mediaType": INDEX, "artifactType": "application/vnd.opentofu.provider", "manifests": [descriptor] })
}

/// Makes the registry on this port the only source, and adds `more` to the configuration.
fn configure(port: u16, more: &str) {
    let template = format!("localhost:{port}/tofu/${{namespace}}/${{type}}");
    let include = "include = [\"registry.opentofu.org/*/*\"]";
    write(
        "home/.tofurc",
        format!(
            "provider_installation {{\n  oci_mirror {{\n    repository_template = \"{template}\"\n    {include}\n  }}\n}}\n{more}"
        ),
    );
}

fn package(name: &str, version: &str) -> Package {
    Package { address: format!("registry.opentofu.org/acme/{name}"), ..Package::small(name, version) }
}

/// Runs real OpenTofu and then `fetch` from nothing, and requires them to agree. Returns the run of `fetch`.
#[track_caller]
fn both(variables: &str, package: &Package) -> Run {
    sh("rm -rf p store").ok();
    project_of("p", &[package]);
    let theirs = sh(format!("export TF_PLUGIN_CACHE_DIR= {variables}; {}", init(tofu(), "p")));
    let ours = fetch(variables, package);
    assert_eq!(ours.code, theirs.code, "{ours:#?}\n{theirs:#?}");
    let stored = list();
    assert_eq!(stored.len(), usize::from(ours.code == 0));
    stored.iter().for_each(|row| {
        assert_has(&read(format!("p/{LOCK_FILE}")), &["h1", "zh"].map(|hash| row[hash].as_str().unwrap()))
    });
    ours
}

/// Every secret in these tests has `hush` in it.
#[track_caller]
fn fetch(variables: &str, package: &Package) -> Run {
    let run =
        sh(format!("rm -rf store; env PROVIDERFS_LOG=trace {variables} providerfs fetch '{}'", package.selector()));
    assert!(
        !run.err.contains("hush") && !run.err.contains("bWU6aHVzaA") && sh("grep -r hush store").code == 1,
        "{run:?}"
    );
    run
}
