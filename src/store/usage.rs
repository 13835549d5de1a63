//! When each package was last used, and by whom.
//!
//! A package's record is one file in `used`. Its mtime is the last use, so a use can be noted even on a full disk.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Context, Generation, Store, StoreError, private_file};
use crate::package::digest::Digest;
use crate::package::{Package, PackageId};
use crate::sys;

const MAX_USERS: usize = 128;
const MAX_DIRECTORY: usize = 1024;
/// How long a package's users are remembered after it has left the store.
const KEPT_FOR: Duration = Duration::from_secs(30 * 24 * 3600);
/// An mtime before this, 2001, means never used. The epoch would not do: a zip cannot keep a time before 1980.
const NEVER: Duration = Duration::from_secs(978_307_200);
/// How long to wait for a record's lock. A process that holds it for longer is assumed to be stopped.
const TIMEOUT: Duration = Duration::from_millis(200);

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct User {
    pub uid: u32,
    /// The client's working directory, as the client sees it. `None` if that could not be read.
    pub directory: Option<String>,
}

impl User {
    pub fn new(uid: u32, directory: Option<&Path>) -> Self {
        let directory = directory.map(|path| path.to_string_lossy().chars().take(MAX_DIRECTORY).collect());
        Self { uid, directory }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Usage {
    pub package: PackageId,
    /// Each user with the time of its last use, the latest first.
    pub users: Vec<(Timestamp, User)>,
}

/// Locks and reads a usage record, and leaves it locked. Returns `None` if the record is empty or is not valid.
fn read_usage(mut file: &File) -> io::Result<Option<Usage>> {
    let mut bytes: Vec<u8> = Vec::new();
    sys::files::lock_within(file, TIMEOUT, || {})?;
    file.read_to_end(&mut bytes)?;
    Ok(serde_json::from_slice(&bytes).ok())
}

fn add_user(file: &File, id: &PackageId, user: &User) -> io::Result<()> {
    let mut users: Vec<(Timestamp, User)> = read_usage(file)?.map(|usage| usage.users).unwrap_or_default();
    users.retain(|(_, other)| other != user);
    users.truncate(MAX_USERS - 1);
    users.insert(0, (Timestamp::now(), user.clone()));
    let bytes: Vec<u8> = serde_json::to_vec(&Usage { package: id.clone(), users })?;
    file.write_all_at(&bytes, 0)?;
    file.set_len(bytes.len() as u64)
}

impl Store {
    pub(super) fn use_path(&self, id: &PackageId) -> PathBuf {
        self.root.join(format!("used/{}", Digest::of(id.path().as_bytes())))
    }

    pub fn record_use(&self, id: &PackageId, user: Option<&User>) -> Result<(), StoreError> {
        let path: PathBuf = self.use_path(id);
        let file: File = private_file().open(&path).context("update", &path)?;
        file.set_modified(SystemTime::now()).context("update", &path)?;
        user.map_or(Ok(()), |user| add_user(&file, id, user)).context("update", &path)
    }

    /// When a client last opened or ran a file of the package through a mount, or the wrapper used its copy.
    pub fn last_use(&self, package: &Package) -> Option<Timestamp> {
        let time: SystemTime = self.use_path(&package.id).metadata().ok()?.modified().ok()?;
        Timestamp::try_from(time).ok().filter(|_| time > SystemTime::UNIX_EPOCH + NEVER)
    }

    /// Returns the providers that `uid` [trusts](crate::package::Origin::is_trusted_by), the last used or added first.
    pub fn recent_providers(&self, generation: &Generation, uid: u32) -> Vec<PackageId> {
        let is_listed =
            |package: &Package| package.id.is_provider() && package.origin.is_trusted_by(uid, package.zh.is_some());
        let mut packages: Vec<&Package> =
            generation.packages.values().map(Arc::as_ref).filter(|one| is_listed(one)).collect();
        packages.sort_by_cached_key(|package| Reverse(self.last_use(package).max(Some(package.added))));
        packages.into_iter().map(|package| package.id.clone()).collect()
    }

    fn use_records(&self) -> Result<impl Iterator<Item = PathBuf>, StoreError> {
        let path: PathBuf = self.root.join("used");
        Ok(std::fs::read_dir(&path).context("list", &path)?.flatten().map(|entry| entry.path()))
    }

    /// The users of the packages that `is_wanted` picks, also of those that have lately left the store.
    pub fn usage(&self, is_wanted: impl Fn(&PackageId) -> bool) -> Result<Vec<Usage>, StoreError> {
        let all = self.use_records()?.filter_map(|path| read_usage(&File::open(path).ok()?).ok()?);
        Ok(all.filter(|usage| is_wanted(&usage.package)).collect())
    }

    /// Deletes the records of packages that are not in `generation`, unless they name users within `KEPT_FOR`.
    pub(super) fn forget_old_use(&self, generation: &Generation) -> Result<(), StoreError> {
        let current: HashSet<PathBuf> = generation.packages.keys().map(|id| self.use_path(id)).collect();
        for path in self.use_records()?.filter(|path| !current.contains(path)) {
            let age = path.metadata().ok().filter(|file| file.len() > 0).and_then(|file| file.modified().ok());
            if age.is_none_or(|used| used.elapsed().is_ok_and(|age| age > KEPT_FOR)) {
                std::fs::remove_file(&path).context("delete", &path)?;
            }
        }
        Ok(())
    }
}
