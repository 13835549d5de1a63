//! `run` and `env`.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};

use super::places::{self, Directory, StorePlace};
use super::shell::Shell;
use super::variables::{self, Cache, Settings};
use super::{mounting, output};
use crate::control::mount_options::{Impossible, MountOptions};
use crate::control::remembered::Remembered;
use crate::package::blocks;
use crate::store::Store;
use crate::terraform::config;
use crate::terraform::config::{TFLINT_PLUGINS, TFLINT_VARIABLE};
use crate::terraform::programs;
use crate::{sys, wrapper};

/// Run a command with the cache, such as `terraform init`
///
/// This mounts the cache if need be, and puts the wrapper in front of every client that the command starts. The mount
/// stays afterwards, because working directories link into it. Where nothing can be mounted, the wrapper works alone.
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("fixed").args(["read_only", "generation"]).multiple(true).conflicts_with("no_mount"))]
pub struct Run {
    /// The mount point [default: $TF_PLUGIN_CACHE_DIR, else plugin_cache_dir, else ~/.terraform.d/plugin-cache]
    #[arg(long)]
    dir: Option<PathBuf>,

    #[command(flatten)]
    settings: Settings,

    /// First fetch what the lock files under the working directory name; a failure only warns
    #[arg(long, conflicts_with = "generation")]
    prefetch: bool,

    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,

    #[command(flatten)]
    options: MountOptions,
}

impl Run {
    pub fn run(self, store: &StorePlace) -> Result<()> {
        let command: Vec<OsString> = self.settings.wrapped(&self.command);
        let (program, arguments) = command.split_first().context("no command was given")?;
        let is_client: bool = Path::new(program).file_name().is_some_and(programs::is_client_name);
        let dir: Option<PathBuf> = self.dir.clone().or_else(|| wrapper::named_cache(arguments).filter(|_| is_client));
        let mut served: Option<PathBuf> = None;
        let in_checkout: Option<PathBuf> = new_mount_in_checkout(dir.clone()).filter(|_| {
            !self.settings.needs_mount() && !self.options.is_read_only() && !self.settings.wants_no_mount()
        });
        // A cache inside a checkout is usually kept between CI jobs, so a user with no store yet gets one inside it.
        let is_storeless: bool = !store.is_explicit() && !store.own_path().is_ok_and(|path| path.exists());
        let inside =
            in_checkout.as_ref().filter(|_| is_storeless).map(|point| StorePlace::new(Some(point.join(".providerfs"))));
        let store: &StorePlace = inside.as_ref().unwrap_or(store);
        let mount = || -> Result<PathBuf> {
            if let Some(point) = &in_checkout {
                let cause: &str = "is inside a checkout, which a mount would keep from being cleaned; move it, or give --require-mount";
                return Err(Impossible(format!("the cache {} {cause}", point.display())).into());
            }
            let (point, store) = mounting::provide(store, dir, &self.options)?;
            served = Some(store);
            Ok(point)
        };
        let cache: Cache = self.settings.choose(store, self.options.is_read_only(), mount)?;
        let mut variables: Vec<(&str, OsString)> = self.settings.variables(&cache);
        // TFLint prefers a project's own plugin directory, but only if `TFLINT_PLUGIN_DIR` is not set.
        if Path::new(TFLINT_PLUGINS).is_dir() && std::env::current_dir().ok() != config::home() {
            variables.retain(|(name, _)| *name != TFLINT_VARIABLE);
        }
        // The command may run its clients in other directories, so a relative path would not do.
        let block_file: Option<PathBuf> = self.options.block_file.clone().or_else(blocks::file_of_environment);
        variables.extend(block_file.map(|path| (blocks::FILE_VARIABLE, path.into())));
        if let Cache::Store(store) = &cache {
            served = Some(store.clone());
            if command == self.command && !variables.iter().any(|(name, _)| variables::leads_to_wrapper(name)) {
                tracing::warn!("there is no terraform, tofu or tflint on PATH to wrap, so no provider will be shared");
            }
            if let Some(size) = self.options.max_size
                && let Err(error) = Store::open(store)
                    .and_then(|store| store.keep_within(size, self.options.min_idle, "run --max-size "))
            {
                tracing::warn!("nothing was collected: {error}");
            }
        }
        if uses_provider_cache_server(&self.command) {
            tracing::warn!(
                "Terragrunt's provider cache server blanks TF_PLUGIN_CACHE_DIR, and so bypasses providerfs, which replaces it; \
                 leave out --provider-cache and TG_PROVIDER_CACHE"
            );
        }
        if self.prefetch {
            let path: Result<PathBuf> = served.map_or_else(|| store.own_path(), Ok);
            super::fetch::prefetch(path.and_then(|path| store.open_at(&path)), program.as_ref());
        }
        let error = Command::new(program).args(arguments).envs(variables).exec();
        Err(anyhow!("cannot run {}: {error}; check its name, its permissions and PATH", program.display()))
    }
}

/// Returns the mount point if it is inside a git checkout, and has neither a live mount nor a remembered one.
fn new_mount_in_checkout(dir: Option<PathBuf>) -> Option<PathBuf> {
    let point: PathBuf = sys::files::resolve(&places::mount_point(dir).ok()?).ok()?;
    let checkout_of = |path: &Path| path.ancestors().find(|above| above.join(".git").exists()).map(Path::to_owned);
    let checkout: PathBuf = checkout_of(point.parent()?)?;
    // A home directory in git does not count as a checkout, because nobody runs `git clean` there.
    let is_dotfiles: bool =
        Some(&checkout) == config::home().as_ref() && checkout_of(&std::env::current_dir().ok()?) != Some(checkout);
    let is_mounted: bool = sys::filesystem_of(&point).is_some_and(|found| found.served_store.is_some());
    (!is_dotfiles && !is_mounted && Remembered::at(&point).is_none()).then_some(point)
}

fn uses_provider_cache_server(command: &[OsString]) -> bool {
    // Split on whitespace, to find the flag inside `sh -c '…'` too.
    let words: Vec<&str> = command.iter().filter_map(|word| word.to_str()).flat_map(str::split_whitespace).collect();
    let is_flag = |word: &&str| {
        let (name, value): (&str, &str) = word.split_once('=').unwrap_or((word, "true"));
        ["--provider-cache", "--terragrunt-provider-cache"].contains(&name) && config::is_true(value)
    };
    words.iter().any(is_flag)
        || config::terragrunt_variable("PROVIDER_CACHE").is_some_and(|(value, _)| config::is_true(&value))
}

/// Use the cache in this shell: eval "$(providerfs env)"
///
/// This prints the variables that `run` would set. Run `providerfs mount` once first; after a reboot, this mounts again.
/// It also prints a hook that puts the wrapper first on PATH once more at the next prompt, after the rest of your profile.
#[derive(clap::Args)]
pub struct Env {
    #[command(flatten)]
    directory: Directory,

    #[command(flatten)]
    settings: Settings,

    /// The syntax to print
    #[arg(long, default_value = "sh")]
    shell: Shell,

    /// Print a JSON object instead
    #[arg(long, conflicts_with = "shell")]
    json: bool,

    /// Print only PATH, for the prompt hook
    #[arg(long, hide = true)]
    path_only: bool,
}

impl Env {
    fn find_mount(&self) -> Result<PathBuf> {
        mounting::mount_again(self.directory.dir.clone());
        let (point, problem): (PathBuf, Option<String>) = match mounting::find(self.directory.dir.clone()) {
            // Another container may still mount there.
            Err(cause) if self.settings.no_wrapper && cause.is::<Impossible>() => (
                sys::files::resolve(&self.directory.path()?)?,
                Some(format!("until something is mounted, this is a plain cache: {cause}")),
            ),
            found => found?,
        };
        let Some(problem) = problem else { return Ok(point) };
        ensure!(!self.settings.require_mount, problem);
        // The clients complain at every command of a cache that does not exist.
        let is_missing: bool =
            point.symlink_metadata().is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound);
        if is_missing && std::fs::create_dir_all(&point).is_err() && !self.settings.no_wrapper {
            return Err(Impossible(problem).into());
        }
        tracing::warn!("{problem}");
        Ok(point)
    }

    pub fn run(self, store: &StorePlace) -> Result<()> {
        let wanted: Vec<(&str, OsString)> = if self.path_only {
            Vec::from_iter(self.settings.path(true))
        } else {
            self.settings.variables(&self.settings.choose(store, false, || self.find_mount())?)
        };
        let mut variables: BTreeMap<&str, String> = BTreeMap::new();
        for (name, value) in wanted {
            let value = value
                .into_string()
                .map_err(|value| anyhow!("{} is not UTF-8; use `providerfs run`", value.display()))?;
            variables.insert(name, value);
        }
        if self.json {
            return output::json(&variables);
        }
        let needs_hook: bool = !self.path_only && !self.settings.no_wrapper;
        let hook = wrapper::this_program().ok().filter(|_| needs_hook).and_then(|program| self.shell.hook(&program));
        let exports = variables.iter().map(|(name, value)| self.shell.export(name, value));
        output::print(hook.into_iter().chain(exports).collect::<String>())
    }
}
