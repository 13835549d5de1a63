//! `import`, with good input and bad.

use crate::support::*;

tests![
    every_layout_gives_the_same_package: ANY,
    one_call_makes_one_generation_and_a_live_mount_shows_it: ANY,
    a_tflint_directory_is_imported: ANY,
    flags_name_a_loose_package: ANY,
    other_bytes_need_replace: ANY,
    a_bad_package_is_named_and_publishes_nothing: ANY,
    the_rest_arrives_beside_a_bad_package: ANY,
    a_full_disk_publishes_nothing_and_keeps_no_space: ANY,
    a_package_that_is_collected_meanwhile_still_arrives: ANY,
    a_terminal_gets_a_progress_bar: ANY,
];

fn every_layout_gives_the_same_package() {
    let package = Package::small("demo", "1.2.3").with("docs/a", 0o644, "a");
    let (zip, directory) = (package.pack_into("packed"), package.unpack_into("unpacked"));
    write(format!("packed/{}/index.json", package.address), "{}");
    write(format!("unpacked/{}.lock", package.path()), "");
    let lines = "find . -type f | cut -c3- | sort | xargs sha256sum";
    let h1 = format!("cd {directory} && {lines} | sha256sum | cut -c-64 | tr a-f A-F | basenc -d --base16 | base64");
    let h1 = format!("h1:{}", sh(h1).ok());
    for path in ["packed", "unpacked/", &zip, &directory, "packed/registry.terraform.io/acme", "./unpacked/../unpacked"]
    {
        sh(format!("rm -rf store && providerfs import {path}")).says(&["added", &h1]);
        let [row] = &list()[..] else { panic!("{path}") };
        assert_eq!([&row["address"], &row["version"], &row["platform"]], [&package.address, "1.2.3", PLATFORM]);
        assert_eq!((&row["h1"], &row["size"]), (&h1.as_str().into(), &39.into()));
        assert_eq!(row["zh"] == format!("zh:{}", sha256(&package.zip())), path.starts_with("packed"));
    }
}

fn one_call_makes_one_generation_and_a_live_mount_shows_it() {
    mount("");
    let packages = [Package::small("a", "1.0.0"), Package::small("a", "2.0.0"), Package::small("b", "1.0.0")];
    packages.iter().for_each(|package| drop((package.pack_into("mirror"), package.unpack_into("plain"))));
    assert_eq!(sh("ls cache").ok(), "");
    let report = sh("providerfs import --json mirror").json();
    assert_eq!((&report["generation"], report["packages"].as_array().unwrap().len()), (&1.into(), 3));
    assert_eq!(tree("cache"), tree("plain"));
    sh("providerfs import mirror plain").says(&["present"]);
    assert_eq!((generation(), fs::read_dir("store/blobs").unwrap().count()), (1, 4));
}

fn a_tflint_directory_is_imported() {
    let paths = ["github.com/Acme/tflint-ruleset-aws/0.30.0/tflint-ruleset-aws", "tflint-ruleset-local"];
    paths.iter().for_each(|path| write(format!("plugins/{path}"), format!("#!/bin/sh\n# {path}\n")));
    sh("chmod -R +x plugins && providerfs import plugins").ok();
    assert_eq!(published(), paths);
    mount("");
    assert_eq!(tree("cache"), tree("plugins"));
}

fn flags_name_a_loose_package() {
    let package = Package::small("demo", "1.0.0");
    write(package.zip_name(), package.zip());
    write("build.zip", package.zip());
    sh(format!("cp -r {} built", package.unpack_into("plain"))).ok();
    sh("providerfs import build.zip").fails(&["build.zip", "--as NAMESPACE/TYPE@VERSION"]);
    sh("providerfs import build.zip --as acme/demo").fails(&["gives no version"]);
    sh("providerfs import plain --as acme/demo@1").fails(&["--as names one package"]);
    sh("providerfs import plain --platform plan9_386").fails(&["no package for that --platform"]);
    sh("providerfs import home").fails(&["holds no packages"]);
    assert_has(&sh("providerfs import build.zip --as a/b@v1").exits(2).err, &["no leading \"v\""]);
    sh(format!("providerfs import {}", package.zip_name())).says(&["taking", "hashicorp/demo"]);
    sh("providerfs import build.zip --as Acme/Demo@2.1 --platform darwin_arm64").ok();
    sh("providerfs import built --as example.com/acme/demo@3").ok();
    let expected = [
        format!("example.com/acme/demo/3.0.0/{PLATFORM}"),
        format!("{HOST}/acme/demo/2.1.0/darwin_arm64"),
        format!("{HOST}/hashicorp/demo/1.0.0/{PLATFORM}"),
    ];
    assert_eq!(published(), expected);
}

fn other_bytes_need_replace() {
    Package::small("demo", "1.0.0").import();
    let (before, zip) = (list(), Package::new("demo", "1.0.0", "other").pack_into("new"));
    sh(format!("providerfs import {zip}")).fails(&["other contents", "terraform-provider-demo", "--replace"]);
    assert_eq!(list(), before);
    sh(format!("providerfs import --replace {zip}")).says(&["replaced"]);
    assert_ne!(list()[0]["h1"], before[0]["h1"]);
}

/// Changes a 32-bit field of every entry in a zip's central directory.
fn patched(mut zip: Vec<u8>, offset: usize, value: u32) -> Vec<u8> {
    let entries: Vec<usize> = (0..zip.len()).filter(|at| zip[*at..].starts_with(b"PK\x01\x02")).collect();
    entries.iter().for_each(|at| zip[at + offset..][..4].copy_from_slice(&value.to_le_bytes()));
    zip
}

fn a_bad_package_is_named_and_publishes_nothing() {
    let good = || Package::small("demo", "1.0.0");
    let with = |name: &str| good().with(name, 0o644, "x").zip();
    let many = (0..10_000).fold(good(), |package, index| package.with(&index.to_string(), 0o644, ""));
    let cases: [(Vec<u8>, &str); 14] = [
        (b"<html>Not found</html>".into(), "not a zip"),
        (vec![], "not a zip"),
        (good().zip()[..200].into(), "cut short"),
        (patched(good().zip(), 16, 7), "is damaged"),
        (patched(good().zip(), 24, 1), "is damaged"),
        (with("../escaped"), "climbs out"),
        (with("a\\..\\..\\escaped"), "climbs out"),
        (with("LICENSE/x"), "both a file and a directory"),
        (with("new\nline"), "new\\nline"),
        (Package::small("other", "1.0.0").zip(), "no executable"),
        (Package::new("demo", "1.0.0", &program("")[..50_000]).zip(), "is truncated: it has 50000 bytes"),
        (patched(with("third"), 24, u32::MAX - 1), "limit of 8.0 GiB"),
        (many.zip(), "limit of 10000 files"),
        (with(&format!("{}x", "d/".repeat(16))), "limit of 16 levels"),
    ];
    for (zip, cause) in cases {
        write("bad.zip", zip);
        sh("providerfs import bad.zip --as acme/demo@1.0.0").fails(&["cannot import bad.zip", cause, "; "]);
        assert_eq!((generation(), bytes_in("store/blobs store/staging")), (0, 0), "{cause}");
    }
    sh("providerfs import missing.zip").fails(&["missing.zip", "No such file"]);
    let directory = good().unpack_into("plain");
    sh(format!("mkfifo {directory}/pipe && providerfs import plain")).fails(&["pipe", "take it out"]);
    sh(format!("rm {directory}/pipe && truncate -s 9G {directory}/huge && providerfs import plain"))
        .fails(&["8.0 GiB"]);
    assert_eq!(sh("find . -name escaped -not -path './source/*' -not -path './tools/*'").ok(), "");
}

fn the_rest_arrives_beside_a_bad_package() {
    let good = Package::small("good", "1.0.0");
    good.unpack_into("old");
    sh(format!("mkdir -p old/{HOST}/acme/gone/1.0.0 && ln -s /tmp/gone old/{HOST}/acme/gone/1.0.0/{PLATFORM}")).ok();
    sh("providerfs import old").says(&["warning", "dangling symlink"]);
    assert_eq!(published(), [good.path()]);
    let later = Package::small("later", "1.0.0");
    later.pack_into("old");
    write(Package::small("bad", "1.0.0").pack_into("old"), "not a zip");
    let run = sh("providerfs import --json old").exits(1);
    assert_has(&run.out, &["terraform-provider-bad_1.0.0", "not a zip"]);
    assert_eq!(published(), [good.path(), later.path()]);
}

fn a_full_disk_publishes_nothing_and_keeps_no_space() {
    small_store("1m");
    let zip = Package::new("demo", "1.0.0", noise(1, 2 << 20)).pack_into("zips");
    sh(format!("providerfs import {zip}")).fails(&[&zip, "No space left on device", "free some space"]);
    assert_eq!((generation(), bytes_in("store/blobs store/staging")), (0, 0));
    sh(format!("mount -o remount,size=4m store && providerfs import {zip}")).ok();
}

fn a_package_that_is_collected_meanwhile_still_arrives() {
    let packages = [Package::small("known", "1.0.0").import(), Package::small("new", "1.0.0")];
    packages.iter().for_each(|package| drop(package.pack_into("both")));
    let lock = fs::File::open("store/lock").unwrap();
    lock.lock().unwrap();
    let import = background("exec providerfs import both 2>log");
    wait_until("it has read both", || fs::read_to_string("log").is_ok_and(|log| log.contains("waiting")));
    stop(import.pid());
    drop(lock);
    sh("providerfs gc --max-size 0 --min-idle 0").says(&["acme/known"]);
    signal(import.pid(), Signal::SIGCONT);
    import.wait().ok();
    assert_eq!(published(), packages.map(|package| package.path()));
    assert_nothing_leaks();
}

fn a_terminal_gets_a_progress_bar() {
    let zip = Package::new("demo", "1.0.0", noise(1, 2 << 20)).pack_into("zips");
    let on_terminal =
        sh(format!("TERM=xterm script -qec 'stty cols 120 rows 9; providerfs import {zip}' /dev/null")).ok();
    assert_has(&on_terminal, &["/2.00 MiB"]);
    assert_eq!(sh(format!("providerfs import --replace {zip}")).exits(0).err.lines().count(), 1);
}
