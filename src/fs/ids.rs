//! The numbers that the kernel and the server exchange, each with a type of its own.

use serde::{Deserialize, Serialize};

/// An inode, as the kernel names it in requests. FUSE calls this the node id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct InodeNo(pub u64);

/// An open file or directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct HandleId(pub u64);

/// A blob that is registered with the kernel for passthrough.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct BackingId(pub u32);

/// The owner of an `fcntl` lock. All threads of a process have the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LockOwner(pub u64);

/// Identifies an install in the journal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct InstallNo(pub u64);

/// A request's unique id, which stays the same when the kernel resends the request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RequestId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ProcessId(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ThreadId(pub u32);

impl ThreadId {
    /// The kernel gives this id to every caller outside the server's PID namespace.
    pub const OUTSIDER: Self = Self(0);
}

/// Who has sent a request.
#[derive(Clone, Copy, Debug)]
pub struct Caller {
    pub request: RequestId,
    pub thread: ThreadId,
    pub uid: u32,
}

/// The first inode and handle number of the server of this epoch, chosen so that no earlier server's is reused.
pub fn first_id(epoch: u64) -> u64 {
    (epoch << 44) % (1 << 62)
}
