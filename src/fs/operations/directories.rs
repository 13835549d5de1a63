//! `opendir` and `readdir`. A listing is made for its caller when the directory is opened.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::attributes::require_directory;
use super::copying::complete_copy;
use super::resolve::{generation_listed, in_generation, in_install};
use super::visibility::{is_secret, is_unlisted};
use crate::fs::error::{BAD_HANDLE, FsError};
use crate::fs::handle::{DirEntry, Handle, Listing};
use crate::fs::ids::{HandleId, InodeNo};
use crate::fs::inode::Target;
use crate::fs::install::Install;
use crate::fs::path::{InPackage, ancestors, in_package, is_published};
use crate::fs::request::Request;
use crate::package::{self, Package};
use crate::store::Generation;

/// Names, each with whether it is a directory.
type Names = BTreeMap<String, bool>;

pub fn opendir(request: &Request, number: InodeNo) -> Result<HandleId, FsError> {
    let path: Arc<str> = request.directory(number)?;
    complete_copy(request, &path)?;
    let permit = request.permit(&request.parts.handles().quota, &path)?;
    let listing: Listing = request.parts.handles().listings.share(list(request, number, path)?);
    Ok(request.add_handle(Handle::Directory(listing), permit))
}

pub fn readdir(request: &Request, number: InodeNo, handle: HandleId) -> Result<Listing, FsError> {
    match request.parts.handles().get(handle).as_deref() {
        Some(Handle::Directory(listing)) => Ok(Arc::clone(listing)),
        Some(_) => Err(BAD_HANDLE),
        // An earlier server opened the directory, and listings are not journalled, so list it afresh.
        None => Ok(Arc::new(list(request, number, request.directory(number)?)?)),
    }
}

fn list(request: &Request, number: InodeNo, path: Arc<str>) -> Result<Vec<DirEntry>, FsError> {
    let (client, numbers) = (request.client_at(&path)?, &request.parts.inodes().numbers);
    let mut generation: Arc<Generation> = Arc::clone(&request.generation);
    if !is_published(&generation, &path) {
        require_directory(request, &path)?;
        generation = generation_listed(request, &path)?.unwrap_or(generation);
    }
    let installs: Vec<Arc<Install>> = client.map(|client| client.installs()).unwrap_or_default();
    let names: Names = match in_package(&path) {
        Some(place) => names_in_package(request, &generation, &installs, place),
        None => names_above_packages(request, &generation, &installs, &path)?,
    };
    let dots = [(".", number), ("..", numbers.of_path(package::parent(&path).unwrap_or("")))];
    let mut entries =
        Vec::from(dots.map(|(name, inode)| DirEntry { name: name.to_owned(), inode, is_directory: true }));
    for (name, is_directory) in names {
        let child: String = package::join(&path, &name);
        let inode: InodeNo = match if is_directory { None } else { in_generation(request, &generation, &child) } {
            Some(Target::File(file)) => numbers.of_file(&file),
            _ => numbers.of_path(&child),
        };
        entries.push(DirEntry { name, inode, is_directory });
    }
    if let Some(client) = client {
        client.forget_misses(&path);
        client.note_listing(path, generation, request.now);
    }
    Ok(entries)
}

fn names_in_package(
    request: &Request,
    generation: &Generation,
    installs: &[Arc<Install>],
    InPackage { package, inner }: InPackage,
) -> Names {
    let of_package =
        |package: &Package| names_in(inner, package.files.iter().map(|file| &file.path), &package.directories);
    let Some(install) = installs.iter().find(|install| install.id.path() == package) else {
        let shown = generation.packages.get(package).filter(|package| !is_secret(request, package));
        return shown.map(|package| of_package(package)).unwrap_or_default();
    };
    if let Some(package) = install.published() {
        return of_package(&package);
    }
    let draft = install.draft();
    names_in(inner, draft.tree().files.keys(), &draft.tree().directories)
}

fn names_in<'a>(inner: &'a str, files: impl Iterator<Item = &'a String>, directories: &'a BTreeSet<String>) -> Names {
    let files = package::children(inner, files).map(|name| (name.to_owned(), false));
    files.chain(package::children(inner, directories).map(|name| (name.to_owned(), true))).collect()
}

fn names_above_packages(
    request: &Request,
    generation: &Generation,
    installs: &[Arc<Install>],
    path: &str,
) -> Result<Names, FsError> {
    let mut names: Names =
        request.parts.view().empty_dirs.children(path).into_iter().map(|name| (name, true)).collect();
    for (name, is_directory) in generation.entries(path) {
        let package: Option<&Arc<Package>> = generation.packages.get(package::join(path, name).as_str());
        if !package.map_or(Ok(false), |package| is_unlisted(request, package))? {
            names.insert(name.to_owned(), is_directory);
        }
    }
    for install in installs {
        let package: &str = install.id.path();
        let mut steps = ancestors(package).chain([package]);
        let Some(child) = steps.find(|step| package::parent(step) == Some(path)) else { continue };
        let name: &str = child.rsplit('/').next().unwrap_or(child);
        if child != package {
            names.insert(name.to_owned(), true);
        } else if in_install(Arc::clone(install), package, "").is_some() {
            names.insert(name.to_owned(), install.id.is_directory());
        } else {
            names.remove(name);
        }
    }
    Ok(names)
}
