//! Determines why no server accepted a connection, since the client does not report the cause.

use std::{error::Error, sync::Arc, time::Duration};

use futures_util::future::join_all;
use rustls::pki_types::ServerName;
use tokio::{io::AsyncReadExt, net::TcpStream, time::timeout};
use tokio_rustls::TlsConnector;

use crate::config::{CredentialFile, HostPort, ZooKeeperConfig, load_tls_client_config};

const DIAGNOSIS_TIMEOUT: Duration = Duration::from_secs(1);
const NO_SESSION: &str = "it accepts connections but opened no session: it may have no quorum, be at its \
    connection limit, or expect TLS (--zk-tls-ca)";
const NO_TLS_SESSION: &str = "it opened no session: it may have no quorum, or be at its connection limit";

type Cause = Box<dyn Error + Send + Sync>;

/// Connects to each of the comma-separated `servers`, and describes each failure.
pub(super) async fn diagnose_servers(servers: &str, config: &ZooKeeperConfig) -> String {
    let causes = servers.split(',').map(async |server| {
        let cause = timeout(DIAGNOSIS_TIMEOUT, diagnose_server(server, config)).await;
        format!("{server}: {}", cause.unwrap_or_else(|_| "no response".into()))
    });
    join_all(causes).await.join("; ")
}

async fn diagnose_server(server: &str, config: &ZooKeeperConfig) -> String {
    match (TcpStream::connect(server).await, config.get_tls_ca_file()) {
        (Err(error), _) => error.to_string(),
        (Ok(_), None) => NO_SESSION.into(),
        (Ok(socket), Some(ca_file)) => match perform_tls_handshake(socket, server, ca_file, config).await {
            Ok(()) => NO_TLS_SESSION.into(),
            Err(cause) => format!("TLS failed ({cause}); check the port, --zk-tls-ca and --zk-tls-cert"),
        },
    }
}

async fn perform_tls_handshake(
    socket: TcpStream,
    server: &str,
    ca_file: CredentialFile<'_>,
    config: &ZooKeeperConfig,
) -> Result<(), Cause> {
    let tls_config = load_tls_client_config(ca_file, config.get_tls_identity_files())?;
    let name =
        ServerName::try_from(HostPort::parse(server, None).ok_or("the address is not HOST:PORT")?.host)?;
    let mut stream = TlsConnector::from(Arc::new(tls_config)).connect(name, socket).await?;
    // In TLS 1.3 the server rejects a client certificate only after the client's handshake has completed.
    timeout(DIAGNOSIS_TIMEOUT / 2, stream.read_u8()).await.ok().transpose()?;
    Ok(())
}
