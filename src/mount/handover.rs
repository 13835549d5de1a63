//! What a supervisor tells each server that it starts. After `reload` the server is a later release
//! than the supervisor, so fields may only be added.

use std::path::PathBuf;

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::fuse::Terms;

/// A variable, because other users can read a process's arguments.
pub const VARIABLE: &str = "PROVIDERFS_HANDOVER";
/// Asks a supervisor to replace its server, and a server to make way.
pub const RELOAD_SIGNAL: i32 = libc::SIGUSR1;
/// The exit status of a server that has made way.
pub const MADE_WAY: u8 = 75;

#[derive(Serialize, Deserialize)]
pub struct Handover {
    pub terms: Terms,
    /// The mount's `major:minor`.
    pub device: String,
    pub seed: u64,
    pub epoch: u64,
    pub mounted: Timestamp,
    pub journal: PathBuf,
}

impl Handover {
    pub fn receive() -> Result<Self> {
        let text: String = std::env::var(VARIABLE).unwrap_or_default();
        serde_json::from_str(&text).context("a server can only be started by `providerfs mount`")
    }
}
