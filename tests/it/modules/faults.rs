//! Interrupts, damage, outages, and disks that take nothing.

use super::*;

tests![
    an_interrupt_leaves_no_module_that_passes_for_whole: ANY,
    a_damaged_mirror_is_made_again: ANY,
    a_host_that_fails_is_reported_as_bare: ANY,
    a_full_or_read_only_store_ends_as_bare: ALONE,
    no_git_and_a_git_hook_end_as_bare: ANY,
];

fn an_interrupt_leaves_no_module_that_passes_for_whole() {
    let (host, _) = host_with("net");
    release_module("net", "v3", &[("modules/part/main.tf", &output("later"))]);
    sh("cp -r git/net git/private").ok();
    // The real git pauses at the command that has these words.
    let (real, pause) = (sh("command -v git").ok(), "touch /tmp/paused; sleep 600");
    write_script("bin/git", &format!("case \"$*\" in ${{PAUSE_AT:-never}}) {pause};; esac\nexec {real} \"$@\""));
    let private = host.url("private").replace("://", &format!("://{GIT_LOGIN}@"));
    let cases = [
        (format!("{}?ref=v1", host.url("net")), "clone*", Signal::SIGINT),
        (format!("{}?ref=v1&depth=1", host.url("net")), "submodule*", Signal::SIGTERM),
        // Here the default branch has been checked out, and the ref has not.
        (format!("{private}//modules/part?ref=v1"), "*checkout?[0-9a-fv]*", Signal::SIGKILL),
    ];
    for client in clients() {
        for (source, step, interrupt) in &cases {
            project_calling("p", &[&format!("git::{source}")]);
            sh(wrapped(&init(client, "p"))).ok();
            let whole = installed("p");
            let run = background(format!(
                "cd p; PAUSE_AT='{step}' exec setsid providerfs run -- {client} init -upgrade >/dev/null 2>&1"
            ));
            wait_until("git pauses", || fs::remove_file("paused").is_ok());
            nix::sys::signal::killpg(nix::unistd::Pid::from_raw(run.pid() as i32), *interrupt).unwrap();
            assert_ne!(run.wait().code, 0);
            // Not even a bare client is misled.
            sh(format!("cd p; unset TF_PLUGIN_CACHE_DIR; {client} plan")).fails(&["Module not installed"]);
            sh(format!("cd p; unset TF_PLUGIN_CACHE_DIR; {client} init")).ok();
            assert_eq!(installed("p"), whole, "{client} {step} {interrupt}");
        }
    }
}

fn a_damaged_mirror_is_made_again() {
    let (host, commit) = host_with("net");
    let sources = [&commit, "v1"].map(|name| format!("git::{}?ref={name}", host.url("net")));
    packs_of_init(&host, "p", &sources[0]);
    let damages = [
        "printf XXXX | dd of=$(echo repository/objects/pack/*.pack) bs=1 seek=200 conv=notrunc",
        "truncate -s 100 repository/objects/pack/*.idx",
        "rm repository/objects/pack/*.pack",
        "sed -i 1d repository/packed-refs",
        ": >mirror.json",
        "rm -r repository",
    ];
    for (index, damage) in damages.into_iter().enumerate() {
        sh(format!("cd store/modules/*; chmod -R u+w .; {damage}")).ok();
        for packs in [1, 0] {
            let (run, _, cost) = as_bare(&host, &format!("{} init", clients()[index % 3]), &[&sources[index % 2]]);
            assert_eq!((run.code, cost), (0, packs), "{damage}");
        }
    }
}

fn a_host_that_fails_is_reported_as_bare() {
    let (host, _) = host_with("net");
    let at = |name: &str| format!("git::{}?ref={name}", host.url("net"));
    for client in clients() {
        let init = format!("{client} init");
        sh("rm -rf store/modules").ok();
        host.traffic().fault = Some(Fault::Cut(300));
        project_calling("p", &[&at("v1")]);
        sh(wrapped(&format!("cd p; {init}"))).fails(&["exited with 128"]);
        assert!(mirrors().is_empty());
        for _ in ["cold", "warm"] {
            host.traffic().is_down = true;
            for name in ["v1", &"a".repeat(40)] {
                let (run, requests, _) = as_bare(&host, &init, &[&at(name)]);
                run.fails(&["exited with 128", "returned error: 503"]);
                assert_eq!((requests, fs::exists("p/.terraform/modules/m0").unwrap()), (1, false));
            }
            host.traffic().is_down = false;
            as_bare(&host, &init, &[&at("v1")]).0.ok();
        }
    }
}

fn a_full_or_read_only_store_ends_as_bare() {
    let (host, commit) = host_with("net");
    release_module("other", "v1", &[("main.tf", "")]);
    let sources = [format!("{}?ref={commit}", host.url("net")), format!("{}?ref=v1", host.url("other"))]
        .map(|url| format!("git::{url}"));
    small_store("1m");
    assert_eq!(packs_of_init(&host, "p", &sources[0]), 1);
    for fault in ["cat /dev/zero >store/filler || true", "rm store/filler; mount -o remount,ro store"] {
        sh(fault).ok();
        for client in clients() {
            let (run, _, packs) = as_bare(&host, &format!("{client} init"), &[&sources[0], &sources[1]]);
            assert_eq!((run.code, packs), (0, 1), "{fault}: {}", run.err);
        }
    }
    assert_eq!(sh("ls -A store/modules | wc -l").ok(), "1");

    // A project's own disk has no room for the clone.
    sh("mkdir small && mount -t tmpfs -o size=32k none small").ok();
    project_calling("small/p", &[&sources[0]]);
    sh(wrapped(&init(terraform(), "small/p"))).fails(&["No space left on device"]);
    assert!(!fs::exists("small/p/.terraform/modules/m0").unwrap());
}

fn no_git_and_a_git_hook_end_as_bare() {
    let (host, commit) = host_with("net");
    let source = format!("git::{}?ref={commit}", host.url("net"));
    packs_of_init(&host, "p", &source);
    for client in clients() {
        let without_git = format!("PATH=${{PATH%%:/usr/*}}; {client} init");
        as_bare(&host, &without_git, &[&source]).0.fails(&["git must be available"]);
        let (run, _, packs) = as_bare(&host, &format!("GIT_INDEX_FILE=.git/index {client} init"), &[&source]);
        assert_eq!((run.code, packs), (0, 1));
    }
}
