//! `remove`.

use std::sync::Arc;

use anyhow::{Result, bail};

use super::places::StorePlace;
use crate::package::{Package, Selector};
use crate::store::{Cause, Generation, Store};

/// Withdraw packages from the cache
///
/// What is running keeps its bytes. Working directories that link to a withdrawn package need a new
/// `init`. The bytes stay in the store, for earlier generations.
#[derive(clap::Args)]
pub struct Remove {
    /// [HOST/]NAMESPACE/TYPE[@VERSION]; what is left out matches everything
    #[arg(required = true, value_name = "PACKAGE")]
    packages: Vec<Selector>,
}

impl Remove {
    pub fn run(self, store: &StorePlace) -> Result<()> {
        let store: Store = store.open()?;
        let typed: Vec<String> = self.packages.iter().map(Selector::to_string).collect();
        let (_, removed) = store
            .withdraw(Cause::command(format!("remove {}", typed.join(" "))), |generation| self.choose(generation))?;
        store.notify_mounts();
        removed.iter().for_each(|package| tracing::info!("removed {}", package.id));
        Ok(())
    }

    fn choose(&self, generation: &Generation) -> Result<Vec<Arc<Package>>> {
        if let Some(unknown) =
            self.packages.iter().find(|selector| !generation.packages.keys().any(|id| selector.matches(id)))
        {
            bail!("no package matches {unknown}, so nothing was removed; `providerfs list` shows what there is");
        }
        Ok(generation
            .packages
            .values()
            .filter(|package| self.packages.iter().any(|one| one.matches(&package.id)))
            .cloned()
            .collect())
    }
}
