//! The plain directory that a mount hides, and the packages in it, which are called the *originals*.
//!
//! The supervisor opens that directory before it mounts. The descriptor still leads there, and is part of the handover.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use walkdir::WalkDir;

use super::handover::offers::{self, SUPERVISOR};
use super::{MountPoint, State};
use crate::package::{Origin, PACKAGE_DEPTH};
use crate::store::import::{self, Source};
use crate::store::{Generation, Store};
use crate::text::progress::Progress;
use crate::{sys, text};

const TRASH: &str = ".providerfs-trash";

pub struct Underneath {
    directory: File,
    point: MountPoint,
}

pub struct Original {
    pub source: Source,
    /// In bytes, without following symlinks.
    pub size: u64,
}

/// The total size of the files at and under `path`, without following symlinks.
pub fn size_of(path: &Path) -> u64 {
    let entries = WalkDir::new(path).follow_root_links(false).into_iter().flatten();
    entries.filter(|entry| entry.file_type().is_file()).flat_map(|entry| entry.metadata()).map(|file| file.len()).sum()
}

impl Underneath {
    pub fn open(point: &MountPoint) -> Result<Self> {
        match point.state()? {
            State::Serving(_) => {}
            state => return Err(anyhow!(point.problem(&state).unwrap_or_default())),
        }
        let handover =
            point.entry()?.and_then(|entry| offers::take(&entry.source, point.path(), &entry.device, SUPERVISOR));
        let directory: File = handover.transpose()?.and_then(|handover| handover.underneath).with_context(|| {
            let word: String = text::shell_path(point.path());
            format!(
                "the directory under {point} is out of reach; run this as the user who mounted it and in the same container, \
                 or run `providerfs unmount {word}` and mount again first"
            )
        })?;
        Ok(Self { directory, point: point.clone() })
    }

    /// A `/proc/self/fd` path to the hidden directory. Do not canonicalize it: the result would lead into the mount.
    pub fn path(&self) -> PathBuf {
        sys::daemon::short_path(&self.directory, "")
    }

    /// Replaces [`Self::path`] with the mount point in an error's message.
    pub fn explain(&self, error: impl Into<anyhow::Error>) -> anyhow::Error {
        anyhow!(format!("{:#}", error.into()).replace(&*self.path().to_string_lossy(), &format!("{}/", self.point)))
    }

    pub fn originals(&self) -> Result<Vec<Original>> {
        let sources: Vec<Source> = import::scan_cache(&self.path()).map_err(|error| self.explain(error))?;
        let originals = sources.into_iter().map(|source| Original { size: size_of(&source.path), source });
        Ok(originals.filter(|original| original.size > 0).collect())
    }

    /// Deletes an original if the store has an intact copy with the same contents. Otherwise returns why it was kept.
    pub fn free(
        &self,
        store: &Store,
        generation: &Arc<Generation>,
        source: &Source,
        progress: &dyn Progress,
    ) -> Result<Option<&'static str>> {
        let Some(stored) = generation.packages.get(&source.id) else { return Ok(Some("the store does not have it")) };
        let found = import::unpack(source, Origin::new("import", ""), None, progress);
        if !found.is_ok_and(|found| found.package.h1 == stored.h1) {
            return Ok(Some("the store has other contents"));
        }
        if !store.is_sound(stored) {
            return Ok(Some("the store's copy is damaged"));
        }
        // Rename first, so that a kill cannot leave part of a package for the next mount to adopt.
        let trash: PathBuf = self.path().join(TRASH);
        let delete = || -> std::io::Result<()> {
            let _left_by_a_kill = std::fs::remove_dir_all(&trash);
            std::fs::create_dir(&trash)?;
            std::fs::rename(&source.path, trash.join("package"))?;
            std::fs::remove_dir_all(&trash)
        };
        delete().with_context(|| format!("cannot delete the original of {}; check its permissions", source.id))?;
        let parents =
            source.path.ancestors().skip(1).take(source.id.path().matches('/').count().min(PACKAGE_DEPTH - 1));
        let _still_in_use = parents.take_while(|parent| *parent != self.path()).try_for_each(std::fs::remove_dir);
        Ok(None)
    }
}
