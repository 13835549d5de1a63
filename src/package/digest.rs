//! SHA-256 digests, and the `h1:` and `zh:` package hashes of Terraform's lock files.

use std::fmt;
use std::io::{self, BufRead, BufReader, Read};
use std::str::FromStr;

use base64::Engine as _;
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Digest([u8; 32]);

#[derive(Debug, thiserror::Error)]
#[error("a SHA-256 digest has 64 hexadecimal digits")]
pub struct NotADigest;

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    /// Hashes a reader to its end, calling `advance` with the length of each piece that is read.
    pub fn of_reader(reader: impl Read, advance: impl Fn(u64)) -> io::Result<Self> {
        Self::of_pieces(reader, |piece| {
            advance(piece.len() as u64);
            Ok(())
        })
    }

    /// Hashes a reader to its end, passing each piece that is read to `take`.
    pub fn of_pieces(reader: impl Read, mut take: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<Self> {
        let mut hasher: Hasher = Hasher::default();
        // For a file, `BufReader` does not zero its buffer, which would cost more than hashing a small file.
        let mut reader = BufReader::with_capacity(256 << 10, reader);
        while let piece @ [_, ..] = reader.fill_buf()? {
            hasher.update(piece);
            take(piece)?;
            let length: usize = piece.len();
            reader.consume(length);
        }
        Ok(hasher.digest())
    }

    /// The first 64 bits.
    pub fn prefix(&self) -> u64 {
        self.0.first_chunk().map_or(0, |bytes| u64::from_be_bytes(*bytes))
    }

    /// The `zh:` hash of the zip that has this digest.
    pub fn zh(&self) -> String {
        format!("zh:{self}")
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(base16ct::lower::encode_str(&self.0, &mut [0; 64]).map_err(|_| fmt::Error)?)
    }
}

impl FromStr for Digest {
    type Err = NotADigest;

    fn from_str(text: &str) -> Result<Self, NotADigest> {
        let mut bytes: [u8; 32] = [0; 32];
        let is_whole: bool = base16ct::mixed::decode(text, &mut bytes).is_ok_and(|decoded| decoded.len() == 32);
        is_whole.then_some(Self(bytes)).ok_or(NotADigest)
    }
}

impl TryFrom<String> for Digest {
    type Error = NotADigest;

    fn try_from(text: String) -> Result<Self, NotADigest> {
        text.parse()
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}

#[derive(Clone, Default)]
pub struct Hasher(Sha256);

impl Hasher {
    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    /// The digest of everything so far.
    pub fn digest(&self) -> Digest {
        Digest(self.0.clone().finalize().into())
    }
}

/// The `h1:` hash of a set of files. Whole names sort as bytes, which is not tree-walk order.
pub fn h1<'a>(files: impl IntoIterator<Item = (&'a str, Digest)>) -> String {
    let mut files: Vec<(&str, Digest)> = files.into_iter().collect();
    files.sort_unstable();
    let mut summary: Hasher = Hasher::default();
    for (name, digest) in files {
        summary.update(format!("{digest}  {name}\n").as_bytes());
    }
    format!("h1:{}", base64::engine::general_purpose::STANDARD.encode(summary.digest().0))
}

/// Whether `text` is a well-formed `h1:` or `zh:`, and so is safe to write into a lock file.
pub fn is_hash(text: &str) -> bool {
    match text.split_once(':') {
        Some(("zh", digest)) => digest.parse::<Digest>().is_ok(),
        Some(("h1", digest)) => {
            base64::engine::general_purpose::STANDARD.decode(digest).is_ok_and(|raw| raw.len() == 32)
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn h1_of_no_files() {
        assert_eq!(h1([]), "h1:47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU=");
    }

    #[test]
    fn hex_round_trips_and_rejects_the_rest() {
        let digest = Digest::of(b"abc");
        assert!(digest.to_string().starts_with("ba7816bf8f01cfea"));
        assert_eq!(digest.to_string().to_uppercase().parse::<Digest>().unwrap(), digest);
        for bad in ["", &"g".repeat(64), &"+1".repeat(32), &"é".repeat(32), &"0".repeat(65)] {
            assert!(bad.parse::<Digest>().is_err(), "{bad}");
        }
    }
}
