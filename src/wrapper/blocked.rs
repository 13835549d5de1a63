//! Keeping blocked releases from a wrapped client, however it has come by them.

use std::path::Path;

use super::cache::Setting;
use crate::blocks::{Blocked, Rules};
use crate::store::Store;
use crate::{live_mount, lockfile};

/// Those of the block file, and those of the mount or else of this user's store.
pub fn rules(setting: &Setting, store: Option<&Path>) -> Rules {
    let mut rules: Rules = Rules::of_environment();
    rules.faults.iter().for_each(|fault| tracing::warn!("{fault}"));
    match (setting, store) {
        (Setting::Mount(mount), _) => rules.add(live_mount::summary(mount).unwrap_or_default().blocks),
        (_, Some(store)) if Store::id_at(store).is_some() => match Store::rules_at(store) {
            Ok(stored) => rules.add(stored),
            Err(error) => tracing::warn!("{error}"),
        },
        _ => {}
    }
    rules
}

/// A client runs only what the lock file names. One that cannot be read fails the client anyway.
pub fn check_lock_file(rules: &Rules, project: &Path) -> Result<(), Blocked> {
    if rules.rules.is_empty() {
        return Ok(());
    }
    let entries = lockfile::read(project.join(lockfile::FILE_NAME)).map(|file| file.providers).unwrap_or_default();
    entries
        .iter()
        .try_for_each(|entry| rules.check_release(&entry.address.to_string(), Some(&entry.version.to_string())))
}

/// Ends this process as a client that has failed.
pub fn refuse(blocked: &Blocked) -> ! {
    tracing::error!("{blocked}");
    std::process::exit(1)
}
