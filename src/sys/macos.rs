//! macOS. This is written from Apple's manual pages and kernel source, and has been type-checked but never run.
//!
//! The store relies on these calls too. What follows is true of macOS 15's kernel; APFS is closed, so its part is unconfirmed.
//!
//! - `F_OFD_SETLK`, for leases, is documented since macOS 14. It may lock past a file's end, and fails where locks are not local.
//! - `flock` takes directories too. It conflicts with `fcntl` locks, so no file gets both kinds.
//! - `fsync` does not flush the drive. Rust uses `F_FULLFSYNC`, which does, and which fails on SMB.
//! - `rename` of a directory needs it to be writable, as those of a shared copy are.
//! - `fclonefileat` makes shared copies and exports. Rust copies the bytes where the filesystem has no clones.
//!
//! macOS remembers a file's code signature, and kills a program whose file was rewritten, so a damaged copy is always replaced
//! by new files. Unlike on Linux, a client outlives a wrapper that gets SIGKILL, and a wrapper in a terminal's foreground takes
//! each SIGINT for Ctrl-C, which the client has had too, and does not pass it on.

use std::ffi::{CStr, CString, OsStr};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::files::Filesystem;

/// Does nothing: macOS cannot start write-back without waiting for it, so the final sync does all the work.
pub fn start_write_back(_file: &File) {}

/// The filesystem that `path` is on. The path must be resolved, but need not exist.
pub fn filesystem_of(path: &Path) -> Option<Filesystem> {
    let existing: CString = CString::new(path.ancestors().find(|path| path.exists())?.as_os_str().as_bytes()).ok()?;
    // SAFETY: `statfs` is plain integers. The call reads a C string, and fills both names with C strings.
    unsafe {
        let mut found: libc::statfs = std::mem::zeroed();
        (libc::statfs(existing.as_ptr(), &raw mut found) == 0).then(|| Filesystem {
            kind: CStr::from_ptr(found.f_fstypename.as_ptr()).to_string_lossy().into_owned(),
            mount_point: OsStr::from_bytes(CStr::from_ptr(found.f_mntonname.as_ptr()).to_bytes()).into(),
            served_store: None,
            private_to: None,
        })
    }
}

/// Always empty: providerfs cannot mount on macOS.
pub fn mounts_of(_store: &Path) -> Vec<PathBuf> {
    Vec::new()
}

/// The executable of each process.
pub fn running_programs() -> Vec<PathBuf> {
    // SAFETY: with no buffer, the call only returns a little more than the number of processes.
    let estimate: i32 = unsafe { libc::proc_listallpids(std::ptr::null_mut(), 0) };
    let mut pids: Vec<libc::pid_t> = vec![0; usize::try_from(estimate).unwrap_or(0) * 2];
    let bytes: i32 = i32::try_from(size_of_val(pids.as_slice())).unwrap_or(0);
    // SAFETY: the buffer has that many bytes. The result is a number of pids, or 0.
    let count: i32 = unsafe { libc::proc_listallpids(pids.as_mut_ptr().cast(), bytes) };
    pids.into_iter().take(usize::try_from(count).unwrap_or(0)).filter_map(program_of).collect()
}

fn program_of(pid: libc::pid_t) -> Option<PathBuf> {
    const SIZE: usize = libc::PROC_PIDPATHINFO_MAXSIZE as usize;
    let mut path: [u8; SIZE] = [0; SIZE];
    // SAFETY: the buffer has that many bytes. The result is the length of the path, or 0.
    let length: i32 = unsafe { libc::proc_pidpath(pid, path.as_mut_ptr().cast(), SIZE as u32) };
    let path: &[u8] = path.get(..usize::try_from(length).ok()?).filter(|path| !path.is_empty())?;
    Some(OsStr::from_bytes(path).into())
}

/// Does nothing: macOS has no parent-death signal, so a client outlives a wrapper that gets SIGKILL.
pub fn die_with_this_process(command: &mut Command) -> &mut Command {
    command
}

/// Does nothing: only a static glibc needs this.
pub fn use_built_in_name_services() {}
