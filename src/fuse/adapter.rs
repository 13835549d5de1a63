//! Translates FUSE requests into calls on [`Fs`], and the results into replies. It decides nothing.

use std::ffi::OsStr;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use fuser::{
    AccessFlags, BsdFileFlags, Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo,
    KernelConfig, LockOwner, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory,
    ReplyEmpty, ReplyEntry, ReplyLock, ReplyOpen, ReplyStatfs, ReplyWrite, Request, RequestId, TimeOrNow, WriteFlags,
};

use super::backings::Backings;
use crate::fs::{
    Attributes, Caching, Caller, Changes, Entry, Fs, FsError, Install, Io, LockRequest, NodeId, OpenFile, Opened,
};
use crate::sys;

#[derive(Clone)]
pub struct Adapter {
    fs: Arc<Fs>,
    backings: Arc<Backings>,
    traffic: Arc<AtomicU64>,
    owner: Owner,
}

fn caller(request: &Request) -> Caller {
    Caller { thread: request.pid(), uid: request.uid().unwrap_or(u32::MAX) }
}

fn kind(is_directory: bool) -> FileType {
    if is_directory { FileType::Directory } else { FileType::RegularFile }
}

impl Adapter {
    pub fn new(fs: Arc<Fs>, backings: Backings, traffic: Arc<AtomicU64>) -> Self {
        Self {
            fs,
            backings: Arc::new(backings),
            traffic,
            owner: Owner { uid: sys::user::uid(), gid: sys::user::gid() },
        }
    }

    fn errno(&self, caller: Caller, operation: &str, error: FsError) -> Errno {
        Errno::from_i32(self.fs.report(caller, operation, error))
    }

    fn attr(&self, inode: NodeId, attributes: &Attributes) -> FileAttr {
        let time: SystemTime = SystemTime::try_from(attributes.modified).unwrap_or(SystemTime::UNIX_EPOCH);
        FileAttr {
            ino: INodeNo(inode),
            size: attributes.size,
            blocks: attributes.size.div_ceil(512),
            atime: time,
            mtime: time,
            ctime: time,
            crtime: time,
            kind: kind(attributes.is_directory),
            perm: attributes.mode,
            // For a directory, 1 tells `find` that the count of subdirectories is unknown.
            nlink: 1,
            uid: self.owner.uid,
            gid: self.owner.gid,
            rdev: 0,
            blksize: 128 << 10,
            flags: 0,
        }
    }

    fn reply_entry(&self, caller: Caller, operation: &str, outcome: Result<Entry, FsError>, reply: ReplyEntry) {
        match outcome {
            Ok(Entry { node, attributes, lifetime }) => {
                reply.entry_with_ttls(&attributes.lifetime, &lifetime, &self.attr(node, &attributes), Generation(0));
            }
            Err(error) => reply.error(self.errno(caller, operation, error)),
        }
    }

    fn reply_attr(&self, caller: Caller, operation: &str, outcome: Result<Attributes, FsError>, reply: ReplyAttr) {
        match outcome {
            Ok(attributes) => reply.attr(&attributes.lifetime, &self.attr(attributes.inode, &attributes)),
            Err(error) => reply.error(self.errno(caller, operation, error)),
        }
    }

    fn reply_empty(&self, caller: Caller, operation: &str, outcome: Result<(), FsError>, reply: ReplyEmpty) {
        match outcome {
            Ok(()) => reply.ok(),
            Err(error) => reply.error(self.errno(caller, operation, error)),
        }
    }

    fn open_file(&self, caller: Caller, node: NodeId, flags: i32, reply: ReplyOpen) {
        let OpenFile { handle, io } = match self.fs.open(caller, node, flags) {
            Ok(Opened::Ready(file)) => file,
            Ok(Opened::AfterSettling(install)) => {
                return self.settle(install, move |adapter, outcome| match outcome {
                    Ok(()) => adapter.open_file(caller, node, flags, reply),
                    Err(error) => reply.error(adapter.errno(caller, "install", error)),
                });
            }
            Err(error) => return reply.error(self.errno(caller, "open", error)),
        };
        let backing: Option<u32> = match io {
            Io::Direct => return reply.opened(FileHandle(handle), FopenFlags::FOPEN_DIRECT_IO),
            Io::Cached => None,
            Io::Passthrough(file) => {
                let registered: io::Result<u32> = self.backings.acquire(handle, node, &file);
                registered.inspect_err(|error| tracing::warn!("serving a file without passthrough: {error}")).ok()
            }
        };
        self.fs.record_open(handle, node, backing);
        match backing {
            Some(backing) => {
                sys::fuse::reply_passthrough(reply, FileHandle(handle), FopenFlags::FOPEN_NOFLUSH, backing)
            }
            None => reply.opened(FileHandle(handle), FopenFlags::FOPEN_KEEP_CACHE | FopenFlags::FOPEN_NOFLUSH),
        }
    }

    fn settle(&self, install: Arc<Install>, then: impl FnOnce(&Self, Result<(), FsError>) + Send + 'static) {
        self.in_background("publish", move |adapter| {
            let outcome: Result<bool, FsError> = adapter.fs.settle(&install);
            let is_new: bool = matches!(outcome, Ok(true));
            then(adapter, outcome.map(drop));
            if is_new {
                adapter.fs.notify_other_mounts();
            }
        });
    }

    /// Publishing needs a thread of its own: fifteen installers that wait for one sync would otherwise
    /// take every request thread. If no thread can start, the dropped reply answers EIO.
    fn in_background(&self, name: &str, work: impl FnOnce(&Self) + Send + 'static) {
        let adapter: Self = self.clone();
        let spawned = std::thread::Builder::new().name(name.to_owned()).spawn(move || work(&adapter));
        if let Err(error) = spawned {
            tracing::error!("an install failed because no thread could start: {error}; raise the limit on processes");
        }
    }
}

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        super::connection::negotiate(config)
    }

    fn interrupt(&self, _: &Request, request: RequestId) -> Result<(), Errno> {
        self.fs.interrupt(request.0);
        Ok(())
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        self.traffic.fetch_add(1, Ordering::Relaxed);
        self.reply_entry(caller(request), "lookup", self.fs.lookup(caller(request), parent.0, name), reply);
    }

    fn forget(&self, _: &Request, node: INodeNo, lookups: u64) {
        self.fs.forget(node.0, lookups);
    }

    fn getattr(&self, request: &Request, node: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        self.reply_attr(caller(request), "stat", self.fs.getattr(caller(request), node.0), reply);
    }

    fn setattr(
        &self,
        request: &Request,
        node: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        _atime: Option<TimeOrNow>,
        _mtime: Option<TimeOrNow>,
        _ctime: Option<SystemTime>,
        _: Option<FileHandle>,
        _crtime: Option<SystemTime>,
        _chgtime: Option<SystemTime>,
        _bkuptime: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _kill_suid_gid: bool,
        reply: ReplyAttr,
    ) {
        let changes: Changes = Changes { mode, size, owner: uid.is_some() || gid.is_some() };
        let operation: &str = match changes {
            Changes { size: Some(_), .. } => "truncate",
            Changes { owner: true, .. } => "chown",
            Changes { mode: Some(_), .. } => "chmod",
            Changes { .. } => "touch",
        };
        self.reply_attr(caller(request), operation, self.fs.set_attributes(caller(request), node.0, &changes), reply);
    }

    fn mknod(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        _: u32,
        _: u32,
        _: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        reply.error(self.errno(caller(request), "mknod", self.fs.refuse_name(caller(request), parent.0, name)));
    }

    fn mkdir(&self, request: &Request, parent: INodeNo, name: &OsStr, _: u32, _: u32, _: Owner, reply: ReplyEntry) {
        self.reply_entry(caller(request), "mkdir", self.fs.make_directory(caller(request), parent.0, name), reply);
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.reply_empty(caller(request), "unlink", self.fs.unlink(caller(request), parent.0, name), reply);
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        reply.error(self.errno(caller(request), "rmdir", self.fs.remove_directory(caller(request), parent.0, name)));
    }

    fn symlink(&self, request: &Request, parent: INodeNo, name: &OsStr, _: &Path, _: Owner, reply: ReplyEntry) {
        reply.error(self.errno(caller(request), "symlink", self.fs.symlink(caller(request), parent.0, name)));
    }

    fn rename(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        _: INodeNo,
        _: &OsStr,
        _: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        reply.error(self.errno(caller(request), "rename", self.fs.refuse_name(caller(request), parent.0, name)));
    }

    fn link(&self, request: &Request, _: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        reply.error(self.errno(caller(request), "link", self.fs.refuse_name(caller(request), parent.0, name)));
    }

    fn tmpfile(
        &self,
        request: &Request,
        parent: INodeNo,
        _: u32,
        _: u32,
        _: i32,
        _: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        reply.error(self.errno(caller(request), "create", self.fs.refuse_node(parent.0)));
    }

    fn setxattr(&self, request: &Request, node: INodeNo, _: &OsStr, _: &[u8], _: i32, _: u32, reply: ReplyEmpty) {
        reply.error(self.errno(caller(request), "setxattr", self.fs.refuse_node(node.0)));
    }

    fn removexattr(&self, request: &Request, node: INodeNo, _: &OsStr, reply: ReplyEmpty) {
        reply.error(self.errno(caller(request), "removexattr", self.fs.refuse_node(node.0)));
    }

    fn create(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _umask: u32,
        _flags: i32,
        _kill_suid_gid: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        match self.fs.create(caller(request), parent.0, name, mode) {
            Ok((Entry { node, attributes, lifetime }, file)) => reply.created_with_ttls(
                &attributes.lifetime,
                &lifetime,
                &self.attr(node, &attributes),
                Generation(0),
                FileHandle(file.handle),
                FopenFlags::FOPEN_DIRECT_IO,
            ),
            Err(error) => reply.error(self.errno(caller(request), "create", error)),
        }
    }

    fn open(&self, request: &Request, node: INodeNo, flags: OpenFlags, _kill_suid_gid: bool, reply: ReplyOpen) {
        self.open_file(caller(request), node.0, flags.0, reply);
    }

    fn read(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        if let Some(session) = self.fs.inbox_session(handle.0) {
            return self.in_background("inbox", move |adapter| {
                let (answer, is_new) = adapter.fs.answer_inbox(&session);
                reply.data(answer.get(..size as usize).unwrap_or(&answer));
                if is_new {
                    adapter.fs.notify_other_mounts();
                }
            });
        }
        match self.fs.read(handle.0, offset, size as usize) {
            Ok(bytes) => reply.data(&bytes),
            Err(error) => reply.error(self.errno(caller(request), "read", error)),
        }
    }

    fn write(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        data: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        match self.fs.write(handle.0, offset, data) {
            Ok(()) => reply.written(data.len() as u32),
            Err(error) => reply.error(self.errno(caller(request), "write", error)),
        }
    }

    fn flush(&self, request: &Request, _: INodeNo, handle: FileHandle, lock_owner: LockOwner, reply: ReplyEmpty) {
        let caller: Caller = caller(request);
        match self.fs.flush(caller, handle.0, lock_owner.0) {
            Some(install) => {
                self.settle(install, move |adapter, outcome| adapter.reply_empty(caller, "install", outcome, reply))
            }
            None => reply.ok(),
        }
    }

    fn release(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        // In this order, the journal never names a registration that is closed.
        self.fs.release(handle.0);
        self.backings.release(handle.0);
        reply.ok();
    }

    fn opendir(&self, request: &Request, node: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        match self.fs.open_directory(caller(request), node.0) {
            Ok((handle, caching)) => reply.opened(
                FileHandle(handle),
                match caching {
                    Caching::Bypass => FopenFlags::FOPEN_KEEP_CACHE,
                    Caching::Replace => FopenFlags::FOPEN_CACHE_DIR,
                    Caching::Reuse => FopenFlags::FOPEN_CACHE_DIR | FopenFlags::FOPEN_KEEP_CACHE,
                },
            ),
            Err(error) => reply.error(self.errno(caller(request), "list", error)),
        }
    }

    fn readdir(&self, request: &Request, node: INodeNo, handle: FileHandle, offset: u64, mut reply: ReplyDirectory) {
        let add = |name: &str, inode: NodeId, is_directory: bool, next: u64| {
            reply.add(INodeNo(inode), next, kind(is_directory), name)
        };
        match self.fs.read_directory(caller(request), (node.0, handle.0), offset, add) {
            Ok(()) => reply.ok(),
            Err(error) => reply.error(self.errno(caller(request), "list", error)),
        }
    }

    fn releasedir(&self, _: &Request, _: INodeNo, handle: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        self.fs.close_directory(handle.0);
        reply.ok();
    }

    fn statfs(&self, request: &Request, _: INodeNo, reply: ReplyStatfs) {
        match self.fs.space() {
            Ok(space) => {
                let block: u32 = space.block_size as u32;
                reply.statfs(
                    space.blocks,
                    space.free_blocks,
                    space.available_blocks,
                    space.inodes,
                    space.free_inodes,
                    block,
                    255,
                    block,
                );
            }
            Err(error) => reply.error(self.errno(caller(request), "statfs", error)),
        }
    }

    fn access(&self, request: &Request, node: INodeNo, mask: AccessFlags, reply: ReplyEmpty) {
        let outcome =
            self.fs.access(caller(request), node.0, mask.contains(AccessFlags::W_OK), mask.contains(AccessFlags::X_OK));
        self.reply_empty(caller(request), "access", outcome, reply);
    }

    fn getlk(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        _: u64,
        _: u64,
        _: i32,
        _: u32,
        reply: ReplyLock,
    ) {
        match self.fs.lock_holder(handle.0, owner.0) {
            Some(pid) => reply.locked(0, i64::MAX as u64, libc::F_WRLCK, pid),
            None => reply.locked(0, 0, libc::F_UNLCK, 0),
        }
    }

    fn setlk(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        _start: u64,
        _end: u64,
        lock_type: i32,
        pid: u32,
        wait: bool,
        reply: ReplyEmpty,
    ) {
        if lock_type == libc::F_UNLCK {
            self.fs.unlock(handle.0, owner.0);
            return reply.ok();
        }
        let (adapter, caller) = (self.clone(), caller(request));
        let answer = Box::new(move |outcome: Result<(), FsError>| adapter.reply_empty(caller, "lock", outcome, reply));
        self.fs.lock(
            caller,
            LockRequest { id: request.request_id().0, handle: handle.0, owner: owner.0, pid, wait, answer },
        );
    }
}
