//! When an install becomes a generation, and when it does not, call by call.

use libc::{EAGAIN, EDQUOT, EFBIG, ENAMETOOLONG, ENOENT, ENOEXEC, EROFS};

use crate::support::*;

tests![
    a_paused_installer_shows_nothing_and_holds_up_nobody: BOTH,
    control_a_paused_installer_shows_on_a_plain_directory: ANY,
    a_killed_installer_publishes_nothing_and_leaks_nothing: ALL,
    only_the_last_read_back_publishes: ANY,
    an_install_that_lost_a_file_is_never_published: ANY,
    the_loser_of_a_race_with_other_bytes_fails: BOTH,
    any_difference_fails_a_rewrite: BOTH,
    a_rewrite_writes_nothing_and_first_installs_share_their_space: ANY,
    a_truncated_executable_is_refused: ANY,
    limits_hold_for_installs: ANY,
    an_endless_installer_is_stopped: ANY,
    tflint_publishes_by_closing_while_alive: ANY,
    installers_are_known_by_name: ANY,
    a_caller_in_another_pid_namespace_reads_but_cannot_install: BOTH,
    deleting_for_an_unpacked_mirror_hides_from_that_process_alone: ANY,
    a_package_that_was_missing_can_be_made_although_another_publishes_it: ANY,
    the_package_lock_passes_on_once_the_install_has_settled: ANY,
    mounts_that_share_a_store_see_each_others_installs: ANY,
];

fn demo() -> Package {
    Package::new("demo", "1.0.0", noise(1, 300_000))
}

/// Writes the licence and the first half of the executable.
fn begin(package: &Package) -> Puppet {
    let mut installer = Puppet::named("terraform");
    installer.extract(&format!("{}/LICENSE", package.directory()), 0o644, &package.entries[0].2).unwrap();
    installer.must(&["create", &package.executable(), "493"]);
    installer.write(&package.entries[1].2[..150_000]).unwrap();
    installer
}

fn finish(installer: &mut Puppet, package: &Package) -> puppet::Outcome {
    installer.write(&package.entries[1].2[150_000..])?;
    installer.call(&["chmod", &package.executable(), "493"])?;
    installer.call(&["close"])?;
    installer.read_back(package)
}

fn a_paused_installer_shows_nothing_and_holds_up_nobody() {
    let upstream = Upstream::mirror(&[]);
    let package = demo();
    upstream.add(&package);
    mount("");
    let mut between_files = Puppet::named("tofu");
    between_files.extract(&format!("{}/LICENSE", package.directory()), 0o644, &package.entries[0].2).unwrap();
    let mut mid_file = begin(&package);
    assert_eq!(mid_file.must(&["lstat", &package.executable()]), "150000");
    assert_eq!(Puppet::named("terraform").call(&["lstat", &package.directory()]), Err(ENOENT));
    assert_eq!(sh("find cache -mindepth 5").ok(), "");
    assert_eq!(status()["installs"].as_array().unwrap().len(), 2);

    project_of("other", &[&package]);
    sh(init(terraform(), "other")).ok();
    assert_eq!(tree(&package.directory()), tree(&package.unpack_into("plain")));
    // Each goes on seeing its own files, and then passes too.
    assert_eq!(between_files.must(&["list", &package.directory()]), "LICENSE");
    assert_eq!(mid_file.must(&["lstat", &package.executable()]), "150000");
    finish(&mut mid_file, &package).unwrap();
    between_files.extract(&package.executable(), 0o755, &package.entries[1].2).unwrap();
    between_files.read_back(&package).unwrap();
    assert_eq!(generation(), 1);
}

fn control_a_paused_installer_shows_on_a_plain_directory() {
    let _paused = begin(&demo());
    assert_eq!(Puppet::named("terraform").must(&["lstat", &demo().executable()]), "150000");
}

fn a_killed_installer_publishes_nothing_and_leaks_nothing() {
    let package = demo();
    mount("");
    let mut after_the_licence = Puppet::named("terraform");
    after_the_licence.extract(&format!("{}/LICENSE", package.directory()), 0o644, b"text").unwrap();
    let mut before_the_read_back = Puppet::named("terraform");
    before_the_read_back.unzip(&package).unwrap();
    let mid_file = begin(&package);
    assert!(bytes_in("store/staging") > 0);
    drop((after_the_licence, before_the_read_back, mid_file));
    wait_until("the space is back", || fs::read_dir("store/staging").unwrap().count() == 0);
    assert_eq!((generation(), bytes_in("store/blobs"), counter("discarded")), (0, 0, 3));
    assert_logged(&["did not complete its install", "nothing was published"]);
    Puppet::named("terraform").install(&package).unwrap();

    // A killed rewrite leaves the published package as it is.
    drop(begin(&package));
    assert_eq!(tree(&package.directory()), tree(&package.unpack_into("plain")));
}

fn only_the_last_read_back_publishes() {
    let package = demo().with("docs/empty", 0o444, "");
    mount("");
    let mut installer = Puppet::named("terraform");
    installer.unzip(&package).unwrap();
    for name in ["LICENSE", "terraform-provider-demo", "LICENSE", "docs/empty"] {
        installer.must(&["list", &package.directory()]);
        assert_eq!(generation(), 0);
        installer.must(&["open", &format!("{}/{name}", package.directory())]);
    }
    assert_eq!(published(), [package.path()]);
    assert_eq!(list()[0]["origin"]["source"], "terraform");
}

fn an_install_that_lost_a_file_is_never_published() {
    mount("");
    let extra = |package: &Package| format!("{}/extra", package.directory());
    type Mishap<'a> = &'a dyn Fn(&mut Puppet, &str);
    let mishaps: [Mishap; 5] = [
        &|installer, _| assert!(installer.call(&["close"]).is_ok()),
        &|installer, path| assert!(installer.call(&["unlink", path]).is_ok()),
        &|installer, path| assert_eq!(installer.call(&["rename", path, &format!("{path}2")]), Err(EROFS)),
        &|installer, path| assert_eq!(installer.call(&["symlink", "LICENSE", &format!("{path}2")]), Err(EROFS)),
        &|installer, _| assert_eq!(installer.call(&["seek", "9"]).and_then(|_| installer.write(b"x")), Err(EROFS)),
    ];
    for (index, mishap) in mishaps.into_iter().enumerate() {
        let package = Package::small("demo", &format!("{index}.0.0"));
        let mut installer = Puppet::named("terraform");
        installer.unzip(&package).unwrap();
        installer.must(&["create", &extra(&package), "420"]);
        installer.write(b"cut").unwrap();
        mishap(&mut installer, &extra(&package));
        // The first mishap is a copy that failed, after which the client skips the chmod.
        if index > 0 {
            let _ = installer.call(&["chmod", &extra(&package), "420"]);
        }
        let _ = installer.read_back(&package);
        let _ = installer.call(&["hash", &extra(&package)]);
        installer.must(&["list", &package.directory()]);
        assert_eq!(generation(), 0, "mishap {index}");
    }
    let mut no_executable = demo();
    no_executable.entries.pop();
    Puppet::named("terraform").install(&no_executable).unwrap();
    assert_eq!(generation(), 0);
}

fn the_loser_of_a_race_with_other_bytes_fails() {
    let (winner, mut loser) = (demo(), demo());
    loser.entries[1].2[200_000] ^= 1;
    mount("");
    let mut installer = begin(&loser);
    Puppet::named("terraform").install(&winner).unwrap();
    assert_eq!(finish(&mut installer, &loser), Err(EROFS));
    assert_logged(&["other contents", "providerfs remove"]);
    assert_eq!(tree(&winner.directory()), tree(&winner.unpack_into("plain")));
}

fn any_difference_fails_a_rewrite() {
    let package = demo().import();
    mount("");
    let changes: [fn(&mut Package); 6] = [
        |package| package.entries[1].2[299_999] ^= 1,
        |package| package.entries[1].2.push(0),
        |package| package.entries[1].2.truncate(299_999),
        |package| package.entries[0].2[0] ^= 1,
        |package| package.entries.push(("more".into(), 0o644, vec![])),
        |package| drop(package.entries.remove(0)),
    ];
    for (index, change) in changes.into_iter().enumerate() {
        let mut changed = demo();
        change(&mut changed);
        assert_eq!(Puppet::named("terraform").install(&changed), Err(EROFS), "change {index}");
        assert_has(status()["refusals"][0]["reason"].as_str().unwrap(), &["providerfs remove"]);
        assert_eq!(counter("refusals"), index as u64 + 1);
    }
    Puppet::named("terraform").install(&package).unwrap();
    assert_eq!(tree(&package.directory()), tree(&package.unpack_into("plain")));
    assert_eq!((generation(), counter("rewrites")), (1, 1));
}

fn a_rewrite_writes_nothing_and_first_installs_share_their_space() {
    let package = Package::new("demo", "1.0.0", noise(1, 1 << 20));
    small_store("1500k");
    mount("");
    for _ in ["first installs", "rewrites"] {
        let mut installers: Vec<Puppet> = (0..15).map(|_| Puppet::named("terraform")).collect();
        installers.iter_mut().for_each(|installer| drop(installer.unzip(&package).unwrap()));
        assert_eq!(bytes_in("store/staging") == 0, generation() == 1);
        installers.iter_mut().for_each(|installer| drop(installer.read_back(&package).unwrap()));
        wait_until("staging is empty", || bytes_in("store/staging") == 0);
    }
    assert_eq!((counter("published"), counter("rewrites")), (1, 29));
}

fn a_truncated_executable_is_refused() {
    mount("");
    assert_eq!(Puppet::named("tofu").install(&Package::new("demo", "1.0.0", &program("")[..100_000])), Err(ENOEXEC));
    assert_logged(&["is truncated: it has 100000 bytes"]);
    assert_eq!(generation(), 0);
}

fn limits_hold_for_installs() {
    mount("");
    let deep = demo().with(&format!("{}x", "d/".repeat(16)), 0o644, "");
    assert_eq!(Puppet::named("terraform").install(&deep), Err(ENAMETOOLONG));
    assert_logged(&["deeper than the limit of 16 levels"]);
    let mut installer = Puppet::named("terraform");
    installer.unzip(&demo()).unwrap();
    let directory = demo().directory();
    let mut entries = (2..20_000).map(|index| installer.call(&["mkdir", &format!("{directory}/{index}")]));
    assert_eq!(entries.position(|outcome| outcome == Err(EDQUOT)), Some(10_000 - 2));
    assert_eq!(installer.read_back(&demo()), Err(EDQUOT));
    assert_logged(&["limit of 10000 files"]);
    assert_eq!(generation(), 0);
}

fn an_endless_installer_is_stopped() {
    // A file that differs from the published one is kept nowhere, so this needs no 8 GiB of disk.
    let package = demo().import();
    mount("--installer dd");
    sh(format!("dd if=/dev/zero of={}/LICENSE bs=1M", package.directory()))
        .fails(&[&std::io::Error::from_raw_os_error(EFBIG).to_string()[..14], "8589934592 bytes"]);
    assert_logged(&["limit of 8.0 GiB"]);
    assert!(peak_resident_mib() < 64.0);
}

fn tflint_publishes_by_closing_while_alive() {
    let (directory, bytes) = ("/tmp/cache/github.com/Acme/rules/0.1.0", noise(2, 100_000));
    let path = format!("{directory}/tflint-ruleset-demo");
    mount("");
    let begin = || {
        let mut installer = Puppet::named("tflint");
        installer.must(&["mkdirs", directory]);
        installer.must(&["create", &path, "493"]);
        installer.write(&bytes[..50_000]).unwrap();
        installer
    };
    drop(begin());
    let mut failed = begin();
    failed.must(&["unlink", &path]);
    failed.must(&["close"]);
    let mut installer = begin();
    installer.must(&["spawn"]);
    assert_eq!((generation(), fs::exists(&path).unwrap()), (0, false));
    installer.write(&bytes[50_000..]).unwrap();
    installer.must(&["close"]);
    assert!(fs::read(&path).unwrap() == bytes);
    assert_eq!((generation(), &list()[0]["kind"]), (1, &"tflint-plugin".into()));
}

fn installers_are_known_by_name() {
    mount("--installer 'my-*'");
    let names = ["terraform", "terraform_1.9.0", "tofu", "my-tool", "atlantis", "terraform-provider-x", "cp"];
    for (index, name) in names.into_iter().enumerate() {
        let outcome = Puppet::named(name).install(&Package::small("demo", &format!("{index}.0.0")));
        assert_eq!(outcome.err(), (index >= 4).then_some(EROFS), "{name}");
    }
    assert_logged(&["--installer atlantis"]);
    let mut installer = Puppet::named("terraform");
    for path in ["cache/terraform_1.9.0.zip", "cache/registry.terraform.io/acme/demo/0.0.0/notes"] {
        assert_eq!((installer.extract(path, 0o644, b"text"), fs::exists(path).unwrap()), (Err(EROFS), false));
    }
    assert_eq!(installer.call(&["mkdir", "cache/registry.terraform.io/acme/demo/0.0.0/docs"]), Err(EROFS));
    assert_logged(&["not where a provider or a TFLint plugin goes"]);
}

fn a_caller_in_another_pid_namespace_reads_but_cannot_install() {
    need_fuse();
    let package = Package::new("demo", "1.0.0", program("")).import();
    let flag = read_path_flag();
    // The server gets a PID namespace and a /proc of its own, and its mount propagates back.
    sh("mkdir shared && mount --bind shared shared && mount --make-shared shared").ok();
    sh("mkdir shared/cache && ln -s shared/cache cache").ok();
    let _daemon = background(format!(
        "exec unshare --pid --fork --mount --propagation unchanged --mount-proc providerfs mount --foreground {flag}"
    ));
    wait_until("it serves", || sh("providerfs status").code == 0);
    assert_eq!(Puppet::run(&package.executable()).unwrap().must(&["hash", "/proc/self/exe"]), sha256(&program("")));
    assert_eq!(Puppet::named("terraform").install(&Package::small("other", "1.0.0")), Err(EROFS));
    assert_has(status()["refusals"][0]["reason"].as_str().unwrap(), &["shareProcessNamespace", "hostPID"]);
}

fn deleting_for_an_unpacked_mirror_hides_from_that_process_alone() {
    let package = demo().import();
    mount("");
    let (mut installer, mut other) = (Puppet::named("terraform"), Puppet::named("terraform"));
    assert_eq!(installer.call(&["rmdir", &package.directory()]), Err(ENOENT));
    assert_eq!(installer.call(&["lstat", &package.directory()]), Err(ENOENT));
    other.read_back(&package).unwrap();
    assert_eq!(installer.call(&["symlink", "/tmp/mirror", &package.directory()]), Err(EROFS));
    other.read_back(&package).unwrap();
    installer.must(&["mkdir", &package.directory()]);
    other.read_back(&package).unwrap();
    installer.install(&package).unwrap();
    assert_eq!((generation(), counter("rewrites"), counter("refusals")), (1, 1, 0));
}

fn a_package_that_was_missing_can_be_made_although_another_publishes_it() {
    let package = demo();
    let (directory, parent) = (package.directory(), package.directory().replace(PLATFORM, ""));
    mount("");
    let [mut copier, mut scanner] = ["terraform"; 2].map(Puppet::named);
    copier.must(&["mkdirs", &parent]);
    assert_eq!(copier.call(&["rmdir", &directory]), Err(ENOENT));
    assert_eq!(scanner.call(&["lstat", &directory]), Err(ENOENT));
    Puppet::named("terraform").install(&package).unwrap();
    assert_eq!(copier.call(&["symlink", "/tmp/mirror", &directory]), Err(EROFS));
    copier.must(&["mkdir", &directory]);
    copier.install(&package).unwrap();
    assert_eq!(scanner.must(&["list", &parent]), PLATFORM);
    scanner.read_back(&package).unwrap();
}

fn the_package_lock_passes_on_once_the_install_has_settled() {
    let package = demo();
    mount("");
    let open = || {
        let mut client = Puppet::named("tofu");
        client.must(&["mkdirs", package.directory().trim_end_matches(PLATFORM)]);
        client.must(&["hold", &format!("{}.lock", package.directory())]);
        client
    };
    let (mut killed, mut holder, mut waiter) = (open(), open(), open());
    killed.must(&["lock"]);
    assert_eq!(holder.call(&["try-lock"]), Err(EAGAIN));
    drop(killed);
    holder.must(&["lock"]);
    holder.unzip(&package).unwrap();
    holder.must(&["unlock"]);
    assert_eq!(waiter.call(&["try-lock"]), Err(EAGAIN));
    waiter.send(&["lock"]);
    holder.read_back(&package).unwrap();
    waiter.receive().unwrap();
    waiter.read_back(&package).unwrap();
    assert_eq!(waiter.must(&["list", &package.directory()]), "LICENSE terraform-provider-demo");
}

fn mounts_that_share_a_store_see_each_others_installs() {
    mount("");
    sh("providerfs mount second && providerfs mount --generation 0 fixed").ok();
    let imports = (0..10).map(|index| Package::small("imported", &format!("{index}.0.0")).pack_into("zips"));
    let imports: Vec<Background> = imports.map(|zip| background(format!("providerfs import {zip}"))).collect();
    for index in 0..10 {
        Puppet::named("terraform").install(&Package::small("installed", &format!("{index}.0.0"))).unwrap();
    }
    imports.into_iter().for_each(|import| drop(import.wait().ok()));
    assert_eq!((generation(), published().len()), (20, 20));
    wait_until("both show the same", || tree("second") == tree("cache"));
    assert_eq!(sh("ls fixed").ok(), "");
}
