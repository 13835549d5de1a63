//! Linux: what the mount needs, in the modules below, and the calls that macOS makes in another way.

pub mod daemon;
pub mod fuse;
pub mod mounts;
pub mod process;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::files::Filesystem;

/// Starts writing dirty pages to the disk. It does not wait, so a later sync still reports any error.
pub fn start_write_back(file: &File) {
    // SAFETY: the descriptor is open, and the call takes no pointers.
    unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
}

/// The path must be resolved, but need not exist.
pub fn filesystem_of(path: &Path) -> Option<Filesystem> {
    let mount: mounts::MountEntry = mounts::containing(path)?;
    Some(Filesystem { is_providerfs: mount.is_providerfs(), kind: mount.kind, mount_point: mount.point })
}

/// The executable of each process that this user may look at, in this container.
pub fn running_programs() -> Vec<PathBuf> {
    process::Process::all().filter_map(|process| process.executable()).collect()
}

/// SIGKILL cannot be forwarded, so the kernel is asked to send it when the spawning thread ends.
pub fn die_with_this_process(command: &mut Command) -> &mut Command {
    let ask = || Ok(nix::sys::prctl::set_pdeathsig(nix::sys::signal::Signal::SIGKILL)?);
    // SAFETY: between fork and exec the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(ask) }
}

pub(super) fn is_from_keyboard(signal: &libc::siginfo_t) -> bool {
    signal.si_code == libc::SI_KERNEL && signal.si_signo != libc::SIGHUP
}

/// Waits until one of the files can be read or has ended, and says which. All are false after the limit.
pub fn wait_for_input(files: &[&File], limit: Duration) -> io::Result<Vec<bool>> {
    let mut watched: Vec<PollFd<'_>> = files.iter().map(|file| PollFd::new(file.as_fd(), PollFlags::POLLIN)).collect();
    while let Err(error) = poll(&mut watched, PollTimeout::try_from(limit).unwrap_or(PollTimeout::MAX)) {
        if error != nix::Error::EINTR {
            return Err(error.into());
        }
    }
    Ok(watched.iter().map(|file| file.any().unwrap_or(true)).collect())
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
