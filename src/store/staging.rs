//! Bytes on their way into the store, hashed as they arrive.
//!
//! Each process stages in a directory of its own, its *area*, and holds a `flock` on it, so that others can tell a dead
//! process's leftovers from a live one's work. A mount's area has a lease too, which outlasts its server.

mod area;
mod salvage;
mod spool;

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{Context, Lease, Leases, Store, StoreError};
use crate::package::FileEntry;
use crate::package::digest::Digest;
use area::Area;
use spool::Spool;

pub use salvage::Salvage;
pub use spool::{BlobWriter, Spooled, StagedBlob};

pub struct Staging {
    store: Store,
    leases: Option<Arc<Leases>>,
    /// The area exists only while something is staged, so that an idle mount needs no room on the disk.
    area: Mutex<Weak<Area>>,
    shared: Mutex<HashMap<String, Weak<Spool>>>,
}

impl Store {
    pub fn staging(&self) -> Staging {
        Staging { store: self.clone(), leases: None, area: Mutex::default(), shared: Mutex::default() }
    }

    /// Returns staging whose files are kept for as long as `leases` are, even if this process dies.
    pub fn leased_staging(&self, leases: Arc<Leases>) -> Staging {
        Staging { leases: Some(leases), ..self.staging() }
    }

    /// Deletes what dead processes left in staging.
    pub fn sweep_staging(&self) -> Result<(), StoreError> {
        self.clear_staging(false).map(drop)
    }

    /// Deletes the areas of dead processes, unless `dry_run` is set, and returns their size in bytes.
    pub(super) fn clear_staging(&self, dry_run: bool) -> Result<u64, StoreError> {
        self.require_owner()?;
        let staging: PathBuf = self.root.join("staging");
        let mut bytes: u64 = 0;
        for entry in std::fs::read_dir(&staging).context("list", &staging)?.flatten() {
            if let Ok(area) = File::open(entry.path())
                && area.try_lock().is_ok()
                && !self.leases()?.blob_is_held(area_key(&entry.path()))?
            {
                let found = walkdir::WalkDir::new(entry.path()).into_iter().flatten().flat_map(|one| one.metadata());
                bytes += found.filter(|one| one.is_file()).map(|file| file.len()).sum::<u64>();
                if !dry_run {
                    let _ = std::fs::remove_dir_all(entry.path());
                }
            }
        }
        Ok(bytes)
    }
}

/// Returns the digest under which an area is leased, as if it were a blob.
fn area_key(path: &Path) -> Digest {
    Digest::of(format!("staging/{}", path.file_name().unwrap_or_default().display()).as_bytes())
}

impl Staging {
    fn lease(&self, area: &Path) -> Option<Lease> {
        self.leases.as_ref()?.hold_blob(area_key(area)).ok()
    }

    fn area(&self) -> Result<Arc<Area>, StoreError> {
        let mut slot = self.area.lock();
        if let Some(area) = slot.upgrade().filter(|area| area.is_in_place()) {
            return Ok(area);
        }
        // Recreate `staging`, in case a cleaner of empty directories took it. This fails if the whole store has gone.
        let _ = std::fs::DirBuilder::new().mode(0o700).create(self.store.root.join("staging"));
        self.store.sweep_staging()?;
        let staging: PathBuf = self.store.root.join("staging");
        let mut area: Area = Area::create(&staging).context("stage in", &staging)?;
        area._lease = self.lease(&area.path);
        let area: Arc<Area> = Arc::new(area);
        *slot = Arc::downgrade(&area);
        Ok(area)
    }

    pub fn writer(&self) -> Result<BlobWriter, StoreError> {
        Ok(Spooled(Spool::create(self.area()?)?).writer_at(0))
    }

    pub(super) fn staged_directory(&self) -> Result<StagedDirectory, StoreError> {
        let area: Arc<Area> = self.area()?;
        Ok(StagedDirectory { path: area.new_path(), _area: area })
    }

    /// Returns a writer that shares one file with the other writers of `key`, for as long as their bytes agree.
    pub fn shared_writer(&self, key: &str) -> Result<BlobWriter, StoreError> {
        let area: Arc<Area> = self.area()?;
        let mut shared = self.shared.lock();
        let spool: Arc<Spool> =
            match shared.get(key).and_then(Weak::upgrade).filter(|spool| Arc::ptr_eq(&spool.area, &area)) {
                Some(spool) => spool,
                None => Spool::create(area)?,
            };
        if shared.len() == shared.capacity() {
            shared.retain(|_, spool| spool.strong_count() > 0);
        }
        shared.insert(key.to_owned(), Arc::downgrade(&spool));
        Ok(Spooled(spool).writer_at(0))
    }

    /// Like [`Self::shared_writer`], but with the first `length` bytes of a published file written already.
    pub fn shared_writer_after(&self, key: &str, file: &FileEntry, length: u64) -> Result<BlobWriter, StoreError> {
        let mut writer: BlobWriter = self.shared_writer(key)?;
        writer.copy(&self.store.blob_path(file.blob), length)?;
        Ok(writer)
    }
}

/// An unused path in staging at which to assemble a directory. Whatever is left there is deleted with the area.
pub(super) struct StagedDirectory {
    pub path: PathBuf,
    _area: Arc<Area>,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn contents(writer: &mut BlobWriter) -> (Vec<u8>, PathBuf) {
        let blob = writer.finish().unwrap();
        let bytes = std::fs::read(blob.path()).unwrap();
        assert_eq!(blob.digest, Digest::of(&bytes));
        (bytes, blob.path().to_owned())
    }

    #[test]
    fn writers_share_a_spool_only_while_they_agree() {
        let scratch = tempfile::tempdir().unwrap();
        let staging = Store::open(scratch.path()).unwrap().staging();
        let [mut a, mut b, mut other, mut shorter, mut longer] = [(); 5].map(|()| staging.shared_writer("k").unwrap());
        a.write(b"abc").unwrap();
        b.write(b"abcde").unwrap();
        other.write(b"ab").unwrap();
        other.write(b"cX").unwrap();
        shorter.write(b"ab").unwrap();
        a.write(b"def").unwrap();
        b.write(b"f").unwrap();
        let first = contents(&mut a);
        longer.write(b"abcdefg").unwrap();
        assert_eq!(first.0, b"abcdef");
        assert_eq!(contents(&mut b), first);
        assert_eq!(contents(&mut other).0, b"abcX");
        assert_eq!(contents(&mut shorter).0, b"ab");
        assert_eq!(contents(&mut longer).0, b"abcdefg");
        drop((a, b, other, shorter, longer));
        assert_eq!(std::fs::read_dir(scratch.path().join("staging")).unwrap().count(), 0);
    }

    #[test]
    fn a_writer_may_skip_what_another_has_written() {
        let scratch = tempfile::tempdir().unwrap();
        let staging = Store::open(scratch.path()).unwrap().staging();
        let [mut ahead, mut behind] = [(); 2].map(|()| staging.shared_writer("k").unwrap());
        ahead.write(b"abcdef").unwrap();
        behind.write(b"a").unwrap();
        assert!(behind.file_up_to(6).is_some() && behind.file_up_to(7).is_none());
        behind.seek(4);
        behind.write(b"X").unwrap();
        assert_eq!(contents(&mut behind).0, b"abcdX");
        assert_eq!(contents(&mut ahead).0, b"abcdef");
    }

    #[test]
    fn a_sweep_takes_dead_areas_only() {
        let scratch = tempfile::tempdir().unwrap();
        let store = Store::open(scratch.path()).unwrap();
        let mut live = store.staging().writer().unwrap();
        live.write(b"live").unwrap();
        let dead = scratch.path().join("staging/area-dead");
        std::fs::create_dir(&dead).unwrap();
        std::fs::write(dead.join("0"), "dead").unwrap();
        store.sweep_staging().unwrap();
        assert!(!dead.exists());
        assert_eq!(contents(&mut live).0, b"live");
    }
}
