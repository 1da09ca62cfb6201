//! Reads the files that flags name: tokens, passwords, credentials and PEM files.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

/// The message names the flag and the path, and never quotes the content, which may be a secret.
#[derive(Debug, thiserror::Error)]
pub enum TextFileError {
    #[error("can't read {flag} {path:?}: {cause}")]
    Unreadable { flag: &'static str, path: PathBuf, cause: io::Error },
    #[error("{flag} {path:?} is empty")]
    Empty { flag: &'static str, path: PathBuf },
}

/// Returns the UTF-8 content of `path`, without the byte order mark that some editors write.
pub fn read_text_file(flag: &'static str, path: &Path) -> Result<String, TextFileError> {
    let content = fs::read_to_string(path).map_err(|cause| TextFileError::Unreadable {
        flag,
        path: path.into(),
        cause,
    })?;
    match content.trim_prefix('\u{feff}') {
        text if text.trim().is_empty() => Err(TextFileError::Empty { flag, path: path.into() }),
        text => Ok(text.into()),
    }
}
