//! The store's end of the inbox.
//!
//! [`Session::write`] and [`Session::answer`] wait for the disk.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

use super::{BEAT_OFFSET, Record, Reply, Request, ZIP_OFFSET};
use crate::package::{MAX_ZIP_SIZE, OWNER, Origin, Package, PackageId};
use crate::store::import::{self, Form, ImportError, Source};
use crate::store::savings::Savings;
use crate::store::{
    Attempt, BlobWriter, Candidate, Cause, Claim, Existing, Generation, Outcome, StagedBlob, Staging, Store,
    StoreClaim, StoreError,
};
use crate::text::progress::Silent;

pub const MAX_SESSIONS: usize = 1024;
/// A longer zip id is not recorded, so that no sender can make a record too large to read.
const MAX_ZIP_ID: usize = 256;

pub struct Inbox {
    store: Store,
    staging: Staging,
    /// The store's counts as this process last saw them, since `status` must not wait for the disk.
    savings: Mutex<Savings>,
    open_sessions: AtomicUsize,
    held_claims: AtomicUsize,
}

pub struct Sender {
    pub uid: u32,
    pub pid: u32,
    pub is_owner: bool,
}

pub struct Session {
    inbox: Arc<Inbox>,
    sender: Sender,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    request: Vec<u8>,
    claim: Option<StoreClaim>,
    /// The zip being uploaded, and its length so far.
    zip: Option<(BlobWriter, u64)>,
    /// Why the zip was dropped. The kernel reports a write that failed halfway as a short one, and only the next gets the error.
    write_error: Option<i32>,
    unpacked: Option<Candidate>,
}

impl Inbox {
    pub fn new(store: Store) -> Arc<Self> {
        Arc::new(Self {
            staging: store.staging(),
            store,
            savings: Mutex::default(),
            open_sessions: AtomicUsize::new(0),
            held_claims: AtomicUsize::new(0),
        })
    }

    /// Returns `None` if too many sessions are open.
    pub fn open(self: &Arc<Self>, sender: Sender) -> Option<Session> {
        let earlier: usize = self.open_sessions.fetch_add(1, Ordering::Relaxed);
        let session = Session { inbox: Arc::clone(self), sender, state: Mutex::default() };
        (earlier < MAX_SESSIONS).then_some(session)
    }

    /// Whether a download is in progress.
    pub fn is_busy(&self) -> bool {
        self.held_claims.load(Ordering::Relaxed) > 0
    }

    pub fn savings(&self) -> Savings {
        self.savings.lock().clone()
    }

    /// Reads the store's counts, to which other processes add too.
    pub fn load_savings(&self) {
        let savings: Savings = self.store.savings();
        *self.savings.lock() = savings;
    }

    /// Adds to the store's counts. They are not worth an error, as on a full disk.
    pub fn count(&self, more: &Savings) {
        let _ = self.store.add_savings(more, |sums| self.savings.lock().clone_from(sums));
    }
}

impl From<StoreError> for Reply {
    fn from(error: StoreError) -> Self {
        if error.lack_of_space().is_some() { Self::Full } else { Self::Failed { cause: error.to_string() } }
    }
}

fn out_of_order() -> Reply {
    Reply::Failed { cause: "the inbox got a request out of order".to_owned() }
}

impl Session {
    /// Takes a request, a heartbeat, or the next piece of a zip. The error is an errno.
    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), i32> {
        let mut state = self.state.try_lock().ok_or(libc::EBUSY)?;
        if offset == BEAT_OFFSET {
            return state.claim.as_ref().map(Claim::beat).ok_or(libc::EINVAL);
        }
        if offset == 0 {
            state.request = bytes.to_vec();
            return Ok(());
        }
        let errno = |error: StoreError| error.lack_of_space().unwrap_or(libc::EIO);
        if offset == ZIP_OFFSET {
            state.zip = Some((self.inbox.staging.writer().map_err(errno)?, 0));
        }
        let (mut writer, length) = state.zip.take().ok_or(state.write_error.unwrap_or(libc::EINVAL))?;
        let new_length: u64 = length + bytes.len() as u64;
        if offset != ZIP_OFFSET + length {
            return Err(libc::EINVAL);
        }
        if new_length > MAX_ZIP_SIZE {
            return Err(libc::EFBIG);
        }
        writer.write(bytes).map_err(|error| *state.write_error.insert(errno(error)))?;
        state.zip = Some((writer, new_length));
        Ok(())
    }

    /// Carries out the last request. Returns the reply, and the generation after a publication.
    pub fn answer(&self, known: &Arc<Generation>) -> (Vec<u8>, Option<Arc<Generation>>) {
        let mut state = self.state.lock();
        let mut published: Option<Arc<Generation>> = None;
        let mut publish = |mut candidate: Candidate, zip_id: Option<String>, is_private: bool| {
            Arc::make_mut(&mut candidate.package).origin.is_private = is_private;
            published = Some(self.publish(known, candidate, zip_id)?);
            Ok(Reply::Done)
        };
        let outcome: Result<Reply, Reply> = match serde_json::from_slice(&std::mem::take(&mut state.request)) {
            Ok(Request::Claim { id, job }) => self.claim(&mut state, if job.is_empty() { id.path() } else { &job }),
            Ok(Request::Unpack { id }) => self.unpack(&mut state, id),
            Ok(Request::Publish { source, signing_key, checksums, is_checked, zip_id, is_private }) => {
                let origin = Origin { signing_key, is_checked, ..Origin::new("fetch", source) };
                self.describe(&mut state, origin, checksums)
                    .and_then(|candidate| publish(candidate, zip_id, is_private))
            }
            Ok(Request::Install { id, h1, program, zip_id, is_private }) => self
                .unpack_install(&mut state, id, &h1, program)
                .and_then(|candidate| publish(candidate, zip_id, is_private)),
            Ok(Request::Count { savings }) => {
                self.inbox.count(&savings);
                Ok(Reply::Done)
            }
            Err(_) => {
                Err(Reply::Failed { cause: "the mount does not know this request; run `providerfs reload`".to_owned() })
            }
        };
        let (Ok(reply) | Err(reply)) = outcome;
        (serde_json::to_vec(&reply).unwrap_or_default(), published)
    }

    fn claim(&self, state: &mut State, job: &str) -> Result<Reply, Reply> {
        if state.claim.is_some() {
            return Err(out_of_order());
        }
        let claim: StoreClaim = self.inbox.store.claim(job)?;
        if let Attempt::Busy { pulse } = claim.try_take()? {
            return Ok(Reply::Busy { pulse });
        }
        self.inbox.held_claims.fetch_add(1, Ordering::Relaxed);
        state.claim = Some(claim);
        Ok(Reply::Done)
    }

    fn unpack(&self, state: &mut State, id: PackageId) -> Result<Reply, Reply> {
        let origin = Origin { uids: [self.sender.uid].into(), ..Origin::new("upload", "") };
        let candidate: Candidate = self.unpack_zip(state, id, origin)?;
        let record = Box::new(Record::of(&candidate.package));
        state.unpacked = Some(candidate);
        Ok(Reply::Unpacked { record })
    }

    fn unpack_install(&self, state: &mut State, id: PackageId, h1: &str, program: String) -> Result<Candidate, Reply> {
        let mut candidate: Candidate = self.unpack_zip(state, id, Origin::new("install", program))?;
        let package: &mut Package = Arc::make_mut(&mut candidate.package);
        (package.zh, package.zip_h1, package.zip_size) = (None, None, None);
        if package.h1 != h1 {
            return Err(Reply::Failed { cause: "its files changed while they were being sent".to_owned() });
        }
        Ok(candidate)
    }

    fn unpack_zip(&self, state: &mut State, id: PackageId, origin: Origin) -> Result<Candidate, Reply> {
        let (mut writer, _) = state.zip.take().filter(|_| id.is_provider()).ok_or_else(out_of_order)?;
        let zip: StagedBlob = writer.finish()?;
        let source = Source { id, path: zip.path().to_owned(), form: Form::Zip(Some(zip.digest)) };
        let origin = Origin { uid: Some(self.sender.uid), is_from_guest: !self.sender.is_owner, ..origin };
        import::unpack(&source, origin, Some(&self.inbox.staging), &Silent).map_err(|error| match error {
            ImportError::Store(error) => error.into(),
            error => Reply::Failed { cause: error.to_string() },
        })
    }

    /// Takes the unpacked package and adds the sender's claims: all of the owner's, but only the source from others.
    fn describe(&self, state: &mut State, claimed: Origin, checksums: Vec<String>) -> Result<Candidate, Reply> {
        let mut candidate: Candidate = state.unpacked.take().ok_or_else(out_of_order)?;
        let package: &mut Package = Arc::make_mut(&mut candidate.package);
        if self.sender.is_owner {
            (package.origin, package.checksums) = (claimed, checksums);
        } else {
            package.origin.source = claimed.source;
        }
        Ok(candidate)
    }

    fn publish(
        &self,
        known: &Arc<Generation>,
        mut candidate: Candidate,
        zip_id: Option<String>,
    ) -> Result<Arc<Generation>, Reply> {
        let package: &mut Package = Arc::make_mut(&mut candidate.package);
        let sender: String = if self.sender.is_owner { OWNER.to_owned() } else { self.sender.uid.to_string() };
        package.origin.zip_ids.extend(zip_id.filter(|id| id.len() <= MAX_ZIP_ID).map(|id| (sender, id)));
        let id: PackageId = package.id.clone();
        let Sender { uid, pid, .. } = self.sender;
        let cause = Cause { reason: format!("download {id}"), program: "providerfs".to_owned(), uid, pid };
        let (generation, outcomes) = self.inbox.store.publish(known, &[candidate], Existing::Keep, cause)?;
        match outcomes.into_iter().next() {
            Some(Outcome::Conflict(difference)) => return Err(Reply::Conflict { difference }),
            Some(Outcome::Blocked(blocked)) => return Err(Reply::Failed { cause: blocked.to_string() }),
            Some(Outcome::Added) => {
                tracing::info!("generation {}: the wrapper (pid {pid}, uid {uid}) added {id}", generation.number);
            }
            Some(Outcome::Superseded(what)) => {
                let number: u64 = generation.number;
                tracing::warn!("generation {number}: the wrapper (pid {pid}, uid {uid}) superseded {what} of {id}");
            }
            _ => {}
        }
        Ok(generation)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.inbox.open_sessions.fetch_sub(1, Ordering::Relaxed);
        self.inbox.held_claims.fetch_sub(self.state.get_mut().claim.is_some().into(), Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ask(session: &Session, request: &Request) -> Reply {
        session.write(0, &serde_json::to_vec(request).unwrap()).unwrap();
        serde_json::from_slice(&session.answer(&Arc::default()).0).unwrap()
    }

    #[test]
    fn a_claim_shows_its_beats_and_passes_on_when_its_session_ends() {
        let scratch = tempfile::tempdir().unwrap();
        let inbox = Inbox::new(Store::open(scratch.path()).unwrap());
        let open = || inbox.open(Sender { uid: 1, pid: 1, is_owner: false }).unwrap();
        let id: PackageId = "h/n/t/1.0.0/a_b".parse().unwrap();
        let claim = |session: &Session, job: &str| {
            format!("{:?}", ask(session, &Request::Claim { id: id.clone(), job: job.into() }))
        };
        let (first, second, third) = (open(), open(), open());
        assert_eq!(
            [claim(&first, "a"), claim(&second, "a"), claim(&third, "b")],
            ["Done", "Busy { pulse: false }", "Done"]
        );
        for expected in ["Busy { pulse: true }", "Busy { pulse: false }"] {
            first.write(BEAT_OFFSET, b"!").unwrap();
            assert_eq!(claim(&second, "a"), expected);
        }
        drop((first, third));
        assert!(!inbox.is_busy() && claim(&second, "a") == "Done" && inbox.is_busy());
    }

    #[test]
    fn writes_and_requests_out_of_order_are_refused() {
        let scratch = tempfile::tempdir().unwrap();
        let inbox = Inbox::new(Store::open(scratch.path()).unwrap());
        let session = inbox.open(Sender { uid: 1, pid: 1, is_owner: false }).unwrap();
        let unpack = Request::Unpack { id: "h/n/t/1.0.0/a_b".parse().unwrap() };
        let publish = Request::Publish {
            source: String::new(),
            signing_key: None,
            checksums: vec![],
            is_checked: false,
            zip_id: None,
            is_private: false,
        };
        assert_eq!(session.write(7, b"x"), Err(libc::EINVAL));
        session.write(ZIP_OFFSET, b"x").unwrap();
        assert_eq!(session.write(ZIP_OFFSET + 2, b"x"), Err(libc::EINVAL));
        for request in [&unpack, &publish] {
            assert!(matches!(ask(&session, request), Reply::Failed { cause } if cause.contains("out of order")));
        }
        session.write(ZIP_OFFSET, b"x").unwrap();
        assert!(matches!(ask(&session, &unpack), Reply::Failed { cause } if cause.contains("not a zip")));
    }
}
