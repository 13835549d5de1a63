//! Signal forwarding, so that a wrapped child gets the signals that it would get without the wrapper.

use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use nix::sys::signal::{SigSet, SigmaskHow, Signal, kill};
use nix::unistd::{ForkResult, Pid, fork};
use signal_hook::iterator::Signals;

use crate::sys::os::die_with_this_process;

/// The signals that end a client.
const ENDING: [i32; 5] = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT, libc::SIGABRT];
/// The signals that a client survives, and that must therefore not end this process.
const HARMLESS: [i32; 3] = [libc::SIGUSR1, libc::SIGUSR2, libc::SIGALRM];
/// How long a sender may take to get from one process of a group to the next.
const SENDING_TIME: Duration = Duration::from_millis(20);

/// Holds back the signals that would end this process, and passes them to the child that it runs.
pub struct Forwarder {
    signals: Signals,
    /// Kept after its child has ended, so that it can exit while this process tidies up.
    witness: Option<Witness>,
}

/// Leaves out the ignored signals. With no handler here, they stay ignored in the child.
fn handled(signals: &[i32]) -> impl Iterator<Item = i32> {
    signals.iter().copied().filter(|signal| !is_ignored(*signal))
}

impl Forwarder {
    pub fn start() -> io::Result<Self> {
        let signals: Signals = Signals::new(handled(&ENDING).chain(handled(&HARMLESS)).chain([libc::SIGCHLD]))?;
        Ok(Self { signals, witness: None })
    }

    /// Runs the command to its end, on the main thread. A pending fatal signal skips it, and becomes the status.
    pub fn run(&mut self, mut command: Command) -> io::Result<ExitStatus> {
        if let Some(signal) = self.signals.pending().find(|signal| ENDING.contains(signal)) {
            return Ok(ExitStatus::from_raw(signal));
        }
        let mut child: Child = die_with_this_process(&mut command).spawn()?;
        self.witness = Witness::start().ok();
        // Our parent may have left SIGCHLD blocked.
        let _ = SigSet::from(Signal::SIGCHLD).thread_unblock();
        loop {
            if let Some(status) = child.try_wait()? {
                self.witness.iter().for_each(Witness::stop);
                return Ok(status);
            }
            for signal in self.signals.wait().filter(|signal| *signal != libc::SIGCHLD) {
                if !self.witness.as_ref().is_some_and(|witness| witness.has_got(signal)) {
                    signal_child(&child, signal);
                }
            }
        }
    }

    /// Stops forwarding, so that a fatal signal ends this process again.
    pub fn release(self) {
        for signal in handled(&ENDING) {
            let _ = signal_hook::flag::register_conditional_default(signal, Arc::new(AtomicBool::new(true)));
        }
    }
}

/// An idle fork that tells a signal sent to this process alone from one sent to its whole group, cgroup or name.
///
/// The child has already got the second kind, as from Ctrl-C, `timeout` or a CI runner. Forwarding it would be a second
/// interrupt, at which a client abandons its clean shutdown. A signal itself does not say who else got it.
struct Witness {
    pid: Pid,
    socket: UnixStream,
}

impl Witness {
    fn start() -> io::Result<Self> {
        let (socket, other_end): (UnixStream, UnixStream) = UnixStream::pair()?;
        socket.set_read_timeout(Some(Duration::from_secs(1)))?;
        let mask: SigSet = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        // SAFETY: the new process only makes system calls. It neither allocates nor locks, and never returns.
        let forked = unsafe { fork() }.map(|side| match side {
            ForkResult::Parent { child } => child,
            ForkResult::Child => Self::answer(&other_end),
        });
        mask.thread_set_mask()?;
        Ok(Self { pid: forked?, socket })
    }

    /// Runs in the fork until the parent ends: answers whether a signal is pending, and clears it. All are blocked.
    fn answer(mut socket: &UnixStream) -> ! {
        // SAFETY: nothing here uses another descriptor again, and all zeros is a valid `sigset_t`.
        unsafe {
            // The inherited descriptors would keep the parent's pipes open, and its locks held.
            (0..1024).filter(|descriptor| *descriptor != socket.as_raw_fd()).for_each(|other| _ = libc::close(other));
            let (mut question, mut pending): ([u8; 1], libc::sigset_t) = ([0], std::mem::zeroed());
            while socket.read_exact(&mut question).is_ok() {
                libc::sigpending(&raw mut pending);
                let signal: Option<Signal> = Signal::try_from(i32::from(u8::from_ne_bytes(question))).ok();
                let got: Option<Signal> =
                    signal.filter(|signal| SigSet::from_sigset_t_unchecked(pending).contains(*signal));
                let _ = socket.write_all(&[got.is_some_and(|signal| SigSet::from(signal).wait().is_ok()).into()]);
            }
            libc::_exit(0)
        }
    }

    fn has_got(&self, signal: i32) -> bool {
        std::thread::sleep(SENDING_TIME);
        let (mut socket, mut answer): (&UnixStream, [u8; 1]) = (&self.socket, [0]);
        socket.write_all(&[signal as u8]).and_then(|()| socket.read_exact(&mut answer)).is_ok() && answer == [1]
    }

    fn stop(&self) {
        let _ = kill(self.pid, Signal::SIGKILL);
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        self.stop();
        let _ = nix::sys::wait::waitpid(self.pid, None);
    }
}

/// Ends this process as the child ended, by the same signal if there was one.
pub fn exit_like(status: ExitStatus) -> ! {
    if let Some(signal) = status.signal() {
        let _ = signal_hook::low_level::emulate_default_handler(signal);
    }
    std::process::exit(status.code().unwrap_or(128 + status.signal().unwrap_or(0)))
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
