//! `providerfs lock`, against the clients' own `providers lock`.

use serde_json::json;

use crate::support::*;

tests![
    a_repository_gets_the_files_that_the_client_writes: ANY,
    comments_line_ends_and_links_are_kept: ANY,
    a_mirror_is_asked_only_if_it_is_named: ANY,
    listed_hashes_save_the_downloads_for_opentofu_alone: ANY,
    a_file_that_cannot_be_completed_is_left_as_it_was: ANY,
    fetch_names_this_command_once: ANY,
];

fn everywhere(dashes: &str) -> String {
    [PLATFORM, MAC, WINDOWS].map(|platform| format!("{dashes}platform={platform}")).join(" ")
}

fn lock_all(rest: &str) -> Run {
    sh(format!("providerfs lock {} {rest}", everywhere("--")))
}

fn locked_by(client: &str, directory: &str, flags: &str) -> String {
    sh(format!("unset TF_PLUGIN_CACHE_DIR; cd {directory} && {client} providers lock {flags}")).ok();
    read(format!("{directory}/{LOCK_FILE}"))
}

fn a_repository_gets_the_files_that_the_client_writes() {
    let registry = Registry::public();
    registry.release_real(&[NULL, RANDOM]);
    for client in [terraform(), tofu()] {
        project("model");
        let mac = LockKind::Mac.make(client, "model").unwrap();
        let full = LockKind::Full.make(client, "model").unwrap();
        let from_a_cache: String = full.split_inclusive('\n').filter(|line| !line.contains("zh:")).collect();
        let models = [mac, full, from_a_cache].map(|text| {
            write(format!("model/{LOCK_FILE}"), &text);
            (text, locked_by(client, "model", &everywhere("-")))
        });
        let paths: Vec<String> = projects(client, 108).iter().map(|project| format!("{project}/{LOCK_FILE}")).collect();
        let pairs = || paths.iter().zip(models.iter().cycle());
        pairs().for_each(|(path, (before, _))| write(path, before));

        sh("rm -rf store").ok();
        let start = registry.downloads();
        lock_all(&format!("--check {client}")).fails(&["missing from 108 of 108", "without --check"]);
        pairs().for_each(|(path, (before, _))| assert_eq!(&read(path), before));
        lock_all(client).says(&["changed 108 of 108"]);
        pairs().for_each(|(path, (_, theirs))| assert_eq!(&read(path), theirs));
        lock_all(&format!("--check {client}")).says(&["nothing is missing"]);
        assert_eq!(registry.downloads() - start, 6);
    }
}

fn comments_line_ends_and_links_are_kept() {
    let registry = Registry::public();
    let (package, _) = registry.everywhere("demo", "1.0.0");
    registry.everywhere("demo", "1.1.0");
    project_of("p", &[&package]);
    let before = LockKind::Mac.make(terraform(), "p").unwrap();
    let after = locked_by(terraform(), "p", &everywhere("-"));
    let styles: [fn(&str) -> String; 4] = [
        |text| text.replace('\n', "\r\n"),
        |text| format!("\u{feff}{}", text.trim_end()),
        |text| text.replace("  ", "\t"),
        |text| {
            text.replace("  hashes = [\n", "  /* why */\n  hashes = [ # all\n")
                .replace("  ]", "    \"zz:later\", // é\n  ]")
        },
    ];
    sh(format!("ln -sf ../shared.hcl p/{LOCK_FILE} && cp -a p twin")).ok();
    for style in styles {
        write("shared.hcl", style(&before));
        sh("chmod 640 shared.hcl").ok();
        lock_all("p twin").ok();
        assert_eq!((read("shared.hcl"), sh("stat -c %a shared.hcl").ok().as_str()), (style(&after), "640"));
    }
    // In any other layout, the client must find nothing left to add.
    let one_line =
        format!("provider {:?} {{\n  version = \"1.0.0\"\n  hashes = [{:?}]\n}}\n", package.address, package.zh());
    for text in
        [lock_text(&package, &[]), format!("provider {:?} {{ version = \"1.0.0\" }}", package.address), one_line]
    {
        write("shared.hcl", &text);
        lock_all("p").ok();
        let hashes =
            |text: &str| text.split('"').filter(|word| word.starts_with("h1:") || word.starts_with("zh:")).count();
        assert_eq!(hashes(&read("shared.hcl")), hashes(&after), "{text}");
        sh(format!("mkdir -p cache; {} -lockfile=readonly", init(terraform(), "p"))).ok();
    }
}

fn a_mirror_is_asked_only_if_it_is_named() {
    let upstream = Upstream::mirror(&[]);
    let package = Package::small("demo", "1.0.0");
    upstream.add(&package);
    package.pack_into("packed");
    for (ours, theirs) in [("/tmp/packed".to_owned(), "fs"), (upstream.url("/mirror/"), "net")] {
        ["p", "model"].iter().for_each(|directory| project_of(directory, &[&package]));
        let expected = locked_by(terraform(), "model", &format!("-{theirs}-mirror={ours}"));
        write(format!("p/{LOCK_FILE}"), expected.split("  hashes").next().unwrap().to_owned() + "}\n");
        sh("TF_REGISTRY_DISCOVERY_RETRY=0 providerfs lock p").fails(&["cannot lock", HOST]);
        sh(format!("providerfs lock p --mirror {ours}")).ok();
        assert_eq!(read(format!("p/{LOCK_FILE}")), expected);
    }
}

fn listed_hashes_save_the_downloads_for_opentofu_alone() {
    let registry = Registry::public();
    let (package, release) = registry.everywhere("demo", "1.0.0");
    project_of("p", &[&package]);
    let expected = locked_by(terraform(), "p", "");
    let h1 = expected.split('"').find(|word| word.starts_with("h1:")).unwrap();
    let entry = json!({ "hashes": [package.zh(), h1], "package_size": package.zip().len() });
    registry.amend(&release, |document| document["packages"] = json!({ PLATFORM: entry }));
    for (host, downloads) in [("registry.opentofu.org", 0), (HOST, 1)] {
        let before = registry.downloads();
        write(
            "file",
            lock_text(&Package { address: format!("{host}/acme/demo"), ..package.clone() }, &[&package.zh()]),
        );
        sh("providerfs lock file").ok();
        assert!(read("file").contains(h1));
        assert_eq!(registry.downloads() - before, downloads, "{host}");
    }
}

fn a_file_that_cannot_be_completed_is_left_as_it_was() {
    let registry = Registry::private();
    let ((good, _), (forged, release)) = (registry.everywhere("good", "1.0.0"), registry.everywhere("forged", "1.0.0"));
    registry.put(&release.zip, Reply::bytes(good.zip()));
    let files = [
        ("broken", "}".to_owned()),
        ("forged", lock_text(&forged, &[&forged.zh()])),
        ("replaced", lock_text(&good, &[&forged.zh()])),
        ("sound", lock_text(&good, &[&good.zh()])),
    ];
    files.iter().for_each(|(name, text)| write(format!("repo/{name}/{LOCK_FILE}"), text));
    let run = sh("providerfs lock --json repo").exits(1);
    assert_has(&run.err, &["repo/broken/", "cannot lock", "acme/forged", "repo/replaced/", "delete its `hashes`"]);
    let report: serde_json::Value = serde_json::from_str(&run.out).unwrap();
    assert_eq!(report["files"][0]["providers"][0]["platforms"], json!([PLATFORM]));
    for (name, text) in files {
        assert_eq!(read(format!("repo/{name}/{LOCK_FILE}")) == text, name != "sound", "{name}");
    }
    write(format!("repo/replaced/{LOCK_FILE}"), lock_text(&good, &[]));
    sh("providerfs lock repo/replaced").ok();
    sh("providerfs lock --platform plan9_mips repo/sound").fails(&["no build for this platform", MAC]);
}

fn fetch_names_this_command_once() {
    let registry = Registry::private();
    let (package, _) = registry.everywhere("demo", "1.0.0");
    (0..20).for_each(|index| write(format!("my repo/{index}/{LOCK_FILE}"), lock_text(&package, &[&package.zh()])));
    let warnings = || sh("providerfs fetch --lock 'my repo' 2>&1 | grep warning").out;
    let said = warnings();
    assert!(said.lines().count() == 1 && said.contains("20 lock files"), "{said}");
    sh(said.split('`').nth(1).unwrap()).ok();
    assert_eq!((warnings().as_str(), registry.downloads()), ("", 1));
}
