//! `pin` and `unpin`.

use anyhow::Result;

use super::places::StorePlace;
use super::withdrawal::select;
use crate::package::{PackageId, Selector};

/// Protect packages from `gc`, `remove` and `rollback`
#[derive(clap::Args)]
pub struct Pin {
    /// [HOST/]NAMESPACE/TYPE[@CONSTRAINT], with * for any name; what is left out matches everything that is there now
    #[arg(required = true, value_name = "PACKAGE")]
    packages: Vec<Selector>,
}

impl Pin {
    pub fn run(self, store: &StorePlace) -> Result<()> {
        let pinned: Vec<PackageId> = store.open()?.change_pins(|generation, pins| {
            select(&self.packages, generation.packages.keys(), "pinned").inspect(|ids| pins.extend(ids.iter().cloned()))
        })?;
        pinned.iter().for_each(|id| tracing::info!("pinned {id}"));
        Ok(())
    }
}

/// Stop protecting packages
#[derive(clap::Args)]
pub struct Unpin {
    /// [HOST/]NAMESPACE/TYPE[@CONSTRAINT], with * for any name; what is left out matches everything
    #[arg(required = true, value_name = "PACKAGE")]
    packages: Vec<Selector>,
}

impl Unpin {
    pub fn run(self, store: &StorePlace) -> Result<()> {
        let unpinned: Vec<PackageId> = store.open()?.change_pins(|generation, pins| {
            let ids: Vec<PackageId> =
                select(&self.packages, pins.iter().chain(generation.packages.keys()), "unpinned")?;
            anyhow::Ok(ids.into_iter().filter(|id| pins.remove(id)).collect())
        })?;
        unpinned.iter().for_each(|id| tracing::info!("unpinned {id}"));
        Ok(())
    }
}
