//! Running the client with its output passing through the wrapper. Its input is the caller's own.
//!
//! Everything is passed on as it comes, until a warning or an error that may turn out untrue
//! begins. The client prints those last, so holding the rest back until it has ended delays no prompt.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::process::{Command, ExitStatus};
use std::time::Duration;

use super::diagnostics;
use crate::sys::child::{self, Forwarder};

/// After this much silence, what might have been the start of a diagnostic is taken for a prompt.
const PAUSE: Duration = Duration::from_millis(50);

struct Stream {
    /// `None` once the child has closed it, or the caller has stopped reading.
    from: Option<File>,
    to: File,
    unsent: Vec<u8>,
    is_holding: bool,
    verified: Vec<String>,
}

/// A client that has ended, with the output that was held back.
pub struct Ended {
    pub status: ExitStatus,
    streams: Vec<Stream>,
}

/// `verified` is as for [`diagnostics::without_unauthenticated`].
pub fn run(mut command: Command, forwarder: &Forwarder, verified: &[String]) -> io::Result<Ended> {
    let (output, output_end) = Stream::open(io::stdout().as_fd(), verified)?;
    let (errors, errors_end) = Stream::open(io::stderr().as_fd(), verified)?;
    let identity = |stream: &Stream| stream.to.metadata().map(|file| (file.dev(), file.ino()));
    // Where both go to one place, one channel keeps their order.
    let mut streams: Vec<Stream> = if identity(&output)? == identity(&errors)? {
        command.stderr(output_end.try_clone()?).stdout(output_end);
        vec![output]
    } else {
        command.stdout(output_end).stderr(errors_end);
        vec![output, errors]
    };
    forwarder.spawn(command)?;
    loop {
        if let Some(status) = forwarder.try_wait()? {
            // Something that the client started may keep a channel open, so its end is not waited for.
            while pass_on(&mut streams, Duration::ZERO)? {}
            return Ok(Ended { status, streams });
        }
        let is_open: bool = streams.iter().any(|stream| stream.from.is_some());
        pass_on(&mut streams, if is_open { PAUSE } else { Duration::from_millis(1) })?;
    }
}

/// The same for a client whose output needs no correction.
pub fn run_to_end(command: Command) -> io::Result<ExitStatus> {
    Ok(run(command, &Forwarder::start()?, &[])?.print_the_rest(&[]))
}

/// Returns whether anything arrived within the limit.
fn pass_on(streams: &mut [Stream], limit: Duration) -> io::Result<bool> {
    let open: Vec<&File> = streams.iter().filter_map(|stream| stream.from.as_ref()).collect();
    let readable: Vec<bool> = child::wait_for_input(&open, limit)?;
    for (stream, is_readable) in streams.iter_mut().filter(|stream| stream.from.is_some()).zip(&readable) {
        if *is_readable {
            stream.read();
        } else if !stream.is_holding {
            stream.send(stream.unsent.len());
        }
    }
    Ok(readable.contains(&true))
}

impl Stream {
    /// Also returns the end that the child writes to.
    fn open(to: BorrowedFd<'_>, verified: &[String]) -> io::Result<(Self, std::os::fd::OwnedFd)> {
        let (from, end) = child::channel(to)?;
        let to: File = to.try_clone_to_owned()?.into();
        Ok((Self { from: Some(from), to, unsent: Vec::new(), is_holding: false, verified: verified.to_vec() }, end))
    }

    fn read(&mut self) {
        let mut buffer = [0; 16 << 10];
        match self.from.as_ref().map(|mut from| from.read(&mut buffer)) {
            Some(Ok(length @ 1..)) => self.unsent.extend(buffer.iter().take(length)),
            // A pseudo-terminal reports its end as an error.
            _ => self.from = None,
        }
        if !self.is_holding {
            let (safe, is_doubtful) = diagnostics::safe_length(&self.unsent);
            self.is_holding = is_doubtful;
            self.send(safe);
        }
    }

    fn send(&mut self, length: usize) {
        let bytes: Vec<u8> =
            diagnostics::without_unauthenticated(self.unsent.drain(..length).collect(), &self.verified);
        if write_patiently(&self.to, &bytes).is_err() {
            // The client's next write then fails, as this one would have.
            self.from = None;
        }
    }
}

/// The caller may have left its end non-blocking, as Node.js and ssh do.
fn write_patiently(mut to: &File, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match to.write(bytes) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(length) => bytes = bytes.get(length..).unwrap_or_default(),
            Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {
                std::thread::sleep(Duration::from_millis(1));
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

impl Ended {
    pub fn could_not_list_versions(&self) -> bool {
        !self.status.success() && self.streams.iter().any(|stream| diagnostics::has_failed_query(&stream.unsent))
    }

    pub fn could_not_install(&self) -> bool {
        !self.status.success() && self.streams.iter().any(|stream| diagnostics::has_failed_install(&stream.unsent))
    }

    /// Prints what was held back, without calling the hashes of the `completed` providers incomplete.
    pub fn print_the_rest(self, completed: &[String]) -> ExitStatus {
        for stream in self.streams {
            let _ = write_patiently(&stream.to, &diagnostics::without_incomplete(&stream.unsent, completed));
        }
        self.status
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn a_full_non_blocking_channel_loses_nothing() {
        let (writer, mut reader) = UnixStream::pair().unwrap();
        writer.set_nonblocking(true).unwrap();
        let writer = File::from(OwnedFd::from(writer));
        let filled: usize = std::iter::from_fn(|| (&writer).write(&[0; 4096]).ok()).sum();
        let reading = std::thread::spawn(move || reader.read_to_end(&mut Vec::new()).unwrap());
        write_patiently(&writer, &vec![1; 8 << 20]).unwrap();
        drop(writer);
        assert_eq!(reading.join().unwrap(), filled + (8 << 20));
    }
}
