//! Commands as a user types them, and waiting for conditions.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{fs, thread};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

#[derive(Debug)]
#[must_use]
pub struct Run {
    pub script: String,
    pub code: i32,
    pub out: String,
    pub err: String,
}

impl Run {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert!(self.code == code, "`{}` gave {}, not {code}\n{}{}", self.script, self.code, self.out, self.err);
        self
    }

    /// Requires success, and returns standard output.
    #[track_caller]
    pub fn ok(self) -> String {
        self.exits(0).out.trim_end().to_owned()
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.ok()).unwrap()
    }

    /// Requires success, with each of these on standard error.
    #[track_caller]
    pub fn says(self, parts: &[&str]) {
        assert_has(&self.exits(0).err, parts);
    }

    /// Requires exit status 1, with each of these on standard error.
    #[track_caller]
    pub fn fails(self, parts: &[&str]) {
        assert_has(&self.exits(1).err, parts);
    }
}

/// Ignores how the text is wrapped.
pub fn has(text: &str, part: &str) -> bool {
    text.split_whitespace().filter(|word| *word != "│").collect::<Vec<_>>().join(" ").contains(part)
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(has(text, part), "no {part:?} in:\n{text}");
    }
}

pub struct Background(Child, String);

impl Background {
    /// That of the script's command, if the script starts it with `exec`.
    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    pub fn is_running(&mut self) -> bool {
        self.0.try_wait().unwrap().is_none()
    }

    pub fn wait(self) -> Run {
        let output = self.0.wait_with_output().unwrap();
        Run {
            script: self.1,
            code: output.status.code().unwrap_or_else(|| 128 + output.status.signal().unwrap()),
            out: String::from_utf8_lossy(&output.stdout).into_owned(),
            err: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }
}

pub fn background(script: impl Into<String>) -> Background {
    let script = script.into();
    let mut command = Command::new("sh");
    command.args(["-c", &script]).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    Background(command.spawn().unwrap(), script)
}

pub fn sh(script: impl Into<String>) -> Run {
    background(script).wait()
}

/// A script that runs `script` as another user, with no capabilities.
pub fn as_user(uid: u32, script: &str) -> String {
    format!("exec setpriv --reuid {uid} --regid {uid} --clear-groups sh -c {}", shlex::try_quote(script).unwrap())
}

/// Runs the scripts, `width` at a time.
pub fn in_parallel(width: usize, scripts: impl IntoIterator<Item = String>) -> Vec<Run> {
    let queue = Mutex::new(scripts.into_iter().collect::<Vec<_>>().into_iter());
    let next = || queue.lock().unwrap().next();
    thread::scope(|scope| {
        let workers: Vec<_> =
            (0..width).map(|_| scope.spawn(|| std::iter::from_fn(next).map(sh).collect::<Vec<_>>())).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    })
}

#[track_caller]
pub fn all_pass(runs: Vec<Run>) {
    let total = runs.len();
    let failed: Vec<Run> = runs.into_iter().filter(|run| run.code != 0).collect();
    println!("{} of {total} pass", total - failed.len());
    assert!(total > 0);
    if let Some(run) = failed.into_iter().next() {
        run.ok();
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < super::harness::deadline() / 3, "gave up waiting until {what}");
        thread::sleep((start.elapsed() / 4).min(Duration::from_millis(10)));
    }
}

pub fn signal(pid: u32, signal: Signal) {
    kill(Pid::from_raw(pid as i32), signal).unwrap();
}

/// SIGSTOP, and waits until every thread has stopped.
pub fn stop(pid: u32) {
    signal(pid, Signal::SIGSTOP);
    let runs = |thread: fs::DirEntry| {
        fs::read_to_string(thread.path().join("status")).is_ok_and(|status| !status.contains("State:\tT"))
    };
    wait_until("it has stopped", || !fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten().any(runs));
}

/// A field of `/proc/PID/status`.
pub fn process_field(pid: u32, name: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().to_owned()))
}

pub fn is_alive(pid: u32) -> bool {
    process_field(pid, "State").is_some_and(|state| !state.starts_with('Z'))
}

/// The live processes of this test whose names start like this.
pub fn processes(name: &str) -> Vec<u32> {
    let pids = fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter(|pid| is_alive(*pid) && process_field(*pid, "Name").is_some_and(|own| own.starts_with(name))).collect()
}

pub fn write(path: impl AsRef<Path>, contents: impl AsRef<[u8]>) {
    fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    fs::write(path, contents).unwrap();
}

pub fn write_script(path: &str, body: &str) {
    write(path, format!("#!/bin/sh\n{body}\n"));
    sh(format!("chmod +x {path}")).ok();
}

/// A script that runs `script` in bash, which has `<(…)`.
pub fn bash(script: &str) -> String {
    format!("exec bash -c {}", shlex::try_quote(script).unwrap())
}

/// Commits what is in a directory, and makes that a repository if need be.
pub fn commit(directory: &str) {
    super::harness::need_program("git", "git");
    let author = "-c user.name=test -c user.email=test@example.com";
    sh(format!("cd {directory} && git init -q && git add -A && git {author} commit -qm change")).ok();
}

#[track_caller]
pub fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap()
}

/// Every name under a directory, with its kind, and each file's execute bit and hash.
#[track_caller]
pub fn tree(directory: &str) -> String {
    sh(format!(
        "cd '{directory}/' && find . -type d | sort && find . -type f -perm -100 | sort \
         && find . -type f -exec sha256sum {{}} + | sort -k2"
    ))
    .ok()
}
