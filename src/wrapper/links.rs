//! Putting the wrapper in front of the clients. A wrapper is a symlink to providerfs under a client's name.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::client::{self, fingerprint, is_wrapper};
use super::mise;
use super::scratch::{self, WRAPPER_PREFIX};
use crate::sys::files::set_link;
use crate::terraform::config;
use crate::terraform::programs::is_client_name;

pub fn this_program() -> Result<PathBuf> {
    // On macOS, `current_exe` returns the path that was typed, which may be a symlink.
    let resolved = |path: PathBuf| path.canonicalize().unwrap_or(path);
    std::env::current_exe().map(resolved).context("cannot find the path of providerfs itself")
}

/// Returns `PATH` with a directory of wrappers in front, or `None` if no client on `PATH` needs one. At a shell's
/// prompt it always returns `PATH`, since the directory that the profile put there may have to go.
///
/// The directory has only the names that `PATH` has, since tools choose a client by which names exist.
pub fn path_with_wrappers(is_at_prompt: bool) -> Result<Option<OsString>> {
    let names: BTreeSet<OsString> = client::names_in(mise::uncovered(config::search_path(), is_at_prompt));
    if names.is_empty() && !is_at_prompt {
        return Ok(None);
    }
    let (program, scratch): (PathBuf, PathBuf) = (this_program()?, scratch::directory()?);
    let directory: PathBuf = scratch.join(format!("{WRAPPER_PREFIX}{}", fingerprint((&program, &names))));
    for name in &names {
        set_link(&directory.join(name), &program).with_context(|| format!("cannot write {}", directory.display()))?;
    }
    let is_replaced = |entry: &PathBuf| entry.parent() == Some(&scratch) && !mise::has_wrappers(entry);
    let others = config::search_path().into_iter().filter(|entry| !is_replaced(entry));
    let path = std::env::join_paths((!names.is_empty()).then_some(directory).into_iter().chain(others));
    path.map(Some).with_context(|| format!("{} has a colon in it; set XDG_CACHE_HOME to another", scratch.display()))
}

/// Returns the configuration that has mise put wrappers ahead of its clients, or `None` if it is absent or cannot be told.
pub fn for_mise() -> Result<Option<PathBuf>> {
    if !mise::is_present() || mise::obstacle().is_some() {
        return Ok(None);
    }
    let program: PathBuf = this_program()?;
    let base: PathBuf = scratch::directory()?.join(format!("{WRAPPER_PREFIX}mise-{}", fingerprint(&program)));
    for (directory, names) in mise::directories(&base) {
        let linked: io::Result<()> = names.iter().try_for_each(|name| set_link(&directory.join(name), &program));
        linked.with_context(|| format!("cannot write {}", directory.display()))?;
    }
    mise::write_config(&base).map(Some)
}

/// Makes a wrapper for a client named by its path. Returns `None` for a bare name, a wrapper or a non-executable.
pub fn for_named_client(client: &Path) -> Result<Option<PathBuf>> {
    let Some(name) = client.file_name().filter(|name| *name != client) else { return Ok(None) };
    if !config::is_program(client) || is_wrapper(client) {
        return Ok(None);
    }
    let (client, program): (PathBuf, PathBuf) = (std::path::absolute(client)?, this_program()?);
    let directory: PathBuf =
        scratch::directory()?.join(format!("{WRAPPER_PREFIX}{}", fingerprint((&program, &client))));
    let wrapper: PathBuf = directory.join(if is_client_name(name) { name } else { OsStr::new("terraform") });
    set_link(&client::pointer_of(&wrapper), &client)
        .and_then(|()| set_link(&wrapper, &program))
        .and_then(|()| std::fs::File::open(&directory)?.set_modified(std::time::SystemTime::now()))
        .with_context(|| format!("cannot write {}", directory.display()))?;
    Ok(Some(wrapper))
}

/// Creates wrappers with these names in `directory`. With `copy`, they link to a copy of providerfs beside them.
pub fn install(directory: &Path, names: &BTreeSet<OsString>, copy: bool) -> Result<()> {
    for link in names.iter().map(|name| directory.join(name)) {
        if link.exists() && !is_wrapper(&link) {
            bail!(
                "{} exists and is no wrapper, so nothing was changed; choose a directory of its own, and put that first \
                 on PATH",
                link.display()
            );
        }
    }
    let program: PathBuf = this_program()?;
    let write = || -> io::Result<()> {
        std::fs::create_dir_all(directory)?;
        if copy {
            // A copy that is running cannot be written, but it can be replaced.
            let temporary = tempfile::Builder::new().prefix(".copy-").tempfile_in(directory)?.into_temp_path();
            std::fs::copy(&program, &temporary)?;
            temporary.persist(directory.join("providerfs"))?;
        }
        let target: &Path = if copy { Path::new("providerfs") } else { &program };
        names.iter().try_for_each(|name| set_link(&directory.join(name), target))
    };
    write().with_context(|| {
        format!("cannot install into {}; choose a directory that you may write to", directory.display())
    })
}
