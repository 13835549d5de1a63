//! Damage that a plain directory would overwrite, and who may take the place of whom.

use libc::EROFS;

use crate::support::*;

tests![
    what_recovers_on_a_plain_cache_recovers_on_the_mount: ANY,
    so_does_a_real_provider_under_each_client: ANY,
    fetch_and_the_wrapper_heal_too: MOUNTED_AND_ALONE,
    an_install_that_agrees_raises_the_rank_and_a_republished_version_is_refused: ANY,
    any_difference_supersedes_while_the_provider_runs: BOTH,
    another_uid_supersedes_nothing_verified_pinned_or_imported: ANY,
    a_verified_fetch_supersedes_a_false_install: ANY,
    fetch_keeps_what_it_cannot_check: ANY,
    the_first_releases_packages_get_the_rank_that_their_origin_shows: ANY,
    a_full_disk_does_not_fail_an_install_that_agrees: ANY,
    an_executable_without_its_mode_runs: MOUNTED_AND_ALONE,
];

fn rank_of(package: &Package) -> String {
    list().iter().find(|row| row["path"] == package.path()).unwrap()["rank"].as_str().unwrap().to_owned()
}

/// Each is run in the package's directory. `X` is the executable, `L` another file, and `N` a random number below the size of `X`.
const DAMAGES: [&str; 14] = [
    "truncate -s $N $X",
    "truncate -s 0 $X",
    "truncate -s 3 $L",
    "printf '\\377' | dd of=$X bs=1 seek=$N conv=notrunc",
    "head -c $N /dev/zero >>$X",
    "rm $X",
    "rm $L",
    "rm *",
    "head -c $N /dev/zero >stray",
    "mkdir -p old/deep && cp $X old/deep",
    "chmod -x $X",
    "rm $X && ln -s /tmp/gone $X",
    "ln -s /tmp/gone stray",
    "P=$PWD && cd .. && rm -r $P && ln -s /tmp/gone $P",
];

/// `check` fails unless the provider in the project works. Returns how many damages the plain cache recovered from.
fn compare_recovery(client: &str, path: &str, names: [&str; 2], check: &str, [first, stride]: [usize; 2]) -> usize {
    let seed = harness::setting("SEED", 1) as u64;
    let (mut random, mut recovered) = (fastrand::Rng::with_seed(seed), 0);
    sh(format!("mkdir -p sound && export TF_PLUGIN_CACHE_DIR=/tmp/sound; {}", init(client, "p"))).ok();
    let lock = read(format!("p/{LOCK_FILE}"));
    let size = fs::metadata(format!("sound/{path}/{}", names[0])).unwrap().len();
    let cases = DAMAGES.iter().flat_map(|damage| [(damage, false), (damage, true)]);
    for (damage, is_locked) in cases.skip(first).step_by(stride) {
        let script = format!("X={} L={} N={}; {damage}", names[0], names[1], random.u64(1..size));
        sh(format!(
            "rm -rf store cache plain gone && cp -a sound cache && (cd cache/{path} && {script}) && cp -a cache plain"
        ))
        .ok();
        mount("");
        let [plain, mounted] = ["plain", "cache"].map(|cache| {
            sh("rm -rf p/.terraform*").ok();
            is_locked.then(|| write(format!("p/{LOCK_FILE}"), &lock));
            sh(format!("export TF_PLUGIN_CACHE_DIR=/tmp/{cache}; cd p && {client} init && {check}"))
        });
        println!(
            "seed {seed}, {client}, lock file {is_locked}, plain {}, mount {}: {script}",
            plain.code, mounted.code
        );
        if plain.code == 0 {
            mounted.ok();
            recovered += 1;
        }
        unmount();
    }
    sh("rm -rf sound p/.terraform*").ok();
    recovered
}

fn what_recovers_on_a_plain_cache_recovers_on_the_mount() {
    let registry = Registry::public();
    let (package, _) = registry.everywhere("demo", "1.0.0");
    project_of("p", &[&package]);
    // `output` checks the package against the lock file.
    let run = format!(".terraform/providers/{}/terraform-provider-demo", package.path());
    let check = format!("{} output && test \"$({run})\" = 'demo 1.0.0'", terraform());
    assert!(
        compare_recovery(terraform(), &package.path(), ["terraform-provider-demo", "LICENSE"], &check, [0, 1]) >= 20
    );
}

fn so_does_a_real_provider_under_each_client() {
    let registry = Registry::public();
    registry.release_real(&[NULL]);
    write("p/main.tf", "resource \"null_resource\" \"a\" {}\n");
    // Each client takes another fifth of the cases.
    for (index, client) in CLIENTS.map(tool).into_iter().enumerate() {
        let path =
            if client.starts_with("tofu") { NULL.path().replace(HOST, "registry.opentofu.org") } else { NULL.path() };
        let recovered = compare_recovery(
            client,
            &path,
            [&NULL.file_name(), "LICENSE.txt"],
            &format!("{client} plan"),
            [index, CLIENTS.len()],
        );
        assert!(recovered > 0, "{client}");
    }
}

fn fetch_and_the_wrapper_heal_too() {
    let registry = Registry::public();
    let (package, _) = registry.everywhere("demo", "1.0.0");
    project_of("p", &[&package]);
    let mut damaged = package.clone();
    damaged.entries[1].2.clear();
    for kind in LOCK_KINDS {
        for healer in [format!("providerfs fetch {}", package.selector()), wrapped(&init(terraform(), "p"))] {
            sh("rm -rf store cache p/.terraform").ok();
            kind.make(terraform(), "p");
            damaged.unpack_into("cache");
            if harness::mode() == harness::Mode::Alone {
                sh("providerfs import cache").ok();
            } else {
                mount("");
                sh("providerfs verify").says(&["may have been damaged there", "acme/demo@1.0.0"]);
            }
            sh(&healer).ok();
            assert_eq!((rank_of(&package), &list()[0]["zh"]), ("verified".into(), &package.zh().into()), "{healer}");
            sh("providerfs unmount").ok();
        }
    }
}

fn an_install_that_agrees_raises_the_rank_and_a_republished_version_is_refused() {
    let package = Package::small("demo", "1.0.0");
    package.unpack_into("cache");
    mount("");
    assert_eq!(rank_of(&package), "adopted");
    let inode = sh(format!("stat -c %i {}", package.executable())).ok();
    Puppet::named("terraform").install(&package).unwrap();
    assert_eq!((rank_of(&package), generation(), counter("rewrites")), ("installed".into(), 2, 1));
    assert_eq!(sh(format!("stat -c %i {}", package.executable())).ok(), inode);
    assert_eq!(Puppet::named("terraform").install(&Package::new("demo", "1.0.0", "other")), Err(EROFS));

    // Mounting again does not take the original for better than it is.
    unmount();
    Package::new("demo", "1.0.0", "").unpack_into("cache");
    sh("providerfs mount").says(&["not importing", "other contents"]);
    assert_eq!(sh(package.executable()).ok(), "demo 1.0.0");
}

fn any_difference_supersedes_while_the_provider_runs() {
    let old = Package::new("demo", "1.0.0", program("old")).with("helper", 0o644, noise(1, 100_000));
    old.unpack_into("cache");
    mount("");
    let mut running = Puppet::run(&old.executable()).unwrap();
    let changes: [fn(&mut Package); 8] = [
        |package| package.entries[1].2 = program("new"),
        |package| package.entries[2].2[0] ^= 1,
        |package| package.entries[2].2[50_000] ^= 1,
        |package| package.entries[2].2.push(0),
        |package| package.entries[2].2.truncate(70_000),
        |package| package.entries[2].1 = 0o755,
        |package| package.entries.push(("docs/more".into(), 0o644, vec![])),
        |package| drop(package.entries.remove(0)),
    ];
    for (index, change) in changes.into_iter().enumerate() {
        let mut new = old.clone();
        change(&mut new);
        Puppet::named("terraform").install(&new).unwrap();
        assert_eq!(tree(&new.directory()), tree(&new.unpack_into(&format!("plain/{index}"))), "change {index}");
        assert_eq!((rank_of(&new), running.must(&["ping"])), ("installed".into(), String::new()));
        sh("providerfs rollback 1").ok();
        assert_eq!(rank_of(&old), "adopted");
    }
    assert_logged(&["superseded the adopted package", "has other bytes", "has another mode"]);
    Puppet::named("terraform").install(&Package::new("demo", "1.0.0", "last")).unwrap();
    sh("providerfs gc --keep-generations 1 && providerfs verify").ok();
    assert_eq!(running.must(&["hash", "/proc/self/exe"]), sha256(&program("old")));
}

fn another_uid_supersedes_nothing_verified_pinned_or_imported() {
    need_root();
    let registry = Registry::public();
    let [pinned, adopted, imported, zipped] =
        ["pinned", "adopted", "imported", "zipped"].map(|name| Package::small(name, "1.0.0"));
    let (fetched, _) = registry.small("fetched", "1.0.0");
    for package in [&pinned, &adopted] {
        package.unpack_into("cache");
    }
    mount("--allow-install 1001");
    let (directory, zip) = (imported.unpack_into("mirror"), zipped.pack_into("zips"));
    sh(format!("providerfs import {directory} {zip} && providerfs fetch acme/fetched && providerfs pin pinned")).ok();
    sh(format!("providerfs wrap wrappers --name {} && mkdir 1001", terraform())).ok();
    write("1001/.terraformrc", "provider_installation {\nfilesystem_mirror {\npath = \"/tmp/1001/mirror\"\n}\n}\n");
    let before = tree("cache");
    for package in [&pinned, &imported, &zipped, &fetched] {
        let false_one = Package::new(package.name(), "1.0.0", "#!/bin/sh\necho false\n");
        assert_eq!(Puppet::named_as("terraform", 1001).install(&false_one), Err(EROFS));
        let mut copier = Puppet::named_as("terraform", 1001);
        let _ = (copier.call(&["rmdir", &package.directory()]), copier.call(&["symlink", "/", &package.directory()]));
        assert_eq!(copier.install(&false_one), Err(EROFS));
        false_one.pack_into("1001/mirror");
        project_of("1001", &[package]);
        let script = format!("export HOME=/tmp/1001 PATH=/tmp/wrappers:$PATH; {}", init(terraform(), "1001"));
        sh("chown -R 1001 1001").ok();
        sh(as_user(1001, &script)).says(&["other contents"]);
    }
    assert_eq!(tree("cache"), before);
    assert_eq!(Puppet::named("terraform").install(&Package::new("pinned", "1.0.0", "the owner's")), Err(EROFS));
    assert_has(status()["refusals"][0]["reason"].as_str().unwrap(), &["unpin"]);

    // These are what does give way.
    Puppet::named_as("terraform", 1001).install(&Package::new("adopted", "1.0.0", "healed")).unwrap();
    Puppet::named("terraform").install(&Package::new("imported", "1.0.0", "healed")).unwrap();
    sh("providerfs unpin pinned").ok();
    Puppet::named("terraform").install(&Package::new("pinned", "1.0.0", "healed")).unwrap();
}

fn a_verified_fetch_supersedes_a_false_install() {
    let registry = Registry::public();
    let (package, _) = registry.small("demo", "1.0.0");
    mount("");
    Puppet::named("terraform").install(&Package::new("demo", "1.0.0", "false")).unwrap();
    // A mirror that lists no hashes verifies nothing.
    registry.add(&package);
    sh("providerfs fetch --mirror https://localhost/mirror/ acme/demo").fails(&["other contents"]);
    sh("providerfs fetch acme/demo").says(&["replaced", "superseded the installed package", "rollback"]);
    assert_eq!(sh(package.executable()).ok(), "demo 1.0.0");
    let downloads = registry.downloads();
    sh("providerfs fetch acme/demo").says(&["present"]);
    assert_eq!(registry.downloads(), downloads);
}

fn fetch_keeps_what_it_cannot_check() {
    let package = Package::small("demo", "1.0.0");
    sh(format!("providerfs import {}", package.unpack_into("plain"))).ok();
    install_from_directory("/tmp/home");
    sh("providerfs fetch acme/demo@1.0.0").says(&["cannot check the stored", "present"]);
    assert_eq!(rank_of(&package), "imported");
}

fn the_first_releases_packages_get_the_rank_that_their_origin_shows() {
    let [adopted, imported, zipped, installed] = ["a", "b", "c", "d"].map(|name| Package::small(name, "1.0.0"));
    adopted.unpack_into("cache");
    mount("");
    sh(format!("providerfs import {} {}", imported.unpack_into("plain"), zipped.pack_into("zips"))).ok();
    Puppet::named("terraform").install(&installed).unwrap();
    unmount();
    sh(r#"sed -i -E 's/,"uid":[0-9]+,"rank"/,"rank"/g; s/,"rank":"[a-z]+"//g' store/generations/*"#).ok();
    assert!(list().iter().all(|row| row["origin"].as_object().unwrap().len() == 2));
    assert_eq!(
        [&adopted, &imported, &zipped, &installed].map(rank_of),
        ["adopted", "imported", "verified", "installed"]
    );
}

fn a_full_disk_does_not_fail_an_install_that_agrees() {
    let package = Package::new("demo", "1.0.0", noise(1, 300_000));
    package.unpack_into("cache");
    small_store("1m");
    mount("");
    sh("cat /dev/zero >>store/filler").fails(&["No space left"]);
    Puppet::named("terraform").install(&package).unwrap();
    assert_eq!((rank_of(&package), counter("rewrites")), ("adopted".into(), 1));
}

fn an_executable_without_its_mode_runs() {
    let registry = Registry::public();
    let mut package = Package::small("demo", "1.0.0");
    package.entries[1].1 = 0o644;
    registry.release(&package);
    project_of("p", &[&package]);
    let executable = format!("p/.terraform/providers/{}/terraform-provider-demo", package.path());
    sh(wrapped(&init(terraform(), "p"))).ok();
    assert_eq!(sh(format!("{executable} && chmod +x {executable} && {executable}")).ok(), "demo 1.0.0\ndemo 1.0.0");
    sh(format!("providerfs export out && out/{}/terraform-provider-demo", package.path())).ok();
}
