use std::path::PathBuf;

use anyhow::Result;
use serde::Serialize;

use crate::cli::holders::{self, PluginUser};
use crate::cli::places::StorePlace;
use crate::cli::{Reported, output};
use crate::sys::process::Process;
use crate::{sys, text};

/// List the processes that are using a cached package
///
/// Only root sees other users' processes. With --store, only that store's count.
#[derive(clap::Args)]
pub struct Ps {
    /// Only plugins whose client has gone
    #[arg(long)]
    orphans: bool,

    /// End them: SIGTERM, and SIGKILL after 5 seconds
    #[arg(long, requires = "orphans")]
    kill: bool,

    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Row<'a> {
    pid: u32,
    uid: Option<u32>,
    user: String,
    program: String,
    address: &'a str,
    version: Option<&'a str>,
    path: &'a str,
    age_seconds: u64,
    running: bool,
    orphan: bool,
}

impl<'a> Row<'a> {
    fn new(PluginUser { process, package, runs, is_orphan }: &'a PluginUser) -> Self {
        let uid: Option<u32> = process.uid();
        Self {
            pid: process.pid,
            uid,
            user: uid.map(sys::user::name).unwrap_or_default(),
            program: text::uncut_name(process.name(), || process.executable()),
            address: package.address(),
            version: package.version(),
            path: package.path(),
            age_seconds: process.age().unwrap_or_default().as_secs(),
            running: *runs,
            orphan: *is_orphan,
        }
    }

    fn cells(self) -> [String; 6] {
        let state: &str = match (self.orphan, self.running) {
            (true, _) => "orphan: its client is gone",
            (false, true) => "running",
            (false, false) => "open",
        };
        let package: String =
            self.version.map_or_else(|| self.address.to_owned(), |version| format!("{}@{version}", self.address));
        [self.pid.to_string(), self.user, self.program, package, text::span(self.age_seconds), state.to_owned()]
    }
}

impl Ps {
    pub fn run(self, store: &StorePlace) -> Result<()> {
        let only: Option<PathBuf> = if store.is_explicit() { Some(sys::files::resolve(&store.path()?)?) } else { None };
        let mut holders: Vec<PluginUser> = holders::find(only.as_deref());
        holders.retain(|holder| holder.is_orphan || !self.orphans);
        let rows: Vec<Row<'_>> = holders.iter().map(Row::new).collect();
        if self.json {
            output::json(&rows)?;
        } else if rows.is_empty() {
            tracing::info!("no {} a plugin", if self.orphans { "orphan runs" } else { "process runs or holds" });
        } else {
            output::table([">PID", "USER", "PROGRAM?", "PACKAGE", ">AGE", "STATE"], rows.into_iter().map(Row::cells))?;
        }
        let mut doomed: Vec<&Process> = holders.iter().filter(|_| self.kill).map(|holder| &holder.process).collect();
        doomed.dedup_by_key(|process| process.pid);
        let mut outcome: Result<()> = Ok(());
        for (process, ended) in doomed.iter().zip(holders::end(&doomed)) {
            match ended {
                Ok(()) => tracing::info!("ended pid {}", process.pid),
                Err(error) => {
                    tracing::error!("cannot end pid {}: {error}; run this as its user or as root", process.pid);
                    outcome = Err(Reported.into());
                }
            }
        }
        outcome
    }
}
