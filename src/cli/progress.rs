//! Progress bars when standard error is a terminal. Elsewhere only downloads report, in plain lines.

use std::cell::Cell;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use crate::text;
use crate::text::progress::{Progress, Task};

const BETWEEN_LINES: Duration = Duration::from_secs(10);
/// The width of everything that the template draws after the label.
const BAR_WIDTH: usize = 47;

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Runs `print` with the bars hidden, so that they do not draw over its output.
pub fn around_bars<T>(print: impl FnOnce() -> T) -> T {
    BARS.suspend(print)
}

pub struct Bars;

struct Bar(ProgressBar);

/// Shortens a label to fit beside the bar. It cuts the start, because the end has the version and the platform.
fn fit(label: &str) -> String {
    let label: Vec<char> = text::printable(label).chars().collect();
    let width: usize = terminal_size::terminal_size_of(std::io::stderr()).map_or(80, |(width, _)| width.0.into());
    match label.len().checked_sub(width.saturating_sub(BAR_WIDTH)) {
        None | Some(0) => label.into_iter().collect(),
        Some(excess) => std::iter::once('…').chain(label.into_iter().skip(excess + 1)).collect(),
    }
}

impl Progress for Bars {
    fn begin(&self, label: &str, bytes: u64) -> Box<dyn Task> {
        let style: ProgressStyle = ProgressStyle::with_template("{wide_msg} [{bar:20}] {bytes:>11}/{total_bytes:<11}")
            .unwrap_or_else(|_| ProgressStyle::default_bar())
            .progress_chars("=> ");
        Box::new(Bar(BARS.add(ProgressBar::new(bytes).with_style(style).with_message(fit(label)))))
    }

    fn download(&self, label: &str, bytes: Option<u64>) -> Box<dyn Task> {
        if !BARS.is_hidden() {
            return self.begin(&format!("downloading {label}"), bytes.unwrap_or(0));
        }
        let total: String = bytes.map_or_else(|| "an unknown size".to_owned(), text::size);
        tracing::info!("downloading {label}, {total}");
        Box::new(Lines { label: label.to_owned(), total, done: Cell::new(0), said: Cell::new(Instant::now()) })
    }
}

struct Lines {
    label: String,
    total: String,
    done: Cell<u64>,
    said: Cell<Instant>,
}

impl Task for Lines {
    fn advance(&self, bytes: u64) {
        self.done.update(|done| done + bytes);
        if self.said.get().elapsed() > BETWEEN_LINES {
            self.said.set(Instant::now());
            tracing::info!("downloading {}, {} of {}", self.label, text::size(self.done.get()), self.total);
        }
    }
}

impl Task for Bar {
    fn advance(&self, bytes: u64) {
        self.0.inc(bytes);
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.0.finish_and_clear();
        BARS.remove(&self.0);
    }
}
