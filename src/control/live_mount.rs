//! What any process can learn from a live mount, and ask of it, through unlisted names in its root.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;

use crate::package::blocks::Rule;
use crate::store::savings::Savings;
use crate::sys;

/// The file that holds what `status --json` prints.
pub const STATUS_FILE: &str = ".providerfs-status";
/// A lookup of this name finds nothing, but returns only once the mount has caught up with its store. Unlike the notify
/// socket, the lookup also reaches a mount whose store has been replaced.
pub const REFRESH_FILE: &str = ".providerfs-refresh";
/// How long to wait for a refresh. A slower mount is skipped, and catches up by itself later.
const TIMEOUT: Duration = Duration::from_secs(1);

/// The part of the status that is needed outside the mount commands. Fields that a server omits get defaults.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Summary {
    pub store_id: Option<String>,
    pub store_problem: Option<String>,
    pub blocks: Vec<Rule>,
    pub block_holds: Vec<Rule>,
    pub savings: Savings,
    /// The mount's flags.
    options: Vec<String>,
}

impl Summary {
    fn has_flag(&self, flag: &str) -> bool {
        self.options.iter().any(|option| option.split('=').next() == Some(flag))
    }

    /// As for [`crate::control::mount_options::MountOptions::keeps_private_out`].
    pub fn keeps_private_out(&self) -> bool {
        self.has_flag("--allow-other") && !self.has_flag("--share-authenticated")
    }

    /// Whether users other than the mount's owner may install.
    pub fn has_guests(&self) -> bool {
        self.has_flag("--allow-install")
    }

    /// Whether one user's install would be there for others to read.
    pub fn shares_installs(&self) -> bool {
        self.has_flag("--allow-other") && !self.has_flag("--read-only")
    }
}

/// Whether any mount of this store refuses private packages. A mount that does not answer counts as refusing.
pub fn keeps_private_out(store: &Path) -> bool {
    sys::mounts_of(store).iter().any(|mount| fresh_summary(mount).is_none_or(|summary| summary.keeps_private_out()))
}

/// Runs a call that a stopped server would never answer. Returns `None` if it has not ended in time.
pub fn within<T: Send + 'static>(limit: Duration, call: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    let (sender, answer) = std::sync::mpsc::channel::<T>();
    std::thread::Builder::new().spawn(move || sender.send(call())).ok()?;
    answer.recv_timeout(limit).ok()
}

/// Reads the status file. Retries the errors that mean only that the server was replaced during the read.
pub fn read_status(mount: &Path) -> io::Result<Vec<u8>> {
    let path: PathBuf = mount.join(STATUS_FILE);
    let read = || File::open(&path).and_then(sys::files::read_unsized);
    for _ in 0..3 {
        match read() {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EBADF | libc::ESTALE | libc::ECONNABORTED)) => {}
            outcome => return outcome,
        }
    }
    read()
}

/// Why the kernel keeps this process out of the providerfs mount at this resolved path, and the remedy.
pub fn why_private(mount: &Path) -> Option<String> {
    let (uid, gid): (u32, u32) = sys::filesystem_of(mount).filter(|found| found.served_store.is_some())?.private_to?;
    let (own_uid, own_gid, mount) = (sys::user::uid(), sys::user::gid(), mount.display());
    if own_uid != uid {
        return Some(format!(
            "the mount on {mount} belongs to another user, uid {uid}, and FUSE keeps everybody else out, root and containers \
             too; have that user mount with --allow-other or --allow-install {own_uid}, or use another directory"
        ));
    }
    (own_gid != gid).then(|| {
        format!(
            "the mount on {mount} was made with group {gid}, and FUSE keeps you out while your group is {own_gid}, as after \
             newgrp; go back to group {gid}, or mount with --allow-other"
        )
    })
}

pub fn summary(mount: &Path) -> Option<Summary> {
    serde_json::from_slice(&read_status(mount).ok()?).ok()
}

/// Has the mount catch up with its store.
pub fn refresh(mount: &Path) {
    let path: PathBuf = mount.join(REFRESH_FILE);
    within(TIMEOUT, move || drop(path.symlink_metadata()));
}

/// Like [`refresh`], and then reads the mount's summary. `None` on a failure or a timeout.
pub fn fresh_summary(mount: &Path) -> Option<Summary> {
    let mount: PathBuf = mount.to_owned();
    within(TIMEOUT, move || {
        let _not_found = mount.join(REFRESH_FILE).symlink_metadata();
        summary(&mount)
    })?
}
