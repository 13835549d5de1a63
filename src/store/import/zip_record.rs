//! A file in an export that describes the zip that a package came from. With it, the store that imports the package can
//! serve lock files that know the package only by its `zh:`.
//!
//! The zip is gone, so nothing can check the record, and a forged one could pass any package off as a locked one. So it
//! is trusted only in an explicit `import` by the store's owner, and only if that user or root owns the file.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::package::{Package, Rank, digest};
use crate::sys;

const MAX_SIZE: u64 = 64 << 10;

#[derive(Serialize, Deserialize)]
pub struct ZipRecord {
    h1: String,
    zh: String,
    zip_h1: Option<String>,
    zip_size: Option<u64>,
    checksums: Vec<String>,
    signing_key: Option<String>,
    rank: Rank,
}

impl ZipRecord {
    /// Returns the record's path, which is beside the package's directory, where the clients ignore it.
    pub fn path(package: &Path) -> PathBuf {
        package.with_added_extension("providerfs-zip")
    }

    /// Returns the record for a package, or `None` if the package has no `zh:`.
    pub fn of(package: &Package, rank: Rank) -> Option<Self> {
        let Package { h1, zh, zip_h1, zip_size, checksums, origin, .. } = package.clone();
        Some(Self { h1, zh: zh?, zip_h1, zip_size, checksums, signing_key: origin.signing_key, rank })
    }

    /// Adds the record that lies beside this directory, if there is one, to the package that was read from it.
    pub(super) fn apply(directory: &Path, package: &mut Package) {
        let path: PathBuf = Self::path(directory);
        match Self::read(&path, package) {
            Ok(Self { zh, zip_h1, zip_size, checksums, signing_key, rank, .. }) => {
                (package.zh, package.zip_h1, package.zip_size, package.checksums) =
                    (Some(zh), zip_h1, zip_size, checksums);
                (package.origin.signing_key, package.origin.rank) = (signing_key, Some(rank.max(Rank::Imported)));
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => {
                tracing::warn!("{} is imported without its zh:, because {}: {error}", package.id, path.display())
            }
        }
    }

    fn read(path: &Path, package: &Package) -> io::Result<Self> {
        let file: File = File::open(path)?;
        let (found, uid): (Metadata, u32) = (file.metadata()?, sys::user::uid());
        if ![0, uid].contains(&found.uid()) || found.mode() & 0o002 != 0 {
            return Err(io::Error::other(format!(
                "another user can write it; if you trust the export, run `chown -R {uid}` and `chmod -R o-w` on it, and \
                 import it again"
            )));
        }
        let is_sound = |record: &Self| {
            let mut hashes = record.checksums.iter().chain(&record.zip_h1).chain([&record.zh]);
            record.h1 == package.h1 && hashes.all(|hash| digest::is_hash(hash))
        };
        let record: Option<Self> = serde_json::from_reader(file.take(MAX_SIZE)).ok().filter(is_sound);
        record.ok_or_else(|| io::Error::other("it is damaged, or the package is; export it again"))
    }
}
