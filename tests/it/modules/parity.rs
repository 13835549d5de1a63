//! A module's files and its clone are the bare client's, with a mirror and without.

use super::*;

tests![
    every_kind_of_ref_ends_as_bare: ANY,
    registry_and_nested_modules_need_no_git_host: MOUNTED_AND_ALONE,
    a_ref_that_has_moved_or_gone_is_seen_at_once: ANY,
    an_edit_reaches_no_other_project: ANY,
    a_chmod_or_chown_reaches_no_later_project: ANY,
    a_groups_umask_ends_as_bare: ANY,
    attributes_hooks_and_odd_paths_end_as_bare: ANY,
    submodules_and_lfs_end_as_bare: ANY,
    an_old_tag_gets_its_lfs_files_from_the_default_branchs_server: ANY,
    only_init_and_get_see_the_stand_in: ANY,
    terragrunts_units_share_their_modules: ANY,
];

fn every_kind_of_ref_ends_as_bare() {
    let (host, commit) = host_with("net");
    in_repository(
        "net",
        "git branch release/1 v1; ln -s main.tf link; printf x >run; chmod +x run; git add -A; git commit -qm 3",
    );
    let url = format!("git::{}", host.url("net"));
    let ends = ["", "?ref=v1", "?ref=release/1", "?ref=main", "//modules/part?ref=v2", "?ref=v1&depth=1", "?depth=1"];
    let mut sources: Vec<String> = ends.iter().map(|end| format!("{url}{end}")).collect();
    sources.extend([&commit, &commit[..8]].map(|id| format!("{url}?ref={id}")));
    let sources: Vec<&str> = sources.iter().map(String::as_str).collect();
    for client in clients() {
        for (index, source) in [sources[1], sources[7]].into_iter().enumerate() {
            sh("rm -rf store/modules").ok();
            assert_eq!(as_bare(&host, &format!("{client} init"), &[source]).2, 1, "{client}, cold {index}");
        }
        // Only the two shallow clones go to the host for objects.
        assert_eq!(as_bare(&host, &format!("{client} init"), &sources).2, 2, "{client}");
    }
}

fn registry_and_nested_modules_need_no_git_host() {
    let registry = Registry::public();
    let (host, inner) = host_with("inner");
    let call = "module \"inner\" {\n  source = \"acme/inner/any\"\n}\n";
    let outer = release_module("outer", "v1", &[("main.tf", call)]);
    for (name, commit) in [("inner", inner), ("outer", outer)] {
        registry.release_module(&format!("acme/{name}/any"), "1.0.0", &format!("git::{}?ref={commit}", host.url(name)));
    }
    assert_eq!(as_bare(&host, &format!("{} get", terraform()), &["acme/outer/any"]).2, 2);
    for client in clients() {
        for command in ["init", "get", "init && {} init -upgrade", "get && {} get -update"] {
            let command = format!("{client} {}", command.replace("{}", client));
            assert_eq!(as_bare(&host, &command, &["acme/outer/any"]).1, 0, "{command}");
        }
        host.traffic().is_down = true;
        project_calling("q", &["acme/outer/any"]);
        sh(wrapped(&format!("TF_DATA_DIR=data {client} -chdir=q init && mv q/data q/.terraform"))).ok();
        assert_eq!(read("q/.terraform/modules/m0.inner/main.tf"), output("1"));
        host.traffic().is_down = false;
    }
}

fn a_ref_that_has_moved_or_gone_is_seen_at_once() {
    let (host, _) = host_with("net");
    let at = |end: &str| format!("git::{}{end}", host.url("net"));
    for client in clients() {
        let init = format!("{client} init");
        in_repository("net", "git checkout -qB doomed");
        let doomed = release_module("net", "doomed-tag", &[("main.tf", &output(&format!("doomed {client}")))]);
        in_repository("net", "git checkout -q main");
        as_bare(&host, &init, &[&at(&format!("?ref={doomed}"))]).0.ok();

        release_module("net", "v1", &[("main.tf", &output(client))]);
        assert_eq!(as_bare(&host, &init, &[&at("?ref=v1"), &at("?ref=main")]).2, 1);
        assert_eq!(read("p/.terraform/modules/m0/main.tf"), output(client));
        in_repository("net", &format!("git checkout -qb default-{client} v2"));
        assert_eq!(as_bare(&host, &init, &[&at("")]).2, 0);
        assert_eq!(read("p/.terraform/modules/m0/main.tf"), output("2"));

        in_repository("net", "git branch -qD doomed; git tag -d doomed-tag");
        for gone in ["doomed", "doomed-tag", &doomed[..10], &doomed] {
            as_bare(&host, &init, &[&at(&format!("?ref={gone}"))]).0.fails(&["Failed to download module"]);
        }
    }
}

fn an_edit_reaches_no_other_project() {
    let (host, commit) = host_with("net");
    let source = format!("git::{}?ref={commit}", host.url("net"));
    assert_eq!(["a", "b"].map(|directory| packs_of_init(&host, directory, &source)), [1, 0]);
    for edited in ["a", "b"] {
        sh(format!(
            "set -e; cd {edited}/.terraform/modules/m0; echo '# {edited}' >>main.tf; echo x >lambda.zip
             git add -A; git commit -qm edit; git tag -f v1; git gc -q --prune=now"
        ))
        .ok();
    }
    assert_eq!(read("a/.terraform/modules/m0/main.tf"), output("1") + "# a\n");
    assert_eq!(as_bare(&host, &format!("{} init", terraform()), &[&source]).1, 0);
}

fn a_chmod_or_chown_reaches_no_later_project() {
    need_root();
    let (host, commit) = host_with("net");
    let source = format!("git::{}?ref={commit}", host.url("net"));
    let packs_in = |directory: &str| {
        sh(format!("stat -c '%a %u' {directory}/.terraform/modules/m0/.git/objects/pack/*.pack")).ok()
    };
    assert_eq!(packs_of_init(&host, "a", &source), 1);
    sh("chmod -R go= a").ok();
    assert_eq!((packs_of_init(&host, "b", &source), packs_in("b").as_str()), (0, "444 0"));
    // The new owner could change the history, so the mirror is made again.
    sh("chown -R 1001 b").ok();
    assert_eq!((packs_of_init(&host, "c", &source), packs_in("c").as_str()), (1, "444 0"));
}

fn a_groups_umask_ends_as_bare() {
    let (host, _) = host_with("net");
    for client in clients() {
        for command in ["init", "get"] {
            as_bare(&host, &format!("umask 002; {client} {command}"), &[&format!("git::{}?ref=v1", host.url("net"))])
                .0
                .ok();
            assert_eq!(sh("stat -c %a bare/.terraform p/.terraform").ok(), "775\n775", "{client} {command}");
        }
    }
}

fn attributes_hooks_and_odd_paths_end_as_bare() {
    let (host, commit) = host_with("net");
    release_module("net", "v3", &[("modules/.gitattributes", "*.tf text eol=crlf\n")]);
    write_script("hooks/post-checkout", "git clean -qfd");
    sh("git config --global core.hooksPath /tmp/hooks; git config --global clone.defaultRemoteName upstream").ok();
    let source = format!("git::{}?ref={commit}", host.url("net"));
    for client in clients() {
        // Whether `git status` notices the line ends depends on the clock, so only the files are compared.
        ["bare", "p"].iter().for_each(|directory| project_calling(directory, &[&source]));
        sh(format!("unset TF_PLUGIN_CACHE_DIR; {}", init(client, "bare"))).ok();
        sh(wrapped(&init(client, "p"))).ok();
        sh("diff -r -x .git bare/.terraform/modules/m0 p/.terraform/modules/m0").ok();
        assert!(read("p/.terraform/modules/m0/modules/part/main.tf").contains("\r\n"));
    }
    let requests = host.requests();
    packs_of_init(&host, "v1.x=prod", &source);
    assert_eq!(host.requests(), requests);
}

/// Installs Git LFS, and starts a server that has one file.
fn lfs_with(large: &str) -> Upstream {
    write_script("bin/git-lfs", &format!("exec {} \"$@\"", harness::debian_program("usr/bin/git-lfs", "git-lfs")));
    let lfs = Upstream::start();
    let object = serde_json::json!({
        "oid": sha256(large.as_bytes()), "size": large.len(), "actions": { "download": { "href": lfs.url("/large") } },
    });
    lfs.put("/objects/batch", Reply::json(&serde_json::json!({ "objects": [object] })));
    lfs.put("/large", Reply::bytes(large));
    sh("git lfs install --skip-repo").ok();
    lfs
}

fn submodules_and_lfs_end_as_bare() {
    let ((host, _), large) = (host_with("part"), "a large file\n");
    let lfs = lfs_with(large);
    sh(format!("git config --global lfs.url {}", lfs.url(""))).ok();
    release_module("whole", "v0", &[("main.tf", ""), (".gitattributes", "*.bin filter=lfs -text\n"), ("a.bin", large)]);
    // The submodule's URL is relative to the true origin.
    in_repository("whole", "git -c protocol.file.allow=always submodule -q add ../part");
    let commit = release_module("whole", "v1", &[]);
    in_repository("whole", "git rm -q .gitmodules; git commit -qm broken");
    in_repository("whole", "git checkout -qb sound v1; git tag broken main");
    write("recursive", read("home/.gitconfig") + "[submodule]\nrecurse = true\nactive = .\n");
    let at = |end: &str| format!("git::{}{end}", host.url("whole"));
    for client in clients() {
        sh("rm -rf store/modules").ok();
        for _ in ["cold", "warm"] {
            as_bare(
                &host,
                &format!("GIT_CONFIG_GLOBAL=/tmp/recursive {client} init"),
                &[&at(&format!("?ref={commit}"))],
            )
            .0
            .ok();
            assert_eq!(sh("cd p/.terraform/modules/m0; cat a.bin part/new.txt").ok(), format!("{large}new"));
        }
        as_bare(&host, &format!("{client} init"), &[&at("?ref=broken")]).0.fails(&["No url found for submodule"]);
    }
}

fn an_old_tag_gets_its_lfs_files_from_the_default_branchs_server() {
    let (host, large) = (GitHost::start(), "a large file\n");
    let lfs = lfs_with(large);
    let settings = |path: &str| format!("[lfs]\nurl = {}\n", lfs.url(path));
    let files = [("main.tf", ""), (".gitattributes", "*.bin filter=lfs -text\n"), ("a.bin", large)];
    release_module("net", "v0", &files);
    release_module("net", "v1", &[(".lfsconfig", &settings("/retired"))]);
    release_module("net", "v2", &[(".lfsconfig", &settings(""))]);
    for _ in ["cold", "warm"] {
        as_bare(&host, &format!("{} init", terraform()), &[&format!("git::{}?ref=v1", host.url("net"))]).0.ok();
    }
}

fn only_init_and_get_see_the_stand_in() {
    let (host, commit) = host_with("net");
    let source = format!("git::{}?ref={commit}", host.url("net"));
    // A version manager may clone for itself, with the very words that a client uses.
    let body = format!("command -v git >/tmp/seen; rm -rf /tmp/own; git clone -q {} /tmp/own", host.url("net"));
    write_script("bin/terraform", &format!("{}\nexec /tmp/bin/{} \"$@\"", body.replace(" -q", ""), terraform()));
    project_calling("p", &[&source]);
    for (command, sees_it) in [
        ("terraform init", true),
        ("terraform get", true),
        ("terraform plan", false),
        ("terraform init -help", false),
        ("PROVIDERFS_NO_MODULE_CACHE=1 terraform init -upgrade", false),
        ("PROVIDERFS_NO_MODULE_CACHE=1 terraform get -update", false),
        ("PROVIDERFS_NO_MODULE_CACHE=off terraform init", true),
    ] {
        sh(wrapped(&format!("cd p; {command}"))).ok();
        assert_eq!(read("seen").contains("providerfs"), sees_it, "{command}");
        assert_eq!(read("own/new.txt"), "new");
    }
    sh(wrapped(&format!("mkdir q; cd q; {} init -from-module={source}", terraform()))).ok();
    assert_eq!(read("q/main.tf"), output("1"));
}

fn terragrunts_units_share_their_modules() {
    let (host, _) = host_with("net");
    let call = format!("module \"net\" {{\n  source = \"git::{}?ref=v1\"\n}}\n", host.url("net"));
    release_module("root", "v1", &[("main.tf", &call)]);
    for unit in ["a", "b", "c"] {
        let source = format!("terraform {{\n  source = \"git::{}?ref=v1\"\n}}\n", host.url("root"));
        write(format!("live/{unit}/terragrunt.hcl"), source);
    }
    let terragrunt = tool("terragrunt-1.0.6");
    sh(wrapped(&format!("cd live; {terragrunt} run --all --non-interactive --tf-path {} -- plan", terraform()))).ok();
    assert_eq!([read("packs").matches("/net").count(), read("packs").matches("/root").count()], [1, 3]);
}
