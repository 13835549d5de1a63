//! A simulated process and its system calls. Like a Go program, it makes each call from another of its threads.

use std::cell::{Cell, RefCell};
use std::ffi::{OsStr, OsString};
use std::rc::Rc;

use libc::{EEXIST, EINTR, ENOENT, ESTALE, ETXTBSY};

use super::host::{Entry, MOUNTED, THREADS};
use super::kernel::{Inode, Outcome, Thread};
use super::{Pending, Sim};
use crate::fs::Operation::{ByHandle, ByPath, Change, Open};
use crate::fs::operations::{self, Changes, Io, OpenFile};
use crate::fs::{FsError, HandleId, InodeNo, LockHolder, LockOwner, ProcessId, Request, ThreadId};

pub const READ: i32 = libc::O_RDONLY;
pub const RUN: i32 = libc::O_RDONLY | 0x20;
pub const CREATE: i32 = libc::O_RDWR | libc::O_CREAT | libc::O_TRUNC;
/// Stands for an `ETXTBSY` that comes from the kernel's count of writers, and not from the server.
pub const KERNEL_ETXTBSY: i32 = -ETXTBSY;

#[derive(Clone)]
pub struct Process(Rc<Shared>);

pub struct Shared {
    pub sim: Rc<Sim>,
    pub pid: u32,
    uid: u32,
    calls: Cell<u32>,
    pub killed_at_call: Cell<Option<u32>>,
    threads: Cell<u32>,
    files: RefCell<Vec<File>>,
}

impl std::ops::Deref for Process {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

#[derive(Clone)]
pub struct File {
    pub inode: Rc<Inode>,
    pub handle: HandleId,
    io: Io,
    /// What this open has added to the inode's count of writers.
    writes: i32,
}

impl Process {
    pub fn start(sim: &Rc<Sim>, name: &'static str) -> Self {
        Self::start_as(sim, name, 0)
    }

    pub fn start_as(sim: &Rc<Sim>, name: &'static str, uid: u32) -> Self {
        sim.host.next_step();
        let (pid, started) = (sim.host.step() as u32 * THREADS, MOUNTED + sim.host.elapsed());
        sim.host.state().processes.insert(pid, Entry { name, started, pending_signal: None, is_exiting: false });
        Self(Rc::new(Shared {
            sim: sim.clone(),
            pid,
            uid,
            calls: Cell::new(0),
            killed_at_call: Cell::new(None),
            threads: Cell::new(THREADS),
            files: RefCell::default(),
        }))
    }

    pub fn on_one_thread(self) -> Self {
        self.threads.set(1);
        self
    }

    /// Starts some calls, which go on as the simulation is moved.
    pub fn begin<T: 'static>(&self, calls: impl AsyncFnOnce(&Self) -> T + 'static) -> Pending<T> {
        let process = self.clone();
        self.sim.spawn(async move { calls(&process).await })
    }

    /// Runs some calls to completion.
    #[track_caller]
    pub fn call<T: 'static>(&self, calls: impl AsyncFnOnce(&Self) -> T + 'static) -> T {
        self.sim.finish(self.begin(calls))
    }

    pub fn signal(&self, signal: i32) {
        self.sim.host.state().processes.entry(self.pid).and_modify(|entry| entry.pending_signal = Some(signal));
    }

    pub fn is_killed(&self) -> bool {
        self.thread(0).pending_signal() == Some(libc::SIGKILL)
    }

    /// The operations that the process has sent to the server.
    pub fn requests(&self) -> Vec<&'static str> {
        let log = self.sim.kernel.log.borrow();
        log.iter().filter(|(thread, _)| thread.0 / THREADS == self.pid / THREADS).map(|(_, name)| *name).collect()
    }

    pub async fn exit(&self) {
        self.sim
            .host
            .state()
            .processes
            .entry(self.pid)
            .and_modify(|entry| (entry.is_exiting, entry.pending_signal) = (true, None));
        for file in self.files.take() {
            let _ = self.close(file).await;
        }
        self.sim.host.state().processes.remove(&self.pid);
    }

    fn thread(&self, index: u32) -> Thread {
        Thread { sim: self.sim.clone(), id: ThreadId(self.pid + index % self.threads.get()), uid: self.uid }
    }

    fn enter(&self) -> Outcome<Thread> {
        self.calls.update(|count| count + 1);
        if self.killed_at_call.get() == Some(self.calls.get()) {
            self.signal(libc::SIGKILL);
        }
        if self.is_killed() { Err(EINTR) } else { Ok(self.thread(self.calls.get())) }
    }

    /// Makes a system call, and repeats it once after `ESTALE`, as the kernel does.
    async fn with_retry<T>(&self, call: impl AsyncFn(&Thread, bool) -> Outcome<T>) -> Outcome<T> {
        let thread = self.enter()?;
        self.sim.host.state().in_path_calls.insert(thread.id.0);
        let outcome = match call(&thread, false).await {
            Err(ESTALE) => call(&thread, true).await,
            outcome => outcome,
        };
        self.sim.host.state().in_path_calls.remove(&thread.id.0);
        outcome
    }

    /// `open` with `O_PATH`.
    pub async fn find(&self, path: &str) -> Outcome<Rc<Inode>> {
        self.with_retry(async |thread, is_retry| thread.walk(path, is_retry).await).await
    }

    pub async fn lstat(&self, path: &str) -> Outcome<Rc<Inode>> {
        self.with_retry(async |thread, is_retry| {
            let inode = thread.walk(path, is_retry).await?;
            thread.refresh_attributes(&inode).await.map(|()| inode)
        })
        .await
    }

    pub async fn open(&self, path: &str, flags: i32) -> Outcome<File> {
        let (directory, name) = path.rsplit_once('/').unwrap_or(("", path));
        self.with_retry(async |thread, is_retry| {
            let parent = thread.walk(directory, is_retry).await?;
            match thread.step(&parent, name, is_retry).await {
                Err(ENOENT) if flags & libc::O_CREAT != 0 => {
                    let (number, owned) = (parent.number, OsString::from(name));
                    let create = move |request: &Request| operations::create(request, number, &owned, 0o644);
                    let (entry, file) = thread.send(Change("create"), create).await?;
                    let inode = thread.instantiate(&parent, name, entry);
                    inode.write_count.update(|count| count + 1);
                    Ok(self.add_file(inode, file, 1))
                }
                found => self.open_inode(thread, found?, flags).await,
            }
        })
        .await
    }

    /// Opens through `/proc/self/fd`, where a retry comes back to the same inode.
    pub async fn reopen(&self, inode: &Rc<Inode>, flags: i32) -> Outcome<File> {
        self.with_retry(async |thread, _| self.open_inode(thread, inode.clone(), flags).await).await
    }

    /// Opens an inode. A writer enters `write_count` before the server sees its open, and an exec after the reply.
    async fn open_inode(&self, thread: &Thread, inode: Rc<Inode>, flags: i32) -> Outcome<File> {
        let (number, writes) = (inode.number, i32::from(flags & libc::O_ACCMODE != libc::O_RDONLY));
        // The thread can be held up between its walk and its open.
        super::pause().await;
        if flags == RUN {
            thread.refresh_attributes(&inode).await?;
        }
        if writes > 0 && inode.write_count.get() < 0 {
            return Err(KERNEL_ETXTBSY);
        }
        inode.write_count.update(|count| count + writes);
        let opened = thread.send(Open, move |request| operations::open(request, number, flags)).await;
        let opened = opened.inspect_err(|_| inode.write_count.update(|count| count - writes))?;
        if let Io::Passthrough(backing) = opened.io {
            assert!(self.sim.kernel.notices.lock().backings.contains(&backing.0), "an open names a closed backing");
        }
        if flags != RUN {
            return Ok(self.add_file(inode, opened, writes));
        }
        if inode.write_count.get() > 0 {
            self.sim.kernel.releases.borrow_mut().push(opened.handle);
            return Err(KERNEL_ETXTBSY);
        }
        inode.write_count.update(|count| count - 1);
        Ok(self.add_file(inode, opened, -1))
    }

    fn add_file(&self, inode: Rc<Inode>, OpenFile { handle, io }: OpenFile, writes: i32) -> File {
        self.files.borrow_mut().push_mut(File { inode, handle, io, writes }).clone()
    }

    pub async fn close(&self, file: File) -> Outcome<()> {
        let (handle, owner) = (file.handle, LockOwner(self.pid.into()));
        self.files.borrow_mut().retain(|other| other.handle != handle);
        let flushed = match file.io {
            Io::Direct => {
                self.thread(0).send(ByHandle("close"), move |request| operations::flush(request, handle, owner)).await
            }
            Io::Cached | Io::Passthrough(_) => Ok(()),
        };
        file.inode.write_count.update(|count| count - file.writes);
        self.sim.kernel.releases.borrow_mut().push(handle);
        flushed
    }

    /// Reads through the server even with passthrough, to check that the server still holds the blob.
    pub async fn read(&self, file: &File) -> Outcome<Vec<u8>> {
        let handle = file.handle;
        self.enter()?.send(ByHandle("read"), move |request| operations::read(request, handle, 0, 1 << 20)).await
    }

    pub async fn write(&self, file: &File, offset: usize, bytes: &[u8]) -> Outcome<()> {
        let (handle, bytes) = (file.handle, bytes.to_vec());
        self.enter()?
            .send(ByHandle("write"), move |request| operations::write(request, handle, offset as u64, &bytes))
            .await
    }

    pub async fn chmod(&self, path: &str) -> Outcome<()> {
        self.with_retry(async |thread, is_retry| {
            let inode = thread.walk(path, is_retry).await?;
            let (number, changes) = (inode.number, Changes { mode: Some(0o755), ..Changes::default() });
            thread.send(Change("chmod"), move |request| operations::setattr(request, number, changes)).await.map(drop)
        })
        .await
    }

    /// The names, each with whether it is a directory.
    pub async fn list(&self, path: &str) -> Outcome<Vec<(String, bool)>> {
        let (inode, handle) = self
            .with_retry(async |thread, is_retry| {
                let inode = thread.walk(path, is_retry).await?;
                let number = inode.number;
                Ok((inode, thread.send(ByPath("list"), move |request| operations::opendir(request, number)).await?))
            })
            .await?;
        let names = self.read_directory(&inode, handle).await;
        self.sim.kernel.releases.borrow_mut().push(handle);
        names
    }

    async fn read_directory(&self, inode: &Inode, handle: HandleId) -> Outcome<Vec<(String, bool)>> {
        let number = inode.number;
        let listing = self
            .enter()?
            .send(ByHandle("read the list"), move |request| operations::readdir(request, number, handle))
            .await?;
        Ok(listing.iter().skip(2).map(|entry| (entry.name.clone(), entry.is_directory)).collect())
    }

    pub async fn mkdir(&self, path: &str) -> Outcome<()> {
        self.make(path, "mkdir", |request, parent, name| operations::mkdir(request, parent, name, 0o755)).await
    }

    pub async fn symlink(&self, path: &str) -> Outcome<()> {
        self.make(path, "symlink", |request, parent, name| {
            operations::symlink(request, parent, name, "/mirror".as_ref())
        })
        .await
    }

    pub async fn rmdir(&self, path: &str) -> Outcome<()> {
        self.delete(path, "rmdir", operations::rmdir).await
    }

    pub async fn unlink(&self, path: &str) -> Outcome<()> {
        self.delete(path, "unlink", operations::unlink).await
    }

    /// Creates a name. The kernel always revalidates the name first.
    async fn make(&self, path: &str, operation: &'static str, work: OnName<operations::Entry>) -> Outcome<()> {
        let (directory, name) = path.rsplit_once('/').unwrap_or(("", path));
        self.with_retry(async |thread, is_retry| {
            let parent = thread.walk(directory, is_retry).await?;
            match thread.step(&parent, name, true).await {
                Err(ENOENT) => {}
                found => return found.and(Err(EEXIST)),
            }
            let (number, owned) = (parent.number, OsString::from(name));
            let entry = thread.send(Change(operation), move |request| work(request, number, &owned)).await?;
            thread.instantiate(&parent, name, entry);
            Ok(())
        })
        .await
    }

    async fn delete(&self, path: &str, operation: &'static str, work: OnName<()>) -> Outcome<()> {
        let (directory, name) = path.rsplit_once('/').unwrap_or(("", path));
        self.with_retry(async |thread, is_retry| {
            let parent = thread.walk(directory, is_retry).await?;
            let _victim = thread.step(&parent, name, is_retry).await?;
            let (number, owned) = (parent.number, OsString::from(name));
            thread.send(Change(operation), move |request| work(request, number, &owned)).await
        })
        .await
    }

    pub async fn lock(&self, file: &File, wait: bool) -> Outcome<()> {
        let asker = LockHolder { handle: file.handle, owner: LockOwner(self.pid.into()), pid: ProcessId(self.pid) };
        self.enter()?
            .submit("lock", |fs, caller, reply| {
                fs.lock(caller, asker, crate::fs::LockRequest { is_exclusive: true, may_wait: wait }, reply)
            })
            .await
    }

    pub async fn unlock(&self, file: &File) -> Outcome<()> {
        let (handle, owner) = (file.handle, LockOwner(self.pid.into()));
        let unlock = move |request: &Request| {
            operations::unlock(request, handle, owner);
            Ok(())
        };
        self.enter()?.send(ByHandle("unlock"), unlock).await
    }
}

type OnName<T> = fn(&Request, InodeNo, &OsStr) -> Result<T, FsError>;
