//! Reports each package that `import` or `fetch` has handled.

use serde_json::Value;

use super::output;
use crate::package::Package;
use crate::store::{Outcome, Store};
use crate::text;

/// Logs the outcome for a package, and returns the package and its outcome as JSON.
pub fn announce(store: &Store, package: &Package, outcome: &Outcome) -> Value {
    let word: &str = match outcome {
        Outcome::Added => "added",
        Outcome::Replaced | Outcome::Superseded(_) => "replaced",
        Outcome::Present | Outcome::Conflict(_) | Outcome::Blocked(_) => "present",
    };
    tracing::info!("{word} {}, {}, {}", package.id, text::size(package.size()), package.h1);
    if let Outcome::Superseded(what) = outcome {
        tracing::warn!("{} has superseded {what}; `providerfs rollback` undoes that", package.id);
    }
    store.misfit(package).inspect(|warning| tracing::warn!("{warning}"));
    output::package_with(package, "outcome", word)
}
