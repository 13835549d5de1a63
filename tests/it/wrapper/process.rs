//! Output, prompts and signals, which must reach the other side as if nothing stood between.

use super::{demo, remarks};
use crate::support::*;

tests![
    output_differs_only_in_where_providers_came_from: ANY,
    a_warning_that_is_still_true_stays: ANY,
    a_prompt_on_a_terminal_is_answered: ANY,
    signals_reach_the_client_once: ANY,
];

/// Without empty lines, those that tell of one provider or its signature, and times.
fn settled(text: &str) -> Vec<String> {
    let is_kept = |line: &&str| {
        !line.replace("\x1b[0m", "").trim().is_empty()
            && !["acme/demo v", "sign", "downloading"].iter().any(|word| line.contains(word))
    };
    let lines = text.lines().filter(is_kept);
    lines.map(|line| line.split("\"@timestamp\"").next().unwrap().to_owned()).collect()
}

/// Runs the command on a terminal of this width.
fn on_terminal(command: &str) -> String {
    harness::need_program("script", "bsdutils");
    format!("script -qefc {} /dev/null", shlex::try_quote(&format!("stty cols 60; {command}")).unwrap())
}

fn output_differs_only_in_where_providers_came_from() {
    let _demo = demo();
    // This gives a warning of its own, which must stay.
    let deprecated = "provider \"p0\" {\n  version = \"1.0.0\"\n}\n";
    for client in CLIENTS.map(tool) {
        let has_json = !["terraform-1.5.7", "terraform-1.3.9"].contains(&client);
        let mut commands = ["", "-no-color", "-compact-warnings"].map(|flag| format!("{client} init {flag}")).to_vec();
        commands.push(on_terminal(&format!("{client} init")));
        commands.extend(has_json.then(|| format!("{client} init -json")));
        for (index, command) in commands.iter().enumerate() {
            write("p/old.tf", if index % 2 == 0 { deprecated } else { "" });
            let script = format!("cd p && rm -rf .terraform* && unset TF_CLI_ARGS && {command}");
            let bare = sh(format!("unset TF_PLUGIN_CACHE_DIR; {script}"));
            let run = sh(wrapped(&script));
            assert_eq!(
                (run.code, settled(&run.out), &remarks(&run)),
                (bare.code, settled(&bare.out), &bare.err),
                "{command}"
            );
            assert!(!run.out.contains("unauthenticated"), "{}", run.out);
        }
    }
}

fn a_warning_that_is_still_true_stays() {
    let (registry, demo, _) = demo();
    let (mirrored, _) = registry.small("mirrored", "1.0.0");
    mirrored.pack_into("mirror");
    install_from("filesystem_mirror {\npath = \"/tmp/mirror\"\n}\ndirect {\nexclude = [\"acme/mirrored\"]\n}");
    project_of("p", &[&demo, &mirrored]);
    for flag in ["", "-json"] {
        let out = sh(wrapped(&format!("rm -rf p/.terraform*; {} {flag}", init(terraform(), "p")))).ok();
        let (_, warning) = out.split_once("Incomplete lock file information").unwrap();
        assert!(warning.contains("- acme/mirrored") && !warning.contains("acme/demo"), "{out}");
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
    let client = format!(
        "#!/bin/sh\n[ $1 = version ] && exec {} version\ntrap 'echo INT; stop=1' INT\ntrap 'echo TERM; stop=1' TERM\n\
         echo $$ >/tmp/started\nuntil [ $stop ]; do sleep 0.05; done\nsleep 0.2\nexit 5\n",
        terraform()
    );
    write("bin/terraform", client);
    sh("chmod +x bin/terraform").ok();
    for (sent, code, out) in [
        (Signal::SIGINT, 5, "INT\n"),
        (Signal::SIGTERM, 5, "TERM\n"),
        (Signal::SIGHUP, 129, ""),
        (Signal::SIGKILL, 137, ""),
    ] {
        write("started", "");
        let run = background("cd p && exec env --default-signal providerfs run -- terraform init");
        wait_until("the client runs", || read("started").ends_with('\n'));
        signal(run.pid(), sent);
        assert_eq!(run.wait().exits(code).out, out);
        wait_until("the client has ended", || !is_alive(read("started").trim().parse().unwrap()));
        assert!(sent == Signal::SIGKILL || read(format!("p/{LOCK_FILE}")) == mac, "{sent}");
    }
}
