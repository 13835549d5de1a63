//! Linux: what the mount needs, in the modules below, and the calls that macOS makes in another way.

pub mod arrivals;
#[cfg(feature = "csi")]
pub mod binds;
pub mod buffers;
pub mod daemon;
pub mod fuse;
pub mod mounts;
pub mod passing;
pub mod process;
pub mod volumes;

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::files::Filesystem;

/// Starts writing dirty pages to the disk, without waiting. A later sync still reports any error.
pub fn start_write_back(file: &File) {
    // SAFETY: the descriptor is open, and the call takes no pointers.
    unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
}

/// The filesystem that `path` is on. The path must be resolved, but need not exist.
pub fn filesystem_of(path: &Path) -> Option<Filesystem> {
    let mount: mounts::MountEntry = mounts::containing(path)?;
    let served_store: Option<PathBuf> = mount.is_providerfs().then_some(mount.source);
    Some(Filesystem { served_store, kind: mount.kind, mount_point: mount.point, private_to: mount.private_to })
}

/// The root of each mount that serves this store, once for each server.
pub fn mounts_of(store: &Path) -> Vec<PathBuf> {
    let all = mounts::table().unwrap_or_default().into_iter();
    let ours = all.filter(|mount| mount.is_providerfs() && mount.source == store && mount.root == Path::new("/"));
    ours.map(|mount| (mount.device, mount.point)).collect::<BTreeMap<String, PathBuf>>().into_values().collect()
}

/// The executable of each process that this user may look at, in this container.
pub fn running_programs() -> Vec<PathBuf> {
    process::Process::all().filter_map(|process| process.executable()).collect()
}

/// Has the kernel kill the child when the spawning thread ends, because we cannot forward a SIGKILL.
pub fn die_with_this_process(command: &mut Command) -> &mut Command {
    let ask = || Ok(nix::sys::prctl::set_pdeathsig(nix::sys::signal::Signal::SIGKILL)?);
    // SAFETY: between fork and exec the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(ask) }
}

/// Restricts a static glibc to its built-in name services. It would otherwise load the host's NSS modules, and crash on
/// those of another version.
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
