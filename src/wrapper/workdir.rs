//! A working directory, and the providers that are installed in its data directory, which is usually `.terraform`.

use std::io;
use std::path::{Path, PathBuf};

use walkdir::{DirEntry, WalkDir};

use super::release::Release;
use crate::package::{Origin, PACKAGE_DEPTH, PackageId};
use crate::store::import::{self, Form, Source};
use crate::sys;
use crate::terraform::config;
use crate::terraform::project::{Hint, Project};
use crate::text::progress::Silent;

pub const DATA_VARIABLE: &str = "TF_DATA_DIR";
pub const USUAL_NAME: &str = ".terraform";
const MOVE_PREFIX: &str = ".package-";

/// The entries at package depth in a directory that is laid out as a plugin cache.
fn entries_in(cache: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    WalkDir::new(cache).min_depth(PACKAGE_DEPTH).max_depth(PACKAGE_DEPTH).into_iter().flatten()
}

/// Hashes an unpacked package.
pub fn h1_of(id: &PackageId, directory: &Path) -> Option<String> {
    let source = Source { id: id.clone(), path: directory.canonicalize().ok()?, form: Form::Unpacked };
    Some(import::unpack(&source, Origin::new("import", ""), None, &Silent).ok()?.package.h1.clone())
}

#[derive(Clone)]
pub struct Workdir {
    pub project: PathBuf,
    /// The data directory, with symlinks resolved, as in the links that the client makes.
    pub data: PathBuf,
}

impl Workdir {
    pub fn of(project: &Path) -> Self {
        let data: PathBuf = project.join(config::path_variable(DATA_VARIABLE).unwrap_or(USUAL_NAME.into()));
        Self { project: project.to_owned(), data: sys::files::resolve(&data).unwrap_or(data) }
    }

    pub fn hint(&self, test_directory: Option<&Path>, release: &Release) -> Hint {
        let test_directory: &Path = test_directory.unwrap_or(Path::new("tests"));
        Project { directory: &self.project, data_directory: &self.data, test_directory, dialect: release.dialect() }
            .hint()
    }

    fn providers(&self) -> PathBuf {
        self.data.join("providers")
    }

    pub fn path_of(&self, id: &PackageId) -> PathBuf {
        self.providers().join(id.path())
    }

    /// Each installed provider, with its entry.
    fn installed(&self) -> impl Iterator<Item = (PackageId, DirEntry)> {
        let id_of = |entry: &DirEntry| entry.path().strip_prefix(self.providers()).ok()?.to_str()?.parse().ok();
        entries_in(&self.providers()).filter_map(move |entry| Some((id_of(&entry)?, entry)))
    }

    /// Each installed provider that is a link, with where it leads.
    pub fn links(&self) -> Vec<(PackageId, PathBuf)> {
        self.installed().filter_map(|(id, entry)| Some((id, entry.path().read_link().ok()?))).collect()
    }

    /// Each installed provider that is a directory of files.
    pub fn unpacked(&self) -> Vec<PackageId> {
        self.installed().filter(|(_, entry)| entry.file_type().is_dir()).map(|(id, _)| id).collect()
    }

    /// Removes a link, but never a directory of files, and then the directories that held only that link.
    pub fn unlink(&self, id: &PackageId) {
        let link: PathBuf = self.path_of(id);
        if std::fs::remove_file(&link).is_ok() {
            let _still_in_use = link.ancestors().skip(1).take(PACKAGE_DEPTH).try_for_each(std::fs::remove_dir);
        }
    }

    /// Replaces a package's link with its directory. Copies if the rename fails, as `providers` may be another volume.
    pub fn move_in(&self, id: &PackageId, package: &Path) -> io::Result<()> {
        let link: PathBuf = self.path_of(id);
        let beside = tempfile::Builder::new().prefix(MOVE_PREFIX).tempdir_in(link.parent().unwrap_or(&link))?;
        let moved: PathBuf = beside.path().join("package");
        if std::fs::rename(package, &moved).is_err() {
            for entry in WalkDir::new(package) {
                let entry: DirEntry = entry?;
                let copy: PathBuf = moved.join(entry.path().strip_prefix(package).map_err(io::Error::other)?);
                if entry.file_type().is_dir() {
                    std::fs::create_dir_all(copy)?
                } else {
                    _ = std::fs::copy(entry.path(), copy)?
                }
            }
        }
        std::fs::remove_file(&link)?;
        std::fs::rename(moved, link)
    }

    /// Deletes the temporary names that a killed wrapper has left among the providers.
    pub fn sweep(&self) {
        for entry in entries_in(&self.providers()) {
            let name = entry.file_name().to_string_lossy();
            if name.starts_with(sys::files::LINK_PREFIX) || name.starts_with(MOVE_PREFIX) {
                let _ = std::fs::remove_dir_all(entry.path());
            }
        }
    }

    /// Where `init` records its `-plugin-dir`. Later commands look there for plugins.
    pub fn plugin_path(&self) -> PathBuf {
        self.data.join("plugin_path")
    }
}
