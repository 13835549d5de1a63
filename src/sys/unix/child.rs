//! Standing between a caller and a child, so that the child meets the same signals and terminal as it
//! would without us.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::sync::Arc;
use std::time::Duration;

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::pty::{OpenptyResult, Winsize, openpty};
use nix::sys::signal::{Signal, kill};
use nix::sys::termios::{OutputFlags, SetArg, Termios, tcgetattr, tcsetattr};
use nix::unistd::Pid;
use parking_lot::Mutex;
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use crate::sys::os::{TERMINAL_DISCARDS_OUTPUT, die_with_this_process, is_from_keyboard};

const FORWARDED: [i32; 4] = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT];

/// From its start until this process ends, the signals that would end it go to the child instead.
pub struct Forwarder(Arc<Mutex<Forwarding>>);

#[derive(Default)]
struct Forwarding {
    child: Option<Child>,
    received: Option<i32>,
}

impl Forwarder {
    pub fn start() -> io::Result<Self> {
        // A signal that has no handler here stays ignored in the child.
        let mut signals = SignalsInfo::<WithRawSiginfo>::new(FORWARDED.iter().filter(|signal| !is_ignored(**signal)))?;
        let state: Arc<Mutex<Forwarding>> = Arc::default();
        let shared: Arc<Mutex<Forwarding>> = Arc::clone(&state);
        std::thread::Builder::new().spawn(move || {
            for signal in signals.forever() {
                let mut state = shared.lock();
                state.received = Some(signal.si_signo);
                // A key such as Ctrl-C signals the whole process group, so the child has it already.
                if let Some(child) = state.child.as_ref().filter(|_| !is_from_keyboard(&signal)) {
                    signal_child(child, signal.si_signo);
                }
            }
        })?;
        Ok(Self(state))
    }

    /// The status of a process that the last signal has ended, if one has arrived.
    pub fn interruption(&self) -> Option<ExitStatus> {
        self.0.lock().received.map(ExitStatus::from_raw)
    }

    /// Must be called on the main thread. It starts nothing once a signal has arrived.
    pub fn spawn(&self, mut command: Command) -> io::Result<()> {
        let mut state = self.0.lock();
        if state.received.is_none() {
            state.child = Some(die_with_this_process(&mut command).spawn()?);
        }
        Ok(())
    }

    /// The child's status, once it has ended.
    pub fn try_wait(&self) -> io::Result<Option<ExitStatus>> {
        let mut state = self.0.lock();
        let Some(child) = &mut state.child else { return Ok(state.received.map(ExitStatus::from_raw)) };
        let status: Option<ExitStatus> = child.try_wait()?;
        if status.is_some() {
            state.child = None;
        }
        Ok(status)
    }
}

/// Ends this process as the child ended, by the same signal if there was one.
pub fn exit_like(status: ExitStatus) -> ! {
    if let Some(signal) = status.signal() {
        let _ = signal_hook::low_level::emulate_default_handler(signal);
    }
    std::process::exit(status.code().unwrap_or(128 + status.signal().unwrap_or(0)))
}

/// An end to read and an end for a child to write. If `like` is a terminal, the child's end is one of
/// the same size, so that the child lays its text out as it would there.
pub fn channel(like: BorrowedFd<'_>) -> io::Result<(File, OwnedFd)> {
    if like.is_terminal()
        && let Ok(ends) = pseudo_terminal(like)
    {
        return Ok(ends);
    }
    let (reader, writer) = io::pipe()?;
    Ok((OwnedFd::from(reader).into(), writer.into()))
}

fn pseudo_terminal(like: BorrowedFd<'_>) -> io::Result<(File, OwnedFd)> {
    let mut size = Winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the descriptor is open, and this request writes one `winsize` through the pointer.
    unsafe { libc::ioctl(like.as_raw_fd(), libc::TIOCGWINSZ, &raw mut size) };
    let OpenptyResult { master, slave } = openpty(&size, None)?;
    for end in [&master, &slave] {
        fcntl(end, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
    }
    // The real terminal turns each newline into CR LF, so this one must not.
    let mut settings: Termios = tcgetattr(&slave)?;
    settings.output_flags.remove(OutputFlags::OPOST);
    tcsetattr(&slave, SetArg::TCSANOW, &settings)?;
    if TERMINAL_DISCARDS_OUTPUT {
        // The child's exit is then not the last close. Its reader waits for that exit, not for the end of input.
        std::mem::forget(slave.try_clone()?);
    }
    Ok((master.into(), slave))
}

/// Waits until one of the files can be read or has ended, and says which. All are false after the limit.
pub fn wait_for_input(files: &[&File], limit: Duration) -> io::Result<Vec<bool>> {
    let mut watched: Vec<PollFd<'_>> = files.iter().map(|file| PollFd::new(file.as_fd(), PollFlags::POLLIN)).collect();
    while let Err(error) = poll(&mut watched, PollTimeout::try_from(limit).unwrap_or(PollTimeout::MAX)) {
        if error != nix::Error::EINTR {
            return Err(error.into());
        }
    }
    Ok(watched.iter().map(|file| file.any().unwrap_or(true)).collect())
}

/// Replaces this process. It returns only on failure.
pub fn become_command(command: &mut Command) -> io::Error {
    command.exec()
}

/// Whether whoever started this process has turned the signal off, as `nohup` does.
pub fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and a null new action only reads the current one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Signals a child that has not been waited for, so that the id is still its own.
pub fn signal_child(child: &Child, signal: i32) {
    if let (Ok(pid), Ok(signal)) = (i32::try_from(child.id()), Signal::try_from(signal)) {
        let _ = kill(Pid::from_raw(pid), signal);
    }
}
