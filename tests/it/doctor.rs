//! Each finding of `doctor`, provoked.

use serde_json::Value;

use crate::support::harness::{NOBODY, open_fuse_to_everybody};
use crate::support::*;

tests![
    a_healthy_machine_has_no_findings: PASSTHROUGH,
    nor_has_a_private_laptop: ROOTLESS,
    a_missing_device: ANY,
    each_cause_is_true_and_told_once: ANY,
    apparmor_is_named_where_it_is_in_the_way: ANY,
    a_plugin_that_the_mount_could_not_adopt: ANY,
    what_a_user_without_root_lacks: ANY,
    why_passthrough_is_off: ANY,
    a_dead_mount: ANY,
    a_cache_that_points_elsewhere: ANY,
    one_directory_as_cache_and_mirror: ANY,
    terragrunts_cache_server: ANY,
    a_store_on_a_network_filesystem: ANY,
    a_low_disk_and_a_newer_store: ANY,
    executables_for_another_machine: ANY,
    a_client_that_needs_emulation: ANY,
    troubleshooting_quotes_messages_that_exist: ANY,
];

/// Requires this finding, and the exit status that goes with it.
#[track_caller]
fn finds(script: &str, check: &str, level: &str, parts: &[&str]) {
    let run = sh(script.replace("doctor", "providerfs doctor --json"));
    let findings: Vec<Value> = serde_json::from_str(&run.out).unwrap_or_else(|_| panic!("{run:?}"));
    let is_it = |one: &Value| {
        one["check"] == check
            && one["level"] == level
            && parts.iter().all(|part| has(one["message"].as_str().unwrap(), part))
    };
    assert!(findings.iter().any(is_it), "{}", run.out);
    assert_eq!(run.code == 1, findings.iter().any(|one| one["level"] == "problem"));
}

fn a_healthy_machine_has_no_findings() {
    finds("doctor", "mount", "warning", &["providerfs mount /tmp/cache"]);
    assert!(!fs::exists("store").unwrap());
    small_store("3g");
    sh(format!("providerfs import {}", NULL.zip().display())).ok();
    sh(format!("ln -s {} bin/terraform", terraform())).ok();
    mount("");
    let table = sh(wrapped("providerfs doctor")).ok();
    assert_eq!(table.lines().filter(|line| line.split_whitespace().nth(1) == Some("ok")).count(), 14, "{table}");
}

fn faults(script: &str) -> Vec<String> {
    let findings: Vec<Value> =
        serde_json::from_str(&sh(script.replace("doctor", "providerfs doctor --json")).out).unwrap();
    let faults = findings.iter().filter(|one| one["level"] != "ok" && one["check"] != "disk");
    faults.map(|one| one["check"].as_str().unwrap().to_owned()).collect()
}

fn nor_has_a_private_laptop() {
    mount("");
    assert_eq!(faults("doctor"), [""; 0]);
}

fn each_cause_is_true_and_told_once() {
    need_root();
    open_fuse_to_everybody();
    let sandboxed = |script: &str| as_user(NOBODY, &format!("TF_PLUGIN_CACHE_DIR= setpriv --no-new-privs {script} "));
    finds(&sandboxed("doctor"), "fusermount", "warning", &["no_new_privs"]);
    assert_eq!(faults(&sandboxed("doctor")), ["fusermount"]);
    sh(sandboxed("providerfs mount cache")).fails(&["no_new_privs", "--no-mount"]);
    let said = sh("TF_CLI_CONFIG_FILE=missing providerfs doctor 2>&1").out;
    assert_eq!(said.matches("missing does not exist").count(), 1, "{said}");
    sh("cp /bin/true bin/fusermount3").ok();
    hide_fuse();
    assert_eq!(faults(&as_user(NOBODY, "TF_PLUGIN_CACHE_DIR= doctor ")), ["device"]);
}

/// This machine has no such profile, so its files are made up, and the refusal is fusermount3's own of a directory of root's.
fn apparmor_is_named_where_it_is_in_the_way() {
    need_root();
    open_fuse_to_everybody();
    write("module/apparmor/parameters/enabled", "Y\n");
    write("etc/apparmor.d/fusermount3", "");
    sh("mkdir work && mount --bind module /sys/module && mount -t tmpfs -o mode=755 none /srv && mkdir /srv/cache")
        .ok();
    sh("cp -a /etc/passwd /etc/group etc && mount --bind etc /etc").ok();
    finds(
        &as_user(NOBODY, "doctor /srv/cache"),
        "fusermount",
        "warning",
        &["AppArmor", "/run/user", "local/fusermount3"],
    );
    sh(as_user(NOBODY, "providerfs mount /srv/cache")).fails(&["AppArmor's profile", "mount in one of those"]);
    finds(&as_user(NOBODY, "doctor "), "fusermount", "ok", &[]);
    sh(as_user(NOBODY, "providerfs mount")).ok();
}

fn a_plugin_that_the_mount_could_not_adopt() {
    need_root();
    write("home/.tflint.d/plugins/tflint-ruleset-own", "#!/bin/sh\n");
    mount("--allow-other");
    let script = as_user(NOBODY, "TFLINT_PLUGIN_DIR=/tmp/cache doctor ");
    finds(&script, "tflint", "warning", &["lacks tflint-ruleset-own", "providerfs import /tmp/home/.tflint.d/plugins"]);
    sh("providerfs import home/.tflint.d/plugins").ok();
    assert!(!faults(&script).contains(&"tflint".to_owned()));
}

fn a_missing_device() {
    finds("mount -t tmpfs none /dev; doctor", "device", "warning", &["/dev/fuse", "modprobe fuse"]);
}

fn what_a_user_without_root_lacks() {
    need_root();
    open_fuse_to_everybody();
    sh("echo '#user_allow_other' >conf && mount --bind conf /etc/fuse.conf").ok();
    let user = |script| as_user(NOBODY, &format!("{script} "));
    finds(&user("doctor"), "allow-other", "ok", &["user_allow_other", "/etc/fuse.conf"]);
    finds(&user("doctor"), "fusermount", "ok", &["fusermount3"]);
    finds(&user("doctor"), "passthrough", "ok", &["mount as root"]);
    finds(&user("PATH=/tmp/bin doctor"), "fusermount", "warning", &["fuse3 package"]);
    sh("cp /bin/true bin/fusermount3 && echo user_allow_other >>conf").ok();
    finds(&user("doctor"), "fusermount", "warning", &["not setuid root"]);
    finds(&user("doctor"), "allow-other", "ok", &["may be shared"]);
}

fn why_passthrough_is_off() {
    finds("setarch --uname-2.6 doctor", "passthrough", "ok", &["older than Linux 6.9"]);
    mount("--no-passthrough");
    finds("doctor", "passthrough", "ok", &["--no-passthrough is set"]);
}

fn a_dead_mount() {
    mount("");
    processes("providerfs").into_iter().for_each(|pid| signal(pid, Signal::SIGKILL));
    wait_until("they have died", || processes("providerfs").is_empty());
    finds("doctor", "mount", "problem", &["is dead", "providerfs mount /tmp/cache"]);
}

fn a_cache_that_points_elsewhere() {
    mount("");
    finds(
        "TF_PLUGIN_CACHE_DIR=/tmp/other doctor",
        "cache-dir",
        "problem",
        &["bypass /tmp/cache", "providerfs env /tmp/cache"],
    );
    finds("TF_PLUGIN_CACHE_DIR= doctor", "cache-dir", "warning", &["is not set", "providerfs env /tmp/cache"]);
    write("home/.terraformrc", "plugin_cache_dir = \"${HOME}/../$NAME\"");
    finds("NAME=cache TF_PLUGIN_CACHE_DIR= doctor", "cache-dir", "ok", &["plugin_cache_dir is /tmp/cache"]);
}

fn one_directory_as_cache_and_mirror() {
    let package = Package::small("demo", "1.0.0").import();
    mount("");
    sh("providerfs mount second && mkdir -p home/.terraform.d && ln -s /tmp/cache home/.terraform.d/plugins").ok();
    finds("doctor", "mirror", "problem", &[".terraform.d/plugins is both", "unset TF_PLUGIN_CACHE_DIR"]);
    install_from_directory("/tmp/second");
    finds("doctor", "mirror", "problem", &["/tmp/second is both"]);
    install_from_directory("/tmp/cache");
    finds("doctor", "mirror", "problem", &["cannot install existing provider directory"]);
    project_of("p", &[&package]);
    sh(init(terraform(), "p")).fails(&["cannot install existing provider directory", "to itself"]);
    write("home/.terraformrc", "a = b");
    finds("doctor", "mirror", "problem", &[".terraformrc:1"]);
}

fn terragrunts_cache_server() {
    finds("TG_PROVIDER_CACHE=false doctor", "terragrunt", "ok", &[]);
    finds(
        "TERRAGRUNT_PROVIDER_CACHE=1 doctor",
        "terragrunt",
        "warning",
        &["bypasses", "unset TERRAGRUNT_PROVIDER_CACHE"],
    );
    finds(
        "TG_PROVIDER_CACHE=true TG_PROVIDER_CACHE_DIR=cache doctor",
        "terragrunt",
        "problem",
        &["points into the mount"],
    );
}

fn a_store_on_a_network_filesystem() {
    need_fuse();
    // The mount table's word is all that counts, so this one needs no server.
    sh("mkdir net && mount -i -t fuse.sshfs -o fd=3,rootmode=40000,user_id=0,group_id=0 far net 3<>/dev/fuse").ok();
    finds("doctor --store net/store", "store", "problem", &["network filesystem (fuse.sshfs)", "local store"]);
}

fn a_low_disk_and_a_newer_store() {
    small_store("8m");
    finds("doctor", "disk", "warning", &["only 8.0 MiB is free", "providerfs gc"]);
    write("store/format", "providerfs store format 99");
    finds("doctor", "packages", "problem", &["upgrade providerfs"]);
}

fn header(fields: &[(usize, &[u8])]) -> Vec<u8> {
    let mut bytes = vec![0; 200];
    fields.iter().for_each(|(offset, value)| bytes[*offset..][..value.len()].copy_from_slice(value));
    bytes
}

/// An ELF file for the processor that this machine is not.
fn foreign_elf() -> Vec<u8> {
    header(&[(0, b"\x7fELF\x02\x01\x01"), (18, &[if PLATFORM == "linux_amd64" { 183 } else { 62 }])])
}

fn executables_for_another_machine() {
    let mach_o = header(&[(0, b"\xcf\xfa\xed\xfe\x07\0\0\x01")]);
    let universal = header(&[(0, b"\xca\xfe\xba\xbe\0\0\0\x02\x01\0\0\x07"), (28, b"\x01\0\0\x0c")]);
    let pe = header(&[(0, b"MZ"), (60, &[64]), (64, b"PE\0\0\x64\xaa")]);
    for (bytes, platform, built_for) in [
        (foreign_elf(), PLATFORM, "64 (ELF)"),
        (program(""), PLATFORM, ""),
        (program(""), "darwin_amd64", "64 (ELF)"),
        (mach_o.clone(), "darwin_arm64", "amd64 (Mach-O)"),
        (mach_o, "darwin_amd64", ""),
        (universal, "darwin_arm64", ""),
        (pe.clone(), "windows_amd64", "arm64 (PE)"),
        (pe, "windows_arm64", ""),
    ] {
        let zip = Package::new("demo", "1.0.0", bytes).pack_into("zips");
        let said = sh(format!("rm -rf store; providerfs import {zip} --platform {platform}")).exits(0).err;
        assert_eq!(said.contains("timeout while waiting for plugin to start"), !built_for.is_empty(), "{said}");
        finds("doctor", "packages", if built_for.is_empty() { "ok" } else { "problem" }, &[built_for]);
    }
    Upstream::mirror(&[]).add(&Package::new("fetched", "1.0.0", foreign_elf()));
    sh("providerfs fetch acme/fetched").says(&["warning", "(ELF), not", "providerfs remove"]);
}

fn a_client_that_needs_emulation() {
    write("bin/tofu", foreign_elf());
    finds("chmod +x bin/tofu; doctor", "clients", "problem", &["/tmp/bin/tofu", "under emulation", PLATFORM]);
}

fn troubleshooting_quotes_messages_that_exist() {
    let source = sh("cat $(find source/src -name '*.rs')").ok().replace("\\\n", "");
    let page = read("source/docs/troubleshooting.md");
    let ours = page.split("## From providerfs").nth(1).unwrap().lines().filter_map(|line| line.strip_prefix("| `"));
    let quotes: Vec<&str> = ours.map(|row| row.split('`').next().unwrap()).collect();
    assert!(quotes.len() > 10);
    quotes.iter().for_each(|quote| assert!(has(&source, quote), "{quote}"));
}
