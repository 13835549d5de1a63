//! The variables that point the clients at the cache, and put the wrapper in front of them.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};

use super::mounting;
use super::places::{STORE_VARIABLE, StorePlace};
use crate::control::live_mount;
use crate::control::mount_options::Impossible;
use crate::store::Store;
use crate::terraform::config::{self, CACHE_VARIABLE, MAY_BREAK_VARIABLE, NO_MOUNT_VARIABLE, TFLINT_VARIABLE};
use crate::terraform::programs;
use crate::wrapper;

/// The variables that tell Terragrunt which client to run.
pub const TERRAGRUNT_VARIABLES: [&str; 2] = ["TG_TF_PATH", "TERRAGRUNT_TFPATH"];
/// The flags that tell Terragrunt which client to run.
const TERRAGRUNT_FLAGS: [&str; 2] = ["--tf-path", "--terragrunt-tfpath"];

pub fn leads_to_wrapper(variable: &str) -> bool {
    ["PATH", wrapper::mise::CONFIG_VARIABLE].contains(&variable) || TERRAGRUNT_VARIABLES.contains(&variable)
}

/// Where the clients get their packages.
pub enum Cache {
    Mount(PathBuf),
    /// There is no mount, and the wrapper uses this store by itself.
    Store(PathBuf),
}

/// Returns the store to use with no mount. If the default one is unusable, as it often is in a container, this falls
/// back to the user's private store, which may last only as long as `TMPDIR`.
fn own_store(place: &StorePlace) -> Result<PathBuf> {
    let open = |path: Result<PathBuf>| -> Result<PathBuf> {
        let store: Store = Store::open(&path?)?;
        store.require_owner()?;
        Ok(store.root().to_owned())
    };
    let cause: anyhow::Error = match open(place.own_path()) {
        Err(cause) if !place.is_explicit() => cause,
        outcome => return outcome,
    };
    // Keep an unusable store that may hold block rules, since another would lack them. The wrapper reports its faults.
    let may_have_rules = |path: &PathBuf| path.exists() && !Store::rules_at(path).is_ok_and(|rules| rules.is_empty());
    if let Some(path) = place.own_path().ok().filter(may_have_rules) {
        return Ok(path);
    }
    let path: PathBuf = open(wrapper::private_store())?;
    tracing::warn!("using the store {} in place of the default one: {cause:#}", path.display());
    Ok(path)
}

/// Returns the value for `TFLINT_PLUGIN_DIR`, if any. If that is the mount, TFLint's own plugins are imported first.
fn plugin_directory(point: &Path) -> Option<PathBuf> {
    // Keep a directory that the user chose: it may hold plugins that were installed by hand.
    let chosen: Option<PathBuf> = config::path_variable(TFLINT_VARIABLE);
    // TFLint never checks a plugin again, so users must not share what they install.
    let suits: bool = live_mount::summary(point).is_some_and(|summary| !summary.shares_installs());
    if !suits || chosen.as_ref().is_some_and(|directory| directory != point) {
        return chosen;
    }
    mounting::adopt_plugins(point);
    Some(point.to_owned())
}

#[derive(clap::Args)]
pub struct Settings {
    /// Work with the wrapper alone, as is done anyway where nothing can be mounted
    ///
    /// Working directories then link to read-only copies in the store. PROVIDERFS_NO_MOUNT=1 asks for the same.
    #[arg(long, conflicts_with_all = ["require_mount", "no_wrapper"])]
    no_mount: bool,

    /// Fail where nothing can be mounted, instead of going on with the wrapper alone
    #[arg(long)]
    pub require_mount: bool,

    /// Do not put the wrapper in front of the clients
    ///
    /// The mount alone keeps parallel runs safe, but a project downloads its providers again at each
    /// init unless its lock file has this platform's h1: hashes.
    #[arg(long)]
    pub no_wrapper: bool,

    /// Let clients that the wrapper does not reach take a cached provider on trust; the lock files
    /// that they write then hold only this platform's checksum
    ///
    /// This sets TF_PLUGIN_CACHE_MAY_BREAK_DEPENDENCY_LOCK_FILE. Such a client also fails on a lock
    /// file that was made on another platform. A wrapped client has neither fault, and does not need this.
    #[arg(long)]
    reuse_cached: bool,
}

impl Settings {
    pub fn wants_no_mount(&self) -> bool {
        self.no_mount || config::wants_no_mount()
    }

    /// Whether a flag rules out falling back to the wrapper alone.
    pub fn needs_mount(&self) -> bool {
        self.require_mount || self.no_wrapper
    }

    /// Chooses the mount point that `mount` returns, or the store alone if a mount is unwanted or impossible. With
    /// `is_needed`, the caller's flags require a mount, so there is no fallback.
    pub fn choose(
        &self,
        store: &StorePlace,
        is_needed: bool,
        mount: impl FnOnce() -> Result<PathBuf>,
    ) -> Result<Cache> {
        let is_needed: bool = is_needed || self.needs_mount();
        if is_needed || !self.wants_no_mount() {
            match mount() {
                Ok(point) => return Ok(Cache::Mount(point)),
                Err(cause) if !cause.is::<Impossible>() => return Err(cause),
                Err(cause) if is_needed => return Err(anyhow!("the flags given need a mount: {cause}")),
                Err(cause) => tracing::info!("going on with the wrapper alone (--no-mount hides this line): {cause}"),
            }
        }
        own_store(store).map(Cache::Store)
    }

    /// Returns the variables to set for the clients. An empty value unsets one, as far as the clients are concerned.
    pub fn variables(&self, cache: &Cache) -> Vec<(&'static str, OsString)> {
        let mut variables: Vec<(&'static str, OsString)> = Vec::new();
        match cache {
            Cache::Mount(point) => {
                variables.push((CACHE_VARIABLE, point.into()));
                variables.extend(plugin_directory(point).map(|directory| (TFLINT_VARIABLE, directory.into())));
                variables.extend(self.reuse_cached.then(|| (MAY_BREAK_VARIABLE, "1".into())));
                variables.extend(config::wants_no_mount().then(|| (NO_MOUNT_VARIABLE, OsString::new())));
            }
            Cache::Store(store) => variables.extend([
                (NO_MOUNT_VARIABLE, "1".into()),
                (STORE_VARIABLE, store.into()),
                // Turn the cache off, so that a client that bypasses the wrapper shares nothing with the others.
                (CACHE_VARIABLE, OsString::new()),
            ]),
        }
        variables.extend(self.path(false));
        if let Some(file) = self.try_wrapping(wrapper::for_mise) {
            variables.push((wrapper::mise::CONFIG_VARIABLE, file.into()));
        }
        for name in TERRAGRUNT_VARIABLES {
            if let Some(wrapper) = config::path_variable(name).and_then(|client| self.wrapper_for(&client)) {
                variables.push((name, wrapper));
            }
        }
        variables
    }

    /// `PATH` with the wrapper first, if it has a client.
    pub fn path(&self, is_at_prompt: bool) -> Option<(&'static str, OsString)> {
        self.try_wrapping(|| wrapper::path_with_wrappers(is_at_prompt)).map(|path| ("PATH", path))
    }

    /// Runs `wrap`, unless `--no-wrapper` is given. The clients work without the wrapper, so a failure only warns.
    fn try_wrapping<T>(&self, wrap: impl FnOnce() -> Result<Option<T>>) -> Option<T> {
        if self.no_wrapper {
            return None;
        }
        wrap().unwrap_or_else(|error| {
            tracing::warn!("going on without the wrapper: {error:#}");
            None
        })
    }

    fn wrapper_for(&self, client: &Path) -> Option<OsString> {
        self.try_wrapping(|| wrapper::for_named_client(client)).map(PathBuf::into_os_string)
    }

    /// The command, with a wrapper in place of each client that it names by a path.
    pub fn wrapped(&self, command: &[OsString]) -> Vec<OsString> {
        let mut words: Vec<OsString> = Vec::new();
        for word in command {
            let follows_flag: bool = words.last().is_some_and(|last| TERRAGRUNT_FLAGS.iter().any(|flag| last == flag));
            let is_program: bool =
                words.is_empty() && Path::new(word).file_name().is_some_and(programs::is_client_name);
            let wrapped: Option<OsString> = match word.to_str().and_then(|word| word.split_once('=')) {
                _ if follows_flag || is_program => self.wrapper_for(word.as_ref()),
                Some((flag, client)) if TERRAGRUNT_FLAGS.contains(&flag) => {
                    self.wrapper_for(client.as_ref()).map(|wrapper| [flag.into(), wrapper].join("=".as_ref()))
                }
                _ => None,
            };
            words.push(wrapped.unwrap_or_else(|| word.clone()));
        }
        words
    }
}
