//! A working directory after its `init`: later, in another job, or somewhere else.

use super::{demo, provider_says};
use crate::support::*;

tests![
    a_saved_plan_outlives_its_store_and_its_home: MOUNTED_AND_ALONE,
    the_recipe_for_two_jobs_applies_the_plan: MOUNTED_AND_ALONE,
    terragrunts_units_outlive_a_collection: MOUNTED_AND_ALONE,
    other_bytes_are_never_restored: MOUNTED_AND_ALONE,
    a_copy_or_an_archive_of_a_working_directory_works: MOUNTED_AND_ALONE,
    a_bare_init_on_a_restored_mac_lock_passes_or_has_a_remedy: MOUNTED_AND_ALONE,
];

fn real_registry() -> Registry {
    let registry = Registry::public();
    registry.release_real(&[NULL, RANDOM]);
    registry
}

/// Runs `script` through the wrapper, with the default cache and store of this home.
fn in_home(home: &str, script: &str) -> Run {
    sh(format!(
        "mkdir -p {home}; export HOME=/tmp/{home}; unset PROVIDERFS_STORE TF_PLUGIN_CACHE_DIR; {}",
        wrapped(script)
    ))
}

fn delete_home(home: &str) {
    sh(format!("providerfs unmount {home}/.terraform.d/plugin-cache && rm -rf {home}")).ok();
}

fn a_saved_plan_outlives_its_store_and_its_home() {
    let registry = real_registry();
    for client in [terraform(), tofu()] {
        project(client);
        in_home("a", &format!("cd {client} && {client} init")).ok();
        for (loss, home) in [("gc", "a"), ("home", "a"), ("home", "b")] {
            in_home("a", &format!("cd {client} && rm -f *.tfstate && {client} plan -out=plan")).ok();
            match loss {
                "gc" => drop(in_home("a", "providerfs gc --max-size 0 --min-idle 0").ok()),
                _ => delete_home("a"),
            }
            let before = registry.downloads();
            let run = in_home(home, &format!("{client} -chdir={client} apply plan")).exits(0);
            assert!(has(&run.out, "2 added") && !has(&run.err, "restored"), "{}", run.err);
            assert_eq!(registry.downloads() - before, 2, "{client} {loss} {home}");
        }
        delete_home("b");
    }
}

/// The commands of one job of the workflow.
fn commands_of(job: &str) -> String {
    let workflow = read("source/mount-helpers/ci/github-plan-apply.yml");
    let lines = workflow.lines().skip_while(|line| *line != format!("  {job}:")).skip(1);
    let steps = lines.take_while(|line| line.starts_with("    "));
    steps.filter_map(|line| line.trim().strip_prefix("- run: ")).collect::<Vec<_>>().join(" && ")
}

fn the_recipe_for_two_jobs_applies_the_plan() {
    let _registry = real_registry();
    sh(format!("ln -s {} bin/terraform", terraform())).ok();
    project("repo");
    commit("repo");
    let run = |job: &str, download: &str| {
        let start = format!("mkdir {job} && git clone -q repo {job}/work && cd {job}/work && {download}");
        sh(format!(
            "export HOME=/tmp/{job}; unset PROVIDERFS_STORE TF_PLUGIN_CACHE_DIR; {start} && {}",
            commands_of(job)
        ))
        .ok()
    };
    run("plan", "true");
    sh("mv plan/work/plan.tar .").ok();
    delete_home("plan");
    assert_has(&run("apply", "mv /tmp/plan.tar ."), &["2 added"]);
}

fn terragrunts_units_outlive_a_collection() {
    let registry = real_registry();
    projects("repo", 2).iter().for_each(|directory| write(format!("{directory}/terragrunt.hcl"), ""));
    let terragrunt = format!("{} run --all --non-interactive --tf-path {}", tool("terragrunt-1.0.6"), terraform());
    for downloads in [2, 4] {
        let output = sh(wrapped(&format!("cd repo && {terragrunt} -- plan"))).ok();
        assert_eq!((output.matches("2 to add").count(), registry.downloads()), (2, downloads));
        sh("providerfs gc --max-size 0 --min-idle 0").ok();
        assert_eq!(published(), [""; 0]);
    }
}

fn other_bytes_are_never_restored() {
    let (registry, package, _) = demo();
    let output = wrapped(&format!("cd p && {} output", terraform()));
    sh(wrapped(&init(terraform(), "p"))).ok();
    // The store has other bytes under the name, and then so has the registry.
    let other = Package::new("demo", "1.0.0", "#!/bin/sh\necho other\n");
    sh(format!("providerfs import --replace {}", other.pack_into("zips"))).ok();
    sh(&output).ok();
    assert_eq!(provider_says("p"), "demo 1.0.0");
    sh(format!("providerfs remove demo && rm -rf p/.terraform && {}", wrapped(&init(terraform(), "p")))).ok();
    sh("providerfs remove demo").ok();
    registry.release(&registry.own(other));
    sh(&output).fails(&[&package.selector(), "cannot be restored", "Required plugins are not installed"]);
}

/// Root ignores modes, so this is another user.
fn a_copy_or_an_archive_of_a_working_directory_works() {
    need_root();
    let _registry = real_registry();
    if harness::mode() != harness::Mode::Alone {
        mount("--allow-install any");
    }
    project("1001/p");
    sh("chown -R 1001 1001").ok();
    let run =
        |script: &str| sh(as_user(1001, &format!("export HOME=/tmp/1001; unset PROVIDERFS_STORE; cd; {script}"))).ok();
    let client = terraform();
    run(&wrapped(&init(client, "p")));
    for copy in
        ["cp -a p q", "cp -rL p q", "mkdir q && tar -C p -c . | tar -C q -x", "mkdir q && tar -C p -ch . | tar -C q -x"]
    {
        run(&format!("{copy} && cd q && {client} plan"));
        run(&wrapped(&format!("cd q && {client} init -upgrade && {client} plan")));
        run(&format!("rm -r q </dev/null && cd p && {client} validate"));
    }
    run(&format!("cp -rL p q && cd q && rm {LOCK_FILE} && {}", wrapped(&format!("{client} init && {client} plan"))));
}

fn a_bare_init_on_a_restored_mac_lock_passes_or_has_a_remedy() {
    let (_registry, ..) = demo();
    for client in [terraform(), tofu()] {
        sh("rm -rf p/.terraform*").ok();
        let lock = LockKind::Mac.make(client, "p").unwrap();
        sh(wrapped(&init(client, "p"))).ok();
        write(format!("p/{LOCK_FILE}"), lock);
        let bare = format!("unset TF_PLUGIN_CACHE_DIR; {}", init(client, "p"));
        let run = sh(&bare);
        if run.code != 0 {
            let page = read("source/docs/troubleshooting.md");
            let is_quoted = |row: &&str| {
                row.split('|').nth(1).unwrap().split('`').skip(1).step_by(2).any(|quote| has(&run.err, quote))
            };
            let mut rows = page.lines().filter(|line| line.starts_with('|')).filter(is_quoted);
            assert!(rows.any(|row| row.contains("delete `.terraform/providers`")), "{run:?}");
            sh(format!("rm -r p/.terraform/providers; {bare}")).ok();
        }
        assert_eq!(provider_says("p"), "demo 1.0.0");
    }
}
