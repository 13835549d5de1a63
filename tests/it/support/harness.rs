//! Runs each test as a child in mount, network and PID namespaces of its own, with a deadline.
//!
//! Whatever way a test ends, its processes and mounts go with the namespaces, and a client can reach
//! nothing but the servers that the test starts on loopback.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use std::{env, process, thread};

use libtest_mimic::{Arguments, Completion, Failed, Trial};
use nix::unistd::{Gid, Uid, geteuid, setgid, setgroups, setuid};

use super::{hide_fuse, puppet, sh};

const LEFT_OUT: i32 = 77;
pub const NOBODY: u32 = 65534;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    /// The test does not depend on the read path.
    Any,
    Passthrough,
    Fallback,
    /// As `nobody`, through fusermount3.
    Rootless,
    /// With no `/dev/fuse`, so that the wrapper works alone.
    Alone,
    /// A control that must win a race to show a plain directory's fault. It can pass by chance, so only a full run has it.
    Race,
}

pub const ANY: &[Mode] = &[Mode::Any];
pub const BOTH: &[Mode] = &[Mode::Passthrough, Mode::Fallback];
pub const ALL: &[Mode] = &[Mode::Passthrough, Mode::Fallback, Mode::Rootless];
pub const MOUNTED_AND_ALONE: &[Mode] = &[Mode::Any, Mode::Alone];
pub const ALONE: &[Mode] = &[Mode::Alone];
pub const PASSTHROUGH: &[Mode] = &[Mode::Passthrough];
pub const RACE: &[Mode] = &[Mode::Race];
pub const ROOTLESS: &[Mode] = &[Mode::Rootless];
pub const FALLBACK: &[Mode] = &[Mode::Fallback];

pub struct Test {
    pub module: &'static str,
    pub name: &'static str,
    pub modes: &'static [Mode],
    pub body: fn(),
}

/// Lists a module's tests, each with the modes that it runs in.
macro_rules! tests {
    ($($name:ident: $modes:ident),* $(,)?) => {
        pub const TESTS: &[Test] = &[$(Test {
            module: module_path!(),
            name: stringify!($name),
            modes: $crate::support::harness::$modes,
            body: $name,
        }),*];
    };
}

static MODE: OnceLock<Mode> = OnceLock::new();

pub fn mode() -> Mode {
    *MODE.get().unwrap()
}

pub fn main(modules: &[&'static [Test]]) -> ExitCode {
    if let Some(code) = puppet::play_if_cast() {
        return code;
    }
    let mut cases = modules.iter().copied().flatten().flat_map(|test| {
        test.modes.iter().map(move |mode| {
            let suffix = if *mode == Mode::Any { String::new() } else { format!("::{mode:?}").to_lowercase() };
            (format!("{}::{}{suffix}", test.module.split_once("::").unwrap().1, test.name), *mode, test.body)
        })
    });
    if let [_, flag, wanted] = &env::args().collect::<Vec<_>>()[..]
        && flag == "--inside"
    {
        let (_, mode, body) = cases.find(|(name, ..)| name == wanted).unwrap();
        prepare(mode);
        body();
        return ExitCode::SUCCESS;
    }
    let (races, cases): (Vec<_>, Vec<_>) = cases.partition(|(_, mode, _)| *mode == Mode::Race && !is_full());
    if !races.is_empty() {
        eprintln!("{} controls that must win a race run only with PROVIDERFS_TEST_FULL=1", races.len());
    }
    let trials = cases.into_iter().map(|(name, ..)| Trial::ignorable_test(name.clone(), move || isolate(&name)));
    // Cargo adds this flag for the benchmarks, which run as tests do.
    let mut arguments = Arguments::from_iter(env::args().filter(|argument| argument != "--bench"));
    // Some tests mostly wait, so there is one thread more than there are cores.
    arguments.test_threads.get_or_insert(thread::available_parallelism().unwrap().get() + 1);
    libtest_mimic::run(&arguments, trials.collect()).exit_code()
}

/// The number in the variable `PROVIDERFS_TEST_<name>`.
pub fn setting(name: &str, default: usize) -> usize {
    env::var(format!("PROVIDERFS_TEST_{name}")).map_or(default, |number| number.parse().unwrap())
}

fn is_full() -> bool {
    setting("FULL", 0) == 1
}

/// The size of a test: its setting, or else the small one, or with `PROVIDERFS_TEST_FULL=1` the full one.
pub fn size(name: &str, small: usize, full: usize) -> usize {
    setting(name, if is_full() { full } else { small })
}

/// How long one test may take.
pub fn deadline() -> Duration {
    Duration::from_secs(size("DEADLINE", 900, 1800) as u64)
}

fn tools_directory() -> PathBuf {
    let cache = env::var_os("XDG_CACHE_HOME").map_or_else(|| env::home_dir().unwrap().join(".cache"), PathBuf::from);
    env::var_os("PROVIDERFS_TEST_TOOLS").map_or_else(|| cache.join("providerfs-tests"), PathBuf::from)
}

/// The shell stays as process 1, to reap the daemons. The binds make everything reachable for any uid.
const ENTER: &str = r#"
set -e
cd "$1"
mkdir bin home source tools
touch bin/providerfs bin/it
mount --bind "$2" bin/providerfs
mount --bind "$3" bin/it
mount --bind "$4" tools
mount --bind "$5" source
mount --rbind . /tmp
cd /tmp
ip link set lo up
it --inside "$6"
exit
"#;

fn isolate(name: &str) -> Result<Completion, Failed> {
    // Not /tmp, which is often in memory.
    let scratch = tempfile::Builder::new().prefix("providerfs-test-").tempdir_in("/var/tmp")?;
    let root = scratch.path().join("root");
    fs::create_dir(&root)?;
    fs::set_permissions(&root, Permissions::from_mode(0o1777))?;
    fs::create_dir_all(tools_directory())?;
    let binary =
        PathBuf::from(env::var_os("PROVIDERFS_TEST_BINARY").unwrap_or(env!("CARGO_BIN_EXE_providerfs").into()));
    let log = scratch.path().join("output");
    let output = File::create(&log)?;
    let mut child = Command::new("unshare")
        .args((!geteuid().is_root()).then_some("--map-root-user"))
        .args(["--mount", "--net", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", ENTER, "sh"])
        .args([&root, &binary, &env::current_exe()?, &tools_directory()])
        .args([env!("CARGO_MANIFEST_DIR"), name])
        .env_clear()
        .envs(env::vars().filter(|(name, _)| name.starts_with("PROVIDERFS_TEST_")))
        .envs([
            ("PATH", "/tmp/bin:/usr/sbin:/usr/bin:/sbin:/bin"),
            ("HOME", "/tmp/home"),
            ("LC_ALL", "C"),
            ("PROVIDERFS_STORE", "/tmp/store"),
            ("TF_PLUGIN_CACHE_DIR", "/tmp/cache"),
            ("TF_CLI_ARGS", "-no-color"),
            ("TF_INPUT", "0"),
            ("CHECKPOINT_DISABLE", "1"),
            ("SSL_CERT_FILE", "/tmp/authority.pem"),
            ("REAL_UID", &geteuid().to_string()),
        ])
        .stdin(Stdio::null())
        .stdout(output.try_clone()?)
        .stderr(output)
        .spawn()?;
    let deadline = deadline();
    let start = Instant::now();
    let code = loop {
        if let Some(status) = child.try_wait()? {
            break status.code();
        }
        if start.elapsed() > deadline {
            child.kill()?;
        }
        thread::sleep(Duration::from_millis(10));
    };
    let output = String::from_utf8_lossy(&fs::read(log)?).into_owned();
    match code {
        Some(0) if env::var_os("PROVIDERFS_TEST_VERBOSE").is_some() => {
            println!("{output}{name} took {:.1?}", start.elapsed());
        }
        Some(0) => {}
        Some(LEFT_OUT) if env::var("CI").as_deref() != Ok("true") => {
            return Ok(Completion::ignored_with(output.trim()));
        }
        Some(_) => return Err(format!("{output}{}", daemon_logs(&root)).into()),
        None => return Err(format!("no result in {deadline:?}\n{output}{}", daemon_logs(&root)).into()),
    }
    Ok(Completion::Completed)
}

fn daemon_logs(root: &Path) -> String {
    let logs = fs::read_dir(root.join("store/logs")).into_iter().flatten().flatten();
    let text: String = logs.filter_map(|log| fs::read_to_string(log.path()).ok()).collect();
    let lines: Vec<&str> = text.lines().collect();
    format!("--- the end of the mount's log\n{}", lines[lines.len().saturating_sub(25)..].join("\n"))
}

fn prepare(mode: Mode) {
    MODE.set(mode).unwrap();
    if matches!(mode, Mode::Passthrough | Mode::Rootless) {
        need_root();
    }
    if mode == Mode::Passthrough && kernel() < (6, 9) {
        leave_out("needs Linux 6.9 or later");
    }
    if mode == Mode::Alone {
        hide_fuse();
    }
    if mode == Mode::Rootless {
        open_fuse_to_everybody();
        sh(format!("chown {NOBODY}:{NOBODY} bin home")).ok();
        setgroups(&[]).unwrap();
        setgid(Gid::from_raw(NOBODY)).unwrap();
        setuid(Uid::from_raw(NOBODY)).unwrap();
    }
}

pub fn kernel() -> (u32, u32) {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap());
    (numbers.next().unwrap(), numbers.next().unwrap())
}

/// Some machines keep `/dev/fuse` for root.
pub fn open_fuse_to_everybody() {
    need_program("fusermount3", "fuse3");
    sh("mkdir dev && mount -t tmpfs none dev && mknod -m 666 dev/fuse c 10 229 && mount --bind dev/fuse /dev/fuse")
        .ok();
}

/// Ends the test, which is then named in the report. With CI=true that is a failure.
pub fn leave_out(reason: &str) -> ! {
    println!("{reason}");
    process::exit(LEFT_OUT)
}

pub fn need_root() {
    if env::var("REAL_UID").unwrap() != "0" {
        leave_out("needs root: run tests/run as root");
    }
}

pub fn need_program(program: &str, package: &str) {
    if sh(format!("command -v {program}")).code != 0 {
        leave_out(&format!("needs {program}: install the {package} package"));
    }
}

/// The directory of a package in `tests/tools.txt`, as `NAME-VERSION`.
pub fn tool_prefix(package: &str) -> PathBuf {
    let prefix = Path::new("/tmp/tools").join(package);
    if !prefix.exists() {
        leave_out(&format!("needs {package}: put micromamba on PATH, and tests/run installs it"));
    }
    prefix
}

/// Puts a pinned program such as `tofu-1.11.5` on PATH under that name, and returns the name.
pub fn tool(name: &str) -> &str {
    let (program, version) = name.rsplit_once('-').unwrap();
    let prefix = tool_prefix(&format!("{}-{version}", program.replace("tofu", "opentofu")));
    let _ = symlink(prefix.join("bin").join(program), Path::new("/tmp/bin").join(name));
    name
}

/// The command that runs a program from a Debian package which `tests/run` has unpacked.
pub fn debian_program(path: &str, package: &str) -> String {
    if !Path::new("/tmp/tools/debian").join(path).exists() {
        leave_out(&format!("needs Debian's {package}: tests/run unpacks it on Debian"));
    }
    format!("env LD_LIBRARY_PATH=/tmp/tools/debian/usr/lib/{}-linux-gnu /tmp/tools/debian/{path}", env::consts::ARCH)
}
