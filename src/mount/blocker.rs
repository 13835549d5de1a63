//! Keeps a mount's store free of what is blocked, as `--block-file` changes and as other programs publish.

use std::path::Path;
use std::time::Duration;

use crate::control::mount_options::MountOptions;
use crate::fs::{Blocking, Fs};
use crate::package::blocks::{Rule, Rules};
use crate::store::Store;

const POLL: Duration = Duration::from_secs(1);

/// Loads the block file's rules into `store`. While the file has an error, the earlier rules stay in force too.
pub fn read_file(store: &Store, file: &Path) {
    let (earlier, mut rules): (Rules, Rules) = (store.outside_rules(), Rules::of_file(file));
    if !rules.holds.is_empty() {
        let is_missing = |old: &&Rule| rules.rules.iter().all(|new| new.package != old.package);
        let kept: Vec<Rule> = earlier.rules.iter().filter(is_missing).cloned().collect();
        rules.add(kept);
    }
    for hold in rules.holds.iter().filter(|hold| !earlier.holds.contains(hold)) {
        tracing::error!("{}", hold.reason);
    }
    store.obey(rules);
}

/// Withdraws the blocked packages. A failure only warns, because the mount refuses to open them anyway.
pub fn withdraw(store: &Store) {
    match store.withdraw_blocked() {
        Ok(packages) => packages.iter().for_each(|package| tracing::info!("removed {}, which is blocked", package.id)),
        Err(error) => tracing::warn!("cannot withdraw what is blocked: {error}"),
    }
}

/// Rereads the block file every second, and withdraws what is blocked after any change. Never returns.
pub fn keep_out(store: &Store, fs: &Fs, options: &MountOptions) {
    let mut seen: Option<(u64, Rules)> = None;
    loop {
        std::thread::sleep(POLL);
        if let Some(file) = &options.block_file {
            read_file(store, file);
        }
        let now: Option<(u64, Rules)> = store.current_number().ok().zip(store.blocks().ok());
        let has_work: bool = now.as_ref().is_some_and(|(_, rules)| !rules.rules.is_empty());
        if now != seen && has_work {
            withdraw(store);
            fs.refresh(Blocking::not_a_request_thread());
        }
        seen = now;
    }
}
