//! Connects to a sidecar, with an optional bearer token and TLS.

use std::{env, error::Error, io, path::PathBuf, sync::Arc, time::Duration};

use http::Uri;
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpStream, UnixStream},
};
use tokio_rustls::TlsConnector;
use tonic::{
    Request, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Channel, Endpoint},
};
use tower::util::BoxService;

use super::Address;
use crate::endpoint::{CredentialFile, CredentialFileError, load_tls_client_config};

const DEFAULT_ADDRESS: &str = "127.0.0.1:7600";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Detects a half-open connection. A frozen sidecar's kernel acknowledges the probes, whereas an HTTP/2 ping would
/// time out and close the connection, which frees its locks.
const TCP_KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(10))
    .with_interval(Duration::from_secs(5))
    .with_retries(4);

/// The transport for the generated clients. Clones share one HTTP/2 connection.
pub type Connection = InterceptedService<Channel, Bearer>;

/// The settings for connecting to a sidecar.
///
/// ```no_run
/// use lockusher::{client::Connector, proto::lock_service_client::LockServiceClient};
///
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let connection = Connector::new("127.0.0.1:7600".parse()?).connect().await?;
/// let locks = LockServiceClient::new(connection);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[cfg_attr(feature = "server", derive(clap::Args))]
#[cfg_attr(feature = "server", command(about = None, long_about = None, next_help_heading = "Connection"))]
pub struct Connector {
    /// The sidecar: HOST:PORT, http://HOST:PORT, https://HOST:PORT or unix:PATH
    #[cfg_attr(feature = "server", arg(long, env = "LOCKUSHER_ADDRESS", default_value = DEFAULT_ADDRESS))]
    pub address: Address,
    /// A file that holds the sidecar's bearer token
    #[cfg_attr(feature = "server", arg(long, env = "LOCKUSHER_TOKEN_FILE", value_name = "FILE"))]
    pub token_file: Option<PathBuf>,
    /// Use TLS, and trust the CA certificates in this PEM file
    #[cfg_attr(feature = "server", arg(long, env = "LOCKUSHER_TLS_CA", value_name = "FILE"))]
    pub tls_ca: Option<PathBuf>,
    /// This client's PEM certificate, for mutual TLS
    #[cfg_attr(feature = "server", arg(long, env = "LOCKUSHER_CLIENT_CERT", value_name = "FILE", requires_all = ["client_key", "tls_ca"]))]
    pub client_cert: Option<PathBuf>,
    /// The PEM key of --client-cert
    #[cfg_attr(
        feature = "server",
        arg(long, env = "LOCKUSHER_CLIENT_KEY", value_name = "FILE", requires = "client_cert")
    )]
    pub client_key: Option<PathBuf>,
}

/// A failure to connect. Each message includes its cause, so the error has no `source`.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ConnectError {
    #[error(
        "no sidecar responds at {address}: {cause}. Start one with `lockusher dev` or `lockusher serve`, \
         or name another with --address"
    )]
    Unreachable { address: Address, cause: String },
    #[error(
        "TLS with {address} failed: {cause}. Check that it serves TLS, and that --tls-ca signed its certificate"
    )]
    Tls { address: Address, cause: String },
    #[error("can't use {flag} {}: {cause}", path.display())]
    File { flag: &'static str, path: PathBuf, cause: String },
    #[error("an https address needs --tls-ca: the PEM file of the CA that signed the sidecar's certificate")]
    NoCa,
    #[error("invalid {name}: {cause}")]
    InvalidSetting { name: &'static str, cause: String },
}

impl From<CredentialFileError> for ConnectError {
    fn from(CredentialFileError { flag, path, cause }: CredentialFileError) -> Self {
        Self::File { flag, path, cause }
    }
}

/// A connected socket, with or without TLS.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

impl Connector {
    /// Returns a connector with neither a token nor TLS.
    pub fn new(address: Address) -> Self {
        Self { address, token_file: None, tls_ca: None, client_cert: None, client_key: None }
    }

    /// Reads `LOCKUSHER_ADDRESS` (default: `127.0.0.1:7600`), `LOCKUSHER_TOKEN_FILE`, `LOCKUSHER_TLS_CA`,
    /// `LOCKUSHER_CLIENT_CERT` and `LOCKUSHER_CLIENT_KEY`. An empty variable counts as unset.
    pub fn from_env() -> Result<Self, ConnectError> {
        let read_variable = |name| env::var_os(name).filter(|value| !value.is_empty());
        let name = "LOCKUSHER_ADDRESS";
        let address = read_variable(name).unwrap_or(DEFAULT_ADDRESS.into());
        let address = address.to_string_lossy().parse().map_err(|expected| ConnectError::InvalidSetting {
            name,
            cause: format!("{expected}, got {address:?}"),
        })?;
        Ok(Self {
            address,
            token_file: read_variable("LOCKUSHER_TOKEN_FILE").map(PathBuf::from),
            tls_ca: read_variable("LOCKUSHER_TLS_CA").map(PathBuf::from),
            client_cert: read_variable("LOCKUSHER_CLIENT_CERT").map(PathBuf::from),
            client_key: read_variable("LOCKUSHER_CLIENT_KEY").map(PathBuf::from),
        })
    }

    /// Connects eagerly, so that a wrong address fails here. After a disconnect, the next call reconnects.
    pub async fn connect(&self) -> Result<Connection, ConnectError> {
        let bearer = Bearer(self.authorization()?);
        let channel = self.build_endpoint()?.connect_with_connector(self.build_service()).await;
        let channel = channel.map_err(|error| {
            find_connect_error(&error).cloned().unwrap_or_else(|| self.build_unreachable_error(&error))
        })?;
        Ok(InterceptedService::new(channel, bearer))
    }

    /// Validates the settings and their files now, and connects on the first call.
    pub(super) fn connect_lazily(&self) -> Result<Connection, ConnectError> {
        if !matches!(
            (&self.client_cert, &self.client_key, &self.tls_ca),
            (None, None, _) | (Some(_), Some(_), Some(_))
        ) {
            let cause = "it needs all of client_cert, client_key and tls_ca".into();
            return Err(ConnectError::InvalidSetting { name: "mutual TLS configuration", cause });
        }
        self.load_tls_connector("h2")?;
        let bearer = Bearer(self.authorization()?);
        let channel = self.build_endpoint()?.connect_with_connector_lazy(self.build_service());
        Ok(InterceptedService::new(channel, bearer))
    }

    /// Opens a socket with no HTTP client on it. With TLS, `protocol` is the ALPN name: `h2` or `http/1.1`.
    pub async fn open(&self, protocol: &str) -> Result<Box<dyn Stream>, ConnectError> {
        let tls_connector = self.load_tls_connector(protocol)?;
        let open_stream = async {
            let stream = self.connect_socket().await.map_err(|error| self.build_unreachable_error(error))?;
            let Some(tls_connector) = tls_connector else { return Ok(stream) };
            let build_tls_error = |cause: String| ConnectError::Tls { address: self.address.clone(), cause };
            let host = self.address.authority().host().trim_matches(['[', ']']).to_owned();
            let name = ServerName::try_from(host).map_err(|error| build_tls_error(error.to_string()))?;
            let stream = tls_connector.connect(name, stream).await;
            Ok(Box::new(stream.map_err(|error| build_tls_error(error.to_string()))?) as _)
        };
        let result = tokio::time::timeout(CONNECT_TIMEOUT, open_stream).await;
        result.map_err(|_| self.build_unreachable_error("timed out"))?
    }

    /// Returns the `authorization` header for the first token in `token_file`, if that is set.
    pub fn authorization(&self) -> Result<Option<AsciiMetadataValue>, ConnectError> {
        let Some(path) = &self.token_file else { return Ok(None) };
        let tokens = CredentialFile::new("--token-file", path).read_tokens()?;
        let mut value: AsciiMetadataValue =
            format!("Bearer {}", tokens[0]).parse().expect("a token is printable ASCII");
        value.set_sensitive(true);
        Ok(Some(value))
    }

    fn build_endpoint(&self) -> Result<Endpoint, ConnectError> {
        Endpoint::from_shared(format!("http://{}", self.address.authority()))
            .map_err(|error| self.build_unreachable_error(error))
    }

    fn build_service(&self) -> BoxService<Uri, TokioIo<Box<dyn Stream>>, ConnectError> {
        let connector = self.clone();
        BoxService::new(tower::service_fn(move |_| {
            let connector = connector.clone();
            async move { connector.open("h2").await.map(TokioIo::new) }
        }))
    }

    async fn connect_socket(&self) -> io::Result<Box<dyn Stream>> {
        Ok(match &self.address {
            Address::Unix(path) => Box::new(UnixStream::connect(path).await?),
            Address::Tcp { authority, .. } => {
                let stream = TcpStream::connect(authority.as_str()).await?;
                stream.set_nodelay(true)?;
                SockRef::from(&stream).set_tcp_keepalive(&TCP_KEEPALIVE)?;
                Box::new(stream)
            }
        })
    }

    fn load_tls_connector(&self, protocol: &str) -> Result<Option<TlsConnector>, ConnectError> {
        let ca_file = match (&self.tls_ca, &self.address) {
            (Some(path), _) => CredentialFile::new("--tls-ca", path),
            (None, Address::Tcp { https: true, .. }) => return Err(ConnectError::NoCa),
            (None, _) => return Ok(None),
        };
        let certificate_file =
            self.client_cert.as_ref().map(|path| CredentialFile::new("--client-cert", path));
        let key_file = self.client_key.as_ref().map(|path| CredentialFile::new("--client-key", path));
        let mut config = load_tls_client_config(ca_file, certificate_file.zip(key_file))?;
        config.alpn_protocols = vec![protocol.into()];
        Ok(Some(Arc::new(config).into()))
    }

    pub(crate) fn build_unreachable_error(&self, cause: impl ToString) -> ConnectError {
        ConnectError::Unreachable { address: self.address.clone(), cause: cause.to_string() }
    }
}

/// Returns the [`ConnectError`] in the source chain of `error`, if there is one.
pub(super) fn find_connect_error(error: &dyn Error) -> Option<&ConnectError> {
    std::iter::successors(error.source(), |&cause| cause.source()).find_map(|cause| cause.downcast_ref())
}

/// Adds the token, if there is one, to each call.
#[derive(Clone, Debug)]
pub struct Bearer(Option<AsciiMetadataValue>);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(value) = &self.0 {
            request.metadata_mut().insert("authorization", value.clone());
        }
        Ok(request)
    }
}
