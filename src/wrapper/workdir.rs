//! What the wrapper does in a project's data directory, which is usually `.terraform`.

use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use crate::import::{self, Form, Source};
use crate::package::{Origin, PackageId};
use crate::progress::Silent;
use crate::sys;

/// A cache or an unpacked mirror has each package at this depth.
const PACKAGE_DEPTH: usize = 5;

pub struct Workdir {
    /// Without symlinks, as in the links that the client makes.
    data: PathBuf,
    existed: bool,
}

impl Workdir {
    pub fn new(data_directory: &Path) -> io::Result<Self> {
        let data: PathBuf = sys::files::resolve(data_directory)?;
        Ok(Self { existed: data.exists(), data })
    }

    fn installed(&self, package: impl AsRef<Path>) -> PathBuf {
        self.data.join("providers").join(package)
    }

    pub fn has(&self, id: &PackageId) -> bool {
        self.installed(id.path()).exists()
    }

    /// Hashes the copy that the working directory has, if it has one.
    pub fn installed_h1(&self, id: &PackageId) -> Option<String> {
        let source =
            Source { id: id.clone(), path: self.installed(id.path()).canonicalize().ok()?, form: Form::Unpacked };
        let candidate = import::unpack(&source, Origin::new("import", ""), None, &Silent).ok()?;
        Some(candidate.package.h1.clone())
    }

    /// Makes the link that the client would make. Anything that is there must be a dangling link.
    pub fn link(&self, id: &PackageId, cache: &Path) -> io::Result<()> {
        self.unlink(id);
        make_link(&self.installed(id.path()), &cache.join(id.path()))
    }

    /// Removes a link, but never a directory of files, and then the directories that held only that link.
    pub fn unlink(&self, id: &PackageId) {
        let link: PathBuf = self.installed(id.path());
        if std::fs::remove_file(&link).is_ok() {
            let _still_in_use = link.ancestors().skip(1).take(PACKAGE_DEPTH).try_for_each(std::fs::remove_dir);
        }
    }

    /// The private cache is inside the data directory, so that links into it work even if the wrapper is
    /// killed before it has [tidied](Self::tidy). Tidying deletes it, so its name is one that nobody would
    /// choose for a store.
    fn private_cache(&self) -> PathBuf {
        self.data.join(".providerfs-init")
    }

    /// Makes a directory that holds links to these packages and nothing else.
    pub fn make_private_cache<'a>(
        &self,
        ids: impl Iterator<Item = &'a PackageId>,
        cache: &Path,
    ) -> io::Result<PathBuf> {
        let private: PathBuf = self.private_cache();
        std::fs::create_dir_all(&private)?;
        for id in ids {
            make_link(&private.join(id.path()), &cache.join(id.path()))?;
        }
        Ok(private)
    }

    /// What `init -plugin-dir` has last recorded. Later commands look there for plugins.
    fn plugin_path(&self) -> PathBuf {
        self.data.join("plugin_path")
    }

    pub fn has_plugin_path(&self) -> bool {
        self.plugin_path().exists()
    }

    /// Takes the private cache away again. Each link into it is replaced by what it led to: a link to the
    /// mount, or a package that the client installed by itself.
    pub fn tidy(&self) -> io::Result<()> {
        let private: PathBuf = self.private_cache();
        if private.exists() {
            let recorded = std::fs::read(self.plugin_path()).unwrap_or_default();
            if serde_json::from_slice::<Vec<PathBuf>>(&recorded).is_ok_and(|paths| paths == [private.as_path()]) {
                std::fs::remove_file(self.plugin_path())?;
            }
            let walk = walkdir::WalkDir::new(&private).min_depth(PACKAGE_DEPTH).max_depth(PACKAGE_DEPTH);
            for entry in walk.into_iter().collect::<Result<Vec<_>, _>>()? {
                let link: PathBuf = self.installed(entry.path().strip_prefix(&private).map_err(io::Error::other)?);
                if link.read_link().is_ok_and(|target| target == entry.path()) {
                    match entry.path().read_link() {
                        Ok(target) => sys::files::set_link(&link, &target)?,
                        Err(_) => move_over_link(entry.path(), &link)?,
                    }
                }
            }
            std::fs::remove_dir_all(&private)?;
        }
        if !self.existed {
            let _still_in_use = std::fs::remove_dir(&self.data);
        }
        Ok(())
    }
}

/// Puts a package's directory in place of a link. `providers` may be a volume of its own.
fn move_over_link(package: &Path, link: &Path) -> io::Result<()> {
    let beside = tempfile::Builder::new().prefix(".package-").tempdir_in(link.parent().unwrap_or(link))?;
    let moved: PathBuf = beside.path().join("package");
    if std::fs::rename(package, &moved).is_err() {
        for entry in walkdir::WalkDir::new(package) {
            let entry: walkdir::DirEntry = entry?;
            let copy: PathBuf = moved.join(entry.path().strip_prefix(package).map_err(io::Error::other)?);
            if entry.file_type().is_dir() {
                std::fs::create_dir_all(copy)?;
            } else {
                std::fs::copy(entry.path(), copy)?;
            }
        }
    }
    std::fs::remove_file(link)?;
    std::fs::rename(moved, link)
}

fn make_link(link: &Path, target: &Path) -> io::Result<()> {
    std::fs::create_dir_all(link.parent().unwrap_or(link))?;
    symlink(target, link)
}
