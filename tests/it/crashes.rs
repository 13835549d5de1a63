//! Every change to the store, cut short at each of its steps. And the order of its syncs, which a
//! kill cannot test.

use std::collections::HashSet;
use std::os::unix::fs::FileExt;

use crate::support::harness::need_program;
use crate::support::*;

tests![
    install_at_every_step: ANY,
    import_at_every_step: ANY,
    fetch_at_every_step: ANY,
    remove_at_every_step: ANY,
    rollback_at_every_step: ANY,
    gc_at_every_step: ANY,
    nothing_is_named_before_it_is_durable: ANY,
];

const PRELOAD: &str = "LD_PRELOAD=/tmp/faults.so providerfs";

fn new() -> Package {
    Package::small("new", "1.0.0").with("docs/a", 0o644, "a")
}

/// A store in memory with two packages and some history, and a copy of it in `before`.
fn prepare() {
    for name in ["a", "b", "c"] {
        Package::small(name, "1.0.0").import();
    }
    new().pack_into("zips");
    sh("providerfs remove acme/c && mv store before").ok();
    small_store("64m");
}

/// `change` calls its argument when its steps begin, and returns whether it claimed success.
fn at_every_step(survives_kills: bool, change: impl Fn(&dyn Fn()) -> bool) {
    let control = preload_faults();
    prepare();
    let arm =
        |step: i32, errno: i32| control.write_all_at([0, step, errno].map(i32::to_ne_bytes).as_flattened(), 0).unwrap();
    let attempt = |step, errno| {
        arm(0, 0);
        sh("rm -rf store/* && cp -a before/* store").ok();
        let passed = change(&|| arm(step, errno));
        (passed, i32::from_ne_bytes(fs::read("fault").unwrap()[..4].try_into().unwrap()))
    };
    sh("cp -a before/* store").ok();
    let old = published();
    let (passed, steps) = attempt(i32::MAX, 0);
    let new = published();
    assert!(passed && old != new && steps > 10);
    let mut endings = HashSet::new();
    for (step, errno) in (1..=steps).flat_map(|step| [0, libc::ENOSPC, libc::EIO].map(|errno| (step, errno))) {
        eprintln!("step {step}, error {errno}");
        let (passed, now) = (attempt(step, errno).0, published());
        assert!(now == new || (now == old && !passed), "{now:?}");
        assert!(passed || errno != 0 || !survives_kills, "a kill has failed it");
        assert_nothing_leaks();
        endings.insert((errno, now == new));
    }
    println!("{steps} steps, each with a kill, ENOSPC and EIO");
    endings.extend(survives_kills.then_some((0, false)));
    assert_eq!(endings.len(), 6, "each fault must have come both before and after the swap");
}

fn command_at_every_step(arguments: &str) {
    at_every_step(false, |arm| {
        arm();
        let run = sh(format!("exec env {PRELOAD} {arguments}"));
        assert!(matches!(run.code, 0 | 137) || (run.code == 1 && run.err.contains("error: ")), "{run:?}");
        run.code == 0
    });
}

fn install_at_every_step() {
    need_fuse();
    // From Linux 6.9 the next server gets the request again, and finishes the install.
    at_every_step(harness::kernel() >= (6, 9), |arm| {
        sh(format!("{PRELOAD} mount")).ok();
        let mut installer = Puppet::named("terraform");
        arm();
        let passed = installer.install(&new()).is_ok();
        drop(installer);
        sh("providerfs unmount").ok();
        wait_until("the daemons have ended", || processes("providerfs").is_empty());
        passed
    });
}

fn import_at_every_step() {
    command_at_every_step("import zips");
}

fn fetch_at_every_step() {
    Upstream::mirror(&[]).add(&new());
    command_at_every_step("fetch acme/new");
}

fn remove_at_every_step() {
    command_at_every_step("remove acme/a acme/b");
}

fn rollback_at_every_step() {
    command_at_every_step("rollback");
}

fn gc_at_every_step() {
    command_at_every_step("gc --max-size 0 --min-idle 0 --keep-generations 2");
}

/// Replays a trace against a disk that keeps only what has been synced. Returns the first step at which
/// a power cut could leave a name that leads to nothing, or at the end lose the change.
fn first_hazard(trace: &[&str]) -> Option<String> {
    let (mut unsynced_files, mut unsynced_directories) = (HashSet::new(), HashSet::new());
    for line in trace {
        let quoted: Vec<&str> = line.split('"').skip(1).step_by(2).collect();
        let described = line.split(['<', '>']).nth(1).unwrap_or_default();
        let call = line.split('(').next().unwrap().rsplit(' ').next().unwrap();
        let is_hazard = match call {
            "write" | "pwrite64" => {
                unsynced_files.insert(described);
                false
            }
            "fsync" => {
                unsynced_files.remove(described);
                unsynced_directories.remove(described);
                false
            }
            "linkat" => unsynced_files.contains(quoted[0]),
            "rename" | "renameat" | "renameat2" if !quoted[1].contains("/mounts/") => {
                let is_early = unsynced_files.contains(quoted[0])
                    || (quoted[1].ends_with("/current") && !unsynced_directories.is_empty());
                unsynced_directories.insert(quoted[1].rsplit_once('/').unwrap().0);
                is_early
            }
            "unlink" | "unlinkat" => {
                ["/blobs/", "/generations/"].iter().any(|part| quoted[0].contains(part))
                    && !unsynced_directories.is_empty()
            }
            _ => false,
        };
        if is_hazard {
            return Some(line.to_string());
        }
    }
    unsynced_directories.iter().next().map(|directory| format!("{directory} is never synced"))
}

fn nothing_is_named_before_it_is_durable() {
    need_program("strace", "strace");
    need_fuse();
    prepare();
    Upstream::mirror(&[]).add(&new());
    project_of("p", &[&new()]);
    let strace = "strace -f -y -s 0 -o trace -e trace=write,pwrite64,fsync,/^link,/^rename,/^unlink providerfs";
    for arguments in [
        "import zips",
        "fetch acme/new",
        "remove acme/a",
        "rollback",
        "gc --max-size 0 --min-idle 0 --keep-generations 2",
        "mount --foreground",
    ] {
        sh("rm -rf store/* && cp -a before/* store").ok();
        let traced = background(format!("{strace} {arguments}"));
        if arguments.starts_with("mount") {
            wait_until("it serves", || sh("providerfs status").code == 0);
            sh(init(terraform(), "p")).ok();
            unmount();
        }
        traced.wait().ok();
        let text = read("trace");
        let trace: Vec<&str> = text.lines().filter(|line| line.contains("/tmp/store")).collect();
        assert_eq!(first_hazard(&trace), None, "{text}");

        // The control: the check notices the loss of any one sync.
        let syncs: Vec<usize> = (0..trace.len()).filter(|index| trace[*index].contains(" fsync(")).collect();
        assert!(syncs.len() >= 4);
        for lost in syncs {
            assert_ne!(first_hazard(&[&trace[..lost], &trace[lost + 1..]].concat()), None, "{}\n{text}", trace[lost]);
        }
    }
}
