//! Where a package came from, and so who vouches for it. A better-vouched package may take the place of a worse one.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

/// The key of the store's owner in [`Origin::zip_ids`]. A mount can distrust a guest that has the owner's uid.
pub const OWNER: &str = "owner";

/// From the least vouched for to the most. `docs/semantics.md` has them in a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Rank {
    /// It was found in a plain cache, and nobody knows that it is whole.
    Adopted,
    /// The store's owner imported it from a directory.
    Imported,
    /// It is a copy of an unpacked mirror, such as a local build.
    Copied,
    /// A client or another user's wrapper unzipped it.
    Installed,
    /// The store's owner fetched or imported its zip.
    Verified,
}

impl fmt::Display for Rank {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    /// How it arrived: `install`, `import`, `fetch`, or `upload` for a zip that another user's wrapper sent.
    pub kind: String,
    /// The installing program, the imported path, or the registry or mirror.
    pub source: String,
    /// The id of the OpenPGP key that signed its checksum.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signing_key: Option<String>,
    /// Each user who has sent an upload's zip and named that source, which is only their word.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub uids: BTreeSet<u32>,
    /// Each user from whom a shared mount hid it, and whose client has then installed the same files.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub installers: BTreeSet<u32>,
    /// What each user's source called the zip that these files came from, where the store cannot work that out: a hash of a
    /// zip that it never had, or an `ETag`. The key is a uid or [`OWNER`]. Only the owner's word counts for other users.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub zip_ids: BTreeMap<String, String>,
    /// It was got with credentials, or its files were not readable for everybody. A shared mount hides it from other users.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_private: bool,
    /// Who installed or sent it. Without this, it is the store's owner.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uid: Option<u32>,
    /// Without this, the rank follows from `kind` and from whether there was a zip.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rank: Option<Rank>,
    /// A fetch has matched it to a hash from its source or from a lock file. Only the next publication needs this.
    #[serde(skip)]
    pub is_checked: bool,
    /// Whoever sent it does not speak for the store's owner, even with that uid. Only the next publication needs this too.
    #[serde(skip)]
    pub is_from_guest: bool,
}

impl Origin {
    pub fn new(kind: &str, source: impl Into<String>) -> Self {
        let (kind, source) = (kind.to_owned(), source.into());
        Self {
            kind,
            source,
            signing_key: None,
            uids: BTreeSet::new(),
            installers: BTreeSet::new(),
            zip_ids: BTreeMap::new(),
            is_private: false,
            uid: None,
            rank: None,
            is_checked: false,
            is_from_guest: false,
        }
    }

    /// Whether the store's owner got it from its source.
    pub fn is_fetch(&self) -> bool {
        self.kind == "fetch"
    }

    pub fn is_import(&self) -> bool {
        self.kind == "import"
    }

    /// Whether this uid has itself installed or sent these files.
    pub fn is_known_to(&self, uid: u32) -> bool {
        self.uid == Some(uid) || self.uids.contains(&uid) || self.installers.contains(&uid)
    }

    /// The [zip ids](Self::zip_ids) that this uid can believe.
    pub fn zip_ids_for(&self, uid: u32) -> impl Iterator<Item = &String> {
        [self.zip_ids.get(OWNER), self.zip_ids.get(&uid.to_string())].into_iter().flatten()
    }

    /// Whether the store's owner or this uid got it from a source, in a way that a source's answer can confirm.
    pub fn is_trusted_by(&self, uid: u32, has_zip: bool) -> bool {
        let sent_the_zip: bool = self.is_fetch() || self.is_import() || self.uids.contains(&uid);
        (has_zip && sent_the_zip) || self.zip_ids_for(uid).next().is_some()
    }

    pub fn rank(&self, has_zip: bool) -> Rank {
        self.rank.unwrap_or(match (self.kind.as_str(), has_zip) {
            ("import" | "fetch", true) => Rank::Verified,
            ("import", false) => Rank::Imported,
            ("fetch", false) => Rank::Copied,
            _ => Rank::Installed,
        })
    }
}

/// An origin with its rank.
#[derive(Clone, Copy)]
pub struct Voucher<'a> {
    pub origin: &'a Origin,
    pub rank: Rank,
}

impl Voucher<'_> {
    /// Whether a package with this voucher gives way to one with other contents. `owner` is the store's.
    pub fn gives_way_to(self, new: Self, owner: u32) -> bool {
        let uid = |voucher: Self| voucher.origin.uid.unwrap_or(owner);
        let is_verified_fetch: bool = new.rank == Rank::Verified && new.origin.is_fetch() && new.origin.is_checked;
        match self.rank {
            // The same place is adopted again when a client has changed it while nothing was mounted.
            Rank::Adopted if new.rank == Rank::Adopted => new.origin.source == self.origin.source,
            Rank::Adopted => new.rank > Rank::Imported,
            Rank::Imported => !new.origin.is_import() && uid(new) == owner && !new.origin.is_from_guest,
            Rank::Copied => is_verified_fetch || (new.rank == Rank::Copied && uid(new) == uid(self)),
            Rank::Installed => is_verified_fetch,
            Rank::Verified => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn who_gives_way_to_whom() {
        let origin = |kind, uid, rank| Origin { uid, rank: Some(rank), ..Origin::new(kind, "source") };
        let arrivals = [
            ("adoption", origin("import", None, Rank::Adopted)),
            ("directory", origin("import", None, Rank::Imported)),
            ("zip", origin("import", None, Rank::Verified)),
            ("own-copy", origin("install", Some(0), Rank::Copied)),
            ("copy", origin("install", Some(7), Rank::Copied)),
            ("own-install", origin("install", Some(0), Rank::Installed)),
            ("install", origin("install", Some(7), Rank::Installed)),
            ("upload", origin("upload", Some(7), Rank::Installed)),
            ("unchecked-fetch", origin("fetch", None, Rank::Verified)),
            ("fetch", Origin { is_checked: true, ..origin("fetch", None, Rank::Verified) }),
        ];
        let expected = [
            "adoption zip own-copy copy own-install install upload unchecked-fetch fetch",
            "own-copy own-install unchecked-fetch fetch",
            "",
            "own-copy fetch",
            "copy fetch",
            "fetch",
            "fetch",
            "fetch",
            "",
            "",
        ];
        for ((name, old), expected) in arrivals.iter().zip(expected) {
            let voucher = |origin| Voucher { origin, rank: Origin::rank(origin, false) };
            let winners = arrivals.iter().filter(|(_, new)| voucher(old).gives_way_to(voucher(new), 0));
            assert_eq!(winners.map(|(name, _)| *name).collect::<Vec<_>>().join(" "), expected, "{name}");
        }
    }
}
