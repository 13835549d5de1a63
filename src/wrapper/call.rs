//! One call of Terraform or OpenTofu through the wrapper, and the cache and the block rules that hold for it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::sync::{Arc, OnceLock};

use super::arguments;
use super::blocked;
use super::cache::{self, Cache};
use super::caches::Caches;
use super::client::Program;
use super::copies::Copies;
use super::decide::Reason;
use super::report::Report;
use super::scratch;
use super::workdir::Workdir;
use crate::control::{inbox, live_mount};
use crate::package::blocks::Rules;
use crate::store::Store;
use crate::sys;
use crate::terraform::config::{self, Client, Config, Location, NO_MOUNT_VARIABLE};
use crate::text::progress::Progress;

/// What the client's settings say about its cache.
pub enum Setting {
    Mount(PathBuf),
    /// `PROVIDERFS_NO_MOUNT` is set.
    NoMount,
    /// A directory that no mount serves, and that parallel clients cannot share.
    Plain(PathBuf),
    /// No cache is set, which is how users ask for a working directory with no links in it.
    NoCache,
}

pub struct Call<'a> {
    pub program: Program,
    pub arguments: &'a [OsString],
    pub workdir: Workdir,
    pub setting: Setting,
    /// The user's own store, used only when there is no mount.
    pub store: Option<&'a Path>,
    pub progress: &'a dyn Progress,
    pub report: Report,
    file_rules: Rules,
    user_store: OnceLock<Option<Store>>,
}

/// The stores that may hold what is this user's alone, the best first: the mount's, the user's own, the private one.
/// The mount's comes first because its size limit then covers the git mirrors. It counts only if the user owns it.
pub fn user_stores(mount: Option<&Path>, own: Option<&Path>) -> impl Iterator<Item = PathBuf> + use<> {
    let served: Option<PathBuf> = mount.and_then(sys::filesystem_of).and_then(|found| found.served_store);
    let stores = served.filter(|path| Store::is_at(path)).into_iter().chain(own.map(Path::to_owned));
    stores.chain(std::iter::once_with(scratch::private_store).flatten())
}

fn find_setting(client: Client, arguments: &[OsString], project: &Path) -> Setting {
    if config::wants_no_mount() {
        return Setting::NoMount;
    }
    let configured = || {
        let config: Config = config::streamed_config(client).is_none().then(|| Config::load(client))?.ok()?;
        Some(project.join(config.plugin_cache_dir?))
    };
    let Some(cache) = arguments::named_cache(arguments).or_else(configured) else { return Setting::NoCache };
    cache.canonicalize().ok().filter(|path| cache::is_mount(path)).map_or(Setting::Plain(cache), Setting::Mount)
}

impl<'a> Call<'a> {
    pub fn new(
        program: Program,
        arguments: &'a [OsString],
        store: Option<&'a Path>,
        progress: &'a dyn Progress,
    ) -> Self {
        let workdir: Workdir = Workdir::of(arguments::chdir(arguments).unwrap_or(Path::new(".")));
        let setting: Setting = find_setting(program.client_by_name(), arguments, &workdir.project);
        let (file_rules, user_store) = (blocked::file_rules(), OnceLock::new());
        Self { program, arguments, workdir, setting, store, progress, report: Report::start(), file_rules, user_store }
    }

    fn mount(&self) -> Option<&Path> {
        if let Setting::Mount(mount) = &self.setting { Some(mount) } else { None }
    }

    /// Adds the report's hits and downloads to the counts.
    pub fn count(&self) {
        self.report.count(self.mount(), || self.user_store());
    }

    /// Like [`Self::count`], and adds this `init` or `get` to the user's latest runs.
    pub fn record(&self, command: &str, outcome: &anyhow::Result<ExitStatus>) {
        self.count();
        let directory: String = self.workdir.project.canonicalize().unwrap_or_default().display().to_string();
        let passed: bool = outcome.as_ref().is_ok_and(ExitStatus::success);
        let run = self.report.to_run(directory, format!("{} {command}", self.program.name()), passed);
        let _the_disk_may_be_full = self.user_store().map(|store| store.record_run(run));
    }

    /// The block rules as they are now.
    pub fn rules(&self) -> Rules {
        blocked::with_stored_rules(self.file_rules.clone(), self.mount(), self.store)
    }

    pub fn open_caches(&self) -> Result<Caches, Reason> {
        let project: &Path = &self.workdir.project;
        match &self.setting {
            Setting::Mount(mount) if mount.join(inbox::FILE_NAME).exists() => {
                let keeps_private_out: bool =
                    live_mount::summary(mount).is_none_or(|summary| summary.keeps_private_out());
                return Ok(Caches::new(Cache::Mount(mount.clone()), keeps_private_out, project));
            }
            Setting::Mount(mount) => return Err(Reason::OldMount(mount.clone())),
            Setting::NoCache => return Err(Reason::NoCache),
            Setting::NoMount => {}
            Setting::Plain(cache) => {
                match sys::files::resolve(cache).ok().and_then(|path| live_mount::why_private(&path)) {
                    Some(cause) => tracing::warn!("this init does without a mount, because {cause}"),
                    None => tracing::warn!(
                        "no mount serves {}, so this init does without; run `providerfs mount`, or set {NO_MOUNT_VARIABLE}=1",
                        cache.display()
                    ),
                }
            }
        }
        self.open_own_store()
    }

    pub fn open_own_store(&self) -> Result<Caches, Reason> {
        let project: &Path = &self.workdir.project;
        let copies: Copies =
            Copies::open(self.store, project).map_err(|error| Reason::NoStore(format!("{error:#}")))?;
        Ok(Caches::new(Cache::Copies(copies), false, project))
    }

    /// The store for what is this user's alone, such as git mirrors: the first of [`user_stores`] that can be opened.
    pub fn user_store(&self) -> Option<&Store> {
        self.user_store
            .get_or_init(|| user_stores(self.mount(), self.store).find_map(|path| Store::open_own(&path)))
            .as_ref()
    }

    pub fn read_config(&self, client: Client) -> Result<Arc<Config>, Reason> {
        if let Some(path) = config::streamed_input(client) {
            return Err(Reason::Stream(path));
        }
        let mut config: Config = Config::load(client).map_err(|fault| Reason::UnreadableConfig(fault.to_string()))?;
        // The clients retry once by default.
        config.retries.get_or_insert(1);
        // Like the client, send a registry's token to whichever host its discovery document names.
        config.trusts_discovery = true;
        for method in config.methods.iter_mut().flatten() {
            // The clients resolve a mirror's relative path after `-chdir`.
            if let Location::Directory(path) = &mut method.location {
                *path = self.workdir.project.join(&path);
            }
        }
        Ok(Arc::new(config))
    }
}
