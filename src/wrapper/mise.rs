//! Getting in front of the clients that mise manages.
//!
//! mise puts its tools ahead of the `PATH` that it was given, and `mise exec` looks in them first. Only a directory that
//! its configuration names in `env._.path` goes ahead of the tools. So a directory of wrappers is named in a file that
//! mise reads as its system configuration. No file of the user's is changed.
//!
//! Scripts choose a client by which names exist, so a project must see wrappers only for the clients that it has. There
//! is a directory for each set of clients, and a template in the configuration picks one.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::scratch;
use crate::terraform::config;

pub const CONFIG_VARIABLE: &str = "MISE_SYSTEM_CONFIG_FILE";
const CONFIG_NAME: &str = "providerfs-mise.toml";
/// The programs. The name of each one's tool ends in it, as `opentofu` and `aqua-hashicorp-terraform` do.
const CLIENTS: [&str; 3] = ["terraform", "tofu", "tflint"];
/// The tools that count even before mise has installed them.
const USUAL_TOOLS: [&str; 6] = [
    "terraform",
    "opentofu",
    "tflint",
    "aqua-hashicorp-terraform",
    "aqua-opentofu-opentofu",
    "aqua-terraform-linters-tflint",
];

fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    directory.read_dir().into_iter().flatten().flatten().map(|entry| entry.path())
}

fn data_directory() -> Option<PathBuf> {
    let share = || config::path_variable("XDG_DATA_HOME").or_else(|| Some(config::home()?.join(".local/share")));
    config::path_variable("MISE_DATA_DIR").or_else(|| Some(share()?.join("mise")))
}

fn installs_directory() -> Option<PathBuf> {
    config::path_variable("MISE_INSTALLS_DIR").or_else(|| Some(data_directory()?.join("installs")))
}

/// Whether this user has mise. Its own installer's directory may join `PATH` only later in a profile.
pub(super) fn is_present() -> bool {
    let places = [data_directory(), config::home().map(|home| home.join(".local/bin/mise"))];
    places.iter().flatten().any(|place| place.exists()) || config::program_on_path("mise").is_some()
}

/// The clients that mise has installed.
pub fn clients() -> BTreeSet<PathBuf> {
    installs_directory().map(|installs| clients_in(&installs)).unwrap_or_default()
}

/// The clients in a directory of installs. Both mise and asdf keep them in `TOOL/VERSION` or in `TOOL/VERSION/bin`.
pub fn clients_in(installs: &Path) -> BTreeSet<PathBuf> {
    let is_client_tool = |tool: &PathBuf| CLIENTS.iter().any(|name| tool.to_string_lossy().ends_with(name));
    let versions = entries(installs).filter(is_client_tool).flat_map(|tool| entries(&tool));
    let directories = versions.flat_map(|version| version.canonicalize()).flat_map(|path| [path.join("bin"), path]);
    let programs = directories.flat_map(|directory| CLIENTS.map(|name| directory.join(name)));
    programs.filter(|program| config::is_program(program)).collect()
}

/// The configuration of ours that mise has been told of, if any.
pub fn own_config() -> Option<PathBuf> {
    config::path_variable(CONFIG_VARIABLE).filter(|file| file.ends_with(CONFIG_NAME))
}

/// Says why mise cannot be told of the wrappers, if it cannot.
pub fn obstacle() -> Option<String> {
    let variable = ["MISE_SYSTEM_CONFIG_DIR", "MISE_SYSTEM_DIR"].into_iter().find_map(config::path_variable);
    let directory: PathBuf = variable.unwrap_or_else(|| "/etc/mise".into());
    let mut files = entries(&directory).chain(entries(&directory.join("conf.d")));
    let is_config = |file: &PathBuf| file.extension() == Some("toml".as_ref()) && !file.ends_with("miserc.toml");
    let named: Option<PathBuf> = config::path_variable(CONFIG_VARIABLE).filter(|_| own_config().is_none());
    // The variable would make mise ignore these files.
    if let Some(file) = named.or_else(|| files.find(is_config)) {
        return Some(format!("it has a system configuration of its own, {}", file.display()));
    }
    let scratch: PathBuf = scratch::directory().ok()?;
    let is_plain: bool = scratch.to_str().is_some_and(|path| !path.contains(['{', '$', ':', '\x7f']));
    (!is_plain).then(|| format!("it would misread the path {}", scratch.display()))
}

/// Each directory of wrappers that the configuration in `base` may pick, with the names that it must have.
pub(super) fn directories(base: &Path) -> Vec<(PathBuf, Vec<&'static str>)> {
    let mut directories: Vec<(PathBuf, Vec<&str>)> = vec![(base.to_owned(), Vec::new())];
    for client in CLIENTS {
        for (directory, names) in directories.clone() {
            directories.push((directory.with_added_extension(client), [names, vec![client]].concat()));
        }
    }
    directories
}

/// A template's condition that the project has this client. With `tools = true`, a template sees a `PATH` that has each of
/// the project's tools as `installs/TOOL/VERSION`.
fn has_tool_of(client: &str) -> String {
    let installs: PathBuf = installs_directory().unwrap_or_default();
    let tools = entries(&installs).chain(USUAL_TOOLS.map(|tool| installs.join(tool)));
    let name_of = |path: &Path| path.file_name()?.to_str().map(str::to_owned);
    let is_plain = |name: &String| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    let parent: String = name_of(&installs).filter(is_plain).map(|name| format!("/{name}")).unwrap_or_default();
    let names = tools.filter_map(|tool| name_of(&tool)).filter(|name| name.ends_with(client) && is_plain(name));
    let tests: BTreeSet<String> = names.map(|name| format!("'{parent}/{name}/' in env.PATH")).collect();
    Vec::from_iter(tests).join(" or ")
}

/// Writes the configuration into the directory `base`, and returns its path.
pub(super) fn write_config(base: &Path) -> Result<PathBuf> {
    let path: PathBuf = base.join(CONFIG_NAME);
    let extensions = CLIENTS.map(|client| format!("{{% if {} %}}.{client}{{% endif %}}", has_tool_of(client)));
    // A JSON string is also a TOML string.
    let template: String = serde_json::to_string(&format!("{}{}", base.display(), extensions.concat()))?;
    // A list in place of this one string would crash mise 2025.8 and earlier.
    let text: String = format!("[env]\n_.path = {{ path = {template}, tools = true }}\n");
    let write = || -> std::io::Result<()> {
        std::fs::create_dir_all(base)?;
        let mut file = tempfile::NamedTempFile::new_in(base)?;
        file.write_all(text.as_bytes())?;
        file.as_file().set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o644))?;
        Ok(file.persist(&path).map(drop)?)
    };
    // mise reloads whenever the file's time changes.
    if std::fs::read_to_string(&path).ok().as_ref() != Some(&text) {
        write().with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(path)
}

/// Whether `directory` is one of the [`directories`] of the configuration in use.
pub(super) fn has_wrappers(directory: &Path) -> bool {
    let base: Option<PathBuf> = own_config().and_then(|file| Some(file.parent()?.to_owned()));
    base.is_some_and(|base| directories(&base).iter().any(|(wrappers, _)| wrappers == directory))
}

/// Returns `path` without mise's tools if mise has put wrappers on it, or is about to at a shell's prompt. Others for those
/// tools would outlast the project.
pub(super) fn uncovered(mut path: Vec<PathBuf>, is_at_prompt: bool) -> Vec<PathBuf> {
    let is_due: bool = is_at_prompt && own_config().is_some() && config::variable("MISE_SHELL").is_some();
    if let Some(installs) = installs_directory().filter(|_| is_due || path.iter().any(|entry| has_wrappers(entry))) {
        path.retain(|entry| !entry.starts_with(&installs));
    }
    path
}

/// The directories in which the wrapper that was started as `invoked_as` looks for its client, in order.
pub(super) fn search_path(invoked_as: &Path) -> Vec<PathBuf> {
    let path: Vec<PathBuf> = config::search_path();
    // `mise exec` starts the wrapper by its path, and prefers the tools that follow it to whatever precedes it.
    let Some(wrappers) = invoked_as.parent().filter(|directory| has_wrappers(directory)) else { return path };
    path.iter().skip_while(|entry| *entry != wrappers).chain(&path).cloned().collect()
}
