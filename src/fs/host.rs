//! All that the core needs from outside, apart from the store. The unit tests put a simulation behind these traits.

mod linux;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::ids::{BackingId, InodeNo, ProcessId, ThreadId};
use crate::sys::mirror_reader::Reader;

pub use linux::Linux;

/// A kind of slow work. Each uid has its own worker threads for each, so a wait in one queue holds up no other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Queue {
    /// Reading `/proc`, and logging a refusal.
    Process,
    /// Opening and reading what is published.
    Read,
    /// Staging an install's files, or comparing them with the published ones.
    Install,
    /// Whatever may wait for the store's lock, which a stopped command can hold for minutes.
    Publish,
    /// Other work that no caller waits for. All uids share this queue.
    Background,
}

/// Proof that this is not a request thread. Every function of the core that can wait asks for one.
#[derive(Clone, Copy)]
pub struct Blocking(());

impl Blocking {
    pub fn not_a_request_thread() -> Self {
        Self(())
    }
}

pub type Job = Box<dyn FnOnce(Blocking) + Send>;

pub struct Process {
    pub id: ProcessId,
    /// The start time, since boot. It distinguishes the process from an earlier one with the same id.
    pub started: Duration,
    pub details: Details,
}

/// What can change while a process lives.
#[derive(Default)]
pub struct Details {
    /// The process's `comm`, which the kernel truncates to 15 bytes.
    pub name: String,
    /// This and `working_directory` are `None` if the server may not read them.
    pub executable: Option<PathBuf>,
    pub working_directory: Option<PathBuf>,
}

/// The clocks, the worker threads and `/proc`.
pub trait Host: Send + Sync {
    /// The monotonic clock, for all ages and timeouts.
    fn now(&self) -> Instant;
    /// The wall clock, only for times that are displayed.
    fn wall_clock(&self) -> Timestamp;
    fn spawn(&self, queue: Queue, uid: u32, job: Job);
    fn sleep(&self, blocking: Blocking, duration: Duration);
    /// Reads a thread's process from `/proc`; `None` if it has gone or is hidden. Never call this for a thread that is
    /// closing a file: during an exec, the read would block until that close is answered.
    fn identify(&self, blocking: Blocking, thread: ThreadId) -> io::Result<Option<Process>>;
    /// The id of a thread's process. Unlike `identify`, this never blocks on the thread.
    fn process_of(&self, blocking: Blocking, thread: ThreadId) -> io::Result<Option<ProcessId>>;
    /// Reads a package of an unpacked mirror with this process's view of the filesystem and its permissions.
    fn read_mirror(&self, blocking: Blocking, process: ProcessId, uid: u32, package: &Path) -> io::Result<Reader>;
    /// Whether the process uses cached packages without checking a hash, as Terraform does before 1.4. True if unsure.
    fn trusts_any_cache(&self, blocking: Blocking, process: ProcessId) -> bool;
    /// Whether the process has the mount read-only, or in a read-only volume. False if unsure.
    fn has_read_only_view(&self, blocking: Blocking, process: ProcessId) -> bool;
    /// The temporary file into which the process has downloaded a provider, while it has that open.
    fn open_download(&self, blocking: Blocking, process: ProcessId) -> Option<PathBuf>;
    fn is_alive(&self, blocking: Blocking, process: ProcessId) -> bool;
    /// Whether the thread is running, or in an uninterruptible sleep.
    fn is_busy(&self, blocking: Blocking, thread: ThreadId) -> bool;
    fn is_exiting(&self, blocking: Blocking, thread: ThreadId) -> bool;
    fn has_pending_signal(&self, blocking: Blocking, thread: ThreadId, signal: i32) -> bool;
}

/// The kernel's side of the mount.
pub trait Kernel: Send + Sync {
    /// Makes the kernel ask for an inode's attributes again.
    fn invalidate_attributes(&self, inode: InodeNo);
    /// Asks the supervisor to look up this name in the root, so that its dentry keeps an inode cached.
    fn pin_inode(&self, blocking: Blocking, name: String);
    fn open_backing(&self, blob: &File) -> io::Result<BackingId>;
    fn close_backing(&self, backing: BackingId);
    /// Why passthrough is unavailable, or `None` if it is in use.
    fn fallback_reason(&self) -> Option<&str>;
    /// False before Linux 5.11, where `mkdir` trusts a cached dentry and so fails on a directory that we hide.
    fn may_cache_dentries(&self) -> bool;
}
