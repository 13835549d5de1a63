//! Which inode a lookup of a published file gets, and what an open of that inode does. These functions are
//! pure, and they are the only source of `ESTALE`.
//!
//! The kernel answers `ETXTBSY` by itself when one inode is both run and opened for writing, and a lookup does not
//! say which of the two its caller intends. So every lookup normally gets an inode of its own. To move a caller to
//! another kind of inode, its open is answered `ESTALE`. The kernel then looks up the whole path again and repeats
//! the open, **but only once for each system call**: a second `ESTALE` reaches the application. Hence two rules:
//!
//! 1. A thread that has used its retry is not answered `ESTALE` again, and its lookups get no inode that would need it.
//! 2. No lookup gives a writer an inode that can be running.
//!
//! Rule 1 cannot hold across a restart for a caller with no path, such as one that reopens a descriptor: its retry
//! comes back to the same inode, which the next server may not know.
//!
//! Rule 2 has one exception. The server cannot tell if a retry never comes back to the file, as when a symlink on its
//! path has just changed. For 5 seconds, that thread's next lookup of the file then gets the shared inode.

#[cfg(test)]
mod tests;

/// How an inode of a published file is shared. `docs/architecture.md` has them in a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// Made for one lookup, and not opened yet.
    Private,
    /// A private inode that has been opened to read or run. Only a descriptor leads to it again.
    InUse,
    /// The file's one inode with a lasting page cache. Given only to the retry of a read or an exec, or on a read-only
    /// mount.
    Shared,
    /// The file's one inode for scans, and for threads that keep invalidating each other's private dentries. It may be
    /// read, but whoever would write or run it is sent to another.
    Contended,
    /// A contended inode that may be running, because a caller with no path to retry has exec'd it. No lookup gets it.
    Retired,
}

/// The state of the one retry that the kernel allows a system call after `ESTALE`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Retry {
    Unused,
    /// The retry is under way, and its lookup of this file gets the shared inode.
    ToShared,
    /// The retry is under way, and its lookups get private inodes.
    ToPrivate,
    /// An earlier server may or may not have used up the retry.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Access {
    Read,
    Run,
    Write,
}

/// Permission to answer `ESTALE`, which also says what inode the retry should get. Only this module can make one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stale(Retry);

impl Stale {
    pub fn retry(self) -> Retry {
        self.0
    }

    pub fn errno(self) -> i32 {
        libc::ESTALE
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Lookup {
    pub retry: Retry,
    pub is_read_only: bool,
    /// The thread keeps looking the file up without getting as far as an open.
    pub is_contended: bool,
    /// The lookup is probably a client's `lstat` in a scan. A stable inode saves the kernel a second lookup.
    pub is_scan: bool,
    pub has_retired_inode: bool,
}

pub fn on_lookup(lookup: Lookup) -> Kind {
    if lookup.is_read_only || lookup.retry == Retry::ToShared {
        Kind::Shared
    } else if lookup.retry == Retry::Unused && (lookup.is_contended || lookup.is_scan) && !lookup.has_retired_inode {
        Kind::Contended
    } else {
        Kind::Private
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Open {
    pub kind: Kind,
    pub access: Access,
    pub retry: Retry,
    pub has_passthrough: bool,
    /// The package has left the cache, as far as this caller is concerned.
    pub is_withdrawn: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Serve,
    /// Retire the inode, wait until no other thread can be about to write it, and then serve it.
    RetireAndServe,
    /// Turn the inode into a file of the caller's install.
    Rewrite,
    Redirect(Stale),
    NotFound,
    Refuse,
}

pub fn on_open(open: Open) -> Action {
    use Access::{Read, Run, Write};
    use Kind::{Contended, InUse, Private, Retired, Shared};
    use Retry::{ToPrivate, ToShared, Unknown, Unused};

    let Open { kind, access, retry, has_passthrough, is_withdrawn } = open;
    match (kind, access, retry) {
        (Private, Write, _) => Action::Rewrite,
        // `ENOENT` makes a client that listed the package just before its removal reinstall it, not link to nothing.
        (Private, Read | Run, _) if is_withdrawn => Action::NotFound,
        // Without passthrough each inode has its own page cache, so all readers should use one.
        (Private, Read | Run, Unused) if !has_passthrough => Action::Redirect(Stale(ToShared)),
        (Private | InUse, Read | Run, _) => Action::Serve,
        (InUse, Write, _) => Action::Refuse,

        (Shared, Read | Run, ToShared) if is_withdrawn => Action::NotFound,
        (Shared, Read | Run, _) => Action::Serve,
        // A write is never sent to the shared inode. So the retry belonged to an earlier call, which ended before it
        // came back to this mount, and this call still has its own.
        (Shared, Write, ToShared | Unknown) => Action::Redirect(Stale(ToPrivate)),
        (Shared, Write, Unused | ToPrivate) => Action::Refuse,

        // A retry's lookup never gets a contended inode. So a caller with a path still has its retry, even in state
        // `Unknown`, and a caller that has used its retry came through a descriptor or a bind mount.
        (Contended | Retired, Write, Unused | Unknown) => Action::Redirect(Stale(ToPrivate)),
        (Contended | Retired, Write, ToShared | ToPrivate) => Action::Refuse,
        (Contended | Retired, Run, Unused | Unknown) => Action::Redirect(Stale(ToShared)),
        (Contended | Retired, Run, ToShared | ToPrivate) => Action::RetireAndServe,
        (Contended | Retired, Read, Unused) if is_withdrawn || !has_passthrough => Action::Redirect(Stale(ToShared)),
        (Contended | Retired, Read, _) => Action::Serve,
    }
}

/// The answer to a request for an inode that only an earlier server knew. For a caller with a path this cannot be a
/// second `ESTALE`, because the inode that a retry finds is in the journal.
pub fn on_unknown_inode() -> Stale {
    Stale(Retry::ToPrivate)
}
