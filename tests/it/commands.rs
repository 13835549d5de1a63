//! `run`, `env`, `list`, `status` and `remove`, and the conventions that all commands share.

use crate::support::*;

tests![
    run_mounts_and_becomes_the_command: ANY,
    env_survives_a_shell_whatever_the_path: ANY,
    list_is_a_table_in_version_order: ANY,
    status_tells_each_state_apart: ANY,
    remove_takes_what_matches_or_nothing: ANY,
    misuse_exits_2_and_a_closed_pipe_is_no_failure: ANY,
    names_from_outside_cannot_forge_a_line: ANY,
    every_selection_takes_constraints_and_stars: ANY,
    tables_and_bars_fit_a_terminal: ANY,
    messages_read_as_a_person_would_write_them: ANY,
    run_warns_of_terragrunts_cache_server: ANY,
];

fn run_mounts_and_becomes_the_command() {
    need_fuse();
    let show = "sh -c 'echo $$ $TF_PLUGIN_CACHE_DIR $TFLINT_PLUGIN_DIR; exit 7'";
    let command = background(format!("exec providerfs run -- {show}"));
    let pid = command.pid();
    assert_eq!(command.wait().exits(7).out, format!("{pid} /tmp/cache /tmp/cache\n"));
    assert_eq!(mounts(), 1);
    let again = sh(format!("TFLINT_PLUGIN_DIR=/mine providerfs run {show}")).exits(7);
    assert!(again.out.ends_with(" /tmp/cache /mine\n") && again.err.is_empty(), "{again:?}");
    sh("providerfs run -- no-such-program").fails(&["no-such-program", "PATH"]);
}

fn env_survives_a_shell_whatever_the_path() {
    need_fuse();
    let path = "/tmp/it's a $(touch made) \"dir\", \\ with\nlines";
    let word = shlex::try_quote(path).unwrap();
    sh(format!("providerfs env {word}")).says(&["not mounted"]);
    let script = format!("providerfs mount {word} && eval \"$(providerfs env {word})\" && providerfs status --json");
    assert_eq!(sh(script).json()["mountpoint"], path);
    assert!(!fs::exists("made").unwrap());
    assert_eq!(
        sh("providerfs env --json --reuse-cached").json()["TF_PLUGIN_CACHE_MAY_BREAK_DEPENDENCY_LOCK_FILE"],
        "1"
    );
    assert_has(&sh("providerfs env --shell fish").ok(), &["set -gx TF_PLUGIN_CACHE_DIR '/tmp/cache';"]);
}

fn list_is_a_table_in_version_order() {
    assert_eq!((sh("providerfs list").ok(), list()), (String::new(), vec![]));
    for version in ["1.10.0", "1.9.0", "1.10.0-rc1"] {
        Package::small("demo", version).import();
    }
    Package::new("large", "1.0.0", noise(1, 3 << 19)).import();
    let table = sh("providerfs list").ok();
    let column = table.find("VERSION").unwrap();
    let versions: Vec<&str> = table.lines().map(|line| line[column..].split(' ').next().unwrap()).collect();
    assert_eq!(versions, ["VERSION", "1.9.0", "1.10.0-rc1", "1.10.0", "1.0.0"]);
    assert!(table.contains("1.5 MiB") && !table.contains('\x1b'), "{table}");
    assert_eq!(sh("providerfs list acme/demo@1.9").ok().lines().count(), 2);
}

fn status_tells_each_state_apart() {
    let state = |code| serde_json::from_str::<serde_json::Value>(&sh("providerfs status --json").exits(code).out);
    assert_eq!(state(1).unwrap()["state"], "unmounted");
    Package::small("demo", "1.0.0").import();
    mount("--no-passthrough");
    assert_eq!(state(0).unwrap()["state"], "serving");
    assert_has(&sh("providerfs status").ok(), &["Generation 1 (1 package,", "fallback: --no-passthrough is set"]);
    let server = server_pid();
    stop(server);
    assert_eq!(state(1).unwrap()["state"], "hung");
    signal(server, Signal::SIGCONT);
    assert_eq!(state(0).unwrap()["state"], "serving");
}

fn remove_takes_what_matches_or_nothing() {
    let [_, kept, _] = [("a", "1.0.0"), ("a", "2.0.0"), ("b", "1.0.0")].map(|(n, v)| Package::small(n, v).import());
    sh("providerfs remove acme/a acme/missing").fails(&["acme/missing", "nothing was removed", "providerfs list"]);
    sh("providerfs remove acme/a@1 acme/b").says(&["removed", "acme/b@1.0.0"]);
    assert_eq!((published(), generation()), (vec![kept.path()], 4));
}

fn misuse_exits_2_and_a_closed_pipe_is_no_failure() {
    for arguments in ["", "mont", "import", "run", "mount --allow-install bob", "unmount --timeout soon"] {
        let run = sh(format!("providerfs {arguments}")).exits(2);
        assert!(run.out.is_empty() && !run.err.is_empty(), "{run:?}");
    }
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert!(
        std::process::Command::new("providerfs").args(["list", "--json"]).stdout(writer).status().unwrap().success()
    );
    sh("providerfs list --json >/dev/full").fails(&["standard output", "No space left"]);
}

fn names_from_outside_cannot_forge_a_line() {
    mount("");
    let name = "x\n2030 ERROR forged \x1b[2J";
    assert_eq!(Puppet::named("evil\n\x1b[31m").call(&["mkdir", &format!("cache/{name}")]), Err(libc::EROFS));
    let import = sh(format!("providerfs import {}", shlex::try_quote(name).unwrap())).exits(1).err;
    for text in [read(status()["log"].as_str().unwrap()), sh("providerfs status").ok(), import] {
        assert!(text.contains("forged") && !text.contains('\x1b') && !text.contains("\n2030"), "{text}");
    }
}

fn every_selection_takes_constraints_and_stars() {
    for (name, version) in [("a", "1.0.0"), ("a", "2.0.0"), ("b", "1.5.0-rc1")] {
        Package::small(name, version).import();
    }
    let count = |selector: &str| sh(format!("providerfs list --json '{selector}'")).json().as_array().unwrap().len();
    assert_eq!(["acme/a@< 2.0", "acme/*", "*@~> 1.0", "*/b", "other/*"].map(count), [1, 3, 2, 1, 0]);
    assert_has(&sh("providerfs list 'acme/a@< two'").exits(2).err, &["version constraint"]);
    sh("providerfs pin '*@>= 1.2' && providerfs unpin 'acme/b*'").ok();
    sh("providerfs remove --dry-run 'acme/*'").fails(&["acme/a@2.0.0", "is pinned"]);
    sh("providerfs remove 'acme/*@< 2'").ok();
    assert_eq!(published(), [Package::small("a", "2.0.0").path()]);
}

fn on_terminal(columns: usize, command: &str) -> String {
    let output =
        sh(format!("NO_COLOR=1 TERM=xterm script -qec 'stty cols {columns} rows 50; {command}' /dev/null")).out;
    output.replace('\r', "")
}

fn tables_and_bars_fit_a_terminal() {
    let package = Package::new("a-provider-with-a-long-name", "10.20.30", noise(1, 2 << 20));
    let bar = on_terminal(80, &format!("providerfs import {}", package.pack_into("zips")));
    assert_has(&bar, &[&format!("@10.20.30 ({PLATFORM}) [")]);
    mount("");
    sh("rm -r cache/*").fails(&["Read-only"]);
    for command in ["list", "doctor", "generations", "status"] {
        let table = on_terminal(100, &format!("providerfs {command}"));
        // Only a single word, such as a path, may be too long.
        let fits =
            |line: &str| line.chars().count() <= 100 || line.trim().split(' ').count() == 1 || command == "generations";
        assert!(table.lines().count() > 1 && table.lines().all(fits), "{table}");
    }
    let words = |text: String| {
        text.split_whitespace().filter(|word| word.contains(char::is_alphabetic)).map(str::to_owned).collect::<Vec<_>>()
    };
    assert_eq!(words(on_terminal(100, "providerfs doctor")), words(sh("providerfs doctor").ok()));
    assert_has(&on_terminal(300, "providerfs list"), &["ORIGIN"]);
}

fn messages_read_as_a_person_would_write_them() {
    let package = Package::new("demo", "1.0.0", program("")).import();
    mount("--max-size 5G --min-idle 2h");
    Puppet::named("terraform").install(&package).unwrap();
    assert_has(&sh("providerfs status").ok(), &["--max-size=5G --min-idle=2h", "serving for", "1 rewrite,"]);
    assert_eq!(status()["options"][0], "--max-size=5000000000");
    sh("providerfs mount --max-size 6Gi").fails(&["without --max-size=6Gi"]);
    let mut running = Puppet::run(&package.executable()).unwrap();
    assert_eq!(running.call(&["mkdir", "cache/new"]), Err(libc::EROFS));
    for command in ["ps", "status", "unmount --timeout 0 2>&1 | sed 's/holds [^ ]*//g'"] {
        assert_has(&sh(format!("providerfs {command}")).out, &[" terraform-provider-demo"]);
    }
}

fn run_warns_of_terragrunts_cache_server() {
    need_fuse();
    let warns = |script: &str| sh(script).exits(0).err.contains("bypasses providerfs");
    assert!(warns("providerfs run -- true run --all --provider-cache plan"));
    assert!(warns("providerfs run -- sh -c 'true --terragrunt-provider-cache'"));
    assert!(warns("TG_PROVIDER_CACHE=1 providerfs run -- true"));
    assert!(!warns("providerfs run -- true --provider-cache=false --provider-cache-dir x"));
}
