//! Many kills, many lookups and a long time. Variables set how many; `docs/reliability.md` has the full sizes.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use crate::support::harness::setting;
use crate::support::*;

tests![
    kills_at_random_moments_lose_and_leak_nothing: BOTH,
    control_a_killed_installer_leaves_part_of_a_package_on_a_plain_directory: RACE,
    lookups_leave_no_growth: ANY,
    a_soak_of_real_clients_leaves_no_growth: BOTH,
];

/// All versions have the same bytes but for one small file.
fn version(name: &str, number: usize) -> Package {
    static BODY: std::sync::LazyLock<Vec<u8>> = std::sync::LazyLock::new(|| noise(1, 200_000));
    Package::new(name, &format!("{number}.0.0"), BODY.clone()).with("version", 0o644, number.to_string())
}

/// A random pause that finds the length at which about half of the victims have not finished.
struct Fuse(fastrand::Rng, u64);

impl Fuse {
    fn burn(&mut self) {
        thread::sleep(Duration::from_micros(self.0.u64(..self.1)));
    }

    fn learn(&mut self, was_in_time: bool) {
        self.1 = if was_in_time { self.1 + self.1 / 16 } else { self.1 - self.1 / 6 }.max(1000);
    }
}

/// Returns whether the installer was still at work, and whether it had succeeded.
fn kill_an_installer(package: &Package, fuse: &mut Fuse) -> (bool, bool) {
    let from = Package { version: "0.0.0".into(), ..package.clone() }.unpack_into("/tmp/sources");
    let mut installer = Puppet::named("terraform");
    let calls = installer.send_install(package, &from);
    fuse.burn();
    let answers = installer.kill();
    let is_faultless = answers.iter().all(Result::is_ok);
    fuse.learn(is_faultless && answers.len() < calls);
    (is_faultless && answers.len() < calls, is_faultless && answers.len() == calls)
}

/// The packages of this name that can be seen, and are not whole.
fn partial_packages(name: &str, latest: usize) -> Vec<usize> {
    let is_partial = |number: &usize| {
        let package = version(name, *number);
        let Ok(listing) = fs::read_dir(package.directory()) else { return false };
        let differs = |(name, _, bytes): &(String, u32, Vec<u8>)| {
            fs::read(format!("{}/{name}", package.directory())).is_ok_and(|found| found != *bytes)
        };
        listing.count() != 3 || package.entries.iter().any(differs)
    };
    (latest.saturating_sub(3)..=latest).filter(is_partial).collect()
}

fn kills_at_random_moments_lose_and_leak_nothing() {
    version("kept", 1).import();
    mount("");
    let kills = [(); 3].map(|()| AtomicUsize::new(0));
    let (latest, confirmed) = (AtomicUsize::new(1), Mutex::new(vec![version("kept", 1).path()]));
    let is_over = || {
        let counts = kills.each_ref().map(|count| count.load(Ordering::Relaxed));
        counts.iter().sum::<usize>() >= setting("KILLS", 100)
            && counts.iter().all(|count| *count > 5)
            && confirmed.lock().unwrap().len() > 5
    };
    let count = |kind: usize, hit: bool| kills[kind].fetch_add(hit.into(), Ordering::Relaxed);
    let installers = || {
        let mut fuse = Fuse(fastrand::Rng::with_seed(1), 20_000);
        while !is_over() {
            let package = version("installed", latest.fetch_add(1, Ordering::Relaxed) + 1);
            let (hit, passed) = kill_an_installer(&package, &mut fuse);
            count(0, hit);
            confirmed.lock().unwrap().extend(passed.then(|| package.path()));
        }
    };
    let commands = || {
        let mut fuse = Fuse(fastrand::Rng::with_seed(2), 20_000);
        for number in (1..).take_while(|_| !is_over()) {
            let package = version(["imported", "removed"][number / 4 % 2], number);
            let arguments = match number % 4 {
                0 | 1 => format!("import {}", package.pack_into("zips")),
                2 => "remove acme/removed".to_owned(),
                _ => "gc --keep-generations 3".to_owned(),
            };
            let command = background(format!("exec providerfs {arguments}"));
            fuse.burn();
            signal(command.pid(), Signal::SIGKILL);
            let code = command.wait().code;
            fuse.learn(code == 137);
            count(1, code == 137);
            confirmed.lock().unwrap().extend((code == 0 && number % 8 < 2).then(|| package.path()));
        }
    };
    let servers = || {
        let mut random = fastrand::Rng::with_seed(3);
        // Every eighth lives for over a second, or this would be a crash loop.
        for round in (1..).take_while(|_| !is_over()) {
            thread::sleep(Duration::from_millis(if round % 8 == 0 { 1100 } else { random.u64(..200) }));
            kill_server();
            count(2, true);
        }
    };
    thread::scope(|scope| {
        let workers = [scope.spawn(installers), scope.spawn(commands), scope.spawn(servers)];
        while !workers.iter().all(|worker| worker.is_finished()) {
            assert_eq!(partial_packages("installed", latest.load(Ordering::Relaxed)), [0; 0]);
        }
    });
    let (confirmed, now) = (confirmed.into_inner().unwrap(), published());
    println!("kills of installers, commands and servers: {kills:?}; {} packages were confirmed", confirmed.len());
    assert!(confirmed.iter().all(|path| now.contains(path)));
    // The last command may have died before it told the mount.
    wait_until("the mount has caught up", || status()["generation"] == generation());
    assert_eq!(sh("find cache -mindepth 6 -type f | wc -l").ok(), (3 * now.len()).to_string());
    wait_until("the mount has let go of staging", || status()["installs"].as_array().unwrap().is_empty());
    unmount();
    assert_nothing_leaks();
}

fn control_a_killed_installer_leaves_part_of_a_package_on_a_plain_directory() {
    let mut fuse = Fuse(fastrand::Rng::with_seed(1), 5000);
    assert!((1..500).any(|number| kill_an_installer(&version("demo", number), &mut fuse).0
        && !partial_packages("demo", number).is_empty()));
}

/// The server's own memory in KiB, its descriptors and its inodes, once it has let go of what it can.
fn footprint(most_descriptors: usize) -> [usize; 3] {
    let pid = server_pid();
    let descriptors = || fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count();
    wait_until("the descriptors are given back", || descriptors() <= most_descriptors);
    let memory = process_field(pid, "RssAnon").unwrap().trim_end_matches(" kB").parse().unwrap();
    [memory, descriptors(), status()["inodes"].as_u64().unwrap() as usize]
}

#[track_caller]
fn assert_flat(early: [usize; 3], late: [usize; 3]) {
    println!("KiB, descriptors and inodes: {early:?} early, {late:?} at the end");
    assert!(late[0] <= early[0] + 2048 && late[1] <= early[1] + 2 && late[2] <= early[2] + 30);
}

fn lookups_leave_no_growth() {
    let package = Package::small("demo", "1.0.0").import();
    mount("");
    let idle = footprint(usize::MAX)[1];
    let look = |count: usize| {
        for index in 0..count / 2 {
            assert!(
                fs::exists(package.executable()).unwrap()
                    && !fs::exists(format!("{}/{index}", package.directory())).unwrap()
            );
        }
        footprint(idle + 2)
    };
    assert_flat(look(5000), look(setting("LOOKUPS", 50_000)));
}

fn a_soak_of_real_clients_leaves_no_growth() {
    let _upstream = Upstream::mirror(&[NULL, RANDOM]);
    (0..8).for_each(|number| drop(version("other", number + 1).pack_into("zips")));
    mount("");
    let idle = footprint(usize::MAX)[1];
    for client in CLIENTS.map(tool) {
        project(client);
        sh(init(client, client)).ok();
    }
    let (runs, loops) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let soak = |seconds: usize| {
        let (end, failed) = (Instant::now() + Duration::from_secs(seconds as u64), AtomicBool::new(false));
        let repeat = |script: &dyn Fn() -> String| {
            while Instant::now() < end && !failed.load(Ordering::Relaxed) {
                let run = sh(script());
                failed.fetch_or(run.code != 0, Ordering::Relaxed);
                run.ok();
            }
        };
        let client = || {
            let index = runs.fetch_add(1, Ordering::Relaxed);
            let (client, directory) = (CLIENTS[index % 5], format!("/tmp/p/{index}"));
            project(&directory);
            let lock = if index % 2 == 0 { format!("cp {client}/{LOCK_FILE} {directory}") } else { "true".to_owned() };
            let apply =
                format!("{client} init && {client} apply -auto-approve && grep -q null_resource terraform.tfstate");
            format!("{lock} && cd {directory} && {apply} && rm -r {directory}")
        };
        let churn = || {
            loops.fetch_add(1, Ordering::Relaxed);
            let gc = format!("providerfs gc --max-size 0 --min-idle 0 --keep-lock {} {}", CLIENTS[0], CLIENTS[3]);
            format!("providerfs import zips && providerfs remove other@3 && providerfs rollback && {gc} && sleep 0.2")
        };
        thread::scope(|scope| {
            (0..3).for_each(|_| drop(scope.spawn(|| repeat(&client))));
            repeat(&churn);
        });
        // Both samples are taken with these packages' directories cached, which the clients do only by chance.
        sh("providerfs import zips").ok();
        (1..=8).for_each(|number| Puppet::named("terraform").scan(&version("other", number)));
        footprint(idle + 2)
    };
    let seconds = setting("SOAK_SECONDS", 12);
    let (early, late) = (soak(seconds / 4), soak(seconds - seconds / 4));
    println!("{runs:?} runs of init and apply, beside {loops:?} loops of import, remove, rollback and gc");
    assert_flat(early, late);
    assert_eq!((&status()["restarts"], counter("refusals")), (&0.into(), 0));
}
