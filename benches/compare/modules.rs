//! A monorepo of 20 roots on registry modules: fresh checkouts, three at a time, with 50 ms for each request.
//!
//! The repositories are made up, in the sizes of five popular ones. If the directory `modules` among the tools has clones
//! under the same names, those are used. The providers are small stand-ins, and every side has them cached.

use std::fmt::Write;
use std::time::Duration;

use crate::measure::*;
use crate::support::*;
use crate::wrapper::WARM_PEER;

tests![twenty_roots: ANY];

const ROOTS: usize = 20;
const DELAY: Duration = Duration::from_millis(50);

struct Repository {
    name: &'static str,
    module: &'static str,
    tag: &'static str,
    tags: usize,
    files: usize,
    /// Of the files at the tag.
    kib: usize,
    /// Of the `.tf` files that a root's call loads.
    loaded_kib: usize,
    /// Of a clone's pack.
    history_kib: usize,
}

#[rustfmt::skip]
const REPOSITORIES: [Repository; 5] = [
    Repository { name: "vpc", module: "terraform-aws-modules/vpc/aws", tag: "v6.6.0", tags: 239, files: 111, kib: 880, loaded_kib: 140, history_kib: 1400 },
    Repository { name: "eks", module: "terraform-aws-modules/eks/aws", tag: "v21.19.0", tags: 311, files: 185, kib: 1410, loaded_kib: 330, history_kib: 4800 },
    Repository { name: "iam", module: "terraform-aws-modules/iam/aws", tag: "v6.5.0", tags: 201, files: 138, kib: 445, loaded_kib: 20, history_kib: 1100 },
    Repository { name: "kms", module: "terraform-aws-modules/kms/aws", tag: "v4.0.0", tags: 24, files: 28, kib: 118, loaded_kib: 30, history_kib: 170 },
    Repository { name: "label", module: "cloudposse/label/null", tag: "0.25.0", tags: 52, files: 55, kib: 200, loaded_kib: 25, history_kib: 4300 },
];

/// Variables with random descriptions, which compress about as well as real configuration.
fn configuration(bytes: usize, random: &mut fastrand::Rng) -> String {
    let mut text = String::new();
    while text.len() < bytes {
        let (name, word): (u64, u64) = (random.u64(..), random.u64(..));
        let description: String =
            format!("Whether the resource {word:x} is made, and the tags that it is given. ").repeat(2);
        writeln!(
            text,
            "variable \"v{name:x}\" {{\n  description = {description:?}\n  type = string\n  default = null\n}}"
        )
        .unwrap();
    }
    text
}

/// Makes a history in which each commit changes a few files, and the tag is a few commits behind the default branch.
fn make_up(repository: &Repository) {
    let Repository { name, tag, tags, files, kib, loaded_kib, history_kib, .. } = *repository;
    let (mut random, mut stream) = (fastrand::Rng::with_seed(1), String::new());
    let mut add = |stream: &mut String, path: &str, bytes: usize, first_lines: &str| {
        let text: String = first_lines.to_owned() + &configuration(bytes, &mut random);
        write!(stream, "M 644 inline {path}\ndata {}\n{text}\n", text.len()).unwrap();
    };
    let provider: &str = "data \"aws_region\" \"here\" {}\n";
    let call: String = format!("{provider}module \"kms\" {{\n  source = \"terraform-aws-modules/kms/aws\"\n}}\n");
    let (commits, each): (usize, usize) = (tags * 4, (kib - loaded_kib) * 1024 / files);
    for commit in 0..commits {
        write!(stream, "commit refs/heads/main\ncommitter a <a@example.com> {commit} +0000\ndata 0\n").unwrap();
        if commit == 0 {
            let main: &str = if name == "iam" { "modules/iam-role/main.tf" } else { "main.tf" };
            add(&mut stream, main, loaded_kib * 1024, if name == "eks" { &call } else { provider });
            (0..files).for_each(|file| add(&mut stream, &format!("examples/{}/{file}.tf", file / 5), each, ""));
        }
        // Such text packs to an eighth.
        let is_recent: bool = commit + 12 > commits;
        add(&mut stream, "CHANGELOG.md", if is_recent { each } else { history_kib * 8 * 1024 / commits }, "");
        let label: String = if commit + 8 == commits { tag.to_owned() } else { format!("v0.0.{commit}") };
        if commit % 4 == 0 {
            write!(stream, "reset refs/tags/{label}\nfrom refs/heads/main\n").unwrap();
        }
    }
    write("stream", stream);
    sh(format!("git init -q --bare git/{name} && git -C git/{name} fast-import --quiet <stream")).ok();
}

/// Serves the modules and their providers.
fn serve() -> (Registry, GitHost) {
    let (registry, host): (Registry, GitHost) = (Registry::public(), GitHost::start());
    for repository @ Repository { name, module, tag, .. } in &REPOSITORIES {
        if sh(format!("git clone -q --bare --no-local tools/modules/{name} git/{name}")).code != 0 {
            make_up(repository);
        }
        // A host keeps its repositories packed, so that a clone costs it little.
        let commit: String =
            in_repository(name, &format!("git repack -qadb; git pack-refs --all; git rev-parse {tag}^{{commit}}"));
        registry.release_module(module, tag.trim_start_matches('v'), &format!("git::{}?ref={commit}", host.url(name)));
    }
    for (name, version) in
        [("aws", "6.46.0"), ("tls", "4.1.0"), ("time", "0.13.1"), ("cloudinit", "2.3.7"), ("null", "3.3.0")]
    {
        registry.release(&Package { address: format!("{HOST}/hashicorp/{name}"), ..Package::small(name, version) });
    }
    figure(
        "The five repositories",
        format!("{:.1} MB", sh("cat git/*/objects/pack/*.pack | wc -c").ok().parse::<f64>().unwrap() / 1e6),
    );
    (registry, host)
}

/// Each root has a label, and a network, a cluster, a role or two of those. Every fifth pins its label by a git tag.
fn write_roots(host: &GitHost) {
    let call = |name: &str, source: &str| format!("module \"{name}\" {{\n  source = {source:?}\n}}\n");
    let [vpc, eks, iam] = [("vpc", ""), ("eks", ""), ("iam", "//modules/iam-role")]
        .map(|(name, part)| call(name, &format!("terraform-aws-modules/{name}/aws{part}")));
    let by_tag: String = format!("git::{}?ref=0.25.0", host.url("label"));
    for root in 0..ROOTS {
        let label: String = call("label", if root % 5 == 4 { &by_tag } else { "cloudposse/label/null" });
        let others: String = [vpc.clone(), eks.clone(), iam.clone(), format!("{vpc}{iam}")][root % 4].clone();
        write(format!("model/{root}/main.tf"), label + &others);
    }
}

fn init_all(subject: Subject, directory: &str) {
    let script =
        |root: usize| format!("{}; {}", subject.for_client(), init(terraform(), &format!("{directory}/{root}")));
    in_parallel(3, (0..ROOTS).map(script)).into_iter().for_each(|run| drop(run.ok()));
}

fn twenty_roots() {
    let (registry, host): (Registry, GitHost) = serve();
    write_roots(&host);
    install_wrapper(terraform());
    // This fills each provider cache. The peer comes last, and leaves its lock files and modules.
    for subject in SUBJECTS.into_iter().rev() {
        subject.start();
        sh("rm -rf repo && cp -r model repo").ok();
        init_all(subject, "repo");
    }
    sh("cp -a repo in-place && rm -r model repo/*/.terraform && mv repo model").ok();
    host.traffic().delay = DELAY;
    registry.delay_all(DELAY);

    for (name, is_cold) in [("warm", false), ("cold", true)] {
        let work: String = format!("20 roots on modules, {name}");
        // The MiB on the disk and the MB from the git host, in each subject's last round.
        let mut costs: [(f64, f64); 4] = Default::default();
        compare(&work, WARM_PEER, &SUBJECTS, rounds(), |subject| {
            let mirrors: String = format!("{}.store/modules", subject.directory());
            sh(format!("rm -rf repo {} && cp -r model repo && sync", if is_cold { &mirrors } else { "" })).ok();
            let before: usize = host.traffic().bytes;
            let seconds: f64 = seconds(|| init_all(subject, "repo"));
            let kib: f64 = sh(format!("du -skc repo {mirrors} | tail -1 | cut -f1")).ok().parse().unwrap();
            costs[subject as usize] = (kib / 1024.0, (host.traffic().bytes - before) as f64 / 1e6);
            seconds
        });
        let [(their_disk, their_traffic), (disk, traffic), ..] = costs;
        figure(&format!("{work}: disk"), format!("{disk:.0} MiB against {their_disk:.0}, or {:.2}", disk / their_disk));
        let share: f64 = 100.0 * traffic / their_traffic;
        figure(&format!("{work}: git traffic"), format!("{traffic:.2} MB against {their_traffic:.0}, or {share:.2}%"));
    }
    let floor = |_| {
        sh("rm -rf in-place/*/.terraform/providers").ok();
        seconds(|| init_all(Subject::Peer, "in-place"))
    };
    figure(
        "20 roots with their modules in place, bare",
        format!("{:.1} s", median((0..rounds()).map(floor).collect())),
    );
}
