//! Other processes, through `/proc`.
//!
//! A [`Process`] holds its `/proc` directory open. Once the process is gone every read through that
//! descriptor fails, so a reused id is never taken for it.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::fcntl::{OFlag, openat, readlinkat};
use nix::sys::stat::Mode;
use nix::time::{ClockId, clock_gettime};
use nix::unistd::{SysconfVar, sysconf};

use super::mounts::{self, MountEntry};
use crate::sys::files::read_unsized;

/// The flag in `stat` that a thread has from the moment it starts to die.
const PF_EXITING: u64 = 0x4;

#[derive(Debug)]
pub struct Process {
    pub pid: u32,
    directory: File,
}

/// A field of a `status` file. Unlike `stat` and `exe`, `status` can be read while the process is in the middle of an
/// exec and waits for this server.
fn field<'a>(status: &'a str, name: &str) -> Option<&'a str> {
    status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(":\t"))
}

impl Process {
    pub fn open(pid: u32) -> io::Result<Self> {
        Ok(Self { pid, directory: File::open(format!("/proc/{pid}"))? })
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self { pid: self.pid, directory: self.directory.try_clone()? })
    }

    /// Every process that this one can see.
    pub fn all() -> impl Iterator<Item = Self> {
        let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        entries.filter_map(|entry| Self::open(entry.file_name().to_str()?.parse().ok()?).ok())
    }

    /// The id of the process that a thread belongs to.
    pub fn id_of_thread(thread: u32) -> io::Result<u32> {
        let status: Vec<u8> = read_unsized(File::open(format!("/proc/{thread}/status"))?)?;
        field(&String::from_utf8_lossy(&status), "Tgid")
            .and_then(|id| id.parse().ok())
            .ok_or(io::ErrorKind::NotFound.into())
    }

    fn read(&self, name: &str) -> io::Result<String> {
        let file: File = openat(&self.directory, name, OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty())?.into();
        Ok(String::from_utf8_lossy(&read_unsized(file)?).into_owned())
    }

    fn link(&self, name: &str) -> Option<PathBuf> {
        let target: PathBuf = readlinkat(&self.directory, name).ok()?.into();
        Some(
            target
                .to_str()
                .and_then(|text| text.strip_suffix(" (deleted)"))
                .map_or_else(|| target.clone(), PathBuf::from),
        )
    }

    /// False once the process is a zombie. A failure that proves nothing, such as running out of descriptors, counts as
    /// alive.
    pub fn is_alive(&self) -> bool {
        match self.read("status") {
            Ok(status) => {
                !(field(&status, "State").is_some_and(|state| state.starts_with(['Z', 'X']))
                    && matches!(field(&status, "Threads"), Some("0" | "1")))
            }
            Err(error) => !matches!(error.raw_os_error(), Some(libc::ESRCH | libc::ENOENT)),
        }
    }

    /// Whether the process is runnable or in uninterruptible sleep.
    pub fn is_busy(&self) -> bool {
        self.read("status")
            .is_ok_and(|status| field(&status, "State").is_some_and(|state| state.starts_with(['R', 'D'])))
    }

    /// Whether this signal is pending for the process or for this very thread.
    pub fn has_pending(&self, signal: i32) -> bool {
        let status: String = self.read("status").unwrap_or_default();
        let mask = |name: &str| u128::from_str_radix(field(&status, name)?, 16).ok();
        ["ShdPnd", "SigPnd"].into_iter().filter_map(mask).any(|mask| mask >> (signal - 1) & 1 != 0)
    }

    /// The process's `comm`, at most 15 bytes.
    pub fn name(&self) -> String {
        self.read("status").ok().and_then(|status| field(&status, "Name").map(str::to_owned)).unwrap_or_default()
    }

    /// Whether the process is named providerfs, or runs our executable under another name, as a wrapper does.
    pub fn is_this_program(&self) -> bool {
        self.name() == "providerfs"
            || self.executable().is_some_and(|path| std::env::current_exe().is_ok_and(|own| own == path))
    }

    pub fn arguments(&self) -> Vec<String> {
        self.read("cmdline").unwrap_or_default().split_terminator('\0').map(str::to_owned).collect()
    }

    /// The executable's path. `None` for another user's process, unless this one is privileged.
    pub fn executable(&self) -> Option<PathBuf> {
        self.link("exe")
    }

    /// Whether these bytes are in the first gigabyte of its executable.
    pub fn program_has(&self, bytes: &[u8]) -> io::Result<bool> {
        let program: File = openat(&self.directory, "exe", OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty())?.into();
        let mut window: Vec<u8> = Vec::new();
        for _ in 0..1024 {
            window.drain(..window.len().saturating_sub(bytes.len()));
            let length: usize = (&program).take(1 << 20).read_to_end(&mut window)?;
            if length == 0 || memchr::memmem::find(&window, bytes).is_some() {
                return Ok(length > 0);
            }
        }
        Ok(false)
    }

    pub fn working_directory(&self) -> Option<PathBuf> {
        self.link("cwd")
    }

    /// Whether the thread is exiting. True if its `stat` cannot be read.
    pub fn is_exiting(&self, thread: u32) -> bool {
        let flags = || -> Option<u64> {
            let stat: String = self.read(&format!("task/{thread}/stat")).ok()?;
            // The name before the closing bracket may hold anything.
            stat.rsplit_once(") ")?.1.split(' ').nth(6)?.parse().ok()
        };
        flags().is_none_or(|flags| flags & PF_EXITING != 0)
    }

    /// The real uid.
    pub fn uid(&self) -> Option<u32> {
        field(&self.read("status").ok()?, "Uid")?.split('\t').next()?.parse().ok()
    }

    /// `None` if the parent is outside this PID namespace.
    pub fn parent(&self) -> Option<Self> {
        let id = || field(&self.read("status").ok()?, "PPid")?.parse::<u32>().ok();
        Self::open(id()?).ok().filter(|parent| id() == Some(parent.pid))
    }

    /// The process's name, and its start time on the clock of [`time_since_boot`].
    pub fn name_and_start(&self) -> io::Result<(String, Duration)> {
        let stat: String = self.read("stat")?;
        let parse = || -> Option<(String, Duration)> {
            // The name stands in brackets, and may hold anything.
            let (name, fields) = stat.split_once('(')?.1.rsplit_once(") ")?;
            let ticks: u64 = fields.split(' ').nth(19)?.parse().ok()?;
            let per_second: u32 = sysconf(SysconfVar::CLK_TCK).ok()??.try_into().ok()?;
            Some((name.to_owned(), Duration::from_secs(ticks).checked_div(per_second)?))
        };
        parse().ok_or(io::ErrorKind::NotFound.into())
    }

    pub fn age(&self) -> Option<Duration> {
        Some(time_since_boot().saturating_sub(self.name_and_start().ok()?.1))
    }

    pub fn was_started_with(&self, variable: &str) -> bool {
        self.variable(variable).is_some()
    }

    /// The value with which the process was started.
    pub fn variable(&self, name: &str) -> Option<String> {
        let all: String = self.read("environ").ok()?;
        all.split('\0').find_map(|entry| entry.strip_prefix(name)?.strip_prefix('=')).map(str::to_owned)
    }

    /// The process's mount table, which may be a container's.
    pub fn mounts(&self) -> Vec<MountEntry> {
        mounts::parse(self.read("mountinfo").unwrap_or_default().as_bytes())
    }

    /// A path, or a name such as `pipe:[7]`.
    pub fn standard_output(&self) -> Option<PathBuf> {
        self.link("fd/1")
    }

    /// The target of each open descriptor. `None` if they cannot be listed.
    pub fn descriptors(&self) -> Option<Vec<PathBuf>> {
        let entries = std::fs::read_dir(super::daemon::short_path(&self.directory, "fd")).ok()?.flatten();
        Some(entries.filter_map(|entry| self.link(&format!("fd/{}", entry.file_name().display()))).collect())
    }

    /// The paths in use: executable, working directory, root, open files, then mappings. Sends no mount a request.
    pub fn holds(&self) -> Vec<PathBuf> {
        let maps: String = self.read("maps").unwrap_or_default();
        let mapped = maps.lines().filter_map(|line| line.get(line.find('/')?..));
        let mapped = mapped.map(|path| PathBuf::from(path.strip_suffix(" (deleted)").unwrap_or(path)));
        let links = ["exe", "cwd", "root"].into_iter().filter_map(|name| self.link(name));
        links.chain(self.descriptors().unwrap_or_default()).chain(mapped).collect()
    }

    /// Sends a signal through a pidfd, so that a reused pid is never hit. Needs Linux 5.1.
    pub fn signal(&self, signal: i32) -> io::Result<()> {
        // SAFETY: the descriptor is open, and a null `siginfo` is allowed. Neither libc nor nix wraps this call.
        let result: libc::c_long = unsafe {
            libc::syscall(
                libc::SYS_pidfd_send_signal,
                self.directory.as_raw_fd(),
                signal,
                std::ptr::null::<libc::siginfo_t>(),
                0,
            )
        };
        if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }
}

/// Permanently takes on the root directory and credentials of `pid`. Fails if its filesystem uid is no longer `uid`.
pub fn impersonate(pid: u32, uid: u32) -> io::Result<()> {
    let (other, own): (Process, Process) = (Process::open(pid)?, Process::open(std::process::id())?);
    let status: String = other.read("status")?;
    let ids = |name: &str| -> Vec<u32> {
        field(&status, name).unwrap_or_default().split_whitespace().filter_map(|id| id.parse().ok()).collect()
    };
    // The fourth id is the filesystem uid or gid.
    let (Some(true), Some(gid)) = (ids("Uid").get(3).map(|found| *found == uid), ids("Gid").get(3).copied()) else {
        return Err(io::Error::other("the client has changed its uid"));
    };
    if ["ns/mnt", "root"].iter().any(|name| other.link(name) != own.link(name)) {
        nix::unistd::chroot(&super::daemon::short_path(&other.directory, "root"))?;
        std::env::set_current_dir("/")?;
    }
    if uid != nix::unistd::geteuid().as_raw() {
        nix::unistd::setgroups(&ids("Groups").into_iter().map(Into::into).collect::<Vec<nix::unistd::Gid>>())?;
        nix::unistd::setgid(gid.into())?;
        nix::unistd::setuid(uid.into())?;
    }
    Ok(())
}

/// A clock that never steps, and that is the same for every process.
pub fn time_since_boot() -> Duration {
    clock_gettime(ClockId::CLOCK_BOOTTIME).map(Duration::from).unwrap_or_default()
}

pub fn pid_namespace() -> Option<u64> {
    Some(std::fs::metadata("/proc/self/ns/pid").ok()?.ino())
}

/// The visible processes that have an exclusive `flock` on this file, or on one with the same inode number elsewhere.
pub fn flock_holders(file: &File) -> Vec<Process> {
    let suffix: String = format!(":{}", file.metadata().map_or(0, |found| found.ino()));
    let holder = |line: &str| match line.split_whitespace().collect::<Vec<&str>>()[..] {
        [_, "FLOCK", _, "WRITE", pid, inode, ..] if inode.ends_with(&suffix) => Process::open(pid.parse().ok()?).ok(),
        _ => None,
    };
    std::fs::read_to_string("/proc/locks").unwrap_or_default().lines().filter_map(holder).collect()
}

/// Whether a `/proc` error means that the process is gone or hidden, and not that we lack descriptors or memory.
pub fn is_gone_or_hidden(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied)
        || error.raw_os_error() == Some(libc::ESRCH)
}

/// Whether `no_new_privs` is set, as in containers and systemd's sandboxes. A setuid program then gains nothing.
pub fn has_no_new_privileges() -> bool {
    nix::sys::prctl::get_no_new_privs().unwrap_or(false)
}

/// Whether this process may mount, and register files for passthrough.
pub fn is_admin() -> bool {
    const CAP_SYS_ADMIN: u32 = 21;
    let status: String = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    field(&status, "CapEff")
        .and_then(|mask| u64::from_str_radix(mask, 16).ok())
        .is_some_and(|mask| mask >> CAP_SYS_ADMIN & 1 != 0)
}

/// Whether `/proc` numbers processes as FUSE requests do, which is by this PID namespace.
pub fn proc_is_ours() -> bool {
    std::fs::read_link("/proc/self").is_ok_and(|link| link == Path::new(&std::process::id().to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_zombie_has_ended() {
        let mut child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
        let process = Process::open(child.id()).unwrap();
        assert!(process.is_alive() && !process.is_exiting(child.id()));
        assert_eq!(Process::id_of_thread(child.id()).unwrap(), child.id());
        assert!(process.name_and_start().unwrap().1 <= time_since_boot());
        child.kill().unwrap();
        let flags = nix::sys::wait::WaitPidFlag::WEXITED | nix::sys::wait::WaitPidFlag::WNOWAIT;
        nix::sys::wait::waitid(nix::sys::wait::Id::Pid(nix::unistd::Pid::from_raw(child.id() as i32)), flags).unwrap();
        assert!(!process.is_alive() && process.is_exiting(child.id()));
        child.wait().unwrap();
        assert!(!process.is_alive() && is_gone_or_hidden(&process.name_and_start().unwrap_err()));
    }
}
