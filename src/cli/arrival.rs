//! What `import` and `fetch` say of each package.

use serde_json::Value;

use super::output;
use crate::package::Package;
use crate::store::Store;
use crate::text;

/// Says what became of a package, and returns the same as JSON.
pub fn announce(store: &Store, package: &Package, word: &str) -> Value {
    tracing::info!("{word} {}, {}, {}", package.id, text::size(package.size()), package.h1);
    let is_windows: bool = package.id.platform().is_some_and(|platform| platform.starts_with("windows"));
    if !is_windows && package.executable().is_ok_and(|file| !file.executable) {
        tracing::warn!(
            "the executable of {} has no execute bit, so it cannot run; mend that and use `import --replace`",
            package.id
        );
    }
    store.misfit(package).inspect(|warning| tracing::warn!("{warning}"));
    output::package_with(package, "outcome", word)
}
