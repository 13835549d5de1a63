//! The commands of the README and the guides, run as they are written by a new user who is not root.
//!
//! A page's blocks run in order in one bash, which starts in a copy of the repository. In a `console` block, the lines after
//! each `$ COMMAND` must be its output, apart from numbers and spacing; a last line of `…` stands for the rest. A block that
//! cannot run here has `<!-- not run: REASON -->` above it.

use std::path::Path;

use crate::support::harness::{need_program, open_fuse_to_everybody};
use crate::support::markdown::{Block, Page, pages};
use crate::support::*;

tests![
    each_block_is_run_or_says_why_not: ANY,
    readme: ANY,
    laptop: ANY,
    ci: ANY,
    terragrunt: ANY,
    coder: ANY,
    operating: ANY,
    modules: ANY,
];

/// The pages that have a test here.
const FOLLOWED: [&str; 7] = [
    "README.md",
    "docs/laptop.md",
    "docs/ci.md",
    "docs/terragrunt.md",
    "docs/coder.md",
    "docs/operating.md",
    "docs/modules.md",
];
/// The languages of blocks that hold no commands.
const DATA: [&str; 4] = ["text", "yaml", "hcl", "json"];
const USER: u32 = 1000;
const FRESH_PATH: &str = "/home/user/bin:/tmp/bin:/usr/bin:/bin";

fn each_block_is_run_or_says_why_not() {
    for page in pages() {
        for Block { language, text, not_run } in Page::read(&page).blocks {
            let Some(reason) = not_run else {
                assert!(
                    DATA.contains(&&*language) || FOLLOWED.contains(&&*page),
                    "nothing runs this in {page}:\n{text}"
                );
                continue;
            };
            assert!(reason.trim().len() > 10, "{page} gives no reason for not running:\n{text}");
            write("block", &text);
            sh("bash -n block").ok();
            for path in text.split_whitespace().filter(|word| word.starts_with("mount-helpers/")) {
                sh(format!("cd source && ls -d {path}")).ok();
            }
        }
    }
}

/// Gives the user an empty home with Terraform and a copy of the repository, and answers for the public registry.
fn new_machine() -> Registry {
    need_root();
    open_fuse_to_everybody();
    let registry = Registry::public();
    registry.release_real(&[NULL, RANDOM]);
    write("passwd", format!("root:x:0:0::/root:/bin/sh\nuser:x:{USER}:{USER}::/home/user:/bin/bash\n"));
    let terraform = terraform();
    sh(format!(
        "set -e; mkdir -p homes/user/bin homes/user/providerfs said; cp -L bin/{terraform} homes/user/bin/terraform; rm bin/{terraform}
         tar -C source -c --exclude='.*' --exclude='*.tfstate*' docs mount-helpers | tar -C homes/user/providerfs -x
         chown -R {USER}:{USER} homes/user said; mount --bind homes /home; mount --bind passwd /etc/passwd"
    ))
    .ok();
    registry
}

/// Runs a script in the user's copy of the repository, with none of the harness's settings for providerfs.
fn as_the_user(script: &str) -> Run {
    let settings = format!("HOME=/home/user PATH={FRESH_PATH} SSL_CERT_FILE=/tmp/authority.pem CHECKPOINT_DISABLE=1");
    let script = format!("cd ~/providerfs\n{script}");
    sh(as_user(USER, &format!("exec env -i {settings} bash -eo pipefail -c {}", quoted(&script))))
}

fn quoted(text: &str) -> String {
    shlex::try_quote(text).unwrap().into_owned()
}

/// Runs a page's blocks, and compares their output with its samples.
fn follow(page: &str) {
    assert!(FOLLOWED.contains(&page));
    let (mut script, mut samples) = (String::new(), Vec::new());
    for Block { language, text, .. } in Page::read(page).blocks.into_iter().filter(|block| block.not_run.is_none()) {
        match &*language {
            "sh" => script += &text,
            "zsh" | "fish" => {
                need_program(&language, &language);
                script += &format!("env -u TF_PLUGIN_CACHE_DIR PATH={FRESH_PATH} {language} -c {}\n", quoted(&text));
                script += &format!(
                    "[[ $(PATH={FRESH_PATH} {language} -ic 'command -v terraform') == ~/.cache/providerfs/* ]]\n"
                );
            }
            "console" => {
                for step in format!("\n{text}").split("\n$ ").skip(1) {
                    let (command, sample) = step.split_once('\n').unwrap_or((step, ""));
                    script += &format!("{{ {command}\n}} >/tmp/said/{} 2>&1\n", samples.len());
                    samples.push((command.to_owned(), sample.to_owned()));
                }
            }
            other => assert!(DATA.contains(&other), "{page} has a block in the language {other:?}"),
        }
    }
    let run = as_the_user(&format!("trap 'echo \"this failed: $BASH_COMMAND\" >&2' ERR\n{script}"));
    let mut wrong = String::new();
    for (index, (command, sample)) in samples.iter().enumerate() {
        let Ok(said) = fs::read_to_string(format!("said/{index}")) else { break };
        let is_right = match sample.trim_end().strip_suffix('…') {
            Some(start) => shape(&said).starts_with(&shape(start)),
            None => shape(&said) == shape(sample),
        };
        if !is_right {
            wrong += &format!("```console\n$ {command}\n{said}```\n");
        }
    }
    assert!(wrong.is_empty(), "{page} does not show this output:\n{wrong}{}", run.err);
    run.ok();
}

/// The words of some output, with `N` for each that can differ between runs: those with a digit, such as sizes and times.
fn shape(output: &str) -> Vec<String> {
    let varies = |word: &str| word.contains(|c: char| c.is_ascii_digit());
    let output = output.replace("just now", "0s ago");
    output.split_whitespace().map(|word| if varies(word) { "N" } else { word }.to_owned()).collect()
}

/// After a guide's last step nothing is mounted, and Terraform alone can plan in a project that was initialised before.
fn assert_has_left(project: &str) {
    assert!(!read("/proc/mounts").contains("fuse.providerfs"));
    as_the_user(&format!("terraform -chdir=docs/example/{project} plan")).ok();
}

fn readme() {
    let registry = new_machine();
    follow("README.md");
    assert_eq!(registry.downloads(), 2);
    assert_has_left("app");
}

fn laptop() {
    let registry = new_machine();
    follow("docs/laptop.md");
    assert_eq!(registry.downloads(), 2);
    assert_has_left("dns");
    sh(format!("cmp /home/user/bin/terraform bin/{}", terraform())).ok();
}

fn ci() {
    let registry = new_machine();
    follow("docs/ci.md");
    // Two providers, each for Linux and for the Mac.
    assert_eq!(registry.downloads(), 4);
    assert!(Path::new("/home/user/providerfs/docs/example/network/terraform.tfstate").exists());
}

fn terragrunt() {
    let registry = new_machine();
    sh(format!("mv bin/{} bin/terragrunt", tool("terragrunt-1.0.6"))).ok();
    follow("docs/terragrunt.md");
    as_the_user("cd docs/example/app && terragrunt run --no-auto-init plan").ok();
    assert_eq!(registry.downloads(), 2);
}

fn coder() {
    let registry = new_machine();
    // As Coder does, this gives each provisioner a cache path of its own.
    let provision = "TF_PLUGIN_CACHE_DIR=~/.cache/coder/provisioner-$1/tf terraform -chdir=docs/example/$2 init";
    write_script(
        "bin/coder",
        &format!("set -e; provision() {{ {provision}; }}; provision 0 app; provision 1 dns; provision 2 network"),
    );
    follow("docs/coder.md");
    assert!(!read("/proc/mounts").contains("fuse.providerfs"));
    assert_eq!(registry.downloads(), 2);
}

fn operating() {
    let registry = new_machine();
    follow("docs/operating.md");
    assert_eq!(registry.downloads(), 2);
    assert_has_left("app");
}

fn modules() {
    let (_registry, host) = (new_machine(), GitHost::start());
    release_module("vpc", "v1.0.0", &[("main.tf", "")]);
    let url = host.url("vpc").replace("localhost", "my-own.example");
    write("/home/user/main.tf", format!("module \"vpc\" {{\nsource = \"git::{url}?ref=v1.0.0\"\n}}\n"));
    write("/home/user/.gitconfig", read("home/.gitconfig"));
    as_the_user("cd && providerfs run -- terraform init").ok();
    follow("docs/modules.md");
}
