//! One call of Terraform or OpenTofu through the wrapper, and the cache and the block rules that hold for it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::arguments;
use super::blocked;
use super::cache::{self, Cache};
use super::caches::Caches;
use super::client::Program;
use super::copies::Copies;
use super::decide::Reason;
use super::workdir::Workdir;
use crate::control::{inbox, live_mount};
use crate::package::blocks::Rules;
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
    file_rules: Rules,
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
        Self { program, arguments, workdir, setting, store, progress, file_rules: blocked::file_rules() }
    }

    /// The block rules as they are now.
    pub fn rules(&self) -> Rules {
        let mount: Option<&Path> = if let Setting::Mount(mount) = &self.setting { Some(mount) } else { None };
        blocked::with_stored_rules(self.file_rules.clone(), mount, self.store)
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
