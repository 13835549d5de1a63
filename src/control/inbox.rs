//! How the wrapper reaches the store through the mount, as any uid and from any container.
//!
//! Three kinds of unlisted file carry the protocol:
//!
//! - `OS_ARCH.providerfs`, beside each provider, holds its [`Record`]. Anybody may read it. While it is open, no
//!   collection takes the provider, and that counts as no use of it.
//! - `.providerfs-recent`, in the root, lists the providers that the reader may offer to a client, the last used first.
//! - `.providerfs-inbox`, in the root, takes zips from the uids that may install. Each open is one
//!   session. A write at offset 0 is a [`Request`], and the next read returns the [`Reply`]. The bytes
//!   of a zip are written in order from [`ZIP_OFFSET`], and a write at that offset starts the zip again.
//!
//! The sender downloads, with its own credentials. The server hashes and unpacks the zip itself, so a
//! record's `zh:` and `h1:` belong together whoever sent it.
//!
//! With no mount, the wrapper runs the server's end in its own process.
//!
//! A wrapper and a server of different releases can meet, so requests and fields may only be added.

mod client;
mod server;

use serde::{Deserialize, Serialize};

use crate::package::{Origin, Package, PackageId};
use crate::store::savings::Savings;

pub use client::{Connection, InboxClaim, InboxError, open_record, read_recent};
pub use server::{Inbox, MAX_SESSIONS, Sender, Session};

pub const FILE_NAME: &str = ".providerfs-inbox";
pub const RECENT_FILE: &str = ".providerfs-recent";
const RECORD_SUFFIX: &str = ".providerfs";
const ZIP_OFFSET: u64 = 1 << 20;
/// A write at this offset is a heartbeat for the session's claim.
const BEAT_OFFSET: u64 = 1;
/// The kernel passes a read or a write of this size on in one piece.
const MAX_MESSAGE: usize = 64 << 10;

/// The path of a provider's record, relative to the root of the mount.
pub fn record_path(id: &PackageId) -> String {
    format!("{}{RECORD_SUFFIX}", id.path())
}

/// The provider whose record is at this path.
pub fn described_package(path: &str) -> Option<PackageId> {
    path.strip_suffix(RECORD_SUFFIX)?.parse().ok().filter(PackageId::is_provider)
}

/// What the store knows of a provider, apart from its files. The fields are those of [`Package`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub h1: String,
    pub zh: Option<String>,
    pub zip_h1: Option<String>,
    #[serde(default)]
    pub zip_size: Option<u64>,
    pub checksums: Vec<String>,
    pub origin: Origin,
    /// The name of the file that the client runs.
    pub executable: String,
}

/// Cuts an HTTPS URL down to its host. A mirror's path can hold a token, and anybody may read a record.
fn without_path(source: &str) -> String {
    let length: usize = if source.starts_with("https://") { 3 } else { usize::MAX };
    source.split('/').take(length).collect::<Vec<&str>>().join("/")
}

impl Record {
    pub fn of(package: &Package) -> Self {
        Self {
            h1: package.h1.clone(),
            zh: package.zh.clone(),
            zip_h1: package.zip_h1.clone(),
            zip_size: package.zip_size,
            checksums: package.checksums.clone(),
            origin: Origin { source: without_path(&package.origin.source), ..package.origin.clone() },
            executable: package.executable().map(|file| file.path.clone()).unwrap_or_default(),
        }
    }

    /// Whether `hash` is the provider's `h1:`, or a hash of the zip that it came from.
    pub fn has_hash(&self, hash: &str) -> bool {
        self.h1 == hash || [&self.zh, &self.zip_h1].into_iter().flatten().any(|own| own == hash)
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "snake_case")]
pub enum Request {
    /// Claims a job, such as a package's download, until the session ends, so that other wrappers wait for the result.
    Claim {
        id: PackageId,
        #[serde(default)]
        job: String,
    },
    /// Unpacks the zip that was written, so that the sender can judge its hashes.
    Unpack { id: PackageId },
    /// Publishes what was unpacked. Only the store's owner is trusted for `signing_key`, `checksums` and `is_checked`.
    Publish {
        source: String,
        signing_key: Option<String>,
        checksums: Vec<String>,
        /// The sender has matched the zip to a hash from its source or from a lock file.
        #[serde(default)]
        is_checked: bool,
        /// See [`Origin::zip_ids`].
        #[serde(default)]
        zip_id: Option<String>,
        #[serde(default)]
        is_private: bool,
    },
    /// Publishes files that a client has unzipped, if they have this `h1:`. The uploaded zip only carries them, so its
    /// own hashes are not recorded.
    Install { id: PackageId, h1: String, program: String, zip_id: Option<String>, is_private: bool },
    /// Adds a wrapped command's hits and downloads to the store's counts.
    Count { savings: Savings },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "reply", rename_all = "snake_case")]
pub enum Reply {
    Done,
    /// Somebody else has the claim.
    Busy {
        #[serde(default)]
        pulse: bool,
    },
    Unpacked {
        record: Box<Record>,
    },
    /// The store holds this version with other contents.
    Conflict {
        difference: String,
    },
    /// The store's disk is full.
    Full,
    Failed {
        cause: String,
    },
}
