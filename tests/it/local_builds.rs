//! Providers in an unpacked mirror, which people rebuild, link to and put helpers beside.

use crate::support::*;

tests![
    each_rebuild_reaches_the_next_project: ANY,
    a_client_that_trusts_its_cache_gets_the_rebuild_through_the_wrapper: ANY,
    links_and_dot_files_are_copied_too: ANY,
    the_server_reads_only_what_the_client_may: ANY,
    the_server_reads_what_the_clients_container_sees: ANY,
];

fn build(says: &str) -> Package {
    let package = Package::new("demo", "1.0.0", format!("#!/bin/sh\necho {says}\n"));
    package.unpack_into("mirror");
    install_from_directory("/tmp/mirror");
    package
}

/// A script that runs `init` in a new project, and then prints what its provider says.
fn init_and_run(client: &str, directory: &str) -> String {
    project_of(directory, &[&Package::small("demo", "1.0.0")]);
    format!(
        "cd {directory} && {client} init >/dev/null && {client} output >/dev/null && .terraform/providers/*/*/*/*/*/terraform-provider-demo"
    )
}

fn each_rebuild_reaches_the_next_project() {
    mount("");
    for client in [terraform(), tofu()] {
        for says in ["first", "second", "second"] {
            build(says);
            assert_eq!(sh(init_and_run(client, &format!("{}", fastrand::u64(..)))).ok(), says, "{client}");
        }
    }
    assert_eq!((&list()[0]["rank"], counter("refusals")), (&"copied".into(), 0));
}

fn a_client_that_trusts_its_cache_gets_the_rebuild_through_the_wrapper() {
    mount("");
    build("first");
    sh(init_and_run(terraform(), "first")).ok();
    build("second");
    let old_client = tool(CLIENTS[2]);
    assert_eq!(sh(init_and_run(old_client, "bare")).ok(), "first");
    assert_eq!(sh(wrapped(&init_and_run(old_client, "wrapped"))).ok(), "second");
    let report = sh("providerfs doctor").out;
    assert_has(&report, &["another build of", "before 1.4"]);
    sh(report.split('`').find(|part| part.contains("--replace")).unwrap()).ok();
    assert_eq!(sh(init_and_run(old_client, "fixed")).ok(), "second");
    assert!(!sh("providerfs doctor").out.contains("another build"));
}

/// The executable is a link out of the mirror, and calls a dot-file beside it.
fn linked_build() -> String {
    let directory = format!("/tmp/mirror/{}", build("").path());
    write("go/bin/demo", "#!/bin/sh\n\"$(dirname \"$0\")/.helpers/say\"\n");
    write(format!("{directory}/.helpers/say"), "#!/bin/sh\necho helped\n");
    sh(format!(
        "cd {directory} && chmod +x /tmp/go/bin/demo .helpers/say && ln -sf /tmp/go/bin/demo terraform-provider-demo \
         && ln -s LICENSE COPYING && head -c 700000 /dev/urandom >.data"
    ))
    .ok();
    directory
}

fn links_and_dot_files_are_copied_too() {
    let directory = linked_build();
    sh(format!("mkdir plain && export TF_PLUGIN_CACHE_DIR=/tmp/plain && {}", init_and_run(terraform(), "bare"))).ok();
    let hash = |project: &str| sh(format!("grep h1: {project}/{LOCK_FILE}")).ok();
    mount("");
    for client in CLIENTS.map(tool) {
        assert_eq!(sh(init_and_run(client, client)).ok(), "helped");
        assert_eq!(hash(client), hash("bare"));
        sh("providerfs remove demo").ok();
    }
    sh(format!("providerfs import {directory}")).ok();
    assert_eq!(sh(init_and_run(terraform(), "imported")).ok(), "helped");

    sh("rm go/bin/demo").ok();
    assert_ne!(sh(init_and_run(terraform(), "dangling")).code, 0);
    assert_logged(&["the links and dot-files of the mirror", "terraform-provider-demo: No such file"]);
}

fn the_server_reads_only_what_the_client_may() {
    need_root();
    let directory = linked_build();
    mount("--allow-install 1001");
    let attempt = |project: &str| {
        let script = init_and_run(terraform(), project);
        sh(format!("chown 1001 {project}")).ok();
        sh(as_user(1001, &script))
    };
    write("secret", "root's");
    sh(format!("chmod 640 secret && ln -s /tmp/secret {directory}/.secret")).ok();
    assert_ne!(attempt("refused").code, 0);
    assert_logged(&[".secret: Permission denied"]);
    assert_eq!((generation(), sh("grep -rl \"root's\" store/blobs store/staging").out), (0, String::new()));
    sh(format!("rm {directory}/.secret")).ok();
    assert_eq!(attempt("allowed").ok(), "helped");
}

fn the_server_reads_what_the_clients_container_sees() {
    linked_build();
    mount("");
    sh("mv go elsewhere && mkdir go").ok();
    let script = format!("mount --bind elsewhere go && {}", init_and_run(terraform(), "p"));
    assert_eq!(sh(format!("unshare --mount sh -c {}", shlex::try_quote(&script).unwrap())).ok(), "helped");
}
