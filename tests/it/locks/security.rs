//! TLS, credentials and ACLs for the ZooKeeper connection.

use std::fs;

use lockusher::proto::{DecrStockRequest, InspectLockRequest, ListLocksRequest};
use zookeeper_client::Error;

use super::client::*;
use crate::{
    servers::{Sandbox, ZooKeeperOptions},
    support::{Certificates, Reason, Sidecar, SidecarBuilder, TestEnvironment, assert_error, wait_until},
};

const PASSWORD: &str = "correct-horse";
const WRONG_PASSWORD: &str = "battery-staple";

fn with_password(builder: SidecarBuilder, directory: &Sandbox, password: &str) -> SidecarBuilder {
    let file = directory.write(&format!("user-{}", password.len()), format!("shop:{password}\n")).unwrap();
    builder.flag("--zk-credentials-file", file.display())
}

fn with_tls(environment: &TestEnvironment, trusted: &Certificates) -> SidecarBuilder {
    configure_long_session(environment)
        .flag("--zk", environment.zookeeper.tls_address().unwrap())
        .flag("--zk-tls-ca", trusted.ca.display())
}

fn with_client_certificate(builder: SidecarBuilder, identity: &Certificates) -> SidecarBuilder {
    builder
        .flag("--zk-tls-cert", identity.client_cert.display())
        .flag("--zk-tls-key", identity.client_key.display())
}

/// Asserts that the sidecar runs but is not ready, and that its log contains `cause` and no secret.
async fn assert_rejected(builder: SidecarBuilder, reason: Reason, cause: &str) -> Sidecar {
    let sidecar = builder.spawn().await;
    sidecar.wait_for_log(cause).await;
    assert!(!sidecar.is_ready().await);
    let inspection = sidecar.locks().inspect_lock(InspectLockRequest { name: "unused".into() }).await;
    let errors = [
        assert_error(sidecar.try_acquire("door").await, reason),
        assert_error(sidecar.locks().list_locks(ListLocksRequest::default()).await, reason),
        assert_error(inspection, reason),
    ];
    let output = format!("{}{errors:?}", sidecar.log());
    assert!(
        [PASSWORD, WRONG_PASSWORD, "PRIVATE KEY"].iter().all(|secret| !output.contains(secret)),
        "{output}"
    );
    sidecar
}

/// Asserts that two sidecars share a lock, and that an anonymous client can't access their znodes.
async fn assert_locks_are_private(environment: &TestEnvironment, builder: SidecarBuilder) {
    let [a, b] = start_sidecars(builder).await;
    let lease = a.acquire("door").await;
    assert_error(b.try_acquire("door").await, Reason::LockBusy);
    let holder = b.wait_for_published_holder("door").await;
    assert_eq!(holder.fencing_token, lease.fencing_token);

    let (anonymous, znode) =
        (environment.get_zookeeper_client().await, format!("{}/{}", environment.path("door"), holder.znode));
    assert_eq!(anonymous.list_children(&environment.root).await, Err(Error::NoAuth));
    assert_eq!(anonymous.delete(&znode, None).await, Err(Error::NoAuth));
    assert_eq!(anonymous.set_data(&znode, b"", None).await, Err(Error::NoAuth));
    a.release(&lease).await;
    b.try_acquire("door").await.unwrap();
}

#[tokio::test]
async fn digest_credentials_make_the_root_private() {
    let (environment, directory) = (TestEnvironment::new().await, Sandbox::new("credentials").unwrap());
    assert_locks_are_private(
        &environment,
        with_password(configure_long_session(&environment), &directory, PASSWORD),
    )
    .await;
    assert_rejected(
        with_password(configure_short_session(&environment), &directory, WRONG_PASSWORD),
        Reason::ZookeeperDenied,
        "--zk-credentials-file",
    )
    .await;
    assert_rejected(configure_short_session(&environment), Reason::ZookeeperDenied, "--zk-credentials-file")
        .await;
}

#[tokio::test]
async fn credentials_survive_reconnect_and_mapped_path_stays_public() {
    let (environment, directory) = (TestEnvironment::new().await, Sandbox::new("credentials").unwrap());
    let mapped_path = format!("{}-theirs/lock", environment.root);
    let builder = with_password(configure_long_session(&environment), &directory, PASSWORD)
        .flag("--lock-path", format!("gate={mapped_path}"));
    let (sidecar, proxy) = start_with_proxy(&environment, builder).await;
    proxy.close_connections();
    sidecar.acquire_grant(build_multi_lock(&["door", "gate"])).await;
    assert_eq!(environment.get_zookeeper_client().await.list_children(&mapped_path).await.unwrap().len(), 1);
    assert_eq!(sidecar.get_session_count().await, 1.0);
}

#[tokio::test]
async fn sasl_credentials_make_the_root_private_and_wrong_ones_are_named() {
    let environment =
        TestEnvironment::with_dedicated_zookeeper(ZooKeeperOptions::for_tests().sasl("shop", PASSWORD)).await;
    let directory = Sandbox::new("credentials").unwrap();
    let builder = configure_long_session(&environment).flag("--zk-auth", "SASL");
    assert_locks_are_private(&environment, with_password(builder.clone(), &directory, PASSWORD)).await;
    assert_rejected(with_password(builder, &directory, WRONG_PASSWORD), Reason::ZookeeperDenied, "--zk-auth")
        .await;
}

#[tokio::test]
async fn a_corrected_password_takes_effect_without_a_restart() {
    let (environment, directory) = (TestEnvironment::new().await, Sandbox::new("credentials").unwrap());
    with_password(configure_short_session(&environment), &directory, PASSWORD).start().await;
    let file = directory.write("rotated", format!("shop:{WRONG_PASSWORD}")).unwrap();
    let sidecar =
        configure_short_session(&environment).flag("--zk-credentials-file", file.display()).spawn().await;
    sidecar.wait_for_log("--zk-credentials-file").await;
    fs::write(file, format!("shop:{PASSWORD}")).unwrap();
    sidecar.wait_until_ready().await;
    sidecar.acquire("door").await;
}

#[tokio::test]
async fn wrong_credentials_reject_waiters_and_sales_before_their_timeout() {
    let (environment, directory) =
        (TestEnvironment::with_redis().await, Sandbox::new("credentials").unwrap());
    with_password(configure_long_session(&environment), &directory, PASSWORD).start().await;
    let builder = with_password(configure_long_session(&environment), &directory, WRONG_PASSWORD);
    let sidecar = assert_rejected(builder, Reason::ZookeeperDenied, "--zk-credentials-file").await;
    assert_error(
        sidecar.spawn_acquire(build_exclusive("door")).wait_for_result().await,
        Reason::ZookeeperDenied,
    );
    let sale = DecrStockRequest { stock_id: "item".into(), quantity: 1, ..Default::default() };
    assert_error(sidecar.stock().decr_stock(sale).await, Reason::ZookeeperDenied);
}

#[tokio::test]
async fn byte_order_mark_in_credentials_file_does_not_change_the_identity() {
    let (environment, directory) = (TestEnvironment::new().await, Sandbox::new("credentials").unwrap());
    let holder = with_password(configure_long_session(&environment), &directory, PASSWORD).start().await;
    holder.acquire("door").await;
    let file = directory.write("with-bom", format!("\u{feff}shop:{PASSWORD}\r\n")).unwrap();
    let sidecar =
        configure_long_session(&environment).flag("--zk-credentials-file", file.display()).start().await;
    assert_error(sidecar.try_acquire("door").await, Reason::LockBusy);
}

#[tokio::test]
async fn tls_accepts_only_a_server_signed_by_the_ca() {
    let (trusted, untrusted) = (Certificates::new(), Certificates::new());
    let environment = TestEnvironment::with_dedicated_zookeeper(
        ZooKeeperOptions::for_tests().tls(trusted.get_server_tls_files()),
    )
    .await;
    let sidecar = with_tls(&environment, &trusted).start().await;
    sidecar.acquire("door").await;
    assert_eq!(sidecar.inspect_lock("door").await.holders.len(), 1);
    assert_rejected(
        with_tls(&environment, &untrusted),
        Reason::ZookeeperUnavailable,
        "invalid peer certificate",
    )
    .await;
    assert_rejected(
        with_tls(&environment, &trusted).without("--zk-tls-ca"),
        Reason::ZookeeperUnavailable,
        "--zk-tls-ca",
    )
    .await;
}

#[tokio::test]
async fn mutual_tls_reloads_rotated_certificate_without_losing_a_lease() {
    let (old, new) = (Certificates::new(), Certificates::new());
    let environment = TestEnvironment::with_dedicated_zookeeper(
        ZooKeeperOptions::for_tests().tls(old.get_mutual_tls_files()),
    )
    .await;
    assert_rejected(with_tls(&environment, &old), Reason::ZookeeperUnavailable, "--zk-tls-cert").await;
    assert_rejected(
        with_client_certificate(with_tls(&environment, &old), &new),
        Reason::ZookeeperUnavailable,
        "--zk-tls-cert",
    )
    .await;
    let sidecar = with_client_certificate(with_tls(&environment, &old), &old).start().await;
    let lease = sidecar.acquire("door").await;

    // After its restart, the server accepts only the new certificate.
    fs::copy(&new.client_cert, &old.client_cert).unwrap();
    fs::copy(&new.client_key, &old.client_key).unwrap();
    fs::copy(&new.ca, environment.zookeeper.directory().join("trusted.pem")).unwrap();
    environment.zookeeper.restart().await.unwrap();
    wait_until("a grant", async || sidecar.try_acquire("gate").await.is_ok()).await;
    sidecar.renew_lease(&lease).await.unwrap();
    assert_eq!(sidecar.get_session_count().await, 1.0);
}

#[tokio::test]
async fn invalid_secret_files_fail_startup_without_leaking_contents() {
    let (environment, directory) = (TestEnvironment::new().await, Sandbox::new("credentials").unwrap());
    let malformed = directory.write("garbled", PASSWORD).unwrap();
    for (flag, file, cause) in [
        ("--zk-credentials-file", &malformed, "USER:PASSWORD"),
        ("--zk-credentials-file", &directory.path().join("missing"), "can't read"),
        ("--zk-tls-ca", &malformed, "PEM"),
    ] {
        let message = environment.sidecar_builder().flag(flag, file.display()).run_until_failure().await;
        assert!(message.contains(cause) && !message.contains(PASSWORD), "{message}");
    }
}
