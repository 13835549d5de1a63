//! The steps of an install that several operations share: beginning it, creating a file, refusing, and publishing.

use std::sync::Arc;

use super::resolve::own_install;
use super::visibility::{is_secret, was_unlisted};
use crate::control::inbox;
use crate::control::live_mount::STATUS_FILE;
use crate::fs::client::{Client, Program};
use crate::fs::error::{FsError, Reason};
use crate::fs::handle::Handle;
use crate::fs::host::{Blocking, Details, Queue};
use crate::fs::ids::{BackingId, HandleId, InodeNo, ProcessId};
use crate::fs::inode::Target;
use crate::fs::install::{Identity, Install, Locked, Publication, Sink};
use crate::fs::journal::{OpenDraftRecord, Purpose, Record};
use crate::fs::path::in_package;
use crate::fs::request::Request;
use crate::package::{Package, PackageId, Rank};
use crate::store::{Candidate, Generation, Outcome};
use crate::sys;

pub struct OpenFile {
    pub handle: HandleId,
    pub io: Io,
}

/// How the kernel is to move an open file's bytes.
#[derive(Clone, Copy)]
pub enum Io {
    /// Every call comes to the server, and so does every close.
    Direct,
    /// Through the inode's page cache, which is kept.
    Cached,
    /// Directly from the blob, without the server.
    Passthrough(BackingId),
}

/// The caller's unpublished install of the package that holds `path`, and the path inside it.
pub fn own_draft<'a>(request: &Request, path: &'a str) -> Result<Option<(Arc<Install>, &'a str)>, FsError> {
    let Some(place) = in_package(path) else { return Ok(None) };
    let install = own_install(request, place.package)?.filter(|install| install.published().is_none());
    Ok(install.map(|install| (install, place.inner)))
}

/// Like [`own_draft`], but checks that the caller may install, and begins an install if there is none.
pub fn begin<'a>(request: &Request, path: &'a str, is_file: bool) -> Result<(Arc<Install>, &'a str), FsError> {
    let (blocking, parts) = (request.block_in(Queue::Install)?, request.parts);
    let client: &Client = request.installer()?.map_err(|reason| reason.at(path))?;
    let place = in_package(path).ok_or_else(|| Reason::misplaced(path).at(path))?;
    let id: PackageId = place.package.parse().map_err(|_| Reason::NotAPackage.at(path))?;
    // A provider is a directory, and a TFLint plugin is a file under a version.
    let fits = if id.is_directory() { !(is_file && place.inner.is_empty()) } else { is_file && id.version().is_some() };
    if !fits {
        return Err(Reason::NotAPackage.at(path));
    }
    if id.is_provider() && parts.policy().program(&client.details()) == Program::Terragrunt {
        return Err(Reason::ProviderCacheServer.at(path));
    }
    parts.require_store().and_then(|()| parts.require_installable(&id)).map_err(|reason| reason.at(path))?;
    client.forget_misses(place.package);
    match client.install(place.package) {
        Some(install) if install.published().is_none() => return Ok((install, place.inner)),
        Some(published) => parts.discard(blocking, client, published),
        None => {}
    }
    if id.is_provider() && !client.may_begin_install() {
        return Err(Reason::Interrupted.at(path));
    }
    let install = parts.new_install(id, client, request.caller.uid);
    let install: Arc<Install> = client.add_install(blocking, install.map_err(|reason| reason.at(path))?);
    if install.draft().is_unrecorded() {
        parts.discard(blocking, client, install);
        return Err(FsError::Errno(libc::ENOMEM));
    }
    Ok((install, place.inner))
}

/// Journals a handle that has just been opened on a file of an install. Ignores any other handle.
pub fn record_open_draft(request: &Request, handle: HandleId, node: InodeNo) {
    let parts = request.parts;
    let Some(Target::Draft(install, path)) = parts.inodes().get(node).map(|inode| inode.target) else { return };
    let purpose: Purpose = match parts.handles().get(handle).as_deref() {
        Some(Handle::Writer(_, writer)) => Purpose::Write { serial: writer.serial },
        Some(Handle::Staged(spooled)) => Purpose::Read { spool: spooled.name() },
        _ => return,
    };
    let (request, install) = (request.caller.request, install.number);
    parts.handles().record(&Record::OpenDraft(OpenDraftRecord { handle, node, request, install, path, purpose }));
}

/// Creates a file in the caller's install. If the package is published, the bytes are compared with it.
pub fn start_file(request: &Request, path: &str, executable: bool) -> Result<(Target, OpenFile), FsError> {
    let (blocking, parts) = (request.block_in(Queue::Install)?, request.parts);
    let (install, inner) = begin(request, path, true)?;
    let permit = match request.permit(&parts.handles().quota, path) {
        Err(FsError::Refused(refused)) => return install.lock(blocking).refuse(inner, refused.reason),
        permit => permit?,
    };
    let writer = install.lock(blocking).create(inner, executable, || open_sink(request, blocking, &install, inner))?;
    let handle: HandleId = request.add_handle(Handle::Writer(Arc::clone(&install), writer), permit);
    Ok((Target::Draft(install, inner.to_owned()), OpenFile { handle, io: Io::Direct }))
}

pub fn open_sink(request: &Request, blocking: Blocking, install: &Install, inner: &str) -> Result<Sink, Reason> {
    // Never compare with another user's private package: failing at the first wrong byte would leak its contents.
    let published = request.generation.packages.get(&install.id).filter(|package| !is_secret(request, package));
    request.parts.storage().open_sink(blocking, install, published, inner)
}

/// Refuses to change an inode.
pub fn refuse_change<T>(request: &Request, number: InodeNo) -> Result<T, FsError> {
    Err(Reason::Immutable.at(path_of(&request.inode(number)?.target)))
}

pub fn path_of(target: &Target) -> String {
    match target {
        Target::Directory(path) => path.to_string(),
        Target::File(file) => file.path(),
        Target::Draft(install, path) => install.full_path(path),
        Target::Lock(path) => path.clone(),
        Target::Link => String::new(),
        Target::Status => STATUS_FILE.to_owned(),
        Target::Inbox => inbox::FILE_NAME.to_owned(),
        Target::Recent => inbox::RECENT_FILE.to_owned(),
        Target::Record(package) => inbox::record_path(&package.id),
    }
}

/// The queue for a request that may complete this install. A rewrite needs no lock on the store, unless it may change
/// the package's origin, or the package is withdrawn in that instant.
pub fn queue_to_complete(request: &Request, install: &Install) -> Queue {
    match request.generation.packages.get(&install.id) {
        Some(package) if was_unlisted(request, package) => Queue::Publish,
        Some(package) if package.origin.is_private && !package.origin.is_known_to(install.uid) => Queue::Publish,
        Some(package) if package.origin.rank(package.zh.is_some()) >= Rank::Installed => Queue::Install,
        _ => Queue::Publish,
    }
}

/// Ends a complete install: as a new generation, as a rewrite that has changed nothing, or as a failure.
pub fn publish(request: &Request, blocking: Blocking, locked: &mut Locked) -> Result<(), FsError> {
    let (parts, install) = (request.parts, locked.install);
    let outcome = locked.publish(|mut candidate| {
        if request.generation.packages.get(&install.id).is_some_and(|package| was_unlisted(request, package)) {
            Arc::make_mut(&mut candidate.package).origin.installers.insert(install.uid);
        }
        let leases = parts.storage().blobs().lease(blocking, &candidate.package);
        let generation: Arc<Generation> = add_to_store(request, blocking, install, &candidate)?;
        let package: Arc<Package> = Arc::clone(generation.packages.get(&install.id).unwrap_or(&candidate.package));
        Ok(Publication { package, generation: generation.number, leases, time: parts.host().now() })
    });
    parts.locks().pass_on(parts.host().now());
    outcome
}

/// Counts a download by the caller's process, for `providerfs stats`.
pub fn count_bare_download(request: &Request, blocking: Blocking, package: &Package, pid: ProcessId, program: &str) {
    let (parts, uid) = (request.parts, request.caller.uid);
    let is_owners: bool = uid == sys::user::uid() && parts.policy().speaks_for_owner(uid);
    let own: Option<Arc<Details>> = parts.clients().with_pid(pid).filter(|_| is_owners).map(|client| client.details());
    parts.storage().count_bare_download(blocking, package, program, own.as_deref());
}

fn add_to_store(
    request: &Request,
    blocking: Blocking,
    install: &Install,
    candidate: &Candidate,
) -> Result<Arc<Generation>, Reason> {
    let (parts, Identity { id, program, pid, .. }) = (request.parts, &**install);
    let (generation, outcome) = parts.storage().publish(blocking, &request.generation, install, candidate)?;
    if !Arc::ptr_eq(&generation, &request.generation) {
        parts.catch_up(blocking, &generation);
    }
    if id.is_provider() && candidate.package.origin.rank(false) != Rank::Copied {
        count_bare_download(
            request,
            blocking,
            generation.packages.get(id).unwrap_or(&candidate.package),
            *pid,
            program,
        );
    }
    // An install must not succeed unless the mount can show it.
    parts.require_store()?;
    match outcome {
        Outcome::Conflict(difference) => return Err(Reason::Differs { id: id.clone(), difference }),
        Outcome::Blocked(blocked) => return Err(blocked.into()),
        Outcome::Added | Outcome::Replaced | Outcome::Superseded(_) => {
            let event: String = format!("generation {}: {program} (pid {}) installed {id}", generation.number, pid.0);
            match outcome {
                Outcome::Superseded(what) => tracing::warn!("{event}, which superseded {what}"),
                _ => tracing::info!("{event}"),
            }
            parts.report().count(|counters| counters.published += 1);
            request.notify_other_mounts();
        }
        Outcome::Present => parts.report().count(|counters| counters.rewrites += 1),
    }
    Ok(generation)
}
