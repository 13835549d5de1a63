//! Turning this process into a well-behaved daemon, and signalling others.

use std::ffi::OsStr;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use signal_hook::iterator::Signals;

/// This same program, even if its file has since been replaced by an upgrade.
pub const THIS_PROGRAM: &str = "/proc/self/exe";

/// A command for a build of this program.
pub fn program(path: &Path) -> Command {
    let mut command: Command = Command::new(path);
    command.arg0("providerfs").current_dir("/");
    command
}

/// A process started by [`THIS_PROGRAM`] is called `exe` until it says otherwise.
pub fn name_this_process() {
    let _ = nix::sys::prctl::set_name(c"providerfs");
}

/// Leaves the caller's session, and closes what the caller left open above the standard streams:
/// an inherited pipe or lock would keep its CI step waiting for as long as the mount lives.
///
/// Must run before this process opens anything.
pub fn detach() {
    let _ = nix::unistd::setsid();
    let inherited: Vec<i32> = std::fs::read_dir("/proc/self/fd")
        .map(|entries| entries.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
        .unwrap_or_default();
    for descriptor in inherited.into_iter().filter(|descriptor| *descriptor > 2) {
        // SAFETY: nothing in this process owns a descriptor yet. The listing's own is closed by
        // now, and closing it again only gives EBADF, as no other thread could have reused it.
        unsafe { libc::close(descriptor) };
    }
}

pub fn raise_descriptor_limit() {
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
}

/// Keeps large buffers out of the heap. glibc raises this threshold when one is freed, after which
/// it may clear, and so make resident, the 16 MiB that each FUSE thread reserves and barely uses.
pub fn map_large_allocations() {
    #[cfg(target_env = "gnu")]
    // SAFETY: mallopt takes no pointers, and may be called at any time.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 2 << 20);
    }
}

/// Gives the calling thread a descriptor table of its own, so that it holds no descriptor that the
/// process opens later. The thread must not use or drop any such descriptor.
pub fn unshare_descriptors() -> io::Result<()> {
    Ok(nix::sched::unshare(nix::sched::CloneFlags::CLONE_FILES)?)
}

/// Whether whoever started this process has turned the signal off, as `nohup` does.
pub(super) fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and a null new action only reads the current one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

/// SIGTERM, SIGINT, and SIGHUP unless `nohup` has turned it off.
pub fn stop_signals() -> io::Result<Signals> {
    Signals::new([libc::SIGTERM, libc::SIGINT].into_iter().chain((!is_ignored(libc::SIGHUP)).then_some(libc::SIGHUP)))
}

/// Signals a child that has not been waited for, so that the id is still its own.
pub fn signal_child(child: &std::process::Child, signal: i32) {
    if let (Ok(pid), Ok(signal)) = (i32::try_from(child.id()), Signal::try_from(signal)) {
        let _ = kill(Pid::from_raw(pid), signal);
    }
}

/// Tells systemd, if it is listening, that the mount serves.
pub fn report_ready() {
    let _ = sd_notify::notify(&[sd_notify::NotifyState::Ready]);
}

/// A static glibc would load the host's name service modules, and crash on those of another version.
/// These lookups are built into it.
pub fn use_built_in_name_services() {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    {
        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const libc::c_char, services: *const libc::c_char) -> libc::c_int;
        }
        for (database, services) in [(c"passwd", c"files"), (c"hosts", c"files dns")] {
            // SAFETY: both strings are terminated and static, and no other thread runs yet.
            unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
        }
    }
}

/// Replaces this process. It returns only on failure.
pub fn become_command(command: &mut Command) -> io::Error {
    command.exec()
}

pub fn uid() -> u32 {
    nix::unistd::geteuid().as_raw()
}

pub fn gid() -> u32 {
    nix::unistd::getegid().as_raw()
}

/// The running kernel's major and minor version.
pub fn kernel_version() -> Option<(u32, u32)> {
    let name = nix::sys::utsname::uname().ok()?;
    let mut numbers = OsStr::to_str(name.release())?.split(|c: char| !c.is_ascii_digit()).map(str::parse::<u32>);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}
