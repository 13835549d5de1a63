//! What the programs that host Terraform do to its cache, and mount(8)'s way of mounting.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use crate::support::*;

tests![
    coders_cleanup_never_fails: BOTH,
    control_coders_cleanup_fails_on_an_old_read_only_directory: ANY,
    a_good_coder_build_has_no_error_line: ANY,
    the_mount_helper_translates_options: ANY,
];

fn walk(path: &Path, found: &mut Vec<(PathBuf, fs::Metadata)>) -> io::Result<()> {
    let metadata = path.symlink_metadata()?;
    if found.push_mut((path.to_owned(), metadata)).1.is_dir() {
        let names: Vec<PathBuf> = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>()?;
        names.iter().try_for_each(|name| walk(name, found))?;
    }
    Ok(())
}

/// Coder's rule: find the directories at depth 5, then delete those in which nothing is newer than 30
/// days. Any error fails the build. Returns how many it found.
fn coders_cleanup(cache: &str) -> io::Result<usize> {
    let mut all = Vec::new();
    walk(Path::new(cache), &mut all)?;
    all.retain(|(path, metadata)| metadata.is_dir() && path.strip_prefix(cache).unwrap().iter().count() == 5);
    for (package, _) in &all {
        let mut inside = Vec::new();
        walk(package, &mut inside)?;
        let newest = inside.iter().map(|(_, metadata)| metadata.modified().unwrap()).max().unwrap();
        if newest + Duration::from_secs(30 * 86400) < SystemTime::now() {
            fs::remove_dir_all(package)?;
        }
    }
    Ok(all.len())
}

fn coders_cleanup_never_fails() {
    let _upstream = Upstream::mirror(&[NULL, RANDOM]);
    sh("providerfs fetch null random").ok();
    (1..9).for_each(|version| drop(Package::small("other", &format!("{version}.0.0")).import()));
    backdate(60);
    mount("");
    let flag = if harness::mode() == harness::Mode::Fallback { "--no-passthrough" } else { "" };
    let paths = [0, 1, 2].map(|index| format!("/tmp/coder/provisioner-{index}/tf"));
    for (index, path) in paths.iter().enumerate() {
        sh(format!("providerfs mount {flag} {path}")).ok();
        assert_eq!(sh(format!("find {path} -type f -mtime -59")).ok(), "");
        assert_eq!(coders_cleanup(path).unwrap(), 10);
        project(&index.to_string());
        sh(format!("export TF_PLUGIN_CACHE_DIR={path}; {}", init_and_plan(terraform(), &index.to_string()))).ok();
    }

    // Nor does it fail when packages are withdrawn under it.
    let done = AtomicBool::new(false);
    let errors: Vec<io::Error> = std::thread::scope(|scope| {
        let churn = scope.spawn(|| {
            let run =
                sh("for round in $(seq 20); do providerfs remove acme/other && providerfs rollback || exit; done");
            done.store(true, Ordering::Relaxed);
            run
        });
        let errors = paths
            .iter()
            .cycle()
            .take_while(|_| !done.load(Ordering::Relaxed))
            .filter_map(|path| coders_cleanup(path).err())
            .collect();
        churn.join().unwrap().ok();
        errors
    });
    assert!(errors.is_empty() && published().len() == 10, "{errors:?}");
}

fn control_coders_cleanup_fails_on_an_old_read_only_directory() {
    Package::small("demo", "1.0.0").unpack_into("cache");
    sh("find cache -exec touch -d '60 days ago' {} + && mount --bind -o ro cache cache").ok();
    assert_eq!(coders_cleanup("/tmp/cache").unwrap_err().raw_os_error(), Some(libc::EROFS));
}

/// Coder logs each line of standard error at the level ERROR.
fn a_good_coder_build_has_no_error_line() {
    let registry = Registry::public();
    let (package, _) = registry.everywhere("demo", "1.0.0");
    mount("");
    let values = read("source/mount-helpers/kubernetes/coder-values.yaml");
    let level =
        values.lines().find_map(|line| line.split_once("PROVIDERFS_LOG, value: ")).unwrap().1.trim_end_matches('}');
    let client = terraform();
    sh(format!("providerfs wrap wrappers --name {client} && mkdir provisioner-0 && ln -s /tmp/cache provisioner-0/tf"))
        .ok();
    project_of("p", &[&package]);
    let build = |level: &str, before: &str| {
        let variables =
            format!("PROVIDERFS_LOG={level} PATH=/tmp/wrappers:$PATH TF_PLUGIN_CACHE_DIR=/tmp/provisioner-0/tf");
        sh(format!("rm -rf p/.terraform; {before}; cd p && {variables} {client} init -no-color -input=false -json"))
    };
    let assert_quiet = |before: &str, usual_line: &str| {
        build("", before).says(&[usual_line]);
        assert_eq!(build(level, before).exits(0).err, "");
    };
    assert_quiet(&format!("rm -f p/{LOCK_FILE}; providerfs remove demo 2>/dev/null >&2"), "downloading");
    assert_quiet(&format!("rm p/{LOCK_FILE}"), "checked and locked");
    registry.put("/v1/providers/acme/demo/versions", Reply::status(503));
    assert_quiet("true", "is down");
    sh("providerfs block acme/demo --reason bad").ok();
    build(level, "true").fails(&["is blocked: bad"]);
}

fn the_mount_helper_translates_options() {
    need_fuse();
    let helper = |rest: &str| sh(format!("sh source/mount-helpers/mount.providerfs /tmp/other /tmp/cache {rest}"));
    for (options, cause) in [
        ("max_sise=5G", "\"max_sise\" is not a mount option"),
        ("max_size=big", "write a size"),
        ("noexec", "add the option exec"),
    ] {
        assert_has(&helper(&format!("-o {options}")).exits(2).err, &[cause]);
    }
    helper("-f -s -o ro,unknown").ok();
    assert_eq!(mounts(), 0);
    helper("-n -o rw,_netdev,x-systemd.automount,allow_install=7:8,max-size=1Ki").ok();
    assert_eq!(status()["options"], serde_json::json!(["--allow-other", "--allow-install=7,8", "--max-size=1024"]));
    assert_eq!(status()["store"], "/tmp/other");
}
