//! The wrapper's end of the inbox.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use super::{
    BEAT_OFFSET, FILE_NAME, Inbox, MAX_MESSAGE, RECENT_FILE, Record, Reply, Request, Sender, Session, ZIP_OFFSET,
    record_path,
};
use crate::package::PackageId;
use crate::store::{Attempt, Claim, Generation, StoreError};
use crate::sys;

#[derive(Clone, Debug, thiserror::Error)]
pub enum InboxError {
    #[error(
        "this user may not add to the mount; its owner can run `providerfs fetch`, or mount with --allow-install; a CSI volume \
         also needs its namespace in the chart's csi.installNamespaces, and no readOnly"
    )]
    NotAllowed,
    #[error("the store's disk is full; free some space, as `providerfs gc --max-size` does")]
    Full,
    #[error("the store holds this version with other contents ({0})")]
    Conflict(String),
    /// The server ended, and the session with it. A new session may work.
    #[error("the mount did not answer ({0}); `providerfs status` tells why")]
    Lost(String),
    #[error("it was withdrawn from the store meanwhile")]
    Withdrawn,
    #[error("{0}")]
    Failed(String),
}

impl From<StoreError> for InboxError {
    fn from(error: StoreError) -> Self {
        if error.lack_of_space().is_some() { Self::Full } else { Self::Failed(error.to_string()) }
    }
}

impl From<io::Error> for InboxError {
    fn from(error: io::Error) -> Self {
        let error: io::Error = match error.downcast::<Self>() {
            Ok(own) => return own,
            Err(error) => error,
        };
        match error.raw_os_error() {
            Some(libc::EROFS | libc::EACCES) => Self::NotAllowed,
            Some(libc::ENOSPC | libc::EDQUOT) => Self::Full,
            _ => Self::Lost(error.to_string()),
        }
    }
}

/// Opens a provider's record, or returns `None` if the mount lacks it. The open file keeps it from collection.
pub fn open_record(mount: &Path, id: &PackageId) -> Result<Option<(Record, File)>, InboxError> {
    let file: File = match File::open(mount.join(record_path(id))) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        opened => opened?,
    };
    let bytes: Vec<u8> = sys::files::read_unsized(&file)?;
    Ok(Some((serde_json::from_slice(&bytes).map_err(not_understood)?, file)))
}

pub fn read_recent(mount: &Path) -> Result<Vec<PackageId>, InboxError> {
    serde_json::from_slice(&sys::files::read_unsized(File::open(mount.join(RECENT_FILE))?)?).map_err(not_understood)
}

fn not_understood(cause: impl std::fmt::Display) -> InboxError {
    InboxError::Failed(format!("the mount's answer is not understood ({cause}); use one release for both"))
}

enum Channel {
    Mount(File),
    /// With no mount, this process is the server too. The generation is the one in which the session began.
    InProcess(Box<Session>, Arc<Generation>),
}

impl Channel {
    fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), InboxError> {
        match self {
            Self::Mount(file) => Ok(file.write_all_at(bytes, offset)?),
            Self::InProcess(session, _) => session.write(offset, bytes).map_err(|code| match code {
                libc::ENOSPC | libc::EDQUOT => InboxError::Full,
                _ => InboxError::Failed(format!("cannot write to the store: {}", io::Error::from_raw_os_error(code))),
            }),
        }
    }

    fn read_reply(&self) -> Result<Vec<u8>, InboxError> {
        match self {
            Self::Mount(file) => {
                let mut answer: Vec<u8> = vec![0; MAX_MESSAGE];
                let length: usize = file.read_at(&mut answer, 0)?;
                answer.truncate(length);
                Ok(answer)
            }
            Self::InProcess(session, known) => Ok(session.answer(known).0),
        }
    }
}

/// The client's end of one inbox session.
pub struct Connection {
    channel: Channel,
    sent: u64,
}

impl Connection {
    pub fn open(mount: &Path) -> Result<Self, InboxError> {
        let file: File = File::options().read(true).write(true).open(mount.join(FILE_NAME))?;
        Ok(Self { channel: Channel::Mount(file), sent: 0 })
    }

    /// Opens a session with no mount. The sender counts as the store's owner.
    pub fn in_process(inbox: &Arc<Inbox>, known: Arc<Generation>) -> Result<Self, InboxError> {
        let sender = Sender { uid: sys::user::uid(), pid: std::process::id(), is_owner: true };
        let session: Session = inbox.open(sender).ok_or_else(|| InboxError::Failed("the inbox is busy".to_owned()))?;
        Ok(Self { channel: Channel::InProcess(Box::new(session), known), sent: 0 })
    }

    /// Sends a request and returns the reply. A reply that reports a failure becomes an error.
    pub fn ask(&self, request: &Request) -> Result<Reply, InboxError> {
        let message: Vec<u8> = serde_json::to_vec(request).map_err(not_understood)?;
        if message.len() > MAX_MESSAGE {
            return Err(InboxError::Failed("the request is too large for the mount".to_owned()));
        }
        self.channel.write(0, &message)?;
        match serde_json::from_slice(&self.channel.read_reply()?).map_err(not_understood)? {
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

/// A session that only holds a claim, so that it can send heartbeats while another session is busy with the zip.
pub struct InboxClaim {
    pub connection: Connection,
    pub id: PackageId,
    pub job: String,
}

impl Claim for InboxClaim {
    type Error = InboxError;

    fn try_take(&self) -> Result<Attempt, InboxError> {
        Ok(match self.connection.ask(&Request::Claim { id: self.id.clone(), job: self.job.clone() })? {
            Reply::Busy { pulse } => Attempt::Busy { pulse },
            _ => Attempt::Taken,
        })
    }

    fn beat(&self) {
        let _the_others_then_stop_waiting = self.connection.channel.write(BEAT_OFFSET, b"!");
    }
}

/// Appends to the session's zip.
impl io::Write for Connection {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.channel.write(ZIP_OFFSET + self.sent, bytes).map_err(io::Error::other)?;
        self.sent += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
