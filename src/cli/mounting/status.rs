use std::path::Path;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use serde_json::{Value, json};

use crate::cli::output;
use crate::cli::places::Directory;
use crate::control::mount_options::{MountOptions, readable};
use crate::control::{live_mount, status};
use crate::mount::{MountPoint, State, TooManyReaders};
use crate::store::Store;
use crate::terraform::config::{self, NO_MOUNT_VARIABLE};
use crate::text;
use crate::text::units;

/// Show whether the mount works, and what it has refused
///
/// The exit status is 1 unless it works. Disk is the store's size with its modules, which is what
/// `mount --max-size` limits. Only the store's owner sees it.
///
/// A generation is the cache after one change. The read path is passthrough if the kernel reads the
/// store itself, which needs root, and otherwise fallback, which is a little slower. An install is
/// published if its package is new, and is a rewrite if a client without the wrapper has unzipped it
/// again. A refusal is a write that the mount has turned down.
#[derive(clap::Args)]
pub struct Status {
    #[command(flatten)]
    directory: Directory,

    /// Print a JSON object
    #[arg(long)]
    json: bool,

    /// Print nothing unless the mount fails to serve, as for a probe
    #[arg(long, conflicts_with = "json")]
    check: bool,

    /// How long to wait for an answer before calling the mount hung
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = units::duration)]
    timeout: Duration,
}

impl Status {
    pub fn run(self) -> Result<()> {
        let point: MountPoint = MountPoint::new(&self.directory.path()?)?;
        let state: State = match point.state_within(self.timeout) {
            // The server did answer, so pass. Otherwise any container with the probe's uid could force a restart.
            Err(error) if self.check && error.is::<TooManyReaders>() => return Ok(()),
            outcome => outcome?,
        };
        if self.json {
            output::json(&to_json(&point, &state)?)?;
        } else if let (State::Serving(status), false) = (&state, self.check) {
            // The store's disk may have stalled, although the mount answers.
            let mount: status::Status = status::Status::clone(status);
            let disk: Option<String> = live_mount::within(self.timeout, move || disk_use(&mount)).flatten();
            output::fields(describe(&point, status, disk))?;
        }
        if matches!(state, State::Unmounted) && config::wants_no_mount() {
            bail!(
                "there is no mount, as {NO_MOUNT_VARIABLE} asks; `providerfs list` and `providerfs doctor` show the store"
            );
        }
        point.problem(&state).map_or(Ok(()), |problem| Err(anyhow!(problem)))
    }
}

fn to_json(point: &MountPoint, state: &State) -> Result<Value> {
    let (name, mut report): (&str, Value) = match state {
        State::Serving(status) if status.store_problem.is_some() => ("storeless", serde_json::to_value(status)?),
        State::Serving(status) => ("serving", serde_json::to_value(status)?),
        State::Unmounted => ("unmounted", json!({})),
        State::Dead => ("dead", json!({})),
        State::Hung => ("hung", json!({})),
        State::Private => ("private", json!({})),
    };
    if let Some(fields) = report.as_object_mut() {
        fields.extend([("state".to_owned(), json!(name)), ("mountpoint".to_owned(), json!(point.to_string()))]);
    }
    Ok(report)
}

/// The store's size beside its limit. `None` if the store is another user's, or in another container.
fn disk_use(status: &status::Status) -> Option<String> {
    let path: &Path = Path::new(&status.mount.store);
    Store::id_at(path).filter(|id| status.store_id.as_ref() == Some(id))?;
    let size: String = text::size(Store::open_own(path)?.size().ok()?);
    Some(match MountOptions::from_arguments(&status.mount.options).ok()?.max_size {
        Some(limit) => format!("{size}, of a limit of {}", text::size(limit)),
        None => format!("{size}, with no limit"),
    })
}

fn describe(point: &MountPoint, status: &status::Status, disk: Option<String>) -> Vec<(&'static str, String)> {
    let (status::Status { mount, counters, .. }, savings) = (status, &status.savings.providers);
    let mut rows: Vec<(&'static str, String)> = vec![
        (
            "Mount",
            format!("{point} {}", mount.options.iter().map(|flag| readable(flag)).collect::<Vec<String>>().join(" ")),
        ),
        (
            "State",
            format!(
                "serving for {}, pid {}, version {}, {}",
                output::age(mount.started),
                mount.pid,
                mount.version,
                text::count(mount.restarts as usize, "restart")
            ),
        ),
        ("Store", mount.store.clone()),
    ];
    rows.extend(disk.map(|disk| ("Disk", disk)));
    rows.extend([
        ("Log", mount.log.clone().unwrap_or_else(|| "standard error".to_owned())),
        (
            "Generation",
            format!("{} ({}, {})", status.generation, text::count(status.packages, "package"), text::size(status.size)),
        ),
        (
            "Read path",
            status.read_path.clone()
                + &status.fallback_reason.as_ref().map(|why| format!(": {why}")).unwrap_or_default(),
        ),
        ("Files", format!("{} open now, {} opened in all", status.open_files, counters.opens)),
        (
            "Installs",
            format!(
                "{} published, {}, {} discarded",
                counters.published,
                text::count(counters.rewrites as usize, "rewrite"),
                counters.discarded
            ),
        ),
        (
            "Wrapper",
            format!(
                "{} saved {}; {} took {}",
                text::count(savings.hits as usize, "hit"),
                text::size(savings.saved_bytes),
                text::count(savings.downloads as usize, "download"),
                savings.downloaded()
            ),
        ),
    ]);
    rows.extend(status.installs.iter().map(|install| {
        let (size, started) = (text::size(install.bytes), output::age(install.started));
        ("Installing", format!("{} by {} (pid {}), {size} in {started}", install.package, install.program, install.pid))
    }));
    rows.extend((counters.collected > 0).then(|| ("Collected", text::count(counters.collected as usize, "package"))));
    if counters.dropped_log_lines > 0 {
        let lines: String = text::count(counters.dropped_log_lines as usize, "line");
        rows.push(("Dropped", format!("{lines} of the log, while nothing read it or its disk had stalled")));
    }
    rows.extend(status.blocks.iter().map(|rule| ("Blocked", format!("{}: {}", rule.package, rule.reason))));
    rows.extend(status.block_faults.iter().map(|fault| ("Block file", fault.clone())));
    rows.push(("Refusals", counters.refusals.to_string()));
    rows.extend(status.refusals.iter().map(|refusal| {
        (
            "",
            format!(
                "{}: {} of {} by {}: {}",
                output::ago(refusal.time),
                refusal.operation,
                refusal.path,
                refusal.program,
                refusal.reason
            ),
        )
    }));
    rows
}
