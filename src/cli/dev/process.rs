//! Controls one server process.

use std::{
    fs::{self, File},
    io,
    path::Path,
    process::{Child, Command, ExitStatus, Stdio},
    sync::{Mutex, MutexGuard},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use super::{
    error::{LaunchError, Result},
    poll::poll_until,
    sandbox::Sandbox,
};

const STDOUT: &str = "stdout.log";
const STDERR: &str = "stderr.log";

/// A process in a [`Sandbox`], whose stdout and stderr go to files in the sandbox's directory.
#[derive(Debug)]
pub struct Process {
    name: String,
    command: Mutex<Command>,
    child: Mutex<Child>,
    sandbox: Sandbox,
}

impl Process {
    /// Starts `command`. `install_hint` is added to the error if the program is not found.
    pub fn spawn(sandbox: Sandbox, mut command: Command, install_hint: &'static str) -> Result<Self> {
        let name = command.get_program().to_string_lossy().into_owned();
        sandbox.add_to_process_group(&mut command).stdin(Stdio::null());
        let child = spawn_logged(&mut command, sandbox.path()).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => LaunchError::NotFound { name: name.clone(), install_hint },
            _ => error.into(),
        })?;
        Ok(Self { name, command: Mutex::new(command), child: Mutex::new(child), sandbox })
    }

    /// Kills the process if it is running, and starts it again with empty logs.
    pub fn respawn(&self) -> Result<()> {
        self.kill();
        let mut command = self.command.lock().expect("the mutex is not poisoned");
        *self.lock_child() = spawn_logged(&mut command, self.directory())?;
        Ok(())
    }

    /// Calls `poll` until it returns a value. Fails immediately, with the log, if the process exits.
    pub async fn wait_for_value<T, F>(&self, poll: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Option<T>>,
    {
        let result = poll_until(&self.name, || async {
            match poll().await {
                None if !self.is_running() => {
                    Err(LaunchError::Exited { name: self.name.clone(), log: self.log() })
                }
                result => Ok(result),
            }
        });
        result.await.map_err(|error| match error {
            LaunchError::TimedOut(name) => LaunchError::TimedOut(format!("{name}. Its log:\n{}", self.log())),
            error => error,
        })
    }

    pub fn pid(&self) -> u32 {
        self.lock_child().id()
    }

    pub fn directory(&self) -> &Path {
        self.sandbox.path()
    }

    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.lock_child().try_wait().ok().flatten()
    }

    /// Also true while the process is paused.
    pub fn is_running(&self) -> bool {
        self.exit_status().is_none()
    }

    /// Sends `signal`, unless the process has exited and its pid may have been reused.
    pub fn signal(&self, signal: Signal) {
        let mut child = self.lock_child();
        if let Ok(None) = child.try_wait() {
            let _ = kill(Pid::from_raw(child.id().cast_signed()), signal);
        }
    }

    /// Sends SIGKILL and waits for the process to exit.
    pub fn kill(&self) {
        self.signal(Signal::SIGKILL);
        let _ = self.lock_child().wait();
    }

    pub fn pause(&self) {
        self.signal(Signal::SIGSTOP);
    }

    pub fn resume(&self) {
        self.signal(Signal::SIGCONT);
    }

    pub fn stdout(&self) -> String {
        self.read_log_file(STDOUT)
    }

    pub fn stderr(&self) -> String {
        self.read_log_file(STDERR)
    }

    /// Returns stdout followed by stderr.
    pub fn log(&self) -> String {
        self.stdout() + &self.stderr()
    }

    /// Resident memory, as `ps` reports it.
    pub fn resident_bytes(&self) -> io::Result<u64> {
        let output = Command::new("ps").args(["-o", "rss=", "-p", &self.pid().to_string()]).output()?;
        let kibibytes = String::from_utf8_lossy(&output.stdout).trim().parse::<u64>();
        Ok(kibibytes.map_err(|_| io::Error::other(format!("{} has exited", self.name)))? * 1024)
    }

    /// Kills the process, and empties `directory`, which is relative to the sandbox.
    pub(super) fn clear_directory(&self, directory: &str) -> io::Result<()> {
        self.kill();
        let directory = self.directory().join(directory);
        fs::remove_dir_all(&directory)?;
        fs::create_dir(directory)
    }

    fn read_log_file(&self, file: &str) -> String {
        String::from_utf8_lossy_owned(fs::read(self.directory().join(file)).unwrap_or_default())
    }

    fn lock_child(&self) -> MutexGuard<'_, Child> {
        self.child.lock().expect("the mutex is not poisoned")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

fn spawn_logged(command: &mut Command, directory: &Path) -> io::Result<Child> {
    command
        .stdout(File::create(directory.join(STDOUT))?)
        .stderr(File::create(directory.join(STDERR))?)
        .spawn()
}
