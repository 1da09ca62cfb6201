//! The addresses and credential files of an endpoint, for the server and for the client library.

mod address;
mod credential_file;
mod text_file;

pub use address::{HostPort, strip_scheme, strip_unix_scheme};
pub use credential_file::{CredentialFile, CredentialFileError, load_tls_client_config};
pub use text_file::{TextFileError, read_text_file};
