//! What the commands that withdraw packages share.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};

use super::output;
use crate::package::{Package, PackageId, Selector};
use crate::store::Store;
use crate::text;

/// Withdrawing a package that was used this recently gives a warning. A saved plan is seldom applied any later.
const RECENT: Duration = Duration::from_secs(7 * 24 * 3600);

/// Returns the `ids` that any selector matches. Fails if a selector matches none.
pub fn select<'a>(
    selectors: &[Selector],
    ids: impl Iterator<Item = &'a PackageId> + Clone,
    done: &str,
) -> Result<Vec<PackageId>> {
    if let Some(unknown) = selectors.iter().find(|selector| !ids.clone().any(|id| selector.matches(id))) {
        bail!("no package matches {unknown}, so nothing was {done}; `providerfs list` shows what there is");
    }
    Ok(ids.filter(|id| selectors.iter().any(|selector| selector.matches(id))).cloned().collect())
}

pub fn announce(store: &Store, packages: &[Arc<Package>]) {
    announce_as(store, packages, "removed");
}

pub fn announce_as(store: &Store, packages: &[Arc<Package>], verb: &str) {
    let (leases, running) = (store.leases().ok(), store.running_copies());
    for package in packages {
        tracing::info!("{verb} {}", package.id);
        let is_open: bool = running.contains(&package.id)
            || leases.as_ref().is_some_and(|leases| leases.runs(package).unwrap_or(false));
        let recently = store.last_use(package).filter(|used| *used + RECENT > jiff::Timestamp::now());
        let usage: Option<String> = is_open
            .then(|| "is in use now".to_owned())
            .or(recently.map(|used| format!("was used {}", output::ago(used))));
        if let Some(usage) = usage {
            let (id, word) = (&package.id, text::shell_word(&package.id.selector()));
            tracing::warn!(
                "{id} {usage}; the working directories that link to it need a new `init`, and `providerfs users {word}` \
                 lists them"
            );
        }
    }
}
