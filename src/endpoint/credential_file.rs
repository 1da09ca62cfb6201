//! Loads bearer tokens, certificates and private keys, for the server and for every client.

use std::{
    fmt::Display,
    path::{Path, PathBuf},
    sync::Arc,
};

use rustls::{
    ClientConfig, RootCertStore,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

use super::text_file::{TextFileError, read_text_file};

/// The message never quotes the file's content, which may be a secret.
#[derive(Clone, Debug, thiserror::Error)]
#[error("can't use {flag} {path:?}: {cause}")]
pub struct CredentialFileError {
    pub flag: &'static str,
    pub path: PathBuf,
    pub cause: String,
}

/// A path, with the flag that errors name.
#[derive(Clone, Copy)]
pub struct CredentialFile<'a> {
    flag: &'static str,
    path: &'a Path,
}

impl<'a> CredentialFile<'a> {
    pub fn new(flag: &'static str, path: &'a Path) -> Self {
        Self { flag, path }
    }

    /// Returns the non-blank lines, trimmed. There is at least one.
    pub fn read_tokens(self) -> Result<Vec<String>, CredentialFileError> {
        let text = self.read_text()?;
        let tokens = Vec::from_iter(text.lines().map(str::trim).filter(|line| !line.is_empty()));
        if tokens.iter().any(|token| !token.bytes().all(|byte| matches!(byte, b' '..=b'~'))) {
            return Err(self.build_error("a token must be printable ASCII, to fit in a header"));
        }
        Ok(tokens.into_iter().map(String::from).collect())
    }

    /// Returns at least one certificate.
    pub fn read_certificates(self) -> Result<Vec<CertificateDer<'static>>, CredentialFileError> {
        self.parse_certificates(&self.read_text()?)
    }

    /// Returns the validated text, for a library that parses PEM itself.
    pub fn read_certificates_pem(self) -> Result<String, CredentialFileError> {
        let pem = self.read_text()?;
        self.parse_certificates(&pem).map(|_| pem)
    }

    pub fn read_root_store(self) -> Result<RootCertStore, CredentialFileError> {
        let mut roots = RootCertStore::empty();
        for certificate in self.read_certificates()? {
            roots.add(certificate).map_err(|error| self.build_error(error))?;
        }
        Ok(roots)
    }

    pub fn read_private_key(self) -> Result<PrivateKeyDer<'static>, CredentialFileError> {
        self.parse_private_key(&self.read_text()?)
    }

    /// Returns the validated text, for a library that parses PEM itself.
    pub fn read_private_key_pem(self) -> Result<String, CredentialFileError> {
        let pem = self.read_text()?;
        self.parse_private_key(&pem).map(|_| pem)
    }

    pub fn build_error(self, cause: impl Display) -> CredentialFileError {
        CredentialFileError { flag: self.flag, path: self.path.into(), cause: cause.to_string() }
    }

    fn read_text(self) -> Result<String, CredentialFileError> {
        read_text_file(self.flag, self.path).map_err(|error| match error {
            TextFileError::Unreadable { cause, .. } => self.build_error(cause),
            TextFileError::Empty { .. } => self.build_error("it is empty"),
        })
    }

    // Both parsers discard the PEM error, which may quote the file.

    fn parse_certificates(self, pem: &str) -> Result<Vec<CertificateDer<'static>>, CredentialFileError> {
        match CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>() {
            Ok(certificates) if !certificates.is_empty() => Ok(certificates),
            _ => Err(self.build_error("it holds no PEM certificate")),
        }
    }

    fn parse_private_key(self, pem: &str) -> Result<PrivateKeyDer<'static>, CredentialFileError> {
        PrivateKeyDer::from_pem_slice(pem.as_bytes())
            .map_err(|_| self.build_error("it holds no PEM private key"))
    }
}

/// `identity` is the certificate chain and the private key for mutual TLS.
pub fn load_tls_client_config(
    ca_file: CredentialFile<'_>,
    identity: Option<(CredentialFile<'_>, CredentialFile<'_>)>,
) -> Result<ClientConfig, CredentialFileError> {
    let builder = ClientConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()))
        .with_safe_default_protocol_versions()
        .expect("the default provider supports the default TLS versions")
        .with_root_certificates(ca_file.read_root_store()?);
    match identity {
        None => Ok(builder.with_no_client_auth()),
        Some((certificate_file, key_file)) => builder
            .with_client_auth_cert(certificate_file.read_certificates()?, key_file.read_private_key()?)
            .map_err(|error| key_file.build_error(error)),
    }
}
