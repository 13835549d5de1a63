//! A process that makes one system call at a time, on request, under any name.
//!
//! Real clients cannot be stopped at a chosen byte. A puppet named `terraform` can, and like a Go
//! program it makes each call from another thread.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, Lines, Seek, SeekFrom, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, ChildStdout, Command, ExitCode, Stdio};
use std::{env, thread};

use nix::fcntl::{FcntlArg, fcntl};

use super::{Package, sha256};

/// The text of a success, or an error number.
pub type Outcome = Result<String, i32>;

pub struct Puppet {
    child: Child,
    answers: Lines<BufReader<ChildStdout>>,
}

impl Puppet {
    pub fn named(name: &str) -> Self {
        Self::start(Self::command(name)).unwrap()
    }

    pub fn named_as(name: &str, uid: u32) -> Self {
        let mut command = Self::command(name);
        command.uid(uid).gid(uid);
        Self::start(command).unwrap()
    }

    fn command(name: &str) -> Command {
        let path = format!("/tmp/home/puppets/{name}");
        fs::create_dir_all("/tmp/home/puppets").unwrap();
        let _ = symlink("/tmp/bin/it", &path);
        Command::new(path)
    }

    /// Runs a copy of [`super::program`].
    pub fn run(path: &str) -> io::Result<Self> {
        Self::start(Command::new(path))
    }

    fn start(mut command: Command) -> io::Result<Self> {
        let mut child = command.arg("--puppet").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let mut puppet = Self { answers: BufReader::new(child.stdout.take().unwrap()).lines(), child };
        puppet.must(&["ping"]);
        Ok(puppet)
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn send(&mut self, call: &[&str]) {
        let line = format!("{}\n", serde_json::json!(call));
        self.child.stdin.as_mut().unwrap().write_all(line.as_bytes()).unwrap();
    }

    #[track_caller]
    pub fn receive(&mut self) -> Outcome {
        serde_json::from_str(&self.answers.next().expect("the puppet has died").unwrap()).unwrap()
    }

    #[track_caller]
    pub fn call(&mut self, call: &[&str]) -> Outcome {
        self.send(call);
        self.receive()
    }

    #[track_caller]
    pub fn must(&mut self, call: &[&str]) -> String {
        self.call(call).unwrap_or_else(|errno| panic!("{call:?}: {}", io::Error::from_raw_os_error(errno)))
    }

    /// Queues a whole install from files on the disk, and returns the number of calls.
    pub fn send_install(&mut self, package: &Package, from: &str) -> usize {
        let mut calls = vec![vec!["mkdirs".to_owned(), package.directory()]];
        let path = |name| format!("{}/{name}", package.directory());
        for (name, mode, _) in &package.entries {
            calls.push(vec!["create".into(), path(name), mode.to_string()]);
            calls.push(vec!["write-from".into(), format!("{from}/{name}")]);
            calls.extend([vec!["chmod".into(), path(name), mode.to_string()], vec!["close".into()]]);
        }
        calls.extend(package.entries.iter().map(|(name, ..)| vec!["hash".into(), path(name)]));
        self.send(&["stop-at-failure"]);
        calls.iter().for_each(|call| self.send(&call.iter().map(String::as_str).collect::<Vec<_>>()));
        calls.len() + 1
    }

    /// `kill -9`. Returns the answers that it had given.
    pub fn kill(mut self) -> Vec<Outcome> {
        self.child.kill().unwrap();
        self.answers.by_ref().map_while(|line| serde_json::from_str(&line.ok()?).ok()).collect()
    }

    /// Appends to the file that is open.
    pub fn write(&mut self, bytes: &[u8]) -> Outcome {
        let path = format!("/tmp/home/puppets/{}.bytes", self.pid());
        super::write(&path, bytes);
        self.call(&["write-from", &path])
    }

    /// One file, as Terraform extracts it.
    pub fn extract(&mut self, path: &str, mode: u32, bytes: &[u8]) -> Outcome {
        self.call(&["mkdirs", Path::new(path).parent().unwrap().to_str().unwrap()])?;
        self.call(&["create", path, &mode.to_string()])?;
        self.write(bytes)?;
        self.call(&["chmod", path, &mode.to_string()])?;
        self.call(&["close"])
    }

    pub fn unzip(&mut self, package: &Package) -> Outcome {
        for (name, mode, bytes) in &package.entries {
            self.extract(&format!("{}/{name}", package.directory()), *mode, bytes)?;
        }
        Ok(String::new())
    }

    /// What Terraform does to compute the `h1:`. Every file must hold what the package says.
    pub fn read_back(&mut self, package: &Package) -> Outcome {
        self.call(&["list", &package.directory()])?;
        for (name, _, bytes) in &package.entries {
            assert_eq!(self.call(&["hash", &format!("{}/{name}", package.directory())])?, sha256(bytes), "{name}");
        }
        Ok(String::new())
    }

    /// What Terraform does to each package of the cache at every `init`.
    pub fn scan(&mut self, package: &Package) {
        for name in self.must(&["list", &package.directory()]).split(' ') {
            self.must(&["lstat", &format!("{}/{name}", package.directory())]);
        }
    }

    /// An installer that has written the licence and not yet the executable.
    pub fn between_files(package: &Package) -> Self {
        let mut installer = Self::named("terraform");
        installer.extract(&format!("{}/LICENSE", package.directory()), 0o644, &package.entries[0].2).unwrap();
        installer
    }

    /// Does the rest of that install, which must pass and be published whole.
    #[track_caller]
    pub fn finish(&mut self, package: &Package) {
        self.extract(&package.executable(), 0o755, &package.entries[1].2).unwrap();
        self.read_back(package).unwrap();
        assert_eq!(super::tree(&package.directory()), super::tree(&package.unpack_into("/tmp/finished")));
    }

    pub fn install(&mut self, package: &Package) -> Outcome {
        self.unzip(package)?;
        self.read_back(package)
    }
}

/// Dropping a puppet is `kill -9`.
impl Drop for Puppet {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

/// Plays a puppet or a TFLint plugin, if this process was started as one.
pub fn play_if_cast() -> Option<ExitCode> {
    if env::args().nth(1).as_deref() == Some("--puppet") {
        let (mut file, mut held, mut is_strict, mut has_failed) = (None, None, false, false);
        for line in io::stdin().lines() {
            let call: Vec<String> = serde_json::from_str(&line.unwrap()).unwrap();
            let call: Vec<&str> = call.iter().map(String::as_str).collect();
            is_strict |= call == ["stop-at-failure"];
            if is_strict && has_failed {
                continue;
            }
            let outcome = thread::scope(|scope| scope.spawn(|| perform(&mut file, &mut held, &call)).join().unwrap());
            has_failed = outcome.is_err();
            println!("{}", serde_json::json!(outcome.map_err(|error| error.raw_os_error().unwrap())));
        }
        return Some(ExitCode::SUCCESS);
    }
    env::args().next()?.contains("tflint-ruleset-").then(|| {
        super::wait_until("the test lets the plugin start", || !fs::exists("pause").unwrap());
        // TFLint's own rules do the talking, while this file stays the running one.
        let status = Command::new("tflint-0.62.1").arg("--act-as-bundled-plugin").status().unwrap();
        ExitCode::from(u8::from(!status.success()))
    })
}

/// `held` is a lock file, which stays open while other files are written.
fn perform(file: &mut Option<File>, held: &mut Option<File>, call: &[&str]) -> io::Result<String> {
    let mut writing = File::options();
    writing.read(true).write(true);
    match *call {
        ["ping" | "stop-at-failure"] => {}
        ["mkdir", path] => fs::create_dir(path)?,
        // Go looks before it makes.
        ["mkdirs", path] if Path::new(path).is_dir() => {}
        ["mkdirs", path] => fs::create_dir_all(path)?,
        ["create", path, mode] => *file = Some(writing.create(true).truncate(true).mode(number(mode)).open(path)?),
        ["open", path] => *file = Some(File::open(path)?),
        ["keep-open", path] => std::mem::forget(File::open(path)?),
        ["open-to-write", path] => *file = Some(writing.create(true).open(path)?),
        ["open-to-append", path] => *file = Some(writing.append(true).open(path)?),
        ["write-from", path] => fs::read(path).unwrap().chunks(32 << 10).try_for_each(|c| open(file).write_all(c))?,
        ["seek", offset] => drop(open(file).seek(SeekFrom::Start(number(offset).into()))?),
        ["close"] => *file = None,
        ["chmod", path, mode] => fs::set_permissions(path, Permissions::from_mode(number(mode)))?,
        ["chown", path] => std::os::unix::fs::chown(path, Some(7), None)?,
        ["truncate", path] => nix::unistd::truncate(path, 1)?,
        ["unlink", path] => fs::remove_file(path)?,
        ["rmdir", path] => fs::remove_dir(path)?,
        ["rename", from, to] => fs::rename(from, to)?,
        ["link", from, to] => fs::hard_link(from, to)?,
        ["symlink", target, path] => symlink(target, path)?,
        ["lstat", path] => return Ok(fs::symlink_metadata(path)?.len().to_string()),
        // The answer is how many bytes came back.
        ["ask", socket, line] => {
            let mut connection = std::os::unix::net::UnixStream::connect(socket)?;
            writeln!(connection, "{line}")?;
            return Ok(io::copy(&mut connection, &mut io::sink())?.to_string());
        }
        ["hash", path] => return Ok(sha256(&fs::read(path)?)),
        ["list", path] => {
            let names = fs::read_dir(path)?.map(|entry| Ok(entry?.file_name().into_string().unwrap()));
            let mut names: Vec<String> = names.collect::<io::Result<_>>()?;
            names.sort();
            return Ok(names.join(" "));
        }
        ["hold", path] => *held = Some(writing.create(true).open(path)?),
        ["lock"] => drop(fcntl(open(held), FcntlArg::F_SETLKW(&whole_file(libc::F_WRLCK)))?),
        ["share", path] => drop(fcntl(held.insert(File::open(path)?), FcntlArg::F_SETLKW(&whole_file(libc::F_RDLCK)))?),
        ["try-lock"] => drop(fcntl(open(held), FcntlArg::F_SETLK(&whole_file(libc::F_WRLCK)))?),
        ["unlock"] => drop(fcntl(open(held), FcntlArg::F_SETLK(&whole_file(libc::F_UNLCK)))?),
        ["spawn"] => drop(Command::new("true").status()?),
        _ => panic!("no such call: {call:?}"),
    }
    Ok(String::new())
}

fn open(file: &mut Option<File>) -> &mut File {
    file.as_mut().unwrap()
}

fn number(text: &str) -> u32 {
    text.parse().unwrap()
}

fn whole_file(kind: i32) -> libc::flock {
    libc::flock { l_type: kind as _, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 }
}
