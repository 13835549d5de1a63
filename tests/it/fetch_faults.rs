//! `fetch` from servers that lie, fail, stall and redirect.

use serde_json::json;

use crate::support::registry::{LONG_AGO, gpg};
use crate::support::*;

tests![
    a_package_that_fails_a_check_is_not_published_and_the_rest_is: ANY,
    keys_are_treated_as_each_client_treats_them: ANY,
    only_opentofus_registry_may_lack_a_key: ANY,
    a_mirrors_hashes_must_match: ANY,
    a_cut_download_carries_on_or_starts_again: ANY,
    a_stalled_reply_times_out: ANY,
    busy_servers_are_retried_and_others_are_not: ANY,
    a_token_does_not_follow_a_redirect_to_another_host: ANY,
    bad_replies_are_named: ANY,
    a_full_disk_fails_one_package: ANY,
];

fn a_package_that_fails_a_check_is_not_published_and_the_rest_is() {
    let registry = Registry::private();
    let (good, _) = registry.small("good", "1.0.0");
    let (stranger, forged) = (Key::new(), Package::new("demo", "1.0.0", "forged").zip());
    let forge_zip = |release: &Release| registry.put(&release.zip, Reply::bytes(&forged));
    let forge_reply = |release: &Release| {
        forge_zip(release);
        registry.amend(release, |document| document["shasum"] = sha256(&forged).into());
    };
    let forge_sums = |release: &Release| {
        forge_reply(release);
        let sums = format!("{}{}", sha256(&forged), &release.sums_text[64..]);
        registry.put(&release.sums, Reply::bytes(&sums));
        sums
    };
    type Spoil<'a> = &'a dyn Fn(&Release);
    let cases: [(Spoil, &str); 9] = [
        (&forge_zip, "the registry's checksum is"),
        (&forge_reply, "and the registry disagree"),
        (&|release| drop(forge_sums(release)), "does not match its signature"),
        (&|release| registry.put(&release.signature, Reply::bytes(stranger.sign(&forge_sums(release)))), stranger.id()),
        (&|release| registry.put(&release.signature, Reply::bytes("signed, truly")), "not binary OpenPGP"),
        (&|release| registry.put(&release.signature, Reply::status(404)), "answered 404"),
        (&|release| registry.amend(release, |document| document["filename"] = "other.zip".into()), "has no line for"),
        (&|release| registry.amend(release, |document| document["signing_keys"] = json!({})), "does not list"),
        (&|release| registry.amend(release, |document| document["protocols"] = json!(["4.0"])), "protocol 4.0"),
    ];
    for (index, (spoil, cause)) in cases.into_iter().enumerate() {
        let (package, release) = registry.small("demo", &format!("1.0.{index}"));
        spoil(&release);
        sh(format!("providerfs fetch {} {}", package.selector(), good.selector())).fails(&[&package.selector(), cause]);
        assert_eq!((published(), bytes_in("store/staging")), (vec![good.path()], 0));
        project_of(&index.to_string(), &[&package]);
        sh(format!("unset TF_PLUGIN_CACHE_DIR; {}", init(terraform(), &index.to_string()))).fails(&[]);
    }
}

/// Whether the client installs the package, which `fetch` must agree with.
fn verdict(client: &str, variables: &str, package: &Package) -> bool {
    let directory = format!("{client}/{}/{}", package.name(), variables.len());
    project_of(&directory, &[package]);
    let theirs = sh(format!("export TF_PLUGIN_CACHE_DIR= {variables}; {}", init(client, &directory)));
    let name = client.split('-').next().unwrap();
    let ours =
        sh(format!("{variables} providerfs --store {directory}/store fetch --client {name} {}", package.selector()));
    assert_eq!(ours.code, theirs.code, "{ours:#?}\n{theirs:#?}");
    ours.code == 0
}

fn keys_are_treated_as_each_client_treats_them() {
    let registry = Registry::private();
    let sound = Key::new();
    let signing = |options: &str, key: Key| Key { options: format!("{LONG_AGO} {options}"), ..key };
    let cases = [
        ("subkey", Key::make("", "rsa2048 cert never").with_subkey("rsa2048 sign never"), [true; 3]),
        ("curve", Key::make("", "ed25519 sign never"), [true; 3]),
        ("expired", Key::make(LONG_AGO, "rsa2048 sign 1y"), [true, true, false]),
        (
            "expired-subkey",
            Key::make(LONG_AGO, "rsa2048 cert never").with_subkey("rsa2048 sign 1y"),
            [true, true, false],
        ),
        ("lapsed", signing("--default-sig-expire 1d", Key::make(LONG_AGO, "rsa2048 sign never")), [false, true, false]),
        ("revoked", Key::new(), [false; 3]),
        ("unreadable", sound.clone(), [false; 3]),
    ];
    for (name, key, expected) in cases {
        let (package, release) = registry.small(name, "1.0.0");
        registry.put(&release.signature, Reply::bytes(key.sign(&release.sums_text)));
        if name == "revoked" {
            sh(format!("sed s/^:-/-/ home/.gnupg/openpgp-revocs.d/{}.rev >revocation", key.fingerprint)).ok();
            gpg("--import revocation");
        }
        // A key that is not the issuer is passed over, but one that cannot be read is fatal.
        let first = if name == "unreadable" { "no key".to_owned() } else { sound.armor() };
        let keys = json!([{ "ascii_armor": first }, { "ascii_armor": key.armor() }]);
        registry.amend(&release, |document| document["signing_keys"]["gpg_public_keys"] = keys);
        let rules = [(terraform(), ""), (tofu(), ""), (tofu(), "OPENTOFU_ENFORCE_GPG_EXPIRATION=true")];
        assert_eq!(rules.map(|(client, variables)| verdict(client, variables, &package)), expected, "{name}");
    }
}

fn only_opentofus_registry_may_lack_a_key() {
    let registry = Registry::public();
    let (package, release) = registry.small("demo", "1.0.0");
    registry.amend(&release, |document| document["signing_keys"]["gpg_public_keys"] = json!([]));
    let theirs = Package { address: "registry.opentofu.org/acme/demo".into(), ..package.clone() };
    assert!(!verdict(terraform(), "", &package) && verdict(tofu(), "", &theirs));
    assert!(!verdict(tofu(), "OPENTOFU_ENFORCE_GPG_VALIDATION=true", &theirs) && !verdict(tofu(), "A=", &package));
}

fn a_mirrors_hashes_must_match() {
    let upstream = Upstream::mirror(&[]);
    let wrong = format!("zh:{}", sha256(b""));
    for (name, passes) in [("none", true), ("right", true), ("wrong", false), ("unknown", false)] {
        let package = Package::small(name, "1.0.0");
        upstream.add(&package);
        let hashes = match name {
            "none" => json!([]),
            "right" => json!([wrong, package.zh()]),
            "wrong" => json!([wrong]),
            _ => json!(["h9:x"]),
        };
        let archives = json!({ "archives": { PLATFORM: { "url": "1.0.0.zip", "hashes": hashes } } });
        upstream.put(&format!("/mirror/{}/1.0.0.json", package.address), Reply::json(&archives));
        assert_eq!(verdict(terraform(), "", &package), passes, "{name}");
    }
}

fn a_cut_download_carries_on_or_starts_again() {
    let registry = Registry::private();
    for (name, takes_ranges) in [("resumed", true), ("restarted", false)] {
        let package = registry.own(Package::new(name, "1.0.0", noise(1, 300_000)));
        let release = registry.release(&package);
        let whole = Reply { takes_ranges, ..registry.get(&release.zip) }.header("ETag", "\"one\"");
        registry.put(&release.zip, whole.clone());
        registry.put_first(&release.zip, [whole.clone().with(Fault::Cut(100_000)), whole.with(Fault::Cut(50_000))]);
        sh(format!("providerfs fetch {}", package.selector())).says(&["the connection was cut; trying again in 2s"]);
        let last = registry.requests().pop().unwrap().headers;
        assert_eq!(
            [&last["range"], &last["if-range"]],
            [if takes_ranges { "bytes=150000-" } else { "bytes=50000-" }, "\"one\""]
        );
        assert!(list().iter().any(|row| row["zh"] == package.zh()));
    }
    let (package, release) = registry.small("never", "1.0.0");
    registry.put(&release.zip, registry.get(&release.zip).with(Fault::Cut(10)));
    sh(format!("TF_PROVIDER_DOWNLOAD_RETRY=1 providerfs fetch {}", package.selector()))
        .fails(&["was cut", "try again"]);
    assert_eq!((published().len(), bytes_in("store/staging")), (2, 0));
}

fn a_stalled_reply_times_out() {
    let registry = Registry::private();
    let hasty = "TF_REGISTRY_CLIENT_TIMEOUT=1 TF_REGISTRY_DISCOVERY_RETRY=1 providerfs fetch";
    let (package, release) = registry.small("document", "1.0.0");
    registry.put(&release.sums, registry.get(&release.sums).with(Fault::Stall(5)));
    sh(format!("{hasty} {}", package.selector())).fails(&["stalled for 1s", "TF_REGISTRY_CLIENT_TIMEOUT"]);
    let (package, release) = registry.small("zip", "1.0.0");
    registry.put_first(&release.zip, [registry.get(&release.zip).with(Fault::Stall(100))]);
    sh(format!("{hasty} {}", package.selector())).says(&["stalled for 3s; trying again"]);
    assert_eq!(published(), [package.path()]);

    // A server that accepts the connection and never speaks.
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    sh(format!("{hasty} localhost:{}/acme/demo", silent.local_addr().unwrap().port())).fails(&["stalled for 1s"]);
}

fn busy_servers_are_retried_and_others_are_not() {
    let registry = Registry::private();
    let at_once = |status| Reply::status(status).header("Retry-After", 0);
    let (package, release) = registry.small("demo", "1.0.0");
    let asked = |path: &str| registry.requests().iter().filter(|request| request.path == path).count();
    let fetch = || sh(format!("providerfs fetch {}", package.selector()));
    for (status, attempts) in [(501, 1), (400, 1), (500, 4)] {
        let before = asked(&release.download);
        registry.put_first(&release.download, vec![at_once(status); 9]);
        fetch().fails(&[&format!("answered {status}")]);
        assert_eq!(asked(&release.download) - before, attempts);
    }
    registry.put_first(&release.download, [Reply::status(429), at_once(503)]);
    registry.put_first(&release.zip, [at_once(502)]);
    fetch().says(&["answered 429; trying again in 1s", "answered 503; trying again in 0s", "answered 502", "added"]);
}

fn a_token_does_not_follow_a_redirect_to_another_host() {
    let (registry, other) = (Registry::private(), Upstream::start());
    let (package, release) = registry.small("demo", "1.0.0");
    let versions = "/v1/providers/acme/demo/versions";
    for path in [versions, &release.zip] {
        other.put(path, registry.get(path));
        registry.put("/moved", Reply::redirect(other.url(&format!("{versions}?signature=hush-query"))));
        registry.put(path, Reply::redirect(if path == versions { "/moved".to_owned() } else { other.url(path) }));
    }
    let fetch = format!(
        "env 'TF_TOKEN_{}=hush-token' PROVIDERFS_LOG=trace providerfs fetch {}",
        registry.host, package.address
    );
    let mut said = sh(&fetch).exits(0).err;
    let trusted = ["/.well-known/terraform.json", "/moved", &release.download, versions];
    assert!(registry.authorized().keys().eq(trusted) && registry.authorized()[versions] == "Bearer hush-token");
    assert_eq!((other.requests().len(), other.authorized().len()), (2, 0));

    other.put(versions, Reply::status(401));
    said += &sh(&fetch).exits(1).err;
    assert_has(&said, &["GET https://", "its credentials go to no other host"]);
    registry.put(versions, Reply::redirect("http://localhost/plain"));
    sh(&fetch).fails(&["from HTTPS to plain HTTP"]);
    registry.put(versions, Reply::redirect(versions));
    sh(&fetch).fails(&["more than 10 times"]);
    assert!(!said.contains("hush") && sh("grep -r hush store").code == 1, "{said}");
}

fn bad_replies_are_named() {
    let registry = Registry::private();
    let (package, release) = registry.small("demo", "1.0.0");
    let discovery = "/.well-known/terraform.json";
    let json = |text: &str| Reply::bytes(text).header("Content-Type", "application/json; charset=utf-8");
    let amended = |field: &str, value: &str| {
        let mut document = release.document.clone();
        document[field] = value.into();
        Reply::json(&document)
    };
    for (path, reply, cause) in [
        (discovery, Reply::bytes("<html>").header("Content-Type", "text/html"), "not application/json"),
        (discovery, json("{}"), "offers no provider registry"),
        (discovery, json("{\"providers.v1\": \"file:///etc/\"}"), "no HTTP or HTTPS URL"),
        (discovery, json(&" ".repeat(2 << 20)), "larger than the limit of 1.0 MiB"),
        (discovery, Reply::status(401), "there is no token for"),
        ("/v1/providers/acme/demo/versions", json("{\"versions\": ["), "it is not JSON"),
        ("/v1/providers/acme/demo/versions", json(&" ".repeat(17 << 20)), "larger than the limit of 16.0 MiB"),
        (&release.download, amended("shasum", "short"), "wrong type"),
        (&release.download, amended("os", "plan9"), "describes plan9"),
        (&release.zip, Reply::bytes("").header("Content-Length", 5u64 << 30), "larger than the limit of 4.0 GiB"),
    ] {
        registry.put_first(path, [reply]);
        sh(format!("providerfs fetch {}", package.selector())).fails(&[cause]);
    }
    write("nobody.pem", rcgen::generate_simple_self_signed(["other".to_owned()]).unwrap().cert.pem());
    sh(format!("SSL_CERT_FILE=nobody.pem providerfs fetch {}", package.selector()))
        .fails(&["cannot trust", "SSL_CERT_FILE"]);
    assert_eq!(generation(), 0);
}

fn a_full_disk_fails_one_package() {
    let registry = Registry::private();
    let (large, (small, _)) =
        (registry.own(Package::new("large", "1.0.0", vec![0; 4 << 20])), registry.small("small", "1.0.0"));
    registry.release(&large);
    small_store("1m");
    sh(format!("providerfs fetch {}", small.selector())).ok();
    sh(format!("providerfs fetch {} {}", large.selector(), small.selector())).fails(&["acme/large", "free some space"]);
    assert_eq!((published(), bytes_in("store/staging")), (vec![small.path()], 0));
}
