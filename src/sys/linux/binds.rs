//! The mounts of a CSI volume.

use std::ffi::{CStr, c_long};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::path::Path;

use nix::NixPath;
use nix::errno::Errno;
use nix::mount::{MsFlags, mount};

const HARMLESS: MsFlags = MsFlags::MS_NOSUID.union(MsFlags::MS_NODEV);

/// The SELinux label of files that every container may read and run.
const CONTAINER_LABEL: &str = "system_u:object_r:container_file_t:s0";

/// Mounts a small, world-readable filesystem in memory. The mount table shows `source`.
///
/// The kubelet has the runtime relabel a volume whose filesystem has SELinux labels, which fails on a read-only one.
/// A filesystem that is mounted with one `context` has none. Bottlerocket forbids that option here, but its ramfs has
/// no labels anyway, and every container may read it.
pub fn mount_memory(source: &str, target: &Path, has_selinux: bool) -> io::Result<()> {
    let attempt = |kind: &str, options: &str| mount(Some(source), target, Some(kind), HARMLESS, Some(options));
    if !has_selinux {
        return Ok(attempt("tmpfs", "mode=755,size=64k")?);
    }
    Ok(attempt("ramfs", &format!("mode=755,context={CONTAINER_LABEL}")).or_else(|_| attempt("ramfs", "mode=755"))?)
}

/// Makes the filesystem itself read-only, and so every copy of its mount. Leaves the mount's own flag clear.
pub fn freeze(target: &Path) -> io::Result<()> {
    let remount = |flags: MsFlags| {
        mount(None::<&str>, target, None::<&str>, HARMLESS | MsFlags::MS_REMOUNT | flags, None::<&str>)
    };
    Ok(remount(MsFlags::MS_RDONLY).and_then(|()| remount(MsFlags::MS_BIND))?)
}

/// Gives a file the SELinux label that lets every container read and run it.
pub fn label_for_containers(path: &Path) -> io::Result<()> {
    let (name, label): (&CStr, &str) = (c"security.selinux", CONTAINER_LABEL);
    // SAFETY: the call reads two terminated strings and the label's bytes, which all outlive it.
    let set =
        |path: &CStr| unsafe { libc::setxattr(path.as_ptr(), name.as_ptr(), label.as_ptr().cast(), label.len(), 0) };
    Ok(Errno::result(path.with_nix_path(set)?).map(drop)?)
}

/// A bind mount that is not attached anywhere yet.
///
/// `mount(2)` can make a bind read-only only after attaching it, when it has already propagated, writable, to other
/// namespaces. The calls used here set the flag first. They need Linux 5.12; glibc 2.35 and `nix` do not wrap them.
pub struct Bind(OwnedFd);

impl Bind {
    /// Clones `source` as a private bind, which allows exec even if the source is `noexec`.
    pub fn of(source: &Path, is_writable: bool) -> io::Result<Self> {
        let flags: u32 = libc::OPEN_TREE_CLONE | libc::OPEN_TREE_CLOEXEC;
        // SAFETY: the call reads one terminated string, which outlives it.
        let open = |path: &CStr| unsafe { libc::syscall(libc::SYS_open_tree, libc::AT_FDCWD, path.as_ptr(), flags) };
        let descriptor: c_long = Errno::result(source.with_nix_path(open)?)?;
        // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
        let tree: OwnedFd = unsafe { OwnedFd::from_raw_fd(descriptor as RawFd) };
        let attributes = libc::mount_attr {
            attr_set: libc::MOUNT_ATTR_NOSUID
                | libc::MOUNT_ATTR_NODEV
                | if is_writable { 0 } else { libc::MOUNT_ATTR_RDONLY },
            attr_clr: libc::MOUNT_ATTR_NOEXEC,
            propagation: libc::MS_PRIVATE,
            userns_fd: 0,
        };
        let (tree_number, size): (RawFd, usize) = (tree.as_raw_fd(), size_of_val(&attributes));
        // SAFETY: the call reads an empty string and `size` bytes of the attributes, which both outlive it.
        Errno::result(unsafe {
            libc::syscall(
                libc::SYS_mount_setattr,
                tree_number,
                c"".as_ptr(),
                libc::AT_EMPTY_PATH,
                &raw const attributes,
                size,
            )
        })?;
        Ok(Self(tree))
    }

    pub fn attach(self, target: &Path) -> io::Result<()> {
        let (tree, flags): (RawFd, u32) = (self.0.as_raw_fd(), libc::MOVE_MOUNT_F_EMPTY_PATH);
        // SAFETY: the call reads two terminated strings, which outlive it.
        let attach = |path: &CStr| unsafe {
            libc::syscall(libc::SYS_move_mount, tree, c"".as_ptr(), libc::AT_FDCWD, path.as_ptr(), flags)
        };
        Ok(Errno::result(target.with_nix_path(attach)?).map(drop)?)
    }
}
