//! Many real clients at once. Each storm has a control, which shows the fault on a plain directory.

use crate::support::*;

tests![
    no_lock_files_cold_then_warm: ALL,
    control_no_lock_files_fail_on_a_plain_directory: RACE,
    five_clients_with_and_without_lock_files: BOTH,
    terragrunt_run_all: ANY,
    unpacked_mirror: BOTH,
    control_an_unpacked_mirror_fails_on_a_plain_directory: RACE,
    tflint_installs_in_parallel_while_its_plugin_runs: BOTH,
    control_tflint_fails_on_a_plain_directory: ANY,
    a_provider_that_outlives_its_build_keeps_running: BOTH,
    control_a_running_provider_fails_init_on_a_plain_directory: ANY,
];

fn no_lock_files_cold_then_warm() {
    let _upstream = Upstream::mirror(&[NULL, RANDOM]);
    mount("");
    all_pass(storm(&projects("cold", storm_size())));
    all_pass(storm(&projects("warm", storm_size().min(15))));
    assert_eq!(published(), [NULL.path(), RANDOM.path()]);
    assert_eq!((generation(), counter("refusals"), counter("discarded")), (2, 0, 0));
    let one_copy = NULL.executable().metadata().unwrap().len() + RANDOM.executable().metadata().unwrap().len();
    wait_until("the store holds one copy", || (one_copy..one_copy + (1 << 20)).contains(&bytes_in("store")));
    println!("{} bytes in the store; {:.1} MiB resident at most", bytes_in("store"), peak_resident_mib());
    assert!(peak_resident_mib() < 64.0);
}

/// Whether some runs failed in one of these ways.
fn shows_fault(runs: &[Run], faults: &[&str]) -> bool {
    println!("{} of {} pass", runs.iter().filter(|run| run.code == 0).count(), runs.len());
    runs.iter().any(|run| run.code != 0 && faults.iter().any(|fault| has(&run.err, fault)))
}

fn assert_fault(runs: &[Run], faults: &[&str]) {
    assert!(shows_fault(runs, faults), "{runs:#?}");
}

fn control_no_lock_files_fail_on_a_plain_directory() {
    let _upstream = Upstream::mirror(&[NULL, RANDOM]);
    fs::create_dir("cache").unwrap();
    // A small storm may get through.
    assert_fault(
        &storm(&projects("cold", storm_size().max(16))),
        &["text file busy", "Required plugins are not installed"],
    );
}

fn five_clients_with_and_without_lock_files() {
    let _upstream = Upstream::mirror(&[NULL, RANDOM]);
    let mut scripts = Vec::new();
    for client in CLIENTS.map(tool) {
        project(client);
        sh(format!("unset TF_PLUGIN_CACHE_DIR; {}", init(client, client))).ok();
    }
    for round in 0..(storm_size() / CLIENTS.len()).clamp(2, 4) {
        for client in CLIENTS {
            let directory = format!("{round}/{client}");
            project(&directory);
            if round % 2 == 0 {
                fs::copy(format!("{client}/{LOCK_FILE}"), format!("{directory}/{LOCK_FILE}")).unwrap();
            }
            scripts.push(format!("{} && cmp {LOCK_FILE} /tmp/{client}/{LOCK_FILE}", init_and_plan(client, &directory)));
        }
    }
    mount("");
    all_pass(in_parallel(15, scripts));
    // Each host names packages of its own, but the same bytes are stored once.
    assert_eq!((published().len(), fs::read_dir("store/blobs").unwrap().count(), counter("refusals")), (4, 3, 0));
}

fn terragrunt_run_all() {
    let _upstream = Upstream::mirror(&[NULL, RANDOM]);
    mount("");
    for (client, published_by_now) in [(terraform(), 2), (tofu(), 4)] {
        projects(client, 8).iter().for_each(|unit| write(format!("{unit}/terragrunt.hcl"), ""));
        let terragrunt = tool("terragrunt-1.0.6");
        let run = sh(format!("cd {client} && TG_TF_PATH={client} {terragrunt} run --all --non-interactive -- plan"));
        assert_eq!(run.ok().matches("2 to add").count(), 8);
        assert_eq!(published().len(), published_by_now);
    }
}

fn use_unpacked_mirror() {
    sh(format!("mkdir mirror && cp -r {}/* {}/* mirror", NULL.mirror().display(), RANDOM.mirror().display())).ok();
    sh(format!("cp -r mirror/{HOST} mirror/registry.opentofu.org")).ok();
    install_from_directory("/tmp/mirror");
}

fn unpacked_mirror() {
    use_unpacked_mirror();
    let before = tree("mirror");
    mount("");
    let clients = CLIENTS.map(tool);
    let directories = projects("p", storm_size().min(30));
    all_pass(in_parallel(15, directories.iter().zip(clients.iter().cycle()).map(|(d, c)| init_and_plan(c, d))));
    assert_eq!((tree("cache"), tree("mirror")), (before.clone(), before));
}

fn control_an_unpacked_mirror_fails_on_a_plain_directory() {
    use_unpacked_mirror();
    fs::create_dir("cache").unwrap();
    // The window is short, so it can take more than one storm to hit it.
    let mut storms = (0..20).map(|round| storm(&projects(&round.to_string(), 30)));
    assert!(storms.any(|runs| shows_fault(&runs, &["/tmp/cache", ".terraform/"])));
}

/// `--init` in a project of its own, and then a run of the plugin.
/// Fifteen find the plugin missing, but their downloads arrive only once another TFLint is running it.
fn tflint_storm_beside_a_running_plugin() -> Vec<Run> {
    let upstream = Upstream::start();
    let source = upstream.release_ruleset(program("ruleset"));
    upstream.put("/late.zip", upstream.get(RULESET_ZIP));
    upstream.put_first(RULESET_ZIP, vec![Reply::redirect(upstream.url("/late.zip")); 15]);
    upstream.hold_zips(true);
    let late: Vec<_> = (0..15).map(|index| background(lint(&source, &format!("late/{index}")))).collect();
    wait_until("all are downloading", || upstream.downloads() == 15);
    write("early/pause", "");
    let early = background(lint(&source, "early"));
    wait_until("the plugin runs", || !processes("tflint-ruleset").is_empty());
    upstream.hold_zips(false);
    let runs = late.into_iter().map(Background::wait).collect();
    fs::remove_file("early/pause").unwrap();
    early.wait().ok();
    runs
}

fn tflint_installs_in_parallel_while_its_plugin_runs() {
    mount("");
    let source = Upstream::start().release_ruleset(program("ruleset"));
    let all_at_once = in_parallel(15, (0..15).map(|index| lint(&source, &index.to_string())));
    for runs in [all_at_once, tflint_storm_beside_a_running_plugin()] {
        assert!(runs.iter().all(|run| run.code != 0 || has(&run.out, "+ ruleset.terraform")), "{runs:#?}");
        all_pass(runs);
    }
    assert_eq!((published().len(), generation(), counter("refusals")), (2, 2, 0));
    assert!(published().iter().all(|path| fs::read(format!("cache/{path}")).unwrap() == program("ruleset")));
}

fn control_tflint_fails_on_a_plain_directory() {
    fs::create_dir("cache").unwrap();
    assert_fault(&tflint_storm_beside_a_running_plugin(), &["text file busy"]);
}

fn a_provider_that_outlives_its_build_keeps_running() {
    let _upstream = Upstream::mirror(&[NULL, RANDOM]);
    mount("");
    let provider = orphaned_provider("first");
    let count = storm_size().min(20);
    all_pass(in_parallel(4, projects("p", count).iter().map(|directory| init(terraform(), directory))));
    assert!(is_alive(provider));
    assert_eq!(counter("rewrites"), 2 * count as u64);
    assert_eq!(list()[0]["open"], true);
    sh(format!("cmp /proc/{provider}/exe {}", NULL.executable().display())).ok();
}

fn control_a_running_provider_fails_init_on_a_plain_directory() {
    let _upstream = Upstream::mirror(&[NULL, RANDOM]);
    fs::create_dir("cache").unwrap();
    orphaned_provider("first");
    project("second");
    sh(init(terraform(), "second")).fails(&["text file busy"]);
}
