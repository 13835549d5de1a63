//! The parts of `/dev/fuse` that `fuser` does not offer, or offers only as `unsafe`.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use fuser::{FileHandle, FopenFlags, ReplyOpen};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::mounts::FUSE_DEVICE;

nix::ioctl_read!(clone_ioctl, 229, 0, u32);
nix::ioctl_write_ptr!(close_backing_ioctl, 229, 2, u32);

/// Requeues the requests that were read through this open file and never answered. Needs Linux 6.9.
pub fn resend(mut device: &File) -> io::Result<()> {
    const NOTIFY_RESEND: u32 = 7;
    device.write_all([16, NOTIFY_RESEND, 0, 0].map(u32::to_ne_bytes).as_flattened())
}

/// Whether the kernel has closed the connection.
pub fn has_ended(device: &File) -> bool {
    // `poll` reports POLLERR even with no events requested.
    poll(&mut [PollFd::new(device.as_fd(), PollFlags::empty())], PollTimeout::ZERO) == Ok(1)
}

/// Makes the kernel ask for an inode's attributes again. Unlike dropping a dentry, this takes no lock that a waiting
/// request could hold.
pub fn invalidate_attributes(mut device: &File, inode: u64) -> io::Result<()> {
    const NOTIFY_INVAL_INODE: u32 = 2;
    let header = [40, NOTIFY_INVAL_INODE, 0, 0].map(u32::to_ne_bytes);
    // A negative offset leaves the cached pages alone.
    let body = [inode.to_ne_bytes(), (-1i64).to_ne_bytes(), 0i64.to_ne_bytes()];
    device.write_all(&[header.as_flattened(), body.as_flattened()].concat())
}

/// Another open file on the same connection. Closing it fails the requests that it has not answered.
pub fn clone_device(device: &File) -> io::Result<File> {
    let clone: File = File::options().read(true).write(true).open(FUSE_DEVICE)?;
    let mut original: u32 = device.as_raw_fd().cast_unsigned();
    // SAFETY: the call reads one `u32`, which outlives it.
    unsafe { clone_ioctl(clone.as_raw_fd(), &raw mut original) }?;
    Ok(clone)
}

pub fn close_backing(device: &File, backing: u32) -> io::Result<()> {
    // SAFETY: the call reads one `u32`, which outlives it.
    unsafe { close_backing_ioctl(device.as_raw_fd(), &raw const backing) }?;
    Ok(())
}

/// Answers an open with a passthrough backing, which an earlier server may have registered.
pub fn reply_passthrough(reply: ReplyOpen, handle: FileHandle, flags: FopenFlags, backing: u32) {
    // SAFETY: `fuser` asks that the id be open on this connection, and closed by one owner only. The
    // kernel checks the first, and `into_raw` gives up the ownership again.
    let borrowed = unsafe { reply.wrap_backing(backing) };
    reply.opened_passthrough(handle, flags, &borrowed);
    borrowed.into_raw();
}

/// Makes a descriptor that `fuser` owns lead to another open file.
pub fn redirect(descriptor: BorrowedFd<'_>, to: impl AsFd) -> io::Result<()> {
    // SAFETY: both are open, and the number stays open throughout, so its owner still closes it once.
    let result: i32 = unsafe { libc::dup3(to.as_fd().as_raw_fd(), descriptor.as_raw_fd(), libc::O_CLOEXEC) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
