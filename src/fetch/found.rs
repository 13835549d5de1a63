//! A package that a source has, and getting its bytes from there.

use std::path::Path;
use std::sync::Arc;

use super::FetchError;
use crate::fetch::remote::{self, Downloaded, Http, Offer, Sink};
use crate::package::{Origin, PackageId};
use crate::store::import::{self, Form, Source};
use crate::store::savings::{Miss, Savings, Tally};
use crate::store::{BlobWriter, Candidate, StagedBlob, Staging, Store};
use crate::sys;
use crate::text::progress::Progress;

pub enum Place {
    Local(Source),
    Remote(Http, Box<Offer>),
}

pub struct Found {
    pub id: PackageId,
    /// The name of the registry or the mirror.
    pub name: String,
    /// A hash that tells this source from another of the same name, without revealing its URL.
    pub key: u64,
    pub place: Place,
}

struct StagedZip<'a> {
    staging: &'a Staging,
    writer: BlobWriter,
}

impl Sink for StagedZip<'_> {
    fn restart(&mut self) -> Result<(), String> {
        self.writer = self.staging.writer().map_err(|error| error.to_string())?;
        Ok(())
    }

    fn write(&mut self, bytes: &[u8]) -> Result<(), String> {
        self.writer.write(bytes).map_err(|error| error.to_string())
    }
}

impl Found {
    pub fn offer(&self) -> Option<&Offer> {
        match &self.place {
            Place::Local(_) => None,
            Place::Remote(_, offer) => Some(offer),
        }
    }

    /// Whether getting the package takes credentials or permissions that other users may lack.
    pub fn is_private(&self) -> bool {
        match &self.place {
            Place::Local(source) => !sys::files::is_public(&source.path, Path::new("/")),
            Place::Remote(_, offer) => offer.is_authenticated(),
        }
    }

    /// Downloads the package into `area`, unpacks it, and checks it against the source's hashes. Without `keep_files`,
    /// its files are only hashed.
    pub fn unpack(
        &self,
        store: &Store,
        area: &Staging,
        keep_files: bool,
        progress: &dyn Progress,
    ) -> Result<Candidate, FetchError> {
        let staging: Option<&Staging> = keep_files.then_some(area);
        let mut origin = Origin { is_private: self.is_private(), ..Origin::new("fetch", &self.name) };
        let (http, offer) = match &self.place {
            Place::Local(source) => return Ok(import::unpack(source, origin, staging, progress)?),
            Place::Remote(http, offer) => (*http, offer),
        };
        origin.signing_key.clone_from(&offer.signing_key);
        origin.is_checked = offer.has_hash();
        let mut sink = StagedZip { staging: area, writer: area.writer()? };
        let Downloaded { size, time, .. } = remote::download(http, offer, &self.id.to_string(), &mut sink, progress)?;
        let savings: Savings = Savings::of_providers(Tally::download(Miss::Fetched, size, time));
        let _the_count_is_not_worth_an_error = store.add_savings(&savings, |_| {});
        origin.is_private = self.is_private();
        let zip: StagedBlob = sink.writer.finish()?;
        let source = Source { id: self.id.clone(), path: zip.path().to_owned(), form: Form::Zip(Some(zip.digest)) };
        let mut candidate: Candidate = import::unpack(&source, origin, staging, progress)?;
        Arc::make_mut(&mut candidate.package).checksums.clone_from(&offer.checksums);
        offer.check(zip.digest, |hash| candidate.package.has_hash(hash))?;
        Ok(candidate)
    }
}
