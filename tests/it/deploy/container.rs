//! Emulates a container: the image's files as a read-only root, the image's user, and a network namespace.

use std::{env, fs, net::SocketAddr, path::PathBuf, thread};

use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::AbortOnDropHandle;

use super::run_tool;
use crate::{
    servers::Sandbox,
    support::{Sidecar, build_program_command},
};

const NAMESPACE_VARIABLE: &str = "IN_PRIVATE_NETWORK";

/// Reruns the calling test in a network namespace with only a loopback interface, so that it can bind fixed
/// ports and `0.0.0.0`. Returns true in that child process.
pub async fn enter_network_namespace() -> bool {
    if env::var_os(NAMESPACE_VARIABLE).is_some() {
        run_tool("ip", &["link", "set", "lo", "up"]).await;
        return true;
    }
    let mut child_test = build_program_command("unshare");
    child_test.args(["--map-root-user", "--net"]).arg(env::current_exe().unwrap());
    child_test.args(["--exact", thread::current().name().unwrap()]).env(NAMESPACE_VARIABLE, "1");
    let output = child_test.output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(stdout.contains("ok. 1 passed"), "this test needs user namespaces\n{stdout}{stderr}");
    false
}

/// Forwards `port` to `server`, like a Kubernetes Service. Dropping the handle causes an outage.
pub async fn forward_port(server: SocketAddr, port: u16) -> AbortOnDropHandle<()> {
    let listener = TcpListener::bind(("127.0.0.1", port)).await.unwrap();
    AbortOnDropHandle::new(tokio::spawn(async move {
        let mut connections = tokio::task::JoinSet::new();
        while let Ok((mut client, _)) = listener.accept().await {
            connections.spawn(async move {
                tokio::io::copy_bidirectional(&mut client, &mut TcpStream::connect(server).await?).await
            });
        }
    }))
}

/// Returns the arguments of the Dockerfile instruction `name`.
pub fn get_dockerfile_instruction(name: &str) -> &'static str {
    let dockerfile = include_str!("../../../deploy/Dockerfile");
    dockerfile.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim()
}

pub struct Container(Sandbox);

impl Container {
    /// The host names `zookeeper` and `redis` resolve to loopback.
    pub async fn new() -> Self {
        let container = Self(Sandbox::new("container").unwrap());
        run_tool("./stage-root", &[env!("CARGO_BIN_EXE_lockusher"), container.root().to_str().unwrap()])
            .await;
        container.mount("/etc/hosts", "127.0.0.1 localhost zookeeper redis\n");
        container
    }

    pub fn mount(&self, path: &str, contents: &str) {
        let path = self.root().join(path.trim_start_matches('/'));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    /// Runs the image's entry point with `args`, and with only the variables in `environment`.
    pub async fn start(&self, args: &[&str], environment: &[(&str, &str)]) -> Sidecar {
        let (user, group) = get_dockerfile_instruction("USER").split_once(':').unwrap();
        let mut engine = build_program_command("unshare");
        engine.args(["--mount", "sh", "-c", r#"mount --bind -o ro "$0" "$0" && exec env -i "$@""#]);
        engine.arg(self.root()).args(environment.iter().map(|(name, value)| format!("{name}={value}")));
        engine
            .args(["/usr/bin/unshare", "--map-user", user, "--map-group", group, "--root"])
            .arg(self.root());
        engine
            .args(serde_json::from_str::<Vec<String>>(get_dockerfile_instruction("ENTRYPOINT")).unwrap())
            .args(args);
        Sidecar::spawn(engine).await
    }

    fn root(&self) -> PathBuf {
        self.0.path().join("root")
    }
}
