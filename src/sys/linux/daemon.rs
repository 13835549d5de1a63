//! What a mount's processes need to be well-behaved daemons.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use signal_hook::iterator::Signals;

use crate::sys::child::is_ignored;

/// The running executable, even if an upgrade has since replaced its file.
pub const THIS_PROGRAM: &str = "/proc/self/exe";

/// Where this program was installed, even if another file has taken its place.
pub fn installed_program() -> PathBuf {
    let path: PathBuf = std::env::current_exe().unwrap_or_else(|_| THIS_PROGRAM.into());
    path.to_str().and_then(|text| text.strip_suffix(" (deleted)")).map_or_else(|| path.clone(), PathBuf::from)
}

/// The environment variables that a supervisor or a server reads, or needs in order to start.
const NEEDED_VARIABLES: [&str; 7] = [
    "PATH",
    "FUSERMOUNT_PATH",
    "LD_LIBRARY_PATH",
    "LD_PRELOAD",
    "RUST_BACKTRACE",
    "PROVIDERFS_LOG",
    "PROVIDERFS_LOG_FORMAT",
];

/// A command for a build of this program, with only [`NEEDED_VARIABLES`] in its environment. A mount outlives the job
/// that starts it, and later jobs can read its environment.
pub fn program(path: &Path) -> Command {
    let mut command: Command = Command::new(path);
    let needed = NEEDED_VARIABLES.into_iter().filter_map(|name| Some((name, std::env::var_os(name)?)));
    command.arg0("providerfs").current_dir("/").env_clear().envs(needed);
    command
}

/// Sets the process name, which is `exe` after an exec of [`THIS_PROGRAM`].
pub fn name_this_process() {
    let _ = nix::sys::prctl::set_name(c"providerfs");
}

/// Leaves the caller's session, and closes what the caller left open above the standard streams:
/// an inherited pipe or lock would keep its CI step waiting for as long as the mount lives.
///
/// Must run before this process opens anything.
pub fn detach() {
    let _ = nix::unistd::setsid();
    // SAFETY: nothing in this process owns a descriptor yet.
    unsafe { close_all_but_standard_streams() };
}

/// # Safety
///
/// Nothing may use or close those descriptors later, and no other thread may share the table.
unsafe fn close_all_but_standard_streams() {
    let open: Vec<i32> = std::fs::read_dir("/proc/thread-self/fd")
        .map(|entries| entries.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
        .unwrap_or_default();
    for descriptor in open.into_iter().filter(|descriptor| *descriptor > 2) {
        // SAFETY: the caller guarantees it. The listing's own descriptor is closed by now, so it only gives EBADF.
        unsafe { libc::close(descriptor) };
    }
}

pub fn raise_descriptor_limit() {
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
}

/// Returns the heap's free pages to the kernel. glibc does that by itself only at the top of the heap.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: malloc_trim takes no pointers, and may be called at any time.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Frees a range of a file, which then reads as zeros.
pub fn punch_hole(file: &File, offset: u64, length: u64) -> io::Result<()> {
    let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
    Ok(fallocate(file, flags, offset as libc::off_t, length as libc::off_t)?)
}

/// Gives the calling thread its own descriptor table, with only the standard streams in it. The thread must not use or
/// drop anything else that the process has opened.
pub fn unshare_descriptors() -> io::Result<()> {
    // Block signals, because their handlers write to a pipe that this thread will not have.
    nix::sys::signal::SigSet::all().thread_block()?;
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_FILES)?;
    // SAFETY: the table is this thread's alone now, and the other threads keep their descriptors.
    unsafe { close_all_but_standard_streams() };
    Ok(())
}

/// SIGTERM, SIGINT, and SIGHUP unless `nohup` has turned it off.
pub fn stop_signals() -> io::Result<Signals> {
    Signals::new([libc::SIGTERM, libc::SIGINT].into_iter().chain((!is_ignored(libc::SIGHUP)).then_some(libc::SIGHUP)))
}

/// Tells systemd, if it is listening, that the mount serves.
pub fn report_ready() {
    let _ = sd_notify::notify(&[sd_notify::NotifyState::Ready]);
}

/// The running kernel's major and minor version.
pub fn kernel_version() -> Option<(u32, u32)> {
    let name = nix::sys::utsname::uname().ok()?;
    let mut numbers = OsStr::to_str(name.release())?.split(|c: char| !c.is_ascii_digit()).map(str::parse::<u32>);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

/// Evicts a file from the page cache, except for pages that are mapped or dirty.
pub fn drop_cached_pages(file: &File) {
    let _ = nix::fcntl::posix_fadvise(file, 0, 0, nix::fcntl::PosixFadviseAdvice::POSIX_FADV_DONTNEED);
}

/// Reads exactly `size` bytes without waiting for the disk. `None` if they are not cached, or that is unsupported.
pub fn read_from_page_cache(file: &File, offset: u64, size: usize) -> Option<Vec<u8>> {
    let (offset, mut buffer): (libc::off_t, Vec<u8>) = (offset.try_into().ok()?, Vec::with_capacity(size));
    let vector = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: size };
    // SAFETY: the one vector describes room in `buffer`, which gets its length only if the call has filled that room.
    unsafe {
        let length: isize = libc::preadv2(file.as_raw_fd(), &vector, 1, offset, libc::RWF_NOWAIT);
        (usize::try_from(length) == Ok(size)).then(|| buffer.set_len(size))?;
    }
    Some(buffer)
}

/// The `/proc/self/fd` path of an open file. Opening it gives a new open file description, with its own locks.
pub fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// A short name for `name` in an open directory: a socket's address holds only 108 bytes.
pub fn short_path(directory: &File, name: impl AsRef<Path>) -> PathBuf {
    path_of(directory).join(name)
}

pub fn memory_file() -> io::Result<File> {
    Ok(nix::sys::memfd::memfd_create(c"providerfs", nix::sys::memfd::MFdFlags::MFD_CLOEXEC)?.into())
}
