//! Provider versions. They are close to SemVer, but parse more loosely and order differently.

use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;

use super::{Invalid, decimal};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Version {
    pub numbers: [u64; 3],
    pub prerelease: String,
    pub metadata: String,
}

impl Version {
    /// The clients' order, in which metadata plays no part.
    pub fn precedence(&self, other: &Self) -> Ordering {
        self.numbers.cmp(&other.numbers).then_with(|| match (self.prerelease.as_str(), other.prerelease.as_str()) {
            (ours, theirs) if ours == theirs => Ordering::Equal,
            ("", _) => Ordering::Greater,
            (_, "") => Ordering::Less,
            (ours, theirs) => compare_prereleases(ours, theirs),
        })
    }
}

fn compare_prereleases(mut ours: &str, mut theirs: &str) -> Ordering {
    loop {
        match (ours.split_once('.'), theirs.split_once('.')) {
            (None, None) => return compare_parts(ours, theirs),
            // Unlike SemVer, the prerelease that is on its last part is lower, whatever that part is.
            (None, Some(_)) => return Ordering::Less,
            (Some(_), None) => return Ordering::Greater,
            (Some((our_part, _)), Some((their_part, _))) if our_part != their_part => {
                return compare_parts(our_part, their_part);
            }
            (Some((_, our_rest)), Some((_, their_rest))) => (ours, theirs) = (our_rest, their_rest),
        }
    }
}

fn compare_parts(ours: &str, theirs: &str) -> Ordering {
    let rank = |part: &str| -> (bool, usize) {
        let numeric: bool = part.bytes().all(|byte| byte.is_ascii_digit());
        (!numeric, if numeric { part.len() } else { 0 })
    };
    rank(ours).cmp(&rank(theirs)).then_with(|| ours.cmp(theirs))
}

impl Ord for Version {
    fn cmp(&self, other: &Self) -> Ordering {
        self.precedence(other).then_with(|| self.metadata.cmp(&other.metadata))
    }
}

impl PartialOrd for Version {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl FromStr for Version {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let invalid = || Invalid::new("version", text, "write 1.2.3, 1.2.3-beta1 or 1.2.3+meta, with no leading \"v\"");
        let (rest, metadata) = split_suffix(text, '+').ok_or_else(invalid)?;
        let (rest, prerelease) = split_suffix(rest, '-').ok_or_else(invalid)?;
        let mut numbers: [u64; 3] = [0; 3];
        for (index, part) in rest.split('.').enumerate() {
            *numbers.get_mut(index).ok_or_else(invalid)? = decimal(part).ok_or_else(invalid)?;
        }
        Ok(Self { numbers, prerelease: prerelease.to_owned(), metadata: metadata.to_owned() })
    }
}

fn split_suffix(text: &str, mark: char) -> Option<(&str, &str)> {
    let Some((rest, suffix)) = text.split_once(mark) else {
        return Some((text, ""));
    };
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'.' || byte == b'-';
    (!suffix.is_empty() && suffix.bytes().all(allowed)).then_some((rest, suffix))
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [major, minor, patch] = self.numbers;
        write!(formatter, "{major}.{minor}.{patch}")?;
        for (mark, suffix) in [('-', &self.prerelease), ('+', &self.metadata)] {
            if !suffix.is_empty() {
                write!(formatter, "{mark}{suffix}")?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn canonical_form() {
        for (typed, canonical) in
            [("1", "1.0.0"), ("1.02", "1.2.0"), ("6.0.0-beta1", "6.0.0-beta1"), ("1-a-b+c.d", "1.0.0-a-b+c.d")]
        {
            assert_eq!(typed.parse::<Version>().unwrap().to_string(), canonical);
        }
        for typed in ["", "v1.0.0", "1.0.0.0", "1.x", " 1", "1.0.0-", "1+", "1..2", "1-a_b", "18446744073709551616"] {
            assert!(typed.parse::<Version>().is_err(), "{typed:?}");
        }
    }

    #[test]
    fn order() {
        let ascending =
            ["0.9.0", "1.0.0-2", "1.0.0-10", "1.0.0-rc", "1.0.0-beta.2", "1.0.0-beta.10", "1.0.0", "1.2.0", "1.10.0"];
        for pair in ascending.windows(2) {
            assert!(pair[0].parse::<Version>().unwrap() < pair[1].parse().unwrap(), "{pair:?}");
        }
    }
}
