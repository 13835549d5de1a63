//! Passes each FUSE request to the core's operation of the same name. The core decides everything else, including
//! which thread answers.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use fuser::{
    AccessFlags, BsdFileFlags, Errno, FileHandle, Filesystem, INodeNo, KernelConfig, OpenFlags, Owner, RenameFlags,
    ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory, ReplyEmpty, ReplyEntry, ReplyLock, ReplyOpen, ReplyStatfs,
    ReplyWrite, Request, TimeOrNow, WriteFlags,
};

use super::gate::Gate;
use super::replies::Carries;
use crate::fs::Operation::{ByHandle, ByPath, Change, Getattr, Lookup, Open};
use crate::fs::operations::{self, Changes};
use crate::fs::{
    self, Caller, Fs, FsError, HandleId, InodeNo, LockHolder, LockOwner, LockRequest, Operation, ProcessId, RequestId,
    ThreadId, Work,
};

pub struct Adapter {
    pub fs: Fs,
    pub gate: Arc<Gate>,
}

/// Clears the top bit, which the kernel sets when it resends a request.
fn request_id(id: fuser::RequestId) -> RequestId {
    RequestId(id.0 & (u64::MAX >> 1))
}

fn caller(request: &Request) -> Caller {
    let uid: u32 = request.uid().unwrap_or(u32::MAX);
    Caller { request: request_id(request.request_id()), thread: ThreadId(request.pid()), uid }
}

impl Adapter {
    fn run<T: 'static>(&self, request: &Request, operation: Operation, reply: impl Carries<T>, work: impl Work<T>) {
        let run = || self.fs.run(caller(request), operation, work, reply.into_reply());
        self.gate.pass(matches!(operation, Lookup), run);
    }

    /// Like [`Self::run`], for an operation on a name in a directory.
    fn run_on_name<T: 'static>(
        &self,
        request: &Request,
        operation: Operation,
        (parent, name): (INodeNo, &OsStr),
        reply: impl Carries<T>,
        work: impl Fn(&fs::Request, InodeNo, &OsStr) -> Result<T, FsError> + Send + 'static,
    ) {
        let name: OsString = name.to_owned();
        self.run(request, operation, reply, move |core| work(core, InodeNo(parent.0), &name));
    }
}

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        super::connection::negotiate(config)
    }

    /// After `EAGAIN`, `fuser` calls this again for as long as the request is unanswered, at most a second apart.
    fn interrupt(&self, _: &Request, request: fuser::RequestId) -> Result<(), Errno> {
        if self.fs.interrupt(request_id(request)) { Ok(()) } else { Err(Errno::EAGAIN) }
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        self.run_on_name(request, Lookup, (parent, name), reply, operations::lookup);
    }

    fn forget(&self, _: &Request, inode: INodeNo, lookups: u64) {
        self.fs.forget(InodeNo(inode.0), lookups);
    }

    fn getattr(&self, request: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        self.run(request, Getattr, reply, move |core| operations::getattr(core, InodeNo(inode.0)));
    }

    fn setattr(
        &self,
        request: &Request,
        inode: INodeNo,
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
        let changes = Changes { mode, size, uid, gid };
        let name: &str = match changes {
            Changes { size: Some(_), .. } => "truncate",
            Changes { uid: Some(_), .. } | Changes { gid: Some(_), .. } => "chown",
            Changes { mode: Some(_), .. } => "chmod",
            Changes { .. } => "touch",
        };
        self.run(request, Change(name), reply, move |core| operations::setattr(core, InodeNo(inode.0), changes));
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
        self.run_on_name(request, Change("mknod"), (parent, name), reply, operations::refuse_name);
    }

    fn mkdir(&self, request: &Request, parent: INodeNo, name: &OsStr, mode: u32, _: u32, _: Owner, reply: ReplyEntry) {
        let mkdir =
            move |core: &fs::Request, parent: InodeNo, name: &OsStr| operations::mkdir(core, parent, name, mode);
        self.run_on_name(request, Change("mkdir"), (parent, name), reply, mkdir);
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.run_on_name(request, Change("unlink"), (parent, name), reply, operations::unlink);
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.run_on_name(request, Change("rmdir"), (parent, name), reply, operations::rmdir);
    }

    fn symlink(&self, request: &Request, parent: INodeNo, name: &OsStr, target: &Path, _: Owner, reply: ReplyEntry) {
        let target: PathBuf = target.to_owned();
        let symlink =
            move |core: &fs::Request, parent: InodeNo, name: &OsStr| operations::symlink(core, parent, name, &target);
        self.run_on_name(request, Change("symlink"), (parent, name), reply, symlink);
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
        self.run_on_name(request, Change("rename"), (parent, name), reply, operations::refuse_name);
    }

    fn link(&self, request: &Request, _: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        self.run_on_name(request, Change("link"), (parent, name), reply, operations::refuse_name);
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
        self.run(request, Change("create"), reply, move |core| operations::refuse_change(core, InodeNo(parent.0)));
    }

    fn setxattr(&self, request: &Request, inode: INodeNo, _: &OsStr, _: &[u8], _: i32, _: u32, reply: ReplyEmpty) {
        self.run(request, ByPath("setxattr"), reply, move |core| operations::refuse_change(core, InodeNo(inode.0)));
    }

    fn removexattr(&self, request: &Request, inode: INodeNo, _: &OsStr, reply: ReplyEmpty) {
        self.run(request, ByPath("removexattr"), reply, move |core| operations::refuse_change(core, InodeNo(inode.0)));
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
        let create =
            move |core: &fs::Request, parent: InodeNo, name: &OsStr| operations::create(core, parent, name, mode);
        self.run_on_name(request, Change("create"), (parent, name), reply, create);
    }

    fn open(&self, request: &Request, inode: INodeNo, flags: OpenFlags, _kill_suid_gid: bool, reply: ReplyOpen) {
        self.run(request, Open, reply, move |core| operations::open(core, InodeNo(inode.0), flags.0));
    }

    fn read(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<fuser::LockOwner>,
        reply: ReplyData,
    ) {
        self.run(request, ByHandle("read"), reply, move |core| {
            operations::read(core, HandleId(handle.0), offset, size as usize)
        });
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
        _: Option<fuser::LockOwner>,
        reply: ReplyWrite,
    ) {
        let data: Vec<u8> = data.to_vec();
        self.run(request, ByHandle("write"), reply, move |core| {
            operations::write(core, HandleId(handle.0), offset, &data).map(|()| data.len())
        });
    }

    fn flush(&self, request: &Request, _: INodeNo, handle: FileHandle, owner: fuser::LockOwner, reply: ReplyEmpty) {
        self.run(request, ByHandle("close"), reply, move |core| {
            operations::flush(core, HandleId(handle.0), LockOwner(owner.0))
        });
    }

    fn release(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<fuser::LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.run(request, ByHandle("release"), reply, move |core| operations::release(core, HandleId(handle.0)));
    }

    fn opendir(&self, request: &Request, inode: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        self.run(request, ByPath("list"), reply, move |core| operations::opendir(core, InodeNo(inode.0)));
    }

    fn readdir(&self, request: &Request, inode: INodeNo, handle: FileHandle, offset: u64, reply: ReplyDirectory) {
        self.run(request, ByHandle("list"), reply, move |core| {
            Ok((operations::readdir(core, InodeNo(inode.0), HandleId(handle.0))?, offset))
        });
    }

    fn releasedir(&self, request: &Request, _: INodeNo, handle: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        self.run(request, ByHandle("release"), reply, move |core| operations::release(core, HandleId(handle.0)));
    }

    fn statfs(&self, request: &Request, _: INodeNo, reply: ReplyStatfs) {
        self.run(request, ByPath("statfs"), reply, operations::statfs);
    }

    fn access(&self, request: &Request, inode: INodeNo, mask: AccessFlags, reply: ReplyEmpty) {
        self.run(request, ByPath("access"), reply, move |core| operations::access(core, InodeNo(inode.0), mask.bits()));
    }

    fn getlk(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        owner: fuser::LockOwner,
        _: u64,
        _: u64,
        _: i32,
        _: u32,
        reply: ReplyLock,
    ) {
        self.run(request, ByHandle("lock"), reply, move |core| {
            Ok(operations::getlk(core, HandleId(handle.0), LockOwner(owner.0)))
        });
    }

    fn setlk(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        owner: fuser::LockOwner,
        _start: u64,
        _end: u64,
        lock_type: i32,
        pid: u32,
        wait: bool,
        reply: ReplyEmpty,
    ) {
        let (handle, owner) = (HandleId(handle.0), LockOwner(owner.0));
        if lock_type != libc::F_UNLCK {
            return self.fs.lock(
                caller(request),
                LockHolder { handle, owner, pid: ProcessId(pid) },
                LockRequest { is_exclusive: lock_type == libc::F_WRLCK, may_wait: wait },
                reply.into_reply(),
            );
        }
        self.run(request, ByHandle("unlock"), reply, move |core| {
            operations::unlock(core, handle, owner);
            Ok(())
        });
    }
}
