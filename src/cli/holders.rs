//! The processes that run or hold a plugin from a mount or a shared copy, in this container or another.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::package::{PACKAGE_DEPTH, PackageId, RULESET_PREFIX, split_path};
use crate::store::Store;
use crate::sys::mounts::MountEntry;
use crate::sys::process::Process;

/// Every client sets this variable for the plugins that it starts.
const HANDSHAKE_VARIABLE: &str = "PLUGIN_PROTOCOL_VERSIONS";
const GRACE: Duration = Duration::from_secs(5);

pub struct PluginUser {
    pub process: Process,
    pub package: PackageId,
    /// Whether the process is running the package. If false, it only has one of the package's files open.
    pub runs: bool,
    pub is_orphan: bool,
}

fn package_at(path: &Path) -> Option<PackageId> {
    split_path(path.to_str()?.trim_start_matches('/'))?.0.parse().ok()
}

/// Returns the package whose shared copy holds `path`. With no `store`, a copy in any store counts.
fn copied_package(path: &Path, store: Option<&Path>) -> Option<PackageId> {
    let is_store = |root: &&Path| store.map_or_else(|| Store::id_at(root).is_some(), |store| store == *root);
    let mut roots = path.ancestors().filter(|root| path.starts_with(Store::copies_at(root)));
    let copies: PathBuf = Store::copies_at(roots.find(is_store)?);
    package_at(path.strip_prefix(copies).ok()?)
}

/// Finds the processes that use a plugin from a mount or a shared copy of `store`, or of any store if that is `None`.
pub fn find(store: Option<&Path>) -> Vec<PluginUser> {
    let mut holders: Vec<PluginUser> = Vec::new();
    for process in Process::all() {
        let mut held: Vec<PathBuf> = process.holds();
        // Skip paths that cannot be a plugin's, since reading every process's mounts would be slow on a busy node.
        held.retain(|path| {
            path.components().count() > PACKAGE_DEPTH || path.to_string_lossy().contains(RULESET_PREFIX)
        });
        if held.is_empty() {
            continue;
        }
        let mut mounts: Vec<MountEntry> = process.mounts();
        mounts.retain(|mount| mount.is_providerfs() && store.is_none_or(|store| mount.source == store));
        let package = |path: &Path| {
            let mounted =
                mounts.iter().find_map(|mount| package_at(&mount.root.join(path.strip_prefix(&mount.point).ok()?)));
            // On a mount that has been detached, a path starts at that mount's root.
            mounted.or_else(|| copied_package(path, store)).or_else(|| {
                package_at(path).filter(|id| id.address().contains('.') && !mounts.is_empty() && !path.exists())
            })
        };
        let running: Option<PackageId> = process.executable().and_then(|path| package(&path));
        let is_orphan: bool = is_orphan(&process);
        for id in held.iter().filter_map(|path| package(path)).collect::<BTreeSet<PackageId>>() {
            if let Ok(process) = process.try_clone() {
                holders.push(PluginUser { process, runs: running.as_ref() == Some(&id), package: id, is_orphan });
            }
        }
    }
    holders
}

/// Whether the process is a plugin whose client has exited; false when in doubt. A client reads its plugin's standard
/// output through a pipe, so a parent that does not hold that pipe has only inherited the plugin.
fn is_orphan(process: &Process) -> bool {
    let pipe: Option<PathBuf> =
        process.standard_output().filter(|output| output.to_string_lossy().starts_with("pipe:"));
    let (Some(pipe), Some(parent)) = (pipe, process.parent()) else { return false };
    let is_adopted: bool = match parent.descriptors() {
        Some(descriptors) if !descriptors.is_empty() => !descriptors.contains(&pipe),
        // The parent's descriptors cannot be read, so compare uids: a client runs its plugins under its own.
        _ => parent.uid().zip(process.uid()).is_some_and(|(theirs, ours)| theirs != ours),
    };
    is_adopted && process.was_started_with(HANDSHAKE_VARIABLE)
}

/// Sends SIGTERM, then SIGKILL to the processes that outlast `GRACE`. Returns an outcome for each process.
pub fn end(processes: &[&Process]) -> Vec<io::Result<()>> {
    let send = |process: &Process, signal: i32| {
        process.signal(signal).or_else(|error| if process.is_alive() { Err(error) } else { Ok(()) })
    };
    let mut outcomes: Vec<io::Result<()>> = processes.iter().map(|_| Ok(())).collect();
    for signal in [libc::SIGTERM, libc::SIGKILL] {
        outcomes = processes.iter().map(|process| send(process, signal)).collect();
        let start: Instant = Instant::now();
        while start.elapsed() < GRACE
            && processes.iter().zip(&outcomes).any(|(one, sent)| sent.is_ok() && one.is_alive())
        {
            std::thread::sleep(Duration::from_millis(10));
        }
    }
    outcomes
}
