use std::{fs, path::Path};

use lockusher::{
    client::Connector,
    proto::{AcquireRequest, ReleaseRequest, lock_service_client::LockServiceClient},
};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use super::{ACQUIRE, run_curl};
use crate::{servers::Sandbox, support::*};

fn build_connector(sidecar: &Sidecar) -> Connector {
    Connector::new(sidecar.address.parse().unwrap())
}

/// Whether a call on a new connection is accepted.
async fn is_accepted(connector: &Connector) -> bool {
    let Ok(connection) = connector.connect().await else { return false };
    LockServiceClient::new(connection).release(ReleaseRequest { lease_id: "none".into() }).await.is_ok()
}

#[tokio::test]
async fn only_tokens_in_file_are_accepted_and_file_can_be_rotated() {
    let (environment, directory) = (TestEnvironment::new().await, Sandbox::new("tokens").unwrap());
    let file = directory.write("tokens", " old-secret \n").unwrap();
    let sidecar = environment
        .sidecar_builder()
        .flag("--token-file", file.display())
        .env("RUST_LOG", "trace")
        .start()
        .await;
    let build_token_connector = |token: &str| Connector {
        token_file: directory.write(token, token).ok(),
        ..build_connector(&sidecar)
    };

    assert_error(sidecar.try_acquire("door").await, Reason::Unauthenticated).assert_mentions("Bearer");
    for wrong in ["new-secret", "old-secre", "old-secrets"] {
        assert!(!is_accepted(&build_token_connector(wrong)).await, "{wrong}");
    }
    run_grpcurl(["-plaintext", &sidecar.address, "list"]).await.expect_failure();
    HealthClient::new(sidecar.channel.clone()).check(HealthCheckRequest::default()).await.unwrap();
    let url = format!("{}{ACQUIRE}", sidecar.address);
    assert_eq!(run_curl(&["--json", r#"{"name": "door"}"#, &url]).await.0, 401);
    let bearer = "Authorization: bearer old-secret";
    let (status, granted) = run_curl(&["--json", r#"{"name": "door"}"#, "-H", bearer, &url]).await;
    assert_eq!(status, 200);

    fs::write(&file, "").unwrap();
    sidecar.wait_for_log("keeping the last valid credentials").await;
    assert!(
        is_accepted(&build_token_connector("old-secret")).await
            && !is_accepted(&build_connector(&sidecar)).await
    );
    fs::write(&file, "old-secret\nnew-secret\n").unwrap();
    wait_until("the new token", async || is_accepted(&build_token_connector("new-secret")).await).await;
    assert!(is_accepted(&build_token_connector("old-secret")).await);
    fs::write(&file, "new-secret").unwrap();
    wait_until("the old token to be rejected", async || {
        !is_accepted(&build_token_connector("old-secret")).await
    })
    .await;

    let log = sidecar.log();
    assert!(
        !log.contains("-secret") && !log.contains(granted["lease"]["leaseId"].as_str().unwrap()),
        "{log}"
    );
}

#[tokio::test]
async fn mutual_tls_accepts_only_ca_signed_clients_and_rotation_keeps_leases() {
    let environment = TestEnvironment::new().await;
    let (served, next) = (Certificates::new(), Certificates::new());
    let sidecar = environment
        .sidecar_builder()
        .flag("--session-timeout", "20m")
        .flag("--tls-cert", served.server_cert.display())
        .flag("--tls-key", served.server_key.display())
        .flag("--tls-client-ca", served.ca.display())
        .start()
        .await;
    let build_tls_connector = |ca: &Path, identity: Option<&Certificates>| Connector {
        tls_ca: Some(ca.into()),
        client_cert: identity.map(|identity| identity.client_cert.clone()),
        client_key: identity.map(|identity| identity.client_key.clone()),
        ..build_connector(&sidecar)
    };
    assert!(!is_accepted(&build_connector(&sidecar)).await, "without TLS");
    assert!(!is_accepted(&build_tls_connector(&served.ca, None)).await, "without a certificate");
    assert!(
        !is_accepted(&build_tls_connector(&served.ca, Some(&next))).await,
        "with another CA's certificate"
    );
    let mut old_client =
        LockServiceClient::new(build_tls_connector(&served.ca, Some(&served)).connect().await.unwrap());
    let granted =
        old_client.acquire(AcquireRequest { name: "door".into(), ..Default::default() }).await.unwrap();

    fs::copy(&next.server_cert, &served.server_cert).unwrap();
    sidecar.wait_for_log("keeping the last valid credentials").await;
    assert!(
        is_accepted(&build_tls_connector(&served.ca, Some(&served))).await,
        "a key that does not match yet is ignored"
    );
    fs::copy(&next.server_key, &served.server_key).unwrap();
    fs::copy(&next.ca, &served.ca).unwrap();
    wait_until("the new certificates", async || {
        is_accepted(&build_tls_connector(&next.ca, Some(&next))).await
    })
    .await;
    assert!(
        !is_accepted(&build_tls_connector(&next.ca, Some(&served))).await,
        "with a certificate from the replaced CA"
    );
    let lease_id = granted.into_inner().lease.unwrap().lease_id;
    assert!(old_client.release(ReleaseRequest { lease_id }).await.unwrap().into_inner().released());
}

#[tokio::test]
async fn json_works_over_tls_with_http1_and_http2() {
    let (environment, files) = (TestEnvironment::new().await, Certificates::new());
    let serve = environment.sidecar_builder().flag("--tls-cert", files.server_cert.display());
    let sidecar = serve.flag("--tls-key", files.server_key.display()).start().await;
    let (url, ca) = (format!("https://{}{ACQUIRE}", sidecar.address), files.ca.to_str().unwrap());
    for version in ["--http1.1", "--http2"] {
        let body = format!(r#"{{"name": "{version}"}}"#);
        assert_eq!(run_curl(&[version, "--cacert", ca, "--json", &body, &url]).await.0, 200);
    }
}

#[tokio::test]
async fn invalid_credential_file_fails_startup_without_quoting_content() {
    let (environment, files, directory) =
        (TestEnvironment::new().await, Certificates::new(), Sandbox::new("files").unwrap());
    let (empty, invalid) =
        (directory.write("empty", "\n").unwrap(), directory.write("invalid", "hunter2").unwrap());
    let tls = environment.sidecar_builder().flag("--tls-cert", files.server_cert.display());
    let tls = tls.flag("--tls-key", files.server_key.display());
    for (flag, path) in [
        ("--token-file", &empty),
        ("--token-file", &directory.path().join("missing")),
        ("--tls-cert", &invalid),
        ("--tls-key", &invalid),
        ("--tls-key", &files.client_key),
        ("--tls-client-ca", &empty),
    ] {
        let error = tls.clone().flag(flag, path.display()).run_until_failure().await;
        assert!(error.contains(flag) && !error.contains("hunter2"), "{error}");
    }
}

#[tokio::test]
async fn byte_order_mark_in_token_file_is_ignored_by_server_and_client() {
    let (environment, directory) = (TestEnvironment::new().await, Sandbox::new("tokens").unwrap());
    let with_bom = directory.write("with-bom", "\u{feff}secret\r\n").unwrap();
    let without_bom = directory.write("without-bom", "secret").unwrap();
    let sidecar = environment.sidecar_builder().flag("--token-file", with_bom.display()).start().await;
    assert!(!is_accepted(&build_connector(&sidecar)).await);
    for path in [without_bom, with_bom] {
        let connector = Connector { token_file: Some(path), ..build_connector(&sidecar) };
        assert!(is_accepted(&connector).await, "{connector:?}");
    }
}
