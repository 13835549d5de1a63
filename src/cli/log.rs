//! Where messages go and how they look. Every message becomes exactly one escaped line here, so a
//! name from outside can neither forge a line nor drive a terminal, whoever logs it.

use std::fmt;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

use super::progress;
use crate::text;
use crate::text::log_queue::LogQueue;

/// A log above this size is renamed to `NAME.log.1`, replacing any earlier one.
const ROTATE_AT: u64 = 4 << 20;

#[derive(Clone)]
pub enum Style {
    Command,
    /// The wrapper's lines mix with a client's own output, so each starts with `providerfs:`.
    Wrapper,
    /// A mount's supervisor or server. Lines have timestamps, and go to this file or else to standard error.
    Mount(Option<PathBuf>),
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    /// One object to a line, with time, level and message
    Json,
}

struct Lines(Format, Style);

pub fn start(format: Format, style: Style) {
    let setting: Option<String> = std::env::var("PROVIDERFS_LOG").ok().filter(|level| !level.is_empty());
    let level: Option<LevelFilter> = setting.as_deref().map_or(Some(LevelFilter::INFO), |level| level.parse().ok());
    // Never filter out errors, even with `PROVIDERFS_LOG=off`.
    let limit: LevelFilter = level.unwrap_or(LevelFilter::INFO).max(LevelFilter::ERROR);
    let sink: Style = style.clone();
    let subscriber = tracing_subscriber::fmt().log_internal_errors(false).with_max_level(limit);
    let _ = subscriber.with_writer(move || sink.clone()).event_format(Lines(format, style)).try_init();
    if level.is_none() {
        tracing::warn!("ignoring PROVIDERFS_LOG={}; use error, warn, info or debug", setting.unwrap_or_default());
    }
}

#[derive(Default)]
struct Message {
    text: String,
    /// The module that logged the message, if it came from a library through the `log` crate.
    library: String,
    fields: serde_json::Map<String, serde_json::Value>,
}

impl Message {
    fn add(&mut self, field: &Field, value: impl Into<serde_json::Value>) {
        if !field.name().starts_with("log.") {
            self.fields.insert(field.name().to_owned(), value.into());
        }
    }
}

impl Visit for Message {
    fn record_str(&mut self, field: &Field, value: &str) {
        if field.name() == "log.target" {
            self.library = value.to_owned();
        }
        self.add(field, value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.add(field, value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.add(field, value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.add(field, value);
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        match field.name() {
            "message" => self.text = format!("{value:?}"),
            _ => self.add(field, format!("{value:?}")),
        }
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N> for Lines {
    fn format_event(&self, _: &FmtContext<'_, S, N>, mut writer: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        let level: Level = *event.metadata().level();
        let mut message: Message = Message::default();
        event.record(&mut message);
        // Drop libraries' messages: they warn of what is normal here, such as an unimplemented FUSE operation.
        let is_ours: bool = event.metadata().target().starts_with(env!("CARGO_CRATE_NAME"));
        // Only `fuser` gets through. The network libraries never do, since they log what they send, tokens included.
        let is_fuse: bool = message.library.starts_with("fuser");
        if !(is_ours || (is_fuse && (level == Level::ERROR || LevelFilter::current() >= LevelFilter::DEBUG))) {
            return Ok(());
        }
        // The wrapper hides these below debug level. The client itself reports retries, registry warnings and faults in
        // its configuration, and the inbox's lines are meant for a server's log.
        let is_for_client: bool =
            ["::remote", "::config", "::inbox"].iter().any(|module| event.metadata().target().contains(module));
        if matches!(self.1, Style::Wrapper) && is_for_client && LevelFilter::current() < LevelFilter::DEBUG {
            return Ok(());
        }
        let Message { text: message, mut fields, .. } = message;
        let message = text::printable(&message);
        if self.0 == Format::Json {
            let time: String = format!("{:.3}", jiff::Timestamp::now());
            let own = [("time", time), ("level", level.as_str().to_lowercase()), ("message", message.into_owned())];
            fields.extend(own.map(|(name, value)| (name.to_owned(), value.into())));
            return writeln!(writer, "{}", serde_json::Value::Object(fields));
        }
        match (&self.1, level) {
            (Style::Mount(_), _) => writeln!(writer, "{:.3} {level:5} {message}", jiff::Timestamp::now()),
            (Style::Wrapper, _) => writeln!(writer, "providerfs: {message}"),
            (Style::Command, Level::ERROR) => writeln!(writer, "error: {message}"),
            (Style::Command, Level::WARN) => writeln!(writer, "warning: {message}"),
            (Style::Command, _) => writeln!(writer, "{message}"),
        }
    }
}

impl Style {
    fn write_line(&self, line: &[u8]) -> io::Result<()> {
        match self {
            Self::Mount(Some(path)) => append(path, line),
            Self::Mount(None) | Self::Command | Self::Wrapper => progress::around_bars(|| io::stderr().write_all(line)),
        }
    }

    /// Returns the log queue, which only a mount's processes use. Its thread starts with the first line, because a
    /// supervisor must have no other thread while it closes the descriptors that it has inherited.
    fn queue(&self) -> Option<&LogQueue> {
        static QUEUE: OnceLock<Option<Arc<LogQueue>>> = OnceLock::new();
        let Self::Mount(_) = self else { return None };
        let style: Self = self.clone();
        QUEUE.get_or_init(|| LogQueue::start(move |line| drop(style.write_line(line))).ok()).as_deref()
    }
}

impl Write for Style {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        match self.queue() {
            Some(queue) => queue.push(line),
            None => self.write_line(line)?,
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Appends a line, rotating first if need be. Opening the file each time lets supervisor and server follow a rotation.
fn append(path: &Path, line: &[u8]) -> io::Result<()> {
    if path.metadata().is_ok_and(|metadata| metadata.len() > ROTATE_AT) {
        std::fs::rename(path, path.with_added_extension("1"))?;
    }
    File::options().append(true).create(true).mode(0o600).open(path)?.write_all(line)
}
