//! What a path is for a given caller: lookups and attributes.
//!
//! The kernel shares its caches between processes, so only an answer that holds for everybody may
//! have a lifetime. A cached entry outlives what it names; that is harmless, because the
//! attributes are expired at the swap and every operation on it then answers ENOENT.

use std::ffi::OsStr;
use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use super::callers::Caller;
use super::error::{FsError, NOT_FOUND};
use super::install::{DraftEntry, Install};
use super::nodes::{Node, NodeId, PublishedFile, ROOT};
use super::scaffold::Standing;
use super::{Fs, STATUS_FILE};
use crate::inbox;
use crate::package::{self, split_path};
use crate::store::Generation;
use crate::sys::process::Process;

const FOR_EVER: Duration = Duration::from_secs(365 * 24 * 3600);
/// Bounds the effect of an answer that was on its way while a swap expired the one before.
const ATTRIBUTE_LIFETIME: Duration = Duration::from_secs(30);
const ALIAS_PREFIX: &str = ".providerfs-keep-";

pub struct Attributes {
    pub inode: NodeId,
    pub is_directory: bool,
    pub size: u64,
    pub mode: u16,
    pub modified: Timestamp,
    pub lifetime: Duration,
}

/// The answer to a lookup, which the kernel must later forget.
pub struct Entry {
    pub node: NodeId,
    pub attributes: Attributes,
    pub lifetime: Duration,
}

pub(super) fn published(generation: &Generation, path: &str) -> Option<Node> {
    let Some((position, inner)) = split_path(path) else {
        return (path.is_empty() || generation.entries(path).next().is_some()).then(|| Node::Directory(path.into()));
    };
    let package = generation.packages.get(position)?;
    let directory = || package.has_directory(inner).then(|| Node::Directory(path.into()));
    PublishedFile::find(package, inner).map(Node::Private).or_else(directory)
}

/// The name in `directory` that leads to an install's package, if that lies below it.
pub(super) fn step_towards<'a>(install: &'a Install, directory: &str) -> Option<(&'a str, &'a str)> {
    let path: &str = install.id.path();
    let child: &str = super::ancestors(path).chain([path]).find(|step| package::parent(step) == Some(directory))?;
    Some((child, child.rsplit('/').next()?))
}

impl Fs {
    pub(super) fn resolve(&self, caller: Caller, path: &str) -> Option<Node> {
        // The draft comes first: an install leaves the table only after its generation is served.
        if let Some((position, inner)) = split_path(path)
            && let Some(install) = self.installs.of(caller, position)
        {
            return Some(match install.entry(inner)? {
                DraftEntry::Directory => Node::Directory(path.into()),
                DraftEntry::File { .. } => Node::Draft(install, inner.to_owned()),
            });
        }
        if let Some(node) = published(&self.generation(), path) {
            return Some(node);
        }
        if self.locks.exists(path) {
            return Some(Node::Lock(path.to_owned()));
        }
        let process: Option<Arc<Process>> = self.callers.identify(caller);
        if split_path(path).is_none() && self.is_scaffold(caller, process.as_ref(), path) {
            return Some(Node::Directory(path.into()));
        }
        published(&*self.generation_seen(process.as_ref(), path)?, path)
    }

    fn resolve_for_lookup(&self, caller: Caller, path: &str) -> Option<Node> {
        let node: Option<Node> = self.resolve(caller, path);
        match (split_path(path), &node) {
            (Some((_, "")), Some(Node::Directory(_))) if self.absences.holds(caller, path) => return None,
            (Some((_, "")), None) => drop(self.admit(caller).map(|process| self.absences.note(process, path))),
            (Some((position, _)), Some(_)) => self.absences.forget(caller, |absent| absent == position),
            _ => {}
        }
        node
    }

    fn is_scaffold(&self, caller: Caller, process: Option<&Arc<Process>>, path: &str) -> bool {
        match (self.scaffold.standing(path), process) {
            (Some(Standing::Listed), _) => true,
            (Some(Standing::Vacated), Some(process)) => self.policy.admit(caller.uid, process).is_ok(),
            (None, Some(process)) => {
                self.installs.owned_by(process).iter().any(|own| step_towards(own, path).is_some())
            }
            (_, None) => false,
        }
    }

    /// An earlier generation in which this process has just listed `path`.
    pub(super) fn generation_seen(&self, process: Option<&Arc<Process>>, path: &str) -> Option<Arc<Generation>> {
        self.listings.seen_by(process, path).into_iter().find(|generation| published(generation, path).is_some())
    }

    pub fn lookup(&self, caller: Caller, parent: NodeId, name: &OsStr) -> Result<Entry, FsError> {
        let name: &str = name.to_str().ok_or(NOT_FOUND)?;
        if parent == ROOT && name == STATUS_FILE {
            return Ok(self.enter(Node::Status));
        }
        if parent == ROOT && name == inbox::FILE_NAME {
            return Ok(self.enter(Node::Inbox));
        }
        if parent == ROOT && name.starts_with(ALIAS_PREFIX) {
            return self.lookup_alias(name).ok_or(NOT_FOUND);
        }
        let path: String = package::join(&self.nodes.directory(parent)?, name);
        if let Some(id) = inbox::described_package(&path) {
            let package = self.generation().packages.get(&id).cloned().ok_or(NOT_FOUND)?;
            return Ok(self.enter(Node::Record(package)));
        }
        let entry: Entry = self.enter(match self.resolve_for_lookup(caller, &path).ok_or(NOT_FOUND)? {
            // With no writers there is nothing to keep apart.
            Node::Private(file)
                if self.policy.read_only || self.marks.redirects(caller.thread, self.nodes.file_id(&file)) =>
            {
                Node::Shared(file)
            }
            Node::Private(file) if self.is_scanning(caller, &file, &path) => Node::Scanned(file),
            node => node,
        });
        if self.marks.is_set(caller.thread) || self.marks.may_be_lost() {
            self.record_retry(caller.thread, entry.node);
        }
        Ok(entry)
    }

    /// An unlisted name for a shared inode. Its entry never expires, so the inode and its pages
    /// outlive the path's own entry, which the next lookup replaces. The name cannot be guessed,
    /// because an attempt to write through it could make somebody's exec fail.
    fn alias(&self, node: NodeId) -> String {
        format!("{ALIAS_PREFIX}{:x}-{node}", self.nodes.secret())
    }

    fn lookup_alias(&self, name: &str) -> Option<Entry> {
        let id: NodeId = name.rsplit('-').next()?.parse().ok().filter(|id| self.alias(*id) == name)?;
        let node: Node = self.nodes.get(id).ok().filter(|node| matches!(node, Node::Shared(_)))?;
        Some(Entry { lifetime: FOR_EVER, ..self.enter(node) })
    }

    pub(super) fn enter(&self, node: Node) -> Entry {
        let (id, is_new) = self.nodes.remember(node.clone());
        let mut attributes: Attributes = self.attributes(id, &node);
        let lasting: bool = matches!(node, Node::Directory(_) | Node::Scanned(_)) && !attributes.lifetime.is_zero();
        // A lookup can report no other inode number than the node's id, so the kernel must ask again.
        if attributes.inode != id {
            attributes.lifetime = Duration::ZERO;
        }
        if is_new && matches!(node, Node::Shared(_)) && !self.policy.read_only {
            self.kernel.get().inspect(|kernel| kernel.keep(self.alias(id)));
        }
        Entry {
            node: id,
            attributes,
            lifetime: if lasting && self.cache_directory_entries { FOR_EVER } else { Duration::ZERO },
        }
    }

    pub(super) fn attributes(&self, id: NodeId, node: &Node) -> Attributes {
        let file = |size: u64, mode: u16, modified: Timestamp| Attributes {
            inode: id,
            is_directory: false,
            size,
            mode,
            modified,
            lifetime: Duration::ZERO,
        };
        match node {
            Node::Directory(path) => {
                let generation: Arc<Generation> = self.generation();
                // Below a package's top, a replacement could put a file where the directory was.
                let lasting: bool = split_path(path).is_none_or(|(_, inner)| inner.is_empty())
                    && published(&generation, path).is_some();
                // Coder deletes packages whose newest time is 30 days old, and fails the build if it cannot.
                let now: Timestamp = Timestamp::now();
                let today: Timestamp = now - SignedDuration::new(now.as_second() % 86400, now.subsec_nanosecond());
                let lifetime: Duration = if lasting { ATTRIBUTE_LIFETIME } else { Duration::ZERO };
                Attributes { is_directory: true, lifetime, ..file(4096, 0o755, today.max(generation.created)) }
            }
            Node::Private(published) | Node::Read(published) | Node::Shared(published) | Node::Scanned(published) => {
                Attributes {
                    inode: self.nodes.file_id(published),
                    lifetime: match node {
                        Node::Shared(_) => FOR_EVER,
                        Node::Scanned(_) if self.is_current(published) => ATTRIBUTE_LIFETIME,
                        _ => Duration::ZERO,
                    },
                    ..file(
                        published.entry.size,
                        if published.entry.executable { 0o555 } else { 0o444 },
                        published.package.added,
                    )
                }
            }
            Node::Draft(install, path) => {
                let (size, executable): (u64, bool) = match install.entry(path) {
                    Some(DraftEntry::File { size, executable }) => (size, executable),
                    _ => (0, false),
                };
                let inode: NodeId = self.nodes.path_id(&install.full_path(path));
                Attributes { inode, ..file(size, if executable { 0o755 } else { 0o644 }, install.started) }
            }
            Node::Lock(_) | Node::Inbox => file(0, 0o644, Timestamp::now()),
            Node::Status | Node::Record(_) => file(0, 0o444, Timestamp::now()),
        }
    }

    pub fn getattr(&self, caller: Caller, id: NodeId) -> Result<Attributes, FsError> {
        let node: Node = self.nodes.get(id)?;
        match &node {
            Node::Directory(path) => self.require_directory(caller, path)?,
            Node::Scanned(file) => self.confirm_scanned(caller, file)?,
            _ => {}
        }
        Ok(self.attributes(id, &node))
    }

    pub(super) fn require_directory(&self, caller: Caller, path: &str) -> Result<(), FsError> {
        matches!(self.resolve(caller, path), Some(Node::Directory(_))).then_some(()).ok_or(NOT_FOUND)
    }

    pub fn forget(&self, id: NodeId, lookups: u64) {
        self.nodes.forget(id, lookups);
        self.kernel_listings.forget(id);
    }

    pub fn access(&self, caller: Caller, id: NodeId, write: bool, execute: bool) -> Result<(), FsError> {
        let attributes: Attributes = self.getattr(caller, id)?;
        if write && self.admit(caller).is_err() {
            return Err(FsError::Plain(libc::EROFS));
        }
        if execute && attributes.mode & 0o111 == 0 {
            return Err(FsError::Plain(libc::EACCES));
        }
        Ok(())
    }
}
