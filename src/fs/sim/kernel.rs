//! The simulated kernel's caches and its queue of requests, as in Linux's `fs/namei.c` and `fs/fuse`.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::host::Notices;
use super::{Sim, pause};
use crate::fs::operations::{self, Attributes, Entry};
use crate::fs::{Caller, Fs, HandleId, InodeNo, Operation, RequestId, ThreadId, Work};

pub type Outcome<T> = Result<T, i32>;
type Name = (u64, String);

pub struct Kernel {
    pub root: Rc<Inode>,
    pub notices: Arc<Mutex<Notices>>,
    /// Each request that has been sent, by its thread and its operation.
    pub log: RefCell<Vec<(ThreadId, &'static str)>>,
    pub releases: RefCell<Vec<HandleId>>,
    dentries: RefCell<BTreeMap<Name, Rc<Dentry>>>,
    /// The names being looked up. Other threads wait for that lookup's dentry, and then revalidate it.
    in_lookup: RefCell<BTreeSet<Name>>,
    inodes: RefCell<BTreeMap<u64, Weak<Inode>>>,
    forgets: Rc<RefCell<Vec<(InodeNo, u64)>>>,
    /// The last step of each server that has died.
    deaths: RefCell<Vec<u64>>,
}

struct Dentry {
    inode: Rc<Inode>,
    expires: Cell<Duration>,
}

pub struct Inode {
    pub number: InodeNo,
    pub is_directory: bool,
    pub size: Cell<u64>,
    /// Positive while the inode is open for writing, and negative while it runs.
    pub write_count: Cell<i32>,
    attributes_expire: Cell<Duration>,
    invalidations: Cell<u64>,
    nlookup: Cell<u64>,
    forgets: Rc<RefCell<Vec<(InodeNo, u64)>>>,
}

impl Inode {
    fn new(number: InodeNo, is_directory: bool, forgets: &Rc<RefCell<Vec<(InodeNo, u64)>>>) -> Rc<Self> {
        let (size, write_count, attributes_expire, invalidations, nlookup) = Default::default();
        let forgets = forgets.clone();
        Rc::new(Self { number, is_directory, size, write_count, attributes_expire, invalidations, nlookup, forgets })
    }
}

impl Drop for Inode {
    fn drop(&mut self) {
        self.forgets.borrow_mut().push((self.number, self.nlookup.get()));
    }
}

impl Kernel {
    pub fn new() -> Self {
        let (notices, log, releases, dentries, in_lookup, inodes, forgets, deaths) = Default::default();
        let root = Inode::new(InodeNo(1), true, &forgets);
        let kernel = Self { root, notices, log, releases, dentries, in_lookup, inodes, forgets, deaths };
        kernel.inodes.borrow_mut().insert(1, Rc::downgrade(&kernel.root));
        kernel
    }

    pub fn note_death(&self, step: u64) {
        self.deaths.borrow_mut().push(step);
    }

    pub fn drop_caches(&self) {
        self.dentries.take();
    }

    /// Takes the server's notices, and queues the requests that no process waits for.
    pub fn start_background_requests(&self, sim: &Rc<Sim>) {
        let (invalidated, pins) = {
            let mut notices = self.notices.lock();
            (std::mem::take(&mut notices.invalidated), std::mem::take(&mut notices.pins))
        };
        for inode in invalidated.into_iter().filter_map(|number| self.inode(number)) {
            inode.attributes_expire.set(Duration::ZERO);
            inode.invalidations.set(inode.invalidations.get() + 1);
        }
        let nobody = Thread { sim: sim.clone(), id: ThreadId::OUTSIDER, uid: 0 };
        for name in pins {
            let thread = nobody.clone();
            sim.spawn(async move { thread.walk(&name, false).await.map(drop) });
        }
        for handle in self.releases.take() {
            let thread = nobody.clone();
            let release = move |request: &crate::fs::Request| operations::release(request, handle);
            sim.spawn(async move { thread.send(Operation::ByHandle("release"), release).await });
        }
        let (forgets, server) = (self.forgets.take(), sim.clone());
        if !forgets.is_empty() {
            sim.spawn(async move { forgets.into_iter().for_each(|(inode, count)| server.fs().forget(inode, count)) });
        }
    }

    fn inode(&self, number: InodeNo) -> Option<Rc<Inode>> {
        self.inodes.borrow().get(&number.0)?.upgrade()
    }

    fn invalidate(&self, name: &Name, dentry: &Rc<Dentry>) {
        if self.dentries.borrow().get(name).is_some_and(|cached| Rc::ptr_eq(cached, dentry)) {
            self.dentries.borrow_mut().remove(name);
            let below = (dentry.inode.number.0, String::new())..(dentry.inode.number.0 + 1, String::new());
            let children: Vec<_> =
                self.dentries.borrow().range(below).map(|(name, child)| (name.clone(), child.clone())).collect();
            children.iter().for_each(|(name, child)| self.invalidate(name, child));
        }
    }
}

/// A thread inside the kernel.
#[derive(Clone)]
pub struct Thread {
    pub sim: Rc<Sim>,
    pub id: ThreadId,
    pub uid: u32,
}

impl Thread {
    pub async fn send<T: Send + 'static>(&self, operation: Operation, work: impl Work<T> + Clone) -> Outcome<T> {
        self.submit(operation.name(), |fs, caller, reply| fs.run(caller, operation, work.clone(), reply)).await
    }

    /// Queues a request and waits for its answer. If the server dies first, the request is sent again.
    pub async fn submit<T: Send + 'static>(
        &self,
        name: &'static str,
        deliver: impl Fn(&Fs, Caller, Box<dyn FnOnce(Outcome<T>) + Send>),
    ) -> Outcome<T> {
        let (sim, kernel) = (&self.sim, &self.sim.kernel);
        kernel.log.borrow_mut().push((self.id, name));
        let caller = Caller { request: RequestId(kernel.log.borrow().len() as u64), thread: self.id, uid: self.uid };
        loop {
            pause().await;
            let (epoch, slot) = (sim.epoch.get(), Arc::new(Mutex::new(None)));
            let (host, filled) = (sim.host.clone(), slot.clone());
            let reply = Box::new(move |answer| *filled.lock() = Some((answer, host.step())));
            sim.host.as_request_thread(|| deliver(&sim.fs(), caller, reply));
            loop {
                pause().await;
                let (answer, death) = (slot.lock().take(), kernel.deaths.borrow().get(epoch as usize).copied());
                match (answer, death) {
                    (Some((_, step)), Some(death)) if step == death => {}
                    (Some((answer, _)), _) => return answer,
                    (None, Some(_)) => {}
                    (None, None) => {
                        if self.pending_signal().is_some() {
                            sim.host.as_request_thread(|| _ = sim.fs().interrupt(caller.request));
                        }
                        continue;
                    }
                }
                break;
            }
        }
    }

    /// The signal that would interrupt this thread. Never SIGUSR1, which seldom reaches the thread that waits.
    pub fn pending_signal(&self) -> Option<i32> {
        let pid = self.id.0 - self.id.0 % super::host::THREADS;
        self.sim.host.state().processes.get(&pid)?.pending_signal.filter(|signal| *signal != libc::SIGUSR1)
    }

    /// Resolves a path. With `revalidate`, as in the retry after `ESTALE`, no cached dentry is trusted.
    pub async fn walk(&self, path: &str, revalidate: bool) -> Outcome<Rc<Inode>> {
        let mut inode = self.sim.kernel.root.clone();
        for name in path.split('/').filter(|name| !name.is_empty()) {
            inode = self.step(&inode, name, revalidate).await?;
        }
        Ok(inode)
    }

    pub async fn step(&self, parent: &Inode, name: &str, revalidate: bool) -> Outcome<Rc<Inode>> {
        let (kernel, key) = (&self.sim.kernel, (parent.number.0, name.to_owned()));
        loop {
            while kernel.in_lookup.borrow().contains(&key) {
                pause().await;
            }
            let Some(dentry) = kernel.dentries.borrow().get(&key).cloned() else { break };
            if !revalidate && dentry.expires.get() > self.sim.host.elapsed() {
                return Ok(dentry.inode.clone());
            }
            let invalidations = dentry.inode.invalidations.get();
            match self.lookup(parent, name).await {
                Ok(entry) if entry.inode == dentry.inode.number => {
                    dentry.inode.nlookup.update(|count| count + 1);
                    dentry.expires.set(self.sim.host.elapsed() + entry.ttl);
                    self.cache(&dentry.inode, &entry.attributes, invalidations);
                    return Ok(dentry.inode.clone());
                }
                Ok(entry) => kernel.forgets.borrow_mut().push((entry.inode, 1)),
                Err(libc::EINTR) => return Err(libc::EINTR),
                Err(_) => {}
            }
            kernel.invalidate(&key, &dentry);
        }
        kernel.in_lookup.borrow_mut().insert(key.clone());
        let entry = self.lookup(parent, name).await;
        kernel.in_lookup.borrow_mut().remove(&key);
        Ok(self.instantiate(parent, name, entry?))
    }

    async fn lookup(&self, parent: &Inode, name: &str) -> Outcome<Entry> {
        let (parent, name) = (parent.number, OsString::from(name));
        self.send(Operation::Lookup, move |request| operations::lookup(request, parent, &name)).await
    }

    pub fn instantiate(&self, parent: &Inode, name: &str, entry: Entry) -> Rc<Inode> {
        let kernel = &self.sim.kernel;
        let inode = kernel
            .inode(entry.inode)
            .unwrap_or_else(|| Inode::new(entry.inode, entry.attributes.is_directory, &kernel.forgets));
        kernel.inodes.borrow_mut().insert(entry.inode.0, Rc::downgrade(&inode));
        inode.nlookup.update(|count| count + 1);
        self.cache(&inode, &entry.attributes, inode.invalidations.get());
        let dentry = Dentry { inode: inode.clone(), expires: Cell::new(self.sim.host.elapsed() + entry.ttl) };
        kernel.dentries.borrow_mut().insert((parent.number.0, name.to_owned()), Rc::new(dentry));
        inode
    }

    /// Caches attributes, unless the inode was invalidated while the request was in flight.
    fn cache(&self, inode: &Inode, attributes: &Attributes, invalidations: u64) {
        inode.size.set(attributes.size);
        if inode.invalidations.get() == invalidations {
            inode.attributes_expire.set(self.sim.host.elapsed() + attributes.ttl);
        }
    }

    pub async fn refresh_attributes(&self, inode: &Inode) -> Outcome<()> {
        if inode.attributes_expire.get() <= self.sim.host.elapsed() {
            let (number, invalidations) = (inode.number, inode.invalidations.get());
            let attributes = self.send(Operation::Getattr, move |request| operations::getattr(request, number)).await?;
            self.cache(inode, &attributes, invalidations);
        }
        Ok(())
    }
}
