//! The variables and directories in which the clients look for their configuration.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Once;

use super::Client;

pub const USUAL_DATA_DIRECTORIES: &str = "/usr/local/share:/usr/share";

/// Reads an environment variable as a path. An empty one counts as unset, as it does for the clients.
pub fn path_variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

pub fn variable(name: &str) -> Option<String> {
    path_variable(name)?.into_os_string().into_string().ok()
}

pub fn home() -> Option<PathBuf> {
    std::env::home_dir().filter(|home| home.is_absolute())
}

pub fn is_program(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

/// The directories of `PATH`, in order.
pub fn search_path() -> Vec<PathBuf> {
    std::env::var_os("PATH").map(|path| std::env::split_paths(&path).collect()).unwrap_or_default()
}

pub fn program_on_path(name: &str) -> Option<PathBuf> {
    search_path().into_iter().map(|directory| directory.join(name)).find(|path| is_program(path))
}

/// Replaces `$NAME` and `${NAME}`.
pub(super) fn expand(text: &str) -> PathBuf {
    let mut pieces = text.split('$');
    let mut expanded: String = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let bare =
            || piece.split_at(piece.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(piece.len()));
        let (name, rest) = piece.strip_prefix('{').and_then(|piece| piece.split_once('}')).unwrap_or_else(bare);
        expanded.extend([&variable(name).unwrap_or_default(), rest]);
    }
    expanded.into()
}

fn opentofu_directory(client: Client, base: &str) -> Option<PathBuf> {
    path_variable(base).filter(|_| client == Client::OpenTofu).map(|base| base.join("opentofu"))
}

fn directory(client: Client) -> Option<PathBuf> {
    let usual: Option<PathBuf> = home().map(|home| home.join(".terraform.d"));
    usual.clone().filter(|usual| usual.exists()).or(opentofu_directory(client, "XDG_CONFIG_HOME")).or(usual)
}

/// The CLI configuration that a variable names, in place of all others.
pub fn named_file() -> Option<PathBuf> {
    path_variable("TF_CLI_CONFIG_FILE").or_else(|| path_variable("TERRAFORM_CONFIG"))
}

/// The CLI configuration's files, in the order of reading. Some may not exist.
pub(super) fn files(client: Client) -> Vec<PathBuf> {
    if let Some(only) = named_file() {
        static WARNING: Once = Once::new();
        if !only.exists() {
            let message: String =
                format!("the CLI configuration {} does not exist; check TF_CLI_CONFIG_FILE", only.display());
            WARNING.call_once(|| tracing::warn!("{message}"));
        }
        return vec![only];
    }
    let main: [Option<PathBuf>; 3] = [
        home().filter(|_| client == Client::OpenTofu).map(|home| home.join(".tofurc")),
        home().map(|home| home.join(".terraformrc")),
        opentofu_directory(client, "XDG_CONFIG_HOME").map(|directory| directory.join("tofurc")),
    ];
    let entries = directory(client).and_then(|directory| directory.read_dir().ok()).into_iter().flatten().flatten();
    let is_config =
        |path: &PathBuf| path.to_str().is_some_and(|path| path.ends_with(".tfrc") || path.ends_with(".tfrc.json"));
    let mut others: Vec<PathBuf> = entries.map(|entry| entry.path()).filter(is_config).collect();
    others.sort();
    main.into_iter().flatten().find(|path| path.exists()).into_iter().chain(others).collect()
}

/// Whether reading `path` would consume input meant for the client, as with a pipe or a terminal.
pub fn is_stream(path: &Path) -> bool {
    let is_special: bool = path.metadata().is_ok_and(|found| !found.is_file() && !found.is_dir());
    // On macOS, opening `/dev/fd/N` shares the offset of a regular file too.
    let is_shared: bool = cfg!(target_os = "macos") && path.starts_with("/dev");
    (is_special || is_shared) && !path.canonicalize().is_ok_and(|path| path == Path::new("/dev/null"))
}

pub(super) fn netrc_file() -> Option<PathBuf> {
    path_variable("NETRC").or_else(|| Some(home()?.join(".netrc")))
}

/// A CLI configuration file that [is a stream](is_stream), if any. Only the client may then load the configuration.
pub fn streamed_config(client: Client) -> Option<PathBuf> {
    named_file().map_or_else(|| files(client), |only| vec![only]).into_iter().find(|path| is_stream(path))
}

/// A CLI configuration, netrc or `SSL_CERT_FILE` that is a stream, if any. Only the client may then make requests.
pub fn streamed_input(client: Client) -> Option<PathBuf> {
    let others = [netrc_file(), path_variable("SSL_CERT_FILE")].into_iter().flatten();
    streamed_config(client).into_iter().chain(others).find(|path| is_stream(path))
}

/// Where credentials helpers are, and the first implicit mirrors.
pub(super) fn plugin_directories(client: Client) -> impl Iterator<Item = PathBuf> {
    directory(client).into_iter().chain(opentofu_directory(client, "XDG_DATA_HOME")).map(|base| base.join("plugins"))
}

pub(super) fn user_mirrors(client: Client) -> impl Iterator<Item = PathBuf> {
    plugin_directories(client).chain(data_directories().into_iter().map(|data| data.join("plugins")))
}

/// The user's data directory, and then the system's. OpenTofu keeps Terraform's names for them.
fn data_directories() -> Vec<PathBuf> {
    if cfg!(target_os = "macos") {
        let bases = home().into_iter().chain(["/".into()]);
        return bases.map(|base| base.join("Library/Application Support/io.terraform")).collect();
    }
    let own: Option<PathBuf> = path_variable("XDG_DATA_HOME").or_else(|| Some(home()?.join(".local/share")));
    let shared: String = variable("XDG_DATA_DIRS").unwrap_or_else(|| USUAL_DATA_DIRECTORIES.to_owned());
    own.into_iter().chain(std::env::split_paths(&shared)).map(|data| data.join("terraform")).collect()
}
