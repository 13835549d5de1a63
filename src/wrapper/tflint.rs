//! `tflint --init` on a plain plugin directory.
//!
//! TFLint writes a plugin in place, and counts any file with that name as installed. So each `--init` takes its
//! turn, installs into a directory of its own, and has its plugins renamed into place when it has succeeded.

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
use crate::blocks::Rules;
use crate::config::{self, TFLINT_PLUGINS, TFLINT_VARIABLE};
use crate::package::{PACKAGE_DEPTH, RULESET_PREFIX};
use crate::sys;
use crate::sys::child::Forwarder;
use crate::sys::files::LockedDirectory;

const PRIVATE_PREFIX: &str = ".providerfs-init-";
const LONGEST_TURN: Duration = Duration::from_secs(300);

/// The directory that TFLint starts in, if this is an `--init`.
pub fn init_directory(arguments: &[OsString]) -> Option<&Path> {
    let mut directory: &Path = Path::new(".");
    let mut words = arguments.iter();
    while let Some(word) = words.next() {
        if word == "--chdir" {
            directory = Path::new(words.next()?);
        } else if let Some(value) = word.to_str().and_then(|word| word.strip_prefix("--chdir=")) {
            directory = Path::new(value);
        }
    }
    arguments.iter().any(|word| word == "--init").then_some(directory)
}

/// Returns `None` if this process is to become TFLint, as on a mount, where it needs no help.
pub fn init(
    program: &Program,
    arguments: &[OsString],
    directory: &Path,
    store: Option<&Path>,
) -> Result<Option<ExitStatus>> {
    let root: Option<PathBuf> = plugin_directory(directory, arguments.iter().any(|word| word == "--recursive"));
    let root: Option<PathBuf> = root.and_then(|root| sys::files::resolve(&root).ok());
    if root.as_deref().is_some_and(cache::is_mount) {
        return Ok(None);
    }
    // Without a turn, the renames still keep each plugin whole.
    let _turn: Option<File> =
        scratch::take_turn(&[root.as_deref().unwrap_or(Path::new("/"))], LONGEST_TURN, "tflint --init");
    let run = |command: Command| Forwarder::start()?.run(command);
    let mut command: Command = program.command(arguments);
    let Some(root) = root else { return Ok(Some(run(command).map_err(|error| program.cannot_run(error))?)) };
    let private: LockedDirectory = match make_private(&root) {
        Ok(private) => private,
        Err(error) => {
            tracing::warn!("leaving this init to {}: cannot write to {}: {error}", program.name(), root.display());
            return Ok(None);
        }
    };
    command.env(TFLINT_VARIABLE, private.path());
    let outcome: Result<ExitStatus> = match run(command) {
        Ok(status) if status.success() => publish_all(private.path(), &root, store).map(|()| status),
        outcome => outcome.map_err(|error| program.cannot_run(error).into()),
    };
    let _the_next_init_tries_again = private.delete();
    outcome.map(Some)
}

fn publish_all(private: &Path, root: &Path, store: Option<&Path>) -> Result<()> {
    let rules: Rules = blocked::with_stored_rules(blocked::file_rules(), None, store);
    for name in plugins(private).iter().filter(|name| !private.join(name).is_symlink()) {
        if let Some(Ok(id)) = name.to_str().map(str::parse) {
            rules.check(&id)?;
        }
        let target: PathBuf = root.join(name);
        publish(&private.join(name), &target).with_context(|| format!("cannot write {}", target.display()))?;
    }
    Ok(())
}

/// Follows TFLint's rules. Returns `None` if `--recursive` may install into several.
///
/// A `plugin_dir` in its configuration overrides all of this. TFLint then still takes its turn.
fn plugin_directory(directory: &Path, is_recursive: bool) -> Option<PathBuf> {
    let home: Option<PathBuf> = config::home();
    if let Some(named) = config::path_variable(TFLINT_VARIABLE) {
        let named: PathBuf = named.strip_prefix("~").map_or(Some(named.clone()), |rest| Some(home?.join(rest)))?;
        return (named.is_absolute() || !is_recursive).then(|| directory.join(named));
    }
    let has_own = |directory: &Path| directory.join(TFLINT_PLUGINS).exists();
    let is_searched = |entry: &walkdir::DirEntry| {
        entry.file_type().is_dir() && (entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b"."))
    };
    let mut below = WalkDir::new(directory).into_iter().filter_entry(is_searched).flatten();
    if is_recursive && below.any(|entry| has_own(entry.path())) {
        return None;
    }
    Some(if has_own(directory) { directory.join(TFLINT_PLUGINS) } else { home?.join(TFLINT_PLUGINS) })
}

fn is_private(name: &OsStr) -> bool {
    name.to_string_lossy().starts_with(PRIVATE_PREFIX)
}

/// Their paths below the root. TFLint follows links, so this does too.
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
        // A link among the plugins may lead to another filesystem.
        Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {
            let beside: TempPath = tempfile::NamedTempFile::new_in(directory)?.into_temp_path();
            std::fs::copy(plugin, &beside)?;
            File::open(&beside)?.sync_all()?;
            Ok(beside.persist(target)?)
        }
        outcome => outcome,
    }
}
