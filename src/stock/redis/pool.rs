//! One connection to each server. Host names, passwords and certificates are read again for each connection.

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use redis::{
    AsyncConnectionConfig, Client, ClientTlsConfig, ConnectionAddr, IntoConnectionInfo, ProtocolVersion,
    PushInfo, PushKind, RedisConnectionInfo, TlsCertificates, io::tcp::TcpSettings,
};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::{
    error::{RedisError, SettingsError},
    node::Node,
    url::{RedisUrl, Topology},
};
use crate::config::{CredentialFile, HostPort, RedisConfig, TextFileError, read_text_file};

/// A connection without a reply for this long is replaced. It exceeds a batch deadline and a `WAIT` timeout.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(3);

pub struct ConnectionPool {
    pub url: RedisUrl,
    config: RedisConfig,
    /// Notified when a server closes a connection.
    refresh: Arc<Notify>,
    nodes: Mutex<HashMap<HostPort, Arc<Node>>>,
}

impl ConnectionPool {
    pub fn new(url: RedisUrl, config: &RedisConfig, refresh: Arc<Notify>) -> Result<Self, SettingsError> {
        if !url.tls && (config.redis_tls_ca.is_some() || config.redis_tls_cert.is_some()) {
            return Err(SettingsError::TlsFilesWithoutTls);
        } else if url.password.is_some() && config.redis_password_file.is_some() {
            return Err(SettingsError::TwoPasswords);
        }
        let pool = Self { url, config: config.clone(), refresh, nodes: Mutex::default() };
        for role in [ServerRole::Data, ServerRole::Sentinel] {
            pool.build_client(&pool.url.seeds[0], role)?;
        }
        Ok(pool)
    }

    /// Returns the open connection to `address`, or opens one.
    pub async fn get_node(&self, address: &HostPort) -> Result<Arc<Node>, RedisError> {
        if let Some(node) = self.lock_nodes().get(address).filter(|node| !node.is_broken()) {
            return Ok(node.clone());
        }
        let node = Arc::new(self.connect(address).await?);
        self.lock_nodes().insert(address.clone(), node.clone());
        Ok(node)
    }

    /// Closes the connections to all other servers, once their pipelines have completed.
    pub fn retain_nodes(&self, is_retained: impl Fn(&HostPort) -> bool) {
        self.lock_nodes().retain(|address, _| is_retained(address));
    }

    fn lock_nodes(&self) -> MutexGuard<'_, HashMap<HostPort, Arc<Node>>> {
        self.nodes.lock().expect("no holder panics")
    }

    async fn connect(&self, address: &HostPort) -> Result<Node, RedisError> {
        let role = match self.url.topology {
            Topology::Sentinel(_) if self.url.seeds.contains(address) => ServerRole::Sentinel,
            _ => ServerRole::Data,
        };
        let client = self.build_client(address, role).map_err(|error| RedisError::Settings(error.into()))?;
        let broken = CancellationToken::new();
        let (closed, refresh) = (broken.clone(), self.refresh.clone());
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(RESPONSE_TIMEOUT))
            .set_response_timeout(Some(RESPONSE_TIMEOUT))
            .set_push_sender(move |push: PushInfo| {
                if push.kind == PushKind::Disconnection {
                    closed.cancel();
                    refresh.notify_one();
                }
                Ok::<(), ()>(())
            });
        let address = Arc::from(address.to_string());
        let mut cause = match client.get_multiplexed_async_connection_with_config(&config).await {
            Ok(connection) => return Ok(Node::new(address, connection, broken)),
            Err(error) => error.to_string(),
        };
        // A server without the HELLO command quotes its arguments in the error.
        if let Some(password) = client.get_connection_info().redis_settings().password() {
            cause = cause.replace(password, "***");
        }
        Err(if cause.contains("NOAUTH") {
            let flag = match role {
                ServerRole::Sentinel => "--redis-sentinel-password-file",
                ServerRole::Data => "--redis or --redis-password-file",
            };
            RedisError::PasswordRequired { address, flag }
        } else {
            RedisError::Connect { address, cause: cause.trim_end_matches('.').into() }
        })
    }

    fn build_client(&self, address: &HostPort, role: ServerRole) -> Result<Client, SettingsError> {
        let Self { url, config, .. } = self;
        let HostPort { host, port } = address.clone();
        let target = match url.tls {
            true => ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None },
            false => ConnectionAddr::Tcp(host, port),
        };
        let info = target.into_connection_info()?.set_redis_settings(self.build_login(role)?);
        let info = info.set_tcp_settings(TcpSettings::default().set_nodelay(true));
        if !url.tls {
            return Ok(Client::open(info)?);
        }
        let root_cert = config
            .redis_tls_ca
            .as_deref()
            .map(|path| CredentialFile::new("--redis-tls-ca", path).read_certificates_pem());
        let root_cert = root_cert.transpose()?.map(Vec::from);
        let client_tls = match (&config.redis_tls_cert, &config.redis_tls_key) {
            (Some(cert), Some(key)) => Some(ClientTlsConfig {
                client_cert: CredentialFile::new("--redis-tls-cert", cert).read_certificates_pem()?.into(),
                client_key: CredentialFile::new("--redis-tls-key", key).read_private_key_pem()?.into(),
            }),
            _ => None,
        };
        Ok(Client::build_with_tls(info, TlsCertificates { client_tls, root_cert })?)
    }

    fn build_login(&self, role: ServerRole) -> Result<RedisConnectionInfo, TextFileError> {
        let Self { url, config, .. } = self;
        // Only RESP3 reports a closed connection before the next command is lost on it.
        let mut login = RedisConnectionInfo::default().set_protocol(ProtocolVersion::RESP3);
        let password = match role {
            ServerRole::Sentinel => {
                read_password("--redis-sentinel-password-file", &config.redis_sentinel_password_file)?
            }
            ServerRole::Data => {
                login = login.set_db(url.database.into());
                let password = read_password("--redis-password-file", &config.redis_password_file)?;
                match (&url.user, password.or(url.password.clone())) {
                    (Some(user), Some(password)) => {
                        login = login.set_username(user);
                        Some(password)
                    }
                    // As for redis-cli, a single word before the @ is the password.
                    (user, password) => password.or(user.clone()),
                }
            }
        };
        Ok(password.into_iter().fold(login, RedisConnectionInfo::set_password))
    }
}

#[derive(Clone, Copy)]
enum ServerRole {
    Data,
    Sentinel,
}

fn read_password(flag: &'static str, path: &Option<PathBuf>) -> Result<Option<String>, TextFileError> {
    let Some(path) = path else { return Ok(None) };
    Ok(Some(read_text_file(flag, path)?.trim_end_matches(['\r', '\n']).into()))
}
