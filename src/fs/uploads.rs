//! The inbox as a file of the mount. The `inbox` module has the protocol and does the work.

use std::sync::Arc;

use super::Fs;
use super::callers::Caller;
use super::error::{FsError, Reason};
use super::handles::{Handle, HandleId};
use super::reading::{Io, OpenFile};
use crate::inbox::{self, Sender, Session};

impl Fs {
    pub(super) fn open_inbox(&self, caller: Caller) -> Result<OpenFile, FsError> {
        // The wrapper tries this at every `init`, so a uid that may only read is no cause for a log line.
        if self.policy.read_only || self.policy.admit_uid(caller.uid).is_err() {
            return Err(FsError::Plain(libc::EROFS));
        }
        let pid: u32 = self.callers.identify(caller).map_or(0, |process| process.pid);
        let sender = Sender { uid: caller.uid, pid, is_owner: caller.uid == self.policy.owner };
        let session: Session = self.inbox.open(sender).ok_or_else(|| Reason::Overloaded.at(inbox::FILE_NAME))?;
        Ok(OpenFile { handle: self.handles.insert(Handle::Inbox(Arc::new(session))), io: Io::Direct })
    }

    pub fn inbox_session(&self, handle: HandleId) -> Option<Arc<Session>> {
        match &*self.handles.get(handle).ok()? {
            Handle::Inbox(session) => Some(Arc::clone(session)),
            _ => None,
        }
    }

    /// Carries out a session's request. That can take seconds, so it must not run on a request thread.
    /// Returns the reply, and whether there is a new generation for the store's other mounts to hear of.
    pub fn answer_inbox(&self, session: &Session) -> (Vec<u8>, bool) {
        let (reply, published) = session.answer(&self.generation());
        let is_new: bool = published.is_some();
        if let Some(generation) = published {
            self.swap_to(generation);
        }
        (reply, is_new)
    }
}
