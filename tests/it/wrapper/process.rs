//! Output, prompts and signals, which must reach the other side as if nothing stood between.

use super::{CORRECTION, demo, stand_in};
use crate::support::*;

tests![
    the_client_has_the_callers_own_streams: ANY,
    only_an_untrue_warning_is_corrected: ANY,
    a_prompt_on_a_terminal_is_answered: ANY,
    signals_reach_the_client_once: MOUNTED_AND_ALONE,
];

/// Runs the command on a terminal of this width.
fn on_terminal(command: &str) -> String {
    harness::need_program("script", "bsdutils");
    format!("script -qefc {} /dev/null", shlex::try_quote(&format!("stty cols 60; {command}")).unwrap())
}

fn the_client_has_the_callers_own_streams() {
    let _demo = demo();
    stand_in("terraform", terraform(), "for n in 0 1 2; do readlink /proc/$$/fd/$n; done");
    write("in", "");
    sh("cd p && providerfs run -- terraform init <../in >../out 2>../err").ok();
    assert_eq!(read("out"), "/tmp/in\n/tmp/out\n/tmp/err\n");
}

fn only_an_untrue_warning_is_corrected() {
    let (registry, demo, _) = demo();
    let (mirrored, _) = registry.small("mirrored", "1.0.0");
    mirrored.pack_into("mirror");
    install_from("filesystem_mirror {\npath = \"/tmp/mirror\"\n}\ndirect {\nexclude = [\"acme/mirrored\"]\n}");
    project_of("p", &[&demo, &mirrored]);
    for flag in ["", "-json", "-compact-warnings"] {
        let run = sh(wrapped(&format!("rm -rf p/.terraform*; {} {flag}", init(terraform(), "p")))).exits(0);
        let correction = run.err.lines().find(|line| line.starts_with(CORRECTION)).unwrap();
        assert!(run.out.contains("Incomplete lock file information") && correction.ends_with(": acme/demo"), "{run:?}");
    }
}

/// Starts an `init` on a terminal, and returns once it asks whether to move the state. It reads from `keys`.
fn asking() -> (Background, fs::File) {
    write(
        "p/terraform.tfstate",
        r#"{"version": 4, "serial": 1, "lineage": "x", "outputs": {"a": {"value": "b", "type": "string"}}}"#,
    );
    write("p/backend.tf", "terraform {\n  backend \"local\" {\n    path = \"moved\"\n  }\n}\n");
    sh("rm -f keys screen; mkfifo keys").ok();
    let command = on_terminal(&format!("cd p; TF_INPUT=1 exec {} init", terraform()));
    let run = background(format!("{} <keys >screen", wrapped(&command)));
    let keys = fs::File::options().write(true).open("keys").unwrap();
    wait_until("it asks", || fs::read_to_string("screen").is_ok_and(|screen| screen.contains("Enter a value:")));
    (run, keys)
}

fn a_prompt_on_a_terminal_is_answered() {
    use std::io::Write;
    let _demo = demo();
    let mac = LockKind::Mac.make(terraform(), "p").unwrap();
    let (run, mut keys) = asking();
    keys.write_all(b"\x03").unwrap();
    assert_eq!((run.wait().code, read(format!("p/{LOCK_FILE}"))), (1, mac), "{}", read("screen"));
    assert_has(&read("screen"), &["interrupted"]);

    let (run, mut keys) = asking();
    keys.write_all(b"yes\n").unwrap();
    run.wait().ok();
    assert!(fs::exists("p/moved").unwrap() && read(format!("p/{LOCK_FILE}")).matches("h1:").count() == 2);
}

fn signals_reach_the_client_once() {
    let _demo = demo();
    let mac = LockKind::Mac.make(terraform(), "p").unwrap();
    // A second interrupt would make a real client give up its clean stop, so this one counts them.
    let body = "trap 'echo INT; stop=1' INT\ntrap 'echo TERM; stop=1' TERM\ntrap 'echo USR1; stop=1' USR1\n\
                echo $$ >/tmp/started\nuntil [ $stop ]; do sleep 0.05; done\nfor _ in 1 2 3 4 5 6; do sleep 0.05; done\nexit 5";
    stand_in("terraform", terraform(), body);
    // Each goes to the wrapper alone, or to its whole process group.
    for (sent, group, code, out) in [
        ("INT", "", 5, "INT\n"),
        ("INT", "-", 5, "INT\n"),
        ("TERM", "", 5, "TERM\n"),
        ("TERM", "-", 5, "TERM\n"),
        ("USR1", "", 5, "USR1\n"),
        ("HUP", "", 129, ""),
        ("KILL", "", 137, ""),
    ] {
        write("started", "");
        let run = background("cd p && exec setsid env --default-signal providerfs run -- terraform init");
        let children = || {
            processes("terraform").into_iter().filter(|pid| process_field(*pid, "PPid") == Some(run.pid().to_string()))
        };
        wait_until("the client and the witness run", || read("started").ends_with('\n') && children().count() == 2);
        sh(format!("kill -s {sent} -- {group}{}", run.pid())).ok();
        assert_eq!(run.wait().exits(code).out, out);
        wait_until("the client has ended", || !is_alive(read("started").trim().parse().unwrap()));
        assert!(sent == "KILL" || read(format!("p/{LOCK_FILE}")) == mac, "{sent}");
    }
}
