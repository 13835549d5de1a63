//! Wraps each client that a host such as Atlantis downloads, as soon as it appears in the host's directory.
//!
//! Atlantis starts a downloaded client by its path, with no shell and no hook in between. But it runs `terraform
//! version` from `PATH` when it starts. So the wrapper starts the *watcher*, a process that waits for new clients, and
//! any later wrapped command replaces a watcher that has died. No command waits for it or depends on it.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};

use super::client::{is_wrapper, pointer_of};
use super::in_place::{self, Outcome};
use super::links::this_program;
use crate::sys::{self, arrivals::Arrivals, files::set_link};
use crate::terraform::{config, programs};

/// Names the directory that the wrapper keeps a watcher on.
const VARIABLE: &str = "PROVIDERFS_WATCH";
/// The subdirectory that has a wrapper for each client on `PATH` with a version in its name.
const WRAPPERS: &str = ".providerfs";

/// Starts a watcher if [`VARIABLE`] asks for one and none is running.
pub fn ensure(arguments: &[OsString]) {
    let Some(directory) = config::path_variable(VARIABLE) else { return };
    // Atlantis parses standard error together with the output of some other commands.
    let may_warn: bool = arguments.first().is_some_and(|command| command == "init" || command == "version");
    if let Some(error) = start(&directory).err().filter(|_| may_warn) {
        tracing::warn!(
            "cannot watch {}: {error:#}; set {VARIABLE} to the directory that clients are downloaded to",
            directory.display()
        );
    }
}

/// Takes the lock that a directory's watcher holds. Returns `None` if one is running.
fn try_lock(directory: &Path) -> io::Result<Option<UnixDatagram>> {
    let found = directory.metadata()?;
    // An abstract socket is a lock that needs no file, and that no other host on a network filesystem can hold.
    let name: String = format!("providerfs-watch-{}-{}-{}", sys::user::uid(), found.dev(), found.ino());
    match UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name)?) {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Fails if a watcher would at once wrap a client at `path` again, which is a client or its directory.
pub fn require_none(path: &Path) -> Result<()> {
    let path: PathBuf = std::path::absolute(path)?;
    let directory: &Path = if path.is_dir() { &path } else { path.parent().unwrap_or(&path) };
    ensure!(
        !matches!(try_lock(directory), Ok(None)),
        "a watcher would wrap the clients in {} again, so nothing was changed; first remove {VARIABLE} from the \
         service's settings and restart it, which ends `providerfs wrap --watch`",
        directory.display()
    );
    Ok(())
}

fn start(directory: &Path) -> Result<()> {
    let Some(lock) = try_lock(directory)? else { return Ok(()) };
    let (directory, program): (PathBuf, PathBuf) = (directory.canonicalize()?, this_program()?);
    link_clients_on_path(&directory, &program)?;
    let mut watcher = sys::daemon::program(&program);
    watcher.args(["wrap", "--watch"]).arg(&directory);
    // The watcher holds the lock as its standard input. Whoever reads this command's output must not wait for it.
    watcher.stdin(OwnedFd::from(lock)).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    Ok(())
}

/// Atlantis looks for `terraform1.9.8` on `PATH` before it downloads that version. The image's files cannot be wrapped
/// in place, so each gets a wrapper in [`WRAPPERS`], which the recipes put on `PATH`.
fn link_clients_on_path(directory: &Path, program: &Path) -> io::Result<()> {
    let wrappers: PathBuf = directory.join(WRAPPERS);
    // The directory outlives the image, and a wrapper with no client would stop Atlantis from downloading one.
    for wrapper in versioned_clients(&wrappers).filter(|wrapper| !pointer_of(wrapper).exists()) {
        std::fs::remove_file(wrapper)?;
    }
    let places = config::search_path().into_iter().filter(|place| place.is_absolute());
    let places = places.filter(|place| place.canonicalize().is_ok_and(|place| !place.starts_with(directory)));
    let mut clients: BTreeMap<OsString, PathBuf> = BTreeMap::new();
    for client in places.flat_map(|place| versioned_clients(&place)) {
        if config::is_program(&client) && !is_wrapper(&client) {
            clients.entry(client.file_name().unwrap_or_default().to_owned()).or_insert(client);
        }
    }
    for (name, client) in clients {
        set_link(&pointer_of(&wrappers.join(&name)), &client)?;
        set_link(&wrappers.join(name), program)?;
    }
    Ok(())
}

/// Atlantis unzips each version as plain `terraform` and then renames it, so that name must be left alone.
fn is_versioned(name: &OsStr) -> bool {
    let name_text = name.to_string_lossy();
    programs::is_client_name(name)
        && name_text.contains(|character: char| character.is_ascii_digit())
        && !name_text.ends_with(".client")
}

fn versioned_clients(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = directory.read_dir().into_iter().flatten().flatten();
    entries.filter(|entry| is_versioned(&entry.file_name())).map(|entry| entry.path())
}

/// Wraps each client with a version in its name that is in `directory` or arrives there, until that is deleted.
pub fn run(directory: &Path) -> Result<()> {
    // A process that leads its group already, as a shell's job does, stays in its session.
    sys::daemon::detach();
    let program: PathBuf = this_program()?;
    let arrivals: io::Result<Arrivals> = Arrivals::watch(directory);
    // Even without a watch, wrap what is there. The next wrapped command then starts a watcher that does so again.
    versioned_clients(directory).for_each(|client| wrap(&client, &program));
    let arrivals: Arrivals = arrivals.with_context(|| {
        format!("cannot watch {}; check the path, and the sysctl fs.inotify.max_user_instances", directory.display())
    })?;
    while let Some(names) = arrivals.next()? {
        names.iter().filter(|name| is_versioned(name)).for_each(|name| wrap(&directory.join(name), &program));
    }
    Ok(())
}

fn wrap(client: &Path, program: &Path) {
    match in_place::wrap(client, program).and_then(|mut outcomes| outcomes.pop().map(|(_, one)| one).transpose()) {
        Ok(Some(Outcome::Changed)) => tracing::info!("wrapped {}", client.display()),
        Ok(_) => {}
        Err(error) => tracing::warn!("{error:#}"),
    }
}
