//! The core's access to the store. The store's own functions take no [`Blocking`] token, so the wrappers here do.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use super::blobs::Blobs;
use super::error::Reason;
use super::host::{Blocking, Details, Host};
use super::install::{Install, Sink};
use super::journal::Bytes;
use super::path::PublishedFile;
use crate::control::inbox::Inbox;
use crate::package::{Origin, Package, PackageId};
use crate::store::runs::{self, Item, Run, Supply};
use crate::store::savings::{Miss, Savings, Tally};
use crate::store::{Candidate, Cause, Existing, Generation, Leases, Outcome, Salvage, Staging, Store};
use crate::sys::files::{self, Space};

#[derive(Clone)]
pub struct Storage {
    store: Store,
    staging: Arc<Staging>,
    inbox: Arc<Inbox>,
    blobs: Arc<Blobs>,
}

impl Storage {
    pub fn new(host: Arc<dyn Host>, store: Store, leases: Arc<Leases>) -> Self {
        let inbox: Arc<Inbox> = Inbox::new(store.clone());
        inbox.load_savings();
        Self {
            staging: Arc::new(store.leased_staging(Arc::clone(&leases))),
            inbox,
            blobs: Arc::new(Blobs::new(host, store.clone(), leases)),
            store,
        }
    }

    pub fn blobs(&self) -> &Blobs {
        &self.blobs
    }

    pub fn inbox(&self) -> &Arc<Inbox> {
        &self.inbox
    }

    /// Counts a provider that a client has downloaded for itself. A wrapped client never installs into the mount.
    ///
    /// With `own`, the client is the store's owner's, and so its path and its directory may be recorded there.
    pub fn count_bare_download(&self, _: Blocking, package: &Package, program: &str, own: Option<&Details>) {
        let size: u64 = package.zip_size.unwrap_or(0);
        let item: Item = Item::new(package.id.selector(), Supply::Download(Miss::NotWrapped), size, Duration::ZERO);
        let providers: Tally = runs::tally(std::slice::from_ref(&item));
        self.inbox.count(&Savings { providers, not_wrapped: [(program.to_owned(), 1)].into(), ..Savings::default() });
        if let Some(Details { executable: Some(path), working_directory: Some(directory), .. }) = own {
            let run: Run = Run::bare(path.display().to_string(), directory.display().to_string(), item);
            let _the_disk_may_be_full = self.store.record_run(run);
        }
    }

    pub fn space(&self, _: Blocking) -> io::Result<Space> {
        files::space(self.store.root())
    }

    pub fn recent_providers(&self, _: Blocking, generation: &Generation, uid: u32) -> Vec<PackageId> {
        self.store.recent_providers(generation, uid)
    }

    pub fn notify_mounts(&self, _: Blocking) {
        self.store.notify_mounts();
    }

    /// Where a new file of an install goes: into staging, or into a comparison if the package is published.
    pub fn open_sink(
        &self,
        blocking: Blocking,
        install: &Install,
        published: Option<&Arc<Package>>,
        inner: &str,
    ) -> Result<Sink, Reason> {
        let stage = || Ok(Sink::Stage(self.staging.shared_writer(&install.full_path(inner))?));
        let Some(package) = published else { return stage() };
        let origin: Origin = install.draft().origin();
        let gives_way: bool = self.store.gives_way(package, &origin, false)?;
        match PublishedFile::find(package, inner) {
            Some(file) => self.compare_with(blocking, &file, gives_way),
            None if gives_way => stage(),
            None => Err(Reason::Differs { id: install.id.clone(), difference: format!("{inner:?} is a new file") }),
        }
    }

    fn compare_with(&self, blocking: Blocking, file: &PublishedFile, may_differ: bool) -> Result<Sink, Reason> {
        Ok(Sink::Compare(self.blobs.open(blocking, file)?.0, may_differ.then(|| Arc::clone(&self.staging))))
    }

    pub fn salvage(&self, _: Blocking) -> Salvage<'_> {
        self.staging.salvage()
    }

    /// Reopens the sink of a file of which the previous server had accepted `length` bytes.
    pub fn reopen_sink(
        &self,
        blocking: Blocking,
        salvage: &mut Salvage<'_>,
        bytes: Bytes,
        length: u64,
        path: &str,
    ) -> Result<Sink, Reason> {
        match bytes {
            Bytes::Staged { spool } => Ok(Sink::Stage(salvage.take(&spool, path)?.writer_at(length))),
            Bytes::Compared { file, may_differ } => self.compare_with(blocking, &file.into(), may_differ),
            Bytes::Discarded => Ok(Sink::Discard),
        }
    }

    /// Checks a complete install, and hands it to the store. Returns the generation that is current then.
    pub fn publish(
        &self,
        _: Blocking,
        known: &Arc<Generation>,
        install: &Install,
        candidate: &Candidate,
    ) -> Result<(Arc<Generation>, Outcome), Reason> {
        let (id, executable) = (&install.id, candidate.package.executable()?);
        // An executable that is not staged is a published one, which has been checked.
        if let Some(staged) = candidate.blobs.iter().find(|blob| blob.digest == executable.blob) {
            let file: File = staged.open()?;
            let checked = candidate.package.check_executable(&|buffer, offset| file.read_exact_at(buffer, offset));
            checked.map_err(|error| Reason::unreadable(id, error))??;
        }
        let (reason, program): (String, String) = (format!("install {id}"), install.program.clone());
        let cause = Cause { reason, program, uid: install.uid, pid: install.pid.0 };
        let is_rewrite = || known.packages.get(id).is_some_and(|old| old.h1 == candidate.package.h1);
        match self.store.publish(known, std::slice::from_ref(candidate), Existing::Keep, cause) {
            Ok((generation, mut outcomes)) => Ok((generation, outcomes.pop().unwrap_or(Outcome::Present))),
            // A rewrite would only update the package's origin, so a full disk need not fail it.
            Err(error) if error.lack_of_space().is_some() && is_rewrite() => Ok((Arc::clone(known), Outcome::Present)),
            Err(error) => Err(error.into()),
        }
    }
}
