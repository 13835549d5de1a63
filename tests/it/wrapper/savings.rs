//! What is downloaded, and how often.

use super::{demo, demo_project, indirect_project, provider_says, saved, stand_in};
use crate::support::harness::{Mode, NOBODY, mode};
use crate::support::*;

tests![
    a_cold_storm_of_terraform_downloads_each_provider_once: MOUNTED_AND_ALONE,
    a_cold_storm_of_tofu_downloads_each_provider_once: MOUNTED_AND_ALONE,
    so_does_terragrunt_run_all: MOUNTED_AND_ALONE,
    a_full_lock_file_needs_only_the_list_of_versions: ALL,
    what_only_a_remote_module_names_is_downloaded_once: MOUNTED_AND_ALONE,
    so_is_what_a_pull_raises_with_its_module: MOUNTED_AND_ALONE,
    the_offer_is_bounded_and_counts_as_no_use: MOUNTED_AND_ALONE,
    standing_aside_still_spares_what_is_locked: MOUNTED_AND_ALONE,
    status_and_metrics_count_what_was_saved: ANY,
    reuse_cached_and_prefetch_take_a_mac_lock: ANY,
];

/// Runs `script` over cold projects in `repo`, which have each kind of lock file in turn. With no FUSE, it
/// runs as an ordinary user.
fn cold_storm(client: &str, script: &str) {
    let has_fuse = mode() != Mode::Alone;
    if has_fuse {
        need_fuse()
    } else {
        need_root()
    }
    let registry = Registry::public();
    registry.release_real(&[NULL, RANDOM]);
    let models = LOCK_KINDS.map(|kind| {
        let directory = format!("{kind:?}");
        project(&directory);
        (kind.make(client, &directory), bare_lock_file(client, &directory))
    });
    let directories = projects("repo", storm_size());
    for (directory, (lock, _)) in directories.iter().zip(models.iter().cycle()) {
        write(format!("{directory}/terragrunt.hcl"), "");
        lock.iter().for_each(|text| write(format!("{directory}/{LOCK_FILE}"), text));
    }
    let before = registry.downloads();
    let mut script = format!("cd repo && providerfs run -- {script}");
    if !has_fuse {
        sh(format!("chown -R {NOBODY} repo home")).ok();
        script = as_user(NOBODY, &script);
    }
    let run = sh(script).exits(0);
    assert_eq!(run.out.matches("2 to add").count(), directories.len());
    assert!(!run.err.contains("leaving"), "{run:?}");
    for (directory, (_, bare)) in directories.iter().zip(models.iter().cycle()) {
        assert_eq!(&read(format!("{directory}/{LOCK_FILE}")), bare, "{directory}");
    }
    println!("{} projects pass with {} downloads", directories.len(), registry.downloads() - before);
    assert_eq!(registry.downloads() - before, 2);
    if has_fuse {
        assert_eq!((counter("rewrites"), counter("refusals")), (0, 0));
    } else {
        let large = sh("find store repo home cache -type f -size +1M -exec sha256sum {} +").out;
        let count = |provider: Real| {
            let hash = sha256(&fs::read(provider.executable()).unwrap());
            large.lines().filter(|line| line.starts_with(&hash)).count()
        };
        assert_eq!((count(NULL), count(RANDOM), large.lines().count()), (2, 2, 4), "{large}");
    }
}

fn fifteen_at_a_time(client: &str) -> String {
    format!("sh -c 'ls | xargs -P 15 -I @ sh -c \"{}\"'", init_and_plan(client, "@"))
}

fn a_cold_storm_of_terraform_downloads_each_provider_once() {
    cold_storm(terraform(), &fifteen_at_a_time(terraform()));
}

fn a_cold_storm_of_tofu_downloads_each_provider_once() {
    cold_storm(tofu(), &fifteen_at_a_time(tofu()));
}

fn so_does_terragrunt_run_all() {
    // Terragrunt finds the client by this name.
    sh(format!("ln -s {} bin/terraform", terraform())).ok();
    cold_storm(
        "terraform",
        &format!("{} run --all --non-interactive --parallelism 15 -- plan", tool("terragrunt-1.0.6")),
    );
}

fn a_full_lock_file_needs_only_the_list_of_versions() {
    need_root();
    let registry = Registry::private();
    let (package, _) = registry.everywhere("demo", "1.0.0");
    project_of("p", &[&package]);
    mount("");
    sh(wrapped(&init(terraform(), "p"))).ok();
    let before = registry.requests().len();
    sh(format!("rm -r p/.terraform; {}", wrapped(&init(terraform(), "p")))).ok();
    let own =
        registry.requests().into_iter().skip(before).filter(|one| one.headers["user-agent"].starts_with("providerfs"));
    assert_eq!(
        own.map(|request| request.path).collect::<Vec<_>>(),
        ["/.well-known/terraform.json", "/v1/providers/acme/demo/versions"]
    );
}

fn what_only_a_remote_module_names_is_downloaded_once() {
    let (registry, ..) = demo();
    for client in [terraform(), tofu()] {
        indirect_project("bare");
        let (bare, before) = (bare_lock_file(client, "bare"), registry.downloads());
        // Each is a new job, with a home of its own and perhaps a store that was kept without its copies.
        for change in ["true", "true", "rm -rf store/copies"] {
            indirect_project("q");
            sh(format!("{change}; rm -rf home/.cache q/.terraform*; {}", wrapped(&init(client, "q")))).ok();
            assert_eq!((read(format!("q/{LOCK_FILE}")), registry.downloads() - before), (bare.clone(), 1), "{client}");
            assert_eq!(sh("find q -type f -name 'terraform-provider-*'").ok(), "");
        }
        sh("rm -r bare").ok();
    }
}

fn so_is_what_a_pull_raises_with_its_module() {
    let (registry, ..) = demo();
    indirect_project("q");
    sh(wrapped(&init(terraform(), "q"))).ok();
    project_of("module", &[&registry.everywhere("demo", "2.0.0").0]);
    commit("module");
    sh("cd module && git tag v2 && cd .. && mkdir pulled && sed 's,/module,&?ref=v2,' q/main.tf >pulled/main.tf").ok();
    sh(wrapped(&init(terraform(), "pulled"))).ok();
    let before = registry.downloads();
    sh(format!("cp pulled/main.tf pulled/{LOCK_FILE} q && {}", wrapped(&init(terraform(), "q")))).ok();
    assert_eq!(registry.downloads(), before);
    assert_eq!(sh("q/.terraform/providers/*/*/*/2.0.0/*/terraform-provider-demo").ok(), "demo 2.0.0");
}

fn the_offer_is_bounded_and_counts_as_no_use() {
    let (registry, ..) = demo();
    (0..80).for_each(|index| drop(Package::small("other", &format!("1.0.{index}")).pack_into("zips")));
    sh("providerfs import zips").ok();
    sh(wrapped(&init(terraform(), "p"))).ok();
    indirect_project("q");
    let body = "find $TF_PLUGIN_CACHE_DIR -type l | wc -l >/tmp/offered; providerfs gc --max-size 0 --min-idle 0s";
    stand_in("terraform", terraform(), &format!("{body}; exec /tmp/bin/{} init", terraform()));
    sh(wrapped(&init("terraform", "q"))).ok();
    // The collection has taken only what was not offered.
    assert_eq!((read("offered").trim(), published().len()), ("64", 64));
    assert_eq!((provider_says("q").as_str(), registry.downloads()), ("demo 1.0.0", 1));
    assert_eq!(list().iter().filter(|row| !row["last_used"].is_null()).count(), 1);
}

fn standing_aside_still_spares_what_is_locked() {
    let (registry, ..) = demo();
    sh(wrapped(&init(terraform(), "p"))).ok();
    write_script("bin/terraform", &format!("[ $1 = version ] && echo Something || exec /tmp/bin/{} init", terraform()));
    for kind in [LockKind::Full, LockKind::Mac] {
        sh("rm -r p/.terraform").ok();
        let lock = kind.make(terraform(), "p").unwrap();
        let (bare, before) = (bare_lock_file(terraform(), "p"), registry.downloads());
        write(format!("p/{LOCK_FILE}"), lock);
        sh(format!("rm -r p/.terraform; {}", wrapped(&init("terraform", "p")))).says(&["leaving this init"]);
        assert_eq!((read(format!("p/{LOCK_FILE}")), registry.downloads()), (bare, before));
    }
}

fn status_and_metrics_count_what_was_saved() {
    let registry = Registry::public();
    let size = registry.everywhere("demo", "1.0.0").0.zip().len() as u64;
    mount("--metrics 127.0.0.1:9742");
    for directory in ["a", "b", "c"] {
        demo_project(directory);
        sh(wrapped(&init(terraform(), directory))).ok();
    }
    // The bare client would not download here either.
    sh(wrapped(&init(terraform(), "c"))).ok();
    assert_eq!(["hits", "saved_bytes", "downloads", "downloaded_bytes"].map(saved), [2, 2 * size, 1, size]);
    assert_has(&sh("providerfs status").ok(), &["2 hits", "1 download"]);
    let metrics = ask_metrics_port("/metrics");
    assert_has(&metrics, &["providerfs_hits_total 2 ", &format!("providerfs_downloaded_bytes_total {size}")]);
}

fn reuse_cached_and_prefetch_take_a_mac_lock() {
    let (registry, ..) = demo();
    for client in [terraform(), tool("tofu-1.9.1")] {
        let mac = LockKind::Mac.make(client, "p").unwrap();
        let bare = bare_lock_file(client, "p");
        let before = registry.downloads();
        let run = |flags: &str, rest: &str| {
            write(format!("p/{LOCK_FILE}"), &mac);
            sh(format!("cd p && rm -rf .terraform && providerfs run {flags} -- {client} init {rest}"))
        };
        for flags in ["--prefetch", "--reuse-cached", "--reuse-cached --prefetch"] {
            run(flags, "").ok();
            assert_eq!((read(format!("p/{LOCK_FILE}")), registry.downloads() - before), (bare.clone(), 1), "{flags}");
        }
        run("--reuse-cached", "-lockfile=readonly").says(&["leaving"]);
        run("--reuse-cached --no-wrapper", "").fails(&["checksums"]);
    }
}
