use lockusher::proto::POOL;
use tonic::Code;
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus::*, health_client::HealthClient,
};

use crate::support::*;

fn build_health_request(name: &str) -> HealthCheckRequest {
    HealthCheckRequest { service: name.into() }
}

#[tokio::test]
async fn health_tracks_each_service_and_liveness_stays_ok() {
    let environment = TestEnvironment::with_redis().await;
    let proxy = environment.zookeeper_proxy().await;
    proxy.reject_connections();
    let sidecar = environment.sidecar_builder().flag("--zk", proxy.address()).spawn().await;
    let mut health = HealthClient::new(sidecar.channel.clone());
    let mut locks =
        health.watch(build_health_request("lockusher.v1.LockService")).await.unwrap().into_inner();
    let mut stock =
        health.watch(build_health_request("lockusher.v1.StockService")).await.unwrap().into_inner();
    let next = async |stream: &mut tonic::Streaming<tonic_health::pb::HealthCheckResponse>| {
        with_timeout("a change of health", stream.message()).await.unwrap().unwrap().status()
    };
    assert_eq!((next(&mut locks).await, next(&mut stock).await), (NotServing, NotServing));
    wait_until("/readyz to name the unreachable server", async || {
        let (status, text) = sidecar.get_admin_page("/readyz").await;
        status == 503
            && text.starts_with("ZooKeeper is not ready: ")
            && text.contains(&proxy.address().to_string())
    })
    .await;
    assert_eq!(sidecar.get_admin_page("/healthz").await.0, 200);

    proxy.heal();
    assert_eq!((next(&mut locks).await, next(&mut stock).await), (Serving, Serving));
    sidecar.wait_until_ready().await;

    environment.redis().kill();
    assert_eq!(next(&mut stock).await, NotServing);
    wait_until("/readyz to name the cause", async || {
        let (status, text) = sidecar.get_admin_page("/readyz").await;
        status == 503 && text.starts_with("Redis is not ready: can't connect to Redis")
    })
    .await;
    let mut check =
        async |name| health.check(build_health_request(name)).await.map(|reply| reply.into_inner().status());
    assert_eq!(check("lockusher.v1.LockService").await.unwrap(), Serving);
    assert_eq!(check("").await.unwrap(), NotServing);
    assert_eq!(check("nonsense").await.unwrap_err().code(), Code::NotFound);
}

#[tokio::test]
async fn grpcurl_calls_every_rpc_and_prints_errors_through_reflection() {
    let environment = TestEnvironment::with_redis().await;
    let sidecar = environment.start_sidecar().await;
    let services = run_grpcurl(["-plaintext", &sidecar.address, "list"]).await.expect_success();
    assert!(services.contains("grpc.health.v1.Health"), "{services}");
    for service in POOL.services() {
        for method in service.methods() {
            let result = sidecar.run_grpcurl(method.full_name(), "{}").await;
            let accepts_empty_request =
                method.name().starts_with("List") || method.name() == "AcceptRollback";
            let output = result.stdout + &result.stderr;
            assert!(
                (accepts_empty_request && result.status.success())
                    || output.contains(r#""reason": "INVALID_ARGUMENT""#),
                "{}: {output}",
                method.name()
            );
        }
    }
}

#[tokio::test]
async fn reflection_v1_and_v1alpha_list_services() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.start_sidecar().await;
    macro_rules! lists_services {
        ($version:ident) => {{
            use tonic_reflection::pb::$version::{
                server_reflection_client::*, server_reflection_request::*, *,
            };
            let list = Some(MessageRequest::ListServices(String::new()));
            let requests = futures_util::stream::iter([ServerReflectionRequest {
                message_request: list,
                host: "".into(),
            }]);
            let mut client = ServerReflectionClient::new(sidecar.channel.clone());
            let response =
                client.server_reflection_info(requests).await.unwrap().into_inner().message().await;
            assert!(format!("{response:?}").contains("lockusher.v1.LockService"), "{response:?}");
        }};
    }
    lists_services!(v1);
    lists_services!(v1alpha);
}
