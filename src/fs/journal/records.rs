//! The journal's records. The next server may be a later release, so records and optional fields may only be added.
//! `tests/handovers` has a sample.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::fs::ids::{BackingId, HandleId, InodeNo, InstallNo, LockOwner, ProcessId, RequestId, ThreadId};
use crate::fs::path::PublishedFile;
use crate::package::{self, FileEntry, Origin, Package, PackageId};

/// A server refuses a journal of a later version than its own.
pub const VERSION: u32 = 3;

/// An open file's `request` is the request that opened it. If the kernel resends that request, it never got the handle.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    Server(ServerRecord),
    /// A published file that is open.
    File {
        handle: HandleId,
        node: InodeNo,
        backing: Option<BackingId>,
        file: FileRecord,
        uid: Option<u32>,
        request: Option<RequestId>,
        /// The file was opened by an exec.
        #[serde(rename = "is_start")]
        is_exec: bool,
    },
    /// A thread that was answered `ESTALE`, and a directory that its retry has reached or is heading for.
    Stale {
        thread: ThreadId,
        directory: String,
    },
    /// The inode that a thread has got in its retry, or a contended one that it may be about to open.
    Retry {
        thread: ThreadId,
        node: InodeNo,
        file: FileRecord,
    },
    /// The inode of an install's file that a thread has got in its retry.
    RetryDraft {
        thread: ThreadId,
        node: InodeNo,
        install: InstallNo,
        path: String,
    },
    /// An install that has begun. If `draft` is `None`, the next server must fail it.
    Install {
        pid: ProcessId,
        uid: u32,
        package: PackageId,
        draft: Option<DraftRecord>,
    },
    Entry(EntryRecord),
    Tail(TailRecord),
    OpenDraft(OpenDraftRecord),
    /// A lock file that is open, and who has locked it through this handle.
    Lock {
        handle: HandleId,
        path: String,
        holder: Option<(LockOwner, ProcessId)>,
        request: Option<RequestId>,
    },
    /// A lock file that stays when nobody has it open.
    LockFile {
        path: String,
        uid: u32,
    },
    /// An empty directory. `uid` is its creator while it is listed, and `None` once it is unlisted.
    Directory {
        path: String,
        uid: Option<u32>,
    },
    Client(ClientRecord),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ServerRecord {
    pub version: u32,
    pub epoch: u64,
    /// The generation that the server shows.
    pub generation: u64,
}

/// Enough of a published file to serve it although its package has been withdrawn.
#[derive(Clone, Serialize, Deserialize)]
pub struct FileRecord {
    package: PackageId,
    added: Timestamp,
    entry: FileEntry,
}

#[derive(Serialize, Deserialize)]
pub struct DraftRecord {
    pub number: InstallNo,
    pub program: String,
    pub process_started: Duration,
    pub started: Timestamp,
    pub phase: PhaseRecord,
    pub is_copy: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_private: bool,
    pub mirror: Option<PathBuf>,
    pub holds_lock_back: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PhaseRecord {
    Hidden,
    Writing,
    Published { generation: u64, h1: String },
    Failed { errno: i32 },
}

/// One name in a draft.
#[derive(Serialize, Deserialize)]
pub struct EntryRecord {
    pub install: InstallNo,
    pub path: String,
    /// The draft's change count when this was written. A read-back counts only if no change has come since.
    pub changes: u64,
    pub kind: EntryKind,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EntryKind {
    Directory,
    Link,
    File {
        length: u64,
        executable: bool,
        serial: u64,
        has_final_mode: bool,
        is_open: bool,
        is_read_back: bool,
        bytes: Bytes,
    },
}

/// Where the bytes of a draft's file are.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Bytes {
    /// At the start of this staging file.
    Staged {
        spool: String,
    },
    /// At the start of a published file.
    Compared {
        file: FileRecord,
        may_differ: bool,
    },
    Discarded,
}

/// Unstaged bytes of a draft's file, in a ring buffer that starts at `page`, each at its file offset modulo the
/// buffer's size. This build only reads such records.
#[derive(Clone, Serialize, Deserialize)]
pub struct TailRecord {
    pub install: InstallNo,
    pub page: u64,
    pub path: String,
    pub offset: u64,
    pub length: usize,
}

/// A file of an install that is open.
#[derive(Serialize, Deserialize)]
pub struct OpenDraftRecord {
    pub handle: HandleId,
    pub node: InodeNo,
    pub request: RequestId,
    pub install: InstallNo,
    pub path: String,
    pub purpose: Purpose,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    Write { serial: u64 },
    Read { spool: String },
}

/// What a process has seen, and must go on seeing for a while.
#[derive(Serialize, Deserialize)]
pub struct ClientRecord {
    pub pid: ProcessId,
    pub started: Duration,
    pub name: String,
    pub has_started_afresh: bool,
    /// Each listed directory, with the number of the generation that it showed.
    pub listings: Vec<(Arc<str>, u64)>,
    pub misses: Vec<String>,
}

/// A record replaces the one before it with the same key.
#[derive(PartialEq, Eq, Hash)]
pub enum Key {
    Server,
    Handle(HandleId),
    Thread(ThreadId),
    Install(ProcessId, PackageId),
    Entry(InstallNo, String),
    Tail(InstallNo),
    LockFile(String),
    Directory(String),
    Client(ProcessId, Duration),
}

impl Record {
    pub fn key(&self) -> Key {
        match self {
            Self::Server(_) => Key::Server,
            Self::File { handle, .. } | Self::Lock { handle, .. } => Key::Handle(*handle),
            Self::OpenDraft(open) => Key::Handle(open.handle),
            Self::Stale { thread, .. } | Self::Retry { thread, .. } | Self::RetryDraft { thread, .. } => {
                Key::Thread(*thread)
            }
            Self::Install { pid, package, .. } => Key::Install(*pid, package.clone()),
            Self::Entry(entry) => Key::Entry(entry.install, entry.path.clone()),
            Self::Tail(tail) => Key::Tail(tail.install),
            Self::LockFile { path, .. } => Key::LockFile(path.clone()),
            Self::Directory { path, .. } => Key::Directory(path.clone()),
            Self::Client(client) => Key::Client(client.pid, client.started),
        }
    }
}

impl FileRecord {
    pub fn directory(&self) -> String {
        package::parent(&package::join(self.package.path(), &self.entry.path)).unwrap_or("").to_owned()
    }
}

impl From<&PublishedFile> for FileRecord {
    fn from(PublishedFile { package, entry }: &PublishedFile) -> Self {
        Self { package: package.id.clone(), added: package.added, entry: entry.clone() }
    }
}

impl From<FileRecord> for PublishedFile {
    fn from(FileRecord { package, added, entry }: FileRecord) -> Self {
        let alone = Package::new(package, vec![entry.clone()], BTreeSet::new(), Origin::new("", ""));
        Self { package: Arc::new(Package { added, ..alone }), entry }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn samples(version: u32) -> Vec<Value> {
        let path = format!("{}/tests/handovers/journal-{version}.jsonl", env!("CARGO_MANIFEST_DIR"));
        std::fs::read_to_string(path).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[test]
    fn this_version_is_written_as_its_sample() {
        for sample in samples(VERSION) {
            let record: Record = serde_json::from_value(sample.clone()).unwrap();
            assert_eq!(serde_json::to_value(record).unwrap(), sample);
        }
    }

    #[test]
    fn the_sample_has_every_kind_of_record() {
        let samples = samples(VERSION);
        // This error lists them.
        let error = serde_json::from_str::<Record>(r#"{"":0}"#).err().unwrap().to_string();
        let kinds: Vec<&str> = error.split('`').skip(3).step_by(2).collect();
        assert!(kinds.contains(&"open_draft"), "{error}");
        for kind in kinds {
            assert!(samples.iter().any(|sample| sample.get(kind).is_some()), "{kind}");
        }
    }
}
