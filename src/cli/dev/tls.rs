//! The TLS configuration of a launched server.

use std::path::PathBuf;

/// A server's PEM files.
#[derive(Clone, Debug)]
pub struct TlsFiles {
    pub certificate: PathBuf,
    /// In PKCS#8 form.
    pub key: PathBuf,
    /// If set, clients must present a certificate signed by this CA.
    pub client_ca: Option<PathBuf>,
}
