use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;

use super::output;
use super::places::StorePlace;
use crate::package::{Kind, Origin, Package, PackageId, Rank, Selector};
use crate::store::git_mirrors::GitMirror;
use crate::store::{Generation, Leases, Store};
use crate::text;

/// List the cached providers, TFLint plugins and modules
///
/// The rank says how far a package is trusted. The best is verified: providerfs had its zip itself.
#[derive(clap::Args)]
pub struct List {
    /// Only these: [HOST/]NAMESPACE/TYPE[@CONSTRAINT], with * for any name
    #[arg(value_name = "PACKAGE")]
    packages: Vec<Selector>,

    /// Only the git mirrors
    #[arg(long, conflicts_with = "packages")]
    modules: bool,

    /// Print a JSON array: of the packages, with hashes, or with --modules of the git mirrors
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Row<'a> {
    kind: &'static str,
    address: &'a str,
    version: Option<&'a str>,
    platform: Option<&'a str>,
    path: &'a str,
    h1: &'a str,
    zh: Option<&'a str>,
    zip_h1: Option<&'a str>,
    size: u64,
    origin: &'a Origin,
    rank: Rank,
    added: Timestamp,
    last_used: Option<Timestamp>,
    open: bool,
    pinned: bool,
    /// The path of the package's shared copy, if it has one.
    copy: Option<String>,
}

impl<'a> Row<'a> {
    fn new(store: &Store, package: &'a Package, open: bool, pinned: bool) -> Self {
        Self {
            kind: match package.id.kind() {
                Kind::Provider => "provider",
                Kind::TflintPlugin => "tflint-plugin",
            },
            address: package.id.address(),
            version: package.id.version(),
            platform: package.id.platform(),
            path: package.id.path(),
            h1: &package.h1,
            zh: package.zh.as_deref(),
            zip_h1: package.zip_h1.as_deref(),
            size: package.size(),
            origin: &package.origin,
            rank: store.rank(package),
            added: package.added,
            // A mount records a use just after the open, so an open package may have no record yet.
            last_used: store.last_use(package).or_else(|| open.then(Timestamp::now)),
            open,
            pinned,
            copy: store.copy_of(&package.id).map(|path| path.display().to_string()),
        }
    }

    fn cells(&self) -> [String; 9] {
        let used: String = if self.open {
            "open now".to_owned()
        } else {
            self.last_used.map_or_else(|| "never".to_owned(), output::ago)
        };
        [
            self.address.to_owned(),
            self.version.unwrap_or("-").to_owned(),
            self.platform.unwrap_or("(tflint)").to_owned(),
            text::size(self.size) + if self.copy.is_some() { " + copy" } else { "" },
            used + if self.pinned { ", pinned" } else { "" },
            self.rank.to_string(),
            output::ago(self.added),
            self.origin.signing_key.clone().unwrap_or_else(|| "-".to_owned()),
            format!("{} {}", self.origin.kind, self.origin.source),
        ]
    }
}

#[derive(Serialize)]
struct MirrorRow {
    url: String,
    size: u64,
    public: bool,
    last_used: Option<Timestamp>,
}

fn mirror_rows(store: &Store) -> Vec<MirrorRow> {
    let row = |mirror: GitMirror| MirrorRow {
        url: mirror.name(),
        size: mirror.size(),
        public: mirror.record().is_some_and(|record| record.is_public),
        last_used: mirror.last_use().and_then(|time| time.try_into().ok()),
    };
    let mut rows: Vec<MirrorRow> = store.git_mirrors().into_iter().map(row).collect();
    rows.sort_by(|a, b| a.url.cmp(&b.url));
    rows
}

fn print_mirrors(rows: Vec<MirrorRow>) -> Result<()> {
    let cells = |MirrorRow { url, size, public, last_used }: MirrorRow| {
        let used: String = last_used.map_or_else(|| "never".to_owned(), output::ago);
        [url, text::size(size), used, if public { "public" } else { "private" }.to_owned()]
    };
    output::table(["MODULE REPOSITORY", ">SIZE", "LAST USED", "ACCESS"], rows.into_iter().map(cells))
}

impl List {
    pub fn run(self, store: &StorePlace) -> Result<()> {
        let store: Store = store.open()?;
        let mirrors: Vec<MirrorRow> = if self.packages.is_empty() { mirror_rows(&store) } else { Vec::new() };
        if self.modules {
            return if self.json { output::json(&mirrors) } else { print_mirrors(mirrors) };
        }
        let generation: Arc<Generation> = store.current()?;
        let leases: Arc<Leases> = store.leases()?;
        let pins: BTreeSet<PackageId> = store.pins()?;
        let is_wanted = |package: &&Arc<Package>| {
            self.packages.is_empty() || self.packages.iter().any(|one| one.matches(&package.id))
        };
        let mut packages: Vec<&Arc<Package>> = generation.packages.values().filter(is_wanted).collect();
        packages.sort_by_cached_key(|package| package.id.sort_key());
        let running: BTreeSet<PackageId> = store.running_copies();
        let mut rows: Vec<Row<'_>> = Vec::new();
        for package in packages {
            let is_open: bool = running.contains(&package.id) || leases.runs(package)?;
            rows.push(Row::new(&store, package, is_open, pins.contains(&package.id)));
        }
        if self.json {
            return output::json(&rows);
        }
        if rows.is_empty() {
            tracing::info!(
                "no {}packages in {}",
                if self.packages.is_empty() { "" } else { "such " },
                store.root().display()
            );
        } else {
            output::table(
                ["PACKAGE", "VERSION", "PLATFORM", ">SIZE", "LAST USED", "RANK?", "ADDED?", "SIGNED BY?", "ORIGIN?"],
                rows.iter().map(Row::cells),
            )?;
        }
        if mirrors.is_empty() {
            return Ok(());
        }
        output::print(if rows.is_empty() { "" } else { "\n" })?;
        print_mirrors(mirrors)
    }
}
