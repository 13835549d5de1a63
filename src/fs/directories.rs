//! Listing directories. A listing is made for its caller when the directory is opened.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use super::Fs;
use super::callers::Caller;
use super::error::{BAD_HANDLE, FsError};
use super::handles::{Handle, HandleId, Listed};
use super::install::Install;
use super::kernel_listings::Caching;
use super::names::{published, step_towards};
use super::nodes::{Node, NodeId, ROOT};
use crate::package::{self, split_path};
use crate::store::Generation;
use crate::sys::process::Process;

impl Fs {
    pub fn open_directory(&self, caller: Caller, id: NodeId) -> Result<(HandleId, Caching), FsError> {
        let listed: Vec<Listed> = self.list(caller, id)?;
        let fingerprint: u64 = BuildHasherDefault::<DefaultHasher>::default().hash_one(&listed);
        let handle: HandleId = self.handles.insert(Handle::Directory(listed));
        Ok((handle, self.kernel_listings.open(id, handle, fingerprint)))
    }

    pub fn close_directory(&self, handle: HandleId) {
        self.handles.remove(handle);
        self.kernel_listings.close(handle);
    }

    fn list(&self, caller: Caller, id: NodeId) -> Result<Vec<Listed>, FsError> {
        let path: Arc<str> = self.nodes.directory(id)?;
        self.absences.forget(caller, |absent| absent == &*path || package::parent(absent) == Some(&path));
        let process: Option<Arc<Process>> = self.callers.identify(caller);
        let own: Vec<Arc<Install>> =
            process.as_ref().map(|process| self.installs.owned_by(process)).unwrap_or_default();
        let mut generation: Arc<Generation> = self.generation();
        if published(&generation, &path).is_none() {
            self.require_directory(caller, &path)?;
            generation = self.generation_seen(process.as_ref(), &path).unwrap_or_else(|| self.generation());
        }
        let mut listed: Vec<Listed> = vec![
            Listed { name: ".".to_owned(), inode: id, is_directory: true },
            Listed {
                name: "..".to_owned(),
                inode: self.nodes.path_id(package::parent(&path).unwrap_or("")),
                is_directory: true,
            },
        ];
        for (name, is_directory) in self.children(&generation, &own, &path) {
            let child: String = package::join(&path, &name);
            let inode: NodeId = match (!is_directory).then(|| published(&generation, &child)).flatten() {
                Some(Node::Private(file)) => self.nodes.file_id(&file),
                _ => self.nodes.path_id(&child),
            };
            listed.push(Listed { name, inode, is_directory });
        }
        if let Some(process) = process {
            if id == ROOT {
                self.elders.clear(&process);
            }
            self.listings.record(process, path, generation, |process| self.policy.is_client(process));
        }
        Ok(listed)
    }

    /// The names in a directory, each with whether it is a directory itself.
    fn children(&self, generation: &Generation, own: &[Arc<Install>], path: &str) -> BTreeMap<String, bool> {
        if let Some((position, inner)) = split_path(path) {
            if let Some(install) = own.iter().find(|install| install.id.path() == position) {
                return install.children(inner).into_iter().collect();
            }
            let Some(package) = generation.packages.get(position) else {
                return BTreeMap::new();
            };
            let files = package::children(inner, package.files.iter().map(|file| &file.path))
                .map(|name| (name.to_owned(), false));
            return files
                .chain(package::children(inner, &package.directories).map(|name| (name.to_owned(), true)))
                .collect();
        }
        let mut names: BTreeMap<String, bool> =
            self.scaffold.children(path).into_iter().map(|name| (name, true)).collect();
        names.extend(generation.entries(path).map(|(name, is_directory)| (name.to_owned(), is_directory)));
        for install in own {
            match step_towards(install, path) {
                Some((child, name)) if child != install.id.path() => names.insert(name.to_owned(), true),
                Some((_, name)) if install.entry("").is_some() => {
                    names.insert(name.to_owned(), install.id.is_provider())
                }
                Some((_, name)) => names.remove(name),
                None => None,
            };
        }
        names
    }

    /// Offers the entries from `offset` on, each with the offset after it, until `add` says it is full.
    pub fn read_directory(
        &self,
        caller: Caller,
        (id, handle): (NodeId, HandleId),
        offset: u64,
        mut add: impl FnMut(&str, NodeId, bool, u64) -> bool,
    ) -> Result<(), FsError> {
        // One that an earlier server opened is listed again.
        let handle: Arc<Handle> =
            self.handles.get(handle).or_else(|_| self.list(caller, id).map(Handle::Directory).map(Arc::new))?;
        let Handle::Directory(listed) = &*handle else {
            return Err(BAD_HANDLE);
        };
        for (index, entry) in listed.iter().enumerate().skip(offset as usize) {
            if add(&entry.name, entry.inode, entry.is_directory, index as u64 + 1) {
                break;
            }
        }
        Ok(())
    }
}
