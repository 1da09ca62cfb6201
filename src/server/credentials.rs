//! Bearer tokens and TLS certificates. They are reloaded at run time, because a restart would end every lease.

use std::{fs, path::PathBuf, sync::Arc, time::Duration};

use http::{HeaderMap, header::AUTHORIZATION};
use rustls::{
    ServerConfig,
    crypto::aws_lc_rs,
    server::{NoServerSessionStorage, WebPkiClientVerifier},
};
use subtle::ConstantTimeEq;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use crate::{
    config::{AccessConfig, CredentialFile, CredentialFileError},
    model::{Reason, RequestError},
};

const RELOAD_INTERVAL: Duration = Duration::from_secs(1);

pub struct Credentials {
    /// Empty without `--token-file`.
    tokens: watch::Sender<Vec<String>>,
    tls_acceptor: watch::Sender<Option<TlsAcceptor>>,
}

impl Credentials {
    /// Loads the files now, and reloads them in the background.
    pub fn load(config: &AccessConfig) -> Result<Self, CredentialFileError> {
        let tokens = watch::Sender::new(load_tokens(config)?);
        let tls_acceptor = watch::Sender::new(load_tls_acceptor(config)?);
        let tls_paths = [&config.tls_cert, &config.tls_key, &config.tls_client_ca];
        spawn_reloader(config, &[&config.token_file], load_tokens, tokens.clone());
        spawn_reloader(config, &tls_paths, load_tls_acceptor, tls_acceptor.clone());
        Ok(Self { tokens, tls_acceptor })
    }

    pub fn get_tls_acceptor(&self) -> Option<TlsAcceptor> {
        self.tls_acceptor.borrow().clone()
    }

    pub fn check_token(&self, headers: &HeaderMap) -> Result<(), RequestError> {
        let tokens = self.tokens.borrow();
        if tokens.is_empty() {
            return Ok(());
        }
        let is_valid =
            |received: &str| tokens.iter().any(|token| token.as_bytes().ct_eq(received.as_bytes()).into());
        let header = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let message = match header.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")) {
            Some((_, token)) if is_valid(token.trim()) => return Ok(()),
            Some(_) => "the bearer token is not in the sidecar's --token-file",
            None => "this sidecar needs the header `authorization: Bearer TOKEN`; commands take --token-file",
        };
        Err(RequestError::new(Reason::Unauthenticated, message))
    }
}

/// Calls `load` whenever the content of `paths` changes. After an error, `current` keeps the last valid value.
fn spawn_reloader<T: Send + Sync + 'static>(
    config: &AccessConfig,
    paths: &[&Option<PathBuf>],
    load: fn(&AccessConfig) -> Result<T, CredentialFileError>,
    current: watch::Sender<T>,
) {
    let (config, files) = (config.clone(), Vec::from_iter(paths.iter().copied().flatten().cloned()));
    if files.is_empty() {
        return;
    }
    // A thread, because reading a mounted secret may block.
    std::thread::spawn(move || {
        let mut previous_contents = None;
        loop {
            std::thread::sleep(RELOAD_INTERVAL);
            let contents = Some(Vec::from_iter(files.iter().map(|file| fs::read(file).ok())));
            if contents == previous_contents {
                continue;
            }
            match load(&config).map(|value| current.send_replace(value)) {
                Ok(_) if previous_contents.is_some() => tracing::info!(?files, "loaded new credentials"),
                Ok(_) => {}
                Err(error) => tracing::warn!("{error}; keeping the last valid credentials"),
            }
            previous_contents = contents;
        }
    });
}

fn load_tokens(config: &AccessConfig) -> Result<Vec<String>, CredentialFileError> {
    let Some(path) = &config.token_file else { return Ok(Vec::new()) };
    CredentialFile::new("--token-file", path).read_tokens()
}

fn load_tls_acceptor(config: &AccessConfig) -> Result<Option<TlsAcceptor>, CredentialFileError> {
    let (Some(certificate_path), Some(key_path)) = (&config.tls_cert, &config.tls_key) else {
        return Ok(None);
    };
    let provider = Arc::new(aws_lc_rs::default_provider());
    let verifier = match &config.tls_client_ca {
        None => WebPkiClientVerifier::no_client_auth(),
        Some(path) => {
            let ca_file = CredentialFile::new("--tls-client-ca", path);
            WebPkiClientVerifier::builder_with_provider(ca_file.read_root_store()?.into(), provider.clone())
                .build()
                .map_err(|error| ca_file.build_error(error))?
        }
    };
    let chain = CredentialFile::new("--tls-cert", certificate_path).read_certificates()?;
    let key_file = CredentialFile::new("--tls-key", key_path);
    let mut tls_config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .expect("the default provider supports the default TLS versions")
        .with_client_cert_verifier(verifier)
        .with_single_cert(chain, key_file.read_private_key()?)
        .map_err(|error| key_file.build_error(error))?;
    tls_config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    // A resumed session would outlive its client's certificate.
    tls_config.session_storage = Arc::new(NoServerSessionStorage {});
    Ok(Some(Arc::new(tls_config).into()))
}
