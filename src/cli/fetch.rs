//! `fetch` and `run --prefetch`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::Result;
use serde_json::{Value, json};

use super::places::StorePlace;
use super::progress::Bars;
use super::{Reported, arrival, output};
use crate::fetch::remote::Mirror;
use crate::fetch::{self, Demand, Fetched, Report, Sources};
use crate::store::{Cause, Outcome, Store};
use crate::terraform::address::{Address, Constraint, Invalid, Platform};
use crate::terraform::config::{self, Client, Location};
use crate::terraform::lockfile::{self, LockFile};
use crate::text;

/// `[HOST/]NAMESPACE/TYPE[@CONSTRAINT]`. The address stays a string, because the default host depends on the client.
#[derive(Clone)]
struct Requirement {
    address: String,
    constraint: Constraint,
}

impl FromStr for Requirement {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (address, constraint): (&str, &str) = text.split_once('@').unwrap_or((text, "latest"));
        address.trim().parse::<Address>()?;
        let constraint: Constraint = if constraint == "latest" { Constraint::default() } else { constraint.parse()? };
        Ok(Self { address: address.trim().to_owned(), constraint })
    }
}

/// Download providers ahead of time
///
/// Sources and credentials come from the client's CLI configuration. A stored package is downloaded
/// once more if neither an earlier fetch nor a lock file vouches for it. A package that cannot be fetched is reported, the others still arrive, and the exit
/// status is 1.
#[derive(Default, clap::Args)]
pub struct Fetch {
    /// [HOST/]NAMESPACE/TYPE[@CONSTRAINT], such as hashicorp/aws@'~> 5.0'
    #[arg(value_name = "PACKAGE", required_unless_present = "lock")]
    packages: Vec<Requirement>,

    /// Fetch what these lock files name; a directory is searched for .terraform.lock.hcl
    #[arg(long, value_name = "PATH", num_args = 1..)]
    lock: Vec<PathBuf>,

    /// The platform to fetch for; may repeat [default: this machine's]
    #[arg(long, value_name = "OS_ARCH", value_delimiter = ',')]
    platform: Vec<Platform>,

    /// Take everything from this network mirror, whatever the CLI configuration says
    #[arg(long, value_name = "URL", value_parser = Mirror::check_url)]
    mirror: Option<url::Url>,

    /// Whose configuration, rules and default registry to follow [default: OpenTofu's for its own
    /// registry or if only tofu is on PATH, else Terraform's]
    #[arg(long)]
    client: Option<Client>,

    /// Only warn of what cannot be fetched, and exit 0: the clients can still install it
    #[arg(long)]
    optional: bool,

    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

/// Each package or lock file that failed, with its error message.
pub type Failures = Vec<(String, String)>;

impl Fetch {
    pub fn run(self, store: &StorePlace) -> Result<()> {
        match fetch::contain(|| self.fetch_and_report(store)) {
            Err(error) if self.optional => tracing::warn!("nothing more was fetched: {error:#}"),
            outcome => outcome?,
        }
        Ok(())
    }

    fn fetch_and_report(&self, store: &StorePlace) -> Result<()> {
        let store: Store = store.open()?;
        let (report, failures) = self.fetch(&store)?;
        let announce = |one: &Fetched| arrival::announce(&store, &one.package, &one.outcome);
        let packages: Vec<Value> = report.fetched.iter().map(announce).collect();
        for (_, message) in &failures {
            if self.optional { tracing::warn!("{message}") } else { tracing::error!("{message}") }
        }
        if self.json {
            let errors: Vec<Value> =
                failures.iter().map(|(source, error)| json!({ "source": source, "error": error })).collect();
            output::json(&json!({ "generation": report.generation, "packages": packages, "errors": errors }))?;
        }
        if failures.is_empty() || self.optional { Ok(()) } else { Err(Reported.into()) }
    }

    fn fetch(&self, store: &Store) -> Result<(Report, Failures)> {
        let default_host: &str = self.client.unwrap_or_else(Client::installed).default_host();
        let mut demands: Vec<Demand> = Vec::new();
        for Requirement { address, constraint } in &self.packages {
            demands.push(Demand {
                address: Address::parse_on(default_host, address)?,
                constraint: constraint.clone(),
                lock: None,
            });
        }
        let mut reason: Vec<String> = demands.iter().map(Demand::to_string).collect();
        reason.extend(self.lock.iter().map(|path| format!("--lock {}", path.display())));
        let (files, unread) = read_lock_files(&self.lock);
        demands.extend(files.into_iter().flat_map(Demand::all_of));

        let sources: Sources =
            Sources::new(self.client, self.mirror.as_ref().map(|url| Location::Network(url.to_string())));
        let platforms: Vec<Platform> =
            if self.platform.is_empty() { vec![Platform::native()] } else { self.platform.clone() };
        let cause: Cause = Cause::command(format!("fetch {}", text::some_of(reason, 5)));
        let report: Report =
            fetch::Fetch { store, sources: &sources, progress: &Bars, cause }.run(&demands, &platforms)?;
        self.warn_of_incomplete_locks(&report);
        let failed =
            report.failures.iter().map(|(what, error)| (what.clone(), format!("cannot fetch {what}: {error}")));
        let failures: Failures = unread.into_iter().chain(failed).collect();
        Ok((report, failures))
    }

    fn warn_of_incomplete_locks(&self, report: &Report) {
        let incomplete: Vec<&Fetched> = report.fetched.iter().filter(|one| !one.incomplete_locks.is_empty()).collect();
        let Some(Fetched { package: first, .. }) = incomplete.first() else { return };
        let files: BTreeSet<&Path> =
            incomplete.iter().flat_map(|one| &one.incomplete_locks).map(|lock| lock.path.as_path()).collect();
        let platforms: BTreeSet<&str> = incomplete.iter().filter_map(|one| one.package.id.platform()).collect();
        let platforms: String = Vec::from_iter(platforms).join(",");
        let mut command: String = format!("providerfs lock --platform {platforms}");
        // Like `terraform providers lock`, `providerfs lock` ignores configured mirrors, so name the mirror.
        if first.origin.is_fetch() && first.origin.source.contains('/') && !first.origin.source.starts_with("oci://") {
            // A mirror's URL can hold a token and is not recorded in full, so show a placeholder for it.
            let mirror: &str =
                if first.origin.source.starts_with("https://") { "MIRROR_URL" } else { &first.origin.source };
            command += &format!(" --mirror {}", text::shell_word(mirror));
        }
        for path in &self.lock {
            command += &format!(" {}", text::shell_path(path));
        }
        tracing::warn!(
            "an h1: hash for {platforms} is missing from {}, so a client without the wrapper downloads again; run `{command}`",
            text::count(files.len(), "lock file")
        );
    }
}

/// Reads the lock files at and under `paths`. Returns them, and a failure for each that cannot be read.
pub fn read_lock_files(paths: &[PathBuf]) -> (Vec<LockFile>, Failures) {
    let (files, errors) = lockfile::read_all(paths);
    if !paths.is_empty() && files.is_empty() && errors.is_empty() {
        tracing::warn!(
            "there is no .terraform.lock.hcl under {}",
            text::some_of(paths.iter().map(|path| path.display()), 5)
        );
    }
    (files, errors.iter().map(|error| (error.path().display().to_string(), error.to_string())).collect())
}

/// Fetches what the lock files under the working directory name. Failures only warn, as the client can still install.
pub fn prefetch(store: Result<Store>, program: &Path) {
    let is_tofu: bool = Client::of_program(program) == Client::OpenTofu;
    if let Some(path) = [Client::Terraform, Client::OpenTofu].into_iter().find_map(config::streamed_input) {
        tracing::warn!(
            "nothing was prefetched: {} is a pipe or a device, which only the client may read",
            path.display()
        );
        return;
    }
    let fetch: Fetch =
        Fetch { lock: vec![".".into()], client: is_tofu.then_some(Client::OpenTofu), ..Fetch::default() };
    match store.and_then(|store| anyhow::Ok((fetch::contain(|| fetch.fetch(&store))?, store))) {
        Ok(((report, failures), store)) => {
            report
                .fetched
                .iter()
                .filter(|one| one.outcome != Outcome::Present)
                .for_each(|one| drop(arrival::announce(&store, &one.package, &one.outcome)));
            failures.iter().for_each(|(_, message)| tracing::warn!("{message}"));
        }
        Err(error) => tracing::warn!("nothing was prefetched: {error:#}"),
    }
}
