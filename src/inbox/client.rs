//! The wrapper's end of the inbox.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::{FILE_NAME, MAX_MESSAGE, Record, Reply, Request, ZIP_OFFSET, record_path};
use crate::package::PackageId;
use crate::remote::Sink;

#[derive(Clone, Debug, thiserror::Error)]
pub enum InboxError {
    #[error("this user may not add to the mount; its owner can run `providerfs fetch`, or mount with --allow-install")]
    NotAllowed,
    #[error("the store's disk is full; free some space, as `providerfs gc --max-size` does")]
    Full,
    #[error("the store holds this version with other contents ({0})")]
    Conflict(String),
    /// The session ended with the server that had it. A new one may work.
    #[error("the mount did not answer ({0}); `providerfs status` tells why")]
    Lost(String),
    #[error("{0}")]
    Failed(String),
}

impl From<io::Error> for InboxError {
    fn from(error: io::Error) -> Self {
        match error.raw_os_error() {
            Some(libc::EROFS | libc::EACCES) => Self::NotAllowed,
            Some(libc::ENOSPC | libc::EDQUOT) => Self::Full,
            _ => Self::Lost(error.to_string()),
        }
    }
}

/// Returns `None` if the mount does not have the provider.
pub fn read_record(mount: &Path, id: &PackageId) -> Result<Option<Record>, InboxError> {
    match std::fs::read(mount.join(record_path(id))) {
        Ok(bytes) => serde_json::from_slice(&bytes).map(Some).map_err(not_understood),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error.into()),
    }
}

fn not_understood(cause: impl std::fmt::Display) -> InboxError {
    InboxError::Failed(format!("the mount's answer is not understood ({cause}); use one release for both"))
}

/// One session. A download writes its zip into it as a [`Sink`].
pub struct Connection {
    file: File,
    sent: u64,
    /// Why the zip could not be written, which a download reports only as text.
    pub failure: Option<InboxError>,
}

impl Connection {
    pub fn open(mount: &Path) -> Result<Self, InboxError> {
        let file: File = File::options().read(true).write(true).open(mount.join(FILE_NAME))?;
        Ok(Self { file, sent: 0, failure: None })
    }

    /// A reply that reports a failure becomes an error.
    pub fn ask(&self, request: &Request) -> Result<Reply, InboxError> {
        let message: Vec<u8> = serde_json::to_vec(request).map_err(not_understood)?;
        if message.len() > MAX_MESSAGE {
            return Err(InboxError::Failed("the request is too large for the mount".to_owned()));
        }
        self.file.write_all_at(&message, 0)?;
        let mut answer: Vec<u8> = vec![0; MAX_MESSAGE];
        let length: usize = self.file.read_at(&mut answer, 0)?;
        answer.truncate(length);
        match serde_json::from_slice(&answer).map_err(not_understood)? {
            Reply::Conflict { difference } => Err(InboxError::Conflict(difference)),
            Reply::Full => Err(InboxError::Full),
            Reply::Failed { cause } => Err(InboxError::Failed(cause)),
            reply => Ok(reply),
        }
    }

    /// Has the zip that was written unpacked, and returns its hashes.
    pub fn unpack(&self, id: &PackageId) -> Result<Record, InboxError> {
        match self.ask(&Request::Unpack { id: id.clone() })? {
            Reply::Unpacked { record } => Ok(*record),
            _ => Err(not_understood("it has no record")),
        }
    }
}

impl Sink for Connection {
    fn restart(&mut self) -> Result<(), String> {
        self.sent = 0;
        Ok(())
    }

    fn write(&mut self, bytes: &[u8]) -> Result<(), String> {
        if let Err(error) = self.file.write_all_at(bytes, ZIP_OFFSET + self.sent) {
            return Err(self.failure.insert(error.into()).to_string());
        }
        self.sent += bytes.len() as u64;
        Ok(())
    }
}
