//! Writes a mount's log on a thread of its own, so that a full pipe or a stalled disk holds nobody up.
//!
//! While the log keeps up, whoever logs a line waits until it is written, so the last lines before an exit
//! are not lost. Once a write has stalled, nobody waits. Lines then queue up, and beyond a limit they are
//! dropped and counted.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

/// A line that takes longer than this to write means that the log has stalled.
const TIMEOUT: Duration = Duration::from_millis(250);
const MAX_LINES: usize = 256;

static DROPPED: AtomicU64 = AtomicU64::new(0);

/// How many lines this process has dropped.
pub fn dropped_lines() -> u64 {
    DROPPED.load(Ordering::Relaxed)
}

#[derive(Default)]
pub struct LogQueue {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    lines: VecDeque<Vec<u8>>,
    queued: u64,
    written: u64,
    is_stalled: bool,
}

impl LogQueue {
    /// Starts the thread that passes each line to `write`.
    pub fn start(write: impl Fn(&[u8]) + Send + 'static) -> io::Result<Arc<Self>> {
        let queue: Arc<Self> = Arc::default();
        let own: Arc<Self> = Arc::clone(&queue);
        std::thread::Builder::new().name("log".to_owned()).spawn(move || own.write_for_ever(write))?;
        Ok(queue)
    }

    pub fn push(&self, line: &[u8]) {
        let mut state = self.state.lock();
        if state.lines.len() >= MAX_LINES {
            DROPPED.fetch_add(1, Ordering::Relaxed);
            return;
        }
        state.lines.push_back(line.to_vec());
        state.queued += 1;
        self.changed.notify_all();
        let position: u64 = state.queued;
        let must_wait = |state: &mut State| !state.is_stalled && state.written < position;
        if self.changed.wait_while_for(&mut state, must_wait, TIMEOUT).timed_out() && state.written < position {
            state.is_stalled = true;
        }
    }

    fn write_for_ever(&self, write: impl Fn(&[u8])) {
        loop {
            let mut state = self.state.lock();
            self.changed.wait_while(&mut state, |state| state.lines.is_empty());
            let line: Vec<u8> = state.lines.pop_front().unwrap_or_default();
            drop(state);
            write(&line);
            let mut state = self.state.lock();
            state.written += 1;
            state.is_stalled &= !state.lines.is_empty();
            self.changed.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stalled_log_keeps_its_first_lines_and_counts_the_rest() {
        // Each write blocks until the test receives it.
        let (sender, receiver) = std::sync::mpsc::sync_channel(0);
        let queue = LogQueue::start(move |line| sender.send(line.to_vec()).unwrap()).unwrap();
        (0..1000).for_each(|number| queue.push(number.to_string().as_bytes()));
        let kept = 1000 - dropped_lines() as usize;
        assert!((MAX_LINES..=MAX_LINES + 1).contains(&kept), "{kept}");
        let lines: Vec<Vec<u8>> = receiver.iter().take(kept).collect();
        assert!((0..MAX_LINES).all(|number| lines[number] == number.to_string().as_bytes()));
        queue.push(b"later");
        assert_eq!(receiver.recv().unwrap(), b"later");
    }
}
