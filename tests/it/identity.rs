//! A store that is deleted, moved or restored under a live mount, and which store the commands mean.

use std::io::Read;

use libc::EIO;

use crate::support::*;

tests![
    a_store_that_has_gone_fails_the_probe_until_there_is_one: BOTH,
    a_restored_store_is_followed_with_its_leases: BOTH,
    another_store_of_the_same_length_is_not_taken_for_the_first: ANY,
    half_a_restore_is_never_served: ANY,
    an_install_across_a_swap_of_stores_fails_or_is_there: ANY,
    a_fixed_generation_stays_or_fails_the_probe: ANY,
    a_store_without_its_empty_directories_and_files_works: ANY,
    commands_follow_the_live_mount: ANY,
];

fn shown() -> String {
    sh("find cache -name LICENSE | cut -d/ -f4 | sort | xargs").ok()
}

fn a_store_that_has_gone_fails_the_probe_until_there_is_one() {
    let package = Package::new("demo", "1.0.0", program("")).import();
    mount("");
    let mut running = Puppet::run(&package.executable()).unwrap();
    let mut unread = fs::File::open(package.executable()).unwrap();
    let new = Package::small("new", "1.0.0");
    for loss in ["mv store moved", "rm -r store"] {
        sh(loss).ok();
        sh("providerfs status --check").fails(&["/tmp/store has been deleted or moved", "providerfs mount"]);
        assert_has(&sh("providerfs doctor").exits(1).out, &["deleted or moved"]);
        assert_has(&sh("providerfs status --json").out, &["\"state\": \"storeless\""]);
        assert_eq!(Puppet::named("terraform").install(&new), Err(EIO));
        assert_eq!(Puppet::named("terraform").install(&package), Err(EIO));
        assert!(!fs::exists("store").unwrap());
        if loss.starts_with("mv") {
            sh("mv moved store && providerfs status --check").ok();
            Puppet::named("terraform").read_back(&package).unwrap();
        }
    }
    sh("providerfs mount && providerfs status --check").ok();
    assert_eq!(shown(), "");
    Puppet::named("terraform").install(&new).unwrap();
    assert_eq!((shown(), published()), ("new".into(), vec![new.path()]));
    // As on a plain directory, what runs or is open has outlived the deletion.
    let mut bytes = Vec::new();
    unread.read_to_end(&mut bytes).unwrap();
    assert_eq!((running.must(&["ping"]), sha256(&bytes)), (String::new(), sha256(&program(""))));
}

fn a_restored_store_is_followed_with_its_leases() {
    let package = Package::new("demo", "1.0.0", program("")).import();
    mount("");
    sh("tar -cf backup.tar store").ok();
    let mut running = Puppet::run(&package.executable()).unwrap();
    for restore in ["rm -r store && tar -xf backup.tar", "tar -xf backup.tar", "tar -xf backup.tar --overwrite"] {
        Package::small("later", "1.0.0").import();
        assert_eq!(shown(), "demo later");
        sh(restore).ok();
        sh("providerfs gc --max-size 0 --min-idle 0").says(&["is open or running"]);
        assert_eq!((shown(), published()), ("demo".into(), vec![package.path()]), "{restore}");
    }
    assert_eq!(running.must(&["hash", "/proc/self/exe"]), sha256(&program("")));
    assert_eq!(status()["restarts"], 0);
    wait_until("it listens in the new store", || sh("ls store/mounts/*.sock store/mounts/*.supervisor").code == 0);
}

/// Makes the store `other`, with two generations.
fn other_store() {
    for name in ["x", "y"] {
        sh(format!("providerfs --store other import {}", Package::small(name, "1.0.0").pack_into("zips"))).ok();
    }
}

fn another_store_of_the_same_length_is_not_taken_for_the_first() {
    for name in ["a", "b"] {
        Package::small(name, "1.0.0").import();
    }
    other_store();
    mount("");
    // This leaves `leases` the same file.
    sh("cp -rf other/blobs other/generations other/current store").ok();
    wait_until("it shows the other", || shown() == "x y");
    Puppet::named("terraform").install(&Package::small("z", "1.0.0")).unwrap();
    assert_eq!((shown(), published().len()), ("x y z".into(), 3));
}

fn half_a_restore_is_never_served() {
    for name in ["a", "b"] {
        Package::small(name, "1.0.0").import();
    }
    other_store();
    mount("");
    for (part, cause) in
        [("generations/2.json", "comes from another store"), ("generations/1.json", "lacks the files of")]
    {
        sh(format!("cp other/{part} store/{part} && providerfs status --check")).fails(&[cause, "verify --repair"]);
        assert_eq!(shown(), "a b");
        assert_eq!(Puppet::named("terraform").install(&Package::small("z", "1.0.0")), Err(EIO));
    }
    sh("providerfs verify --repair && providerfs status --check").ok();
    assert_eq!(shown(), "");
}

fn an_install_across_a_swap_of_stores_fails_or_is_there() {
    let [known, new] = [Package::small("known", "1.0.0").import(), Package::small("new", "1.0.0")];
    mount("");
    let mut installers = [&known, &new].map(|package| (Puppet::named("terraform"), package));
    installers.iter_mut().for_each(|(installer, package)| drop(installer.unzip(package).unwrap()));
    sh("rm -r store && providerfs list").ok();
    // The first installers live on, with their staging in the store that has gone.
    Puppet::named("terraform").install(&new).unwrap();
    for (installer, package) in &mut installers {
        let has_passed = installer.read_back(package).is_ok();
        assert!(!has_passed || sh(package.executable()).code == 0, "{}", package.name());
    }
    Puppet::named("terraform").install(&known).unwrap();
    sh("providerfs verify").ok();
}

fn a_fixed_generation_stays_or_fails_the_probe() {
    Package::small("a", "1.0.0").import();
    other_store();
    mount("--generation 1");
    sh("mv store first && cp -a first store && providerfs gc --max-size 0 --min-idle 0").says(&["mount --generation"]);
    sh("rm -r store && mv other store && providerfs status --check").fails(&["without the same generation 1"]);
    assert_eq!(shown(), "a");
}

fn a_store_without_its_empty_directories_and_files_works() {
    let package = Package::small("demo", "1.0.0").import();
    sh("find store -empty -delete").ok();
    mount("");
    Puppet::named("terraform").install(&Package::small("new", "1.0.0")).unwrap();
    sh("rmdir store/staging").ok();
    Puppet::named("terraform").install(&Package::small("newer", "1.0.0")).unwrap();
    sh(format!("{} && providerfs gc && providerfs verify", package.executable())).ok();
}

fn commands_follow_the_live_mount() {
    let registry = Registry::public();
    registry.small("fetched", "1.0.0");
    Package::small("demo", "1.0.0").import();
    mount("--allow-other");
    let bare = |script: &str| sh(format!("unset PROVIDERFS_STORE; {script}"));
    bare("providerfs fetch acme/fetched && providerfs pin demo && providerfs gc").ok();
    bare("providerfs verify").says(&["2 packages"]);
    assert_eq!((shown(), bare("providerfs list").ok().lines().count()), ("demo fetched".into(), 3));
    assert!(!fs::exists("home/.local/share").unwrap());

    // A container that has only the mount must not make a store at that path.
    let contained =
        |command: &str| bare(&format!("unshare --mount sh -c 'mount -t tmpfs none store && providerfs {command}'"));
    contained("list").fails(&["another user or container", "--store"]);
    contained("--store own list").ok();
    contained("lock").ok();
}
