//! One ZooKeeper server.

use std::{
    env,
    fmt::Display,
    fs,
    net::SocketAddr,
    ops::Deref,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};

use super::{
    error::{LaunchError, Result},
    port::Port,
    process::Process,
    report::parse_report_field,
    sandbox::Sandbox,
    tls::TlsFiles,
};

const INSTALL_HINT: &str = "On Debian or Ubuntu: apt install libzookeeper-java default-jre-headless. \
    On macOS: brew install zookeeper. Elsewhere, put java on the PATH, and set ZOOKEEPER_HOME to an unpacked \
    Apache ZooKeeper release";
const DEBIAN_JARS: &str = "/usr/share/java";
const DEFAULT_HOMES: [&str; 3] =
    ["/opt/zookeeper", "/opt/homebrew/opt/zookeeper/libexec", "/usr/local/opt/zookeeper/libexec"];

#[derive(Clone, Debug)]
pub struct ZooKeeperOptions {
    settings: Vec<String>,
    jvm_flags: Vec<String>,
    files: Vec<(&'static str, String)>,
    tls: Option<TlsFiles>,
}

impl ZooKeeperOptions {
    /// ZooKeeper's default settings, for benchmarks: fsync, the full JIT compiler, and a 2 s tick.
    pub fn for_benchmarks() -> Self {
        Self { settings: Vec::new(), jvm_flags: Vec::new(), files: Vec::new(), tls: None }
            .setting("tickTime", 2000)
            .setting("initLimit", 10)
            .setting("syncLimit", 5)
    }

    /// Settings for tests: fast startup, no fsync, and session timeouts from 2 s (ten ticks) to an hour.
    pub fn for_tests() -> Self {
        Self::for_benchmarks()
            .setting("tickTime", 200)
            .setting("initLimit", 50)
            .setting("syncLimit", 25)
            .setting("minSessionTimeout", 2000)
            .setting("maxSessionTimeout", 3_600_000)
            // An election otherwise backs off to a minute while a server is partitioned.
            .setting("fastleader.maxNotificationInterval", 1000)
            .setting("forceSync", "no")
            .setting("preAllocSize", 1024)
            .jvm_flag("-XX:TieredStopAtLevel=1")
            .jvm_flag("-XX:+UseSerialGC")
            .jvm_flag("-Xms32m")
    }

    /// Adds a line to `zoo.cfg`. A later value for `key` overrides an earlier one. ZooKeeper turns an unknown
    /// key into the system property `zookeeper.KEY`.
    pub fn setting(mut self, key: &str, value: impl Display) -> Self {
        self.settings.push(format!("{key}={value}"));
        self
    }

    pub fn jvm_flag(mut self, flag: impl Into<String>) -> Self {
        self.jvm_flags.push(flag.into());
        self
    }

    /// Also serves TLS, at [`ZooKeeper::tls_address`].
    pub fn tls(mut self, files: TlsFiles) -> Self {
        self.tls = Some(files);
        self
    }

    /// Adds a SASL DIGEST-MD5 user. To reject unauthenticated clients, set `sessionRequireClientSASLAuth`.
    pub fn sasl(self, user: &str, password: &str) -> Self {
        let module = "org.apache.zookeeper.server.auth.DigestLoginModule";
        self.file("jaas.conf", format!("Server {{ {module} required user_{user}={password:?}; }};"))
            .jvm_flag("-Djava.security.auth.login.config=jaas.conf")
            .setting("authProvider.sasl", "org.apache.zookeeper.server.auth.SASLAuthenticationProvider")
    }

    pub fn file(mut self, name: &'static str, contents: String) -> Self {
        self.files.push((name, contents));
        self
    }

    fn with_tls_port(self, files: &TlsFiles, port: &Port) -> Result<Self> {
        let key_store = fs::read_to_string(&files.key)? + &fs::read_to_string(&files.certificate)?;
        let trusted = fs::read_to_string(files.client_ca.as_ref().unwrap_or(&files.certificate))?;
        Ok(self
            .file("keys.pem", key_store)
            .file("trusted.pem", trusted)
            .setting("secureClientPortAddress", port.address().ip())
            .setting("secureClientPort", port.number())
            .setting("serverCnxnFactory", "org.apache.zookeeper.server.NettyServerCnxnFactory")
            .setting("ssl.keyStore.location", "keys.pem")
            .setting("ssl.trustStore.location", "trusted.pem")
            .setting("ssl.hostnameVerification", false)
            .setting("ssl.clientAuth", if files.client_ca.is_some() { "need" } else { "none" }))
    }
}

/// A ZooKeeper server. It dereferences to [`Process`], to kill, pause and resume it.
#[derive(Debug)]
pub struct ZooKeeper {
    process: Process,
    port: Port,
    tls_port: Option<Port>,
}

impl ZooKeeper {
    /// A standalone server with [`ZooKeeperOptions::for_tests`].
    pub async fn start() -> Result<Self> {
        Self::start_with(ZooKeeperOptions::for_tests()).await
    }

    pub async fn start_with(options: ZooKeeperOptions) -> Result<Self> {
        let server = Self::spawn(options)?;
        server.wait_until_ready().await?;
        Ok(server)
    }

    /// Starts the server without waiting for readiness.
    pub fn spawn(mut options: ZooKeeperOptions) -> Result<Self> {
        let class_path = find_class_path()?;
        let port = Port::reserve()?;
        let mut tls_port = None;
        if let Some(files) = options.tls.take() {
            options = options.with_tls_port(&files, tls_port.insert(Port::reserve()?))?;
        }
        let options = options
            .setting("dataDir", "./data")
            .setting("dataLogDir", "./history")
            .setting("clientPortAddress", port.address().ip())
            .setting("clientPort", port.number())
            .setting("maxClientCnxns", 0)
            .setting("admin.enableServer", false)
            .setting("4lw.commands.whitelist", "*");

        let sandbox = Sandbox::new("zookeeper")?;
        fs::create_dir(sandbox.path().join("data"))?;
        for (name, contents) in &options.files {
            sandbox.write(name, contents)?;
        }
        let config = sandbox.write("zoo.cfg", options.settings.join("\n"))?;
        let mut java = Command::new("java");
        // Without the first flag, a killed JVM leaves a file in /tmp.
        java.args(["-XX:-UsePerfData", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"])
            .args(&options.jvm_flags)
            .args(["-cp", &class_path, "org.apache.zookeeper.server.quorum.QuorumPeerMain"])
            .arg(config)
            .current_dir(sandbox.path());
        Ok(Self { process: Process::spawn(sandbox, java, INSTALL_HINT)?, port, tls_port })
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    pub fn tls_address(&self) -> Option<SocketAddr> {
        self.tls_port.as_ref().map(Port::address)
    }

    /// Waits until the server accepts clients, which in an ensemble requires a quorum.
    pub async fn wait_until_ready(&self) -> Result<()> {
        self.wait_for_value(|| self.get_mode()).await.map(drop)
    }

    /// Kills the server if it is running, and restarts it on the same port with its znodes and sessions.
    pub async fn restart(&self) -> Result<()> {
        self.respawn()?;
        self.wait_until_ready().await
    }

    /// Restarts the server on the same port with no snapshot and no transaction log.
    pub async fn restart_empty(&self) -> Result<()> {
        self.delete_data()?;
        self.restart().await
    }

    pub fn delete_data(&self) -> Result<()> {
        self.clear_directory("history")?;
        Ok(self.clear_directory("data/version-2")?)
    }

    /// Returns `standalone`, `leader` or `follower`, or `None` if the server is not serving.
    pub async fn get_mode(&self) -> Option<String> {
        parse_report_field(&self.send_four_letter_command("srvr").await?, "Mode")
    }

    /// Sends a four-letter command such as `mntr`, `cons` or `wchp`. Returns `None` on an error or after 2 s.
    pub async fn send_four_letter_command(&self, command: &str) -> Option<String> {
        let exchange = async {
            let mut stream = TcpStream::connect(self.address()).await?;
            stream.write_all(command.as_bytes()).await?;
            let mut response = String::new();
            stream.read_to_string(&mut response).await.map(|_| response)
        };
        timeout(Duration::from_secs(2), exchange).await.ok()?.ok()
    }
}

impl Deref for ZooKeeper {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

fn find_class_path() -> Result<String> {
    // Java itself expands `*`. Releases keep their jars in `lib`, and Homebrew in the home itself.
    let list_jars = |home: &Path| format!("{0}/lib/*:{0}/*", home.display());
    let missing = |name| LaunchError::NotFound { name, install_hint: INSTALL_HINT };
    if let Some(home) = env::var_os("ZOOKEEPER_HOME").map(PathBuf::from) {
        let class_path = home.canonicalize().map(|home| list_jars(&home));
        return class_path.map_err(|_| missing(format!("ZOOKEEPER_HOME ({})", home.display())));
    }
    if Path::new(DEBIAN_JARS).join("zookeeper.jar").exists() {
        // The jar's manifest lists its dependencies, except a logger and some of those for TLS.
        let jars = ["zookeeper", "slf4j-simple", "netty-all", "netty-codec", "netty-resolver"];
        return Ok(jars.map(|jar| format!("{DEBIAN_JARS}/{jar}.jar")).join(":"));
    }
    let home = DEFAULT_HOMES.iter().map(Path::new).find(|home| home.exists());
    home.map(list_jars).ok_or_else(|| missing("ZooKeeper".into()))
}
