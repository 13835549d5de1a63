//! One staged file, and its writers.
//!
//! Writers that expect the same bytes share one append-only *spool*. Whoever is ahead appends, the
//! others compare, and one that differs moves to a copy of its own. Fifteen first installs of one
//! provider thus take its space once, and none of them waits for another.

use std::fs::{File, Metadata, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;

use super::area::Area;
use crate::package::digest::{Digest, Hasher};
use crate::store::{Context, StoreError, private_file};
use crate::sys;

/// Write-back starts after every so many bytes, so that the final sync has little left to wait for.
const WRITE_BACK_EVERY: u64 = 2 << 20;
const CHUNK: u64 = 256 << 10;

pub struct Spool {
    path: PathBuf,
    pub area: Arc<Area>,
    contents: Mutex<Contents>,
    /// A copy of the length in `contents`, which can be read while a write is under way.
    length: AtomicU64,
    synced: AtomicBool,
    /// Whether a sync has failed. It has its own mutex, since a sync may take seconds and must not stall the writers.
    sync_failed: Mutex<bool>,
}

#[derive(Default)]
struct Contents {
    length: u64,
    hasher: Hasher,
    /// How many bytes `hasher` has seen. This is less than `length` only in a spool that an earlier server began.
    hashed: u64,
    /// Whether some writer has finished at this length, after which the spool never grows.
    sealed: bool,
}

impl Spool {
    fn new(path: PathBuf, area: Arc<Area>, contents: Contents) -> Arc<Self> {
        let (synced, sync_failed) = Default::default();
        Arc::new(Self {
            path,
            area,
            length: contents.length.into(),
            contents: Mutex::new(contents),
            synced,
            sync_failed,
        })
    }

    pub fn create(area: Arc<Area>) -> Result<Arc<Self>, StoreError> {
        let path: PathBuf = area.new_path();
        private_file().open(&path).context("create", &path)?;
        Ok(Self::new(path, area, Contents::default()))
    }

    /// Reopens a spool that an earlier server has left.
    pub fn reopen(path: &Path, area: Arc<Area>) -> io::Result<Arc<Self>> {
        let file: Metadata = path.metadata()?;
        let contents = Contents { length: file.len(), sealed: file.permissions().readonly(), ..Contents::default() };
        Ok(Self::new(path.to_owned(), area, contents))
    }

    /// Adds `data` at `offset`. Returns false if the spool has other bytes there, or is sealed and would have to grow.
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
        // Truncate after a failed write: part of it may have landed, and the other writers go on from `length`.
        file.write_all_at(new, contents.length).inspect_err(|_| drop(file.set_len(contents.length)))?;
        if contents.hashed == contents.length {
            contents.hash(new);
        }
        let before: u64 = contents.length;
        contents.length += new.len() as u64;
        self.length.store(contents.length, Ordering::Release);
        if before / WRITE_BACK_EVERY != contents.length / WRITE_BACK_EVERY {
            sys::start_write_back(file);
        }
        Ok(true)
    }

    /// Seals the spool and returns its digest, or returns `None` if its length is not exactly `length`.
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

/// A handle that keeps a spool on the disk.
#[derive(Clone)]
pub struct Spooled(pub(super) Arc<Spool>);

impl Spooled {
    /// Returns the spool's path relative to `staging/`.
    pub fn name(&self) -> String {
        let names =
            [&self.0.area.path, &self.0.path].map(|path| path.file_name().unwrap_or_default().to_string_lossy());
        names.join("/")
    }

    pub fn open(&self) -> Result<File, StoreError> {
        File::open(&self.0.path).context("open", &self.0.path)
    }

    /// Returns a writer that continues after the spool's first `length` bytes, as if it had written them.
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
    /// Returns the spool that holds this writer's bytes now. A write or [`Self::finish`] may move them to another.
    pub fn spooled(&self) -> Spooled {
        Spooled(Arc::clone(&self.spool))
    }

    /// Moves to `offset`. The caller must have written the bytes before it, or compared them by [`Self::file_up_to`].
    pub fn seek(&mut self, offset: u64) {
        self.length = offset;
    }

    /// The spool's open file, if its bytes up to `end` are written and will not change. This never waits.
    pub fn file_up_to(&self, end: u64) -> Option<&File> {
        self.file.as_ref().filter(|_| end <= self.spool.length.load(Ordering::Acquire))
    }

    pub fn write(&mut self, data: &[u8]) -> Result<(), StoreError> {
        while !self.spool.accept(&mut self.file, self.length, data).context("write", &self.spool.path)? {
            self.diverge()?;
        }
        self.length += data.len() as u64;
        Ok(())
    }

    /// Moves this writer to a spool of its own, copying the bytes that it has written so far.
    fn diverge(&mut self) -> Result<(), StoreError> {
        let mut own: Self = Self { spool: Spool::create(Arc::clone(&self.spool.area))?, file: None, length: 0 };
        own.copy(&self.spool.path, self.length)?;
        *self = own;
        Ok(())
    }

    /// Writes the first `length` bytes of the file at `path` to this writer, which must be new.
    pub(super) fn copy(&mut self, path: &Path, length: u64) -> Result<(), StoreError> {
        let mut source: File = File::open(path).context("open", path)?;
        let mut buffer: Vec<u8> = Vec::new();
        while self.length < length {
            buffer.resize((length - self.length).min(CHUNK) as usize, 0);
            source.read_exact(&mut buffer).context("read", path)?;
            self.write(&buffer)?;
        }
        Ok(())
    }

    /// Closes the descriptor until the next write.
    pub fn pause(&mut self) {
        self.file = None;
    }

    /// Returns the bytes written so far as a staged blob, which later writes do not change.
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

    /// Starts writing the blob to disk. Starting all blobs before syncing the first lets them share the wait.
    pub(in crate::store) fn start_write_back(&self) {
        let _the_sync_reports_it = self.open().map(|file| sys::start_write_back(&file));
    }

    pub(in crate::store) fn sync(&self) -> Result<(), StoreError> {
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

    /// Hard-links the blob at `path`, atomically replacing any file there. The spool stays for its other users.
    pub(in crate::store) fn place_at(&self, path: &Path) -> Result<(), StoreError> {
        let link: PathBuf = self.spool.area.new_path();
        std::fs::hard_link(&self.spool.path, &link).context("make the hard link", &link)?;
        let outcome: io::Result<()> = std::fs::rename(&link, path);
        // `link` still exists if the rename failed, or if `path` was a link to the same file already.
        let _ = std::fs::remove_file(&link);
        outcome.context("write", path)
    }
}
