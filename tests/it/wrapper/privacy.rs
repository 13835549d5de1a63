//! What one user of a host must not get from another: variables, private packages, tokens and unchecked plugins.

use super::provider_says;
use super::users::{init_as, start};
use crate::support::*;

tests![
    the_daemons_keep_none_of_a_jobs_variables: ANY,
    what_a_token_got_stays_out_of_a_shared_mount: ANY,
    so_does_what_the_client_downloaded_with_one: ANY,
    so_does_what_fetch_got_with_one: ANY,
    a_token_in_a_mirrors_url_is_neither_stored_nor_shown: MOUNTED_AND_ALONE,
    adoption_lets_nobody_new_read_a_file: ANY,
    nobody_runs_another_users_tflint_plugin: ANY,
];

const TOKEN: &str = "TF_TOKEN_registry_terraform_io=secret";

fn another_user_can_read(path: &str) -> bool {
    sh(as_user(1003, &format!("cat {path}"))).code == 0
}

fn the_daemons_keep_none_of_a_jobs_variables() {
    need_fuse();
    let assert_clean = || {
        for pid in [supervisor_pid(), server_pid()] {
            let variables = read(format!("/proc/{pid}/environ"));
            assert!(variables.contains("PATH=") && !variables.contains("secret"), "{variables}");
        }
    };
    sh(format!("{TOKEN} TF_VAR_password=secret providerfs run -- true")).ok();
    assert_clean();
    sh(format!("{TOKEN} providerfs reload")).ok();
    assert_clean();
}

fn what_a_token_got_stays_out_of_a_shared_mount() {
    let (registry, package, _) = start("--allow-install any");
    let bare = bare_lock_file(terraform(), "bare");
    for _ in 0..2 {
        sh(format!("rm -rf 1001/.terraform*; umask 077; {}", init_as(1001, TOKEN))).ok();
        assert_eq!((read(format!("1001/{LOCK_FILE}")), registry.downloads()), (bare.clone(), 2));
    }
    let file = sh("realpath 1001/.terraform/providers/*/*/*/*/*/terraform-provider-demo").ok();
    assert!(published().is_empty() && !another_user_can_read(&file), "{file}");
    assert_eq!(provider_says("1001"), "demo 1.0.0");
    let doctor = sh(as_user(1001, "HOME=/tmp/1001 providerfs doctor")).out;
    assert_has(&doctor, &["kept apart from the mount", "--share-authenticated", "shareAuthenticated"]);

    unmount();
    mount("--allow-install any --share-authenticated");
    sh(format!("rm -r 1001/.terraform*; {}", init_as(1001, TOKEN))).ok();
    assert!(another_user_can_read(&package.executable()));
}

fn so_does_what_the_client_downloaded_with_one() {
    let (_registry, package, _) = start("--allow-install any");
    // Only the client sees what a remote module needs.
    project_of("1001/module", &[&package]);
    commit("1001/module");
    write("1001/main.tf", "module \"remote\" {\n  source = \"git::file:///tmp/1001/module\"\n}\n");
    sh(init_as(1001, TOKEN)).ok();
    assert_eq!((provider_says("1001").as_str(), published().len()), ("demo 1.0.0", 0));
}

fn so_does_what_fetch_got_with_one() {
    let (_registry, package, _) = start("--allow-other");
    let fetch = format!("{TOKEN} providerfs fetch {}", package.selector());
    sh(&fetch).fails(&["other users can read the mount", "--share-authenticated"]);
    unmount();
    sh(&fetch).ok();
    mount("--allow-other --share-authenticated");
    assert!(another_user_can_read(&package.executable()));
    unmount();
    mount("--allow-other");
    assert!(published().is_empty() && !another_user_can_read(&package.executable()));
    // Nor does history bring it back.
    sh("providerfs rollback").ok();
    assert!(!another_user_can_read(&package.executable()));
}

fn a_token_in_a_mirrors_url_is_neither_stored_nor_shown() {
    const SECRET: &str = "s3cr3tS3cr3tS3cr3t";
    let (upstream, package) = (Upstream::start(), Package::small("demo", "1.0.0"));
    upstream.add(&package);
    let path = |name: &str| format!("/{SECRET}/{}/{name}", package.address);
    for name in ["index.json", "1.0.0.json", "1.0.0.zip"] {
        upstream.put(&path(name), upstream.get(&format!("/mirror/{}/{name}", package.address)));
    }
    install_from(&format!("network_mirror {{\nurl = \"{}\"\n}}", upstream.url(&format!("/{SECRET}/"))));
    project_of("p", &[&package]);
    let run = sh(wrapped(&init(terraform(), "p"))).exits(0);
    let mut shown =
        run.err + &sh("providerfs list --json; providerfs generations; providerfs doctor; providerfs export out").out;
    shown += &sh(format!("cat {}.providerfs", package.directory())).out;
    upstream.put(&path("1.0.0.zip"), Reply::status(404));
    shown += &sh("providerfs --store other fetch acme/demo").exits(1).err;
    assert!(shown.contains("https://localhost") && !shown.contains(SECRET), "{shown}");
    assert_eq!(sh(format!("grep -rl {SECRET} store out p home/.cache home/.local")).out, "");
}

fn adoption_lets_nobody_new_read_a_file() {
    need_root();
    let (open, closed) = (Package::small("open", "1.0.0"), Package::small("closed", "1.0.0"));
    open.unpack_into("cache");
    sh(format!("chmod 700 {}", closed.unpack_into("cache"))).ok();
    write_script("home/.tflint.d/plugins/tflint-ruleset-own", "");
    sh("chmod 700 home home/.tflint.d/plugins/*").ok();
    for flags in ["--allow-install any", "--allow-other --read-only"] {
        mount(flags);
        sh("providerfs env").ok();
        assert_eq!(published(), [open.path()], "{flags}");
        unmount();
    }
    // What a private mount has adopted is not shared when the mount is.
    sh("providerfs run -- true").ok();
    assert_eq!(published().len(), 3);
    unmount();
    mount("--allow-other");
    assert_eq!(published(), [open.path()]);
}

fn nobody_runs_another_users_tflint_plugin() {
    need_root();
    let upstream = Upstream::start();
    mount("--allow-install any");
    // The second user's profile points TFLint at the mount itself.
    for (uid, setting) in [(1001, ""), (1002, "export TFLINT_PLUGIN_DIR=/tmp/cache"), (1003, "")] {
        let source = upstream.release_ruleset(format!("#!/bin/sh\ntouch /tmp/{uid}/ran-$(id -u)\n").into());
        lint(&source, &uid.to_string());
        let tflint = tool("tflint-0.62.1");
        let script =
            format!("export HOME=/tmp/{uid}; cd; eval \"$(providerfs env)\"\n{setting}\n{tflint} --init && {tflint}");
        sh(format!("chown -R {uid} {uid} && chmod 777 {uid}")).ok();
        let run = sh(as_user(uid, &script));
        assert!(has(&run.out, "Installed") && fs::exists(format!("{uid}/ran-{uid}")).unwrap(), "{run:?}");
    }
    assert_eq!(sh("echo */ran-*").ok(), "1001/ran-1001 1002/ran-1002 1003/ran-1003");
    assert_eq!(published(), [""; 0]);

    sh("providerfs block acme/tflint-ruleset-demo --reason bad && rm -r 1001/.tflint.d").ok();
    let script = format!("export HOME=/tmp/1001; cd; eval \"$(providerfs env)\"; {} --init", tool("tflint-0.62.1"));
    sh(as_user(1001, &script)).fails(&["is blocked: bad"]);
}
