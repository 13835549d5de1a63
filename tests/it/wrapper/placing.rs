//! How the wrapper gets in front of a client, and finds that client again.

use super::{demo, demo_project, saved};
use crate::support::*;

tests![
    any_other_command_becomes_the_client: ANY,
    clients_are_covered_by_name_and_by_path: ANY,
    shims_are_followed_but_never_in_a_loop: ANY,
    an_unknown_client_runs_bare: ANY,
    env_adds_the_wrapper_once: ANY,
    wrap_installs_into_a_directory: ANY,
];

/// Requires that the script, run in a new project, takes its provider from the store.
#[track_caller]
pub fn assert_wrapped(script: &str) {
    let before = saved("hits") + saved("downloads");
    sh("rm -rf p").ok();
    demo_project("p");
    write("p/terragrunt.hcl", "");
    let run = sh(format!("cd p && {script}")).exits(0);
    assert!(!run.err.contains("leaving"), "{run:?}");
    assert_eq!((saved("hits") + saved("downloads"), counter("rewrites")), (before + 1, 0), "{run:?}");
}

fn any_other_command_becomes_the_client() {
    mount("");
    write_script("bin/terraform", "echo $$ \"$@\"; cat; exit 3");
    write("input", "typed");
    for arguments in ["plan -var 'a=b  c' init", "init -help", "-version"] {
        let command = background(format!("exec providerfs run -- terraform {arguments} <input"));
        let pid = command.pid();
        let run = command.wait().exits(3);
        assert_eq!((run.out, run.err), (format!("{pid} {}\ntyped", arguments.replace('\'', "")), String::new()));
    }
}

fn clients_are_covered_by_name_and_by_path() {
    let _demo = demo();
    let terragrunt = format!("{} run --non-interactive", tool("terragrunt-1.0.6"));
    sh(format!(
        "mkdir opt && ln -s /tmp/bin/{} opt/terraform && ln -s /tmp/opt/terraform bin/terraform1.15.5",
        terraform()
    ))
    .ok();
    assert_wrapped("providerfs run -- terraform1.15.5 init");
    assert_wrapped("providerfs run -- ../opt/terraform init");
    assert_wrapped(&format!("providerfs run -- {terragrunt} --tf-path /tmp/opt/terraform -- init"));
    assert_wrapped(&format!("TG_TF_PATH=/tmp/opt/terraform providerfs run -- {terragrunt} -- init"));
    assert_wrapped(&format!("export TG_TF_PATH=/tmp/opt/terraform; eval \"$(providerfs env)\"; {terragrunt} -- init"));
    // Terragrunt prefers OpenTofu if there is one, so no name may appear that was not there.
    sh(wrapped("! command -v tofu && ! command -v terraform")).ok();
}

fn shims_are_followed_but_never_in_a_loop() {
    let _demo = demo();
    sh(format!("mkdir real && ln -s /tmp/bin/{} real/terraform", terraform())).ok();
    let run = "PATH=/tmp/shims:$PATH:/tmp/real providerfs run -- terraform";
    // The first is as tfenv and asdf do it. The others look the name up again, as mise does for `system`.
    for body in ["exec /tmp/real/terraform \"$@\"", "exec terraform \"$@\"", "terraform \"$@\" -no-color"] {
        write_script("shims/terraform", body);
        sh(format!("{run} version")).ok();
        assert_wrapped(&format!("{run} init"));
    }
    fs::remove_file("real/terraform").unwrap();
    assert_has(&sh(format!("{run} version")).exits(127).err, &["there is no terraform behind the wrapper"]);
}

fn an_unknown_client_runs_bare() {
    let _demo = demo();
    for version in ["Terraform v0.13.7", "Something v1.5.0"] {
        write_script("bin/terraform", &format!("[ $1 = version ] && echo {version} || exit 4"));
        let run = sh(wrapped(&init("terraform", "p"))).exits(4);
        assert!(run.err.lines().count() == 1 && has(&run.err, "not that of Terraform"), "{run:?}");
    }
}

fn env_adds_the_wrapper_once() {
    let _demo = demo();
    let twice = "eval \"$(providerfs env)\"; eval \"$(providerfs env)\"";
    assert_wrapped(&format!("{twice}; {} init", terraform()));
    assert_wrapped(&format!("{twice}; providerfs run -- {} init", terraform()));
    assert_eq!(sh(format!("{twice}; echo $PATH")).ok().matches("wrapper-").count(), 1);
    assert!(sh("providerfs env --json --no-wrapper").json().get("PATH").is_none());
    // A service may have no home.
    assert_wrapped(&format!("HOME=/proc/none providerfs run -- {} init", terraform()));
}

fn wrap_installs_into_a_directory() {
    let _demo = demo();
    let client = terraform();
    for _again in 0..2 {
        sh("providerfs wrap 'my wrappers' --copy").says(&[client, "first on PATH"]);
    }
    sh("mv 'my wrappers' moved").ok();
    assert_wrapped(&format!("PATH=/tmp/moved:$PATH {client} init"));
    assert_wrapped(&format!("PATH=/tmp/moved:$PATH providerfs run -- {client} init"));
    sh("providerfs wrap bin").fails(&["is no wrapper", "nothing was changed"]);
    sh("providerfs wrap /proc/none").fails(&["/proc/none", "that you may write to"]);
    assert_has(&sh("providerfs wrap other --name ../terraform").exits(2).err, &["give terraform, tofu or tflint"]);
}
