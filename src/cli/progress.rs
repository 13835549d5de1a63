//! Progress bars when standard error is a terminal. Elsewhere only downloads report, in plain lines.

use std::cell::Cell;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use crate::progress::{Progress, Task};
use crate::text;

const BETWEEN_LINES: Duration = Duration::from_secs(10);

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Keeps a message from being drawn over.
pub fn around_bars<T>(print: impl FnOnce() -> T) -> T {
    BARS.suspend(print)
}

pub struct Bars;

struct Bar(ProgressBar);

impl Progress for Bars {
    fn begin(&self, label: &str, bytes: u64) -> Box<dyn Task> {
        let style: ProgressStyle = ProgressStyle::with_template("{wide_msg} [{bar:20}] {bytes:>10}/{total_bytes:<10}")
            .unwrap_or_else(|_| ProgressStyle::default_bar())
            .progress_chars("=> ");
        Box::new(Bar(
            BARS.add(ProgressBar::new(bytes).with_style(style).with_message(text::printable(label).into_owned()))
        ))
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
