//! The sides of a comparison, the order of their runs, and timing.

use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::support::*;

/// One line of the log.
#[derive(Serialize, Deserialize)]
pub enum Record {
    /// The seconds of each round, for the peer and then for each of our subjects in the order of [`SUBJECTS`].
    Comparison {
        work: String,
        peer: String,
        seconds: Vec<Vec<f64>>,
    },
    Figure {
        name: String,
        value: String,
    },
}

impl Record {
    fn print(&self) {
        println!("\n{}", serde_json::to_string(self).unwrap());
    }
}

pub fn figure(name: &str, value: String) {
    Record::Figure { name: name.into(), value }.print();
}

#[derive(Clone, Copy, PartialEq)]
pub enum Subject {
    Peer,
    /// Root's mount, which the kernel reads directly.
    Passthrough,
    /// A mount on the read path that a user who is not root gets.
    Fallback,
    NoMount,
}

pub const SUBJECTS: [Subject; 4] = [Subject::Peer, Subject::Passthrough, Subject::Fallback, Subject::NoMount];

impl Subject {
    /// Its cache. Its store is beside that.
    pub fn directory(self) -> &'static str {
        match self {
            Self::Peer => "/tmp/plain",
            Self::Passthrough => "/tmp/passthrough",
            Self::Fallback => "/tmp/fallback",
            Self::NoMount => "/tmp/no-mount",
        }
    }

    /// A script that gives a bare client this cache.
    pub fn for_bare_client(self) -> String {
        let cache: &str = self.directory();
        match self {
            Self::NoMount => {
                format!("export PROVIDERFS_STORE={cache}.store PROVIDERFS_NO_MOUNT=1 TF_PLUGIN_CACHE_DIR=")
            }
            _ => format!("export PROVIDERFS_STORE={cache}.store TF_PLUGIN_CACHE_DIR={cache}"),
        }
    }

    /// The same, with the wrappers of [`install_wrapper`] in front on our side.
    pub fn for_client(self) -> String {
        self.for_bare_client() + if self == Self::Peer { "" } else { " PATH=/tmp/wrappers:$PATH" }
    }

    pub fn providerfs(self, arguments: &str) -> Run {
        sh(format!("{}; providerfs {arguments}", self.for_bare_client()))
    }

    /// Makes its cache, empty.
    pub fn start(self) {
        fs::create_dir_all(self.directory()).unwrap();
        if let Self::Passthrough | Self::Fallback = self {
            self.providerfs(if self == Self::Fallback { "mount --no-passthrough" } else { "mount" }).ok();
            let status: serde_json::Value = self.providerfs("status --json").json();
            assert!(self.directory().ends_with(status["read_path"].as_str().unwrap()));
        }
    }

    /// Deletes its cache and its store. Records the most that its server has had resident.
    pub fn clear(self) {
        if let Self::Passthrough | Self::Fallback = self {
            let server: u64 = self.providerfs("status --json").json()["pid"].as_u64().unwrap();
            figure("resident", process_field(server as u32, "VmHWM").unwrap().trim_end_matches(" kB").into());
            self.providerfs("unmount").ok();
        }
        sh(format!("rm -rf {0} {0}.store", self.directory())).ok();
    }
}

pub fn install_wrapper(client: &str) {
    sh(format!("providerfs wrap wrappers --name {client}")).ok();
}

pub fn rounds() -> usize {
    harness::setting("ROUNDS", 5)
}

pub fn seconds(work: impl FnOnce()) -> f64 {
    let start: Instant = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

/// Records the seconds that `run` gives for each subject in each round. A run leaves work behind for the next, such as
/// pages to write or free, so the order changes from round to round.
pub fn compare(work: &str, peer: &str, subjects: &[Subject], rounds: usize, mut run: impl FnMut(Subject) -> f64) {
    let mut seconds: Vec<Vec<f64>> = vec![Vec::new(); subjects.len()];
    let (mut order, mut random) = (Vec::from_iter(0..subjects.len()), fastrand::Rng::with_seed(0));
    for round in 0..rounds {
        if round % subjects.len() == 0 {
            random.shuffle(&mut order);
        }
        order.iter().for_each(|index| seconds[*index].push(run(subjects[*index])));
        order.rotate_left(1);
    }
    Record::Comparison { work: work.into(), peer: peer.into(), seconds }.print();
}
