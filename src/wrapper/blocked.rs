//! Keeps a wrapped client from using a blocked release, wherever the release came from.

use std::path::Path;

use super::lock;
use crate::control::live_mount;
use crate::package::blocks::{Blocked, Rules};
use crate::store::Store;

/// The rules of the block file that the environment names.
pub fn file_rules() -> Rules {
    let rules: Rules = Rules::of_environment();
    rules.warn_of_holds();
    rules
}

/// Adds the rules of the mount, or else of this user's store.
pub fn with_stored_rules(mut rules: Rules, mount: Option<&Path>, store: Option<&Path>) -> Rules {
    let stored: Rules = match (mount, store) {
        (Some(mount), _) => match live_mount::summary(mount) {
            Some(summary) => Rules { rules: summary.blocks, holds: summary.block_holds },
            None => {
                Rules::unknown(mount, format!("the mount {} did not give its block rules; try again", mount.display()))
            }
        },
        (None, Some(store)) if !store.is_file() => match Store::rules_at(store) {
            Ok(rules) => Rules { rules, holds: Vec::new() },
            Err(error) => Rules::unknown(store, format!("the store's block rules are out of reach: {error}")),
        },
        _ => Rules::default(),
    };
    rules.add(stored.rules);
    rules.holds.extend(stored.holds);
    rules
}

/// Fails if the lock file names a blocked release. An unreadable lock file passes, since the client will reject it.
pub fn check_lock_file(rules: &Rules, project: &Path) -> Result<(), Blocked> {
    if rules.rules.is_empty() {
        return Ok(());
    }
    let entries = lock::entries_in(project).unwrap_or_default();
    entries
        .iter()
        .try_for_each(|entry| rules.check_release(&entry.address.to_string(), Some(&entry.version.to_string())))
}
