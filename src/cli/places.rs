//! Where the store and the mount point are when the command line does not say.

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::config::{CACHE_VARIABLE, home, path_variable};
use crate::store::Store;

pub const STORE_VARIABLE: &str = "PROVIDERFS_STORE";

pub struct StorePlace(Option<PathBuf>);

impl StorePlace {
    pub fn new(flag: Option<PathBuf>) -> Self {
        Self(flag.or_else(|| path_variable(STORE_VARIABLE)))
    }

    /// Whether the user has chosen it.
    pub fn is_explicit(&self) -> bool {
        self.0.is_some()
    }

    pub fn path(&self) -> Result<PathBuf> {
        let data = || {
            path_variable("XDG_DATA_HOME")
                .filter(|data| data.is_absolute())
                .or_else(|| Some(home()?.join(".local/share")))
        };
        let path: Option<PathBuf> = self.0.clone().or_else(|| Some(data()?.join("providerfs")));
        path.context("there is no home directory for the default store; set PROVIDERFS_STORE or give --store")
    }

    pub fn open(&self) -> Result<Store> {
        Ok(Store::open(&self.path()?)?)
    }
}

#[derive(clap::Args)]
pub struct Directory {
    /// The mount point [default: $TF_PLUGIN_CACHE_DIR, else ~/.terraform.d/plugin-cache]
    pub dir: Option<PathBuf>,
}

impl Directory {
    pub fn path(&self) -> Result<PathBuf> {
        mount_point(self.dir.clone())
    }
}

pub fn mount_point(given: Option<PathBuf>) -> Result<PathBuf> {
    let path: Option<PathBuf> =
        given.or_else(|| path_variable(CACHE_VARIABLE)).or_else(|| Some(home()?.join(".terraform.d/plugin-cache")));
    path.context("there is no home directory for the default mount point; set TF_PLUGIN_CACHE_DIR")
}
