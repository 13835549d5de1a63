//! A package that a source has, and getting its bytes from there.

use super::FetchError;
use crate::import::{self, Form, Source};
use crate::package::{Origin, PackageId};
use crate::progress::Progress;
use crate::remote::{self, Http, Offer, RemoteError, Sink};
use crate::store::{BlobWriter, Candidate, StagedBlob, Staging};

pub enum Place {
    Local(Source),
    Remote(Http, Box<Offer>),
}

pub struct Found {
    pub id: PackageId,
    /// The name of the registry or the mirror.
    pub name: String,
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
    /// Downloads it, unpacks it into staging, and checks it against what its source says.
    pub fn unpack(&self, staging: &Staging, progress: &dyn Progress) -> Result<Candidate, FetchError> {
        let mut origin: Origin = Origin::new("fetch", &self.name);
        let (http, offer) = match &self.place {
            Place::Local(source) => return Ok(import::unpack(source, origin, Some(staging), progress)?),
            Place::Remote(http, offer) => (*http, offer),
        };
        origin.signing_key.clone_from(&offer.signing_key);
        let mut sink = StagedZip { staging, writer: staging.writer()? };
        remote::download(http, offer, &self.id.to_string(), &mut sink, progress)?;
        let zip: StagedBlob = sink.writer.finish()?;
        let source = Source { id: self.id.clone(), path: zip.path().to_owned(), form: Form::Zip(Some(zip.digest)) };
        let candidate: Candidate = import::unpack(&source, origin, Some(staging), progress)?;
        if !offer.hashes.is_empty() && !offer.hashes.iter().any(|hash| candidate.package.has_hash(hash)) {
            let cause: String =
                format!("the zip ({}) matches none of the hashes that the mirror lists", zip.digest.zh());
            return Err(RemoteError::Unverified(cause).into());
        }
        Ok(candidate)
    }
}
