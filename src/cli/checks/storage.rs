//! The checks of the store.

use std::path::{Path, PathBuf};

use super::{Level, Verdict, fine, or_fine};
use crate::cli::places::StorePlace;
use crate::store::git_mirrors::GitMirror;
use crate::store::{Check, Store, StoreError};
use crate::{modules, sys, text, wrapper};

const NETWORK_FILESYSTEMS: [&str; 17] = [
    "9p",
    "afpfs",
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
    "smbfs",
    "sshfs",
    "webdav",
];
/// Enough free space for the AWS provider and its zip.
const ENOUGH_SPACE: u64 = 2 << 30;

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
    if !Store::is_at(path) {
        return vec![fine("there is no store here that this user can read")];
    }
    let (generation, store) = match Store::open(path).and_then(|store| Ok((store.current()?, store))) {
        Ok(opened) => opened,
        Err(error) => return vec![(Level::Problem, error.to_string())],
    };
    let misfits = generation.packages.values().filter_map(|package| Some((Level::Problem, store.misfit(package)?)));
    let damaged = generation.packages.values().filter_map(|package| {
        let damage: String = store.copy_damage(package, Check::Quick)?;
        let remedy: &str = "the wrapper replaces it when it is next used, and so does `providerfs verify --repair`";
        Some((Level::Warning, format!("the shared copy of {} is damaged: {damage}; {remedy}", package.id)))
    });
    let unrunnable: Option<StoreError> = generation.packages.values().find_map(|one| store.require_runnable(one).err());
    let unrunnable: Option<Verdict> = unrunnable.map(|error| (Level::Problem, error.to_string()));
    or_fine(
        misfits.chain(damaged).chain(unrunnable),
        "each executable is built for its platform, and no shared copy has been changed",
    )
}

pub fn module_cache(store: &Path, point: &Path) -> Verdict {
    if modules::is_turned_off() {
        return fine(format!("{} turns the module cache off", modules::OFF_VARIABLE));
    }
    if modules::find_git().is_none() {
        return fine("there is no git on PATH, so no module can be cloned");
    }
    let own: Option<PathBuf> = StorePlace::new(None).own_path().ok();
    let stores = [store.to_owned()].into_iter().chain(wrapper::user_stores(Some(point), own.as_deref()));
    let Some(store) = stores.filter(|path| Store::is_at(path)).find_map(|path| Store::open_own(&path)) else {
        return fine("no module has been cloned yet");
    };
    let (mirrors, root): (Vec<GitMirror>, _) = (store.git_mirrors(), store.root().display());
    let damaged: String = text::some_of(mirrors.iter().filter(|one| !one.is_sound()).map(GitMirror::name), 3);
    if !damaged.is_empty() {
        let remedy: String = format!("providerfs --store {} verify --repair", text::shell_path(store.root()));
        let cause: String = format!("the git mirror of {damaged} is damaged");
        return (Level::Warning, format!("{cause}; the next `init` that needs it makes it again, or run `{remedy}`"));
    }
    let size: String = text::size(mirrors.iter().map(GitMirror::size).sum());
    fine(format!("{}, {size}, in {root}", text::count(mirrors.len(), "git mirror")))
}
