//! The operations that change something: each is part of an install, or is refused.

use std::ffi::OsStr;
use std::sync::Arc;

use super::Fs;
use super::callers::Caller;
use super::error::{BAD_HANDLE, FsError, NOT_FOUND, Reason};
use super::handles::{Handle, HandleId};
use super::install::Install;
use super::names::{Attributes, Entry};
use super::nodes::{Node, NodeId, PublishedFile};
use super::reading::{Io, OpenFile};
use super::sink::Sink;
use crate::package::{self, Flaw, PackageId, split_path};
use crate::sys::process::Process;
use crate::{inbox, text};

/// What a `setattr` asks for, apart from times, which are never kept.
#[derive(Default)]
pub struct Changes {
    pub mode: Option<u32>,
    pub size: Option<u64>,
    pub owner: bool,
}

/// The provider whose lock file this is.
pub(super) fn locked_package(path: &str) -> Option<PackageId> {
    path.strip_suffix(".lock")?.parse().ok().filter(PackageId::is_provider)
}

impl Fs {
    pub(super) fn admit(&self, caller: Caller) -> Result<Arc<Process>, Reason> {
        let process: Arc<Process> = self.callers.identify(caller).ok_or(Reason::Invisible)?;
        self.policy.admit(caller.uid, &process)?;
        Ok(process)
    }

    fn child_path(&self, caller: Caller, parent: NodeId, name: &OsStr) -> Result<String, FsError> {
        let path: String = package::join(&self.nodes.directory(parent)?, &name.to_string_lossy());
        match name.to_str() {
            Some(_) => Ok(path),
            None => Err(self.refuse_path(caller, &path, Flaw::BadName(name.to_string_lossy().into_owned()).into())),
        }
    }

    /// Refuses something at `path`. Inside the caller's own draft that fails the install, which
    /// would otherwise be published without it.
    fn refuse_path(&self, caller: Caller, path: &str, reason: Reason) -> FsError {
        match split_path(path).and_then(|(position, inner)| Some((self.installs.of(caller, position)?, inner))) {
            Some((install, inner)) => install.refuse(inner, reason),
            None => Reason::Immutable.at(path),
        }
    }

    /// Refuses a rename, a hard link or a special file.
    pub fn refuse_name(&self, caller: Caller, parent: NodeId, name: &OsStr) -> FsError {
        self.child_path(caller, parent, name)
            .map_or_else(|error| error, |path| self.refuse_path(caller, &path, Reason::Unsupported))
    }

    /// Refuses to change an inode's extended attributes or its allocation.
    pub fn refuse_node(&self, id: NodeId) -> FsError {
        Reason::Immutable.at(match self.nodes.get(id) {
            Ok(Node::Directory(path)) => path.to_string(),
            Ok(Node::Private(file) | Node::Read(file) | Node::Shared(file) | Node::Scanned(file)) => file.path(),
            Ok(Node::Draft(install, path)) => install.full_path(&path),
            Ok(Node::Lock(path)) => path,
            Ok(Node::Status) => super::STATUS_FILE.to_owned(),
            Ok(Node::Inbox) => inbox::FILE_NAME.to_owned(),
            Ok(Node::Record(package)) => inbox::record_path(&package.id),
            Err(error) => return error,
        })
    }

    /// The caller's install of the package that holds `path`, begun if need be, and the path inside it.
    fn install_for<'a>(
        &self,
        caller: Caller,
        path: &'a str,
        is_file: bool,
    ) -> Result<(Arc<Install>, &'a str), FsError> {
        let begin = || -> Result<(Arc<Install>, &'a str), Reason> {
            let process: Arc<Process> = self.admit(caller)?;
            let (position, inner) = split_path(path).ok_or(Reason::NotAPackage)?;
            let id: PackageId = position.parse().map_err(|_| Reason::NotAPackage)?;
            let fits: bool =
                if id.is_provider() { !(is_file && inner.is_empty()) } else { is_file && id.version().is_some() };
            if !fits {
                return Err(Reason::NotAPackage);
            }
            self.absences.forget(caller, |absent| absent == position);
            if id.is_provider() && self.installs.of(caller, position).is_none() {
                self.elders.admit(&process)?;
            }
            Ok((self.installs.add(&self.journal, Install::new(id, process, caller.uid))?, inner))
        };
        begin().map_err(|reason| reason.at(path))
    }

    pub fn make_directory(&self, caller: Caller, parent: NodeId, name: &OsStr) -> Result<Entry, FsError> {
        let path: String = self.child_path(caller, parent, name)?;
        if split_path(&path).is_some() {
            let (install, inner) = self.install_for(caller, &path, false)?;
            install.make_directory(inner)?;
        } else {
            let is_sound: bool = name.len() <= 255 && !path.contains(text::is_unprintable);
            let make = || if is_sound { self.scaffold.make(&path) } else { Err(Reason::NotAPackage) };
            self.admit(caller).and_then(|_| make()).map_err(|reason| reason.at(&path))?;
        }
        Ok(self.enter(Node::Directory(path.into())))
    }

    pub fn create(
        &self,
        caller: Caller,
        parent: NodeId,
        name: &OsStr,
        mode: u32,
    ) -> Result<(Entry, OpenFile), FsError> {
        let path: String = self.child_path(caller, parent, name)?;
        if locked_package(&path).is_some() {
            self.admit(caller).map_err(|reason| reason.at(&path))?;
            return Ok((self.enter(Node::Lock(path.clone())), self.open_lock(path)));
        }
        let (node, file) = self.start_file(caller, &path, mode & 0o111 != 0)?;
        Ok((self.enter(node), file))
    }

    pub(super) fn open_for_writing(
        &self,
        caller: Caller,
        id: NodeId,
        node: Node,
        flags: i32,
    ) -> Result<OpenFile, FsError> {
        let (path, executable): (String, bool) = match &node {
            Node::Lock(path) => {
                self.admit(caller).map_err(|reason| reason.at(path))?;
                return Ok(self.open_lock(path.clone()));
            }
            Node::Inbox => return self.open_inbox(caller),
            _ if flags & libc::O_TRUNC == 0 => return Err(self.refuse_node(id)),
            Node::Private(file) => (file.path(), file.entry.executable),
            Node::Draft(install, path) => (install.full_path(path), self.attributes(id, &node).mode & 0o111 != 0),
            Node::Directory(_)
            | Node::Read(_)
            | Node::Shared(_)
            | Node::Scanned(_)
            | Node::Status
            | Node::Record(_) => {
                return Err(self.refuse_node(id));
            }
        };
        let (draft, file) = self.start_file(caller, &path, executable)?;
        self.nodes.replace(id, draft);
        Ok(file)
    }

    fn start_file(&self, caller: Caller, path: &str, executable: bool) -> Result<(Node, OpenFile), FsError> {
        let (install, inner) = self.install_for(caller, path, true)?;
        let sink = || -> Result<Sink, Reason> {
            let generation = self.generation();
            let Some(package) = generation.packages.get(&install.id) else {
                return Ok(Sink::Stage(self.staging.shared_writer(path)?));
            };
            let added = || Reason::Differs { id: install.id.clone(), difference: format!("{inner:?} is a new file") };
            Ok(Sink::Compare(self.blobs.open(PublishedFile::find(package, inner).ok_or_else(added)?)?))
        };
        let writer = install.create(inner, executable, sink)?;
        let handle: HandleId = self.handles.insert(Handle::Writer(Arc::clone(&install), writer));
        Ok((Node::Draft(install, inner.to_owned()), OpenFile { handle, io: Io::Direct }))
    }

    pub fn write(&self, handle: HandleId, offset: u64, data: &[u8]) -> Result<(), FsError> {
        // An unknown one is an earlier server's.
        match &*self.handles.get(handle).map_err(|_| FsError::Plain(libc::EIO))? {
            Handle::Writer(install, writer) => install.write(&self.blobs, writer, offset, data),
            Handle::Inbox(session) => session.write(offset, data).map_err(FsError::Plain),
            Handle::Lock(path) => Err(Reason::Immutable.at(path)),
            _ => Err(BAD_HANDLE),
        }
    }

    pub fn set_attributes(&self, caller: Caller, id: NodeId, changes: &Changes) -> Result<Attributes, FsError> {
        let node: Node = self.nodes.get(id)?;
        let is_drafted =
            |path: &str| split_path(path).is_some_and(|(position, _)| self.installs.of(caller, position).is_some());
        match &node {
            _ if changes.owner => return Err(self.refuse_node(id)),
            Node::Draft(install, path) if caller.belongs_to(&install.owner) => {
                if changes.size.is_some_and(|size| size != self.attributes(id, &node).size) {
                    return Err(install.refuse(path, Reason::Unsupported));
                }
                changes.mode.map_or(Ok(()), |mode| install.chmod(path, mode & 0o111 != 0))?;
            }
            // The installer has come by a cached entry, and means its own file.
            Node::Scanned(file) if is_drafted(&file.path()) => return Err(FsError::Stale),
            // Directories keep no mode.
            Node::Directory(path) if is_drafted(path) => {}
            _ => return Err(self.refuse_node(id)),
        }
        Ok(self.attributes(id, &node))
    }

    pub fn unlink(&self, caller: Caller, parent: NodeId, name: &OsStr) -> Result<(), FsError> {
        let path: String = self.child_path(caller, parent, name)?;
        match split_path(&path).and_then(|(position, inner)| Some((self.installs.of(caller, position)?, inner))) {
            Some((install, inner)) => install.unlink(inner),
            None => Err(Reason::Immutable.at(path)),
        }
    }

    /// With an unpacked mirror, a client deletes the cached package in order to link to the mirror.
    /// The package is hidden from that process alone. The answer is ENOENT, which Go takes as done:
    /// success would have the kernel mark the directory dead for everybody.
    pub fn remove_directory(&self, caller: Caller, parent: NodeId, name: &OsStr) -> FsError {
        let hide = || -> Result<FsError, FsError> {
            let path: String = self.child_path(caller, parent, name)?;
            if !matches!(split_path(&path), Some((_, ""))) {
                return Err(self.refuse_path(caller, &path, Reason::Unsupported));
            }
            self.installs.of(caller, &path).inspect(|earlier| self.discard(earlier));
            self.install_for(caller, &path, false)?;
            // Older kernels keep the entry after this answer.
            self.expire(self.nodes.path_id(&path));
            Ok(NOT_FOUND)
        };
        hide().unwrap_or_else(|error| error)
    }

    /// A client whose link to an unpacked mirror is refused copies instead, which is an install.
    pub fn symlink(&self, caller: Caller, parent: NodeId, name: &OsStr) -> FsError {
        match self.child_path(caller, parent, name) {
            Ok(path) if matches!(split_path(&path), Some((_, ""))) => {
                self.admit(caller).map_or_else(|reason| reason.at(path), |_| FsError::Plain(libc::EROFS))
            }
            _ => self.refuse_name(caller, parent, name),
        }
    }

    /// A descriptor was closed. If that completes an install, the caller must settle it.
    pub fn flush(&self, caller: Caller, handle: HandleId, lock_owner: u64) -> Option<Arc<Install>> {
        match &*self.handles.get(handle).ok()? {
            Handle::Lock(_) => self.unlock(handle, lock_owner),
            // A forked child closes what it inherited, and a killed installer closes everything.
            // The owner test comes first: reading the flags of a child in its exec can deadlock.
            Handle::Writer(install, writer)
                if !install.id.is_provider()
                    && caller.belongs_to(&install.owner)
                    && !install.owner.is_exiting(caller.thread)
                    && install.close(writer) =>
            {
                return Some(Arc::clone(install));
            }
            _ => {}
        }
        None
    }
}
