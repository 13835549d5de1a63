//! Runs an operation on the right thread, and answers it exactly once.
//!
//! A request on a worker can be interrupted, but gets `EINTR` only if its caller is being killed; the work still runs
//! to its end. Programs do not expect `EINTR` from a file, and Go's threads get signals all the time. The server cannot
//! see an outsider's signals, so any signal ends an outsider's wait for the store's lock. The only such outsider is the
//! wrapper, which then leaves the install to the client.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::error::{FsError, Refused};
use super::host::{Blocking, Queue};
use super::ids::{Caller, HandleId, RequestId, ThreadId};
use super::operations;
use super::parts::Parts;
use super::request::Request;
use crate::control::status::Refusal;

/// How a request relates to its caller's path walk, and where it runs. The strings name it in the log.
#[derive(Clone, Copy, Debug)]
pub enum Operation {
    /// A step of a path walk.
    Lookup,
    /// Either ends a walk (`stat`) or comes just before its open (exec).
    Getattr,
    /// Uses the inode that a walk has found, and so ends the walk.
    ByPath(&'static str),
    /// Like `ByPath`, but it may go on to read the store.
    Open,
    /// Like `ByPath`, but it changes a name or an attribute, so it goes straight to a worker.
    Change(&'static str),
    /// Acts on an open handle, with no walk. The kernel may send it while the thread is in another call.
    ByHandle(&'static str),
}

impl Operation {
    pub fn name(self) -> &'static str {
        match self {
            Self::Lookup => "lookup",
            Self::Getattr => "stat",
            Self::Open => "open",
            Self::ByPath(name) | Self::Change(name) | Self::ByHandle(name) => name,
        }
    }

    fn ends_walk(self) -> bool {
        matches!(self, Self::ByPath(_) | Self::Open | Self::Change(_))
    }
}

/// An operation with its arguments. It may be attempted twice: on a request thread, and then on a worker.
pub trait Work<T>: Fn(&Request) -> Result<T, FsError> + Send + 'static {}
impl<T, F: Fn(&Request) -> Result<T, FsError> + Send + 'static> Work<T> for F {}

/// Sends the result, or an error number, to the kernel.
pub trait Reply<T>: FnOnce(Result<T, i32>) + Send + 'static {}
impl<T, F: FnOnce(Result<T, i32>) + Send + 'static> Reply<T> for F {}

type AnswerEintr = Box<dyn FnOnce() + Send>;

pub struct Dispatcher {
    pub parts: Parts,
    /// The requests that are with workers, each with its queue.
    waiting: Mutex<HashMap<RequestId, (Caller, Queue, AnswerEintr)>>,
    /// Cloned by each request that is with a worker, so the reference count tells how many there are.
    calls: Arc<()>,
}

impl Dispatcher {
    pub fn new(parts: Parts) -> Self {
        Self { parts, waiting: Mutex::default(), calls: Arc::default() }
    }

    /// Whether a worker has a request whose answer it has not sent yet.
    pub fn is_working(&self) -> bool {
        Arc::strong_count(&self.calls) > 1
    }

    /// Runs an operation without blocking. This thread replies if the answer is in memory, and otherwise a worker does.
    pub fn run<T: 'static>(
        self: &Arc<Self>,
        caller: Caller,
        operation: Operation,
        work: impl Work<T>,
        reply: impl Reply<T>,
    ) {
        if operation.ends_walk()
            && let Some(handle) = self.parts.handles().take_undelivered(caller.request)
        {
            self.release_undelivered(caller, handle);
        }
        let queue: Queue = if let Operation::Change(_) = operation {
            Queue::Install
        } else {
            let request = Request::new(&self.parts, caller, None);
            let queue: Queue = match conclude(&request, operation, work(&request)) {
                Ok(answer) => return reply(answer),
                Err(queue) => queue,
            };
            self.take_back(&request);
            // A stalled disk must not hold up the workers that lookups need.
            if let (Operation::Open, Queue::Process) = (operation, queue) { Queue::Read } else { queue }
        };
        self.run_on_worker(queue, caller, operation, work, reply);
    }

    fn run_on_worker<T: 'static>(
        self: &Arc<Self>,
        queue: Queue,
        caller: Caller,
        operation: Operation,
        work: impl Work<T>,
        reply: impl Reply<T>,
    ) {
        // The worker or an interrupt answers, whichever takes the reply first.
        let reply = Arc::new(Mutex::new(Some(reply)));
        let shared = Arc::clone(&reply);
        let interrupt = move || {
            let taken = shared.lock().take();
            if let Some(reply) = taken {
                reply(Err(libc::EINTR));
            }
        };
        self.waiting.lock().insert(caller.request, (caller, queue, Box::new(interrupt)));
        let (this, count) = (Arc::clone(self), Arc::clone(&self.calls));
        let attempt = move |blocking: Blocking| {
            let request = Request::new(&this.parts, caller, Some(blocking));
            // Nothing would block on a worker, so there is always an answer.
            let answer: Result<T, i32> = conclude(&request, operation, work(&request)).unwrap_or(Err(libc::EIO));
            this.waiting.lock().remove(&caller.request);
            let taken = reply.lock().take();
            match taken {
                Some(reply) => reply(answer),
                None => this.take_back(&request),
            }
            drop(count);
        };
        self.parts.host().spawn(queue, caller.uid, Box::new(attempt));
    }

    /// Undoes the lookup and the open of an attempt whose reply is not sent, since the kernel will never release them.
    fn take_back(self: &Arc<Self>, request: &Request) {
        if let Some(inode) = request.new_inode.get() {
            self.parts.inodes().forget(inode, 1);
        }
        if let Some(handle) = request.new_handle.get() {
            self.release_undelivered(request.caller, handle);
        }
    }

    fn release_undelivered(self: &Arc<Self>, caller: Caller, handle: HandleId) {
        let release = move |request: &Request| operations::release(request, handle);
        self.run(caller, Operation::ByHandle("release"), release, |_| ());
    }

    /// Handles a signal to a request's caller. Returns whether the request has been answered. If not, call this again
    /// later, because the kernel reports only the first signal and a fatal one may follow.
    pub fn interrupt(self: &Arc<Self>, request: RequestId) -> bool {
        if self.parts.locks().end_wait(request, libc::EINTR) {
            return true;
        }
        let waiting = self.waiting.lock().get(&request).map(|(caller, queue, _)| (*caller, *queue));
        let Some((caller, queue)) = waiting else { return false };
        let this: Arc<Self> = Arc::clone(self);
        let answer_if_killed = move |blocking: Blocking| {
            let is_any_signal_enough: bool = caller.thread == ThreadId::OUTSIDER && queue == Queue::Publish;
            if !is_any_signal_enough && !this.parts.host().has_pending_signal(blocking, caller.thread, libc::SIGKILL) {
                return;
            }
            let waiting = this.waiting.lock().remove(&request);
            if let Some((.., interrupt)) = waiting {
                interrupt();
            }
        };
        self.parts.host().spawn(Queue::Process, caller.uid, Box::new(answer_if_killed));
        false
    }
}

/// Turns the outcome of an attempt into the kernel's answer, or else into the queue of the next attempt.
fn conclude<T>(request: &Request, operation: Operation, outcome: Result<T, FsError>) -> Result<Result<T, i32>, Queue> {
    let answer: Result<T, i32> = match outcome {
        Ok(value) => Ok(value),
        Err(FsError::Errno(errno)) => Err(errno),
        Err(FsError::Stale(stale)) => return Ok(Err(stale.errno())),
        Err(FsError::WouldBlock(queue)) => return Err(queue),
        // Logging may block, so a refusal on a request thread is repeated on a worker and logged there.
        Err(FsError::Refused(refused)) => match request.block_in(Queue::Process) {
            Ok(blocking) => Err(report(request, blocking, operation, *refused)),
            Err(_) => return Err(Queue::Process),
        },
    };
    let (inodes, thread) = (request.parts.inodes(), request.caller.thread);
    match operation {
        Operation::Lookup if answer.is_err() => inodes.walks().note_failed_lookup(thread),
        Operation::Getattr => inodes.walks().note_getattr(thread, request.now),
        _ if operation.ends_walk() => inodes.walks().end(thread, request.now),
        _ => {}
    }
    Ok(answer)
}

/// Logs a refusal, and returns its error number.
fn report(request: &Request, blocking: Blocking, operation: Operation, refused: Refused) -> i32 {
    let Refused { path, reason, is_publication } = refused;
    let client = request.client().ok().flatten();
    let refusal = Refusal {
        time: request.parts.host().wall_clock(),
        operation: if is_publication { "install" } else { operation.name() }.to_owned(),
        path,
        program: client.map_or_else(|| "a process".to_owned(), |client| client.full_name()),
        pid: client.map_or(0, |client| client.pid.0),
        uid: request.caller.uid,
        reason: reason.to_string(),
    };
    request.parts.report().refusal(blocking, refusal);
    reason.errno()
}
