use std::sync::Arc;

use anyhow::Result;

use super::places::StorePlace;
use super::withdrawal;
use crate::package::{Package, Selector};
use crate::store::{Cause, Generation, Store};

/// Take packages out of the cache
///
/// What is running keeps its bytes. Working directories that link to a removed package need a new
/// `init`. The bytes stay in the store, for `rollback`, until `gc` takes them.
#[derive(clap::Args)]
pub struct Remove {
    /// [HOST/]NAMESPACE/TYPE[@CONSTRAINT], with * for any name; what is left out matches everything
    #[arg(required = true, value_name = "PACKAGE")]
    packages: Vec<Selector>,

    /// Say what would go, and change nothing
    #[arg(long)]
    dry_run: bool,
}

impl Remove {
    pub fn run(self, store: &StorePlace) -> Result<()> {
        let store: Store = store.open()?;
        if self.dry_run {
            let chosen: Vec<Arc<Package>> = self.choose(&*store.current()?)?;
            store.require_unpinned(chosen.iter().map(|package| &package.id))?;
            withdrawal::announce_as(&store, &chosen, "would remove");
            return Ok(());
        }
        let typed: Vec<String> = self.packages.iter().map(Selector::to_string).collect();
        let (_, removed) = store
            .withdraw(Cause::command(format!("remove {}", typed.join(" "))), |generation| self.choose(generation))?;
        store.notify_mounts();
        withdrawal::announce(&store, &removed);
        Ok(())
    }

    fn choose(&self, generation: &Generation) -> Result<Vec<Arc<Package>>> {
        let ids = withdrawal::select(&self.packages, generation.packages.keys(), "removed")?;
        Ok(ids.iter().filter_map(|id| generation.packages.get(id)).cloned().collect())
    }
}
