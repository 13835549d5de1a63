//! Tools that choose the client: mise, Terragrunt's `terraform_binary`, and GitHub's `setup-terraform`.

use serde_json::Value;

use super::in_place::install;
use super::{CORRECTION, demo, demo_project};
use crate::support::*;

tests![
    mise_activate_works_in_either_order: ANY,
    shims_work_in_either_order: ANY,
    mise_exec_and_tasks_are_wrapped: MOUNTED_AND_ALONE,
    mise_still_chooses_the_client: ANY,
    mise_still_installs_a_missing_version: ANY,
    doctor_names_what_mise_starts_bare: ANY,
    the_prompt_hook_disturbs_no_shell: ANY,
    doctor_names_a_terraform_binary: ANY,
    setup_terraform_is_wrapped_from_either_side: ANY,
];

const ENV: &str = "eval \"$(providerfs env)\"";
const INSTALLS: &str = "/tmp/home/.local/share/mise/installs";
/// Each project, with the program and the version that mise chooses there.
const PROJECTS: [(&str, &str, &str); 3] =
    [("old", "terraform", "1.3.9"), ("new", "terraform", "1.5.7"), ("open", "tofu", "1.9.1")];

/// Sets up the real mise, offline, with a client installed for each project and none on `PATH`.
fn set_up_mise() {
    sh(format!("ln -s {}/bin/mise bin/mise", harness::tool_prefix("mise-2026.4.3").display())).ok();
    write("home/.config/mise/config.toml", "[settings]\noffline = true\ntrusted_config_paths = ['/tmp']\n");
    for (project, program, version) in PROJECTS {
        let name = program.replace("tofu", "opentofu");
        let client = harness::tool_prefix(&format!("{name}-{version}")).join("bin").join(program);
        let directory = format!("{INSTALLS}/{name}/{version}");
        sh(format!("mkdir -p {directory} && ln -s {} {directory}", client.display())).ok();
        demo_project(project);
        write(format!("{project}/mise.toml"), format!("[tools]\n{name} = '{version}'\n"));
    }
    assert_has(&sh("mise reshim && cd old && mise exec -- terraform version").ok(), &["v1.3.9"]);
}

/// Requires that the script's `init` went through the wrapper, which alone completes a lock file without a download.
#[track_caller]
fn assert_wrapped(script: &str, inits: usize) -> String {
    sh("rm -rf */.terraform*").ok();
    let output = sh(format!("exec 2>&1; {script}")).ok();
    assert_eq!(output.matches("has been successfully initialized").count(), inits, "{script}\n{output}");
    assert_eq!(output.matches(CORRECTION).count(), inits, "{script}\n{output}");
    output
}

/// A script that types `commands` into an interactive shell, which has first read `profile`.
fn typed(shell: &str, profile: &[&str], commands: &str) -> String {
    harness::need_program(shell, shell);
    harness::need_program("script", "bsdutils");
    for file in [".bashrc", ".zshrc", ".config/fish/config.fish"] {
        write(format!("home/{file}"), profile.join("\n") + "\n");
    }
    // Without this directory, fish starts by reading every manual page.
    fs::create_dir_all("home/.local/share/fish/generated_completions").unwrap();
    write("typed", format!("{commands}; exit\n"));
    format!("TERM=dumb script -qec '{shell} -i' /dev/null <typed")
}

/// The two lines of a profile, in both orders.
fn profiles(shell: &str, flags: &str) -> [[String; 2]; 2] {
    let [env, mise] = match shell {
        "fish" => ["providerfs env --shell fish | source".into(), format!("mise activate fish {flags} | source")],
        _ => [ENV.into(), format!("eval \"$(mise activate {shell} {flags})\"")],
    };
    [[env.clone(), mise.clone()], [mise, env]]
}

/// Initializes each project from a child of the shell, as `make` would, and requires the project's own version.
#[track_caller]
fn assert_each_project_is_wrapped(start: impl Fn(&str) -> String) {
    // In fish, mise changes PATH only at the next prompt. The client must not read what has been typed ahead.
    let visit =
        |(project, program, _)| format!("cd /tmp/{project}\nsh -c '{program} version; {program} init' </dev/null");
    let output = assert_wrapped(&start(&PROJECTS.map(visit).join("; ")), PROJECTS.len());
    let places = PROJECTS.map(|(.., version)| output.find(&format!(" v{version}")));
    assert!(places[0].is_some() && places.is_sorted(), "{output}");
}

fn mise_activate_works_in_either_order() {
    let (registry, ..) = demo();
    set_up_mise();
    let installs = tree(INSTALLS);
    for shell in ["bash", "zsh", "fish"] {
        for [first, second] in profiles(shell, "") {
            assert_each_project_is_wrapped(|commands| typed(shell, &[&first, &second], commands));
        }
    }
    for [first, second] in profiles("bash", "") {
        assert_each_project_is_wrapped(|commands| bash(&format!("{first}\n{second}\n{commands}")));
    }
    // A desktop reads `.profile` once, and each terminal inherits only its variables.
    let activate = "eval \"$(mise activate bash)\"";
    assert_each_project_is_wrapped(|commands| format!("{ENV}; {}", typed("bash", &[activate], commands)));
    // One download is for Terraform's registry, and one for OpenTofu's.
    assert_eq!(registry.downloads(), 2);
    assert_eq!(tree(INSTALLS), installs);
}

fn shims_work_in_either_order() {
    let _demo = demo();
    set_up_mise();
    for shell in ["bash", "zsh", "fish"] {
        for [first, second] in profiles(shell, "--shims") {
            assert_each_project_is_wrapped(|commands| typed(shell, &[&first, &second], commands));
        }
    }
}

fn mise_exec_and_tasks_are_wrapped() {
    let _demo = demo();
    set_up_mise();
    write("mise.toml", "[tasks.init]\nrun = 'terraform init'\ndir = '{{cwd}}'\n");
    let activated = format!("{ENV}; eval \"$(mise activate bash)\";");
    for start in ["providerfs run --", &format!("{ENV};"), &activated, &format!("{activated} providerfs run --")] {
        for command in ["exec -- terraform init", "run init"] {
            assert_wrapped(&bash(&format!("cd old; {start} mise {command}")), 1);
        }
    }
    assert_wrapped(&bash(&format!("cd old; {activated} providerfs run -- terraform init")), 1);
    assert_wrapped("cd old && mise exec -- providerfs run -- terraform init", 1);
    sh("mise link terraform@1.15.5 /tmp/tools/terraform-1.15.5/bin").ok();
    let linked = "cd /tmp/p && providerfs run -- mise exec terraform@1.15.5 --";
    assert_has(&assert_wrapped(&format!("{linked} terraform init; {linked} terraform version"), 1), &["v1.15.5"]);
    assert!(sh("providerfs env --json --no-wrapper").json().get("MISE_SYSTEM_CONFIG_FILE").is_none());
    // The cache directory may be cleaned while a shell still names it.
    let cleaned = sh(format!("{ENV}; rm -r home/.cache/providerfs; cd old; mise exec -- terraform version"));
    assert_has(&cleaned.ok(), &["v1.3.9"]);
}

fn mise_still_chooses_the_client() {
    let _demo = demo();
    set_up_mise();
    write_script("system/terraform", "echo the system client");
    let shims = "/tmp/home/.local/share/mise/shims";
    for path in ["/tmp/system".into(), format!("/tmp/system:{shims}"), format!("{shims}:/tmp/system")] {
        for (directory, command) in [
            ("old", "mise exec -- terraform version"),
            ("old", "mise exec terraform@1.5.7 -- terraform version"),
            ("old", "mise exec -- sh -c 'terraform version'"),
            ("p", "mise exec -- terraform version"),
        ] {
            let answer = |start| sh(format!("cd {directory}; PATH={path}:$PATH {start} {command}")).ok();
            assert_eq!(answer("providerfs run --"), answer(""), "{path} {directory} {command}");
        }
    }
    // Scripts choose a client by which names exist.
    let names = "for d in old open p; do cd /tmp/$d; for n in terraform tofu; do type -t $n || echo none; done; done";
    let found = sh(bash(&format!("{ENV}; eval \"$(mise activate bash)\"; {names}"))).ok();
    assert_eq!(found.replace('\n', " "), "file none none file none none");
    write("infra-terraform/mise.toml", read("open/mise.toml") + "[env]\n_.path = ['./bin']\n");
    let names = "cd infra-terraform; providerfs run -- mise exec -- sh -c 'command -v terraform || echo none'";
    assert_eq!(sh(names).ok(), "none");
    // A terminal that opens in one project does not take that project's wrappers elsewhere.
    for shell in ["bash", "zsh", "fish"] {
        for [first, second] in profiles(shell, "") {
            let commands = "terraform init </dev/null\ncd /tmp/open\nsh -c 'echo \"found $(command -v terraform).\"'";
            assert_has(&assert_wrapped(&typed(shell, &["cd /tmp/old", &first, &second], commands), 1), &["found ."]);
        }
    }
    // Terragrunt prefers OpenTofu, which mise has, though not for this project.
    write("new/terragrunt.hcl", "");
    let terragrunt = format!("{} run --non-interactive -- init", tool("terragrunt-1.0.6"));
    let output = assert_wrapped(&bash(&format!("{ENV}; eval \"$(mise activate bash)\"; cd new; {terragrunt}")), 1);
    assert_has(&output, &["Terraform has been"]);
}

fn mise_still_installs_a_missing_version() {
    let _demo = demo();
    set_up_mise();
    let plugin = "home/.local/share/mise/plugins/terraform/bin";
    write_script(&format!("{plugin}/list-all"), "echo 1.3.9 1.5.7");
    let client = "/tmp/tools/terraform-$ASDF_INSTALL_VERSION/bin/terraform";
    write_script(&format!("{plugin}/install"), &format!("cd $ASDF_INSTALL_PATH && mkdir bin && ln -s {client} bin"));
    write("home/.config/mise/config.toml", "[settings]\nuse_versions_host = false\ntrusted_config_paths = ['/tmp']\n");
    // A new CI runner has no client at all.
    sh("cd home/.local/share/mise && rm -r installs shims").ok();
    assert_wrapped("cd old && providerfs run -- mise exec -- terraform init", 1);
    let activate = "eval \"$(mise activate bash)\"; cd new";
    assert_has(&sh(bash(&format!("{activate}; terraform version; true"))).ok(), &["v1.5.7"]);
    sh("mise uninstall terraform@1.5.7").ok();
    assert_has(
        &assert_wrapped(&bash(&format!("{ENV}; {activate}; terraform init; mise ls --installed")), 1),
        &["1.5.7 /tmp/new/mise.toml"],
    );
}

/// The warnings about the wrapper that `doctor` gives after `start`.
fn warnings(start: &str) -> Vec<String> {
    let findings: Vec<Value> =
        serde_json::from_value(sh(bash(&format!("{start} providerfs doctor --json"))).json()).unwrap();
    let warnings = findings.iter().filter(|one| one["check"] == "wrapper" && one["level"] != "ok");
    warnings.map(|one| one["message"].as_str().unwrap().to_owned()).collect()
}

/// Requires warnings with these parts, runs the `wrap` commands that they give, and requires that none is left.
#[track_caller]
fn follow_doctor(start: &str, parts: &[&str]) {
    let said = warnings(start).join("\n");
    assert_has(&said, parts);
    for command in said.split('`').filter(|command| command.starts_with("providerfs wrap")) {
        sh(command).ok();
    }
    assert_eq!(warnings(start), [""; 0]);
}

fn doctor_names_what_mise_starts_bare() {
    let _demo = demo();
    set_up_mise();
    let old = format!("{INSTALLS}/terraform/1.3.9/terraform");
    assert_has(&warnings("").concat(), &["mise starts", &old, "providerfs env"]);
    assert_eq!(warnings(&format!("{ENV}; eval \"$(mise activate bash)\"; cd old;")), [""; 0]);

    // A script has no prompt, so shims that it adds later stay in front.
    let shims = format!("{ENV}; eval \"$(mise activate bash --shims)\";");
    assert_eq!(warnings(&format!("{shims} {ENV};")), [""; 0]);
    assert_each_project_is_wrapped(|commands| bash(&format!("{shims} {ENV}; {commands}")));
    follow_doctor(&shims, &["it is not in front of", "mise/shims/terraform", "mise/shims/tofu"]);
    assert_each_project_is_wrapped(|commands| bash(&format!("{shims} {commands}")));
    sh(format!("providerfs wrap --undo {INSTALLS}")).ok();

    write("system/conf.d/site.toml", "[env]\nSITE = 'kept'\n");
    for setting in ["MISE_SYSTEM_CONFIG_DIR=/tmp/system", "MISE_SYSTEM_CONFIG_FILE=/tmp/system/conf.d/site.toml"] {
        assert_eq!(sh(format!("{setting} providerfs run -- mise exec -- printenv SITE")).ok(), "kept");
    }
    let odd = "cd old; XDG_CACHE_HOME='/tmp/{{' providerfs run --";
    assert_has(&sh(format!("{odd} mise exec -- terraform version")).ok(), &["v1.3.9"]);
    assert_has(&warnings(odd).concat(), &["would misread the path /tmp/{{"]);
    let site = format!("export MISE_SYSTEM_CONFIG_DIR=/tmp/system; {ENV}; eval \"$(mise activate bash)\";");
    follow_doctor(&site, &[&old, "a system configuration of its own, /tmp/system/conf.d/site.toml"]);
    assert_each_project_is_wrapped(|commands| bash(&format!("{site} {commands}")));
}

fn the_prompt_hook_disturbs_no_shell() {
    let _demo = demo();
    let client = terraform();
    for script in [format!("set -eu; {ENV}"), "eval $(providerfs env)".into()] {
        assert_wrapped(&format!("{script}; cd p; {client} init"), 1);
    }
    for profile in ["PROMPT_COMMAND='echo status=$?'", "readonly PROMPT_COMMAND='echo status=$?'"] {
        let commands =
            format!("(exit 7)\necho hooks=$(echo $PROMPT_COMMAND | grep -c 'hook.*hook'); cd p; {client} init");
        let output = assert_wrapped(&typed("bash", &["set -u", profile, ENV, ENV], &commands), 1);
        assert!(has(&output, "status=7") && has(&output, "hooks=0") && !has(&output, "bash:"), "{output}");
    }
    // A child shell inherits an exported variable, but not the function.
    for [before, after] in [["export PROMPT_COMMAND=true", ""], ["", "export PROMPT_COMMAND=\"true;$PROMPT_COMMAND\""]]
    {
        let output = sh(typed("bash", &[before, ENV, after], "echo left=$(printenv PROMPT_COMMAND).")).ok();
        assert_has(&output, &["left=true."]);
    }
}

fn doctor_names_a_terraform_binary() {
    let _demo = demo();
    install(CLIENTS[1], "opt/terraform");
    let init = format!("providerfs run -- {} run --non-interactive -- init", tool("terragrunt-1.0.6"));
    write(
        "root.hcl",
        "\u{feff}# terraform_binary = \"/old\"\r\nterraform_binary = \"/tmp/opt/terraform\" // pinned\r\n",
    );
    write("p/terragrunt.hcl", "include \"root\" {\n  path = find_in_parent_folders(\"root.hcl\")\n}\n");
    assert!(!sh(format!("cd p; {init} 2>&1")).ok().contains(CORRECTION));
    let parts = ["terraform_binary in /tmp/root.hcl starts /tmp/opt/terraform", "set TG_TF_PATH"];
    assert_has(&warnings("cd p; providerfs run --").concat(), &parts);

    let variable = "cd p; export TG_TF_PATH=/tmp/opt/terraform;";
    assert_has(&warnings(variable).concat(), &["TG_TF_PATH starts /tmp/opt/terraform"]);
    assert_wrapped(&format!("rm -r p/.terragrunt-cache; {variable} {init}"), 1);
    assert_eq!(warnings(&format!("{variable} providerfs run --")), [""; 0]);

    sh("mkdir repository && mv p root.hcl repository && ln -s repository/p p").ok();
    follow_doctor("providerfs run --", &["/tmp/repository/root.hcl starts /tmp/opt/terraform"]);
    assert_wrapped(&format!("rm -rf p/.terragrunt-cache; cd -P p; {init}"), 1);
    // A script whose providerfs has gone runs the bare client.
    sh("cp bin/providerfs . && ./providerfs wrap --in-place opt && rm providerfs").ok();
    follow_doctor("providerfs run --", &["starts /tmp/opt/terraform"]);

    write("repository/root.hcl", "terraform_binary = \"${get_env(\"TOOLS\")}/terraform\"\n");
    assert_has(&sh("providerfs doctor").ok(), &["root.hcl was not checked"]);
}

/// Like the action's Node script, this runs the renamed client as a child with pipes for its output, records that
/// output and the status for the step, and exits with 0 or 1.
const SETUP_TERRAFORM: &str = r#"
output=$("$TERRAFORM_CLI_PATH/terraform-bin" "$@" </dev/null)
status=$?
printf '%s\n' "$output"
printf 'stdout<<END\n%s\nEND\nexitcode<<END\n%s\nEND\n' "$output" $status >>"$GITHUB_OUTPUT"
[ $status = 0 ] || [ $status = 2 ]"#;

fn setup_terraform_is_wrapped_from_either_side() {
    let _demo = demo();
    install(CLIENTS[1], "action/terraform-bin");
    write_script("action/terraform", SETUP_TERRAFORM);
    let action = "export TERRAFORM_CLI_PATH=/tmp/action GITHUB_OUTPUT=/tmp/outputs PATH=/tmp/action:$PATH;";
    assert_wrapped(&format!("{action} cd p; providerfs run -- terraform init"), 1);
    assert_eq!(read("outputs").matches("exitcode<<").count(), 1);
    assert_eq!(warnings(&format!("{action} providerfs run --")), [""; 0]);

    let earlier = format!("{ENV}; {action}");
    let said = sh(format!("{earlier} providerfs wrap --in-place $TERRAFORM_CLI_PATH && providerfs wrap --undo action"));
    said.says(&["wrapped /tmp/action/terraform-bin", "skipped /tmp/action/terraform,"]);
    follow_doctor(&earlier, &["not in front of /tmp/action/terraform;", "--in-place /tmp/action/terraform-bin"]);
    assert_wrapped(&format!("{earlier} cd p; terraform init"), 1);
    assert_wrapped(&format!("{earlier} cd p; providerfs run -- terraform init"), 1);
}
