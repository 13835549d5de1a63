//! Timing, and the order of the runs.

use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::support::*;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Sample {
    pub seconds: f64,
    /// Of the whole machine, so that the server's and the kernel's share counts.
    pub cpu: f64,
}

/// What our side has.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Table {
    WrapperAndMount,
    WrapperAlone,
    MountAlone,
}

#[derive(Serialize, Deserialize)]
pub enum Record {
    /// The samples of the peer, and then of each of our subjects, by round.
    Comparison {
        table: Table,
        work: String,
        peer: String,
        samples: Vec<Vec<Sample>>,
        /// Those of an earlier build, on each read path.
        earlier: Vec<Vec<Sample>>,
    },
    /// Work that has no peer: our samples and an earlier build's, on each read path.
    Change {
        work: String,
        ours: Vec<Vec<Sample>>,
        earlier: Vec<Vec<Sample>>,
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

/// `samples` has our subjects first, and then any of an earlier build.
pub fn change(work: &str, subjects: &[Subject], mut samples: Vec<Vec<Sample>>) {
    let earlier: Vec<Vec<Sample>> = split_off_earlier(subjects, &mut samples);
    Record::Change { work: work.into(), ours: samples, earlier }.print();
}

fn split_off_earlier(subjects: &[Subject], samples: &mut Vec<Vec<Sample>>) -> Vec<Vec<Sample>> {
    samples.split_off(subjects.iter().filter(|subject| !subject.is_earlier()).count())
}

/// Each subject's results, by round. A run leaves work behind for the next, such as pages to write or free. So each round
/// starts with another subject, and their order is shuffled whenever each has been first.
pub fn in_rounds<T>(subjects: &[Subject], rounds: usize, run: impl Fn(Subject) -> T) -> Vec<Vec<T>> {
    let mut results: Vec<Vec<T>> = subjects.iter().map(|_| Vec::new()).collect();
    let (mut order, mut random) = (Vec::from_iter(0..subjects.len()), fastrand::Rng::with_seed(0));
    for round in 0..rounds {
        if round % subjects.len() == 0 {
            random.shuffle(&mut order);
        }
        order.iter().for_each(|index| results[*index].push(run(subjects[*index])));
        order.rotate_left(1);
    }
    results
}

#[derive(Clone, Copy, PartialEq)]
pub enum Subject {
    Peer,
    Passthrough,
    Fallback,
    /// These two are an earlier commit's build.
    EarlierPassthrough,
    EarlierFallback,
    NoMount,
}

const SUBJECTS: [Subject; 5] =
    [Subject::Peer, Subject::Passthrough, Subject::Fallback, Subject::EarlierPassthrough, Subject::EarlierFallback];

fn earlier_commit() -> Option<String> {
    std::env::var("PROVIDERFS_TEST_EARLIER").ok()
}

pub fn mount_subjects() -> &'static [Subject] {
    if earlier_commit().is_some() { &SUBJECTS } else { &SUBJECTS[..3] }
}

/// The wrapper does the same on both read paths, so a short run can leave the fallback out.
pub fn wrapped_subjects() -> &'static [Subject] {
    &SUBJECTS[..=harness::setting("READ_PATHS", 2)]
}

impl Subject {
    /// Its cache.
    pub fn directory(self) -> &'static str {
        match self {
            Self::Peer => "/tmp/plain",
            Self::Passthrough => "/tmp/passthrough",
            Self::Fallback => "/tmp/fallback",
            Self::EarlierPassthrough => "/tmp/earlier-passthrough",
            Self::EarlierFallback => "/tmp/earlier-fallback",
            Self::NoMount => "/tmp/no-mount",
        }
    }

    fn is_earlier(self) -> bool {
        matches!(self, Self::EarlierPassthrough | Self::EarlierFallback)
    }

    pub fn program(self) -> String {
        let earlier: Option<String> = earlier_commit().filter(|_| self.is_earlier());
        earlier.map_or_else(|| "providerfs".to_owned(), |commit| format!("/tmp/tools/releases/{commit}/providerfs"))
    }

    /// `providerfs` on a store and a mount point of its own.
    pub fn command(self, rest: &str) -> String {
        format!("TF_PLUGIN_CACHE_DIR={0} {1} --store {0}.store {rest}", self.directory(), self.program())
    }

    pub fn flag(self) -> &'static str {
        if matches!(self, Self::Fallback | Self::EarlierFallback) { "--no-passthrough" } else { "" }
    }

    pub fn status(self) -> serde_json::Value {
        let status: serde_json::Value = sh(self.command("status --json")).json();
        assert!(self.directory().ends_with(status["read_path"].as_str().unwrap()));
        status
    }

    /// Gives it the packages of a mirror, written as a client or `import` would write them.
    pub fn fill(self, mirror: &str) {
        sh(match self {
            Self::Peer => format!("mkdir -p /tmp/plain && cp -r --reflink=never {mirror}/* /tmp/plain"),
            _ => format!(
                "{} && {}",
                self.command(&format!("import {mirror}")),
                self.command(&format!("mount {}", self.flag()))
            ),
        })
        .ok();
    }

    /// The CPU time that its server has taken so far.
    pub fn server_seconds(self) -> f64 {
        let stat: String = read(format!("/proc/{}/stat", self.status()["pid"]));
        stat.split(' ').skip(13).take(2).map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>() / 100.0
    }

    /// Unmounts, and deletes its cache and its store.
    pub fn clear(self) {
        self.note_memory();
        sh(format!("{} && rm -rf {1} {1}.store", self.command("unmount"), self.directory())).ok();
    }

    /// Records the most that its server has had resident.
    pub fn note_memory(self) {
        if self != Self::Peer && !self.is_earlier() {
            let peak: String = process_field(self.status()["pid"].as_u64().unwrap() as u32, "VmHWM").unwrap();
            figure("resident", peak.trim_end_matches(" kB").into());
        }
    }
}

fn busy_seconds() -> f64 {
    let ticks: Vec<f64> =
        read("/proc/stat").split_whitespace().skip(1).take(7).map(|field| field.parse().unwrap()).collect();
    (ticks.iter().sum::<f64>() - ticks[3] - ticks[4]) / 100.0
}

pub fn time(work: impl FnOnce()) -> Sample {
    let (cpu, start): (f64, Instant) = (busy_seconds(), Instant::now());
    work();
    Sample { seconds: start.elapsed().as_secs_f64(), cpu: busy_seconds() - cpu }
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

pub struct Comparison<'a> {
    pub table: Table,
    pub work: &'a str,
    pub peer: &'a str,
    pub subjects: &'a [Subject],
    pub rounds: usize,
}

impl<'a> Comparison<'a> {
    pub fn of_the_mount(work: &'a str, peer: &'a str, rounds: usize) -> Self {
        Self { table: Table::MountAlone, work, peer, subjects: mount_subjects(), rounds }
    }

    pub fn of_the_wrapper(work: &'a str, peer: &'a str, rounds: usize) -> Self {
        Self { table: Table::WrapperAndMount, subjects: wrapped_subjects(), ..Self::of_the_mount(work, peer, rounds) }
    }

    pub fn of_the_wrapper_alone(work: &'a str, peer: &'a str, rounds: usize) -> Self {
        Self { table: Table::WrapperAlone, work, peer, subjects: &[Subject::Peer, Subject::NoMount], rounds }
    }

    pub fn without_fallback(self) -> Self {
        const SOME: [Subject; 3] = [Subject::Peer, Subject::Passthrough, Subject::EarlierPassthrough];
        Self { subjects: if self.subjects.contains(&SOME[2]) { &SOME } else { &SOME[..2] }, ..self }
    }

    pub fn run(self, run: impl Fn(Subject) -> Sample) {
        let Self { table, work, peer, subjects, rounds } = self;
        let mut samples: Vec<Vec<Sample>> = in_rounds(subjects, rounds, run);
        let earlier: Vec<Vec<Sample>> = split_off_earlier(subjects, &mut samples);
        Record::Comparison { earlier, table, work: work.into(), peer: peer.into(), samples }.print();
    }
}
