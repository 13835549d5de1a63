//! Published bytes never change, and what is in use stays.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use libc::{EISDIR, ENOENT, EROFS};

use crate::support::*;

tests![
    no_call_changes_a_published_file: ALL,
    everyday_tools_are_refused_at_once: ANY,
    rewriting_running_and_reading_one_path_never_fails: ALL,
    control_rewriting_running_and_reading_fails_on_a_plain_directory: RACE,
    a_running_program_keeps_its_bytes_through_any_swap: BOTH,
    a_scan_survives_a_removal_that_everybody_else_sees: BOTH,
];

fn no_call_changes_a_published_file() {
    let package = Package::small("demo", "1.0.0").with("docs/page", 0o444, "text").import();
    mount("");
    let before = tree("cache");
    let (file, directory) = (package.executable(), package.directory());
    let (other, docs, licence) = (format!("{file}2"), format!("{directory}/docs"), format!("{directory}/LICENSE"));
    let calls: [&[&str]; 13] = [
        &["open-to-write", &file],
        &["open-to-append", &file],
        &["truncate", &file],
        &["chmod", &file, "511"],
        &["chmod", &directory, "0"],
        &["chown", &file],
        &["unlink", &file],
        &["rename", &file, &other],
        &["rename", &licence, &file],
        &["rename", &directory, &format!("{directory}2")],
        &["symlink", "/tmp", &other],
        &["rmdir", &docs],
        &["rmdir", "cache/registry.terraform.io"],
    ];
    for name in ["terraform", "python3"] {
        for call in calls {
            assert_eq!(Puppet::named(name).call(call), Err(EROFS), "{name}: {call:?}");
        }
        assert!(Puppet::named(name).call(&["link", &file, &other]).is_err());
        assert_eq!(Puppet::named(name).call(&["unlink", &directory]), Err(EISDIR));
    }
    assert_eq!(Puppet::named("python3").call(&["create", &file, "493"]), Err(EROFS));

    // Not even an installer's truncating open shortens it, for a reader that has it open or not.
    let held = fs::File::open(&file).unwrap();
    let mut installer = Puppet::named("terraform");
    installer.must(&["create", &file, "493"]);
    assert_eq!(installer.write(b"other bytes"), Err(EROFS));
    assert_eq!(std::io::read_to_string(held).unwrap().as_bytes(), package.entries[1].2);
    assert_eq!((tree("cache"), generation()), (before, 1));
}

fn everyday_tools_are_refused_at_once() {
    let package = Package::small("demo", "1.0.0").import();
    mount("");
    let before = tree("cache");
    sh(format!("ln -s {} link", package.directory())).ok();
    for script in [
        "rm -rf link/*",
        "rm -rf cache/*",
        "cp /bin/true link/terraform-provider-demo",
        "cp -r imported cache/copy",
        "touch link/LICENSE",
        "mkfifo link/fifo",
        "fallocate -l 1M link/LICENSE",
        "sed -i s/a/b/ link/LICENSE",
    ] {
        let run = sh(script);
        assert!(run.code != 0 && has(&run.err, "Read-only file system"), "{run:?}");
    }
    assert_eq!(tree("cache"), before);
    assert_logged(&["refused unlink of", "by rm", "providerfs remove", "only Terraform, OpenTofu and TFLint"]);
}

/// Small, so that rewrites, starts and reads meet often.
fn shell() -> Package {
    Package::new("demo", "1.0.0", fs::read("/bin/bash").unwrap())
}

/// Returns the failures of four writers, four runners and four readers of one path.
fn contend(package: &Package) -> Vec<String> {
    let (path, hash, done) = (package.executable(), sha256(&package.entries[1].2), AtomicBool::new(false));
    let until_done = |attempt: &dyn Fn() -> Option<String>| -> Vec<String> {
        std::iter::from_fn(|| (!done.load(Ordering::Relaxed)).then(attempt)).flatten().collect()
    };
    let run = || Some(sh(format!("{path} -c :"))).filter(|run| run.code != 0).map(|run| format!("{run:?}"));
    let read =
        || (fs::read(&path).ok().map(|bytes| sha256(&bytes)) != Some(hash.clone())).then(|| "other bytes".into());
    let rewrite = || -> Vec<String> {
        let mut installer = Puppet::named("terraform");
        let mut once = || {
            installer.call(&["list", &package.directory()])?;
            installer.unzip(package)?;
            installer.call(&["hash", &format!("{}/LICENSE", package.directory())])?;
            installer.call(&["hash", &path]).map(|found| found == hash)
        };
        (0..25).map(|_| once()).filter(|outcome| *outcome != Ok(true)).map(|outcome| format!("{outcome:?}")).collect()
    };
    thread::scope(|scope| {
        let writers: Vec<_> = (0..4).map(|_| scope.spawn(rewrite)).collect();
        let runners: Vec<_> = (0..4).map(|_| scope.spawn(|| until_done(&run))).collect();
        let readers: Vec<_> = (0..4).map(|_| scope.spawn(|| until_done(&read))).collect();
        let written: Vec<_> = writers.into_iter().map(|writer| writer.join()).collect();
        done.store(true, Ordering::Relaxed);
        let others = runners.into_iter().chain(readers).map(|other| other.join());
        written.into_iter().chain(others).flat_map(Result::unwrap).collect()
    })
}

fn rewriting_running_and_reading_one_path_never_fails() {
    let package = shell().import();
    mount("");
    assert_eq!(contend(&package), [""; 0]);
    assert_eq!(counter("rewrites"), 100);
}

fn control_rewriting_running_and_reading_fails_on_a_plain_directory() {
    let package = shell();
    package.unpack_into("cache");
    assert_ne!(contend(&package), [""; 0]);
}

fn a_running_program_keeps_its_bytes_through_any_swap() {
    let old = Package::new("demo", "1.0.0", program("old")).import();
    mount("");
    let mut running = Puppet::run(&old.executable()).unwrap();
    let held = fs::File::open(format!("{}/LICENSE", old.directory())).unwrap();
    let mut new = Package::new("demo", "1.0.0", program("new"));
    new.entries[0].2 = b"Other terms, at greater length.".into();
    sh(format!("providerfs import --replace {}", new.pack_into("new"))).ok();
    assert_eq!(tree(&new.directory()), tree(&new.unpack_into("plain")));
    sh("providerfs remove acme/demo").ok();
    assert_eq!(Puppet::named("ls").call(&["lstat", &old.directory()]), Err(ENOENT));
    assert_eq!(running.must(&["hash", "/proc/self/exe"]), sha256(&program("old")));
    assert_eq!(std::io::read_to_string(held).unwrap(), "Use freely.\n");
}

fn a_scan_survives_a_removal_that_everybody_else_sees() {
    let package = Package::small("demo", "1.0.0").import();
    mount("");
    let mut scanner = Puppet::named("terraform");
    assert_eq!(scanner.must(&["list", "cache"]), HOST);
    sh("providerfs remove acme/demo").ok();
    let mut path = "cache".to_owned();
    for name in package.path().split('/') {
        path = format!("{path}/{name}");
        scanner.must(&["lstat", &path]);
        assert_ne!(scanner.must(&["list", &path]), "");
        assert_eq!(Puppet::named("ls").call(&["lstat", &path]), Err(ENOENT));
    }
    scanner.must(&["lstat", &package.executable()]);
    assert_eq!(scanner.call(&["open", &package.executable()]), Err(ENOENT));
    assert_eq!(scanner.must(&["list", "cache"]), "");
    assert_eq!(scanner.call(&["lstat", &package.directory()]), Err(ENOENT));
}
