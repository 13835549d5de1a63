//! Single operations, and what grows with the number of packages.

use std::cell::Cell;
use std::io::Read;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use crate::measure::*;
use crate::support::*;

tests![aws: ANY, install: ANY, reads: ANY, scan: ANY, crowd: ANY, import: ANY, scale: ANY];

/// One round's ratio varies by 5 to 10%. Each comparison has enough rounds for its median to show a change of 5%, so a
/// noisier one has a multiple of this.
const ROUNDS: usize = 10;

/// Runs each subject once first, which fills the page cache.
fn compare_warm(work: &str, peer: &str, rounds: usize, run: impl Fn(Subject)) {
    mount_subjects().iter().copied().for_each(&run);
    sh("sync").ok();
    Comparison::of_the_mount(work, peer, rounds).run(|subject| time(|| run(subject)));
}

/// `init` in a project that has a lock file, and nothing installed.
fn warm_init(subject: Subject) -> String {
    format!("export TF_PLUGIN_CACHE_DIR={}; cd p && rm -rf .terraform && {} init", subject.directory(), terraform())
}

fn aws() {
    let _upstream: Upstream = Upstream::mirror(&[AWS]);
    mount_subjects().iter().for_each(|subject| subject.fill(AWS.mirror().to_str().unwrap()));
    write("p/main.tf", "resource \"aws_vpc\" \"a\" {}\n");
    sh(format!("export TF_PLUGIN_CACHE_MAY_BREAK_DEPENDENCY_LOCK_FILE=1; {}", warm_init(Subject::Peer))).ok();
    compare_warm("AWS: warm `init` and `validate`", "plain directory", ROUNDS, |subject| {
        sh(format!("{} && {} validate", warm_init(subject), terraform())).ok();
    });
    let executable = |subject: Subject| format!("{}/{}/{}", subject.directory(), AWS.path(), AWS.file_name());
    let start = |subject: Subject, count: usize| {
        in_parallel(count, vec![executable(subject); count]).into_iter().for_each(|run| run.fails(&["is a plugin"]));
    };
    compare_warm("AWS: one start", "plain directory", 5 * ROUNDS, |subject| start(subject, 1));
    compare_warm("AWS: 15 starts at once", "plain directory", 2 * ROUNDS, |subject| start(subject, 15));

    let handshake: &str = "TF_PLUGIN_MAGIC_COOKIE=d602bf8f470bc67ca7faa0386276bbdd4330efaf76d1a219cb4d6991ca9872b2";
    for subject in [Subject::Passthrough, Subject::Fallback] {
        sh("rm -f ready.*").ok();
        let copies: Vec<Background> = (0..15)
            .map(|index| background(format!("exec env {handshake} {} >ready.{index}", executable(subject))))
            .collect();
        wait_until("they serve", || {
            (0..15).all(|index| fs::metadata(format!("ready.{index}")).is_ok_and(|file| file.len() > 0))
        });
        let mapped = |pid: u32| -> f64 {
            let rollup: String = read(format!("/proc/{pid}/smaps_rollup"));
            rollup.split("Pss_File:").nth(1).unwrap().split_whitespace().next().unwrap().parse::<f64>().unwrap()
                / 1024.0
        };
        let together: f64 = copies.iter().map(|copy| mapped(copy.pid())).sum();
        copies.iter().skip(1).for_each(|copy| signal(copy.pid(), Signal::SIGKILL));
        wait_until("one is left", || processes("terraform-provi").len() == 1);
        let name: String = format!("File pages that 15 running AWS providers map, {}", &subject.directory()[5..]);
        figure(&name, format!("{together:.0} MiB; one alone maps {:.0} MiB", mapped(copies[0].pid())));
        signal(copies[0].pid(), Signal::SIGKILL);
        subject.note_memory();
    }
    let cached: String = sh("fincore --bytes --noheadings --output res fallback.store/blobs/*").ok();
    figure(
        "The second copy of those pages, which the store's own file has cached, fallback",
        format!("{} MiB", cached.trim().parse::<u64>().unwrap() >> 20),
    );
}

/// With no lock file the client downloads and unzips each time, whether or not the cache has the packages.
fn install() {
    let _upstream: Upstream = Upstream::mirror(&[NULL, RANDOM]);
    project("p");
    fs::create_dir("plain").unwrap();
    for subject in &mount_subjects()[1..] {
        sh(subject.command(&format!("mount {}", subject.flag()))).ok();
    }
    let init = |subject: Subject| drop(sh(format!("rm -f p/{LOCK_FILE}; {}", warm_init(subject))).ok());
    compare_warm("`init` that unzips two cached providers again", "plain directory", 9 * ROUNDS, init);
    Comparison::of_the_mount("`init` that installs two new providers", "plain directory", 6 * ROUNDS).run(|subject| {
        let empty: String = subject.command("gc --max-size 0 --min-idle 0");
        wait_until("its cache is empty", || {
            sh(if subject == Subject::Peer { "rm -r plain/*" } else { &empty }).ok();
            sh(format!("find {} -type f", subject.directory())).ok().is_empty()
        });
        time(|| init(subject))
    });
    mount_subjects().iter().for_each(|subject| subject.note_memory());
}

/// Where a file's pages happen to lie in memory changes this by a fifth, so each round has new copies.
fn reads() {
    let file = |subject: Subject| format!("{}/{}/{}", subject.directory(), NULL.path(), NULL.file_name());
    let read = |subject: Subject, times: usize| {
        let mut buffer: Vec<u8> = vec![0; 32 << 10];
        for _ in 0..times {
            let mut file: fs::File = fs::File::open(file(subject)).unwrap();
            while file.read(&mut buffer).unwrap() > 0 {}
        }
    };
    Comparison::of_the_mount("Read a provider in 32 KiB calls, 50 times", "plain file", 9 * ROUNDS).run(|subject| {
        subject.fill(NULL.mirror().to_str().unwrap());
        if subject == Subject::Peer {
            // The size of the writes decides that of the cached pieces, and Terraform writes 32 KiB at a time.
            sh(format!("rm {0} && dd bs=32K conv=fsync if={1} of={0}", file(subject), NULL.executable().display()))
                .ok();
        }
        read(subject, 5);
        let sample: Sample = time(|| read(subject, 50));
        subject.clear();
        sample
    });
}

/// An unpacked mirror of small packages, ten versions to a provider.
fn many(count: usize) -> String {
    let mirror: String = format!("/tmp/many-{count}");
    (0..count).for_each(|index| {
        drop(Package::small(&format!("p{}", index / 10), &format!("1.{}.0", index % 10)).unpack_into(&mirror))
    });
    mirror
}

fn scan() {
    let _upstream: Upstream = Upstream::mirror(&[NULL, RANDOM]);
    let mirror: String = many(998);
    project("p");
    sh(format!("export TF_PLUGIN_CACHE_DIR={mirror}; {}", init(terraform(), "p"))).ok();
    mount_subjects().iter().for_each(|subject| subject.fill(&mirror));
    compare_warm("Warm `init` with 1,000 packages cached", "plain directory", 2 * ROUNDS, |subject| {
        sh(warm_init(subject)).ok();
    });
    // By then the kernel must ask for the attributes again.
    let after_a_pause = |_: usize| {
        std::thread::sleep(Duration::from_secs(31));
        sh(warm_init(Subject::Peer)).ok();
        [Subject::Peer, Subject::Passthrough, Subject::Fallback]
            .map(|subject| time(|| drop(sh(warm_init(subject)).ok())).seconds)
    };
    let rounds: Vec<[f64; 3]> = (0..3).map(after_a_pause).collect();
    let ratio = |index: usize| median(rounds.iter().map(|round| round[index] / round[0]).collect());
    let value: String = format!("passthrough {:.2}, fallback {:.2}", ratio(1), ratio(2));
    figure("Warm `init` with 1,000 packages after an idle 30 s, against a plain directory", value);
    mount_subjects().iter().for_each(|subject| subject.note_memory());
}

/// 200 threads open a file for a second: each its own, and then all the same one. The kernel treats threads as it
/// does processes here.
fn crowd() {
    const CROWD: usize = 200;
    let mirror: String = many(CROWD);
    let files: Vec<String> =
        sh(format!("cd {mirror} && find . -name LICENSE")).ok().lines().map(str::to_owned).collect();
    let subjects: &[Subject] = &mount_subjects()[1..];
    subjects.iter().for_each(|subject| subject.fill(&mirror));
    let one_open = |subject: Subject, distinct: usize| -> Sample {
        let (end, opens) = (Instant::now() + Duration::from_secs(1), AtomicU32::new(0));
        let open_until_the_end = |index: usize| {
            let path: String = format!("{}/{}", subject.directory(), files[index % distinct]);
            while Instant::now() < end {
                fs::File::open(&path).unwrap();
                opens.fetch_add(1, Ordering::Relaxed);
            }
        };
        let all: Sample = time(|| {
            std::thread::scope(|scope| {
                (0..CROWD).for_each(|index| drop(scope.spawn(move || open_until_the_end(index))))
            })
        });
        let opens: f64 = opens.into_inner().into();
        Sample { seconds: all.seconds / opens, cpu: all.cpu / opens }
    };
    let pairs: Vec<Vec<[Sample; 2]>> =
        in_rounds(subjects, 2 * ROUNDS, |subject| [CROWD, 1].map(|distinct| one_open(subject, distinct)));
    let rate = |index: usize| median(pairs[index].iter().map(|[own, same]| own.seconds / same.seconds).collect());
    let value: String = format!("passthrough {:.2}, fallback {:.2}", rate(0), rate(1));
    figure("The rate at which 200 threads open one file, against a file for each", value);
    change("An open by one of 200 threads, each of its own file", subjects, column(&pairs, 0));
    change("An open by one of 200 threads, all of one file", subjects, column(&pairs, 1));
}

/// One of the samples that each run has given.
fn column<const N: usize>(results: &[Vec<[Sample; N]>], index: usize) -> Vec<Vec<Sample>> {
    results.iter().map(|rounds| rounds.iter().map(|samples| samples[index]).collect()).collect()
}

fn import() {
    let zip: String = AWS.zip().display().to_string();
    Comparison::of_the_mount("`import` of the AWS zip, durable", "`unzip` and `sync`", ROUNDS).without_fallback().run(
        |subject| {
            sh(format!("rm -rf out && cat {zip} >/dev/null && sync")).ok();
            let peer: String = format!("unzip -q {zip} -d out && sync");
            let ours: String = format!("{} --store out import {zip}", subject.program());
            time(|| drop(sh(if subject == Subject::Peer { peer } else { ours }).ok()))
        },
    );
}

/// Each build has its own store, and they take turns at one mount point.
fn scale() {
    const STEPS: [&str; 4] = ["mount", "install", "import", "serving after `kill -9`"];
    let subjects: Vec<Subject> =
        mount_subjects()[1..].iter().copied().filter(|subject| subject.flag().is_empty()).collect();
    let run = |subject: Subject, command: &str| {
        sh(format!("{} --store {}.store {command}", subject.program(), subject.directory())).ok();
    };
    for count in [1000, 10_000] {
        let mirror: String = many(count);
        sh("rm -rf *.store").ok();
        subjects.iter().for_each(|subject| run(*subject, &format!("import {mirror} 2>/dev/null && sync")));
        let version: Cell<usize> = Cell::new(0);
        let results: Vec<Vec<[Sample; 4]>> = in_rounds(&subjects, 5 * ROUNDS, |subject| {
            let package = |name: &str| Package::small(name, &format!("{}.0.0", version.replace(version.get() + 1)));
            let (installed, zip) = (package("installed"), package("imported").pack_into("zips"));
            let mounting: Sample = time(|| run(subject, "mount"));
            let mut installer: Puppet = Puppet::named("terraform");
            let installing: Sample = time(|| drop(installer.install(&installed).unwrap()));
            let samples = [mounting, installing, time(|| run(subject, &format!("import {zip}"))), time(kill_server)];
            run(subject, "unmount");
            samples
        });
        let mut values: Vec<String> = Vec::new();
        for (index, step) in STEPS.into_iter().enumerate() {
            let seconds: f64 = median(results[0].iter().map(|samples| samples[index].seconds).collect());
            values.push(format!("{step} {:.0} ms", 1000.0 * seconds));
            change(&format!("With {count} packages: {step}"), &subjects, column(&results, index));
        }
        figure(&format!("With {count} packages"), values.join(", "));
        run(Subject::Passthrough, "mount && ls -lR cache >/dev/null");
        figure("resident", format!("{}", peak_resident_mib() * 1024.0));
        run(Subject::Passthrough, "unmount");
    }
}
