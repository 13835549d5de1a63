//! `generations`, `diff`, `rollback` and `pin`.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;

use crate::support::*;

tests![
    generations_say_when_by_whom_and_why: ANY,
    a_rollback_is_a_new_generation: BOTH,
    a_rollback_to_what_is_gone_says_so: ANY,
    a_pin_holds_against_remove_and_rollback: ANY,
    withdrawing_what_was_used_warns: ANY,
    a_client_that_scanned_before_a_removal_installs_again: ANY,
    a_storm_passes_while_the_store_churns: BOTH,
    control_a_storm_fails_while_a_plain_directory_churns: RACE,
];

fn generations_say_when_by_whom_and_why() {
    sh("providerfs generations").says(&["no generations"]);
    Package::small("a", "1.0.0").import();
    mount("");
    Puppet::named("tofu").install(&Package::small("b", "1.0.0")).unwrap();
    sh(format!("providerfs import --replace {}", Package::new("b", "1.0.0", "other").pack_into("new"))).ok();
    sh("providerfs remove acme/a").ok();
    let all = sh("providerfs generations --json").json();
    assert_eq!(
        [&all[0]["number"], &all[0]["reason"], &all[2]["program"]],
        [&4.into(), &"remove acme/a".into(), &serde_json::json!("tofu")]
    );
    assert_eq!(all[0]["removed"][0], Package::small("a", "1.0.0").path());
    let table = sh("providerfs generations -n 3").ok();
    assert_eq!(table.lines().count(), 4);
    assert_has(&table, &[" +0 -1 root providerfs remove acme/a", "tofu install registry.terraform.io/acme/b@1.0.0"]);
    assert_has(
        &sh("providerfs diff 2").ok(),
        &["removed registry.terraform.io/acme/a@1.0.0", "replaced registry.terraform.io/acme/b"],
    );
    assert_eq!(sh("providerfs diff 4 0 --json").json()[0]["change"], "removed");
    sh("providerfs diff 1 1").says(&["the same packages"]);
    sh("providerfs diff 1 9").fails(&["no generation 9"]);
}

fn a_rollback_is_a_new_generation() {
    sh("providerfs rollback").fails(&["no change to undo"]);
    mount("");
    let mut trees = vec![tree("cache")];
    for package in [Package::small("a", "1.0.0"), Package::small("b", "1.0.0"), Package::new("a", "1.0.0", "other")] {
        sh(format!("providerfs import --replace {}", package.pack_into("zips"))).ok();
        trees.push(tree("cache"));
    }
    for (argument, expected, number) in [("", 2, 4), ("", 3, 5), ("1", 1, 6), ("1", 1, 6), ("0", 0, 7), ("3", 3, 8)] {
        sh(format!("providerfs rollback {argument}")).ok();
        assert_eq!((tree("cache"), generation()), (trees[expected].clone(), number));
    }
}

fn a_rollback_to_what_is_gone_says_so() {
    let [collected, damaged, _] = ["a", "b", "c"].map(|name| Package::small(name, "1.0.0").import());
    sh("providerfs remove acme/a && providerfs gc --max-size 0 && providerfs remove acme/b").ok();
    sh("providerfs rollback 3").fails(&["generation 3 needs", &collected.selector(), "nothing was changed"]);
    damage(&damaged.entries[1].2);
    sh("providerfs rollback").fails(&[&damaged.selector(), "damaged"]);
    sh("providerfs gc --keep-generations 2").says(&["3 old generations"]);
    sh("providerfs rollback 2").fails(&["generation 2 has been collected"]);
    assert_eq!((generation(), published().len(), sh("providerfs generations").ok().lines().count()), (5, 1, 3));
}

fn a_pin_holds_against_remove_and_rollback() {
    Package::small("a", "1.0.0").import();
    sh(format!("providerfs import --replace {}", Package::new("a", "1.0.0", "other").pack_into("new"))).ok();
    sh("providerfs pin acme/missing").fails(&["nothing was pinned"]);
    sh("providerfs pin acme/a").says(&["pinned"]);
    assert!(list()[0]["pinned"] == true && sh("providerfs list").ok().contains("pinned"));
    for command in ["remove acme/a", "rollback", "rollback 0"] {
        sh(format!("providerfs {command}")).fails(&["is pinned", "providerfs unpin"]);
    }
    sh("providerfs unpin a@1 && providerfs unpin a && providerfs remove acme/a").ok();
}

fn withdrawing_what_was_used_warns() {
    let [used, _] = ["used", "idle"].map(|name| Package::small(name, "1.0.0").import());
    mount("");
    sh(used.executable()).ok();
    assert!(!sh("providerfs remove acme/idle").exits(0).err.contains("warning"));
    sh("providerfs remove acme/used").says(&["warning", "need a new `init`"]);
    sh("providerfs rollback && providerfs rollback").says(&["restored", "need a new `init`"]);
}

fn a_client_that_scanned_before_a_removal_installs_again() {
    let upstream = Upstream::mirror(&[]);
    let [first, second] = ["first", "second"].map(|name| Package::small(name, "1.0.0"));
    upstream.add(&first);
    upstream.add(&second);
    mount("");
    project_of("p", &[&first, &second]);
    sh(init(terraform(), "p")).ok();
    // Held up in its first download, a client has scanned the cache and not yet opened the rest.
    for round in 0..6 {
        sh("rm -r p/.terraform && providerfs remove acme/first").ok();
        upstream.hold_zips(true);
        let (before, client) = (upstream.downloads(), background(init(terraform(), "p")));
        wait_until("it downloads", || upstream.downloads() > before);
        let is_linked = fs::exists(format!("p/.terraform/providers/{}", second.path())).unwrap();
        if !is_linked {
            sh(format!(
                "providerfs remove acme/second; {}",
                if round % 2 == 0 { "providerfs gc --max-size 0" } else { "" }
            ))
            .ok();
        }
        upstream.hold_zips(false);
        client.wait().ok();
        assert_eq!(published(), [first.path(), second.path()]);
    }
}

/// Runs storms while `churn` loops, until `suffices` says so of the runs and the number of loops. Returns both.
fn storms_beside(churn: impl Fn() + Sync, suffices: impl Fn(&[Run], usize) -> bool) -> (Vec<Run>, usize) {
    project("model");
    sh(init(terraform(), "model")).ok();
    let (done, loops, mut runs) = (AtomicBool::new(false), AtomicUsize::new(0), Vec::new());
    thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                churn();
                loops.fetch_add(1, Ordering::Relaxed);
            }
        });
        for round in 0..15 {
            let directories = projects(&round.to_string(), storm_size());
            // Two in three have a lock file, and the rest rewrite what the others run.
            let locked = directories.iter().enumerate().filter(|(index, _)| index % 3 > 0 || mounts() == 0);
            locked.for_each(|(_, one)| write(format!("{one}/{LOCK_FILE}"), read(format!("model/{LOCK_FILE}"))));
            runs.extend(storm(&directories));
            if suffices(&runs, loops.load(Ordering::Relaxed)) {
                break;
            }
        }
        done.store(true, Ordering::Relaxed);
    });
    (runs, loops.into_inner())
}

fn others() -> impl Iterator<Item = Package> {
    (0..40).map(|index| Package::small(&format!("other{}", index % 8), &format!("{index}.0.0")))
}

fn a_storm_passes_while_the_store_churns() {
    let _upstream = Upstream::mirror(&[NULL, RANDOM]);
    others().for_each(|package| drop(package.pack_into("zips")));
    mount("");
    let churn = || {
        sh("providerfs import zips && providerfs remove acme/other1 acme/other2 && providerfs rollback").ok();
        sh("providerfs gc --max-size 0 --min-idle 0 --keep-lock model --keep-generations 3").says(&["acme/other7"]);
    };
    let (runs, loops) = storms_beside(churn, |_, loops| loops >= 3);
    println!("beside {loops} loops of import, remove, rollback and gc");
    all_pass(runs);
    assert!(loops >= 3);
    assert_eq!((published(), counter("refusals")), (vec![NULL.path(), RANDOM.path()], 0));
}

fn control_a_storm_fails_while_a_plain_directory_churns() {
    let _upstream = Upstream::mirror(&[NULL, RANDOM]);
    others().for_each(|package| drop(package.unpack_into("others")));
    fs::create_dir("cache").unwrap();
    let churn = || drop(sh(format!("cp -r others/* cache && rm -r cache/{HOST}/acme")).ok());
    let (runs, _) = storms_beside(churn, |runs, _| runs.iter().any(|run| run.code != 0));
    println!("{} of {} pass", runs.iter().filter(|run| run.code == 0).count(), runs.len());
    assert!(runs.iter().any(|run| run.code != 0));
}
