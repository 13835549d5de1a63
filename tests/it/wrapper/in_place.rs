//! `wrap --in-place`, for a client that is started by its path.

use super::placing::assert_wrapped;
use super::{demo, demo_project};
use crate::support::*;

tests![
    a_client_is_wrapped_and_restored_exactly: ANY,
    it_works_with_no_mount: ALONE,
    the_client_gets_what_the_script_got_with_or_without_providerfs: ANY,
    a_provisioner_gets_the_callers_shell_options: ANY,
    a_providerfs_that_is_being_replaced_leaves_the_bare_client: ANY,
    a_shell_that_would_drop_a_variable_is_refused: ANY,
    a_tree_of_versions_is_wrapped_but_not_its_shims: ANY,
    an_installer_has_the_last_word: ANY,
    a_kill_at_any_step_leaves_a_working_client: ANY,
    wraps_and_undos_at_once_fail_no_run: ANY,
    a_refusal_changes_nothing: ANY,
    an_edited_script_keeps_its_client: ANY,
    undo_waits_for_the_watcher_to_end: ANY,
];

/// Copies a pinned client to `path`. The tools themselves are shared between tests, and must not be wrapped.
pub fn install(client: &str, path: &str) {
    sh(format!("install -D bin/{} {path}", tool(client))).ok();
}

/// All that `--undo` must restore.
fn listing(directory: &str) -> String {
    sh(format!("find {directory} ! -type d -printf '%p %i %n %m %U:%G %T@ %s %l\\n' | sort")).ok()
}

#[track_caller]
fn assert_version(program: &str, version: &str) {
    assert_has(&sh(format!("{program} version")).ok(), &[version]);
}

fn a_client_is_wrapped_and_restored_exactly() {
    harness::need_root();
    let _demo = demo();
    install(CLIENTS[0], "opt/terraform");
    sh("chown 1001:1002 opt/terraform && chmod 750 opt/terraform && touch -d 2020-01-01 opt/terraform").ok();
    let before = listing("opt");
    sh("providerfs wrap --in-place opt/terraform").says(&["wrapped /tmp/opt/terraform"]);
    assert_eq!(sh("stat -c '%a %u:%g' opt/terraform").ok(), "750 1001:1002");
    let after = listing("opt");
    sh("providerfs wrap --in-place opt").says(&["is wrapped already"]);
    assert_eq!(listing("opt"), after);
    assert_wrapped("../opt/terraform init");
    assert_eq!(sh("ls home/.cache/providerfs | grep -c version-").ok(), "1");
    // With a second wrapper in front, the init is still handled once.
    assert_wrapped("PATH=/tmp/opt:$PATH providerfs run -- terraform init");
    assert_wrapped("providerfs run -- /tmp/opt/terraform init");
    write_script("shims/terraform", "/tmp/opt/terraform \"$@\"");
    assert_wrapped("PATH=/tmp/shims:$PATH providerfs run -- terraform init");
    // The mount lets the client install under its second name.
    demo_project("bare");
    sh("cd bare && ../opt/terraform-unwrapped.* init").ok();
    assert_eq!(counter("rewrites"), 1);

    sh("providerfs wrap --in-place opt/terraform --undo").says(&["restored /tmp/opt/terraform"]);
    sh("providerfs wrap --undo opt").says(&["is not wrapped"]);
    assert_eq!(listing("opt"), before);
}

fn it_works_with_no_mount() {
    let _demo = demo();
    install(CLIENTS[4], "opt/tofu1.9.1");
    sh("providerfs wrap --in-place opt && cd p && PROVIDERFS_NO_MOUNT=1 ../opt/tofu1.9.1 init").ok();
    assert_has(&sh("readlink p/.terraform/providers/*/*/*/*/*").ok(), &["/tmp/store/"]);
}

fn the_client_gets_what_the_script_got_with_or_without_providerfs() {
    let _demo = demo();
    let odd = "\"it's \\$odd\n`printf '\\377'`\"";
    install(CLIENTS[0], "opt/terraform");
    sh(format!("mkdir {odd} && cp bin/providerfs {odd} && ./{odd}/providerfs wrap --in-place opt")).ok();
    sh(format!("mv opt {odd}/moved && ln -s ../{odd}/moved/terraform bin/terraform")).ok();
    assert_wrapped(&format!("../{odd}/moved/terraform init"));
    assert_wrapped("terraform init");
    write("q/main.tf", "variable \"a-b\" { default = \"lost\" }\nvariable \"c\" {}\n");
    write("startup", "echo read a startup file");
    let console = "echo '[var.a-b, var.c]' | env TF_VAR_a-b=kept BASH_ENV=/tmp/startup PATH=/none /tmp/bin/terraform";
    for _without_providerfs in [false, true] {
        let run = sh(format!("{console} -chdir=q console -var 'c=*  $x'")).exits(0);
        assert_eq!((run.out.as_str(), run.err.as_str()), ("[\n  \"kept\",\n  \"*  $x\",\n]\n", ""));
        sh("terraform no-such-command").fails(&["no command named"]);
        sh(format!("rm -f {odd}/providerfs")).ok();
    }
    sh(format!("providerfs wrap --in-place {odd}")).says(&["wrapped"]);
    assert_wrapped("terraform init");
}

fn a_provisioner_gets_the_callers_shell_options() {
    install(CLIENTS[0], "opt/terraform");
    sh("mkdir own && cp bin/providerfs own && own/providerfs wrap --in-place opt").ok();
    let provisioner = "provisioner \"local-exec\" {\ncommand = \"shopt -q nullglob || exit 0; false | true; true\"";
    write(
        "p/main.tf",
        format!("resource \"terraform_data\" \"a\" {{\n{provisioner}\ninterpreter = [\"bash\", \"-c\"]\n}}\n}}\n"),
    );
    let (bare, options) = (format!("bin/{}", terraform()), "env SHELLOPTS=errexit:pipefail BASHOPTS=nullglob");
    for _without_providerfs in [false, true] {
        for client in [&bare, "opt/terraform"] {
            let apply =
                |settings: &str| sh(format!("rm -f p/*.tfstate*; {settings} {client} -chdir=p apply -auto-approve"));
            apply(options).fails(&["exit status 1"]);
            apply("").ok();
        }
        sh("rm -f own/providerfs").ok();
    }
    assert_version(&format!("mv opt a=b && PATH=/tmp/a=b:$PATH {options} terraform"), "v1.15.5");
}

fn a_providerfs_that_is_being_replaced_leaves_the_bare_client() {
    install(CLIENTS[2], "opt/terraform");
    sh("mkdir own && cp bin/providerfs own && own/providerfs wrap --in-place opt").ok();
    assert_version("exec 3>>own/providerfs; opt/terraform", "v1.3.9");
    assert_version(": >own/providerfs; opt/terraform", "v1.3.9");
}

fn a_shell_that_would_drop_a_variable_is_refused() {
    harness::need_root();
    harness::need_program("dash", "dash");
    install(CLIENTS[2], "opt/terraform");
    let before = listing("opt");
    // A machine whose /bin has only `env` and this shell, as `sh`.
    let wrap_with = |shell: &str| {
        let own = format!("mkdir -p only && cp -L /bin/{shell} only/sh && cp /usr/bin/env only");
        sh(format!("{own} && unshare -m sh -c 'mount --bind only /bin && exec providerfs wrap --in-place opt'"))
    };
    wrap_with("dash").fails(&["TF_VAR_a-b", "install bash"]);
    assert_eq!(listing("opt"), before);
    wrap_with("bash").says(&["wrapped"]);
    assert_eq!(sh("head -1 opt/terraform").ok(), "#!/bin/sh");
    assert_version("opt/terraform", "v1.3.9");
}

fn a_tree_of_versions_is_wrapped_but_not_its_shims() {
    let _demo = demo();
    install(CLIENTS[1], "installs/terraform/1.5.7/bin/terraform");
    sh(format!("cd installs && ln -s 1.5.7 terraform/latest && ln -s ../bin/{} tofu1.11.5", tofu())).ok();
    sh("cd installs && ln -s terraform/1.5.7/bin/terraform terraform1.5 && ln -s /usr/bin/env tflint").ok();
    write_script("installs/shims/terraform", "exec \"$0-real\"");
    let before = listing("installs");
    sh("providerfs wrap --in-place installs").says(&[
        "wrapped /tmp/installs/terraform/1.5.7/bin/terraform",
        "wrapped /tmp/installs/tofu1.11.5",
        "terraform1.5 is wrapped already",
        "skipped /tmp/installs/shims/terraform, which is a script or a shim",
        "skipped /tmp/installs/tflint",
    ]);
    for client in ["terraform/latest/bin/terraform", "terraform1.5", "tofu1.11.5"] {
        assert_wrapped(&format!("../installs/{client} init"));
    }
    sh("providerfs wrap --undo installs/terraform1.5").fails(&["undo /tmp/installs/terraform/1.5.7/bin/terraform"]);
    sh("providerfs wrap --undo installs").ok();
    assert_eq!(listing("installs"), before);
}

fn an_installer_has_the_last_word() {
    let (old, new) = (tool(CLIENTS[2]), tool(CLIENTS[1]));
    install(old, "opt/terraform");
    // Atlantis unpacks each version under one name, and then renames it.
    sh("providerfs wrap --in-place opt && mv opt/terraform opt/terraform1.3.9").ok();
    install(new, "opt/terraform");
    sh("providerfs wrap --in-place opt").ok();
    assert_version("opt/terraform1.3.9", "v1.3.9");
    assert_version("opt/terraform", "v1.5.7");
    sh("providerfs wrap --undo opt").ok();
    assert_version("opt/terraform1.3.9", "v1.3.9");
    assert_eq!(sh("ls -A opt").ok(), "terraform\nterraform1.3.9");

    // This installer writes through the script, and a wrap comes when it is halfway.
    sh(format!("rm opt/terraform1.3.9 && providerfs wrap --in-place opt && head -c 50M bin/{old} >opt/terraform")).ok();
    sh("providerfs wrap --in-place opt").fails(&["cut short", "once it is installed"]);
    sh(format!("cat bin/{old} >opt/terraform && providerfs wrap --in-place opt")).says(&["wrapped"]);
    assert_version("opt/terraform", "v1.3.9");
    install(new, "opt/terraform");
    sh("providerfs wrap --undo opt").says(&["is not wrapped"]);
    assert_version("opt/terraform", "v1.5.7");
    assert_eq!(sh("ls -A opt").ok(), "terraform");
}

fn a_kill_at_any_step_leaves_a_working_client() {
    harness::need_program("strace", "strace");
    install(CLIENTS[2], "opt/terraform");
    let before = listing("opt");
    let (link, rename, unlink) = ("linkat", "?rename,?renameat,renameat2", "?unlink,unlinkat");
    let steps = [("in-place", "fchown"), ("in-place", link), ("in-place", rename), ("undo", rename), ("undo", unlink)];
    for (flag, calls) in steps {
        for next in ["in-place", "undo"] {
            if flag == "undo" {
                sh("providerfs wrap --in-place opt").ok();
            }
            let strace = format!("strace -o /dev/null -e 'inject={calls}:signal=KILL'");
            assert_eq!(sh(format!("{strace} providerfs wrap --{flag} opt")).code, 137, "{flag} {calls}");
            assert_version("opt/terraform", "v1.3.9");
            sh(format!("providerfs wrap --{next} opt && providerfs wrap --undo opt")).ok();
            assert_eq!(listing("opt"), before, "{flag} {calls} {next}");
        }
    }
}

fn wraps_and_undos_at_once_fail_no_run() {
    install(CLIENTS[2], "opt/terraform");
    let before = listing("opt");
    sh("mkfifo input && mkdir q").ok();
    let running = background("exec opt/terraform -chdir=q console <>input");
    wait_until("the client runs", || !processes("terraform").is_empty());
    for other in ["opt/terraform version", "providerfs wrap --undo opt"] {
        let scripts = [other, "providerfs wrap --in-place opt"];
        all_pass(in_parallel(6, scripts.into_iter().cycle().take(24).map(String::from)));
    }
    assert!(is_alive(running.pid()));
    let unwrapped = sh("providerfs wrap --in-place opt && ls opt/terraform-unwrapped.*").ok();
    sh("providerfs wrap --undo opt").ok();
    assert_eq!(listing("opt"), before);
    // This is what a script does that started before the undo.
    assert_version(&format!("providerfs --as-wrapper-of {unwrapped}"), "v1.3.9");
}

fn a_refusal_changes_nothing() {
    harness::need_root();
    install(CLIENTS[2], "opt/terraform");
    write_script("opt/tofu", "true");
    write("other/notes", "");
    let before = listing("opt");
    sh("providerfs wrap --in-place none").fails(&["/tmp/none", "check the path"]);
    sh("providerfs wrap --in-place other").fails(&["there is no terraform, tofu or tflint in other"]);
    sh("providerfs wrap --in-place other/notes").fails(&["is not named like a client"]);
    sh("providerfs wrap --in-place opt/tofu").fails(&["a script or a shim"]);
    let as_other = as_user(1001, "providerfs wrap --in-place opt");
    sh(&as_other).fails(&["/tmp/opt/terraform", "its directory cannot be written"]);
    sh(format!("chmod 777 opt && {as_other}")).fails(&["it belongs to 0:0", "run this as its owner"]);
    sh("mkdir ro && mount --bind -o ro opt ro && providerfs wrap --in-place ro").fails(&["cannot be written"]);
    assert_eq!(listing("opt"), before);
    sh(format!("chown 1001 opt/terraform && {as_other}")).says(&["wrapped /tmp/opt/terraform"]);
    sh("providerfs wrap --undo ro").fails(&["cannot be written"]);
    sh("rm opt/terraform-unwrapped.* && providerfs wrap --undo opt").fails(&["is gone; install it again"]);
    assert_has(&sh("opt/terraform version").exits(127).err, &["cannot run", "terraform-unwrapped"]);
}

fn an_edited_script_keeps_its_client() {
    install(CLIENTS[1], "opt/terraform");
    sh("providerfs wrap --in-place opt && sed -i '1a export TF_IN_AUTOMATION=1' opt/terraform").ok();
    sh("providerfs wrap --in-place opt").fails(&["is a script or a shim"]);
    sh("providerfs wrap --undo opt").fails(&["has been edited", "rename terraform-unwrapped."]);
    assert_version("opt/terraform", "1.5.7");
    sh("mv opt/terraform-unwrapped.* opt/terraform && providerfs wrap --undo opt").says(&["is not wrapped"]);
    assert_version("opt/terraform", "1.5.7");
}

fn undo_waits_for_the_watcher_to_end() {
    install(CLIENTS[1], "opt/terraform1.5.7");
    let before = listing("opt");
    sh(format!(
        "export PROVIDERFS_WATCH=/tmp/opt; providerfs wrap front --name {0}; front/{0} version",
        tool(CLIENTS[0])
    ))
    .ok();
    wait_until("it is wrapped", || fs::metadata("opt/terraform1.5.7").unwrap().len() < 9999);
    for path in ["opt", "opt/terraform1.5.7"] {
        sh(format!("providerfs wrap --undo {path}"))
            .fails(&["would wrap the clients in /tmp/opt again", "PROVIDERFS_WATCH"]);
    }
    let watcher = processes("providerfs")[0];
    signal(watcher, Signal::SIGKILL);
    wait_until("it has ended", || !is_alive(watcher));
    sh("providerfs wrap --undo opt && rm -rf opt/.providerfs").says(&["restored"]);
    assert_eq!(listing("opt"), before);
}
