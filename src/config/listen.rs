//! Listen addresses and client authentication.

use std::{
    fmt,
    net::{SocketAddr, ToSocketAddrs},
    path::PathBuf,
    str::FromStr,
};

use super::{
    HostPort, strip_unix_scheme,
    values::{parse_memory_limit, validate_name},
};
use crate::model::Owner;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ListenAddress {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

impl ListenAddress {
    pub fn is_loopback(&self) -> bool {
        matches!(self, Self::Tcp(address) if address.ip().to_canonical().is_loopback())
    }

    /// Whether other machines can reach it.
    pub fn is_public(&self) -> bool {
        matches!(self, Self::Tcp(_)) && !self.is_loopback()
    }
}

impl FromStr for ListenAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const EXPECTED_FORMATS: &str = "expected HOST:PORT, such as 127.0.0.1:7600, or unix:PATH";
        let text = validate_name(text)?;
        if let Some(path) = strip_unix_scheme(text) {
            return if path.is_empty() { Err(EXPECTED_FORMATS.into()) } else { Ok(Self::Unix(path.into())) };
        }
        let text = if text.starts_with(':') { &format!("0.0.0.0{text}") } else { text };
        let address = HostPort::parse_allowing_port_zero(text, None).ok_or(EXPECTED_FORMATS)?;
        let resolved =
            address.to_string().to_socket_addrs().map_err(|error| format!("{error}; {EXPECTED_FORMATS}"))?;
        Ok(Self::Tcp(resolved.min_by_key(SocketAddr::is_ipv6).ok_or(EXPECTED_FORMATS)?))
    }
}

impl fmt::Display for ListenAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Callers")]
pub struct ListenConfig {
    /// Where to serve gRPC and JSON: HOST:PORT or unix:PATH. A non-loopback address needs --token-file or
    /// --tls-client-ca
    #[arg(long, env = "LOCKUSHER_LISTEN", value_name = "ADDR", default_value = "127.0.0.1:7600")]
    pub listen: ListenAddress,

    /// Where to serve /healthz, /readyz and /metrics
    #[arg(long, env = "LOCKUSHER_ADMIN_LISTEN", value_name = "ADDR", default_value = "127.0.0.1:7601")]
    pub admin_listen: ListenAddress,

    /// The owner label for requests that set none [default: the host name]
    #[arg(long, env = "LOCKUSHER_OWNER", value_name = "LABEL", value_parser = Owner::new)]
    pub owner: Option<Owner>,

    /// Reject calls with LIMIT_REACHED before the process's memory reaches this: bytes, or a size such as 256Mi.
    /// Set it to the container's limit
    #[arg(long, env = "LOCKUSHER_MAX_MEMORY", value_name = "SIZE", default_value = "1GiB", value_parser = parse_memory_limit)]
    pub max_memory: usize,

    #[command(flatten)]
    pub access: AccessConfig,
}

/// Each of these files is reloaded when it changes.
#[derive(Clone, Debug, clap::Args)]
pub struct AccessConfig {
    /// Accept only clients that send one of this file's lines as `authorization: Bearer TOKEN`
    #[arg(long, env = "LOCKUSHER_TOKEN_FILE", value_name = "FILE")]
    pub token_file: Option<PathBuf>,

    /// Serve TLS with this certificate chain (PEM)
    #[arg(long, env = "LOCKUSHER_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,

    /// That certificate's private key (PEM)
    #[arg(long, env = "LOCKUSHER_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,

    /// Accept only clients with a certificate that this CA signed (PEM)
    #[arg(long, env = "LOCKUSHER_TLS_CLIENT_CA", value_name = "FILE", requires = "tls_cert")]
    pub tls_client_ca: Option<PathBuf>,
}
