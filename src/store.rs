//! The store on disk. This module alone knows the format, which `docs/store-format.md` describes.
//!
//! Readers take no lock: a generation is immutable, and `current` names it only once it is durable.
//! Writers hold [`Store::lock`] for the swap alone, never while bytes arrive.

mod adoptions;
mod blocking;
mod claims;
mod collect;
mod copies;
mod error;
pub mod export;
mod generation;
pub mod git_mirrors;
mod hashes;
mod history;
mod identity;
pub mod import;
mod judge;
mod leases;
#[cfg(target_os = "linux")]
mod live;
mod notes;
mod pins;
mod publish;
mod replacement;
mod reserve;
pub mod runs;
pub mod savings;
mod staging;
mod usage;
mod verify;

use std::collections::HashMap;
use std::fs::{DirBuilder, File, OpenOptions, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::package::Package;
use crate::package::blocks::Rules;
use crate::package::digest::Digest;
use crate::package::executable::Target;
use crate::sys;
use crate::terraform::address::Platform;

pub use adoptions::{Adoptions, CutInstalls};
pub use claims::{Attempt, Claim, Heartbeat, StoreClaim, wait_for};
pub use collect::{Collection, Limits};
pub use copies::Check;
use error::Context;
pub use error::StoreError;
pub use generation::{Cause, Generation, Manifest};
pub use judge::{Existing, Outcome};
pub use leases::{Lease, Leases};
#[cfg(target_os = "linux")]
pub use live::{Socket, Sockets};
pub use publish::Candidate;
use replacement::replace_file;
pub use staging::{BlobWriter, Salvage, Spooled, StagedBlob, Staging};
pub use usage::{Usage, User};
pub use verify::Verdict;

const FORMAT: u32 = 1;
const FORMAT_PREFIX: &str = "providerfs store format ";
const DIRECTORIES: [&str; 7] = ["adopted", "blobs", "generations", "logs", "mounts", "staging", "used"];
const LOCK_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Clone, Debug)]
pub struct Store {
    root: PathBuf,
    owner: u32,
    outside_rules: Arc<Mutex<Rules>>,
}

/// Proof that the caller is the only writer.
struct StoreLock {
    _file: File,
}

impl Store {
    /// Opens the store, creating it if there is none.
    pub fn open(path: &Path) -> Result<Self, StoreError> {
        let root: PathBuf = sys::files::resolve(path).context("resolve", path)?;
        let format: PathBuf = root.join("format");
        if !format.try_exists().context("read", &format)? {
            Self { root: root.clone(), owner: sys::user::uid(), outside_rules: Arc::default() }.create()?;
        }
        let text: String = std::fs::read_to_string(&format).context("read", &format)?;
        match text.strip_prefix(FORMAT_PREFIX).and_then(|number| number.trim().parse::<u32>().ok()) {
            Some(FORMAT) => {
                let store: Self = Self {
                    owner: format.metadata().context("read", &format)?.uid(),
                    root,
                    outside_rules: Arc::default(),
                };
                store.restore_empty_names();
                Ok(store)
            }
            Some(found) if found > FORMAT => Err(StoreError::NewerFormat { root, found, supported: FORMAT }),
            _ => Err(StoreError::Damaged { path: format, cause: "it names no format".to_owned() }),
        }
    }

    /// Like [`Self::open`], but `None` if that fails or the store is another user's.
    pub fn open_own(path: &Path) -> Option<Self> {
        Self::open(path).ok().filter(|store| store.require_owner().is_ok())
    }

    /// Recreates the empty directories and `leases`, which some CI caches drop. A failure shows when one is needed.
    fn restore_empty_names(&self) {
        for path in DIRECTORIES.map(|name| self.root.join(name)) {
            if !path.exists() && self.require_owner().is_ok() {
                let _ = make_private_directory(&path);
            }
        }
        let leases: PathBuf = self.root.join("leases");
        if !leases.exists() && self.require_owner().is_ok() {
            let _ = private_file().open(leases);
        }
    }

    /// Creates the store. This is safe to race and to interrupt, because `format` is written last.
    fn create(&self) -> Result<(), StoreError> {
        if let Some(parent) = self.root.parent() {
            std::fs::create_dir_all(parent).context("create", parent)?;
        }
        make_private_directory(&self.root)?;
        for entry in std::fs::read_dir(&self.root).context("list", &self.root)? {
            let name: String = entry.context("list", &self.root)?.file_name().to_string_lossy().into_owned();
            let ours: [&str; 7] = ["lock", "leases", "current", "current.new", "format", "format.new", "lost+found"];
            if !ours.contains(&name.as_str()) && !DIRECTORIES.contains(&name.as_str()) {
                return Err(StoreError::NotAStore { root: self.root.clone(), entry: name });
            }
        }
        // This may fail, since the root of a volume can belong to someone else. What is inside is private anyway.
        let _ = std::fs::set_permissions(&self.root, Permissions::from_mode(0o700));
        let lock: StoreLock = self.lock()?;
        if self.root.join("format").exists() {
            return Ok(());
        }
        for name in DIRECTORIES {
            make_private_directory(&self.root.join(name))?;
        }
        let leases: PathBuf = self.root.join("leases");
        private_file().open(&leases).context("create", &leases)?;
        if !self.root.join("current").exists() {
            replace_file(&lock, &self.root.join("current"), b"0\n")?;
        }
        replace_file(&lock, &self.root.join("format"), format!("{FORMAT_PREFIX}{FORMAT}\n").as_bytes())?;
        // Ignore a failure: a parent that cannot be read cannot be synced, and was not created here.
        let _ = self.root.parent().map(sys::files::sync_directory);
        Ok(())
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Fails unless this user owns the store. The owner's mounts could not read files written by another, even root.
    pub fn require_owner(&self) -> Result<(), StoreError> {
        let uid: u32 = sys::user::uid();
        if uid == self.owner {
            Ok(())
        } else {
            Err(StoreError::NotOwner { root: self.root.clone(), owner: self.owner, uid })
        }
    }

    fn lock(&self) -> Result<StoreLock, StoreError> {
        self.require_owner()?;
        let path: PathBuf = self.root.join("lock");
        let file: File = private_file().open(&path).context("open", &path)?;
        let announce = || tracing::info!("waiting for another providerfs process to unlock {}", path.display());
        match sys::files::lock_within(&file, LOCK_TIMEOUT, announce) {
            Err(error) if error.kind() == io::ErrorKind::TimedOut => Err(StoreError::Locked { path }),
            outcome => outcome.context("lock", &path).map(|()| StoreLock { _file: file }),
        }
    }

    /// The size of each blob on the disk.
    fn blobs(&self) -> Result<HashMap<Digest, u64>, StoreError> {
        let path: PathBuf = self.root.join("blobs");
        let entries = std::fs::read_dir(&path).context("list", &path)?.flatten();
        Ok(entries
            .filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.metadata().ok()?.len())))
            .collect())
    }

    /// The bytes of all blobs, those of earlier generations too, of the shared copies and of the git mirrors.
    pub fn size(&self) -> Result<u64, StoreError> {
        let mirrors: u64 = self.git_mirrors().iter().map(git_mirrors::GitMirror::size).sum();
        Ok(self.blobs()?.values().chain(self.copies().values()).sum::<u64>() + mirrors)
    }

    /// Returns a warning if the package's executable was not built for the platform that it is filed under.
    pub fn misfit(&self, package: &Package) -> Option<String> {
        let file = package.executable().ok()?;
        let platform: Platform = package.id.platform().map_or_else(|| Ok(Platform::native()), str::parse).ok()?;
        let target: Target = Target::of_file(&self.open_blob(file.blob, file.size).ok()?)?;
        (!target.suits(&platform.os, &platform.arch)).then(|| {
            format!(
                "{} is built for {target}, not {platform}, which ends in \"exec format error\" or \"timeout while waiting for \
                 plugin to start\"; run `providerfs remove {}`, and get the right build",
                package.id,
                crate::text::shell_word(&package.id.selector())
            )
        })
    }

    fn write_json(&self, lock: &StoreLock, name: &str, value: &impl Serialize) -> Result<(), StoreError> {
        let path: PathBuf = self.root.join(name);
        let bytes: Vec<u8> = serde_json::to_vec(value).map_err(io::Error::from).context("write", &path)?;
        self.with_reserve(lock, || replace_file(lock, &path, &bytes))
    }

    fn blob_path(&self, blob: Digest) -> PathBuf {
        self.root.join(format!("blobs/{blob}"))
    }

    pub fn open_blob(&self, blob: Digest, size: u64) -> Result<File, StoreError> {
        let path: PathBuf = self.blob_path(blob);
        let file: File = File::open(&path).context("open", &path)?;
        let found: u64 = file.metadata().context("read", &path)?.len();
        if found != size {
            return Err(StoreError::Damaged { path, cause: format!("it has {found} bytes instead of {size}") });
        }
        Ok(file)
    }

    /// Opens some regular file on the store's filesystem, for probing what the kernel can do with one.
    pub fn sample_file(&self) -> io::Result<File> {
        File::open(self.root.join("format"))
    }

    /// Does nothing, because only Linux has mounts to notify.
    #[cfg(not(target_os = "linux"))]
    pub fn notify_mounts(&self) {}

    /// Where the mount at this point logs when it runs in the background.
    pub fn log_path(root: &Path, mountpoint: &Path) -> PathBuf {
        root.join(format!("logs/{}.log", mount_key(mountpoint)))
    }
}

/// Returns a file name that is unique to the mount point, and that people can recognise.
fn mount_key(mountpoint: &Path) -> String {
    let name = mountpoint.file_name().unwrap_or_default().to_string_lossy();
    let name: String = name.chars().filter(|c| c.is_ascii_alphanumeric() || *c == '-').take(40).collect();
    format!("{}-{:016x}", name.trim_start_matches('-'), Digest::of(mountpoint.as_os_str().as_encoded_bytes()).prefix())
}

/// Reads one of the store's optional JSON files. A missing file gives the default.
fn read_json<T: DeserializeOwned + Default>(path: PathBuf) -> Result<T, StoreError> {
    match std::fs::read(&path).context("read", &path) {
        Err(error) if error.is_not_found() => Ok(T::default()),
        bytes => {
            serde_json::from_slice(&bytes?).map_err(|error| StoreError::Damaged { path, cause: error.to_string() })
        }
    }
}

fn private_file() -> OpenOptions {
    let mut options: OpenOptions = OpenOptions::new();
    options.read(true).write(true).create(true).truncate(false).mode(0o600);
    options
}

fn make_private_directory(path: &Path) -> Result<(), StoreError> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).context("create", path)
}
