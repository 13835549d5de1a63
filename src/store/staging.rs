//! Bytes on their way into the store, hashed as they arrive.
//!
//! Each process stages in a directory of its own and holds a `flock` on it, so that the next one can
//! tell a dead process's leftovers from a live one's work. A mount's directory has a lease too, which outlasts its server.
//!
//! Writers that expect the same bytes share one append-only *spool*. Whoever is ahead appends, the
//! others compare, and one that differs moves to a copy of its own. Fifteen first installs of one
//! provider thus take its space once, and none of them waits for another.

mod salvage;

use std::collections::HashMap;
use std::fs::{File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::identity::id_of;
use super::{Context, Lease, Leases, Store, StoreError, private_file};
use crate::digest::{Digest, Hasher};
use crate::package::FileEntry;
use crate::sys;

pub use salvage::Salvage;

/// So that the sync at the end has little left to wait for.
const WRITE_BACK_EVERY: u64 = 32 << 20;
const CHUNK: u64 = 256 << 10;

pub struct Staging {
    store: Store,
    leases: Option<Arc<Leases>>,
    /// Exists only while something is staged, so that an idle mount needs no room on the disk.
    area: Mutex<Weak<Area>>,
    shared: Mutex<HashMap<String, Weak<Spool>>>,
}

struct Area {
    path: PathBuf,
    lock: File,
    _lease: Option<Lease>,
    names: AtomicU64,
}

struct Spool {
    path: PathBuf,
    area: Arc<Area>,
    contents: Mutex<Contents>,
    synced: AtomicBool,
    /// Held across the sync, which may take seconds and must not stall the other writers.
    sync_failed: Mutex<bool>,
}

#[derive(Default)]
struct Contents {
    length: u64,
    hasher: Hasher,
    /// This is less than `length` only in a spool that an earlier server began.
    hashed: u64,
    /// Some writer has finished at this length, so it never grows again.
    sealed: bool,
}

impl Store {
    pub fn staging(&self) -> Staging {
        Staging { store: self.clone(), leases: None, area: Mutex::default(), shared: Mutex::default() }
    }

    /// What is staged here is kept for as long as those leases are, even if this process dies.
    pub fn leased_staging(&self, leases: Arc<Leases>) -> Staging {
        Staging { leases: Some(leases), ..self.staging() }
    }

    /// Deletes what dead processes left in staging.
    pub fn sweep_staging(&self) -> Result<(), StoreError> {
        self.clear_staging(false).map(drop)
    }

    /// The same, or only its sum, and returns the bytes.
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

/// An area is leased as if it were the blob with this hash.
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
        // A cleaner of empty directories may have taken it. If the whole store has gone, this fails too.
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
        Ok(BlobWriter { spool: Spool::create(self.area()?)?, file: None, length: 0 })
    }

    pub(super) fn draft(&self) -> Result<Draft, StoreError> {
        let area: Arc<Area> = self.area()?;
        Ok(Draft { path: area.new_path(), _area: area })
    }

    /// A writer that shares its space with the others of this `key` for as long as their bytes agree.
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
        Ok(BlobWriter { spool, file: None, length: 0 })
    }

    /// The same, with the first `length` bytes of a published file written already.
    pub fn shared_writer_after(&self, key: &str, file: &FileEntry, length: u64) -> Result<BlobWriter, StoreError> {
        let mut writer: BlobWriter = self.shared_writer(key)?;
        writer.copy(&self.store.blob_path(file.blob), length)?;
        Ok(writer)
    }
}

/// A free name at which to put a directory together. What is left there goes with its area.
pub(super) struct Draft {
    path: PathBuf,
    _area: Arc<Area>,
}

impl Draft {
    pub(super) fn path(&self) -> &Path {
        &self.path
    }
}

impl Area {
    fn create(staging: &Path) -> io::Result<Self> {
        loop {
            let path: PathBuf = tempfile::Builder::new().prefix("area-").tempdir_in(staging)?.keep();
            let lock: io::Result<File> = File::open(&path).and_then(|lock| lock.lock().map(|()| lock));
            // Until it was locked, a sweep could take it for a dead one.
            if path.try_exists()? {
                return Ok(Self { path, lock: lock?, _lease: None, names: AtomicU64::new(0) });
            }
        }
    }

    /// It is not once the store has been deleted, moved or restored.
    fn is_in_place(&self) -> bool {
        let (named, open) = (self.path.metadata().ok(), self.lock.metadata().ok());
        named.as_ref().map(id_of) == open.as_ref().map(id_of)
    }

    fn new_path(&self) -> PathBuf {
        self.path.join(self.names.fetch_add(1, Ordering::Relaxed).to_string())
    }
}

impl Drop for Area {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.path);
    }
}

impl Spool {
    fn new(path: PathBuf, area: Arc<Area>, contents: Contents) -> Arc<Self> {
        let (synced, sync_failed) = Default::default();
        Arc::new(Self { path, area, contents: Mutex::new(contents), synced, sync_failed })
    }

    fn create(area: Arc<Area>) -> Result<Arc<Self>, StoreError> {
        let path: PathBuf = area.new_path();
        private_file().open(&path).context("create", &path)?;
        Ok(Self::new(path, area, Contents::default()))
    }

    /// Adds `data` at `offset`, unless the spool has other bytes there or has ended before.
    fn accept(&self, file: &mut Option<File>, offset: u64, data: &[u8]) -> io::Result<bool> {
        let mut contents = self.contents.lock();
        if offset > contents.length {
            return Err(io::Error::other("it has lost some of its bytes"));
        }
        let file: &File = match file {
            Some(file) => file,
            None => file.insert(File::options().read(true).write(!contents.sealed).open(&self.path)?),
        };
        let overlap: usize =
            usize::try_from(contents.length.saturating_sub(offset)).map_or(data.len(), |n| n.min(data.len()));
        let (known, new) = data.split_at(overlap);
        let mut theirs: Vec<u8> = vec![0; overlap];
        file.read_exact_at(&mut theirs, offset)?;
        if theirs != known || (contents.sealed && !new.is_empty()) {
            return Ok(false);
        }
        // Part of a failed write may have landed, and the other writers go on from `length`.
        file.write_all_at(new, contents.length).inspect_err(|_| drop(file.set_len(contents.length)))?;
        if contents.hashed == contents.length {
            contents.hash(new);
        }
        let before: u64 = contents.length;
        contents.length += new.len() as u64;
        if before / WRITE_BACK_EVERY != contents.length / WRITE_BACK_EVERY {
            sys::start_write_back(file);
        }
        Ok(true)
    }

    /// Ends the spool if it has exactly this length.
    fn seal(&self, length: u64) -> io::Result<Option<Digest>> {
        let mut contents = self.contents.lock();
        if contents.length != length {
            return Ok(None);
        }
        if !contents.sealed {
            if self.path.metadata()?.len() != length {
                return Err(io::Error::other("a failed write left bytes behind"));
            }
            std::fs::set_permissions(&self.path, Permissions::from_mode(0o400))?;
            contents.sealed = true;
        }
        if contents.hashed < length {
            let (file, mut buffer): (File, Vec<u8>) = (File::open(&self.path)?, Vec::new());
            while contents.hashed < length {
                buffer.resize((length - contents.hashed).min(CHUNK) as usize, 0);
                file.read_exact_at(&mut buffer, contents.hashed)?;
                contents.hash(&buffer);
            }
        }
        Ok(Some(contents.hasher.digest()))
    }
}

impl Contents {
    fn hash(&mut self, bytes: &[u8]) {
        self.hasher.update(bytes);
        self.hashed += bytes.len() as u64;
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}

/// Keeps a spool on the disk.
#[derive(Clone)]
pub struct Spooled(Arc<Spool>);

impl Spooled {
    /// Its path under `staging`.
    pub fn name(&self) -> String {
        let names =
            [&self.0.area.path, &self.0.path].map(|path| path.file_name().unwrap_or_default().to_string_lossy());
        names.join("/")
    }

    pub fn open(&self) -> Result<File, StoreError> {
        File::open(&self.0.path).context("open", &self.0.path)
    }

    /// A writer that has written the spool's first `length` bytes.
    pub fn writer_at(self, length: u64) -> BlobWriter {
        BlobWriter { spool: self.0, file: None, length }
    }
}

/// Writes one file from start to end.
pub struct BlobWriter {
    spool: Arc<Spool>,
    file: Option<File>,
    length: u64,
}

impl BlobWriter {
    /// Where its bytes are now. A write or [`Self::finish`] may move them.
    pub fn spooled(&self) -> Spooled {
        Spooled(Arc::clone(&self.spool))
    }

    /// Forgets the bytes beyond this length.
    pub fn truncate(&mut self, length: u64) {
        self.length = self.length.min(length);
    }

    pub fn write(&mut self, data: &[u8]) -> Result<(), StoreError> {
        while !self.spool.accept(&mut self.file, self.length, data).context("write", &self.spool.path)? {
            self.diverge()?;
        }
        self.length += data.len() as u64;
        Ok(())
    }

    /// Moves to a spool of its own, with the bytes so far.
    fn diverge(&mut self) -> Result<(), StoreError> {
        let mut own: Self = Self { spool: Spool::create(Arc::clone(&self.spool.area))?, file: None, length: 0 };
        own.copy(&self.spool.path, self.length)?;
        *self = own;
        Ok(())
    }

    /// Starts with the first `length` bytes of another file.
    fn copy(&mut self, path: &Path, length: u64) -> Result<(), StoreError> {
        let mut source: File = File::open(path).context("open", path)?;
        let mut buffer: Vec<u8> = Vec::new();
        while self.length < length {
            buffer.resize((length - self.length).min(CHUNK) as usize, 0);
            source.read_exact(&mut buffer).context("read", path)?;
            self.write(&buffer)?;
        }
        Ok(())
    }

    /// Lets go of the descriptor until the next write.
    pub fn pause(&mut self) {
        self.file = None;
    }

    /// The bytes so far, which later writes do not change.
    pub fn finish(&mut self) -> Result<StagedBlob, StoreError> {
        loop {
            self.pause();
            match self.spool.seal(self.length).context("finish", &self.spool.path)? {
                Some(digest) => return Ok(StagedBlob { spool: Arc::clone(&self.spool), digest }),
                None => self.diverge()?,
            }
        }
    }
}

/// A finished file that is not in the store yet. Its space comes back when the last clone is dropped.
#[derive(Clone)]
pub struct StagedBlob {
    spool: Arc<Spool>,
    pub digest: Digest,
}

impl StagedBlob {
    pub fn path(&self) -> &Path {
        &self.spool.path
    }

    pub fn spooled(&self) -> Spooled {
        Spooled(Arc::clone(&self.spool))
    }

    pub fn open(&self) -> Result<File, StoreError> {
        self.spooled().open()
    }

    pub(super) fn sync(&self) -> Result<(), StoreError> {
        let mut failed = self.spool.sync_failed.lock();
        // The kernel reports lost pages once, so a second sync would succeed without them.
        if *failed {
            return Err(io::Error::from_raw_os_error(libc::EIO)).context("sync", &self.spool.path);
        }
        if !self.spool.synced.load(Ordering::Relaxed) {
            self.open()?.sync_all().inspect_err(|_| *failed = true).context("sync", &self.spool.path)?;
            self.spool.synced.store(true, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Gives the bytes a second name, atomically. The first stays, for the spool's other users.
    pub(super) fn place_at(&self, path: &Path) -> Result<(), StoreError> {
        let link: PathBuf = self.spool.area.new_path();
        std::fs::hard_link(&self.spool.path, &link).context("make the hard link", &link)?;
        let outcome: io::Result<()> = std::fs::rename(&link, path);
        // It is still there if the rename failed, or if both names were one file already.
        let _ = std::fs::remove_file(&link);
        outcome.context("write", path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn contents(writer: &mut BlobWriter) -> (Vec<u8>, PathBuf) {
        let blob = writer.finish().unwrap();
        let bytes = std::fs::read(&blob.spool.path).unwrap();
        assert_eq!(blob.digest, Digest::of(&bytes));
        (bytes, blob.spool.path.clone())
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
