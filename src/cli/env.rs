//! `run` and `env`: the variables that point the clients at the mount and put the wrapper in front of them.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow};

use super::output;
use super::places::{self, Directory, StorePlace};
use crate::config::{self, CACHE_VARIABLE, MAY_BREAK_VARIABLE, TFLINT_VARIABLE};
use crate::mount::MountPoint;
use crate::mount_options::MountOptions;
use crate::{sys, text, wrapper};

/// Terragrunt takes its client from either of these.
const TERRAGRUNT_VARIABLES: [&str; 2] = ["TG_TF_PATH", "TERRAGRUNT_TFPATH"];
/// Or from one of these flags.
const TERRAGRUNT_FLAGS: [&str; 2] = ["--tf-path", "--terragrunt-tfpath"];

#[derive(clap::Args)]
struct Settings {
    /// Do not put the wrapper in front of terraform and tofu
    ///
    /// The mount alone keeps parallel runs safe, but a project downloads its providers again at each
    /// init unless its lock file has this platform's h1: hashes.
    #[arg(long)]
    no_wrapper: bool,

    /// Let clients that the wrapper does not reach take a cached provider on trust; the lock files
    /// that they write then hold only this platform's checksum
    ///
    /// This sets TF_PLUGIN_CACHE_MAY_BREAK_DEPENDENCY_LOCK_FILE. Such a client also fails on a lock
    /// file that was made on another platform. A wrapped client has neither fault, and does not need this.
    #[arg(long)]
    reuse_cached: bool,
}

impl Settings {
    fn variables(&self, point: &MountPoint) -> Vec<(&'static str, OsString)> {
        // A plugin directory that the user chose may hold plugins that were installed by hand.
        let tflint: PathBuf = config::path_variable(TFLINT_VARIABLE).unwrap_or_else(|| point.path().to_owned());
        let mut variables = vec![(CACHE_VARIABLE, point.path().into()), (TFLINT_VARIABLE, tflint.into())];
        if self.reuse_cached {
            variables.push((MAY_BREAK_VARIABLE, "1".into()));
        }
        if let Some(path) = self.try_wrapping(wrapper::path_with_wrappers) {
            variables.push(("PATH", path));
        }
        for name in TERRAGRUNT_VARIABLES {
            if let Some(wrapper) = config::path_variable(name).and_then(|client| self.wrapper_for(&client)) {
                variables.push((name, wrapper));
            }
        }
        variables
    }

    /// The clients work without the wrapper, so a failure only warns.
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
    fn wrapped(&self, command: &[OsString]) -> Vec<OsString> {
        let mut words: Vec<OsString> = Vec::new();
        for word in command {
            let follows_flag: bool = words.last().is_some_and(|last| TERRAGRUNT_FLAGS.iter().any(|flag| last == flag));
            let is_program: bool = words.is_empty() && Path::new(word).file_name().is_some_and(wrapper::is_client_name);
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

/// Mount if need be, put the wrapper in front of the clients, and become a command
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
        let command: Vec<OsString> = self.settings.wrapped(&self.command);
        let (program, arguments) = command.split_first().context("no command was given")?;
        let point: MountPoint = places::mount_point(self.dir)?;
        let earlier = super::mount::ensure(store, &point, &self.options, false)?;
        if self.prefetch {
            let store: PathBuf = earlier.map_or_else(|| store.path(), |status| Ok(status.mount.store.into()))?;
            super::fetch::prefetch(&store, program.as_ref());
        }
        let error =
            sys::child::become_command(Command::new(program).args(arguments).envs(self.settings.variables(&point)));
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
