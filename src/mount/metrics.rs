//! A mount's status in Prometheus's text format. Each connection has a thread, so an idle one delays no other.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crate::control::status::Status;
use crate::fs::Fs;
use crate::store::Store;
use crate::store::savings::{Miss, Savings, Tally};
use crate::{sys, text};

const TIMEOUT: Duration = Duration::from_secs(2);
const MAX_REQUEST: u64 = 16 << 10;
/// A connection beyond this limit closes the oldest.
const MAX_CONNECTIONS: usize = 16;

/// Answers scrapes. Never returns.
pub fn serve(listener: &TcpListener, fs: &Fs, store: &Store) {
    let mut connections: VecDeque<Weak<TcpStream>> = VecDeque::new();
    std::thread::scope(|scope| {
        for connection in listener.incoming() {
            let Ok(stream) = connection.map(Arc::new) else {
                std::thread::sleep(Duration::from_millis(100));
                continue;
            };
            connections.retain(|connection| connection.strong_count() > 0);
            if connections.len() >= MAX_CONNECTIONS
                && let Some(oldest) = connections.pop_front().and_then(|oldest| oldest.upgrade())
            {
                let _ = oldest.shutdown(Shutdown::Both);
            }
            connections.push_back(Arc::downgrade(&stream));
            // If no thread can start, the connection is closed unanswered.
            let _ = std::thread::Builder::new().spawn_scoped(scope, move || answer(&stream, || render(fs, store)));
        }
    });
}

/// A connection that has a fixed time for its whole request, however slowly the bytes come.
struct DeadlineReader<'a> {
    stream: &'a TcpStream,
    deadline: Instant,
}

impl Read for DeadlineReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.set_read_timeout(Some(self.deadline.saturating_duration_since(Instant::now())))?;
        self.stream.read(buffer)
    }
}

fn answer(mut stream: &TcpStream, render: impl Fn() -> String) -> io::Result<()> {
    stream.set_write_timeout(Some(TIMEOUT))?;
    let reader = DeadlineReader { stream, deadline: Instant::now() + TIMEOUT };
    let lines = BufReader::new(reader.take(MAX_REQUEST)).lines();
    let request: Vec<String> =
        lines.take_while(|line| !line.as_ref().is_ok_and(String::is_empty)).collect::<io::Result<_>>()?;
    let words: Vec<&str> = request.iter().take(1).flat_map(|line| line.split([' ', '?'])).collect();
    let (status, body): (&str, String) = match words.as_slice() {
        ["GET", "/metrics", ..] => ("200 OK", render()),
        _ => ("404 Not Found", "The metrics are at /metrics.\n".to_owned()),
    };
    let headers: &str = "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\nConnection: close";
    stream
        .write_all(format!("HTTP/1.1 {status}\r\n{headers}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes())
}

fn label(value: &str) -> String {
    text::printable(value).replace('\\', "\\\\").replace('"', "\\\"")
}

fn render(fs: &Fs, store: &Store) -> String {
    let Status { mount, counters, generation, packages, size, read_path, open_files, inodes, installs, .. } =
        fs.status();
    let info: String = format!(
        "info{{version=\"{}\",mountpoint=\"{}\",read_path=\"{read_path}\"}}",
        mount.version,
        label(&mount.mountpoint)
    );
    let free: Option<u64> = sys::files::space(store.root()).ok().map(|space| space.available_bytes());
    let metrics: [(&str, Option<u64>, &str); 18] = [
        (&info, Some(1), "The build, the mount point and the read path"),
        ("start_time_seconds", mount.started.as_second().try_into().ok(), "When the server started"),
        ("generation", Some(generation), "The generation that is served"),
        ("packages", Some(packages as u64), "Packages in that generation"),
        ("generation_bytes", Some(size), "The size of that generation"),
        ("store_bytes", store.size().ok(), "The size of the store, which --max-size limits"),
        ("disk_available_bytes", free, "Free space on the store's disk"),
        ("open_files", Some(open_files as u64), "Open files and directories"),
        ("inodes", Some(inodes as u64), "Inodes that the kernel knows"),
        ("installs_in_progress", Some(installs.len() as u64), "Installs that have begun and not ended"),
        ("restarts_total", Some(mount.restarts), "Servers that this mount has had before this one"),
        ("opens_total", Some(counters.opens), "Opens of published files"),
        ("published_total", Some(counters.published), "Installs that made a generation"),
        ("rewrites_total", Some(counters.rewrites), "Installs of what was there already"),
        ("discarded_total", Some(counters.discarded), "Installs that failed or were cut short"),
        ("refusals_total", Some(counters.refusals), "Operations that were refused"),
        ("collected_total", Some(counters.collected), "Packages that --max-size has withdrawn"),
        ("dropped_log_lines_total", Some(counters.dropped_log_lines), "Lines lost because the log had stalled"),
    ];
    let line = |(series, value, help): (&str, Option<u64>, &str)| {
        Some(family(series.split('{').next()?, help, [(series.to_owned(), value?.to_string())]))
    };
    let Savings { providers, modules, .. } = store.savings();
    let counts: [String; 2] = [tally("", "Providers", providers), tally("module_", "Modules", modules)];
    metrics.into_iter().filter_map(line).chain(counts).collect()
}

/// One metric, with each of its series and that series's value.
fn family(name: &str, help: &str, series: impl IntoIterator<Item = (String, String)>) -> String {
    let kind: &str = if name.ends_with("_total") { "counter" } else { "gauge" };
    let lines: String = series.into_iter().map(|(series, value)| format!("providerfs_{series} {value}\n")).collect();
    format!("# HELP providerfs_{name} {help}.\n# TYPE providerfs_{name} {kind}\n{lines}")
}

/// The counts of `providerfs stats`.
fn tally(prefix: &str, what: &str, mut tally: Tally) -> String {
    let seconds: f64 = tally.download_milliseconds as f64 / 1000.0;
    let plain: [(&str, String, &str); 4] = [
        ("hits_total", tally.hits.to_string(), "that came from the store"),
        ("saved_bytes_total", tally.saved_bytes.to_string(), "that came from the store: the bytes that this saved"),
        ("downloaded_bytes_total", tally.downloaded_bytes.to_string(), "that were downloaded: their size, where known"),
        ("download_seconds_total", seconds.to_string(), "that were downloaded: the time that took, where known"),
    ];
    let plain = plain.map(|(name, value, help)| {
        family(&format!("{prefix}{name}"), &format!("{what} {help}"), [(format!("{prefix}{name}"), value)])
    });
    // A metric with no series could not be told from one that is missing.
    tally.reasons.entry(Miss::FirstUse).or_default();
    let name: String = format!("{prefix}downloads_total");
    let series =
        tally.reasons.iter().map(|(why, count)| (format!("{name}{{reason=\"{}\"}}", why.name()), count.to_string()));
    plain.concat() + &family(&name, &format!("{what} that were downloaded, by reason"), series)
}
