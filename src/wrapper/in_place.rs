//! Wrapping a client where it is, for the tools that start it by its path.
//!
//! The client gets a second name beside the first, its *unwrapped name*, by a hard link. One rename then puts a script
//! in its place. So the path always leads to a whole program, and the client's own file is never written.
//!
//! The unwrapped name differs for each file. A script therefore starts the client that it was made for, even after an
//! installer has renamed that script and put another client under the first name.

pub mod script;

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use walkdir::WalkDir;

use super::client::is_wrapper;
use crate::package::digest::Digest;
use crate::package::executable;
use crate::sys;
use crate::terraform::programs::{self, is_client_name};

/// How far below a directory a client may be. The deepest known layout is `installs/terraform/1.9.8/bin/terraform`.
const MAX_DEPTH: usize = 4;
/// The start of the name of a file that is about to be renamed into a client's place.
const TEMPORARY_PREFIX: &str = ".providerfs-in-place-";
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

/// What happened to one file that has a client's name.
#[derive(Debug, PartialEq, Eq)]
pub enum Outcome {
    Changed,
    /// The file was as wanted already.
    Unchanged,
    /// The file is a script or a version manager's shim, which may depend on its own name.
    Shim,
    /// The file is cut short, not executable, or was replaced meanwhile. Its installer may still be at work.
    Unfinished,
}

/// Wraps the client at `path`, or each client under that directory. One client's failure does not stop the rest.
///
/// `providerfs` is the absolute path of this program where the clients will run. A repeat writes nothing.
pub fn wrap(path: &Path, providerfs: &Path) -> Result<Vec<(PathBuf, Result<Outcome>)>> {
    for_each_client(path, |client| wrap_client(client, providerfs))
}

/// Puts back the client at `path`, or each client under that directory.
pub fn undo(path: &Path) -> Result<Vec<(PathBuf, Result<Outcome>)>> {
    for_each_client(path, restore_client)
}

fn for_each_client(path: &Path, change: impl Fn(&Path) -> Result<Outcome>) -> Result<Vec<(PathBuf, Result<Outcome>)>> {
    let change_locked = |client: &Path| -> Result<Outcome> {
        let directory: File = File::open(directory_of(client))?;
        sys::files::lock_within(&directory, LOCK_TIMEOUT, || tracing::info!("waiting for another wrap"))
            .context("another program has locked its directory; try again")?;
        let outcome: Outcome = change(client)?;
        delete_leftovers(client);
        Ok(outcome)
    };
    let outcomes = clients_at(path)?.into_iter().map(|client| {
        let outcome = change_locked(&client).with_context(|| format!("cannot change {}", client.display()));
        (client, outcome)
    });
    Ok(outcomes.collect())
}

/// Lists the files with a client's name at or under `path`. Symlinks come last, since they may lead to the others.
fn clients_at(path: &Path) -> Result<Vec<PathBuf>> {
    let path: PathBuf = std::path::absolute(path)?;
    let found: Metadata = path.metadata().with_context(|| format!("cannot read {}; check the path", path.display()))?;
    if !found.is_dir() {
        ensure!(
            path.file_name().is_some_and(is_client_name),
            "{} is not named like a client; give terraform, tofu or tflint, perhaps followed by a version",
            path.display()
        );
        return Ok(vec![path]);
    }
    path.read_dir().with_context(|| format!("cannot list {}; check its permissions", path.display()))?;
    let is_hidden = |entry: &walkdir::DirEntry| entry.file_name().as_encoded_bytes().starts_with(b".");
    let walk = WalkDir::new(&path).max_depth(MAX_DEPTH).sort_by_file_name().into_iter();
    let entries = walk.filter_entry(|entry| entry.depth() == 0 || !is_hidden(entry)).flatten();
    let clients = entries.filter(|entry| is_client_name(entry.file_name()) && entry.path().is_file());
    let mut clients: Vec<PathBuf> = clients.map(walkdir::DirEntry::into_path).collect();
    clients.sort_by_key(|client| client.is_symlink());
    Ok(clients)
}

fn directory_of(client: &Path) -> &Path {
    client.parent().unwrap_or(client)
}

fn wrap_client(client: &Path, providerfs: &Path) -> Result<Outcome> {
    let Ok(found) = client.symlink_metadata() else { return Ok(Outcome::Unfinished) };
    let unwrapped: PathBuf = match script::read(client) {
        Some(_) if found.is_symlink() => return Ok(Outcome::Unchanged),
        Some(script) => {
            require_client(&script.client)?;
            if script.providerfs == providerfs {
                return Ok(Outcome::Unchanged);
            }
            script.client
        }
        None => match obstacle(client)? {
            Some(outcome) => return Ok(outcome),
            None => unwrapped_path(client, &found),
        },
    };
    let text: Vec<u8> = script::text(unwrapped.file_name().unwrap_or_default(), providerfs)?;
    let script: tempfile::TempPath = write_beside(client, &text, &found)?;
    // The name exists already if an earlier wrap was killed, or if only the script is being renewed.
    match fs::hard_link(client, &unwrapped) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Outcome::Unfinished),
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
            bail!("cannot make a hard link to it: {error}; run this as its owner, on a filesystem that has hard links")
        }
        _ => {}
    }
    let is_linked: bool = is_file(&unwrapped, &found) || script::read(client).is_some();
    ensure!(is_linked || !is_file(client, &found), "{} is in the way; delete it", unwrapped.display());
    sys::files::sync_directory(directory_of(client))?;
    if !is_file(client, &found) {
        return Ok(Outcome::Unfinished);
    }
    script.persist(client)?;
    Ok(Outcome::Changed)
}

/// Says why a file with a client's name is to be left as it is, or returns `None` for a whole, real client.
fn obstacle(client: &Path) -> Result<Option<Outcome>> {
    if is_wrapper(client) {
        return Ok(Some(Outcome::Unchanged));
    }
    let Some(found) = client.metadata().ok().filter(|found| found.is_file() && found.mode() & 0o111 != 0) else {
        return Ok(Some(Outcome::Unfinished));
    };
    let file: File = File::open(client).context("it cannot be read; run this as its owner")?;
    let declared: u64 = executable::declared_length(&|buffer, offset| file.read_exact_at(buffer, offset), found.len())?;
    if found.len() == 0 || found.len() < declared {
        return Ok(Some(Outcome::Unfinished));
    }
    Ok((!programs::is_real_client(client)).then_some(Outcome::Shim))
}

fn unwrapped_path(client: &Path, found: &Metadata) -> PathBuf {
    let identity: String = format!("{} {} {} {}", found.ino(), found.len(), found.mtime(), found.mtime_nsec());
    let tag: u64 = Digest::of(identity.as_bytes()).prefix() >> 32;
    client.with_file_name(programs::unwrapped_name(client.file_name().unwrap_or_default(), tag))
}

/// Whether `path` itself is still the file that was `found`.
fn is_file(path: &Path, found: &Metadata) -> bool {
    let identity = |file: &Metadata| (file.dev(), file.ino(), file.len());
    path.symlink_metadata().is_ok_and(|now| identity(&now) == identity(found))
}

/// Writes a temporary file with the client's owner and mode, so that the same users can run it and overwrite it.
fn write_beside(client: &Path, text: &[u8], found: &Metadata) -> Result<tempfile::TempPath> {
    let mut file = temporary().tempfile_in(directory_of(client)).context(UNWRITABLE)?;
    let mode: u32 = client.metadata()?.mode() & 0o777;
    if let Err(error) = std::os::unix::fs::fchown(&file, Some(found.uid()), Some(found.gid())) {
        // The group does not matter if everybody may run the client.
        let is_harmless: bool = found.uid() == sys::user::uid() && mode & 0o001 != 0;
        ensure!(is_harmless, "it belongs to {}:{} ({error}); run this as its owner", found.uid(), found.gid());
    }
    // Whoever runs a script must also read it.
    file.as_file().set_permissions(Permissions::from_mode(mode | (mode & 0o111) << 2))?;
    file.write_all(text)?;
    file.as_file().sync_all()?;
    // A file that is open for writing cannot be run, so it is closed before it gets the client's name.
    Ok(file.into_temp_path())
}

const UNWRITABLE: &str = "its directory cannot be written; run this as a user who may write there, or use a copy";

fn temporary() -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(TEMPORARY_PREFIX);
    builder
}

fn require_client(unwrapped: &Path) -> Result<()> {
    ensure!(unwrapped.symlink_metadata().is_ok(), "its client {} is gone; install it again", unwrapped.display());
    Ok(())
}

fn restore_client(client: &Path) -> Result<Outcome> {
    let Some(script) = script::read(client) else {
        let mut names = directory_of(client).read_dir()?.flatten().map(|entry| entry.file_name());
        if let Some(name) = names.find(|name| programs::first_name(name).is_some() && script::may_start(client, name)) {
            bail!("its script has been edited, or cannot be read; to undo by hand, rename {} to it", name.display());
        }
        // An installer may have replaced the script, and its client must stay.
        return Ok(Outcome::Unchanged);
    };
    // A symlink to a script was not wrapped itself.
    if client.is_symlink() {
        bail!("it is a symlink to a wrapped client; undo {} instead", client.canonicalize()?.display());
    }
    require_client(&script.client)?;
    // The unwrapped name stays for now, because a copy of the script may need it.
    let link = temporary().make_in(directory_of(client), |path| fs::hard_link(&script.client, path));
    link.context(UNWRITABLE)?.persist(client)?;
    // An installer may have renamed the script since it was made.
    if let Some(first) = script.client.file_name().and_then(programs::first_name) {
        delete_leftovers(&script.client.with_file_name(first));
    }
    Ok(Outcome::Changed)
}

/// Deletes what a killed run left, and the unwrapped names of this client that no script in its directory starts.
fn delete_leftovers(client: &Path) {
    let entries = || directory_of(client).read_dir().into_iter().flatten().flatten();
    let is_needed = |unwrapped: &OsStr| entries().any(|entry| script::may_start(&entry.path(), unwrapped));
    for entry in entries() {
        let name: OsString = entry.file_name();
        let is_of_client: bool = programs::first_name(&name).as_deref() == client.file_name();
        if (is_of_client && !is_needed(&name)) || name.to_string_lossy().starts_with(TEMPORARY_PREFIX) {
            let _ = fs::remove_file(entry.path());
        }
    }
}
