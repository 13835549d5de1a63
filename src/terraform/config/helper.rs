//! Running a program that gives credentials, with a limit on its time and its output.

use std::io::{self, Read, Write};
use std::process::{Child, Command, Output, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

const TIMEOUT: Duration = Duration::from_secs(60);
const MAX_OUTPUT: u64 = 1 << 20;

/// Runs a helper, reading its output on threads so that it cannot block. `input` must fit in a pipe's buffer.
pub fn run(command: &mut Command, input: &str) -> io::Result<Output> {
    let mut child: Child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let _it_need_not_read = child.stdin.take().map(|mut pipe| pipe.write_all(input.as_bytes()));
    let (stdout, stderr) = (drain(child.stdout.take())?, drain(child.stderr.take())?);
    let deadline: Instant = Instant::now() + TIMEOUT;
    loop {
        if let Some(status) = child.try_wait()? {
            let collect = |bytes: Receiver<Vec<u8>>| {
                let left: Duration = deadline.saturating_duration_since(Instant::now());
                bytes.recv_timeout(left).map_err(|_| io::Error::from(io::ErrorKind::TimedOut))
            };
            return Ok(Output { status, stdout: collect(stdout)?, stderr: collect(stderr)? });
        }
        if Instant::now() > deadline {
            child.kill()?;
            child.wait()?;
            return Err(io::ErrorKind::TimedOut.into());
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Reads a pipe to its end on another thread, and keeps its first bytes.
fn drain(pipe: Option<impl Read + Send + 'static>) -> io::Result<Receiver<Vec<u8>>> {
    let mut pipe = pipe.ok_or(io::ErrorKind::BrokenPipe)?;
    let (sender, receiver) = channel();
    std::thread::Builder::new().spawn(move || {
        let mut bytes: Vec<u8> = Vec::new();
        let _ = pipe.by_ref().take(MAX_OUTPUT).read_to_end(&mut bytes);
        let _ = io::copy(&mut pipe, &mut io::sink());
        sender.send(bytes)
    })?;
    Ok(receiver)
}
