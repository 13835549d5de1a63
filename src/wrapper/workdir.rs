//! What the wrapper does in a project's data directory, which is usually `.terraform`.

use std::fs::File;
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use walkdir::{DirEntry, WalkDir};

use crate::import::{self, Form, Source};
use crate::package::{Origin, PACKAGE_DEPTH, PackageId};
use crate::progress::Silent;
use crate::sys::files::LINK_PREFIX;
use crate::{config, sys};

const PRIVATE_NAME: &str = ".providerfs-init";
const MOVE_PREFIX: &str = ".package-";

/// The other `init` may be waiting at a prompt.
const LONGEST_TURN: Duration = Duration::from_secs(60);

pub fn data_directory(project: &Path) -> PathBuf {
    project.join(config::path_variable("TF_DATA_DIR").unwrap_or(".terraform".into()))
}

/// Wrappers in one project take turns, because each changes the lock file and clears the private cache.
pub fn take_turn(project: &Path) -> Result<File> {
    let file: File = File::open(project).with_context(|| format!("cannot open {}", project.display()))?;
    let announce = || tracing::info!("waiting for another init in this directory");
    let outcome: io::Result<()> = sys::files::lock_within(&file, LONGEST_TURN, announce);
    // Some network filesystems cannot lock a directory, and the client does without too.
    ensure!(!outcome.is_err_and(|error| error.kind() == io::ErrorKind::TimedOut), "another init is running here");
    Ok(file)
}

/// What is at the depth of packages.
fn packages_in(cache: &Path) -> impl Iterator<Item = walkdir::Result<DirEntry>> + use<> {
    WalkDir::new(cache).min_depth(PACKAGE_DEPTH).max_depth(PACKAGE_DEPTH).into_iter()
}

pub struct Workdir {
    /// Without symlinks, as in the links that the client makes.
    data: PathBuf,
    existed: bool,
    /// The private cache is inside the data directory, so that links into it work even if the wrapper is
    /// killed before it has [tidied](Self::tidy). Tidying deletes it, so its name is one that nobody would
    /// choose for a store.
    private: PathBuf,
}

impl Workdir {
    pub fn of(project: &Path) -> io::Result<Self> {
        let data: PathBuf = sys::files::resolve(&data_directory(project))?;
        Ok(Self { existed: data.exists(), private: data.join(PRIVATE_NAME), data })
    }

    /// Has the private cache in another directory, for a project that must stay empty.
    pub fn with_private_cache_in(self, directory: &Path) -> io::Result<Self> {
        Ok(Self { private: directory.canonicalize()?.join(PRIVATE_NAME), ..self })
    }

    fn installed(&self, package: impl AsRef<Path>) -> PathBuf {
        self.data.join("providers").join(package)
    }

    pub fn has(&self, id: &PackageId) -> bool {
        self.installed(id.path()).exists()
    }

    /// Where the links among the installed providers lead.
    pub fn link_targets(&self) -> Vec<PathBuf> {
        packages_in(&self.installed("")).flatten().filter_map(|entry| entry.path().read_link().ok()).collect()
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

    /// Points a link that leads into the private cache at another cache, in one step.
    pub fn redirect(&self, id: &PackageId, cache: &Path) -> io::Result<()> {
        let link: PathBuf = self.installed(id.path());
        if link.read_link().is_ok_and(|target| target == self.private.join(id.path())) {
            sys::files::set_link(&link, &cache.join(id.path()))?;
        }
        Ok(())
    }

    /// Removes a link, but never a directory of files, and then the directories that held only that link.
    pub fn unlink(&self, id: &PackageId) {
        let link: PathBuf = self.installed(id.path());
        if std::fs::remove_file(&link).is_ok() {
            let _still_in_use = link.ancestors().skip(1).take(PACKAGE_DEPTH).try_for_each(std::fs::remove_dir);
        }
    }

    /// Makes a directory that holds links to these packages, each in its cache, and nothing else.
    pub fn make_private_cache<'a>(
        &self,
        packages: impl IntoIterator<Item = (&'a PackageId, &'a Path)>,
    ) -> io::Result<PathBuf> {
        let private: &Path = &self.private;
        std::fs::create_dir_all(private)?;
        for (id, cache) in packages {
            sys::files::set_link(&private.join(id.path()), &cache.join(id.path()))?;
        }
        Ok(private.to_owned())
    }

    /// The packages that the client has unzipped into the private cache.
    pub fn private_installs(&self) -> Vec<Source> {
        let private: &Path = &self.private;
        let source = |entry: DirEntry| {
            let id: PackageId = entry.path().strip_prefix(private).ok()?.to_str()?.parse().ok()?;
            entry.file_type().is_dir().then(|| Source { id, path: entry.into_path(), form: Form::Unpacked })
        };
        packages_in(private).flatten().filter_map(source).collect()
    }

    /// What `init -plugin-dir` has last recorded. Later commands look there for plugins.
    fn plugin_path(&self) -> PathBuf {
        self.data.join("plugin_path")
    }

    pub fn has_plugin_path(&self) -> bool {
        self.plugin_path().exists()
    }

    /// Takes the private cache away again. Each link into it is replaced by what it led to: a link to the
    /// mount or to a shared copy, or a package that the client installed by itself.
    pub fn tidy(&self) -> io::Result<()> {
        let private: &Path = &self.private;
        if private.exists() {
            let recorded = std::fs::read(self.plugin_path()).unwrap_or_default();
            if serde_json::from_slice::<Vec<PathBuf>>(&recorded).is_ok_and(|paths| paths == [private]) {
                std::fs::remove_file(self.plugin_path())?;
            }
            for entry in packages_in(private).collect::<Result<Vec<_>, _>>()? {
                let link: PathBuf = self.installed(entry.path().strip_prefix(private).map_err(io::Error::other)?);
                if link.read_link().is_ok_and(|target| target == entry.path()) {
                    match entry.path().read_link() {
                        Ok(target) => sys::files::set_link(&link, &target)?,
                        Err(_) => move_over_link(entry.path(), &link)?,
                    }
                }
            }
            for entry in packages_in(&self.installed("")).flatten() {
                let name = entry.file_name().to_string_lossy();
                let is_left_by_a_kill: bool = name.starts_with(LINK_PREFIX) || name.starts_with(MOVE_PREFIX);
                if is_left_by_a_kill {
                    std::fs::remove_dir_all(entry.path())?;
                }
            }
            std::fs::remove_dir_all(private)?;
        }
        if !self.existed {
            let _still_in_use = std::fs::remove_dir(&self.data);
        }
        Ok(())
    }

    pub fn tidy_or_warn(&self) {
        if let Err(error) = self.tidy() {
            tracing::warn!("cannot tidy {}: {error}; the next init tries again", self.data.display());
        }
    }
}

/// Puts a package's directory in place of a link. `providers` may be a volume of its own.
fn move_over_link(package: &Path, link: &Path) -> io::Result<()> {
    let beside = tempfile::Builder::new().prefix(MOVE_PREFIX).tempdir_in(link.parent().unwrap_or(link))?;
    let moved: PathBuf = beside.path().join("package");
    if std::fs::rename(package, &moved).is_err() {
        for entry in WalkDir::new(package) {
            let entry: DirEntry = entry?;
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
