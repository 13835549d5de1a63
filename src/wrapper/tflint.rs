//! Wraps TFLint: chooses its plugin directory, and makes `--init` safe in a directory that is not a mount.
//!
//! TFLint writes a plugin in place, and counts any file with that name as installed. So each `--init` takes a lock,
//! installs into a directory of its own, and has its plugins renamed into place when it has succeeded.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::time::Duration;

use anyhow::{Context, Result};
use tempfile::TempPath;
use walkdir::WalkDir;

use super::client::Program;
use super::{blocked, cache, scratch};
use crate::control::live_mount;
use crate::package::blocks::Rules;
use crate::package::{PACKAGE_DEPTH, RULESET_PREFIX};
use crate::sys;
use crate::sys::child::Forwarder;
use crate::sys::files::LockedDirectory;
use crate::terraform::config::{self, CACHE_VARIABLE, TFLINT_PLUGINS, TFLINT_VARIABLE};

const PRIVATE_PREFIX: &str = ".providerfs-init-";
const LOCK_TIMEOUT: Duration = Duration::from_secs(300);

/// The directory that TFLint starts in.
fn directory_of(arguments: &[OsString]) -> &Path {
    let mut directory: &Path = Path::new(".");
    let mut words = arguments.iter();
    while let Some(word) = words.next() {
        if word == "--chdir" {
            directory = words.next().map_or(directory, Path::new);
        } else if let Some(value) = word.to_str().and_then(|word| word.strip_prefix("--chdir=")) {
            directory = Path::new(value);
        }
    }
    directory
}

/// Runs TFLint and returns its status, or execs it and does not return.
pub fn run(mut program: Program, arguments: &[OsString], store: Option<&Path>) -> Result<ExitStatus> {
    let has = |flag: &str| arguments.iter().any(|word| word == flag);
    let (directory, is_recursive): (&Path, bool) = (directory_of(arguments), has("--recursive"));
    // An outer wrapper may already be handling this `--init`, and have set up the environment.
    let is_init: bool = has("--init") && program.take_on(directory);
    let (mut command, mut named): (Command, Option<PathBuf>) =
        (program.command(arguments), config::path_variable(TFLINT_VARIABLE));
    if let Some(mount) = named.as_ref().and_then(|path| path.canonicalize().ok()).filter(|path| cache::is_mount(path)) {
        // Bypass the mount if other users may install (TFLint never rechecks a plugin), or if it hides a project's own.
        let has_guests: bool = live_mount::summary(&mount).is_none_or(|summary| summary.has_guests());
        if !has_guests && !has_own_plugins(directory, is_recursive) {
            return program.exec(command);
        }
        if !has_guests && is_recursive {
            copy_home(&mount).unwrap_or_else(|error| {
                tracing::warn!("cannot copy the mount's plugins to ~/{TFLINT_PLUGINS}: {error}")
            });
        }
        (named, _) = (None, command.env_remove(TFLINT_VARIABLE));
    }
    if !is_init {
        return program.exec(command);
    }
    let root: Option<PathBuf> =
        plugin_directory(named, directory, is_recursive).and_then(|root| sys::files::resolve(&root).ok());
    init(&program, command, root, store)
}

/// Copies the mount's plugins to `~/.tflint.d/plugins`, where TFLint looks if a directory has none of its own.
fn copy_home(mount: &Path) -> io::Result<()> {
    let root: PathBuf = config::home().ok_or(io::ErrorKind::NotFound)?.join(TFLINT_PLUGINS);
    plugins(mount)
        .iter()
        .filter(|name| !root.join(name).exists())
        .try_for_each(|name| publish(&mount.join(name), &root.join(name)))
}

fn init(program: &Program, mut command: Command, root: Option<PathBuf>, store: Option<&Path>) -> Result<ExitStatus> {
    // If the lock times out, the renames still keep each plugin whole.
    let _lock: Option<File> =
        scratch::lock_directories(&[root.as_deref().unwrap_or(Path::new("/"))], LOCK_TIMEOUT, "tflint --init");
    let run = |command: Command| Forwarder::start()?.run(command);
    let Some(root) = root else { return Ok(run(command).map_err(|error| program.cannot_run(error))?) };
    let private: LockedDirectory = match make_private(&root) {
        Ok(private) => private,
        Err(error) => {
            tracing::warn!("leaving this init to {}: cannot write to {}: {error}", program.name(), root.display());
            return program.exec(command);
        }
    };
    command.env(TFLINT_VARIABLE, private.path());
    let outcome: Result<ExitStatus> = match run(command) {
        Ok(status) if status.success() => publish_all(private.path(), &root, store).map(|()| status),
        outcome => outcome.map_err(|error| program.cannot_run(error).into()),
    };
    let _the_next_init_tries_again = private.delete();
    outcome
}

fn publish_all(private: &Path, root: &Path, store: Option<&Path>) -> Result<()> {
    // A shared mount holds no plugins, but its block rules apply to them.
    let cache: Option<PathBuf> = config::path_variable(CACHE_VARIABLE).and_then(|path| path.canonicalize().ok());
    let mount: Option<&Path> = cache.as_deref().filter(|path| cache::is_mount(path));
    let rules: Rules = blocked::with_stored_rules(blocked::file_rules(), mount, store);
    for name in plugins(private).iter().filter(|name| !private.join(name).is_symlink()) {
        if let Some(Ok(id)) = name.to_str().map(str::parse) {
            rules.check_install(&id)?;
        }
        let target: PathBuf = root.join(name);
        publish(&private.join(name), &target).with_context(|| format!("cannot write {}", target.display()))?;
    }
    Ok(())
}

/// The directory that TFLint would install into. Returns `None` if `--recursive` may install into several.
///
/// A `plugin_dir` in TFLint's configuration overrides this choice, but the lock is still taken.
fn plugin_directory(named: Option<PathBuf>, directory: &Path, is_recursive: bool) -> Option<PathBuf> {
    let home: Option<PathBuf> = config::home();
    if let Some(named) = named {
        let named: PathBuf = named.strip_prefix("~").map_or(Some(named.clone()), |rest| Some(home?.join(rest)))?;
        return (named.is_absolute() || !is_recursive).then(|| directory.join(named));
    }
    match has_own_plugins(directory, is_recursive) {
        true => (!is_recursive).then(|| directory.join(TFLINT_PLUGINS)),
        false => Some(home?.join(TFLINT_PLUGINS)),
    }
}

fn has_own_plugins(directory: &Path, is_recursive: bool) -> bool {
    let is_searched = |entry: &walkdir::DirEntry| {
        entry.depth() == 0 || (entry.file_type().is_dir() && !entry.file_name().as_encoded_bytes().starts_with(b"."))
    };
    let walk = WalkDir::new(directory).max_depth(if is_recursive { usize::MAX } else { 0 });
    let has_own = |path: &Path| path.join(TFLINT_PLUGINS).exists() && path.canonicalize().ok() != config::home();
    walk.into_iter().filter_entry(is_searched).flatten().any(|entry| has_own(entry.path()))
}

fn is_private(name: &OsStr) -> bool {
    name.to_string_lossy().starts_with(PRIVATE_PREFIX)
}

/// The paths of the plugins under `root`, relative to it. Follows symlinks, as TFLint does.
fn plugins(root: &Path) -> Vec<PathBuf> {
    let walk = WalkDir::new(root).follow_links(true).max_depth(PACKAGE_DEPTH).into_iter();
    let entries = walk.filter_entry(|entry| entry.depth() == 0 || !is_private(entry.file_name())).flatten();
    let files = entries.filter(|entry| entry.file_type().is_file());
    let plugins = files.filter(|entry| entry.file_name().to_string_lossy().starts_with(RULESET_PREFIX));
    plugins.filter_map(|entry| Some(entry.path().strip_prefix(root).ok()?.to_owned())).collect()
}

/// Makes a directory with a link to each installed plugin, so that TFLint downloads only the others.
fn make_private(root: &Path) -> io::Result<LockedDirectory> {
    LockedDirectory::abandoned(root, PRIVATE_PREFIX).iter().for_each(|killed| _ = killed.delete());
    let private: LockedDirectory = LockedDirectory::create(root, PRIVATE_PREFIX)?;
    for name in plugins(root) {
        sys::files::set_link(&private.path().join(&name), &root.join(&name))?;
    }
    Ok(private)
}

fn publish(plugin: &Path, target: &Path) -> io::Result<()> {
    let directory: &Path = target.parent().unwrap_or(target);
    std::fs::create_dir_all(directory)?;
    File::open(plugin)?.sync_all()?;
    match std::fs::rename(plugin, target) {
        // The plugin may be on a mount, or a symlink in the plugin directory may lead to another filesystem.
        Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {
            let beside: TempPath = tempfile::NamedTempFile::new_in(directory)?.into_temp_path();
            std::fs::copy(plugin, &beside)?;
            File::open(&beside)?.sync_all()?;
            Ok(beside.persist(target)?)
        }
        outcome => outcome,
    }
}
