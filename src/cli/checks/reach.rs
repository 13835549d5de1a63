//! The check that each client is reached through the wrapper, however it is started.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use jiff::{SignedDuration, Timestamp};
use walkdir::WalkDir;

use super::{Level, Verdict, fine, or_fine};
use crate::cli::output;
use crate::store::runs::Run;
use crate::terraform::config;
use crate::terraform::programs::{is_client_name, is_real_client};
use crate::terraform::project::scanner::{self, Item};
use crate::text;
use crate::wrapper::in_place::script;
use crate::wrapper::{self, mise};

const USE_ENV: &str = "run `eval \"$(providerfs env)\"`, or start clients with `providerfs run`";
/// Bounds the search for Terragrunt's files, since `doctor` may be run in a home directory.
const MAX_ENTRIES: usize = 20_000;
const MAX_FILE_SIZE: u64 = 1 << 20;

/// How long a bare client's download is reported for.
const REPORTED_FOR: SignedDuration = SignedDuration::from_hours(24);

/// `runs` are this user's latest, the oldest first.
pub fn wrappers(runs: &[Run]) -> Vec<Verdict> {
    let faults = on_path().into_iter().chain(of_mise()).chain(seen_bare(runs)).map(|fault| (Level::Warning, fault));
    let mut verdicts: Vec<Verdict> = or_fine(faults, "it is in front of each client on PATH");
    verdicts.extend(of_terragrunt());
    verdicts
}

/// Whether a call of `program` passes through the wrapper.
fn is_wrapped(program: &Path) -> bool {
    wrapper::is_wrapper(program) || script::read(program).is_some_and(|script| config::is_program(&script.providerfs))
}

/// The clients that `program` starts if it is a known kind of shim, and otherwise that program itself.
fn clients_behind(program: &Path) -> Vec<PathBuf> {
    let (Some(directory), Some(name)) = (program.parent(), program.file_name()) else { return Vec::new() };
    if is_real_client(program) || script::read(program).is_some() {
        return vec![program.to_owned()];
    }
    // GitHub's `setup-terraform` renames the client, and puts a script in its place.
    let renamed: PathBuf = directory.join([name, "-bin".as_ref()].join("".as_ref()));
    if config::is_program(&renamed) {
        return vec![renamed];
    }
    let installs: Option<PathBuf> = directory.ends_with("shims").then(|| directory.with_file_name("installs"));
    installs.iter().flat_map(|installs| mise::clients_in(installs)).filter(|client| client.ends_with(name)).collect()
}

fn wrap_in_place<'a>(clients: impl IntoIterator<Item = &'a PathBuf>) -> String {
    let command = |client: &PathBuf| format!("providerfs wrap --in-place {}", text::shell_path(client));
    format!("run `{}`", clients.into_iter().map(command).collect::<Vec<String>>().join(" && "))
}

/// Returns the remedy for a program that is started bare, or `None` if it is not. `usual` is the remedy for any program.
fn remedy_for(program: &Path, usual: &str) -> Option<String> {
    let clients: Vec<PathBuf> = clients_behind(program);
    let bare: Vec<&PathBuf> = clients.iter().filter(|client| !is_wrapped(client)).collect();
    if is_wrapped(program) || (bare.is_empty() && !clients.is_empty()) {
        return None;
    }
    let can_wrap: bool = !bare.is_empty() && bare.iter().all(|client| client.file_name().is_some_and(is_client_name));
    Some(if can_wrap { format!("{usual}, or {}", wrap_in_place(bare)) } else { usual.to_owned() })
}

fn on_path() -> Vec<String> {
    // A renamed client is judged with the script that starts it.
    let names = wrapper::names_on_path().into_iter().filter_map(|name| name.into_string().ok());
    let programs = names.filter(|name| !name.ends_with("-bin")).filter_map(|name| config::program_on_path(&name));
    let fault = |program: PathBuf| {
        let remedy: String = remedy_for(&program, &format!("after whatever puts that on PATH, {USE_ENV}"))?;
        Some(format!("it is not in front of {}; {remedy}", program.display()))
    };
    programs.filter_map(fault).collect()
}

/// The clients that the mount has seen download without the wrapper, as when a script starts one by its path.
fn seen_bare(runs: &[Run]) -> Vec<String> {
    // A later wrapped run in the same directory shows that the cause has been mended.
    let by_directory: BTreeMap<&str, &Run> = runs.iter().map(|run| (run.directory.as_str(), run)).collect();
    let is_recent = |run: &&Run| Timestamp::now().duration_since(run.started) < REPORTED_FOR;
    let bare = by_directory.into_values().filter(|run| !run.wrapped).filter(is_recent);
    let latest: BTreeMap<PathBuf, &Run> = bare.map(|run| (PathBuf::from(&run.command), run)).collect();
    let fault = |(client, run): (PathBuf, &Run)| {
        let can_wrap: bool = client.file_name().is_some_and(is_client_name) && is_real_client(&client);
        let (name, when) = (client.display(), output::ago(run.started));
        let remedy: String = format!("if it is started by its path, {}", wrap_in_place([&client]));
        can_wrap.then(|| format!("{name} downloaded a provider without it, {when} in {}; {remedy}", run.directory))
    };
    latest.into_iter().filter_map(fault).collect()
}

fn of_mise() -> Option<String> {
    if mise::own_config().is_some_and(|file| file.exists()) {
        return None;
    }
    let bare: Vec<PathBuf> = mise::clients().into_iter().filter(|client| !is_wrapped(client)).collect();
    let remedy: String = match mise::obstacle() {
        _ if bare.is_empty() => return None,
        Some(obstacle) => format!(", because {obstacle}; {}", wrap_in_place(&bare)),
        None => format!("; {USE_ENV}"),
    };
    Some(format!("mise starts {} without it{remedy}", text::some_of(bare.iter().map(|client| client.display()), 3)))
}

fn of_terragrunt() -> Vec<Verdict> {
    // These variables override `terraform_binary`.
    let variable = crate::cli::variables::TERRAGRUNT_VARIABLES
        .into_iter()
        .find_map(|name| Some((name.to_owned(), Some(config::path_variable(name)?))));
    let usual: String = match variable {
        Some(_) => USE_ENV.to_owned(),
        None => format!("set TG_TF_PATH to it, which holds for every unit, and then {USE_ENV}"),
    };
    let mut seen: BTreeSet<Option<PathBuf>> = BTreeSet::new();
    let settings: Vec<(String, Option<PathBuf>)> = variable.map_or_else(terraform_binaries, |setting| vec![setting]);
    let verdict = |(setting, client): (String, Option<PathBuf>)| match client {
        Some(client) if client.is_absolute() => {
            let remedy: String = remedy_for(&client, &usual)?;
            Some((Level::Warning, format!("{setting} starts {} without it; {remedy}", client.display())))
        }
        // A client's bare name is looked up on PATH, which has been checked.
        Some(client) if is_client_name(client.as_os_str()) => None,
        _ => Some(fine(format!(
            "{setting} was not checked, since only Terragrunt can resolve it; if it is a path, wrap that client in place"
        ))),
    };
    settings.into_iter().filter(|(_, client)| seen.insert(client.clone())).filter_map(verdict).collect()
}

/// Each `terraform_binary` in the files in, under and above the working directory, with its value if that is literal.
fn terraform_binaries() -> Vec<(String, Option<PathBuf>)> {
    let Ok(here) = std::env::current_dir() else { return Vec::new() };
    let is_hidden = |entry: &walkdir::DirEntry| entry.file_name().as_encoded_bytes().starts_with(b".");
    let below = WalkDir::new(&here).same_file_system(true).sort_by_file_name().into_iter();
    let below = below.filter_entry(|entry| entry.depth() == 0 || !is_hidden(entry)).take(MAX_ENTRIES);
    let above = here.ancestors().flat_map(|directory| WalkDir::new(directory).max_depth(1).sort_by_file_name());
    let mut settings: Vec<(String, Option<PathBuf>)> = Vec::new();
    for file in above.chain(below).flatten().map(walkdir::DirEntry::into_path) {
        let is_json: bool = file.ends_with("terragrunt.hcl.json");
        if !(is_json || file.extension() == Some("hcl".as_ref())) || !file.is_file() {
            continue;
        }
        let Ok(text) = text::read_file(&file, MAX_FILE_SIZE) else { continue };
        scanner::scan(text.as_bytes(), is_json, |path, item| {
            if path == ["terraform_binary"] {
                let client: Option<PathBuf> = if let Item::Text(client) = item { Some(client.into()) } else { None };
                settings.push((format!("terraform_binary in {}", file.display()), client));
            }
        });
    }
    settings
}
