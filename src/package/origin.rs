//! Where a package came from, and so who vouches for it. A more trusted package may replace a less trusted one.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

/// The key of the store's owner in [`Origin::zip_ids`]. A mount can distrust a guest that has the owner's uid.
pub const OWNER: &str = "owner";

/// How far a package is trusted, from the least to the most. `docs/semantics.md` has a table of the ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Rank {
    /// Found in a plain cache, so possibly incomplete.
    Adopted,
    /// Imported from a directory by the store's owner.
    Imported,
    /// Copied from an unpacked mirror, such as a local build.
    Copied,
    /// Unzipped by a client or by another user's wrapper.
    Installed,
    /// Unzipped from a zip that the store's owner fetched or imported.
    Verified,
}

impl fmt::Display for Rank {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    /// How the package arrived: `install`, `import`, `fetch`, or `upload` for a zip that another user's wrapper sent.
    pub kind: String,
    /// The installing program, the imported path, or the registry or mirror.
    pub source: String,
    /// The id of the OpenPGP key that signed the package's checksum file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signing_key: Option<String>,
    /// The users who have uploaded this zip and claimed that it came from `source`. Nothing checks that claim.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub uids: BTreeSet<u32>,
    /// The users from whom a shared mount hid the package, and whose clients have then installed the same files.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub installers: BTreeSet<u32>,
    /// How each user's source identified the zip of these files, where the store cannot compute that: by the hash of a
    /// zip that the store never had, or by an `ETag`. Keyed by uid or [`OWNER`]; others trust only the owner's entry.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub zip_ids: BTreeMap<String, String>,
    /// Whether the package needed credentials, or was not world-readable. A shared mount hides it from other users.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_private: bool,
    /// Who installed or uploaded the package. `None` means the store's owner.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uid: Option<u32>,
    /// If `None`, the rank follows from `kind` and from whether there was a zip.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rank: Option<Rank>,
    /// Whether a fetch matched the zip to a hash from its source or a lock file. Used only to publish; never stored.
    #[serde(skip)]
    pub is_checked: bool,
    /// Whether the sender must not count as the store's owner, even with that uid. Used only to publish; never stored.
    #[serde(skip)]
    pub is_from_guest: bool,
}

impl Origin {
    pub fn new(kind: &str, source: impl Into<String>) -> Self {
        Self { kind: kind.to_owned(), source: source.into(), ..Self::default() }
    }

    /// Whether the store's owner fetched the package from its source.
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

    /// Returns the [zip ids](Self::zip_ids) that `uid` can trust: the owner's and its own.
    pub fn zip_ids_for(&self, uid: u32) -> impl Iterator<Item = &String> {
        [self.zip_ids.get(OWNER), self.zip_ids.get(&uid.to_string())].into_iter().flatten()
    }

    /// Whether `uid` can trust the package to be from its source: the owner or `uid` supplied its zip, or a zip id.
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
    /// Whether a package with other contents, vouched for by `new`, may replace this one. `owner` is the store's uid.
    pub fn gives_way_to(self, new: Self, owner: u32) -> bool {
        let uid = |voucher: Self| voucher.origin.uid.unwrap_or(owner);
        let is_verified_fetch: bool = new.rank == Rank::Verified && new.origin.is_fetch() && new.origin.is_checked;
        match self.rank {
            // A path is adopted again if a client changed it while nothing was mounted. The later contents win.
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
