//! The clients' CLI configuration: where providers come from, and with which credentials.

mod credentials;
mod environment;
mod helper;
mod method;
mod oci;
pub mod syntax;

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};

use crate::terraform::address::{Address, DEFAULT_HOST, Host, OPENTOFU_HOST};
use crate::text;
use syntax::{Entry, Value};

pub use credentials::{Credentials, Secret, netrc_login};
pub use environment::{
    USUAL_DATA_DIRECTORIES, home, is_program, is_stream, named_file, path_variable, program_on_path, search_path,
    streamed_config, streamed_input, variable,
};
pub use method::{Location, Method};
pub use oci::{OciCredentials, OciLogin, OciRepository};

pub const CACHE_VARIABLE: &str = "TF_PLUGIN_CACHE_DIR";
/// With this set, a client links to a cached provider that its lock file does not name.
pub const MAY_BREAK_VARIABLE: &str = "TF_PLUGIN_CACHE_MAY_BREAK_DEPENDENCY_LOCK_FILE";
pub const TFLINT_VARIABLE: &str = "TFLINT_PLUGIN_DIR";
/// Without [`TFLINT_VARIABLE`], TFLint looks for this path in the working directory and then in the home directory.
pub const TFLINT_PLUGINS: &str = ".tflint.d/plugins";
/// With this set, the wrapper works without a mount, and `run` and `env` do not try to start one.
pub const NO_MOUNT_VARIABLE: &str = "PROVIDERFS_NO_MOUNT";
const MAX_SIZE: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, clap::ValueEnum, serde::Serialize, serde::Deserialize)]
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

    /// Guesses the client from the program's file name.
    pub fn of_program(path: &Path) -> Self {
        let is_tofu: bool = path.file_name().is_some_and(|name| name.to_string_lossy().contains("tofu"));
        if is_tofu { Self::OpenTofu } else { Self::Terraform }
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

/// Whether a flag or setting is true, much as Go's `strconv.ParseBool` reads it.
pub fn is_true(value: &str) -> bool {
    matches!(value.to_lowercase().as_str(), "1" | "t" | "true")
}

pub fn wants_no_mount() -> bool {
    is_switched_on(NO_MOUNT_VARIABLE)
}

/// Whether one of providerfs's own yes-or-no variables is set to anything but a no.
pub fn is_switched_on(name: &str) -> bool {
    let is_off = |value: &str| ["0", "false", "no", "off"].contains(&value.trim().to_lowercase().as_str());
    variable(name).is_some_and(|value| !is_off(&value))
}

/// A fault in a CLI configuration. Never quotes the file, which may hold tokens.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{place}: {cause}; fix that CLI configuration, or set TF_CLI_CONFIG_FILE to another")]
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
    pub oci_credentials: OciCredentials,
    /// The faults that the clients only warn of, and that cannot change where a provider comes from.
    pub warnings: Vec<ConfigError>,
    pub plugin_cache_dir: Option<PathBuf>,
    /// Whether a registry's token goes to whatever host its discovery document names, as the clients send it.
    pub trusts_discovery: bool,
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
        Ok(config)
    }

    pub fn add(&mut self, client: Client, path: &Path, text: &str) -> Result<(), ConfigError> {
        let at = |offset: usize, cause: String| ConfigError {
            place: format!("{}:{}", path.display(), text::line_at(text, offset)),
            cause,
        };
        let document: Value = match syntax::parse(text) {
            Ok(document) => document,
            // The clients ignore an unparsable file. Fail if it names a source, or the registry would be used instead.
            Err((offset, cause))
                if ["provider_installation", "services"].iter().any(|word| text.to_lowercase().contains(word)) =>
            {
                return Err(at(offset, cause.to_owned()));
            }
            Err((offset, cause)) => {
                self.warnings.push(at(offset, cause.to_owned()));
                return Ok(());
            }
        };
        for Entry { key, offset, value } in document.entries() {
            let faults: Vec<String> = match key.to_lowercase().as_str() {
                "provider_installation" if key != "provider_installation" => {
                    return Err(at(
                        *offset,
                        "provider_installation must be lowercase, or the clients ignore it".to_owned(),
                    ));
                }
                "provider_installation" if self.methods.is_some() => {
                    vec!["only one provider_installation block counts".to_owned()]
                }
                "provider_installation" => {
                    self.methods = Some(method::parse_all(client, value, at));
                    let overrides = value.entries().filter(|method| method.key == "dev_overrides");
                    let names = overrides.flat_map(|method| method.value.entries());
                    self.overridden =
                        names.filter_map(|name| Address::parse_on(client.default_host(), &name.key).ok()).collect();
                    Vec::new()
                }
                "host" => {
                    self.add_hosts(value).map_err(|cause| at(*offset, cause))?;
                    Vec::new()
                }
                "oci_default_credentials" => self.oci_credentials.set_defaults(value, path).err().into_iter().collect(),
                kind => {
                    value.entries().filter_map(|block| self.add_block(kind, &block.key, &block.value).err()).collect()
                }
            };
            self.warnings.extend(faults.into_iter().map(|cause| at(*offset, cause)));
        }
        self.add_settings(&document);
        Ok(())
    }

    /// Adds `host` blocks. A bad label fails only if the block sets `providers.v1`, which must not be silently lost.
    fn add_hosts(&mut self, blocks: &Value) -> Result<(), String> {
        for block in blocks.entries() {
            let url: Option<&str> = block.value.get("services").and_then(|all| all.text_at("providers.v1"));
            match block.key.parse::<Host>() {
                Ok(host) => _ = self.hosts.insert(host, url.map(str::to_owned)),
                Err(_) if url.is_some() => {
                    return Err("the label of a host block must be HOST[:PORT], with no scheme".to_owned());
                }
                Err(_) => {}
            }
        }
        Ok(())
    }

    /// Adds a labelled block, and ignores the kinds that fetching does not need.
    fn add_block(&mut self, kind: &str, label: &str, body: &Value) -> Result<(), String> {
        let host = || {
            label
                .parse::<Host>()
                .map_err(|_| format!("the label of a {kind} block must be HOST[:PORT], with no scheme"))
        };
        match kind {
            "credentials" => self.credentials.set_token(host()?, body.text_at("token")),
            "credentials_helper" => self.credentials.set_helper(label, body.texts("args")?)?,
            "oci_credentials" => self.oci_credentials.add_block(label, body)?,
            _ => {}
        }
        Ok(())
    }

    /// Reads the cache directory, the retry count and the timeout. For each, the first file that sets it wins.
    fn add_settings(&mut self, document: &Value) {
        let cache: Option<PathBuf> = document.text("plugin_cache_dir").map(environment::expand);
        self.plugin_cache_dir = self.plugin_cache_dir.take().or(cache.filter(|path| !path.as_os_str().is_empty()));
        let number = |name: &str| document.get("registry_protocols")?.text(name)?.parse::<u32>().ok();
        self.retries = self.retries.or_else(|| number("retry_count"));
        self.timeout_seconds =
            self.timeout_seconds.or_else(|| number("request_timeout_seconds").filter(|seconds| *seconds > 0));
    }

    /// Every fault that did not make [`Self::load`] fail.
    pub fn faults(&self) -> impl Iterator<Item = &ConfigError> {
        let of_methods = self.methods.iter().flatten().filter_map(|method| match &method.location {
            Location::Faulty(fault) => Some(fault),
            _ => None,
        });
        self.warnings.iter().chain(of_methods)
    }
}

/// The directories that a client takes for mirrors when there is no `provider_installation` block.
pub fn implicit_mirrors<'a>(client: Client, projects: impl Iterator<Item = &'a Path>) -> Vec<PathBuf> {
    let own = projects.map(|project| project.join("terraform.d/plugins"));
    own.chain(environment::user_mirrors(client)).filter(|mirror| mirror.is_dir()).collect()
}
