//! Valid and invalid passwords and TLS settings for the Redis connection.

use super::fixture::*;
use crate::{
    servers::{Port, Redis, RedisOptions, RedisSentinel, Sandbox},
    support::{Certificates, SidecarBuilder, TestEnvironment, wait_until},
};

const PASSWORD: &str = "p@ss:w/ord#1";

async fn assert_sale_succeeds(builder: SidecarBuilder, remaining: i64) {
    let sidecar = builder.start().await;
    assert_eq!(UnitBuyer::new(&sidecar).sell_unit(NO_ID).await.unwrap().remaining(), remaining);
}

/// Asserts that the sidecar is not ready and reports `cause`. Returns the error, `/readyz` body and log.
async fn assert_connection_rejected(builder: SidecarBuilder, cause: &str) -> String {
    let sidecar = builder.spawn().await;
    let error = UnitBuyer::new(&sidecar).wait_for_error(NO_ID, cause).await;
    sidecar.wait_for_log(cause).await;
    let (status, page) = sidecar.get_admin_page("/readyz").await;
    assert_eq!(status, 503);
    error.message + &page + &sidecar.log()
}

fn configure_tls(environment: &TestEnvironment, trusted: &Certificates) -> SidecarBuilder {
    let url = format!("rediss://localhost:{}", environment.redis().tls_address().unwrap().port());
    environment.sidecar_builder().flag("--redis", url).flag("--redis-tls-ca", trusted.ca.display())
}

#[tokio::test]
async fn a_password_or_a_user_in_the_url_is_accepted() {
    let options =
        RedisOptions::default().password(PASSWORD).setting("user", "shop on >till ~* &* +@all -config");
    let environment = start_with_stock(10, options).await;
    assert_sale_succeeds(environment.sidecar_builder(), 9).await;
    assert_sale_succeeds(
        environment
            .sidecar_builder()
            .flag("--redis", format!("redis://shop:till@{}", environment.redis().address())),
        8,
    )
    .await;
}

#[tokio::test]
async fn wrong_or_missing_password_is_reported_without_leaking_it() {
    let environment = start_with_stock(10, RedisOptions::default().password(PASSWORD)).await;
    let address = environment.redis().address();
    let wrong = environment.sidecar_builder().flag("--redis", format!("redis://:hunter2@{address}"));
    let output = assert_connection_rejected(wrong, "password").await;
    assert!(!output.contains("hunter2"), "{output}");
    assert_connection_rejected(
        environment.sidecar_builder().flag("--redis", format!("redis://{address}")),
        "NOAUTH",
    )
    .await;
    assert_eq!(get_counter(environment.redis()).await, 10);
}

#[tokio::test]
async fn a_rotated_password_file_takes_effect_without_a_restart() {
    let environment =
        start_with_stock(10, RedisOptions::default().setting("user", "shop on >first ~* &* +@all")).await;
    let secrets = Sandbox::new("secrets").unwrap();
    let file = secrets.write("password", "first\n").unwrap();
    let builder = environment
        .sidecar_builder()
        .flag("--redis", format!("redis://shop:@{}", environment.redis().address()));
    let sidecar = builder.flag("--redis-password-file", file.display()).start().await;
    let client = UnitBuyer::new(&sidecar);
    client.sell_with_retry("order-1").await;

    environment.redis().query::<()>(&["ACL", "SETUSER", "shop", "resetpass", ">second"]).await.unwrap();
    environment.redis().query::<()>(&["CLIENT", "KILL", "USER", "shop"]).await.unwrap();
    client.wait_for_error("order-2", "password").await;
    secrets.write("password", "second\n").unwrap();
    assert_eq!(client.sell_with_retry("order-2").await.remaining(), 8);
}

#[tokio::test]
async fn sentinels_may_have_a_password_of_their_own() {
    let group = RedisSentinel::start(1, RedisOptions::default().password(PASSWORD)).await.unwrap();
    set_counter(&group.servers[0], 10).await;
    for sentinel in &group.sentinels {
        sentinel.query::<()>(&["ACL", "SETUSER", "default", "resetpass", ">watch"]).await.unwrap();
    }
    let secrets = Sandbox::new("secrets").unwrap();
    let builder = TestEnvironment::new().await.sidecar_builder().flag("--redis", group.url());
    let with_sentinel_password = |password| {
        let file = secrets.write("password", password).unwrap();
        builder.clone().flag("--redis-sentinel-password-file", file.display())
    };
    assert_connection_rejected(with_sentinel_password("wrong"), "password").await;
    assert_sale_succeeds(with_sentinel_password("watch"), 9).await;
}

#[tokio::test]
async fn tls_trusts_only_the_given_ca() {
    let (trusted, untrusted) = (Certificates::new(), Certificates::new());
    let environment = start_with_stock(10, RedisOptions::default().tls(trusted.get_server_tls_files())).await;
    assert_connection_rejected(configure_tls(&environment, &untrusted), "certificate").await;
    assert_sale_succeeds(configure_tls(&environment, &trusted), 9).await;
}

#[tokio::test]
async fn mutual_tls_needs_a_client_certificate_that_redis_trusts() {
    let (trusted, untrusted) = (Certificates::new(), Certificates::new());
    let environment = start_with_stock(10, RedisOptions::default().tls(trusted.get_mutual_tls_files())).await;
    let with_client_certificate = |client: &Certificates| {
        configure_tls(&environment, &trusted)
            .flag("--redis-tls-cert", client.client_cert.display())
            .flag("--redis-tls-key", client.client_key.display())
    };
    assert_connection_rejected(configure_tls(&environment, &trusted), "Redis").await;
    assert_connection_rejected(with_client_certificate(&untrusted), "Redis").await;
    assert_sale_succeeds(with_client_certificate(&trusted), 9).await;
}

#[tokio::test]
async fn password_file_with_a_byte_order_mark_is_accepted() {
    let environment = start_with_stock(10, RedisOptions::default().password(PASSWORD)).await;
    let secrets = Sandbox::new("secrets").unwrap();
    let file = secrets.write("password", format!("\u{feff}{PASSWORD}\r\n")).unwrap();
    let builder =
        environment.sidecar_builder().flag("--redis", format!("redis://{}", environment.redis().address()));
    assert_sale_succeeds(builder.flag("--redis-password-file", file.display()), 9).await;
}

#[tokio::test]
async fn cluster_over_tls_is_reached_by_its_announced_hostnames() {
    let (certificates, bus_port) = (Certificates::new(), Port::reserve().unwrap());
    let options = RedisOptions::default()
        .tls(certificates.get_server_tls_files())
        .setting("tls-ca-cert-file", certificates.ca.display())
        .setting("tls-cluster", "yes")
        .setting("cluster-enabled", "yes")
        .setting("cluster-port", bus_port.number())
        // The certificate names the hostname, but not this address.
        .setting("cluster-announce-ip", "127.0.0.2")
        .setting("cluster-announce-hostname", "localhost");
    let redis = Redis::start_with(options).await.unwrap();
    redis.query::<()>(&["CLUSTER", "ADDSLOTSRANGE", "0", "16383"]).await.unwrap();
    wait_until("the cluster to form", async || redis.query::<()>(&["SET", KEY, "10"]).await.is_ok()).await;
    let url = format!("rediss+cluster://localhost:{}", redis.tls_address().unwrap().port());
    let builder =
        TestEnvironment::new().await.sidecar_builder().flag("--redis", url).flag("--redis-replicas", 0);
    assert_sale_succeeds(builder.flag("--redis-tls-ca", certificates.ca.display()), 9).await;
}
