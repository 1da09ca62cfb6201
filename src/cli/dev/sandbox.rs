//! A temporary directory and a process group, neither of which can outlive this process.

use std::{
    io,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

/// The process group's leader. It kills the group at EOF on stdin: when the sandbox is dropped, or when this
/// process exits, even by SIGKILL.
const KILL_SCRIPT: &str = "read -r _; kill -s KILL 0";
/// Runs outside the group, and deletes the directory after the killer exits. It retries once, because an
/// exiting server may still create a file.
const CLEANUP_SCRIPT: &str = r#"read -r _; rm -rf "$1" || { sleep 1; rm -rf "$1"; }"#;

#[derive(Debug)]
pub struct Sandbox {
    path: PathBuf,
    killer: Child,
    cleaner: Child,
}

impl Sandbox {
    /// `label` is part of the directory's name.
    pub fn new(label: &str) -> io::Result<Self> {
        let directory = tempfile::Builder::new().prefix(&format!("lockusher-{label}-")).tempdir()?;
        let (pipe_reader, pipe_writer) = io::pipe()?;
        let killer = build_watchdog(KILL_SCRIPT).stdin(Stdio::piped()).stdout(pipe_writer).spawn()?;
        let cleaner = build_watchdog(CLEANUP_SCRIPT).arg(directory.path()).stdin(pipe_reader).spawn()?;
        Ok(Self { path: directory.keep(), killer, cleaner })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Writes a file in the directory, and returns its path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> io::Result<PathBuf> {
        let path = self.path.join(name);
        std::fs::write(&path, contents)?;
        Ok(path)
    }

    /// Puts `command` in the sandbox's process group, so that it and its descendants are killed with the
    /// sandbox. They also receive no Ctrl-C from the terminal, so a sidecar can drain before its servers
    /// stop.
    pub fn add_to_process_group<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.process_group(self.killer.id().cast_signed())
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        // `wait` closes the killer's stdin first.
        let _ = self.killer.wait();
        let _ = self.cleaner.wait();
    }
}

fn build_watchdog(script: &str) -> Command {
    let mut command = Command::new("/bin/sh");
    // The kernel sends SIGHUP to an orphaned process group that has a stopped member.
    command.args(["-c", &format!("trap '' HUP INT TERM; {script}"), "watchdog"]);
    command.process_group(0).stdout(Stdio::null()).stderr(Stdio::null());
    command
}
