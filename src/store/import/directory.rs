//! Reads an unpacked package as Terraform's hash does: a link to a file stands for that file's bytes.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::ImportError;
use super::assembly::Assembly;
use crate::package::digest::Hasher;
use crate::package::{self, Flaw, Tree};
use crate::store::Candidate;
use crate::text::progress::Progress;

/// Lists the files and directories at `root`, which may be a single file, without reading any contents.
fn survey(root: &Path) -> Result<Tree<(PathBuf, Metadata)>, ImportError> {
    let mut tree: Tree<(PathBuf, Metadata)> = Tree::default();
    visit(&mut tree, root.to_owned(), "")?;
    Ok(tree)
}

fn visit(tree: &mut Tree<(PathBuf, Metadata)>, location: PathBuf, path: &str) -> Result<(), ImportError> {
    let metadata: Metadata = location.metadata().map_err(|error| match error.kind() {
        io::ErrorKind::NotFound if location.is_symlink() => ImportError::Dangling(location.clone()),
        _ => ImportError::reading(&location)(error),
    })?;
    if metadata.is_file() {
        return Ok(tree.add_file(path, (location, metadata))?);
    }
    // Only the package itself may be a link to a directory.
    if !metadata.is_dir() || (location.is_symlink() && !path.is_empty()) {
        return Err(ImportError::Special(location));
    }
    tree.add_directory(path)?;
    for entry in location.read_dir().map_err(ImportError::reading(&location))? {
        let entry = entry.map_err(ImportError::reading(&location))?;
        let name: String =
            entry.file_name().into_string().map_err(|name| Flaw::BadName(name.to_string_lossy().into_owned()))?;
        visit(tree, entry.path(), &package::join(path, &name))?;
    }
    Ok(())
}

pub fn unpack(root: &Path, mut assembly: Assembly<'_>, progress: &dyn Progress) -> Result<Candidate, ImportError> {
    let tree: Tree<(PathBuf, Metadata)> = survey(root)?;
    let size: u64 = tree.files.values().fold(0, |total, (_, metadata)| total.saturating_add(metadata.len()));
    package::check_size(size)?;
    tree.directories.iter().try_for_each(|path| assembly.add_directory(path))?;
    let task = progress.begin(&assembly.id.to_string(), size);
    for (path, (location, metadata)) in &tree.files {
        assembly.reserve_file(path)?;
        let file: File = File::open(location).map_err(ImportError::reading(location))?;
        assembly.add_file(path, metadata.mode() & 0o111 != 0, file, &*task, ImportError::reading(location))?;
    }
    assembly.finish(None)
}

/// Hashes the names, sizes and mtimes of the files at or under `root`, so that a write shows without reading them.
pub fn fingerprint(root: &Path) -> Result<String, ImportError> {
    let mut hasher: Hasher = Hasher::default();
    for (path, (_, metadata)) in survey(root)?.files {
        hasher.update(format!("{} {}.{} {path}\n", metadata.len(), metadata.mtime(), metadata.mtime_nsec()).as_bytes());
    }
    Ok(hasher.digest().to_string())
}
