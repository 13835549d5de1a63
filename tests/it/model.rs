//! Random interleavings of installers, scans, readers, kills and commands, against a model of the promises.
//!
//! The same seed gives the same steps. `src/fs/sim` has a finer model, and keeps each failure as a test.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::FileExt;

use crate::support::*;

tests![random_steps_keep_the_promises: BOTH];

const STEPS: usize = 250;

/// Which of two builds each package has.
type View = BTreeMap<usize, usize>;

fn package(name: usize, build: usize) -> Package {
    Package::new(&format!("p{name}"), "1.0.0", format!("build {build} of {name}")).with(
        "notes",
        0o644,
        format!("of {name}"),
    )
}

struct Installer {
    puppet: Puppet,
    name: usize,
    build: usize,
    step: usize,
    /// It has met other bytes under its name, or a kill of the server.
    may_fail: bool,
}

#[derive(Default)]
struct Model {
    view: View,
    history: BTreeMap<u64, View>,
    installers: Vec<Installer>,
    readers: Vec<(fs::File, usize, usize)>,
    has_collected: bool,
    kills: usize,
}

impl Model {
    /// Three files to write, then three to read back, of which the last publishes.
    fn advance(&mut self, index: usize) {
        let installer = &mut self.installers[index];
        let package = package(installer.name, installer.build);
        let (name, mode, bytes) = &package.entries[installer.step % 3];
        let path = format!("{}/{name}", package.directory());
        let outcome = match installer.step {
            0..3 => installer.puppet.extract(&path, *mode, bytes),
            _ => installer
                .puppet
                .call(&["hash", &path])
                .inspect(|hash| assert_eq!(*hash, sha256(bytes), "it read back other bytes")),
        };
        installer.step += 1;
        assert!(outcome.is_ok() || installer.may_fail, "an install failed for no reason: {outcome:?}");
        if outcome.is_ok() && installer.step == 6 {
            assert_eq!(
                *self.view.entry(installer.name).or_insert(installer.build),
                installer.build,
                "published bytes changed"
            );
        }
        if outcome.is_err() || installer.step == 6 {
            self.installers.remove(index);
        }
    }

    fn collect(&mut self) {
        let report = sh("providerfs gc --json --max-size 0 --min-idle 0").json();
        for taken in report["packages"].as_array().unwrap() {
            let name = taken["address"].as_str().unwrap().rsplit("/p").next().unwrap().parse().unwrap();
            let build = self.view.remove(&name).unwrap();
            assert!(!self.readers.iter().any(|reader| (reader.1, reader.2) == (name, build)), "gc took what is open");
        }
        self.has_collected = true;
    }

    fn roll_back(&mut self, number: u64) {
        let (run, target) = (sh(format!("providerfs rollback {number}")), self.history[&number].clone());
        if run.code == 0 {
            self.view = target;
        } else {
            run.fails(&["collected"]);
            assert!(self.has_collected, "history went without a collection");
        }
    }

    fn step(&mut self, random: &mut fastrand::Rng) {
        let (name, build) = (random.usize(..3), usize::from(random.u8(..4) == 0));
        let (action, installer) = (random.u8(..40), random.choice(0..self.installers.len()));
        eprintln!("action {action} on p{name}, build {build}, installer {installer:?}");
        if self.view.contains_key(&name) && random.bool() {
            Puppet::named("terraform").scan(&package(name, 0));
        }
        match (action, installer) {
            (0..20, Some(index)) => self.advance(index),
            (20, Some(index)) => drop(self.installers.remove(index)),
            (0..25, _) => {
                let mut puppet = Puppet::named("terraform");
                assert_eq!(
                    puppet.call(&["lstat", &package(name, 0).directory()]).is_ok(),
                    self.view.contains_key(&name)
                );
                self.installers.push(Installer { puppet, name, build, step: 0, may_fail: false });
            }
            (25..29, _) => match fs::File::open(package(name, 0).executable()) {
                Ok(file) => self.readers.push((file, name, self.view[&name])),
                Err(_) => assert!(!self.view.contains_key(&name)),
            },
            (29..32, _) => drop(random.choice(0..self.readers.len()).map(|index| self.readers.remove(index))),
            (32, _) => {
                assert_eq!(sh(format!("providerfs remove p{name}")).code == 0, self.view.remove(&name).is_some())
            }
            (33, _) => {
                sh(format!("providerfs import --replace {}", package(name, build).pack_into("zips"))).ok();
                self.view.insert(name, build);
            }
            (34..36, _) => self.roll_back(*random.choice(self.history.keys()).unwrap()),
            (36, _) => self.collect(),
            (37, _) => {
                self.kills += 1;
                if self.kills.is_multiple_of(8) {
                    // Or this would be a crash loop.
                    std::thread::sleep(std::time::Duration::from_millis(1100));
                }
                kill_server();
                self.installers.iter_mut().for_each(|installer| installer.may_fail |= installer.step > 0);
            }
            _ => assert!(
                fs::write(package(name, 0).executable(), "x").is_err()
                    && fs::remove_file(package(name, 0).executable()).is_err()
            ),
        }
    }

    /// The bystander lists nothing, so it is owed no name that has been withdrawn.
    fn check(&mut self, bystander: &mut Puppet) {
        self.history.insert(generation(), self.view.clone());
        for name in 0..3 {
            let is_seen = bystander.call(&["lstat", &package(name, 0).executable()]).is_ok();
            assert_eq!(is_seen, self.view.contains_key(&name), "p{name}");
            let files = fs::read_dir(package(name, 0).directory()).ok();
            let seen =
                files.map(|files| files.map(|entry| fs::read(entry.unwrap().path()).unwrap()).collect::<BTreeSet<_>>());
            let expected = self
                .view
                .get(&name)
                .map(|build| package(name, *build).entries.into_iter().map(|entry| entry.2).collect());
            assert_eq!(seen, expected, "p{name}");
        }
        for (file, name, build) in &self.readers {
            let mut bytes = [0; 12];
            file.read_exact_at(&mut bytes, 0).unwrap();
            assert_eq!(bytes[..], package(*name, *build).entries[1].2, "an open file changed");
        }
        for installer in &mut self.installers {
            installer.may_fail |= self.view.get(&installer.name).is_some_and(|build| *build != installer.build);
        }
    }
}

fn random_steps_keep_the_promises() {
    let seeds = 1..=harness::size("SEEDS", 2, 4) as u64;
    let mut bystander = Puppet::named("other");
    for seed in seeds {
        eprintln!("seed {seed}");
        mount("");
        let (mut model, mut random) = (Model::default(), fastrand::Rng::with_seed(seed));
        model.check(&mut bystander);
        for _ in 0..STEPS {
            model.step(&mut random);
            model.check(&mut bystander);
        }
        assert!(model.history.len() > 5);
        drop(model);
        unmount();
        assert_nothing_leaks();
        sh("rm -r store").ok();
    }
}
