//! What a supervisor tells each server that it starts. After `reload` the server is a later release
//! than the supervisor, so fields may only be added.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::fuse::InitParams;
use crate::sys;

/// The handover goes in this variable, because other users can read a process's arguments.
pub const VARIABLE: &str = "PROVIDERFS_HANDOVER";
/// Asks a supervisor to replace its server, and a server to make way.
pub const RELOAD_SIGNAL: i32 = libc::SIGUSR1;
/// The exit status of a server that has made way.
pub const MADE_WAY: u8 = 75;

#[derive(Serialize, Deserialize)]
pub struct Handover {
    #[serde(rename = "terms")]
    pub params: InitParams,
    /// The mount's `major:minor`.
    pub device: String,
    /// The key of the hashed inode numbers.
    pub seed: u64,
    /// How many servers the mount has had.
    pub epoch: u64,
    pub mounted: Timestamp,
    /// The same moment on a clock that never steps. The first release's supervisor does not send it.
    pub mounted_since_boot: Option<Duration>,
    pub journal: PathBuf,
}

impl Handover {
    pub fn receive() -> Result<Self> {
        let text: String = std::env::var(VARIABLE).unwrap_or_default();
        serde_json::from_str(&text).context("a server can only be started by `providerfs mount`")
    }

    pub fn mounted_since_boot(&self) -> Duration {
        let age: Duration = Timestamp::now().duration_since(self.mounted).try_into().unwrap_or_default();
        self.mounted_since_boot.unwrap_or_else(|| sys::process::time_since_boot().saturating_sub(age))
    }
}
