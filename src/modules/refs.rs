//! A repository's branches and tags, in the form of the two files in which a bare repository has them.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use super::git::{Git, GitFailure};

/// The length of a SHA-1 id. A repository with longer ids would need a `config` file too, and is not mirrored.
const ID_LENGTH: usize = 40;

pub fn is_full_id(text: &str) -> bool {
    text.len() == ID_LENGTH && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

#[derive(Debug, PartialEq)]
pub struct Refs {
    /// Names the default branch.
    head: String,
    /// A line `ID NAME` for each branch and tag.
    packed: String,
}

impl Refs {
    /// What the host told a fresh clone. `None` if the repository is empty, or does not use SHA-1.
    pub fn of_clone(git: &Git, clone: &Path) -> Result<Option<Self>, GitFailure> {
        let format: &str = "--format=%(objectname) %(refname) %(symref)";
        Ok(Self::parse(&git.run_in(clone, &["for-each-ref", format, "refs/remotes", "refs/tags"])?))
    }

    fn parse(listing: &str) -> Option<Self> {
        // The remote is not always called `origin`.
        let on_host = |name: &str| match name.strip_prefix("refs/remotes/").and_then(|rest| rest.split_once('/')) {
            Some((_, branch)) => format!("refs/heads/{branch}"),
            None => name.to_owned(),
        };
        let mut refs = Self { head: "ref: refs/heads/none\n".to_owned(), packed: String::new() };
        for line in listing.lines() {
            match line.split(' ').collect::<Vec<&str>>()[..] {
                [id, name, ""] if is_full_id(id) => refs.packed += &format!("{id} {}\n", on_host(name)),
                [id, _, default] if is_full_id(id) => refs.head = format!("ref: {}\n", on_host(default)),
                _ => return None,
            }
        }
        (!refs.packed.is_empty()).then_some(refs)
    }

    pub fn read(repository: &Path) -> io::Result<Self> {
        let read = |name: &str| std::fs::read_to_string(repository.join(name));
        Ok(Self { head: read("HEAD")?, packed: read("packed-refs")? })
    }

    pub fn write(&self, repository: &Path) -> io::Result<()> {
        std::fs::write(repository.join("HEAD"), &self.head)?;
        std::fs::write(repository.join("packed-refs"), &self.packed)
    }

    /// Whether the output of `ls-remote` has each of these refs.
    pub fn are_all_in(&self, listing: &str) -> bool {
        let listed: BTreeSet<String> = listing.lines().map(|line| line.replace('\t', " ")).collect();
        self.packed.lines().all(|line| listed.contains(line))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clones_refs_become_the_hosts() {
        let (a, b) = ("a".repeat(40), "b".repeat(40));
        let listing =
            format!("{a} refs/remotes/up/HEAD refs/remotes/up/x/y\n{a} refs/remotes/up/x/y \n{b} refs/tags/v \n");
        let refs = Refs::parse(&listing).unwrap();
        assert_eq!(refs.head, "ref: refs/heads/x/y\n");
        assert!(refs.are_all_in(&format!("{a}\trefs/heads/x/y\n{b}\trefs/tags/v\n{a}\trefs/tags/w\n")));
        assert!(!refs.are_all_in(&format!("{a}\trefs/heads/x/y\n{a}\trefs/tags/v\n")));
        assert_eq!([Refs::parse(""), Refs::parse(&format!("{a}aa refs/tags/v \n"))], [None, None]);
    }
}
