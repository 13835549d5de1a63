//! Streams files into staging and makes a checked package of them, whatever they come from.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::channel;

use super::ImportError;
use crate::package::digest::{Digest, Hasher};
use crate::package::{self, FileEntry, Flaw, Origin, Package, PackageId, Tree};
use crate::store::{BlobWriter, Candidate, StagedBlob, Staging, StoreError};
use crate::text::progress::Task;

const CHUNK: u64 = 1 << 20;

/// Calls `next` to read on this thread, while another calls `store` to hash and write. Each takes about half the time.
fn pipeline(
    mut next: impl FnMut(&mut Vec<u8>) -> Result<bool, ImportError>,
    mut store: impl FnMut(&[u8]) -> Result<(), StoreError> + Send,
) -> Result<(), ImportError> {
    let ((full, to_store), (empty, to_fill)) = (channel::<Vec<u8>>(), channel::<Vec<u8>>());
    std::thread::scope(move |scope| {
        let work = move || to_store.iter().try_for_each(|buffer| store(&buffer).map(|()| drop(empty.send(buffer))));
        let failed = |error: io::Error| ImportError::reading(Path::new("on a second thread"))(error);
        let storing = std::thread::Builder::new().spawn_scoped(scope, work).map_err(failed)?;
        for mut buffer in std::iter::repeat_n(Vec::new(), 4).chain(to_fill) {
            if !next(&mut buffer)? || full.send(buffer).is_err() {
                break;
            }
        }
        drop(full);
        Ok(storing.join().map_err(|_| failed(io::ErrorKind::Other.into()))??)
    })
}

pub struct Assembly<'a> {
    pub id: PackageId,
    origin: Origin,
    staging: Option<&'a Staging>,
    tree: Tree<Option<(FileEntry, Option<StagedBlob>)>>,
    bytes: u64,
    buffer: Vec<u8>,
}

impl<'a> Assembly<'a> {
    pub fn new(id: PackageId, origin: Origin, staging: Option<&'a Staging>) -> Self {
        Self { id, origin, staging, tree: Tree::default(), bytes: 0, buffer: Vec::new() }
    }

    pub fn add_directory(&mut self, path: &str) -> Result<(), Flaw> {
        self.tree.add_directory(path)
    }

    /// Checks a file's name and place, so that a bad one is refused before any bytes are read.
    pub fn reserve_file(&mut self, path: &str) -> Result<(), Flaw> {
        if path.is_empty() && self.id.is_directory() {
            return Err(Flaw::FileAndDirectory(".".to_owned()));
        }
        self.tree.add_file(path, None)
    }

    /// Reads and hashes a file, and stages it if there is staging. A later file of the same path replaces it.
    pub fn add_file(
        &mut self,
        path: &str,
        executable: bool,
        mut contents: impl Read,
        task: &dyn Task,
        read_error: impl Fn(io::Error) -> ImportError,
    ) -> Result<Digest, ImportError> {
        let mut writer: Option<BlobWriter> = self.staging.map(Staging::writer).transpose()?;
        let mut hasher: Hasher = Hasher::default();
        let mut store = |chunk: &[u8]| match &mut writer {
            Some(writer) => writer.write(chunk),
            None => {
                hasher.update(chunk);
                Ok(())
            }
        };
        let mut size: u64 = 0;
        let mut next = |buffer: &mut Vec<u8>| -> Result<bool, ImportError> {
            buffer.clear();
            let length: u64 = contents.by_ref().take(CHUNK).read_to_end(buffer).map_err(&read_error)? as u64;
            size += length;
            // The declared sizes were checked, but a file can grow.
            package::check_size(self.bytes + size)?;
            task.advance(length);
            Ok(length > 0)
        };
        next(&mut self.buffer)?;
        store(&self.buffer)?;
        if self.buffer.len() as u64 == CHUNK {
            pipeline(next, store)?;
        }
        self.bytes += size;
        let staged: Option<StagedBlob> = writer.as_mut().map(BlobWriter::finish).transpose()?;
        let blob: Digest = staged.as_ref().map_or_else(|| hasher.digest(), |staged| staged.digest);
        self.tree.add_file(path, Some((FileEntry { path: path.to_owned(), size, blob, executable }, staged)))?;
        Ok(blob)
    }

    /// Builds the package and checks its executable. `zip` is the archive's `zh:`, its own `h1:` and its size.
    pub fn finish(self, zip: Option<(String, String, u64)>) -> Result<Candidate, ImportError> {
        let (files, blobs): (Vec<FileEntry>, Vec<Option<StagedBlob>>) = self.tree.files.into_values().flatten().unzip();
        let blobs: BTreeMap<Digest, StagedBlob> = blobs.into_iter().flatten().map(|blob| (blob.digest, blob)).collect();
        let mut package: Package = Package::new(self.id, files, self.tree.directories, self.origin);
        if let Some((zh, h1, size)) = zip {
            (package.zh, package.zip_h1, package.zip_size) = (Some(zh), Some(h1), Some(size));
        }
        if let Some(staged) = blobs.get(&package.executable()?.blob) {
            let file: File = staged.open()?;
            let checked = package.check_executable(&|buffer, offset| file.read_exact_at(buffer, offset));
            checked.map_err(ImportError::reading(Path::new("the staged executable")))??;
        }
        Ok(Candidate { package: Arc::new(package), blobs: blobs.into_values().collect() })
    }
}
