//! Passing open files to another process: over a Unix socket, or through systemd's store of descriptors.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, getsockopt, recvmsg, sendmsg, sockopt};
use sd_notify::NotifyState;

/// Has room to spare, because a later release may send more files.
const MAX_FILES: usize = 16;

pub fn send_files(socket: &UnixStream, files: &[&File]) -> io::Result<()> {
    let descriptors: Vec<RawFd> = files.iter().map(|file| file.as_raw_fd()).collect();
    let (byte, rights) = ([IoSlice::new(b"\n")], [ControlMessage::ScmRights(&descriptors)]);
    Ok(sendmsg::<()>(socket.as_raw_fd(), &byte, &rights, MsgFlags::MSG_NOSIGNAL, None).map(drop)?)
}

/// Returns an empty list if the other end has hung up.
pub fn receive_files(socket: impl AsFd) -> io::Result<Vec<File>> {
    let (mut byte, mut space): ([u8; 1], Vec<u8>) = ([0], nix::cmsg_space!([RawFd; MAX_FILES]));
    let mut buffers = [IoSliceMut::new(&mut byte)];
    let message =
        recvmsg::<()>(socket.as_fd().as_raw_fd(), &mut buffers, Some(&mut space), MsgFlags::MSG_CMSG_CLOEXEC)?;
    let descriptors = message.cmsgs()?.flat_map(|part| match part {
        ControlMessageOwned::ScmRights(descriptors) => descriptors,
        _ => Vec::new(),
    });
    // SAFETY: the kernel has just made these descriptors for this process, so nothing else owns them.
    Ok(descriptors.map(|descriptor| unsafe { File::from_raw_fd(descriptor) }).collect())
}

pub fn peer_uid(socket: &UnixStream) -> io::Result<u32> {
    Ok(getsockopt(socket, sockopt::PeerCredentials)?.uid())
}

/// Has systemd keep this file for the unit's next main process. Does nothing unless the unit has a descriptor store.
pub fn store_in_systemd(name: &str, file: &File) {
    let _ = sd_notify::notify_with_fds(&[NotifyState::FdStore, NotifyState::FdName(name)], &[file.as_fd()]);
}

pub fn remove_from_systemd(name: &str) {
    let _ = sd_notify::notify(&[NotifyState::FdStoreRemove, NotifyState::FdName(name)]);
}

/// The files that systemd has kept for this process, by name. Only the first call gets them.
pub fn take_from_systemd() -> HashMap<String, File> {
    static IS_TAKEN: AtomicBool = AtomicBool::new(false);
    if IS_TAKEN.swap(true, Ordering::Relaxed) {
        return HashMap::new();
    }
    let named = sd_notify::listen_fds_with_names().into_iter().flatten();
    // SAFETY: `sd_notify` has checked that these are open and were passed to this process, and they are taken once.
    named.map(|(descriptor, name)| (name, unsafe { File::from_raw_fd(descriptor) })).collect()
}
