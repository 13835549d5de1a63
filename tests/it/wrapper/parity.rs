//! Each of the awkward [`cases`], run by the bare client on a plain directory and then through the wrapper,
//! with a mount and alone.

use serde_json::json;

use super::CORRECTION;
use super::cases::{self, Case, Wrapper};
use crate::support::*;

tests![terraform_1_15: MOUNTED_AND_ALONE, terraform_1_5: MOUNTED_AND_ALONE, terraform_1_3: MOUNTED_AND_ALONE, tofu_1_11: MOUNTED_AND_ALONE, tofu_1_9: MOUNTED_AND_ALONE];

const INCOMPLETE: &str = "Incomplete lock file information";

fn terraform_1_15() {
    compare_all(CLIENTS[0]);
}

fn terraform_1_5() {
    compare_all(CLIENTS[1]);
}

fn terraform_1_3() {
    compare_all(CLIENTS[2]);
}

fn tofu_1_11() {
    compare_all(CLIENTS[3]);
}

fn tofu_1_9() {
    compare_all(CLIENTS[4]);
}

/// Publishes what the cases use. Each client finds it under its own default host.
fn publish(host: &str) -> Registry {
    let registry = Registry::public();
    let mut mirrored = Vec::new();
    for (name, version) in [("a", "1.0.0"), ("a", "1.1.0"), ("a", "2.0.0"), ("a", "2.1.0-beta1"), ("b", "1.0.0")] {
        let (package, _) = registry.everywhere(name, version);
        mirrored.push(Package { address: format!("{host}/acme/{name}"), ..package });
    }
    for package in &mirrored {
        package.pack_into("packed");
        package.unpack_into("unpacked");
        registry.add(package);
        let archive =
            json!({ "url": format!("/mirror/{}/{}.zip", package.address, package.version), "hashes": [package.zh()] });
        let document = Reply::json(&json!({ "archives": { PLATFORM: archive } }));
        registry.put(&format!("/hashed/{}/{}.json", package.address, package.version), document);
        let index = registry.get(&format!("/mirror/{}/index.json", package.address));
        registry.put(&format!("/hashed/{}/index.json", package.address), index);
    }
    let implied = Package { address: format!("{host}/hashicorp/implied"), ..Package::small("implied", "1.0.0") };
    registry.release_for(&implied, &[PLATFORM, MAC]);
    registry.release_for(&registry.own(Package::small("mac", "1.0.0")), &[MAC]);
    registry.small("alone", "1.0.0");
    let (forged, release) = registry.everywhere("forged", "1.0.0");
    registry.put(&release.zip, Reply::bytes(forged.with("extra", 0o644, "x").zip()));
    let (_, release) = registry.everywhere("missigned", "1.0.0");
    registry.put(&release.signature, Reply::bytes(registry.key.sign("something else")));

    write("module/main.tf", cases::needs(&[("a", "~> 1.0.0"), ("b", "")]));
    commit("module");
    registry
}

/// Everything that a user could tell two runs apart by, but for the lines that report progress.
fn outcome(case: &Case, run: &Run) -> String {
    let is_diagnostic = |line: &&str| line.starts_with("Warning: ") || line.starts_with("Error: ");
    let mut diagnostics: Vec<&str> = run.out.lines().chain(run.err.lines()).filter(is_diagnostic).collect();
    // The warning counts only for the providers that the wrapper has not then corrected it for.
    let corrected = run.err.lines().find(|line| line.starts_with(CORRECTION)).unwrap_or_default();
    let listed = run
        .out
        .split_once(INCOMPLETE)
        .map_or("", |(_, rest)| rest)
        .lines()
        .filter_map(|line| line.strip_prefix("  - "));
    diagnostics.retain(|line| !line.contains(INCOMPLETE));
    diagnostics.extend(listed.filter(|name| !corrected.split([' ', ',']).any(|word| word == *name)));
    let files = sh(
        "cd p && find . \\( -name .git -o -name providers \\) -prune -o -type f -printf '%p %m\\n' -o -type l -print \
         | sort && find . -name '*.hcl' | sort | xargs -r tail -v -n +1",
    );
    // How many providers a client installs before it fails depends on its release, and on the order of a map.
    let mut providers = String::new();
    if run.code == 0 {
        providers =
            sh("cd p && find -L . -path '*/providers/*' -type f ! -name '*.lock' -exec sha256sum {} + | sort -k2").ok();
    }
    // What is left to the client may be a copy instead of a link.
    if run.code == 0 && matches!(case.wrapper, Wrapper::Saves) {
        providers +=
            &sh("find p -type l -exec readlink {} + | sed -E 's,^/tmp/(plain|cache|store/copies|unpacked)/,SHARED/,' | sort").ok();
    }
    format!("exit {}\n{diagnostics:#?}\n{}\n{providers}", run.code, files.ok())
}

fn compare_all(client: &str) {
    let client = tool(client);
    let host = if client.starts_with("tofu") { "registry.opentofu.org" } else { HOST };
    let registry = publish(host);
    let (count, mut differences) = (cases::all().len(), Vec::new());
    for case in cases::all() {
        differences.extend(compare(&case, client, host, &registry).map(|text| format!("== {}: {text}", case.name)));
    }
    println!("{} of {count} cases end the same with {client}", count - differences.len());
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

/// Returns the first difference, with an empty store and then with a full one.
fn compare(case: &Case, client: &str, host: &str, registry: &Registry) -> Option<String> {
    sh("providerfs unmount; rm -rf p seed store plain home/.terraformrc; mkdir p plain").ok();
    case.files.iter().for_each(|(name, text)| write(format!("p/{name}"), text));
    if let Some(methods) = case.methods {
        install_from(methods);
    }
    let prelude = format!("TF={client} HOST={host} PLATFORM={PLATFORM} LOCK={LOCK_FILE}; cd p");
    sh(format!("set -e; unset TF_PLUGIN_CACHE_DIR; {prelude}; {}\ncd /tmp && cp -a p seed", case.before)).ok();
    let script = format!("{prelude}; {}", case.command);
    let run_bare = || sh(format!("export TF_PLUGIN_CACHE_DIR=/tmp/plain; {script}"));
    let bare = run_bare();
    if (bare.code == 0) != case.passes {
        return Some(format!("the case itself is wrong: {}{}", bare.out, bare.err));
    }
    write("bare", outcome(case, &bare));
    for store in ["empty", "full"] {
        if store == "full" && case.differs_when_warm {
            sh("rm -rf p && cp -a seed p").ok();
            write("bare", outcome(case, &run_bare()));
        }
        sh("rm -rf p && cp -a seed p").ok();
        let before = registry.downloads();
        let run = sh(wrapped(&script));
        write("wrapped", outcome(case, &run));
        let leaving: Vec<&str> = run.err.lines().filter(|line| line.contains("leaving")).collect();
        let is_as_expected = match case.wrapper {
            Wrapper::Saves => leaving.is_empty() && (store == "empty" || registry.downloads() == before),
            Wrapper::IsSilent => leaving.is_empty(),
            Wrapper::Leaves(why) => !leaving.is_empty() && leaving.iter().all(|line| line.contains(why)),
        };
        let difference = sh("diff bare wrapped").out;
        if !difference.is_empty() || !is_as_expected {
            let downloads = registry.downloads() - before;
            return Some(format!("{store} store, {downloads} downloads\n{difference}{}{}", run.out, run.err));
        }
    }
    None
}
