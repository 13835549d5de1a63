//! Moves a package's bytes from its source to a temporary file, and from there into a store.

use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use crate::control::inbox::{Connection, Inbox, InboxError, Record, Reply, Request};
use crate::fetch::remote::{self, Downloaded, Offer, RemoteError, Sink};
use crate::fetch::{FetchError, Found, Place};
use crate::package::PackageId;
use crate::package::digest::Digest;
use crate::store::Store;
use crate::store::export::Export;
use crate::text::progress::{Progress, Silent};

fn failed(cause: impl ToString) -> InboxError {
    InboxError::Failed(cause.to_string())
}

/// The prefix of a zip id that holds an `ETag`. Identifies the source, since an `ETag` means nothing to other servers.
pub fn etag_prefix(found: &Found) -> String {
    format!("etag:{:016x}:", found.key)
}

pub struct Zip {
    file: File,
    pub digest: Digest,
    /// The `ETag`, set only if the source gives no hash. Empty if the server gives no `ETag` either.
    etag: Option<String>,
    /// The size and the time of its download, if there was one.
    pub download: Option<(u64, Duration)>,
}

/// A temporary file in `TMPDIR`, where the client downloads too.
struct Spool<'a>(&'a File);

impl Sink for Spool<'_> {
    fn restart(&mut self) -> Result<(), String> {
        self.0.set_len(0).and_then(|()| self.0.rewind()).map_err(lacks_room)
    }

    fn write(&mut self, bytes: &[u8]) -> Result<(), String> {
        self.0.write_all(bytes).map_err(lacks_room)
    }
}

fn lacks_room(error: io::Error) -> String {
    format!(
        "cannot write to {}: {error}; set TMPDIR to a directory with room for a zip",
        std::env::temp_dir().display()
    )
}

impl Zip {
    fn open(path: &Path) -> Result<Self, FetchError> {
        let hash =
            |file: File| Ok(Self { digest: Digest::of_reader(&file, |_| {})?, file, etag: None, download: None });
        let unreadable = |error: io::Error| RemoteError::Other(format!("cannot read {}: {error}", path.display()));
        Ok(File::open(path).and_then(hash).map_err(unreadable)?)
    }

    /// Downloads the zip, or opens it in a filesystem mirror.
    pub fn get(found: &Found, progress: &dyn Progress) -> Result<Self, FetchError> {
        let (http, offer) = match &found.place {
            Place::Local(source) => return Self::open(&source.path),
            Place::Remote(http, offer) => (*http, offer),
        };
        let file: File = tempfile::tempfile().map_err(|error| RemoteError::Other(lacks_room(error)))?;
        let Downloaded { digest, etag, size, time } =
            remote::download(http, offer, &found.id.to_string(), &mut Spool(&file), progress)?;
        Ok(Self {
            file,
            digest,
            etag: (!offer.has_hash()).then(|| etag.unwrap_or_default()),
            download: Some((size, time)),
        })
    }

    /// Sends the zip to the store to be unpacked, and returns its hashes.
    pub fn send(&self, id: &PackageId, connection: &mut Connection) -> Result<Record, InboxError> {
        let mut writer: BufWriter<&mut Connection> = BufWriter::with_capacity(1 << 20, connection);
        (&self.file).rewind().and_then(|()| io::copy(&mut &self.file, &mut writer)).and_then(|_| writer.flush())?;
        writer.get_ref().unpack(id)
    }

    pub fn publish(&self, found: &Found, is_locked: bool, connection: &Connection) -> Result<Reply, InboxError> {
        let offer: Option<&Offer> = found.offer();
        connection.ask(&Request::Publish {
            source: found.name.clone(),
            signing_key: offer.and_then(|offer| offer.signing_key.clone()),
            checksums: offer.map(|offer| offer.checksums.clone()).unwrap_or_default(),
            is_checked: is_locked || offer.is_some_and(Offer::has_hash),
            is_private: found.is_private(),
            zip_id: self.etag.as_ref().map(|etag| format!("{}{etag}", etag_prefix(found))),
        })
    }
}

/// Unpacks a package under `parent`. `send` delivers it to a temporary store, so that the usual checks apply.
pub fn unpack_privately<E: From<InboxError>>(
    id: &PackageId,
    parent: &Path,
    send: impl FnOnce(&mut Connection) -> Result<Record, E>,
) -> Result<(Record, PathBuf), E> {
    let temporary = tempfile::tempdir_in(parent).map_err(failed)?;
    let store: Store = Store::open(temporary.path()).map_err(failed)?;
    let record: Record = send(&mut Connection::in_process(&Inbox::new(store.clone()), Arc::default())?)?;
    let root: PathBuf = tempfile::tempdir_in(parent).map_err(failed)?.keep();
    for package in store.current().map_err(failed)?.packages.values() {
        Export::new(&store, &root).and_then(|mut export| export.add(package, &Silent)).map_err(failed)?;
    }
    Ok((record, root.join(id.path())))
}
