//! Progress bars, drawn only when standard error is a terminal.

use std::sync::LazyLock;

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use crate::import::{Progress, Task};
use crate::text;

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
