//! The shared copies: making them, damage to them, and the commands that know of them.

use super::{alone, assert_whole, copy_of, demo, link_of};
use crate::support::harness::{NOBODY, leave_out, need_program};
use crate::support::*;

tests![
    no_client_can_reach_a_blob_through_a_link: ANY,
    each_kind_of_damage_is_found_and_replaced: ANY,
    so_is_damage_that_only_a_hash_shows: ANY,
    a_copy_is_a_reflink_where_the_disk_has_them: ANY,
    what_the_client_installs_is_taken_over: ANY,
    what_nothing_vouches_for_stays_private: ANY,
    gc_counts_copies_and_spares_what_is_used: ANY,
    an_init_keeps_the_store_within_its_limit: ALONE,
    a_running_provider_is_spared_and_survives_removal: ANY,
    a_store_is_kept_between_jobs: ANY,
];

fn no_client_can_reach_a_blob_through_a_link() {
    need_root();
    let (registry, package) = demo();
    sh(alone(&init(terraform(), "p"))).ok();
    // With no lock file and no cache, this client unzips through the link. As root, it ignores the modes.
    registry.release(&package.clone().with("extra", 0o644, "x"));
    let old = tool("terraform-1.5.7");
    sh(format!("rm p/{LOCK_FILE}; unset TF_PLUGIN_CACHE_DIR; {}", init(old, "p"))).ok();
    assert_eq!(read(format!("{}/extra", copy_of(&package))), "x");
    sh("for file in p/.terraform/providers/*/*/*/*/*/*; do echo damage >$file; done").ok();
    let verdict = sh("providerfs verify --json").exits(1);
    assert_has(&verdict.err, &["the shared copy of", "acme/demo@1.0.0", "verify --repair"]);
    assert_has(&verdict.out, &["\"damaged\": [],", "\"damaged_blobs\": [],"]);
    sh("providerfs verify --repair").says(&["replaced the shared copy"]);
    assert_whole(&package);

    // Any other user cannot write to the copy, and the wrapper gets that client past the link.
    registry.release(&package);
    sh(format!("rm p/{LOCK_FILE}; chown -R {NOBODY} p store home")).ok();
    let unwrapped = format!("unset TF_PLUGIN_CACHE_DIR; {}", init(old, "p"));
    sh(as_user(NOBODY, &unwrapped)).fails(&["permission denied"]);
    sh(as_user(NOBODY, &alone(&init(old, "p")))).ok();
    sh(as_user(NOBODY, &format!("rm -r p/.terraform*; {unwrapped}"))).ok();
    assert_whole(&package);
}

fn each_kind_of_damage_is_found_and_replaced() {
    let registry = Registry::public();
    let package = registry.own(Package::small("demo", "1.0.0")).with("docs/a", 0o644, "a");
    registry.release(&package);
    project_of("p", &[&package]);
    sh(alone(&init(terraform(), "p"))).ok();
    let damages = [
        "rm LICENSE",
        "rm -r ./*",
        "chmod u+w LICENSE && echo 'Use nicely.' >LICENSE && chmod u-w LICENSE",
        "chmod u+w terraform-* && truncate -s 3 terraform-*",
        "chmod a-x terraform-*",
        "touch .DS_Store docs/stray",
        "rm LICENSE && mkdir -p LICENSE/deep",
        "rm -r docs && ln -s /tmp/outside docs",
        "ln -sf /tmp/outside/a LICENSE",
    ];
    write("outside/a", "not ours");
    for (index, damage) in damages.into_iter().enumerate() {
        sh(format!("cd {} && {damage}", copy_of(&package))).ok();
        assert_has(&sh("providerfs doctor").out, &["packages warning the shared copy of"]);
        let command = ["init", "providers"][index % 2];
        sh(alone(&format!("cd p && {} {command}", terraform()))).says(&["replaced the shared copy of"]);
        assert_whole(&package);
    }
    // Neither of these is damage. The second is what Kubernetes does to a volume with an `fsGroup`.
    for change in ["rm -r store/copies", "chmod -R ug+rw store"] {
        let run = sh(format!(
            "{change} && providerfs verify 2>&1 && {}",
            alone(&format!("cd p && {} providers", terraform()))
        ));
        assert_eq!(run.exits(0).err, "");
        assert_whole(&package);
    }
    assert_eq!((read("outside/a").as_str(), registry.downloads()), ("not ours", 1));
}

fn so_is_damage_that_only_a_hash_shows() {
    let (registry, package) = demo();
    let rot = format!(
        "cd {} && touch -r LICENSE /tmp/time && chmod u+w LICENSE && echo 'Use nicely.' >LICENSE && chmod u-w LICENSE \
         && touch -r /tmp/time LICENSE",
        copy_of(&package)
    );
    sh(alone(&init(terraform(), "p"))).ok();
    for client in [terraform(), tool("terraform-1.5.7"), tofu()] {
        for kind in [LockKind::Full, LockKind::Missing] {
            sh("rm -rf p/.terraform*").ok();
            let bare = bare_lock_file(client, "p");
            sh(format!("rm -r p/.terraform; {rot}")).ok();
            kind.make(client, "p");
            let before = registry.downloads();
            // Without this capability, root obeys the modes as any user does.
            let script = alone(&format!("cd p && setpriv --bounding-set -dac_override {client} init"));
            let run = sh(&script);
            assert_has(&run.err, &["replaced the shared copy"]);
            // With a lock file, the client finds the damage first.
            if kind == LockKind::Full {
                run.fails(&["run init again"]);
                sh(&script).ok();
            } else {
                run.ok();
            }
            assert_eq!(read(format!("p/{LOCK_FILE}")), bare, "{client} {kind:?}");
            // OpenTofu downloads before it finds that it may not write.
            assert_eq!(registry.downloads() - before, usize::from(client == tofu() && kind == LockKind::Full));
            assert_whole(&package);
        }
    }
    sh(format!("{rot}; providerfs verify")).fails(&["\"LICENSE\" is missing or changed"]);
    // A damaged blob is never copied. The client then gets the provider by itself.
    damage(&package.entries[0].2);
    sh(format!("rm -r store/copies p/.terraform; {}", alone(&init(tofu(), "p")))).says(&["leaving", "verify --repair"]);
    assert_eq!(link_of("p", &package), None);
    sh(format!("rm -r p/.terraform; providerfs verify --repair; {}", alone(&init(tofu(), "p")))).ok();
    assert_whole(&package);
}

fn a_copy_is_a_reflink_where_the_disk_has_them() {
    need_root();
    need_program("mkfs.xfs", "xfsprogs");
    if sh("truncate -s 300M disk && mkfs.xfs -q disk && mkdir xfs && mount -o loop disk xfs && ln -s xfs/store store")
        .code
        != 0
    {
        leave_out("needs a kernel with XFS and loop devices");
    }
    let registry = Registry::public();
    let package = registry.own(Package::new("large", "1.0.0", noise(1, 8 << 20)));
    registry.release(&package);
    project_of("p", &[&package]);
    sh(alone(&init(terraform(), "p"))).ok();
    // The flag 0x2000 marks an extent that is shared with another file.
    let extents = sh(format!("xfs_io -r -c 'fiemap -v' {}/terraform-provider-large", copy_of(&package))).ok();
    let flags = extents.lines().skip(2).map(|line| u32::from_str_radix(line.rsplit("0x").next().unwrap(), 16).unwrap());
    assert_eq!(flags.map(|flags| flags & 0x2000).min(), Some(0x2000), "{extents}");
    sh(format!("f={}/terraform-provider-large; chmod u+w $f; echo x 1<>$f", copy_of(&package))).ok();
    assert_has(&sh("providerfs verify --json").exits(1).out, &["\"damaged_blobs\": [],"]);
}

/// A project whose state needs the provider, though its configuration and its lock file do not name it.
fn with_state_only(directory: &str) {
    let resource = r#"{"mode": "managed", "type": "demo_thing", "name": "x", "instances": [{"attributes": {}}],
        "provider": "provider[\"registry.terraform.io/acme/demo\"]"}"#;
    write(format!("{directory}/main.tf"), "");
    write(
        format!("{directory}/terraform.tfstate"),
        format!(
            r#"{{"version": 4, "terraform_version": "1.3.0", "serial": 1, "lineage": "x", "resources": [{resource}]}}"#
        ),
    );
}

fn what_the_client_installs_is_taken_over() {
    let (registry, package) = demo();
    let directories = ["a", "b", "c", "bare"];
    directories.iter().for_each(|directory| with_state_only(directory));
    let bare = bare_lock_file(terraform(), "bare");
    all_pass(in_parallel(3, directories[..3].iter().map(|directory| alone(&init(terraform(), directory)))));
    for directory in &directories[..3] {
        assert_eq!(link_of(directory, &package), Some(copy_of(&package)));
        assert_eq!(read(format!("{directory}/{LOCK_FILE}")), bare);
        assert_eq!(sh(format!("find {directory}/.terraform -type f")).ok(), "");
    }
    assert_whole(&package);
    assert_eq!((generation(), &list()[0]["origin"]["kind"]), (1, &"install".into()));
    let before = registry.downloads();
    sh(format!("rm -r a/.terraform; {}", alone(&init(terraform(), "a")))).ok();
    assert_eq!(registry.downloads(), before);
}

fn what_nothing_vouches_for_stays_private() {
    let (registry, package) = demo();
    let local_build = Package::new("demo", "1.0.0", "#!/bin/sh\necho mine\n");
    local_build.pack_into("builds");
    let run_provider = || sh("p/.terraform/providers/*/*/*/*/*/terraform-provider-demo").ok();
    sh(alone(&format!("{} -plugin-dir=/tmp/builds", init(terraform(), "p")))).ok();
    assert_eq!((run_provider().as_str(), link_of("p", &package), generation()), ("mine", None, 0));

    // A version that is published again with other bytes does not replace what others link to.
    sh(format!("rm -r p/.terraform*; {}", alone(&init(terraform(), "p")))).ok();
    registry.release(&local_build);
    sh(format!("rm -r p/.terraform*; {}", alone(&init(terraform(), "p")))).says(&["leaving", "other contents"]);
    assert_eq!((run_provider().as_str(), link_of("p", &package)), ("mine", None));
    assert_whole(&package);
}

fn gc_counts_copies_and_spares_what_is_used() {
    let (registry, used) = demo();
    let (idle, _) = registry.small("idle", "1.0.0");
    project_of("q", &[&idle]);
    all_pass(in_parallel(2, ["p", "q"].map(|directory| alone(&init(terraform(), directory)))));
    assert_eq!(list()[0]["copy"], copy_of(&used));
    assert_has(&sh("providerfs list").ok(), &["B + copy"]);
    // A link to a version that the lock file no longer names is no use of it.
    sh("cp -a q/.terraform p").ok();
    backdate(30);
    sh(alone(&format!("{} -chdir=p providers", terraform()))).ok();

    let on_disk = || bytes_in("store/blobs") + bytes_in("store/copies");
    let (before, dry) = (on_disk(), sh("providerfs gc --max-size 0 --json --dry-run").json());
    assert_eq!(on_disk(), before);
    let real = sh("providerfs gc --max-size 0 --json").json();
    for report in [dry, real] {
        assert_eq!([&report["freed"], &report["size"], &report["copies"]], [before - on_disk(), on_disk(), 1]);
    }
    assert_eq!((published(), sh("ls store/copies/*/acme").ok().as_str()), (vec![used.path()], "demo"));

    // An earlier release can withdraw a package and leave its copy.
    idle.unpack_into("store/copies");
    sh("providerfs gc").says(&["1 shared copy"]);
    sh("providerfs run --no-mount --max-size 1 --min-idle 0s -- true").says(&["collected", "acme/demo"]);
    assert_eq!(sh("find store/blobs store/copies -mindepth 1").ok(), "");
}

fn an_init_keeps_the_store_within_its_limit() {
    let registry = Registry::public();
    let [old, kept, new] = ["old", "kept", "new"].map(|name| registry.everywhere(name, "1.0.0").0);
    let init_within = |size: &str, directory: &str, package: &Package| {
        project_of(directory, &[package]);
        sh(format!("export PROVIDERFS_MAX_SIZE='{size}'; {}", alone(&init(terraform(), directory))))
    };
    init_within("1Gi", "old", &old).ok();
    backdate(30);
    init_within("a lot", "kept", &kept).says(&["ignoring PROVIDERFS_MAX_SIZE=a lot", "such as 500M"]);
    assert_eq!(published(), [kept.path(), old.path()]);

    init_within("1", "new", &new).says(&["collected", "acme/old", "above the limit"]);
    assert_eq!(published(), [kept.path(), new.path()]);
    // The project that has lost its provider gets it again.
    sh(alone(&format!("{} -chdir=old providers", terraform()))).ok();
    assert_eq!(sh("old/.terraform/providers/*/*/*/*/*/terraform-provider-old").ok(), "old 1.0.0");
}

fn a_running_provider_is_spared_and_survives_removal() {
    let _upstream = Upstream::mirror(&[NULL, RANDOM]);
    project("p");
    sh(alone(&init(terraform(), "p"))).ok();
    // This apply misses the wrapper, so it holds no lease.
    sh("mkdir cache").ok();
    let apply = paused_apply("p");
    wait_until("only the null provider runs", || processes("terraform-provi").len() == 1);
    sh("providerfs gc --max-size 0 --min-idle 0s").says(&["is open or running", "hashicorp/null"]);
    assert_eq!((published(), &list()[0]["open"]), (vec![NULL.path()], &true.into()));
    assert_eq!(sh("providerfs ps --json").json()[0]["path"], NULL.path());
    sh("providerfs remove null").ok();
    assert_eq!(sh("ls store/copies").ok(), "");
    write("p/go", "");
    apply.wait().ok();

    // A wrapped command holds its providers from start to end, whether or not they are running.
    sh(format!("mkfifo input; providerfs rollback; {}", alone(&init(terraform(), "p")))).ok();
    let console = background(alone(&format!("exec {} -chdir=p console 0<>input", terraform())));
    wait_until("it is the client", || {
        fs::read_link(format!("/proc/{}/exe", console.pid())).is_ok_and(|exe| exe.ends_with("terraform"))
    });
    sh("providerfs gc --max-size 0 --min-idle 0s").ok();
    assert_eq!(published().len(), 2);
    signal(console.pid(), Signal::SIGKILL);
}

fn a_store_is_kept_between_jobs() {
    let upstream = Upstream::mirror(&[NULL, RANDOM]);
    project("p");
    let plan = format!("cd p && {0} init && {0} plan -out saved", terraform());
    sh(alone(&plan)).ok();
    for keep in [
        "tar -cf kept --exclude copies store && rm -r store && tar -xf kept",
        "mv store old && cp -r old store",
        "find store -type d -empty -delete && rm -r store/copies",
    ] {
        sh(format!("{keep} && rm -r p/.terraform && {}", alone(&plan))).ok();
        assert_eq!(upstream.downloads(), 2);
        sh("providerfs verify").ok();
    }
    // A saved plan outlives even the loss of the store, as when a task is replaced.
    sh(format!("rm -r store; {}", alone(&format!("cd p && {} apply saved", terraform())))).ok();
    assert_eq!(upstream.downloads(), 4);
}
