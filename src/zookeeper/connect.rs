//! Opens sessions, with the configured credentials and TLS.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use zookeeper_client::{
    self as client, Client, SaslOptions, TlsCa, TlsCerts, TlsDynamicCerts, TlsIdentity, TlsOptions,
};

use super::{Backoff, ErrorKind, Query, ZooKeeperError, diagnosis::diagnose_servers, reads, writes::Root};
use crate::config::{
    CredentialFileError, Ensemble, TextFileError, ZooKeeperAuth, ZooKeeperConfig, read_text_file,
};

/// For attempts that a server rejects. Each leaves a session on the server until its timeout.
pub(super) const REJECTED_SESSION_BACKOFF: Backoff =
    Backoff::new(Duration::from_secs(1), Duration::from_secs(8));

#[derive(Debug, thiserror::Error)]
pub enum SettingsError {
    #[error(transparent)]
    File(#[from] TextFileError),
    #[error(transparent)]
    TlsFile(#[from] CredentialFileError),
    #[error("--zk-credentials-file must contain one line, USER:PASSWORD")]
    Credentials,
    #[error("the --zk-tls files contain no usable PEM: {0}")]
    Tls(#[from] client::Error),
}

#[derive(Clone)]
pub struct Connector {
    servers: String,
    config: ZooKeeperConfig,
    certificates: Option<TlsDynamicCerts>,
    /// Cleared once an unmarked root has been seen: its older sidecars would also use a root that replaces it.
    marks_root: Arc<AtomicBool>,
}

impl Connector {
    /// Reads the files once, so that an invalid file is a start-up error.
    pub fn new(ensemble: &Ensemble, config: &ZooKeeperConfig) -> Result<Self, SettingsError> {
        let certificates = read_certificates(config)?.map(TlsDynamicCerts::new);
        let connector = Self {
            servers: ensemble.servers.clone(),
            config: config.clone(),
            certificates,
            marks_root: Arc::default(),
        };
        connector.build_settings().map(|_| connector)
    }

    /// Makes sessions mark a root that they create as safe for lock caching, and read that marker.
    pub fn enable_root_marker(&self) {
        self.marks_root.store(true, Ordering::Relaxed);
    }

    /// Rereads the TLS files for later connections, including those of an open session.
    pub(super) fn reload_certificates(&self) {
        match (&self.certificates, read_certificates(&self.config)) {
            (Some(current), Ok(Some(latest))) => current.update(latest),
            (_, Err(error)) => tracing::warn!(%error, "keeping the old ZooKeeper certificates"),
            _ => {}
        }
    }

    pub(super) fn servers(&self) -> &str {
        &self.servers
    }

    /// Opens a session, checks the server's version, and opens the root znode at `root_path`.
    pub(super) async fn open_session(&self, root_path: &str) -> Result<(Client, Root), ZooKeeperError> {
        let client = self.connect().await?;
        // A server before 3.6 returns `Unimplemented`.
        reads::send_multi_read(&client, &[Query::Data("/".into())]).await?;
        let has_credentials = self.config.zk_credentials_file.is_some();
        match Root::open(&client, root_path, has_credentials, self.marks_root.load(Ordering::Relaxed)).await {
            Ok(root) => {
                self.marks_root.fetch_and(root.is_marked, Ordering::Relaxed);
                Ok((client, root))
            }
            Err(client::Error::NoAuth) => Err(ZooKeeperError::new(
                ErrorKind::Denied,
                format!(
                    "the ACL of {root_path:?} excludes this sidecar; check --zk-credentials-file and --zk-root"
                ),
            )),
            Err(error) => {
                let error = ZooKeeperError::from(error);
                Err(ZooKeeperError::new(error.kind, format!("can't open {root_path:?}: {error}")))
            }
        }
    }

    /// Tries each server once. Dropping the client does not close the session, so a panic can't delete the
    /// znodes of a valid lease.
    async fn connect(&self) -> Result<Client, ZooKeeperError> {
        self.reload_certificates();
        let settings = self
            .build_settings()
            .map_err(|error| ZooKeeperError::new(ErrorKind::Connection, error.to_string()))?;
        let result = match self.config.zk_tls_ca {
            Some(_) => settings.secure_connect(&self.servers).await,
            None => settings.connect(&self.servers).await,
        };
        match result {
            Err(client::Error::NoHosts | client::Error::Timeout) => {
                let causes = diagnose_servers(&self.servers, &self.config).await;
                let message = format!("no server accepted the connection ({causes})");
                Err(ZooKeeperError::new(ErrorKind::Connection, message))
            }
            result => Ok(result?),
        }
    }

    fn build_settings(&self) -> Result<client::Connector, SettingsError> {
        let config = &self.config;
        let mut settings = Client::connector()
            .with_session_timeout(config.session_timeout)
            .with_connection_timeout(compute_connection_timeout(config.session_timeout))
            .with_fail_eagerly()
            .with_detached();

        if let Some(path) = &config.zk_credentials_file {
            let text = read_text_file("--zk-credentials-file", path)?;
            let credentials = text.trim();
            let (user, password) = credentials.split_once(':').ok_or(SettingsError::Credentials)?;
            settings = match config.zk_auth {
                ZooKeeperAuth::Digest => settings.with_auth("digest", credentials.as_bytes()),
                ZooKeeperAuth::Sasl => {
                    settings.with_sasl(SaslOptions::digest_md5(user.to_owned(), password.to_owned()))
                }
            };
        }
        if let Some(certificates) = &self.certificates {
            settings = settings.with_tls(TlsOptions::new().with_certs(certificates.clone()));
        }
        Ok(settings)
    }
}

fn read_certificates(config: &ZooKeeperConfig) -> Result<Option<TlsCerts>, SettingsError> {
    let Some(ca_file) = config.get_tls_ca_file() else { return Ok(None) };
    let mut certificates = TlsCerts::builder().with_ca(TlsCa::from_pem(&ca_file.read_certificates_pem()?)?);
    if let Some((certificate_file, key_file)) = config.get_tls_identity_files() {
        let identity = TlsIdentity::from_pem(
            &certificate_file.read_certificates_pem()?,
            &key_file.read_private_key_pem()?,
        )?;
        certificates = certificates.with_identity(identity);
    }
    Ok(Some(certificates.build()?))
}

/// A renewed lease must survive two of these timeouts, because the client may try an unresponsive server once
/// more, and then two heartbeats. A short session keeps a longer share, since a busy host needs about a second.
fn compute_connection_timeout(session_timeout: Duration) -> Duration {
    (session_timeout / 7).max((session_timeout / 5).min(Duration::from_secs(1)))
}
