//! The clients' CLI configuration: where providers come from, and with which credentials.

mod credentials;
mod environment;
mod method;
pub mod syntax;

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};

use crate::address::{Address, DEFAULT_HOST, Host, OPENTOFU_HOST};
use crate::text;
use syntax::Value;

pub use credentials::{Credentials, Secret, netrc_login};
pub use environment::{home, is_program, named_file, path_variable, program_on_path, search_path, variable};
pub use method::{Location, Method};

pub const CACHE_VARIABLE: &str = "TF_PLUGIN_CACHE_DIR";
/// With this set, a client links to a cached provider that its lock file does not name.
pub const MAY_BREAK_VARIABLE: &str = "TF_PLUGIN_CACHE_MAY_BREAK_DEPENDENCY_LOCK_FILE";
pub const TFLINT_VARIABLE: &str = "TFLINT_PLUGIN_DIR";
/// Without that variable, TFLint looks for this in the working directory and then in the home directory.
pub const TFLINT_PLUGINS: &str = ".tflint.d/plugins";
/// With this set, the wrapper works alone, and `run` and `env` try no mount.
pub const NO_MOUNT_VARIABLE: &str = "PROVIDERFS_NO_MOUNT";
const MAX_SIZE: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, clap::ValueEnum)]
pub enum Client {
    Terraform,
    #[value(name = "opentofu", alias = "tofu")]
    OpenTofu,
}

impl Client {
    /// Terraform, unless only OpenTofu is installed.
    pub fn installed() -> Self {
        let has = |client: Self| program_on_path(client.program()).is_some();
        if !has(Self::Terraform) && has(Self::OpenTofu) { Self::OpenTofu } else { Self::Terraform }
    }

    pub fn program(self) -> &'static str {
        match self {
            Self::Terraform => "terraform",
            Self::OpenTofu => "tofu",
        }
    }

    pub fn default_host(self) -> &'static str {
        match self {
            Self::Terraform => DEFAULT_HOST,
            Self::OpenTofu => OPENTOFU_HOST,
        }
    }
}

/// The value and the name of one of Terragrunt's variables, under its present or its former prefix.
pub fn terragrunt_variable(name: &str) -> Option<(String, String)> {
    ["TG", "TERRAGRUNT"]
        .into_iter()
        .map(|prefix| format!("{prefix}_{name}"))
        .find_map(|name| Some((variable(&name)?, name)))
}

/// As Go reads a switch.
pub fn is_true(value: &str) -> bool {
    matches!(value.to_lowercase().as_str(), "1" | "t" | "true")
}

pub fn wants_no_mount() -> bool {
    let is_off = |value: &str| ["0", "false", "no", "off"].contains(&value.trim().to_lowercase().as_str());
    variable(NO_MOUNT_VARIABLE).is_some_and(|value| !is_off(&value))
}

/// It never quotes the file, which may hold tokens.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{place}: {cause}; mend that CLI configuration, or set TF_CLI_CONFIG_FILE to another")]
pub struct ConfigError {
    place: String,
    cause: String,
}

#[derive(Default)]
pub struct Config {
    /// From `provider_installation`, if there is such a block.
    pub methods: Option<Vec<Method>>,
    /// The `providers.v1` URL of each `host` block, which replaces that host's discovery.
    pub hosts: HashMap<Host, Option<String>>,
    /// The providers that `dev_overrides` replaces with a local build.
    pub overridden: Vec<Address>,
    pub credentials: Credentials,
    pub plugin_cache_dir: Option<PathBuf>,
    /// Whether the client is told to take a cached package that no lock file vouches for.
    pub may_break: bool,
    pub retries: Option<u32>,
    pub timeout_seconds: Option<u32>,
}

impl Config {
    pub fn load(client: Client) -> Result<Self, ConfigError> {
        let mut config: Self = Self { credentials: Credentials::new(client), ..Self::default() };
        for path in environment::files(client) {
            match text::read_file(&path, MAX_SIZE) {
                Ok(text) => config.add(client, &path, &text)?,
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(ConfigError { place: path.display().to_string(), cause: error.to_string() }),
            }
        }
        // The variables override the files.
        let positive = |name: &str| variable(name)?.parse::<u32>().ok().filter(|number| *number > 0);
        config.retries = positive("TF_REGISTRY_DISCOVERY_RETRY").or(config.retries);
        config.timeout_seconds = positive("TF_REGISTRY_CLIENT_TIMEOUT").or(config.timeout_seconds);
        config.may_break |= variable(MAY_BREAK_VARIABLE).is_some_and(|value| value != "0");
        Ok(config)
    }

    pub fn add(&mut self, client: Client, path: &Path, text: &str) -> Result<(), ConfigError> {
        let at = |offset: usize, cause: String| ConfigError {
            place: format!("{}:{}", path.display(), text::line_at(text, offset)),
            cause,
        };
        let document: Value = syntax::parse(text).map_err(|(offset, cause)| at(offset, cause.to_owned()))?;
        for entry in document.entries() {
            self.set(client, &entry.key, &entry.value).map_err(|cause| at(entry.offset, cause))?;
        }
        Ok(())
    }

    /// Settings that fetching has no use for are passed over.
    fn set(&mut self, client: Client, key: &str, value: &Value) -> Result<(), String> {
        let host = |name: &str| name.parse::<Host>().map_err(|invalid| invalid.to_string());
        match key {
            "provider_installation" if self.methods.is_some() => {
                return Err("only one provider_installation block is allowed".to_owned());
            }
            "provider_installation" => {
                self.methods = Some(method::parse_all(client, value)?);
                let overrides = value.entries().filter(|method| method.key == "dev_overrides");
                let names = overrides.flat_map(|method| method.value.entries());
                self.overridden =
                    names.filter_map(|name| Address::parse_on(client.default_host(), &name.key).ok()).collect();
            }
            "host" => {
                for block in value.entries() {
                    let url: Option<&str> = block.value.get("services").and_then(|all| all.text("providers.v1"));
                    self.hosts.insert(host(&block.key)?, url.map(str::to_owned));
                }
            }
            "credentials" => {
                for block in value.entries() {
                    self.credentials.set_token(host(&block.key)?, block.value.text("token"));
                }
            }
            "credentials_helper" => {
                for block in value.entries() {
                    self.credentials.set_helper(&block.key, block.value.texts("args")?)?;
                }
            }
            "plugin_cache_dir" => self.plugin_cache_dir = value.as_text().map(environment::expand),
            "plugin_cache_may_break_dependency_lock_file" => self.may_break |= value.as_text() != Some("false"),
            "registry_protocols" => {
                self.retries = value.text("retry_count").and_then(|number| number.parse().ok());
                let seconds: Option<u32> = value.text("request_timeout_seconds").and_then(|number| number.parse().ok());
                self.timeout_seconds = seconds.filter(|seconds| *seconds > 0);
            }
            _ => {}
        }
        Ok(())
    }
}

/// The directories that a client takes for mirrors when there is no `provider_installation` block.
pub fn implicit_mirrors<'a>(client: Client, projects: impl Iterator<Item = &'a Path>) -> Vec<PathBuf> {
    let own = projects.map(|project| project.join("terraform.d/plugins"));
    own.chain(environment::user_mirrors(client)).filter(|mirror| mirror.is_dir()).collect()
}
