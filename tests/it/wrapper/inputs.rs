//! The client runs once, and what is meant for it reaches it unread.

use super::{demo, demo_project, indirect_project, provider_says, remarks, stand_in};
use crate::support::*;

tests![
    the_client_starts_once_and_clones_each_module_once: MOUNTED_AND_ALONE,
    a_piped_backend_config_survives_an_outage: MOUNTED_AND_ALONE,
    a_piped_var_file_chooses_the_backend: MOUNTED_AND_ALONE,
    piped_settings_are_left_for_the_client: MOUNTED_AND_ALONE,
    an_interrupted_clone_leaves_no_wrong_module: MOUNTED_AND_ALONE,
    a_newer_client_and_its_flags_keep_the_savings: MOUNTED_AND_ALONE,
    a_relative_cache_is_read_after_chdir: ANY,
    a_huge_file_takes_little_memory: ANY,
];

fn state(output: &str) -> String {
    format!(
        r#"{{"version": 4, "serial": 1, "lineage": "{output}", "outputs": {{"a": {{"value": "{output}", "type": "string"}}}}}}"#
    )
}

fn backend(path: &str) -> String {
    format!("terraform {{\n  backend \"local\" {{\n    path = {path}\n  }}\n}}\n")
}

fn the_client_starts_once_and_clones_each_module_once() {
    let (registry, ..) = demo();
    indirect_project("q");
    write_script("bin/git", "[ $1 = clone ] && echo clone >>/tmp/calls\nexec /usr/bin/git \"$@\"");
    stand_in("terraform", terraform(), &format!("echo \"$@\" >>/tmp/calls\nexec /tmp/bin/{} \"$@\"", terraform()));
    let calls = |flags: &str, code: i32| {
        let _ = sh(format!("rm -rf calls q/.terraform; {}", wrapped(&format!("{} {flags}", init("terraform", "q")))))
            .exits(code);
        read("calls")
    };
    assert_eq!([calls("", 0), calls("-upgrade", 0)], ["init\nclone\n", "init -upgrade\nclone\n"]);
    registry.put("/.well-known/terraform.json", Reply::status(503));
    assert_eq!([calls("", 0), calls("-upgrade", 1)], ["init\nclone\n", "init -upgrade\nclone\n"]);
    write("q/bad.tf", "module \"bad\" {\n  source = \"git::file:///tmp/module?ref=none\"\n}\n");
    assert_eq!(calls("-upgrade", 1), "init -upgrade\nclone\nclone\n");
}

fn a_piped_backend_config_survives_an_outage() {
    let (registry, ..) = demo();
    write("p/backend.tf", backend("\"dev.tfstate\""));
    ["dev", "prod"].iter().for_each(|name| write(format!("p/{name}.tfstate"), state(name)));
    sh(wrapped(&format!("{} -backend-config=path=prod.tfstate", init(tofu(), "p")))).ok();
    registry.put("/.well-known/terraform.json", Reply::status(503));
    let migrate = "-migrate-state -force-copy -backend-config=<(echo 'path = \"new-prod.tfstate\"')";
    sh(bash(&format!("cd p && providerfs run -- {} init {migrate}", tofu()))).says(&["source is down"]);
    assert_eq!((read("p/dev.tfstate"), read("p/new-prod.tfstate").contains("\"prod\"")), (state("dev"), true));
}

fn a_piped_var_file_chooses_the_backend() {
    let _demo = demo();
    indirect_project("q");
    write("q/backend.tf", backend("\"${var.env}.tfstate\"") + "variable \"env\" {\n  default = \"dev\"\n}\n");
    for given in ["-var-file=<(echo 'env = \"prod\"')", "-var-file=/proc/self/fd/0 < <(echo 'env = \"prod\"')"] {
        sh(bash(&format!("cd q && rm -rf .terraform* && providerfs run -- {} init {given}", tofu()))).ok();
        assert_has(&read("q/.terraform/terraform.tfstate"), &["prod.tfstate"]);
    }
}

fn piped_settings_are_left_for_the_client() {
    let (registry, package, _) = demo();
    registry.add(&Package::new("demo", "1.0.0", "#!/bin/sh\necho mirrored\n"));
    write("rc", "provider_installation {\nnetwork_mirror {\nurl = \"https://localhost/mirror/\"\n}\n}\n");
    // A shim is asked for its version at each `init`.
    write_script("bin/terraform", &format!("exec /tmp/bin/{} \"$@\"", terraform()));
    let commands = [
        "TF_CLI_CONFIG_FILE=<(cat ../rc) providerfs run -- terraform init",
        "TF_CLI_CONFIG_FILE=<(cat ../rc) TF_PLUGIN_CACHE_DIR= providerfs run --prefetch -- terraform init",
        "cat ../rc | (export TERRAFORM_CONFIG=/proc/self/fd/0 TF_PLUGIN_CACHE_DIR=; eval \"$(providerfs env)\"; terraform init)",
        "SSL_CERT_FILE=<(cat $SSL_CERT_FILE) TF_CLI_CONFIG_FILE=../rc providerfs run -- terraform init",
        "NETRC=<(echo) TF_CLI_CONFIG_FILE=../rc providerfs run -- terraform init",
    ];
    sh("ln -s /tmp/cache cache-link && mkdir -p home/.terraform.d && mv cache-link home/.terraform.d/plugin-cache")
        .ok();
    for command in commands {
        sh(bash(&format!("cd p && rm -rf .terraform && {command}"))).says(&["leaving this init", "is a pipe"]);
        // The first `init` has written a lock file, and the store has taken over its download.
        assert_eq!((provider_says("p").as_str(), registry.downloads()), ("mirrored", 1), "{command}");
    }
    assert_eq!(published(), [package.path()]);
}

fn an_interrupted_clone_leaves_no_wrong_module() {
    let _demo = demo();
    write("module/main.tf", "resource \"terraform_data\" \"a\" {}\n");
    commit("module");
    sh("cd module && git tag v1 && echo >main.tf").ok();
    commit("module");
    write("q/main.tf", "module \"m\" {\n  source = \"git::file:///tmp/module?ref=v1\"\n}\n");
    let tofu = tofu();
    sh(wrapped(&format!("cd q && {tofu} init && {tofu} apply -auto-approve"))).ok();
    for sent in [Signal::SIGTERM, Signal::SIGINT] {
        write_script("bin/git", "[ $1 = checkout ] && touch /tmp/cloned && exec sleep 600\nexec /usr/bin/git \"$@\"");
        let run = background(format!("cd q && exec env --default-signal providerfs run -- {tofu} init -upgrade"));
        wait_until("the default branch is cloned", || fs::exists("cloned").unwrap());
        signal(run.pid(), sent);
        assert_eq!(run.wait().code, 1);
        sh(format!(
            "rm bin/git cloned; {}",
            wrapped(&format!("cd q && {tofu} init && {tofu} plan -detailed-exitcode"))
        ))
        .ok();
    }
}

fn a_newer_client_and_its_flags_keep_the_savings() {
    let (registry, ..) = demo();
    for (name, client, version) in
        [("tofu", tofu(), "OpenTofu v1.13.0"), ("terraform", terraform(), "Terraform v2.1.0")]
    {
        let real = format!("[ \"$*\" = 'init -json-into x -novel=1' ] && exec /tmp/bin/{client} init");
        write_script(&format!("bin/{name}"), &format!("[ $1 = version ] && echo {version} && exit\n{real}"));
        for kind in LOCK_KINDS {
            demo_project("bare");
            let lock = kind.make(client, "bare");
            let (bare, before) = (bare_lock_file(client, "bare"), registry.downloads());
            sh("rm -rf p/.terraform* bare").ok();
            lock.iter().for_each(|text| write(format!("p/{LOCK_FILE}"), text));
            let run = sh(wrapped(&format!("{} -json-into x -novel=1", init(name, "p")))).exits(0);
            assert!(!remarks(&run).contains("leaving") && read(format!("p/{LOCK_FILE}")) == bare, "{run:?}");
            assert_eq!(registry.downloads() - before, usize::from(kind == LockKind::Full), "{name} {kind:?}");
        }
    }
}

fn a_relative_cache_is_read_after_chdir() {
    let (_registry, package, _) = demo();
    unmount();
    demo_project("repo/app");
    let run = sh(format!("cd repo && TF_PLUGIN_CACHE_DIR=../cache providerfs run -- {} -chdir=app init", terraform()));
    assert_eq!((remarks(&run.exits(0)).lines().count(), mounts()), (1, 0));
    assert_eq!(
        sh("readlink repo/app/.terraform/providers/*/*/*/*/*").ok(),
        format!("/tmp/repo/cache/{}", package.path())
    );
}

fn a_huge_file_takes_little_memory() {
    let (registry, ..) = demo();
    stand_in("terraform", terraform(), "grep VmHWM /proc/$PPID/status");
    let blocks = |block: fn(usize) -> String| {
        (0..).flat_map(|index| block(index).into_bytes()).take(50_000_000).collect::<Vec<u8>>()
    };
    for text in [
        blocks(|index| format!("resource \"p0_thing\" \"r{index}\" {{\n  a = [{{ b = \"${{c}}\" }}]\n}}\n")),
        blocks(|index| format!("module \"m{index}\" {{ source = \"./{index}\" }}\n")),
    ] {
        write("p/huge.tf", text);
        let peak: u64 = sh(wrapped(&init("terraform", "p"))).ok().split_whitespace().nth(1).unwrap().parse().unwrap();
        println!("the wrapper had {} MiB at most", peak >> 10);
        assert!(peak < 100 << 10 && registry.downloads() == 1, "{peak} KiB");
    }
}
