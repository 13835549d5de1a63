//! Kills, an outage and a full disk.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Instant;

use super::{alone, copy_of, demo, link_of};
use crate::support::*;

tests![
    wrappers_are_killed_beside_gc_and_no_other_run_fails: ANY,
    a_locked_project_passes_with_the_registry_down: ANY,
    a_disk_with_no_room_for_the_copy_leaves_it_in_the_working_directory: ANY,
];

/// Each of two workers kills an `init` at a random moment, and then has that project planned. The collection
/// spares nothing that is not held, so the provider is downloaded and copied again and again.
fn wrappers_are_killed_beside_gc_and_no_other_run_fails() {
    let registry = Registry::public();
    registry.release_real(&[NULL]);
    let configuration = "resource \"null_resource\" \"a\" {}\n";
    write("model/main.tf", configuration);
    let locks = LOCK_KINDS.map(|kind| kind.make(terraform(), "model"));
    let start = Instant::now();
    sh(alone(&init(terraform(), "model"))).ok();
    let span = start.elapsed();
    let true_lines: String = locks.iter().flatten().cloned().collect();

    let (wanted, kills, survivors) = (harness::size("WRAPPER_KILLS", 8, 200), AtomicUsize::new(0), AtomicUsize::new(0));
    let work = |worker: u64| {
        let (mut random, directory) = (fastrand::Rng::with_seed(worker), format!("p{worker}"));
        while kills.load(SeqCst) < wanted {
            sh(format!("rm -rf {directory}")).ok();
            write(format!("{directory}/main.tf"), configuration);
            random.choice(&locks).unwrap().iter().for_each(|text| write(format!("{directory}/{LOCK_FILE}"), text));
            for _ in 0..4 {
                let victim = background(alone(&init(terraform(), &directory)));
                thread::sleep(span.mul_f64(random.f64()));
                signal(victim.pid(), Signal::SIGKILL);
                let run = victim.wait();
                if run.code == 137 { &kills } else { &survivors }.fetch_add(1, SeqCst);
                assert!(matches!(run.code, 0 | 137), "{run:?}");
            }
            sh(alone(&init_and_plan(terraform(), &directory))).ok();
            survivors.fetch_add(1, SeqCst);
            let lock = read(format!("{directory}/{LOCK_FILE}"));
            assert!(lock.lines().all(|line| true_lines.contains(line)) && lock.matches("zh:").count() == 3, "{lock}");
            let left =
                sh(format!("cd {directory} && find . -name '.[lp]*' -o -name '.terraform.*' ! -name {LOCK_FILE}"));
            assert_eq!(left.ok(), "");
        }
    };
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        let collector = scope.spawn(|| {
            while !is_done.load(SeqCst) {
                sh("providerfs gc --max-size 0 --min-idle 0s && providerfs verify").ok();
            }
        });
        let workers = [1, 2].map(|worker| scope.spawn(move || work(worker))).map(|worker| worker.join());
        is_done.store(true, SeqCst);
        assert!(collector.join().is_ok() && workers.iter().all(Result::is_ok));
    });
    println!(
        "{kills:?} killed, {survivors:?} passed, {} downloads, {} generations",
        registry.downloads(),
        generation()
    );
    sh(alone(&init_and_plan(terraform(), "model"))).ok();
    assert_nothing_leaks();
    assert_eq!(bytes_in("store/copies"), bytes_in("store/blobs"));
    sh("providerfs gc --max-size 0 --min-idle 0s").ok();
    assert_eq!(sh("find store/blobs store/copies store/staging -mindepth 1").ok(), "");
}

fn a_locked_project_passes_with_the_registry_down() {
    let (registry, package) = demo();
    let discovery = "/.well-known/terraform.json";
    let up = registry.get(discovery);
    for client in [terraform(), tofu()] {
        registry.put(discovery, up.clone());
        sh(format!("rm -rf p/.terraform*; {}", alone(&init(client, "p")))).ok();
        registry.put(discovery, Reply::status(503));
        sh(format!("rm -r p/.terraform; {}", alone(&init(client, "p")))).says(&["source is down"]);
        assert_eq!(
            (sh("ls -A p/.terraform").ok().as_str(), link_of("p", &package)),
            ("providers", Some(copy_of(&package)))
        );
    }
}

fn a_disk_with_no_room_for_the_copy_leaves_it_in_the_working_directory() {
    small_store("3m");
    let registry = Registry::public();
    let package = registry.own(Package::new("large", "1.0.0", noise(1, 2 << 20))).import();
    registry.release(&package);
    project_of("p", &[&package]);
    LockKind::Full.make(terraform(), "p");
    sh(alone(&init(terraform(), "p"))).says(&["leaving", "disk is full"]);
    assert_eq!(tree(&format!("p/.terraform/providers/{}", package.path())), tree(&package.unpack_into("expected")));
    assert_eq!((bytes_in("store/copies"), link_of("p", &package)), (0, None));
    assert_nothing_leaks();
}
