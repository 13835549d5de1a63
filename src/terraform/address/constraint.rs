//! Version constraints, as the clients read them in `required_providers`.

use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;

use super::{Invalid, Version};

/// The variants are in the order in which a lock file lists terms with the same version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Operator {
    Above,
    AtLeast,
    Exactly,
    /// `~> 1.2.3`
    SameMinor,
    /// `~> 1.2` and `~> 1`
    SameMajor,
    AtMost,
    Below,
    Not,
}

/// Longer spellings come first, so that `>=` is not read as `>`.
const OPERATORS: [(&str, Operator); 8] = [
    (">=", Operator::AtLeast),
    ("<=", Operator::AtMost),
    ("!=", Operator::Not),
    ("~>", Operator::SameMinor),
    ("~>", Operator::SameMajor),
    (">", Operator::Above),
    ("<", Operator::Below),
    ("=", Operator::Exactly),
];

/// Terms that must all hold, sorted and without repeats. With none, any release will do.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Constraint(Vec<(Version, Operator)>);

impl Constraint {
    pub fn exactly(version: Version) -> Self {
        Self(vec![(version, Operator::Exactly)])
    }

    /// Adds the terms of another constraint, as the clients do for each module that names a provider.
    pub fn add(&mut self, other: Self) {
        self.0.extend(other.0);
        self.0.sort();
        self.0.dedup();
    }

    /// The only version that the constraint allows, if it has an `=` term.
    pub fn exact(&self) -> Option<&Version> {
        let (version, _) = self.0.iter().find(|(_, operator)| *operator == Operator::Exactly)?;
        Some(version).filter(|version| self.allows(version))
    }

    /// Whether a client could choose this version. A prerelease is allowed only if an `=` term names it.
    pub fn allows(&self, version: &Version) -> bool {
        let is_named = || self.0.iter().any(|(_, operator)| *operator == Operator::Exactly);
        // The clients use 0.0.0 for "no version".
        let is_unset: bool = version.numbers == [0; 3] && version.prerelease.is_empty() && version.metadata.is_empty();
        !is_unset && (version.prerelease.is_empty() || is_named()) && self.covers(version)
    }

    /// Whether every term holds.
    pub fn covers(&self, version: &Version) -> bool {
        let holds = |(bound, operator): &(Version, Operator)| {
            let order: Ordering = version.precedence(bound);
            // A prerelease of the next version is still below it.
            let is_below = |numbers: [u64; 3]| {
                version.numbers < numbers || (version.numbers == numbers && !version.prerelease.is_empty())
            };
            let [major, minor, _] = bound.numbers;
            match operator {
                Operator::Above => order.is_gt(),
                Operator::AtLeast => order.is_ge(),
                Operator::Exactly => version == bound,
                Operator::SameMinor => order.is_ge() && is_below([major, minor.saturating_add(1), 0]),
                Operator::SameMajor => order.is_ge() && is_below([major.saturating_add(1), 0, 0]),
                Operator::AtMost => order.is_le(),
                Operator::Below => order.is_lt(),
                Operator::Not => version != bound,
            }
        };
        self.0.iter().all(holds)
    }

    pub fn pick<'a>(&self, versions: impl IntoIterator<Item = &'a Version>) -> Option<&'a Version> {
        versions.into_iter().filter(|version| self.allows(version)).max()
    }
}

fn term(text: &str) -> Option<(Version, Operator)> {
    let marked = OPERATORS.iter().find_map(|(mark, operator)| Some((text.strip_prefix(mark)?, *operator)));
    let (rest, operator): (&str, Operator) = marked.unwrap_or((text, Operator::Exactly));
    let has_patch: bool = rest.split(['-', '+']).next()?.split('.').count() == 3;
    let operator: Operator = if operator == Operator::SameMinor && !has_patch { Operator::SameMajor } else { operator };
    Some((rest.strip_prefix(' ').unwrap_or(rest).parse().ok()?, operator))
}

impl FromStr for Constraint {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let rule: &str = "join terms such as 1.2.3, >= 1.2, != 1.4.0 or ~> 1.2 with commas, and use no v, ^, * or ||";
        let terms: Option<Vec<(Version, Operator)>> = text.split(',').map(str::trim).map(term).collect();
        let mut terms = terms.ok_or_else(|| Invalid::new("version constraint", text, rule))?;
        terms.sort();
        terms.dedup();
        Ok(Self(terms))
    }
}

/// Writes the canonical form that a lock file must have.
impl fmt::Display for Constraint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (version, operator)) in self.0.iter().enumerate() {
            formatter.write_str(if index == 0 { "" } else { ", " })?;
            if let Some((mark, _)) = OPERATORS.iter().find(|(mark, other)| other == operator && *mark != "=") {
                write!(formatter, "{mark} ")?;
            }
            let [major, minor, _] = version.numbers;
            let full: String = version.to_string();
            match operator {
                Operator::SameMajor => write!(
                    formatter,
                    "{}",
                    full.replacen(&format!("{major}.{minor}.0"), &format!("{major}.{minor}"), 1)
                )?,
                _ => formatter.write_str(&full)?,
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lock_file_form() {
        for (typed, normal) in [
            ("~> 6, >=5.81", ">= 5.81.0, ~> 6.0"),
            ("= 1, 1.0.0", "1.0.0"),
            ("< 2, ~> 2.0, ~> 2.0.0, >= 2, != 2, 2", ">= 2.0.0, 2.0.0, ~> 2.0.0, ~> 2.0, < 2.0.0, != 2.0.0"),
        ] {
            assert_eq!(typed.parse::<Constraint>().unwrap().to_string(), normal);
        }
    }
}
