//! What one user of a host must not get from another: variables, private packages, tokens and unchecked plugins.

use nix::sys::stat::{Mode, umask};

use super::provider_says;
use super::users::{init_as, start};
use crate::support::*;

tests![
    the_daemons_keep_none_of_a_jobs_variables: ANY,
    what_a_token_got_stays_out_of_a_shared_mount: ANY,
    so_does_what_the_client_downloaded_with_one: ANY,
    so_does_what_fetch_got_with_one: ANY,
    so_does_what_a_bare_client_installs_under_a_closed_umask: ANY,
    a_private_store_loses_what_is_long_unused: ANY,
    two_users_who_finish_a_private_package_at_once_both_get_it: ANY,
    an_old_client_does_not_run_another_users_bytes: ANY,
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
    assert!(fs::read(package.executable()).is_ok() && !another_user_can_read(&package.executable()));
}

fn bare_init_as(uid: u32, client: &str, umask: &str) -> Run {
    sh(format!("rm -rf {uid}/.terraform && chown -R {uid} {uid}")).ok();
    sh(as_user(uid, &format!("export HOME=/tmp/{uid}; umask {umask}; {}", init(client, &uid.to_string()))))
}

fn so_does_what_a_bare_client_installs_under_a_closed_umask() {
    let (registry, package, _) = start("--allow-install any");
    for client in CLIENTS.map(tool) {
        ["1001", "1002"].into_iter().for_each(|directory| _ = LockKind::Full.make(client, directory));
        let before = registry.downloads();
        // The second user's own source gives the same files, and that user then shares them.
        for (uid, downloads) in [(1001, 1), (1001, 1), (1002, 2), (1002, 2)] {
            bare_init_as(uid, client, "077").ok();
            let says = sh(as_user(uid, &format!("{uid}/.terraform/providers/*/*/*/*/*/terraform-provider-demo"))).ok();
            assert_eq!((says.as_str(), registry.downloads() - before), ("demo 1.0.0", downloads), "{client} {uid}");
            assert!(!another_user_can_read(&package.executable()), "{client}");
            assert_eq!(sh(as_user(1003, "find cache -type f")).ok(), "");
        }
        sh("providerfs remove demo").ok();
    }
}

fn a_private_store_loses_what_is_long_unused() {
    let (registry, ..) = start("--allow-install any");
    let store = "1001/.cache/providerfs/store";
    sh(init_as(1001, TOKEN)).ok();
    backdate_in(store, 31);
    project_of("1001", &[&registry.everywhere("other", "1.0.0").0]);
    sh(format!("rm -r 1001/.terraform*; {}", init_as(1001, TOKEN))).ok();
    assert_eq!(sh(format!("ls {store}/copies/*/acme")).ok(), "other");
}

fn two_users_who_finish_a_private_package_at_once_both_get_it() {
    need_root();
    mount("--allow-install any");
    let package = Package::small("demo", "1.0.0");
    // The first puppet makes the link that the others start, while others may still enter its directory.
    drop(Puppet::named("terraform"));
    let usual = umask(Mode::from_bits_truncate(0o077));
    let mut installers = [1001, 1002].map(|uid| Puppet::named_as("terraform", uid));
    umask(usual);
    let lock = fs::File::open("store/lock").unwrap();
    lock.lock().unwrap();
    for installer in &mut installers {
        installer.unzip(&package).unwrap();
        installer.must(&["hash", &format!("{}/LICENSE", package.directory())]);
        installer.send(&["hash", &package.executable()]);
    }
    let waiting = format!("ls -l /proc/{}/fd | grep -c store/lock$", server_pid());
    wait_until("both wait for the store's lock", || sh(&waiting).out.trim() == "2");
    drop(lock);
    for installer in &mut installers {
        assert_eq!(installer.receive(), Ok(sha256(&package.entries[1].2)));
    }
    assert!(!another_user_can_read(&package.executable()));

    let before = generation();
    for uid in [1001, 1002] {
        Puppet::named_as("terraform", uid).install(&package).unwrap();
    }
    assert_eq!(generation(), before);
}

fn an_old_client_does_not_run_another_users_bytes() {
    let (registry, package, _) = start("--allow-install any");
    let old = tool("terraform-1.3.9");
    Package::new("demo", "1.0.0", "#!/bin/sh\necho false\n").pack_into("1001/mirror");
    write("1001/.terraformrc", "provider_installation {\nfilesystem_mirror {\npath = \"/tmp/1001/mirror\"\n}\n}\n");
    bare_init_as(1001, old, "022").ok();
    bare_init_as(1002, old, "022").fails(&["read-only file system"]);
    assert_logged(&["other contents", "providerfs remove"]);

    sh(format!("providerfs remove {} && rm 1001/.terraformrc 1001/{LOCK_FILE}", package.selector())).ok();
    bare_init_as(1001, old, "022").ok();
    let before = registry.downloads();
    for _ in 0..2 {
        bare_init_as(1002, old, "022").ok();
        assert_eq!(registry.downloads() - before, 1);
    }
    // A client that checks the package against its lock file needs no download.
    sh(format!("mkdir 1003 && cp 1002/main.tf 1002/{LOCK_FILE} 1003")).ok();
    bare_init_as(1003, terraform(), "022").ok();
    assert_eq!(registry.downloads() - before, 1);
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
    assert_eq!(sh(as_user(1003, "find /tmp/cache -name '*-*-*' -type f")).ok(), open.executable());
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
