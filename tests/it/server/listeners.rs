use super::{ACQUIRE, run_curl};
use crate::{servers::Sandbox, support::*};

#[tokio::test]
async fn unix_socket_is_served_and_replaced_only_when_stale() {
    let (environment, directory) = (TestEnvironment::new().await, Sandbox::new("socket").unwrap());
    let socket = directory.path().join("lockusher.sock");
    let serve = environment.sidecar_builder().flag("--listen", format!("unix:{}", socket.display()));
    let first = serve.start().await;
    assert!(serve.run_until_failure().await.contains("--listen"));
    let url = format!("http://any-name{ACQUIRE}");
    let body = r#"{"name": "door"}"#;
    assert_eq!(run_curl(&["--unix-socket", socket.to_str().unwrap(), "--json", body, &url]).await.0, 200);
    assert_error(first.try_acquire("door").await, Reason::LockBusy);

    first.kill();
    let second = serve.start().await;
    second.release(&second.acquire("gate").await).await;
    second.terminate();
    second.wait_for_exit().await;
    assert!(!socket.exists());

    std::fs::write(&socket, "notes").unwrap();
    serve.run_until_failure().await;
    assert_eq!(std::fs::read_to_string(&socket).unwrap(), "notes");
}

#[tokio::test]
async fn non_loopback_listener_requires_authentication() {
    let (environment, certificates) = (TestEnvironment::new().await, Certificates::new());
    let only_tls = environment
        .sidecar_builder()
        .flag("--tls-cert", certificates.server_cert.display())
        .flag("--tls-key", certificates.server_key.display());
    for (serve, address) in [
        (environment.sidecar_builder(), "0.0.0.0:0"),
        (environment.sidecar_builder(), ":0"),
        (only_tls, "[::]:0"),
    ] {
        let error = serve.flag("--listen", address).run_until_failure().await;
        assert!(error.contains("--token-file") && error.contains("--tls-client-ca"), "{error}");
    }
}

#[tokio::test]
async fn bind_error_names_address_and_flag() {
    let environment = TestEnvironment::new().await;
    let first = environment.start_sidecar().await;
    let error =
        environment.sidecar_builder().flag("--admin-listen", &first.admin_address).run_until_failure().await;
    assert!(error.contains(&first.admin_address) && error.contains("--admin-listen"), "{error}");
}
