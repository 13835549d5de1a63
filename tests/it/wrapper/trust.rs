//! What the wrapper remembers of its sources' answers, and that no fault in fetching stops a client.

use super::{demo, remarks};
use crate::support::*;

tests![
    a_storm_makes_a_handful_of_requests: ANY,
    a_new_release_is_seen_at_once: ANY,
    the_memory_neither_passes_a_mirror_nor_keeps_a_blocked_release: ANY,
    answers_expire_and_hold_no_secret: ANY,
    a_panic_in_fetch_stops_nothing: ANY,
];

fn own_requests(registry: &Registry) -> usize {
    registry.requests().iter().filter(|request| request.headers["user-agent"].starts_with("providerfs")).count()
}

/// Runs a wrapped `init` in a new project with no lock file. Returns the version that it has got.
fn init_anew(variables: &str, constraint: &str) -> String {
    sh("rm -rf p").ok();
    project_of("p", &[&Package::small("demo", constraint)]);
    assert_eq!(remarks(&sh(format!("export A= {variables}; {}", wrapped(&init(terraform(), "p")))).exits(0)), "");
    sh("p/.terraform/providers/*/*/*/*/*/terraform-provider-demo").ok().replace("demo ", "")
}

fn a_storm_makes_a_handful_of_requests() {
    let registry = Registry::public();
    let [a, b] = ["a", "b"].map(|name| Package { version: ">= 1".into(), ..registry.everywhere(name, "1.0.0").0 });
    mount("");
    let directories: Vec<String> = (0..storm_size().max(15)).map(|index| format!("p/{index}")).collect();
    directories.iter().for_each(|directory| project_of(directory, &[&a, &b]));
    all_pass(in_parallel(15, directories.iter().map(|directory| wrapped(&init(terraform(), directory)))));
    let own = own_requests(&registry);
    println!(
        "{} projects made {own} requests beside the clients' {}",
        directories.len(),
        registry.requests().len() - own
    );
    // For each provider, one wrapper lists it, one checks its signature, and one downloads it. Each may have to find the registry.
    assert!(own <= 2 * (2 + 4 + 6) && registry.downloads() == 2, "{own}");
}

fn a_new_release_is_seen_at_once() {
    let (registry, ..) = demo();
    assert_eq!(init_anew("", ">= 1"), "1.0.0");
    registry.everywhere("demo", "1.1.0");
    sh("providerfs --store other fetch acme/demo").says(&["1.1.0"]);
    // The wrapper's guess is out of date, so this client downloads for itself. The next wrapper knows better.
    assert_eq!(init_anew("", ">= 1"), "1.1.0");
    let before = registry.downloads();
    assert_eq!([init_anew("", ">= 1"), init_anew("", ">= 1")], ["1.1.0"; 2]);
    assert_eq!((registry.downloads() - before, published().len()), (1, 2));
    for (version, constraint) in [("1.2.0", "1.2.0"), ("1.3.0", ">= 1.3")] {
        let path = registry.everywhere("demo", version).0.path();
        assert!(init_anew("", constraint) == version && published().contains(&path));
    }
}

fn the_memory_neither_passes_a_mirror_nor_keeps_a_blocked_release() {
    let (registry, ..) = demo();
    install_from("network_mirror {\nurl = \"https://localhost/mirror/\"\n}\ndirect {}");
    registry.everywhere("demo", "1.1.0");
    assert_eq!(init_anew("", "1.0.0"), "1.0.0");
    registry.add(&Package::new("demo", "1.1.0", "#!/bin/sh\necho patched\n"));
    assert_eq!(init_anew("", ">= 1"), "patched");

    sh("providerfs block acme/demo@1.1.0 --reason bad").ok();
    sh(format!("rm -r p/.terraform*; {}", wrapped(&init(terraform(), "p")))).fails(&["bad"]);
    sh("providerfs unblock acme/demo@1.1.0").ok();
    assert_eq!(init_anew("", ">= 1"), "patched");
    sh("providerfs block acme/demo@1.1.0 --reason bad").ok();
    registry.everywhere("demo", "1.1.1");
    assert_eq!(init_anew("", ">= 1"), "1.1.1");

    // An upgrade notices a newer release too, although its guess was the locked one.
    sh(wrapped(&format!("cd p && {} init -upgrade", terraform()))).ok();
    registry.add(&Package::small("demo", "1.2.0"));
    sh(wrapped(&format!("cd p && {} init -upgrade", terraform()))).ok();
    assert_eq!(sh("ls home/.cache/providerfs/answers").ok(), "");
}

fn answers_expire_and_hold_no_secret() {
    let (registry, _, release) = demo();
    registry.amend(&release, |document| document["download_url"] = format!("{}?hush", release.zip).into());
    let asks = |variables: &str| {
        let before = own_requests(&registry);
        init_anew(&format!("TF_TOKEN_registry_terraform_io=hush {variables}"), ">= 1");
        own_requests(&registry) > before
    };
    let answers = "home/.cache/providerfs/answers";
    assert_eq!([asks(""), asks(""), asks("PROVIDERFS_REMEMBER_FOR=0")], [true, false, true]);
    assert_eq!(
        (sh(format!("grep -r hush {answers}")).code, sh(format!("stat -c %a {answers}")).ok().as_str()),
        (1, "700")
    );
    sh(format!("touch -d '6 minutes ago' {answers}/*")).ok();
    assert_eq!([asks("PROVIDERFS_REMEMBER_FOR=1h"), asks(""), asks("")], [false, true, false]);
    sh(format!("truncate -s 9 {answers}/*")).ok();
    assert!(asks(""));
    // An answer that is remembered names no URL, so a package that has gone is looked up again.
    sh("providerfs remove acme/demo").ok();
    assert!(asks("") && published().len() == 1);
    sh(format!("export PROVIDERFS_REMEMBER_FOR=soon; {}", wrapped(&init(terraform(), "p"))))
        .says(&["PROVIDERFS_REMEMBER_FOR is taken as 0"]);
}

fn a_panic_in_fetch_stops_nothing() {
    let (_registry, package, _) = demo();
    // No thread can have such a stack, and the HTTP library panics when it cannot start the one that looks a name up.
    let fault = "export RUST_MIN_STACK=1000000000000000;";
    sh(format!("{fault} providerfs fetch acme/demo")).fails(&["panicked", "met a bug"]);
    sh(format!("{fault} providerfs fetch --optional acme/demo")).says(&["met a bug"]);
    write(format!("p/{LOCK_FILE}"), lock_text(&package, &[&package.zh()]));
    assert_has(
        &sh(format!("{fault} cd p; providerfs run --no-mount --prefetch -- sh -c 'exit 7'")).exits(7).err,
        &["met a bug"],
    );
    sh(format!("providerfs wrap wrappers --name {0} && {fault} cd p && ../wrappers/{0} init", terraform()))
        .says(&["leaving"]);
    assert_eq!(sh("p/.terraform/providers/*/*/*/*/*/terraform-provider-demo").ok(), "demo 1.0.0");
    sh("providerfs --store /proc/none fetch --optional acme/demo").says(&["nothing more was fetched"]);
}
