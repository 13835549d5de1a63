//! `verify`, and what follows a repair.

use crate::support::*;

tests![
    a_flipped_bit_is_found_repaired_and_installed_again: BOTH,
    a_damaged_blob_that_is_open_is_not_served_anew: BOTH,
    every_package_of_a_blob_is_named_and_a_new_install_heals_them: ANY,
    missing_blobs_and_broken_history_are_repaired: ANY,
    a_damaged_current_generation_is_rebuilt_from_what_can_be_read: ANY,
];

fn a_flipped_bit_is_found_repaired_and_installed_again() {
    let _upstream = Upstream::mirror(&[NULL, RANDOM]);
    mount("");
    project("p");
    sh(init_and_plan(terraform(), "p")).ok();
    sh("providerfs verify").says(&["all is sound: 2 packages"]);
    damage(&fs::read(NULL.executable()).unwrap());
    let run = sh("providerfs verify --json").exits(1);
    assert_has(&run.err, &["hashicorp/null@3.3.0", "has other bytes", "verify --repair"]);
    assert!(run.out.contains("hashicorp/null") && !run.out.contains("hashicorp/random"));
    sh("providerfs pin null && providerfs verify --repair").says(&["removed", "need a new `init`"]);
    assert_eq!(published(), [RANDOM.path()]);
    sh(format!("providerfs verify && {} && providerfs verify", init_and_plan(terraform(), "p"))).ok();
    assert_eq!(published(), [NULL.path(), RANDOM.path()]);
}

fn a_damaged_blob_that_is_open_is_not_served_anew() {
    let package = Package::new("demo", "1.0.0", noise(1, 9000)).import();
    damage(&package.entries[1].2);
    mount("");
    let _open = fs::File::open(package.executable()).unwrap();
    assert!(fs::read(package.executable()).unwrap() != package.entries[1].2);
    sh("providerfs verify --repair").says(&["stays while it is open"]);
    sh("providerfs rollback").fails(&["damaged"]);
    Puppet::named("terraform").install(&package).unwrap();
    sh("providerfs verify").ok();
}

fn every_package_of_a_blob_is_named_and_a_new_install_heals_them() {
    let first = Package::small("a", "1.0.0").import();
    Package::small("b", "1.0.0").import();
    damage(&first.entries[0].2);
    sh("providerfs verify").fails(&["acme/a@1.0.0", "acme/b@1.0.0", "\"LICENSE\" has other bytes"]);
    sh("providerfs export out").fails(&["is damaged", "verify --repair"]);
    assert_eq!(sh("find out -type f").ok(), "");
    Package::small("c", "1.0.0").import();
    sh("providerfs verify").ok();
}

fn missing_blobs_and_broken_history_are_repaired() {
    let [missing, removed] = ["missing", "removed"].map(|name| Package::small(name, "1.0.0").import());
    sh("providerfs remove acme/removed").ok();
    (0..35).for_each(|version| drop(Package::small("later", &format!("{version}.0.0")).import()));
    fs::remove_file(format!("store/blobs/{}", sha256(&missing.entries[1].2))).unwrap();
    damage(&removed.entries[1].2);
    write("store/generations/2.json", "{");
    sh("providerfs verify").fails(&["is missing", "only earlier generations need", "2.json is damaged"]);
    sh("providerfs verify --repair && providerfs verify && providerfs generations").ok();
    assert_eq!(published().len(), 35);
}

fn a_damaged_current_generation_is_rebuilt_from_what_can_be_read() {
    for (damage, left) in [
        ("printf '\\377' >current", "abc"),
        ("rm current", "abc"),
        ("echo 9 >current", "abc"),
        ("echo { >generations/3.json", "ab"),
        ("echo { >generations/1.json", "bc"),
        ("rm generations/2.json", "ac"),
        ("rm generations/*", ""),
    ] {
        sh("rm -rf store").ok();
        let packages = ["a", "b", "c"].map(|name| Package::small(name, "1.0.0").import());
        mount("");
        sh(format!("cd store && {damage} && providerfs verify")).fails(&["is damaged", "verify --repair"]);
        sh(packages[2].executable()).ok();
        sh("providerfs verify --repair").says(&["is rebuilt"]);
        assert_eq!(
            published(),
            packages.iter().filter(|one| left.contains(one.name())).map(Package::path).collect::<Vec<_>>(),
            "{damage}"
        );
        assert_eq!(sh("find cache -name LICENSE").ok().lines().count(), left.len(), "{damage}");
        Puppet::named("terraform").install(&packages[2]).unwrap();
        sh("providerfs generations").ok();
        assert_nothing_leaks();
        unmount();
    }
}
