//! One Redis server.

use std::{fmt::Display, fs, net::SocketAddr, ops::Deref, process::Command, time::Duration};

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use redis::{AsyncConnectionConfig, FromRedisValue, RedisResult, aio::MultiplexedConnection};

use super::{
    error::Result, port::Port, process::Process, report::parse_report_field, sandbox::Sandbox, tls::TlsFiles,
};

const INSTALL_HINT: &str = "On Debian or Ubuntu: apt install redis-server. On macOS: brew install redis. \
    Elsewhere, put redis-server on the PATH, or its path in REDIS_SERVER";

/// Persistence is off by default.
#[derive(Clone, Debug, Default)]
pub struct RedisOptions {
    settings: Vec<String>,
    pub password: Option<String>,
    tls: Option<TlsFiles>,
}

impl RedisOptions {
    /// Adds a line to `redis.conf`, such as `("maxmemory", "4mb")`. A later value for `key` overrides an
    /// earlier one.
    pub fn setting(mut self, key: &str, value: impl Display) -> Self {
        self.settings.push(format!("{key} {value}"));
        self
    }

    /// Fsyncs each write to the AOF before replying, so that [`Redis::restart`] loses no write.
    pub fn durable(self) -> Self {
        self.setting("appendonly", "yes").setting("appendfsync", "always")
    }

    pub fn password(mut self, password: &str) -> Self {
        self.password = Some(password.into());
        let quoted = format!("{password:?}");
        self.setting("requirepass", &quoted).setting("masterauth", quoted)
    }

    /// Also serves TLS, at [`Redis::tls_address`].
    pub fn tls(mut self, files: TlsFiles) -> Self {
        self.tls = Some(files);
        self
    }

    /// `primary` may be a proxy's address, so that a test can interrupt replication.
    pub fn replica_of(self, primary: SocketAddr) -> Self {
        self.setting("replicaof", format!("{} {}", primary.ip(), primary.port()))
    }

    fn with_tls_port(self, files: &TlsFiles, port: &Port) -> Self {
        let options = self
            .setting("tls-port", port.number())
            .setting("tls-cert-file", format!("{:?}", files.certificate))
            .setting("tls-key-file", format!("{:?}", files.key));
        match &files.client_ca {
            Some(ca) => options.setting("tls-ca-cert-file", format!("{ca:?}")),
            None => options.setting("tls-auth-clients", "no"),
        }
    }
}

/// A Redis server. It dereferences to [`Process`], to kill, pause and resume it.
#[derive(Debug)]
pub struct Redis {
    process: Process,
    port: Port,
    tls_port: Option<Port>,
    password: Option<String>,
}

impl Redis {
    pub async fn start() -> Result<Self> {
        Self::start_with(RedisOptions::default()).await
    }

    pub async fn start_with(options: RedisOptions) -> Result<Self> {
        Self::launch(options, &[]).await
    }

    /// Starts a replica of `primary`, and waits until its initial sync is complete.
    pub async fn start_replica(primary: SocketAddr, options: RedisOptions) -> Result<Self> {
        let replica = Self::start_with(options.replica_of(primary)).await?;
        replica.wait_until_synced().await?;
        Ok(replica)
    }

    pub async fn launch(mut options: RedisOptions, flags: &[&str]) -> Result<Self> {
        let port = Port::reserve()?;
        let mut tls_port = None;
        if let Some(files) = options.tls.take() {
            options = options.with_tls_port(&files, tls_port.insert(Port::reserve()?));
        }
        let sandbox = Sandbox::new("redis")?;
        let data = sandbox.path().join("data");
        fs::create_dir(&data)?;
        // A diskless first sync would wait five seconds for more replicas.
        let config = format!(
            "bind 127.0.0.1\nport {}\ndir {data:?}\nsave \"\"\nrepl-diskless-sync no\n{}\n",
            port.number(),
            options.settings.join("\n")
        );
        let mut command = Command::new(std::env::var_os("REDIS_SERVER").unwrap_or("redis-server".into()));
        command.arg(sandbox.write("redis.conf", config)?).args(flags);
        let process = Process::spawn(sandbox, command, INSTALL_HINT)?;
        let server = Self { process, port, tls_port, password: options.password };
        server.wait_until_ready().await?;
        Ok(server)
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    pub fn tls_address(&self) -> Option<SocketAddr> {
        self.tls_port.as_ref().map(Port::address)
    }

    /// The value for `--redis`, with the password if there is one.
    pub fn url(&self) -> String {
        format!("redis://{}{}", self.user_info(), self.address())
    }

    pub fn user_info(&self) -> String {
        let encode = |password| format!(":{}@", utf8_percent_encode(password, NON_ALPHANUMERIC));
        self.password.as_deref().map_or_default(encode)
    }

    /// Kills the server if it is running, and restarts it on the same port with its persisted data.
    pub async fn restart(&self) -> Result<()> {
        self.respawn()?;
        self.wait_until_ready().await
    }

    pub async fn restart_empty(&self) -> Result<()> {
        self.clear_directory("data")?;
        self.restart().await
    }

    async fn wait_until_ready(&self) -> Result<()> {
        self.wait_for_value(|| async { self.query::<()>(&["PING"]).await.ok() }).await
    }

    /// Waits until this replica's `master_link_status` is `up`.
    pub async fn wait_until_synced(&self) -> Result<()> {
        self.wait_for_value(|| async {
            self.get_info_field("master_link_status").await.filter(|link| link == "up").map(drop)
        })
        .await
    }

    /// Opens a connection with a 5 s connect and response timeout.
    pub async fn connect(&self) -> RedisResult<MultiplexedConnection> {
        let timeout = Some(Duration::from_secs(5));
        let config =
            AsyncConnectionConfig::new().set_connection_timeout(timeout).set_response_timeout(timeout);
        redis::Client::open(self.url())?.get_multiplexed_async_connection_with_config(&config).await
    }

    /// Runs one command, such as `&["GET", "stock:7"]`, on a new connection.
    pub async fn query<T: FromRedisValue>(&self, args: &[&str]) -> RedisResult<T> {
        redis::Cmd::new().arg(args).query_async(&mut self.connect().await?).await
    }

    /// Returns the field `name` of `INFO everything`, or `None` if the query fails or has no such field.
    pub async fn get_info_field(&self, name: &str) -> Option<String> {
        parse_report_field(&self.query::<String>(&["INFO", "everything"]).await.ok()?, name)
    }

    pub async fn is_primary(&self) -> bool {
        self.get_info_field("role").await.is_some_and(|role| role == "master")
    }
}

impl Deref for Redis {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}
