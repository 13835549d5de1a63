//! Debian's `docker-registry`, with a login, filled by `oras`.

use serde_json::json;

use super::{TARGET, both, configure, index_of, package};
use crate::support::*;

tests![
    opentofu_and_fetch_get_the_same_provider_and_a_storm_downloads_it_once: MOUNTED_AND_ALONE,
    logins_are_found_where_opentofu_finds_them: ANY,
    a_changed_layer_or_manifest_publishes_nothing: ANY,
];

const PORT: u16 = 5000;
const BLOCK: &str = "oci_credentials \"localhost:5000\" {\n  username = \"me\"\n  password = \"hush\"\n}\n";

fn start_registry() -> Background {
    let program = harness::debian_program("usr/bin/docker-registry", "docker-registry");
    let names = "-subj /CN=localhost -addext subjectAltName=DNS:localhost";
    sh(format!("openssl req -x509 -newkey rsa:2048 -nodes {names} -keyout registry.key -out authority.pem")).ok();
    // This is the bcrypt hash of `hush`.
    write("logins", "me:$2b$04$0Hw8Ojm5GeQFQAV5MiubI.CsQoBHB6VgR.ZwqobcBi2PytEulfCqq\n");
    let settings = json!({
        "version": "0.1", "log": { "level": "error" }, "storage": { "filesystem": { "rootdirectory": "/tmp/registry" } },
        "http": { "addr": format!("127.0.0.1:{PORT}"), "tls": { "certificate": "authority.pem", "key": "registry.key" } },
        "auth": { "htpasswd": { "realm": "lab", "path": "logins" } },
    });
    write("registry.yml", settings.to_string());
    let registry = background(format!("exec {program} serve registry.yml >>requests 2>registry.log"));
    wait_until("it listens", || std::net::TcpStream::connect(("127.0.0.1", PORT)).is_ok());
    registry
}

/// Returns the digests of the manifest and of the zip.
fn push(path: &str, tag: &str, zip: &[u8]) -> [String; 2] {
    let oras = |arguments: String| sh(format!("{} {arguments} --plain-http=false -u me -p hush", tool("oras-1.2.3")));
    let repository = format!("localhost:{PORT}/tofu/{path}");
    write("provider.zip", zip);
    oras(format!("push --artifact-type {TARGET} {repository}:{PLATFORM} provider.zip:archive/zip")).ok();
    let descriptor = oras(format!("manifest fetch --descriptor {repository}:{PLATFORM}")).json();
    write("index.json", index_of(descriptor.clone()).to_string());
    oras(format!("manifest push {repository}:{tag} index.json")).ok();
    [descriptor["digest"].as_str().unwrap()["sha256:".len()..].to_owned(), sha256(zip)]
}

fn opentofu_and_fetch_get_the_same_provider_and_a_storm_downloads_it_once() {
    let _registry = start_registry();
    let [_, layer] = push("hashicorp/null", NULL.version, &fs::read(NULL.zip()).unwrap());
    configure(PORT, BLOCK);
    let null = Package { address: "registry.opentofu.org/hashicorp/null".into(), ..package("null", NULL.version) };
    both("", &null).ok();
    let (bare, row) = (read(format!("p/{LOCK_FILE}")), &list()[0]);
    assert_eq!(
        (&row["origin"]["source"], &row["rank"]),
        (&"oci://localhost:5000/tofu/hashicorp/null".into(), &"verified".into())
    );

    sh("rm -r store && : >requests").ok();
    let directories: Vec<String> = (0..15).map(|index| format!("storm/{index}")).collect();
    for (index, directory) in directories.iter().enumerate() {
        project_of(directory, &[&null]);
        write(format!("{directory}/a.tf"), "resource \"null_resource\" \"a\" {\n  provider = p0\n}\n");
        if index % 2 == 0 {
            write(format!("{directory}/{LOCK_FILE}"), &bare);
        }
    }
    all_pass(in_parallel(15, directories.iter().map(|directory| wrapped(&init_and_plan(tofu(), directory)))));
    assert!(directories.iter().all(|directory| read(format!("{directory}/{LOCK_FILE}")) == bare));
    let is_download = |line: &&str| line.contains(&format!("/blobs/sha256:{layer} ")) && line.contains("\" 200 ");
    wait_until("the registry has logged it", || read("requests").lines().any(|line| is_download(&line)));
    assert_eq!(read("requests").lines().filter(is_download).count(), 1);
}

fn logins_are_found_where_opentofu_finds_them() {
    let (_registry, package) = (start_registry(), package("demo", "1.0.0+build"));
    push("acme/demo", "1.0.0_build", &package.zip());
    let answer =
        r#"read -r url; [ "$1 $url" = "get https://localhost:5000" ] && echo '{"Username": "me", "Secret": "hush"}'"#;
    let helpers = [
        ("good", answer),
        ("empty", "echo credentials not found in native keychain; exit 1"),
        ("broken", "echo hush; exit 2"),
    ];
    for (name, script) in helpers {
        write(format!("bin/docker-credential-{name}"), format!("#!/bin/sh\n{script}\n"));
    }
    sh("chmod +x bin/docker-credential-*").ok();
    let auths = |pairs: &[(&str, bool)]| {
        let auth = |(prefix, is_right): &(&str, bool)| {
            (format!("localhost:5000{prefix}"), json!({ "auth": if *is_right { "bWU6aHVzaA==" } else { "bWU6bm8=" } }))
        };
        json!({ "auths": pairs.iter().map(auth).collect::<serde_json::Map<_, _>>() }).to_string()
    };
    let (right, wrong, docker) = (auths(&[("", true)]), auths(&[("", false)]), "home/.docker/config.json");
    let defaults = |setting: &str| format!("oci_default_credentials {{\n  {setting}\n}}\n");
    let cases = [
        (String::new(), vec![], "docker login localhost:5000"),
        (BLOCK.replace("hush", "wrong"), vec![], "answered 401"),
        (BLOCK.to_owned(), vec![(docker, wrong.clone())], ""),
        (BLOCK.replace("5000", "5000/tofu/acme"), vec![], ""),
        (BLOCK.replace("5000", "5000/tofu/ac"), vec![], "answered 401"),
        (BLOCK.replace("5000", "5001"), vec![], "answered 401"),
        (BLOCK.replace("hush", "wrong"), vec![(docker, auths(&[("/tofu", true), ("/other/acme", false)]))], ""),
        (String::new(), vec![(docker, right.clone())], ""),
        (String::new(), vec![("home/.dockercfg", right.clone())], ""),
        (String::new(), vec![("home/.config/containers/auth.json", right.clone()), (docker, wrong.clone())], ""),
        (
            String::new(),
            vec![("home/run/containers/auth.json", wrong.clone()), (docker, right.clone())],
            "answered 401",
        ),
        (
            String::new(),
            vec![(docker, json!({ "credsStore": "good", "auths": { "localhost:5000": {} } }).to_string())],
            "",
        ),
        (
            String::new(),
            vec![(docker, json!({ "credsStore": "broken", "credHelpers": { "localhost:5000": "good" } }).to_string())],
            "",
        ),
        (String::new(), vec![(docker, json!({ "credsStore": "empty" }).to_string())], "answered 401"),
        (String::new(), vec![(docker, json!({ "credsStore": "broken" }).to_string())], "docker-credential-broken"),
        (String::new(), vec![(docker, "{\"auths\": hush".to_owned())], "not JSON"),
        (defaults("docker_credentials_helper = \"good\""), vec![], ""),
        (defaults("discover_ambient_credentials = false"), vec![(docker, right.clone())], "answered 401"),
        (
            defaults("docker_style_config_files = [\"own.json\"]"),
            vec![("home/own.json", right.clone()), (docker, wrong)],
            "",
        ),
        (defaults("docker_style_config_files = [\"missing.json\"]"), vec![(docker, right)], "missing.json"),
    ];
    for (more, files, refusal) in cases {
        configure(PORT, &more);
        files.iter().for_each(|(path, text)| write(path, text));
        let run = both("XDG_RUNTIME_DIR=/tmp/home/run", &package);
        assert!((run.code == 0) == refusal.is_empty() && has(&run.err, refusal), "{more} {files:?} {run:?}");
        files.iter().for_each(|(path, _)| fs::remove_file(path).unwrap());
    }
    configure(PORT, BLOCK);
    both("", &super::package("missing", "1.0.0"))
        .fails(&["no such provider in oci://localhost:5000/tofu/acme/missing"]);
    sh("providerfs fetch --client opentofu acme/demo --platform plan9_386").fails(&[&format!("it has {PLATFORM}")]);
}

fn a_changed_layer_or_manifest_publishes_nothing() {
    let (_registry, package) = (start_registry(), package("demo", "1.0.0"));
    let [manifest, layer] = push("acme/demo", "1.0.0", &package.zip());
    let forged = Package::new("demo", "1.0.0", "#!/bin/sh\necho demo 6.6.6\n").zip();
    let [forged_manifest, _] = push("acme/demo", "0.0.1", &forged);
    configure(PORT, BLOCK);
    let blob = |digest: &str| format!("registry/docker/registry/v2/blobs/sha256/{}/{digest}/data", &digest[..2]);
    for (digest, other, cause) in [
        (layer, forged, "the zip has the SHA-256"),
        (manifest, fs::read(blob(&forged_manifest)).unwrap(), "does not match its digest"),
    ] {
        let original = fs::read(blob(&digest)).unwrap();
        write(blob(&digest), other);
        both("", &package).fails(&[cause, "tampered"]);
        assert_eq!((generation(), bytes_in("store/staging")), (0, 0));
        write(blob(&digest), original);
        both("", &package).ok();
    }
}
