//! The ZooKeeper connection settings.

use std::{path::PathBuf, str::FromStr, time::Duration};

use super::{CredentialFile, HostPort, ZnodePath};

const DEFAULT_PORT: u16 = 2181;

/// `HOST:PORT[,...][/chroot]`.
#[derive(Clone, Debug)]
pub struct Ensemble {
    /// Joined by commas, each with a port.
    pub servers: String,
    pub chroot: ZnodePath,
}

impl FromStr for Ensemble {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains("://") {
            return Err("write HOST:PORT[,...][/chroot], with no scheme; --zk-tls-ca turns TLS on".into());
        }
        let (servers, chroot) = text.split_at(text.find('/').unwrap_or(text.len()));
        let servers = servers.split(',').map(|server| {
            let address = HostPort::parse(server, Some(DEFAULT_PORT));
            address.map(|address| address.to_string()).ok_or_else(|| format!("{server:?} is not HOST:PORT"))
        });
        Ok(Self {
            servers: servers.collect::<Result<Vec<_>, String>>()?.join(","),
            chroot: if chroot.is_empty() { "/" } else { chroot }.parse()?,
        })
    }
}

/// How the sidecar authenticates to ZooKeeper.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum ZooKeeperAuth {
    /// The `digest` scheme
    Digest,
    /// SASL with DIGEST-MD5
    Sasl,
}

/// Everything about the ZooKeeper connection but the servers, which `dev` chooses itself.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "ZooKeeper")]
pub struct ZooKeeperConfig {
    /// How long ZooKeeper keeps a silent sidecar's locks. The longest ttl is half of it
    #[arg(long, env = "LOCKUSHER_SESSION_TIMEOUT", value_name = "DURATION", default_value = "30s",
          value_parser = parse_session_timeout)]
    pub session_timeout: Duration,

    /// A file that holds USER:PASSWORD for ZooKeeper, read for each new session
    #[arg(long, env = "LOCKUSHER_ZK_CREDENTIALS_FILE", value_name = "FILE")]
    pub zk_credentials_file: Option<PathBuf>,

    /// How to present the credentials
    #[arg(
        long,
        env = "LOCKUSHER_ZK_AUTH",
        value_name = "SCHEME",
        default_value = "digest",
        ignore_case = true
    )]
    pub zk_auth: ZooKeeperAuth,

    /// Connect with TLS, and trust the servers that this CA signed (PEM)
    #[arg(long, env = "LOCKUSHER_ZK_TLS_CA", value_name = "FILE")]
    pub zk_tls_ca: Option<PathBuf>,

    /// The client certificate for ZooKeeper (PEM)
    #[arg(long, env = "LOCKUSHER_ZK_TLS_CERT", value_name = "FILE", requires_all = ["zk_tls_ca", "zk_tls_key"])]
    pub zk_tls_cert: Option<PathBuf>,

    /// That certificate's private key (PEM)
    #[arg(long, env = "LOCKUSHER_ZK_TLS_KEY", value_name = "FILE", requires = "zk_tls_cert")]
    pub zk_tls_key: Option<PathBuf>,
}

impl ZooKeeperConfig {
    pub fn get_tls_ca_file(&self) -> Option<CredentialFile<'_>> {
        Some(CredentialFile::new("--zk-tls-ca", self.zk_tls_ca.as_ref()?))
    }

    /// Returns the certificate file and the private key file for mutual TLS.
    pub fn get_tls_identity_files(&self) -> Option<(CredentialFile<'_>, CredentialFile<'_>)> {
        let certificate_file = CredentialFile::new("--zk-tls-cert", self.zk_tls_cert.as_ref()?);
        Some((certificate_file, CredentialFile::new("--zk-tls-key", self.zk_tls_key.as_ref()?)))
    }
}

fn parse_session_timeout(text: &str) -> Result<Duration, String> {
    let timeout = super::parse_duration(text)?;
    let allowed = Duration::from_millis(100)..=Duration::from_secs(3600);
    allowed.contains(&timeout).then_some(timeout).ok_or_else(|| "must be from 100ms to 1h".into())
}
