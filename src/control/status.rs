//! What a mount says about itself, through an unlisted file in its root. Whoever can use the mount
//! can read it, from any container, and an answer proves that the mount serves.
//!
//! These types are also what `status --json` prints, so a field may be added but never renamed.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::package::blocks::Rule;
use crate::store::savings::Savings;

/// The part of the status that is fixed for the life of a server.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct MountInfo {
    pub mountpoint: String,
    pub store: String,
    /// None in the foreground, where the log is standard error.
    pub log: Option<String>,
    /// The mount's flags, each as `--flag` or `--flag=value`.
    pub options: Vec<String>,
    /// The server's process id.
    pub pid: u32,
    pub started: Timestamp,
    /// How many servers this mount has had before this one.
    pub restarts: u64,
    pub version: String,
}

/// Every field has a default, so that a command can read the status of an older server.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    #[serde(flatten)]
    pub mount: MountInfo,
    /// Tells the store from another at the same path, such as a restored copy or another container's.
    pub store_id: Option<String>,
    /// Why the store cannot be served since it was deleted, moved or replaced, and the remedy.
    pub store_problem: Option<String>,
    pub generation: u64,
    pub packages: usize,
    pub size: u64,
    pub read_only: bool,
    /// `passthrough` or `fallback`.
    pub read_path: String,
    pub fallback_reason: Option<String>,
    pub open_files: usize,
    pub inodes: usize,
    pub installs: Vec<InstallStatus>,
    pub counters: Counters,
    pub savings: Savings,
    pub refusals: Vec<Refusal>,
    pub blocks: Vec<Rule>,
    /// What could not be read of `--block-file`.
    pub block_faults: Vec<String>,
    /// Rules for what those faults may cover. Matching packages cannot be newly installed.
    pub block_holds: Vec<Rule>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InstallStatus {
    pub package: String,
    pub program: String,
    pub pid: u32,
    pub uid: u32,
    pub bytes: u64,
    pub started: Timestamp,
}

/// Counts since the server started.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Counters {
    /// Opens of published files, to read or exec.
    pub opens: u64,
    /// Installs that made a generation.
    pub published: u64,
    /// Installs of what was there already.
    pub rewrites: u64,
    /// Installs that failed or were cut short.
    pub discarded: u64,
    pub refusals: u64,
    /// Packages that `--max-size` has withdrawn.
    pub collected: u64,
    /// Lines that were lost because the log had stalled.
    pub dropped_log_lines: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Refusal {
    pub time: Timestamp,
    pub operation: String,
    pub path: String,
    pub program: String,
    pub pid: u32,
    pub uid: u32,
    /// The cause and the remedy.
    pub reason: String,
}
