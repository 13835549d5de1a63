use anyhow::Result;
use serde_json::{Value, json};

use super::output;
use super::places::StorePlace;
use crate::package::{PackageId, Selector};
use crate::store::{Usage, User};
use crate::sys;

/// Show who has used a package, and in which directory
///
/// The latest 128 of each package are remembered, also for 30 days after it has been removed or blocked.
#[derive(clap::Args)]
pub struct Users {
    /// Only these: [HOST/]NAMESPACE/TYPE[@CONSTRAINT], with * for any name
    #[arg(value_name = "PACKAGE")]
    packages: Vec<Selector>,

    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

impl Users {
    pub fn run(self, store: &StorePlace) -> Result<()> {
        let is_wanted = |id: &PackageId| self.packages.is_empty() || self.packages.iter().any(|one| one.matches(id));
        let mut all: Vec<Usage> = store.open()?.usage(is_wanted)?;
        all.sort_by_cached_key(|usage| usage.package.sort_key());
        let uses = all.iter().flat_map(|usage| usage.users.iter().map(|(time, user)| (&usage.package, *time, user)));
        if self.json {
            let rows = uses.map(|(id, time, User { uid, directory })| {
                json!({
                    "address": id.address(), "version": id.version(), "platform": id.platform(), "path": id,
                    "uid": uid, "user": sys::user::name(*uid), "directory": directory, "last_used": time,
                })
            });
            return output::json(&rows.collect::<Vec<Value>>());
        }
        if all.is_empty() {
            tracing::info!("no use of {} is recorded", if self.packages.is_empty() { "any package" } else { "those" });
            return Ok(());
        }
        let rows = uses.map(|(id, time, User { uid, directory })| {
            [
                id.selector(),
                output::ago(time),
                sys::user::name(*uid),
                directory.clone().unwrap_or_else(|| "-".to_owned()),
            ]
        });
        output::table(["PACKAGE", "LAST USED", "USER", "DIRECTORY"], rows)
    }
}
