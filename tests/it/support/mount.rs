//! The mount on `cache`, and the store behind it.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::FileExt;

use serde_json::Value;

use super::harness::{Mode, leave_out, mode, need_program};
use super::{Signal, assert_has, is_alive, process_field, read, sh, sha256, signal, wait_until};

pub fn need_fuse() {
    if let Err(error) = fs::File::options().read(true).write(true).open("/dev/fuse") {
        leave_out(&format!("needs /dev/fuse ({error}): install the fuse3 package, or run tests/run as root"));
    }
}

/// Gives this test the `/dev` of an unprivileged container, which has no `fuse`.
pub fn hide_fuse() {
    sh("set -e; mkdir few && mount -t tmpfs -o mode=755 none few && ln -s /proc/self/fd few/fd
        for name in null zero random urandom; do touch few/$name && mount --bind /dev/$name few/$name; done
        mount --rbind few /dev")
    .ok();
}

pub fn read_path_flag() -> &'static str {
    if mode() == Mode::Fallback { "--no-passthrough" } else { "" }
}

/// Builds `faults.c` as `/tmp/faults.so`, and returns the file that controls it.
pub fn preload_faults() -> fs::File {
    need_program("cc", "gcc");
    sh("cc -shared -fPIC -o faults.so source/tests/it/support/faults.c -ldl && head -c 12 /dev/zero >fault").ok();
    fs::File::options().read(true).write(true).open("fault").unwrap()
}

/// Mounts on the read path that the test is being run for.
#[track_caller]
pub fn mount(flags: &str) {
    need_fuse();
    sh(format!("providerfs mount {flags} {}", read_path_flag())).ok();
    match mode() {
        Mode::Any | Mode::Race | Mode::Alone => {}
        Mode::Passthrough => assert_eq!(status()["read_path"], "passthrough"),
        Mode::Fallback | Mode::Rootless => assert_eq!(status()["read_path"], "fallback"),
    }
}

#[track_caller]
pub fn unmount() {
    sh("providerfs unmount --timeout 60s").ok();
}

#[track_caller]
pub fn status() -> Value {
    sh("providerfs status --json").json()
}

pub fn counter(name: &str) -> u64 {
    status()["counters"][name].as_u64().unwrap()
}

/// The whole reply of a mount with `--metrics :9742`.
pub fn ask_metrics_port(path: &str) -> String {
    let (mut stream, mut reply) = (TcpStream::connect("127.0.0.1:9742").unwrap(), String::new());
    stream.write_all(format!("GET {path} HTTP/1.1\r\nHost: x\r\n\r\n").as_bytes()).unwrap();
    stream.read_to_string(&mut reply).unwrap();
    reply
}

pub fn supervisor_pid() -> u32 {
    process_field(server_pid(), "PPid").map_or(0, |pid| pid.parse().unwrap())
}

pub fn server_pid() -> u32 {
    status()["pid"].as_u64().unwrap() as u32
}

/// The most that the server has had resident.
pub fn peak_resident_mib() -> f64 {
    process_field(server_pid(), "VmHWM").unwrap().trim_end_matches(" kB").parse::<f64>().unwrap() / 1024.0
}

#[track_caller]
pub fn assert_logged(parts: &[&str]) {
    assert_has(&read(status()["log"].as_str().unwrap()), parts);
}

#[track_caller]
pub fn list() -> Vec<Value> {
    sh("providerfs list --json").json().as_array().unwrap().clone()
}

/// The path of each package in the store.
#[track_caller]
pub fn published() -> Vec<String> {
    list().iter().map(|package| package["path"].as_str().unwrap().to_owned()).collect()
}

pub fn generation() -> u64 {
    read("store/current").trim().parse().unwrap()
}

/// How many filesystems are mounted on `cache`.
pub fn mounts() -> usize {
    read("/proc/self/mountinfo").lines().filter(|line| line.contains(" /tmp/cache ")).count()
}

/// The bytes of the files under a directory.
pub fn bytes_in(directory: &str) -> u64 {
    let sizes = sh(format!("find {directory} -ignore_readdir_race -type f -printf '%s\\n'")).out;
    sizes.lines().map(|size| size.parse::<u64>().unwrap()).sum()
}

/// Puts the store on a disk of this size.
pub fn small_store(size: &str) {
    sh(format!("mkdir store && mount -t tmpfs -o size={size} none store")).ok();
}

/// `kill -9`, and waits until another process serves.
pub fn kill_server() {
    let old = server_pid();
    signal(old, Signal::SIGKILL);
    wait_until("another process serves", || {
        let run = sh("providerfs status --json");
        run.code == 0 && run.json()["pid"] != old
    });
}

pub fn kill_supervisor_and_server() {
    let both = [supervisor_pid(), server_pid()];
    both.into_iter().for_each(|pid| signal(pid, Signal::SIGKILL));
    wait_until("they have died", || !both.into_iter().any(is_alive));
}

/// Makes everything in the store look as if it was added, and last used, so many days ago.
pub fn backdate(days: i64) {
    backdate_in("store", days);
}

pub fn backdate_in(store: &str, days: i64) {
    let then = Value::from((jiff::Timestamp::now() - jiff::SignedDuration::from_hours(24 * days)).to_string());
    for path in fs::read_dir(format!("{store}/generations")).unwrap().map(|entry| entry.unwrap().path()) {
        let mut manifest: Value = serde_json::from_str(&read(&path)).unwrap();
        manifest["created"] = then.clone();
        for list in ["added", "kept"] {
            let packages = manifest.get_mut(list).and_then(Value::as_array_mut);
            packages.into_iter().flatten().for_each(|package| package["added"] = then.clone());
        }
        fs::write(path, manifest.to_string()).unwrap();
    }
    sh(format!("find {store}/used -type f -exec touch -d '{days} days ago' {{}} +")).ok();
}

/// Requires a sound store in which a collection leaves only the current generation's blobs.
#[track_caller]
pub fn assert_nothing_leaks() {
    sh("providerfs verify && providerfs gc --keep-generations 1").ok();
    let held = sh("providerfs gc --json --max-size 0 --min-idle 99d --dry-run").json();
    assert_eq!((&held["freed"], bytes_in("store/staging")), (&0.into(), 0), "{held}");
    assert_eq!(sh("cd store && ls *.new generations/*.new; ls generations").out.lines().count(), 1);
}

/// Flips one bit of the blob that has these bytes.
pub fn damage(bytes: &[u8]) {
    let path = format!("store/blobs/{}", sha256(bytes));
    sh(format!("chmod u+w {path}")).ok();
    let middle = bytes.len() / 2;
    fs::File::options().write(true).open(path).unwrap().write_all_at(&[bytes[middle] ^ 1], middle as u64).unwrap();
}
