//! Turns the core's results into FUSE replies.

use std::sync::LazyLock;
use std::time::SystemTime;

use fuser::{
    Errno, FileAttr, FileHandle, FileType, FopenFlags, Generation, INodeNo, ReplyAttr, ReplyCreate, ReplyData,
    ReplyDirectory, ReplyEmpty, ReplyEntry, ReplyLock, ReplyOpen, ReplyStatfs, ReplyWrite,
};

use crate::fs::operations::{Attributes, Entry, Io, OpenFile};
use crate::fs::{HandleId, InodeNo, Listing, ProcessId, Reply};
use crate::sys;
use crate::sys::files::Space;

/// One of `fuser`'s reply types, and the result that it carries.
pub trait Carries<T>: Sized + Send + 'static {
    fn send(self, value: T);
    fn fail(self, errno: Errno);

    fn into_reply(self) -> impl Reply<T> {
        move |outcome: Result<T, i32>| match outcome {
            Ok(value) => self.send(value),
            Err(errno) => self.fail(Errno::from_i32(errno)),
        }
    }
}

/// `fuser`'s reply types share no trait, but each has `error`.
macro_rules! carries {
    ($reply:ty, $value:ty, $send:expr) => {
        impl Carries<$value> for $reply {
            fn send(self, value: $value) {
                let send: fn($reply, $value) = $send;
                send(self, value);
            }

            fn fail(self, errno: Errno) {
                self.error(errno);
            }
        }
    };
}

carries!(ReplyEmpty, (), |reply, ()| reply.ok());
carries!(ReplyData, Vec<u8>, |reply, bytes| reply.data(&bytes));
carries!(ReplyWrite, usize, |reply, length| reply.written(length as u32));
carries!(ReplyAttr, Attributes, |reply, attributes| reply.attr(&attributes.ttl, &attr(attributes.inode, &attributes)));
carries!(ReplyEntry, Entry, send_entry);
carries!(ReplyCreate, (Entry, OpenFile), send_created);
carries!(ReplyOpen, OpenFile, send_open_file);
carries!(ReplyOpen, HandleId, |reply, directory| reply.opened(FileHandle(directory.0), FopenFlags::FOPEN_KEEP_CACHE));
carries!(ReplyDirectory, (Listing, u64), send_listing);
carries!(ReplyStatfs, Space, send_space);
carries!(ReplyLock, Option<ProcessId>, send_lock_holder);

fn file_type(is_directory: bool) -> FileType {
    if is_directory { FileType::Directory } else { FileType::RegularFile }
}

fn attr(inode: InodeNo, attributes: &Attributes) -> FileAttr {
    static OWNER: LazyLock<(u32, u32)> = LazyLock::new(|| (sys::user::uid(), sys::user::gid()));
    let time: SystemTime = SystemTime::try_from(attributes.modified).unwrap_or(SystemTime::UNIX_EPOCH);
    FileAttr {
        ino: INodeNo(inode.0),
        size: attributes.size,
        blocks: attributes.size.div_ceil(512),
        atime: time,
        mtime: time,
        ctime: time,
        crtime: time,
        kind: if attributes.is_symlink { FileType::Symlink } else { file_type(attributes.is_directory) },
        perm: attributes.mode,
        // For a directory, 1 tells `find` that the count of subdirectories is unknown.
        nlink: 1,
        uid: OWNER.0,
        gid: OWNER.1,
        rdev: 0,
        blksize: 128 << 10,
        flags: 0,
    }
}

fn send_entry(reply: ReplyEntry, Entry { inode, attributes, ttl }: Entry) {
    reply.entry_with_ttls(&attributes.ttl, &ttl, &attr(inode, &attributes), Generation(0));
}

fn send_created(reply: ReplyCreate, (Entry { inode, attributes, ttl }, file): (Entry, OpenFile)) {
    let (handle, flags) = (FileHandle(file.handle.0), FopenFlags::FOPEN_DIRECT_IO);
    reply.created_with_ttls(&attributes.ttl, &ttl, &attr(inode, &attributes), Generation(0), handle, flags);
}

fn send_open_file(reply: ReplyOpen, file: OpenFile) {
    let handle = FileHandle(file.handle.0);
    match file.io {
        Io::Direct => reply.opened(handle, FopenFlags::FOPEN_DIRECT_IO),
        Io::Cached => reply.opened(handle, FopenFlags::FOPEN_KEEP_CACHE | FopenFlags::FOPEN_NOFLUSH),
        Io::Passthrough(backing) => sys::fuse::reply_passthrough(reply, handle, FopenFlags::FOPEN_NOFLUSH, backing.0),
    }
}

/// Sends as many entries from `offset` on as fit, each with the offset of the next.
fn send_listing(mut reply: ReplyDirectory, (listing, offset): (Listing, u64)) {
    for (index, entry) in listing.iter().enumerate().skip(offset as usize) {
        let is_full: bool =
            reply.add(INodeNo(entry.inode.0), index as u64 + 1, file_type(entry.is_directory), &entry.name);
        if is_full {
            break;
        }
    }
    reply.ok();
}

fn send_space(reply: ReplyStatfs, space: Space) {
    let Space { blocks, free_blocks, available_blocks, inodes, free_inodes, block_size } = space;
    reply.statfs(blocks, free_blocks, available_blocks, inodes, free_inodes, block_size as u32, 255, block_size as u32);
}

fn send_lock_holder(reply: ReplyLock, holder: Option<ProcessId>) {
    match holder {
        Some(pid) => reply.locked(0, i64::MAX as u64, libc::F_WRLCK, pid.0),
        None => reply.locked(0, 0, libc::F_UNLCK, 0),
    }
}
