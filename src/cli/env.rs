//! `run` and `env`: the variables that point the clients at the mount.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, anyhow};

use super::output;
use super::places::{self, CACHE_VARIABLE, Directory, StorePlace};
use crate::mount::{MountOptions, MountPoint};
use crate::{config, sys, text};

const TFLINT_VARIABLE: &str = "TFLINT_PLUGIN_DIR";

#[derive(clap::Args)]
struct Settings {
    /// Stop projects without a lock file from downloading a cached provider again; the lock files
    /// that they write then hold only this platform's checksum
    ///
    /// This sets TF_PLUGIN_CACHE_MAY_BREAK_DEPENDENCY_LOCK_FILE. The client takes the cached copy
    /// on trust and records only its h1: hash, not the registry's signed hashes for all platforms,
    /// so such a lock file fails on another platform until `terraform providers lock` completes
    /// it. Use it where lock files are not committed.
    #[arg(long)]
    reuse_cached: bool,
}

impl Settings {
    fn variables(&self, point: &MountPoint) -> Vec<(&'static str, OsString)> {
        // A plugin directory that the user chose may hold plugins that were installed by hand.
        let tflint: PathBuf = config::path_variable(TFLINT_VARIABLE).unwrap_or_else(|| point.path().to_owned());
        let reuse = self.reuse_cached.then(|| ("TF_PLUGIN_CACHE_MAY_BREAK_DEPENDENCY_LOCK_FILE", "1".into()));
        [(CACHE_VARIABLE, point.path().into()), (TFLINT_VARIABLE, tflint.into())].into_iter().chain(reuse).collect()
    }
}

/// Mount if need be, set the clients' variables, and become a command
///
/// The mount stays afterwards, because working directories link into it.
#[derive(clap::Args)]
pub struct Run {
    /// The mount point [default: $TF_PLUGIN_CACHE_DIR, else ~/.terraform.d/plugin-cache]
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
        let (program, arguments) = self.command.split_first().context("no command was given")?;
        let point: MountPoint = places::mount_point(self.dir)?;
        let earlier = super::mount::ensure(store, &point, &self.options, false)?;
        if self.prefetch {
            let store: PathBuf = earlier.map_or_else(|| store.path(), |status| Ok(status.mount.store.into()))?;
            super::fetch::prefetch(&store, program.as_ref());
        }
        let error =
            sys::daemon::become_command(Command::new(program).args(arguments).envs(self.settings.variables(&point)));
        Err(anyhow!("cannot run {}: {error}; check its name, its permissions and PATH", program.display()))
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Shell {
    #[value(alias = "bash", alias = "zsh")]
    Sh,
    Fish,
}

/// Print the clients' variables, for `eval "$(providerfs env)"`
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
}

impl Env {
    pub fn run(self) -> Result<()> {
        let point: MountPoint = self.directory.point()?;
        let mut variables: BTreeMap<&str, String> = BTreeMap::new();
        for (name, value) in self.settings.variables(&point) {
            let value = value
                .into_string()
                .map_err(|value| anyhow!("{} is not UTF-8; use `providerfs run`", value.display()))?;
            variables.insert(name, value);
        }
        if let Some(problem) = point.problem(&point.state()?) {
            tracing::warn!("{problem}");
        }
        if self.json {
            return output::json(&variables);
        }
        let line = |(name, value): (&&str, &String)| match self.shell {
            Shell::Sh => format!("export {name}={}\n", text::shell_word(value)),
            Shell::Fish => format!("set -gx {name} '{}';\n", value.replace('\\', "\\\\").replace('\'', "\\'")),
        };
        output::print(variables.iter().map(line).collect::<String>())
    }
}
