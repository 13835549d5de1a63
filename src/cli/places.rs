//! Where the store and the mount point are when the command line does not say.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::control::live_mount::{self, Summary};
use crate::control::remembered::Remembered;
use crate::package::blocks::{Rule, Rules};
use crate::store::Store;
use crate::sys;
use crate::terraform::config::{self, CACHE_VARIABLE, Client, Config, home, path_variable};

pub const STORE_VARIABLE: &str = "PROVIDERFS_STORE";

pub struct StorePlace {
    chosen: Option<PathBuf>,
    opened: OnceCell<PathBuf>,
}

impl StorePlace {
    pub fn new(flag: Option<PathBuf>) -> Self {
        Self { chosen: flag.or_else(|| path_variable(STORE_VARIABLE)), opened: OnceCell::new() }
    }

    /// Whether the user has chosen the store, as with `--store` or `PROVIDERFS_STORE`.
    pub fn is_explicit(&self) -> bool {
        self.chosen.is_some()
    }

    /// The chosen store, or else this user's default one.
    pub fn own_path(&self) -> Result<PathBuf> {
        let path: Option<PathBuf> = self.chosen.clone().or_else(default_store);
        path.context("there is no home directory for the default store; set PROVIDERFS_STORE or give --store")
    }

    /// The chosen store, or else the one that the clients' cache is mounted from, or else the default one.
    pub fn path(&self) -> Result<PathBuf> {
        let point: Option<PathBuf> = mount_point(None).ok().and_then(|point| sys::files::resolve(&point).ok());
        let Some(point) = point.filter(|_| !self.is_explicit() && !config::wants_no_mount()) else {
            return self.own_path();
        };
        let Some(store) = sys::filesystem_of(&point).and_then(|found| found.served_store) else {
            return self.path_to_mount(&point);
        };
        let is_in_reach: bool = match live_mount::fresh_summary(&point).unwrap_or_default() {
            Summary { store_problem: Some(_), .. } => true,
            Summary { store_id: Some(id), .. } => Store::id_at(&store) == Some(id),
            Summary { .. } => Store::id_at(&store).is_some(),
        };
        ensure!(
            is_in_reach,
            "{} is mounted from the store {}, which belongs to another user or container; run this as that user and \
             where the mount was made, or choose another store with --store",
            point.display(),
            store.display()
        );
        Ok(store)
    }

    /// The chosen store, or else the one that was mounted here before a reboot, or else the default one.
    pub fn path_to_mount(&self, point: &Path) -> Result<PathBuf> {
        let earlier: Option<Remembered> = Remembered::at(point).filter(|_| !self.is_explicit());
        earlier.map_or_else(|| self.own_path(), |earlier| Ok(earlier.store))
    }

    pub fn open(&self) -> Result<Store> {
        self.open_at(&self.path()?)
    }

    /// Opens a store with the block rules of the environment and of its mounts. Asking the mounts also makes them move
    /// their leases to a new or restored store, which must happen before anything is collected.
    pub fn open_at(&self, path: &Path) -> Result<Store> {
        let store: Store = Store::open(path)?;
        let _ = self.opened.set(store.root().to_owned());
        let mut rules: Rules = Rules::of_environment();
        // A mount's block file applies to every command on its store.
        for summary in self.mounts().filter_map(|mount| live_mount::fresh_summary(&mount)) {
            rules.add(summary.blocks.into_iter().filter(|rule| rule.file.is_some()));
            rules.holds.extend(
                summary.block_holds.into_iter().filter(|hold| !rules.holds.contains(hold)).collect::<Vec<Rule>>(),
            );
        }
        rules.warn_of_holds();
        store.obey(rules);
        Ok(store)
    }

    /// Makes each mount of the opened store, if any, catch up with the current generation.
    pub fn refresh_mounts(&self) {
        self.mounts().for_each(|mount| live_mount::refresh(&mount));
    }

    fn mounts(&self) -> impl Iterator<Item = PathBuf> {
        self.opened.get().into_iter().flat_map(|store| sys::mounts_of(store))
    }
}

fn default_store() -> Option<PathBuf> {
    let data: Option<PathBuf> = path_variable("XDG_DATA_HOME").filter(|data| data.is_absolute());
    Some(data.or_else(|| Some(home()?.join(".local/share")))?.join("providerfs"))
}

#[derive(clap::Args)]
pub struct Directory {
    /// The mount point [default: $TF_PLUGIN_CACHE_DIR, else plugin_cache_dir, else ~/.terraform.d/plugin-cache]
    pub dir: Option<PathBuf>,
}

impl Directory {
    pub fn path(&self) -> Result<PathBuf> {
        mount_point(self.dir.clone())
    }
}

pub fn mount_point(given: Option<PathBuf>) -> Result<PathBuf> {
    let usual: Option<PathBuf> = home().map(|home| home.join(".terraform.d/plugin-cache"));
    let configured = || {
        // Skip a missing CLI configuration, to avoid a warning, and one on a pipe, which only the client may read.
        if config::named_file().is_some_and(|file| !file.exists())
            || config::streamed_config(Client::installed()).is_some()
        {
            return None;
        }
        Config::load(Client::installed()).ok()?.plugin_cache_dir.filter(|path| path.is_absolute())
    };
    let path: Option<PathBuf> = given.or_else(|| path_variable(CACHE_VARIABLE)).or_else(configured).or(usual);
    path.context("there is no home directory for the default mount point; set TF_PLUGIN_CACHE_DIR")
}
