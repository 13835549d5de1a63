//! A client's scan of the cache, and those who use the same files beside it or after it.

use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use libc::{ENOENT, EROFS};

use crate::support::*;

tests![
    every_use_of_a_scanned_file_works: ALL,
    a_scanned_file_follows_each_swap: BOTH,
    a_scanned_file_can_be_reopened_and_run_without_its_path: BOTH,
    an_installer_that_found_a_package_missing_can_rewrite_it: ANY,
    an_installer_can_go_on_when_its_package_is_withdrawn: ANY,
    scans_never_disturb_installs_and_starts: BOTH,
];

/// By a client that does nothing else.
fn scanned(package: &Package) -> String {
    Puppet::named("terraform").scan(package);
    package.executable()
}

fn every_use_of_a_scanned_file_works() {
    let package = Package::small("demo", "1.0.0").import();
    mount("");
    let inode = fs::File::open(package.executable()).unwrap().metadata().unwrap().ino();
    assert_eq!(fs::metadata(scanned(&package)).unwrap().ino(), inode);
    assert_eq!(sh(scanned(&package)).ok(), "demo 1.0.0");
    assert_eq!(sh(format!("test -x {0} && cp {0} copy && ./copy", scanned(&package))).ok(), "demo 1.0.0");
    let mut other = Puppet::named("other");
    for call in [&["create", "420"][..], &["chmod", "420"], &["open-to-append"], &["truncate"], &["unlink"]] {
        assert_eq!(other.call(&[&[call[0], &scanned(&package)], &call[1..]].concat()), Err(EROFS), "{call:?}");
    }
    let _ = scanned(&package);
    Puppet::named("terraform").install(&package).unwrap();
    let path = scanned(&package);
    kill_server();
    assert_eq!(sh(path).ok(), "demo 1.0.0");
    assert_eq!(generation(), 1);
}

fn a_scanned_file_follows_each_swap() {
    let old = Package::new("demo", "1.0.0", "old").import();
    let new = Package::new("demo", "1.0.0", "longer");
    mount("");
    let mut other = Puppet::named("other");
    let path = scanned(&old);
    sh(format!("providerfs import --replace {}", new.pack_into("new"))).ok();
    assert_eq!((other.must(&["lstat", &path]), read(&path)), ("6".into(), "longer".into()));
    for restart in [false, true] {
        let _ = scanned(&new);
        restart.then(kill_server);
        sh("providerfs remove acme/demo").ok();
        assert_eq!([other.call(&["lstat", &path]), other.call(&["open", &path])], [Err(ENOENT), Err(ENOENT)]);
        Puppet::named("terraform").install(&new).unwrap();
    }
}

fn a_scanned_file_can_be_reopened_and_run_without_its_path() {
    let package = Package::new("demo", "1.0.0", program("")).import();
    mount("");
    let held = fs::File::options().read(true).custom_flags(libc::O_PATH).open(scanned(&package)).unwrap();
    let path = format!("/proc/{}/fd/{}", std::process::id(), held.as_raw_fd());
    let mut running = Puppet::run(&path).unwrap();
    let _ = scanned(&package);
    Puppet::named("terraform").install(&package).unwrap();
    sh("providerfs remove acme/demo").ok();
    kill_server();
    assert_eq!(running.must(&["hash", "/proc/self/exe"]), sha256(&program("")));
    assert_eq!(held.metadata().unwrap().len(), program("").len() as u64);
}

fn an_installer_that_found_a_package_missing_can_rewrite_it() {
    let package = Package::small("demo", "1.0.0");
    mount("");
    let mut late = Puppet::named("terraform");
    late.must(&["mkdirs", package.directory().trim_end_matches(PLATFORM)]);
    assert_eq!(late.call(&["lstat", &package.directory()]), Err(ENOENT));
    Puppet::named("terraform").install(&package).unwrap();
    let license = scanned(&package).replace("terraform-provider-demo", "LICENSE");
    late.must(&["create", &license, "420"]);
    late.install(&package).unwrap();
}

fn an_installer_can_go_on_when_its_package_is_withdrawn() {
    let package = Package::small("demo", "1.0.0").import();
    mount("");
    let mut installer = Puppet::named("terraform");
    installer.must(&["list", "cache"]);
    let path = scanned(&package);
    sh("providerfs remove acme/demo").ok();
    installer.must(&["create", &path, "493"]);
    installer.install(&package).unwrap();
    assert_eq!(published(), [package.path()]);
}

fn scans_never_disturb_installs_and_starts() {
    let package = Package::new("demo", "1.0.0", fs::read("/bin/dash").unwrap()).import();
    mount("");
    let done = AtomicBool::new(false);
    let until_done = |step: &mut dyn FnMut()| (0..).take_while(|_| !done.load(Ordering::Relaxed)).for_each(|_| step());
    let scanning = || {
        let mut scanner = Puppet::named("terraform");
        until_done(&mut || scanner.scan(&package));
    };
    thread::scope(|scope| {
        scope.spawn(scanning);
        scope.spawn(scanning);
        scope.spawn(|| until_done(&mut || drop(sh(format!("{} -c :", package.executable())).ok())));
        let installs = scope.spawn(|| {
            let mut installer = Puppet::named("terraform");
            (0..100).for_each(|_| drop(installer.install(&package).unwrap()));
        });
        let outcome = installs.join();
        done.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });
    assert_eq!((counter("rewrites"), counter("refusals")), (100, 0));
}
