//! The checks of the kernel, the privileges and the store.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::{Level, Verdict, fine, or_fine};
use crate::mount::{self, State};
use crate::store::Store;
use crate::{config, sys, text};

const NETWORK_FILESYSTEMS: [&str; 14] = [
    "9p",
    "afs",
    "ceph",
    "ceph-fuse",
    "cifs",
    "gcsfuse",
    "glusterfs",
    "lustre",
    "nfs",
    "nfs4",
    "rclone",
    "s3fs",
    "smb3",
    "sshfs",
];
/// The AWS provider and its zip.
const ENOUGH_SPACE: u64 = 2 << 30;

/// Whoever only uses a mount, as an unprivileged container does, need not be able to make one.
fn cannot_mount(state: &State, message: String) -> Verdict {
    (if matches!(state, State::Serving(_)) { Level::Warning } else { Level::Problem }, message)
}

pub fn device(state: &State) -> Verdict {
    mount::check_device()
        .map_or_else(|error| cannot_mount(state, error.to_string()), |()| fine("/dev/fuse can be opened"))
}

pub fn fusermount(state: &State) -> Verdict {
    let is_privileged =
        |path: &Path| path.metadata().is_ok_and(|file| file.uid() == 0 && file.mode() & libc::S_ISUID != 0);
    match ["fusermount3", "fusermount"].into_iter().find_map(config::program_on_path) {
        _ if sys::process::is_admin() => fine("not needed, with CAP_SYS_ADMIN"),
        None => cannot_mount(
            state,
            "mounting without CAP_SYS_ADMIN needs fusermount3, which is not on PATH; install the fuse3 package"
                .to_owned(),
        ),
        Some(path) if is_privileged(&path) => fine(path.display().to_string()),
        Some(path) => cannot_mount(
            state,
            format!("{} is not setuid root, so it cannot mount; install the fuse3 package again", path.display()),
        ),
    }
}

pub fn allow_other() -> Verdict {
    let settings: String = std::fs::read_to_string("/etc/fuse.conf").unwrap_or_default();
    if sys::process::is_admin()
        || settings.lines().any(|line| line.split('#').next().map(str::trim) == Some("user_allow_other"))
    {
        return fine("a mount may be shared with other users");
    }
    let message: &str = "--allow-other and --allow-install will be refused; to share a mount, add the line user_allow_other to /etc/fuse.conf";
    (Level::Warning, message.to_owned())
}

pub fn passthrough(state: &State) -> Verdict {
    let reason: Option<String> = match state {
        State::Serving(status) => status.fallback_reason.clone(),
        _ if sys::daemon::kernel_version() < Some((6, 9)) => Some("this kernel is older than Linux 6.9".to_owned()),
        _ => (!sys::process::is_admin()).then(|| "passthrough needs CAP_SYS_ADMIN".to_owned()),
    };
    let remedy: &str =
        "that is safe, and a little slower; to have it, mount as root on Linux 6.9 or later, without --no-passthrough";
    reason.map_or_else(
        || fine("the kernel can read blobs itself"),
        |reason| (Level::Warning, format!("off, because {reason}; {remedy}")),
    )
}

pub fn store_filesystem(store: &Path) -> Verdict {
    let kind: String = sys::filesystem_of(store).map(|found| found.kind).unwrap_or_default();
    if NETWORK_FILESYSTEMS.contains(&kind.trim_start_matches("fuse.")) {
        let cause: &str = "whose locks and renames the store cannot rely on; give each machine a local store with --store, and share a mirror";
        return (Level::Problem, format!("{} is on a network filesystem ({kind}), {cause}", store.display()));
    }
    fine(format!("{} is on {kind}", store.display()))
}

pub fn disk(store: &Path) -> Verdict {
    // The store may not have been made yet.
    match store.ancestors().find_map(|path| sys::files::space(path).ok()).map(|space| space.available_bytes()) {
        Some(free) if free >= ENOUGH_SPACE => fine(format!("{} free", text::size(free))),
        free => (
            Level::Warning,
            format!(
                "only {} is free, and the AWS provider alone needs 1.3 GB; run `providerfs gc --max-size SIZE`, or mount with --max-size",
                text::size(free.unwrap_or(0))
            ),
        ),
    }
}

pub fn packages(path: &Path) -> Vec<Verdict> {
    if !path.join("format").exists() {
        return vec![fine("there is no store here that this user can read")];
    }
    let (generation, store) = match Store::open(path).and_then(|store| Ok((store.current()?, store))) {
        Ok(opened) => opened,
        Err(error) => return vec![(Level::Problem, error.to_string())],
    };
    let misfits = generation.packages.values().filter_map(|package| Some((Level::Problem, store.misfit(package)?)));
    or_fine(misfits, "each executable is built for its platform")
}
