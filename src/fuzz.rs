//! What must hold of each parser, for any input. `tests/fuzz/run` feeds these to libFuzzer, and the
//! unit test below feeds them seeded mutations of the same samples.

#![allow(clippy::unwrap_used, clippy::indexing_slicing, reason = "a panic is how a check fails")]

use std::fmt::{Debug, Display};
use std::path::Path;
use std::str::FromStr;

use crate::fetch::remote;
use crate::package::executable::{self, Target};
use crate::package::{Origin, PackageId, Selector};
use crate::store::import::{self, Form, Source};
use crate::store::{Cause, Limits, Store};
use crate::terraform::address::{Address, Constraint, Host, Platform, Version};
use crate::terraform::config::{Client, Config, Location, OciRepository};
use crate::terraform::{go_json, lockfile};
use crate::text::progress::Silent;
use crate::text::units;
use crate::{cli, text};

pub struct Check {
    pub name: &'static str,
    /// Returns whether the input was accepted.
    pub run: fn(&[u8]) -> bool,
}

pub const CHECKS: [Check; 11] = [
    Check { name: "address", run: address },
    Check { name: "version", run: version },
    Check { name: "constraint", run: constraint },
    Check { name: "manifest", run: manifest },
    Check { name: "config", run: config },
    Check { name: "reply", run: reply },
    Check { name: "key", run: key },
    Check { name: "lockfile", run: lock_file },
    Check { name: "options", run: options },
    Check { name: "executable", run: headers },
    Check { name: "zip", run: zip },
];

/// What parses is printed in a form that parses to the same.
fn round_trip<T: FromStr<Err: Debug> + Display + PartialEq + Debug>(text: &str) -> Option<T> {
    let value: T = text.parse().ok()?;
    assert_eq!(value.to_string().parse::<T>().unwrap(), value, "{text:?}");
    Some(value)
}

fn address(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    let _ =
        (text.parse::<Selector>(), text.parse::<PackageId>().map(|id| id.to_string()), round_trip::<Platform>(&text));
    assert!(!text::printable(&text).contains(text::is_unprintable));
    let Some(address) = round_trip::<Address>(&text) else { return false };
    let name: String = address.to_string();
    assert!(name.split('/').count() == 3 && name.split('/').all(|part| !part.starts_with('.')), "{text:?}");
    assert_eq!(Host::from_ascii(&address.host.to_ascii()).as_ref(), Ok(&address.host), "{text:?}");
    true
}

fn version(bytes: &[u8]) -> bool {
    let versions: Vec<Version> = String::from_utf8_lossy(bytes).split(' ').take(8).filter_map(round_trip).collect();
    for (a, b) in versions.iter().flat_map(|a| versions.iter().map(move |b| (a, b))) {
        assert_eq!((a.cmp(b), a == b), (b.cmp(a).reverse(), a.cmp(b).is_eq()));
        assert!(versions.iter().all(|c| !(a < b && b < c) || a < c), "{versions:?}");
    }
    !versions.is_empty()
}

fn constraint(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    let Some(constraint) = round_trip::<Constraint>(&text) else { return false };
    let named: Vec<Version> =
        text.split([',', '<', '>', '=', '!']).filter_map(|word| word.trim().parse().ok()).collect();
    assert!(constraint.exact().is_none_or(|only| constraint.pick(&named) == Some(only)), "{text:?}");
    true
}

fn manifest(bytes: &[u8]) -> bool {
    let scratch = tempfile::tempdir_in("/dev/shm").unwrap();
    let store: Store = Store::open(scratch.path()).unwrap();
    std::fs::write(scratch.path().join("generations/1.json"), bytes).unwrap();
    std::fs::write(scratch.path().join("current"), "1").unwrap();
    let Ok(generation) = store.current() else { return false };
    let _ =
        (generation.size(), generation.entries("").count(), store.history(9).unwrap(), store.verify(&Silent).unwrap());
    for file in generation.packages.values().flat_map(|package| &package.files) {
        assert!(Path::new(&file.path).components().all(|part| matches!(part, std::path::Component::Normal(_))));
    }
    let (none, zero) = (Default::default(), std::time::Duration::ZERO);
    let limits: Limits =
        Limits { max_size: Some(0), older_than: Some(zero), min_idle: zero, locked: none, generations: 1 };
    store.collect(&limits, true, Cause::command("")).is_ok()
}

fn config(bytes: &[u8]) -> bool {
    let mut config: Config = Config::default();
    let outcome = config.add(Client::OpenTofu, Path::new("file"), &String::from_utf8_lossy(bytes));
    let address: Address = "a/b".parse().unwrap();
    for method in config.methods.iter().flatten().filter(|method| method.covers(&address)) {
        if let Location::Oci(template) = &method.location
            && let Ok(repository) = OciRepository::of(template, &address)
        {
            assert!(
                !repository.to_string().contains(['@', '?', '#', '\\']) && !repository.path.contains("/."),
                "{template:?}"
            );
        }
    }
    outcome.is_ok() && config.faults().next().is_none()
}

/// Whatever is JSON is read, and so is what it was read as.
fn reply(bytes: &[u8]) -> bool {
    let _ = remote::next_page(&String::from_utf8_lossy(bytes));
    let Ok(value) = go_json::parse::<serde_json::Value>(bytes) else {
        assert!(serde_json::from_slice::<serde_json::Value>(bytes).is_err());
        return false;
    };
    assert!(go_json::parse::<serde_json::Value>(value.to_string().as_bytes()).is_ok());
    true
}

fn key(bytes: &[u8]) -> bool {
    remote::read_keys(&String::from_utf8_lossy(bytes)).is_some()
}

fn lock_file(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    let outcome = lockfile::parse(&text);
    assert!(
        outcome.as_ref().err().is_none_or(|fault| (1..=text::line_at(&text, text.len())).contains(&fault.line)),
        "{text:?}"
    );
    outcome.is_ok()
}

/// Whatever fstab asks for must reach the server unchanged.
fn options(bytes: &[u8]) -> bool {
    let text: String = String::from_utf8_lossy(bytes).into_owned();
    let _ = (units::size(&text), units::duration(&text));
    // That flag's parser looks host names up.
    if text.contains("metrics") {
        return false;
    }
    let words =
        |start: &str, rest: Vec<String>| start.split(' ').map(str::to_owned).chain(rest).collect::<Vec<String>>();
    let Some(flags) = cli::mount_flags(words("providerfs fstab store dir -o", vec![text.clone()])) else {
        return false;
    };
    assert_eq!(cli::mount_flags(words("providerfs mount", flags.clone())), Some(flags), "{text:?}");
    true
}

/// Nothing is read past the end, and more bytes never make a whole file look cut.
fn headers(bytes: &[u8]) -> bool {
    let read_at = |buffer: &mut [u8], offset: u64| {
        buffer.copy_from_slice(&bytes[offset as usize..][..buffer.len()]);
        Ok(())
    };
    let length: u64 = bytes.len() as u64;
    let declared: u64 = executable::declared_length(&read_at, length).unwrap();
    if (1..=length).contains(&declared) {
        assert_eq!(executable::declared_length(&read_at, declared).unwrap(), declared);
    }
    Target::read(&read_at, length).is_some_and(|target| !target.to_string().is_empty())
}

/// A zip that is accepted can be published and read back, and one that is not leaves nothing.
fn zip(bytes: &[u8]) -> bool {
    let scratch = tempfile::tempdir_in("/dev/shm").unwrap();
    let store: Store = Store::open(&scratch.path().join("store")).unwrap();
    let source: Source =
        Source { id: "h/n/t/1.0.0/a_b".parse().unwrap(), path: scratch.path().join("zip"), form: Form::Zip(None) };
    std::fs::write(&source.path, bytes).unwrap();
    let hashed =
        import::unpack(&source, Origin::new("", ""), None, &Silent).map(|candidate| candidate.package.h1.clone());
    let report = import::import(&store, &[source], import::Mode::Add, Cause::command(""), &Silent).unwrap();
    assert!(store.verify(&Silent).unwrap().packages.is_empty());
    assert_eq!(scratch.path().join("store/staging").read_dir().unwrap().count(), 0);
    match &report.results[0] {
        Ok((package, _)) => assert_eq!(hashed.unwrap(), package.h1),
        Err(_) => assert_eq!(store.size().unwrap(), 0),
    }
    report.results[0].is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mutate(random: &mut fastrand::Rng, samples: &[Vec<u8>]) -> Vec<u8> {
        let mut bytes = random.choice(samples).unwrap().clone();
        for _ in 0..random.usize(1..4) {
            let (at, other) = (random.usize(..=bytes.len()), random.choice(samples).unwrap());
            let end = (at + random.usize(..4)).min(bytes.len());
            let piece: Vec<u8> = match random.u8(..4) {
                0 => vec![],
                1 => (at..end).map(|_| random.u8(..)).collect(),
                2 => vec![*random.choice(b"\0\xff09./-+\"{[,").unwrap(); end - at],
                _ => other.iter().skip(random.usize(..other.len())).take(random.usize(..12)).copied().collect(),
            };
            bytes.splice(at..end, piece);
        }
        bytes
    }

    #[test]
    fn mutated_samples_break_no_check() {
        for check in CHECKS {
            let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fuzz/samples").join(check.name);
            let mut samples: Vec<Vec<u8>> =
                directory.read_dir().unwrap().map(|one| std::fs::read(one.unwrap().path()).unwrap()).collect();
            samples.sort();
            samples.iter().for_each(|sample| _ = (check.run)(sample));
            let mut random = fastrand::Rng::with_seed(1);
            let accepted = (0..1000).filter(|_| (check.run)(&mutate(&mut random, &samples))).count();
            assert!((10..1000).contains(&accepted), "{}: {accepted} of 1000 were accepted", check.name);
        }
    }
}
