//! Lock files as people save them, and as they break them.

use crate::support::*;

tests![
    saved_variants_read_as_clean_ones_do: ANY,
    verdicts_are_those_of_terraform: ANY,
    directories_are_searched_but_not_their_caches: ANY,
    a_package_must_match_a_lock_file: ANY,
];

fn saved_variants_read_as_clean_ones_do() {
    let registry = Registry::public();
    let (package, _) = registry.small("demo", "1.0.0");
    project_of("p", &[&package]);
    sh(format!("unset TF_PLUGIN_CACHE_DIR; {}", init(terraform(), "p"))).ok();
    let clean = read(format!("p/{LOCK_FILE}"));
    let twin = Package { address: "registry.opentofu.org/acme/demo".into(), ..package.clone() };
    let variants = [
        clean.clone(),
        clean.replace('\n', "\r\n"),
        format!("\u{feff}{}", clean.replace('\n', "\r\n")),
        clean.trim_end().replace("  ", "\t"),
        clean.replace("\",\n", "\", // why\n/* more\nand more */\n").replace("{\n", "{ # note\n"),
        format!("provider {:?} {{ version = \"1.0.0\" }}", package.address),
        lock_text(&package, &[&package.zh()]),
        lock_text(&package, &["h9:later"]),
        format!("{clean}\nmodule \"later\" {{\n}}\n{}", lock_text(&twin, &[&package.zh()])),
    ];
    for (index, text) in variants.iter().enumerate() {
        write(format!("p/{LOCK_FILE}"), text);
        sh("rm -rf store && providerfs fetch --lock p").ok();
        let expected = if index == 8 { vec![twin.path(), package.path()] } else { vec![package.path()] };
        assert_eq!(published(), expected, "{text}");
    }
}

fn verdicts_are_those_of_terraform() {
    let block = |address: &str, body: &str| format!("# one\nprovider \"{address}\" {{\n{body}\n}}\n");
    let body = |rest: &str| block("example.com/a/b", &format!("version = \"1.0.0\"\n{rest}"));
    let address = |address: &str| block(address, "version = \"1.0.0\"");
    let version = |value: &str| block("example.com/a/b", &format!("version = {value}"));
    // The line and the cause, if it is invalid.
    let cases: Vec<(String, Option<(u32, &str)>)> = vec![
        (String::new(), None),
        (body("constraints = \">= 0.5.0, ~> 1.0, != 1.1.0\"\nhashes = [\"zh:\"]"), None),
        (body("constraints = \"\""), None),
        (address("a/b"), Some((2, "must be written as \"registry.terraform.io/a/b\""))),
        (address("example.com/A/b"), Some((2, "must be written as"))),
        (address("example.com/a/b/c"), Some((2, "not a valid provider address"))),
        (address("registry.terraform.io/-/b"), Some((2, "not a valid namespace"))),
        (address("terraform.io/builtin/b"), Some((2, "built in"))),
        (body("") + &body(""), Some((7, "locked twice"))),
        (block("example.com/a/b", ""), Some((2, "has no version"))),
        (version("\"1.0\""), Some((3, "must be written as \"1.0.0\""))),
        (version("\"v1.0.0\""), Some((3, "no leading"))),
        (version("null"), Some((3, "quoted string"))),
        (body("version = \"1.0.0\""), Some((4, "redefined attribute"))),
        (body("constraints = \"~> 1.0, >= 0.5\""), Some((4, "must be written as \">= 0.5.0, ~> 1.0\""))),
        (body("hashes = []"), Some((4, "at least one hash"))),
        (body("hashes = [\n\"h1:x\",\n\"bare\"]"), Some((6, "starts with its scheme"))),
        (body("source = \"x\""), Some((4, "holds only version"))),
        (format!("{}other {{}}\n", body("")), Some((6, "blocks belong here"))),
        (body("<<<<<<< HEAD"), Some((4, "expected"))),
    ];
    write("p/main.tf", "");
    sh("providerfs list").ok();
    install_from("direct {\nexclude = [\"*/*/*\"]\n}");
    for (text, fault) in cases {
        write(format!("p/{LOCK_FILE}"), &text);
        let theirs = sh(format!("cd p && {} validate", terraform())).err.to_lowercase();
        assert_eq!(has(&theirs, "failed to read dependency lock file"), fault.is_some(), "{text}{theirs}");
        let said = sh("providerfs fetch --lock p").err;
        match fault {
            Some((line, cause)) => assert_has(&said, &[&format!("p/{LOCK_FILE}:{line}: "), cause]),
            None => assert!(!said.contains(LOCK_FILE), "{said}"),
        }
    }
    write(
        "wide",
        "# saved by PowerShell"
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .fold(vec![255, 254], |a, b| [a, vec![b]].concat()),
    );
    write("deep", format!("a = {}", "[".repeat(200_000)));
    sh("providerfs fetch --lock wide deep /dev/zero missing").fails(&[
        "wide:1: it is not saved as UTF-8",
        "deep:1",
        "limit of 1.0 MiB",
        "cannot read missing",
    ]);
}

fn directories_are_searched_but_not_their_caches() {
    let registry = Registry::private();
    let places = ["a/b/c", ".hidden", ".terraform/modules/m", "a/.terragrunt-cache/x", ".git/x", "../outside"];
    for (index, place) in places.into_iter().enumerate() {
        write(format!("repo/{place}/{LOCK_FILE}"), lock_text(&registry.small("demo", &format!("{index}.1.0")).0, &[]));
    }
    write(format!("repo/broken/{LOCK_FILE}"), "}");
    sh("ln -s .. repo/a/loop && ln -s ../outside repo/link && mkdir empty").ok();
    sh("providerfs fetch --lock repo").fails(&[
        "repo/broken/",
        "missing from 2 lock files",
        "run `providerfs lock --platform",
    ]);
    assert_eq!(list().iter().map(|row| row["version"].clone()).collect::<Vec<_>>(), ["0.1.0", "1.1.0"]);
    sh("providerfs fetch --lock empty").says(&["there is no .terraform.lock.hcl under empty"]);
}

fn a_package_must_match_a_lock_file() {
    let registry = Registry::private();
    let (package, _) = registry.small("demo", "1.0.0");
    write("stale", lock_text(&package, &["h1:47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU="]));
    write("stale-zip", lock_text(&package, &[&format!("zh:{}", sha256(b""))]));
    write("silent", lock_text(&package, &[]));
    write("right", lock_text(&package, &[&package.zh()]));
    for locks in ["stale", "stale-zip", "silent stale"] {
        sh(format!("providerfs fetch {} --lock {locks}", package.address))
            .fails(&["is not in stale", "providerfs lock"]);
        assert_eq!((generation(), bytes_in("store/blobs store/staging")), (0, 0));
    }
    for _ in ["missing", "present"] {
        sh("providerfs fetch --lock right stale").fails(&["is not in stale;"]);
        assert_eq!(published(), [package.path()]);
    }
}
