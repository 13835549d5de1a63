//! A package that no lock file vouches for is checked against the project's own source, in each `init`.

use super::{demo, demo_project, indirect_project, provider_says, remarks, stand_in};
use crate::support::registry::LONG_AGO;
use crate::support::*;

tests![
    a_change_at_the_registry_is_seen_at_once: MOUNTED_AND_ALONE,
    a_mirror_with_no_hashes_is_asked_whether_its_zip_has_changed: MOUNTED_AND_ALONE,
    a_public_registrys_usual_address_counts_only_if_discovery_names_it: ANY,
    a_registry_on_another_host_gets_the_token: MOUNTED_AND_ALONE,
    a_new_release_is_seen_at_once: MOUNTED_AND_ALONE,
    a_rebuild_is_not_hidden_by_the_stored_build: ANY,
    each_project_gets_its_own_sources_bytes: MOUNTED_AND_ALONE,
    opentofus_signature_warnings_are_repeated: MOUNTED_AND_ALONE,
    a_key_that_only_the_client_can_check_fails_no_init: MOUNTED_AND_ALONE,
    a_state_store_provider_is_not_offered: MOUNTED_AND_ALONE,
    a_lock_file_of_a_newer_format_is_still_checked: MOUNTED_AND_ALONE,
];

fn patched() -> Package {
    Package::new("demo", "1.0.0", "#!/bin/sh\necho patched\n")
}

/// Runs a wrapped `init` with no lock file and no data directory.
fn init_anew(client: &str, directory: &str) -> Run {
    sh(format!("rm -rf {directory}/.terraform*; {}", wrapped(&init(client, directory))))
}

fn a_change_at_the_registry_is_seen_at_once() {
    let (registry, package, _) = demo();
    // The wrapper checks the first project's provider before the client runs, and the second's afterwards.
    indirect_project("q");
    demo_project("bare");
    for (client, directory) in [terraform(), tofu()].into_iter().flat_map(|client| [(client, "p"), (client, "q")]) {
        let release = registry.release(&package);
        init_anew(client, directory).ok();
        let refusals = [
            (&release.signature, Reply::bytes(registry.key.sign("something else"))),
            (&release.download, Reply::status(403)),
        ];
        for (path, reply) in refusals {
            registry.put(path, reply);
            init_anew(client, directory).fails(&["acme/demo"]);
            assert_eq!(
                sh(format!("find {directory} -name {LOCK_FILE} -o -type l")).ok(),
                "",
                "{client} {directory} {path}"
            );
            registry.release(&package);
        }
        registry.release(&patched());
        let before = registry.downloads();
        init_anew(client, directory).says(&["leaving it in the working directory", "other contents"]);
        assert_eq!((provider_says(directory).as_str(), registry.downloads() - before), ("patched", 1));
        sh("rm -rf bare/.terraform*").ok();
        let hashes = |lock: String| lock.split_once("hashes").unwrap().1.to_owned();
        assert_eq!(hashes(read(format!("{directory}/{LOCK_FILE}"))), hashes(bare_lock_file(client, "bare")));
        // The working directory's own copy serves the next `init`.
        sh(wrapped(&init(client, directory))).ok();
        assert_eq!(registry.downloads() - before, 2);
    }
}

fn a_mirror_with_no_hashes_is_asked_whether_its_zip_has_changed() {
    let (registry, package, _) = demo();
    install_from("network_mirror {\nurl = \"https://localhost/mirror/\"\n}");
    let downloads_for = |says: &str| {
        let before = registry.downloads();
        init_anew(terraform(), "p").ok();
        assert_eq!(provider_says("p"), says);
        registry.downloads() - before
    };
    registry.add(&package);
    assert_eq!([downloads_for("demo 1.0.0"), downloads_for("demo 1.0.0")], [1, 0]);
    registry.add(&patched());
    assert_eq!(downloads_for("patched"), 1);
    sh(format!("rm -r p/.terraform; unset TF_PLUGIN_CACHE_DIR; {}", init(terraform(), "p"))).ok();
    // With no `ETag`, only a download can tell.
    let path = format!("/mirror/{}/1.0.0.zip", package.address);
    for (package, says) in [(&package, "demo 1.0.0"), (&patched(), "patched")] {
        registry.put(&path, Reply::bytes(package.zip()));
        assert_eq!(downloads_for(says), 1);
    }
}

fn a_public_registrys_usual_address_counts_only_if_discovery_names_it() {
    let (registry, _, release) = demo();
    let versions = "/v1/providers/acme/demo/versions";
    registry.put("/.well-known/terraform.json", Reply::json(&serde_json::json!({ "providers.v1": "/moved/" })));
    for path in [versions, &release.download] {
        registry.put(&path.replace("/v1/providers/", "/moved/"), registry.get(path));
    }
    for usual in [Reply::json(&serde_json::json!({ "versions": [] })), Reply::status(403)] {
        registry.put(versions, usual);
        assert_eq!((remarks(&init_anew(terraform(), "p").exits(0)).as_str(), registry.downloads()), ("", 1));
    }
}

fn a_registry_on_another_host_gets_the_token() {
    let (registry, _, release) = demo();
    let discovery = Reply::json(&serde_json::json!({ "providers.v1": "https://my-own.example/v1/providers/" }));
    registry.put("/.well-known/terraform.json", discovery);
    registry.put(
        &release.download,
        registry.get(&release.download).only_if(|request| request.headers.contains_key("authorization")),
    );
    write("home/.terraformrc", format!("credentials \"{HOST}\" {{\n  token = \"hush\"\n}}\n"));
    indirect_project("q");
    for _ in 0..2 {
        assert_eq!((remarks(&init_anew(terraform(), "q").exits(0)).as_str(), registry.downloads()), ("", 1));
    }
}

fn a_new_release_is_seen_at_once() {
    let (registry, ..) = demo();
    project_of("p", &[&Package::small("demo", ">= 1")]);
    for version in ["1.1.0", "1.2.0"] {
        registry.everywhere("demo", version);
        let before = registry.downloads();
        for _ in 0..2 {
            assert_eq!(remarks(&init_anew(terraform(), "p").exits(0)), "");
            assert_eq!((provider_says("p"), registry.downloads() - before), (format!("demo {version}"), 1));
        }
    }
    sh("providerfs block acme/demo@1.2.0 --reason bad").ok();
    init_anew(terraform(), "p").fails(&["bad"]);
    registry.everywhere("demo", "1.2.1");
    init_anew(terraform(), "p").ok();
}

fn a_rebuild_is_not_hidden_by_the_stored_build() {
    mount("");
    Package::small("demo", "1.0.0").unpack_into("mirror");
    install_from_directory("/tmp/mirror");
    demo_project("p");
    sh(init(terraform(), "p")).ok();
    patched().unpack_into("mirror");
    let upgrade = format!("rm -rf p/.terraform; {} -upgrade", init(terraform(), "p"));
    for script in [format!("unset TF_PLUGIN_CACHE_DIR; {upgrade}"), wrapped(&upgrade)] {
        sh(script).fails(&["doesn't match any of the checksums"]);
    }
    init_anew(terraform(), "p").ok();
    assert_eq!(provider_says("p"), "patched");
}

fn each_project_gets_its_own_sources_bytes() {
    let (registry, ..) = demo();
    demo_project("own");
    patched().pack_into("own/terraform.d/plugins");
    for _ in 0..2 {
        for (directory, says) in [("own", "patched"), ("p", "demo 1.0.0")] {
            assert_eq!(remarks(&init_anew(terraform(), directory).exits(0)), "");
            assert_eq!(provider_says(directory), says);
        }
    }
    assert_eq!(registry.downloads(), 1);
}

fn opentofus_signature_warnings_are_repeated() {
    let (registry, _, release) = demo();
    indirect_project("q");
    let expired = Key::make(LONG_AGO, "rsa2048 sign 1d");
    registry.put(&release.signature, Reply::bytes(expired.sign(&release.sums_text)));
    let armor = serde_json::json!([{ "ascii_armor": expired.armor() }]);
    for (keys, warning) in [(serde_json::json!([]), "Signature validation was skipped"), (armor, "gpg key expired")] {
        registry.amend(&release, |document| document["signing_keys"]["gpg_public_keys"] = keys);
        let bare = sh(format!("rm -rf p/.terraform*; unset TF_PLUGIN_CACHE_DIR; {}", init(tofu(), "p"))).exits(0);
        assert_has(&format!("{}{}", bare.out, bare.err), &[warning]);
        for directory in ["p", "p", "q"] {
            init_anew(tofu(), directory).says(&[warning]);
        }
    }
}

fn a_key_that_only_the_client_can_check_fails_no_init() {
    let (registry, _, release) = demo();
    indirect_project("q");
    init_anew(terraform(), "p").ok();
    let (lock, key) = (read(format!("p/{LOCK_FILE}")), Key::make("", "brainpoolP256r1 sign never"));
    registry.put(&release.signature, Reply::bytes(key.sign(&release.sums_text)));
    registry
        .amend(&release, |document| document["signing_keys"]["gpg_public_keys"][0]["ascii_armor"] = key.armor().into());
    init_anew(terraform(), "p").says(&["leaving", "unsupported"]);
    init_anew(terraform(), "q").says(&["only this platform is locked", "providers lock"]);
    sh(wrapped(&format!("cd q && {} providers lock", terraform()))).ok();
    assert_eq!([read(format!("p/{LOCK_FILE}")), read(format!("q/{LOCK_FILE}"))], [lock.as_str(); 2]);
}

/// No released client has state stores, so a script tells what it would find in its cache.
fn a_state_store_provider_is_not_offered() {
    let _demo = demo();
    init_anew(terraform(), "p").ok();
    stand_in("terraform", terraform(), "find $TF_PLUGIN_CACHE_DIR -type l | wc -l");
    assert_eq!(init_anew("terraform", "p").ok(), "1");
    write("p/state.tf", "terraform {\n  state_store \"demo_store\" {\n    provider \"p0\" {}\n  }\n}\n");
    let run = init_anew("terraform", "p");
    assert_has(&run.err, &["leaving this init", "state_store"]);
    assert_eq!(run.ok(), "0");
}

fn a_lock_file_of_a_newer_format_is_still_checked() {
    let (registry, _, release) = demo();
    init_anew(terraform(), "p").ok();
    indirect_project("q");
    stand_in("terraform", terraform(), &format!("/tmp/bin/{} init && echo 'novelty {{}}' >>{LOCK_FILE}", terraform()));
    init_anew("terraform", "q").ok();
    assert!(read(format!("q/{LOCK_FILE}")).ends_with("novelty {}\n") && registry.downloads() == 1);
    registry.put(&release.download, Reply::status(403));
    init_anew("terraform", "q").fails(&["403"]);
}
