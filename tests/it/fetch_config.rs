//! `fetch` follows the clients' CLI configuration.

use serde_json::json;

use crate::support::*;

tests![
    installation_methods_are_followed_as_terraform_follows_them: ANY,
    implicit_mirrors_come_before_the_registry: ANY,
    the_mirror_flag_overrides_the_configuration: ANY,
    each_client_has_its_own_files: ANY,
    the_first_source_of_a_token_wins: ANY,
    discovery_cannot_send_a_token_elsewhere_but_a_host_block_can: ANY,
    a_zip_gets_a_login_but_no_token: ANY,
    a_proxy_is_used_unless_the_host_is_exempt: ANY,
    a_broken_configuration_is_named_but_not_quoted: ANY,
];

fn origins() -> Vec<String> {
    list().iter().map(|row| format!("{} {}", row["version"], row["origin"]["source"]).replace('"', "")).collect()
}

fn installation_methods_are_followed_as_terraform_follows_them() {
    let (registry, mirror) = (Registry::public(), Upstream::start());
    for name in ["a", "b", "c", "d"] {
        registry.small(name, "1.0.0");
        registry.small(name, "3.0.0");
        mirror.add(&Package::new(name, "2.0.0", "from the mirror"));
        Package::new(name, "1.0.0", "from the disk").pack_into("disk");
    }
    let url = mirror.url("/mirror/");
    let native = format!(
        "disable_checkpoint = true\r\nprovider_installation {{\r\n dev_overrides {{ \"x/y\" = \"/tmp\" }}\r\n\
         filesystem_mirror {{\n path = \"/tmp/disk\"\n include = [\"acme/a\", \"acme/c\", \"acme/d\"]\n }} // first\n\
         network_mirror {{\n url = {url:?}\n include = [\"*/*/*\"]\n exclude = [\"acme/a\", \"acme/c\"]\n }}\n\
         direct {{ exclude = [\"registry.terraform.io/acme/a\", \"acme/b\"] }}\n}}\n"
    );
    let json = format!(
        r#"{{"provider_installation": {{"filesystem_mirror": [{{"path": "/tmp/disk", "include": ["acme/a", "acme/c", "acme/d"]}}],
        "network_mirror": [{{"url": "{url}", "exclude": ["acme/a", "acme/c"]}}], "direct": [{{"exclude": ["acme/a", "acme/b"]}}]}}}}"#
    );
    let wanted =
        [("a", ">= 1"), ("b", ">= 1"), ("c", ">= 1"), ("d", "1.0.0")].map(|(name, terms)| Package::small(name, terms));
    for text in [native, json] {
        write("home/.terraformrc", text);
        sh("rm -rf store p").ok();
        project_of("p", &wanted.each_ref());
        sh(format!("unset TF_PLUGIN_CACHE_DIR; {}", init(terraform(), "p"))).ok();
        sh("providerfs fetch acme/a acme/b acme/c acme/d@1").ok();
        assert_eq!(
            origins(),
            [
                "1.0.0 /tmp/disk",
                &format!("2.0.0 {}", url.trim_end_matches("/mirror/")),
                "3.0.0 registry.terraform.io",
                "1.0.0 /tmp/disk"
            ]
        );
        assert!(list().iter().all(|row| read(format!("p/{LOCK_FILE}")).contains(row["h1"].as_str().unwrap())));
    }
    mirror.put(&format!("/mirror/{HOST}/acme/b/index.json"), Reply::status(400));
    sh("providerfs fetch acme/b").fails(&["answered 400"]);
    install_from("direct { include = [\"other/*\"] }");
    sh("providerfs fetch acme/c").fails(&["no method", "include"]);
}

fn implicit_mirrors_come_before_the_registry() {
    let registry = Registry::public();
    for name in ["a", "b", "c"] {
        registry.small(name, "2.0.0");
    }
    Package::small("a", "1.0.0").unpack_into("home/.terraform.d/plugins");
    let local = Package::small("b", "1.0.0");
    local.unpack_into("p/terraform.d/plugins");
    write(format!("p/{LOCK_FILE}"), lock_text(&local, &[&local.zh()]));
    sh("providerfs fetch acme/a acme/c --lock p").says(&["--mirror /tmp/p/terraform.d/plugins"]);
    assert_eq!(
        origins(),
        ["1.0.0 /tmp/home/.terraform.d/plugins", "1.0.0 /tmp/p/terraform.d/plugins", "2.0.0 registry.terraform.io"]
    );
}

fn the_mirror_flag_overrides_the_configuration() {
    let mirror = Upstream::start();
    install_from_directory("/missing");
    let packages = [
        Package::small("demo", "1.0.0"),
        Package { address: "localhost:8443/a/b".into(), ..Package::small("b", "1.0.0") },
    ];
    packages.iter().for_each(|package| mirror.add(package));
    sh("providerfs fetch acme/demo").fails(&["/missing"]);
    write("home/.terraform.d/a.tfrc", format!("credentials \"localhost:{}\" {{ token = \"t\" }}", mirror.port));
    let fetch = format!("providerfs fetch --mirror {}", mirror.url("/mirror"));
    sh(format!("{fetch} acme/demo localhost:8443/a/b")).ok();
    assert_eq!((published().len(), mirror.authorized().len(), mirror.requests().len()), (2, 4, 6));
    sh(format!("{fetch} acme/demo --platform plan9_386")).fails(&[&format!("it has {PLATFORM}")]);
    sh(format!("rm -r store home/.terraform.d && {} acme/demo", fetch.replace("://", "://me:netrc@"))).ok();
    assert_eq!(mirror.authorized()[&format!("/mirror/{HOST}/acme/demo/index.json")], "Basic bWU6bmV0cmM=");
    assert_has(
        &sh("providerfs fetch acme/demo --mirror http://localhost/").exits(2).err,
        &["must start with https://"],
    );
}

fn each_client_has_its_own_files() {
    let source = |file: &str| {
        let package = Package { address: "example.com/acme/demo".into(), ..Package::small("demo", "1.0.0") };
        package.pack_into(&format!("mirrors/{}", file.replace('/', "-")));
        let path = format!("/tmp/mirrors/{}", file.replace('/', "-"));
        write(file, format!("provider_installation {{\nfilesystem_mirror {{ path = {path:?} }}\n}}"));
        vec![format!("1.0.0 {path}")]
    };
    let used = |start: &str, flag: &str| {
        sh(format!("rm -rf store; XDG_CONFIG_HOME=/tmp/xdg {start} providerfs fetch {flag} example.com/acme/demo"))
            .ok();
        origins()
    };
    assert_eq!(source("xdg/opentofu/tofurc"), used("", "--client tofu"));
    let terraformrc = source("home/.terraformrc");
    assert_eq!(terraformrc, used("", "--client tofu"));
    let tofurc = source("home/.tofurc");
    assert_eq!((&tofurc, &terraformrc), (&used("", "--client tofu"), &used("", "--client terraform")));
    sh("ln -s /bin/true bin/tofu").ok();
    assert_eq!(tofurc, used("PATH=/tmp/bin", ""));
    assert_eq!(source("chosen"), used("TF_CLI_CONFIG_FILE=chosen", ""));
}

fn the_first_source_of_a_token_wins() {
    let registry = Registry::public();
    let package = Package { address: "my-own.example/acme/demo".into(), ..registry.small("demo", "1.0.0").0 };
    let check = |variables: &str, token: &str| {
        project_of("p", &[&package]);
        for command in [format!("providerfs fetch {}", package.address), init(terraform(), "p")] {
            let before = registry.requests().len();
            sh(format!("rm -rf store p/.terraform*; export TF_PLUGIN_CACHE_DIR= {variables}; {command}")).ok();
            let sent = registry.requests().swap_remove(before + 1).headers.remove("authorization");
            assert_eq!(sent.unwrap_or_default().trim_start_matches("Bearer "), token, "{command}");
        }
    };
    check("TF_TOKEN_other_example=other", "");
    let helper = "home/.terraform.d/plugins/terraform-credentials-vault_v1.0.0";
    // It says more than a pipe holds.
    write(helper, "#!/bin/sh\nseq 100000 >&2\nprintf '{\"token\": \"%s\"}' \"$*\"\n");
    sh(format!("chmod +x {helper}")).ok();
    write("home/.terraformrc", "credentials_helper \"vault\" {\n  args = [\"-x\"]\n}\n");
    check("", "-x get my-own.example");
    write("home/.terraform.d/a.tfrc", "credentials \"My-Own.example\" {\n  token = \"block\"\n}\n");
    check("", "block");
    // Between two spellings of one host, Terraform picks at random.
    sh("sed -i s/My-Own/my-own/ home/.terraform.d/a.tfrc").ok();
    write(
        "home/.terraform.d/credentials.tfrc.json",
        json!({ "credentials": { "my-own.example": { "token": "login" } } }).to_string(),
    );
    check("", "login");
    check("TF_CLI_CONFIG_FILE=/tmp/home/.terraform.d/a.tfrc", "block");
    check("TF_TOKEN_my__own_example=variable", "variable");

    write(helper, "#!/bin/sh\necho the vault is sealed >&2; exit 3\n");
    sh("providerfs fetch acme/demo").fails(&["terraform-credentials-vault", "the vault is sealed"]);
    registry.put("/v1/providers/acme/demo/versions", Reply::status(403));
    sh(format!("providerfs fetch {}", package.address)).fails(&["was refused", "TF_TOKEN_my__own_example"]);
}

fn discovery_cannot_send_a_token_elsewhere_but_a_host_block_can() {
    let (home, elsewhere) = (Upstream::start(), Registry::private());
    elsewhere.small("demo", "1.0.0");
    home.put("/.well-known/terraform.json", Reply::json(&json!({ "providers.v1": elsewhere.url("/v1/providers/") })));
    let fetch = format!("env TF_TOKEN_localhost:{0}=token providerfs fetch localhost:{0}/acme/demo", home.port);
    elsewhere.put_first("/v1/providers/acme/demo/versions", [Reply::status(401)]);
    let refusal = sh(&fetch).exits(1).err;
    assert_eq!((home.authorized().len(), elsewhere.authorized().len()), (1, 0));
    write("home/.terraformrc", refusal.split('`').nth(1).unwrap());
    sh(&fetch).ok();
    assert_eq!((home.requests().len(), elsewhere.authorized().len()), (1, 2));
}

fn a_zip_gets_a_login_but_no_token() {
    let (registry, files) = (Registry::private(), Upstream::start());
    write(
        "home/.netrc",
        format!("machine other login a password b\nmachine localhost:{}\n login me password netrc\n", files.port),
    );
    for (name, user, expected) in [("a", "", "Basic bWU6bmV0cmM="), ("b", "me:u%40l@", "Basic bWU6dUBs")] {
        let (package, release) = registry.small(name, "1.0.0");
        files.put(&release.zip, registry.get(&release.zip));
        let url = files.url(&release.zip).replace("://", &format!("://{user}"));
        registry.amend(&release, |document| document["download_url"] = url.into());
        let said = sh(format!("PROVIDERFS_LOG=debug providerfs fetch {}", package.address)).exits(0).err;
        assert_eq!((files.authorized()[&release.zip].as_str(), said.contains("me:")), (expected, false));
    }
}

fn a_proxy_is_used_unless_the_host_is_exempt() {
    let registry = Registry::private();
    registry.small("demo", "1.0.0");
    let (port, tunnels) = https::proxy(registry.port);
    let fetch = |variables: &str| {
        let variables = variables.replace("PROXY_URL", &format!("http://127.0.0.1:{port}"));
        sh(format!("TF_REGISTRY_DISCOVERY_RETRY=1 {variables} providerfs fetch my-own.example/acme/demo"))
    };
    fetch("HTTP_PROXY=PROXY_URL").fails(&["cannot get https://my-own.example/", "HTTPS_PROXY"]);
    fetch("HTTPS_PROXY=PROXY_URL NO_PROXY=x,example").fails(&[]);
    assert!(tunnels.lock().unwrap().is_empty());
    fetch("https_proxy=PROXY_URL").ok();
    assert_has(&tunnels.lock().unwrap()[0], &["CONNECT my-own.example:443"]);
}

fn a_broken_configuration_is_named_but_not_quoted() {
    for (text, cause) in [
        ("credentials \"a.example\" {\n  token = hush\n}", ".terraformrc:2: a string must be in double quotes"),
        ("credentials \"a.example\" {\n  token = \"hush\n}", ".terraformrc:2: this string is not closed"),
        (
            "\n\nprovider_installation {\n  mirror {}\n}",
            ".terraformrc:4: \"mirror\" is not a provider installation method",
        ),
        ("provider_installation { network_mirror {} }", "network_mirror needs a url"),
        ("provider_installation { direct { include = [\"*/aws\"] } }", "not a pattern"),
        ("provider_installation {}\nprovider_installation {}", "only one"),
        ("provider_installation { oci_mirror {} }", "only OpenTofu can read"),
    ] {
        write("home/.terraformrc", text);
        let said = sh("providerfs fetch acme/demo").exits(1).err;
        assert!(has(&said, cause) && !said.contains("hush"), "{said}");
    }
}
