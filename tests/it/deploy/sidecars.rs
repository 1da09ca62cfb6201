//! The real binary, with the arguments, environment, ports and probes of the pod and of the Compose file.

use std::time::{Duration, Instant};

use bytesize::ByteSize;
use lockusher::proto::InspectLockRequest;
use serde_json::{Value, json};
use tokio::net::TcpStream;

use super::{
    as_array, as_str,
    container::{Container, enter_network_namespace, forward_port, get_dockerfile_instruction},
    render_example, run_tool,
};
use crate::{
    servers::{Redis, RedisOptions, ZooKeeper},
    support::{Sidecar, http_get, to_duration, wait_for_value},
};

const POD_NAME: &str = "shop-5d8f7-x2x9k";
/// Like a pod's address, it reaches a listener on 0.0.0.0 and none on 127.0.0.1.
const POD_IP: &str = "127.0.0.2";
/// The `terminationGracePeriodSeconds` of a pod that sets none.
const DEFAULT_GRACE_PERIOD: Duration = Duration::from_secs(30);

fn get_string_entries(map: &Value) -> Vec<(&str, &str)> {
    map.as_object().unwrap().iter().map(|(name, value)| (name.as_str(), as_str(value))).collect()
}

async fn assert_probes_pass(container: &Value) {
    let probes = container.as_object().unwrap().iter().filter(|(key, _)| key.ends_with("Probe"));
    assert_eq!(probes.clone().count(), 2);
    for (name, probe) in probes {
        let address = format!("{POD_IP}:{}", probe["httpGet"]["port"]);
        assert_eq!(http_get(&address, as_str(&probe["httpGet"]["path"])).await.unwrap().0, 200, "{name}");
    }
}

async fn assert_sale_at_default_address(sidecar: &Sidecar) {
    assert_eq!(sidecar.address, "127.0.0.1:7600");
    sidecar
        .run_grpcurl("lockusher.v1.StockService/SetStock", r#"{"stock_id": "7", "quantity": 5}"#)
        .await
        .expect_success();
    let sale =
        sidecar.run_grpcurl("lockusher.v1.StockService/DecrStock", r#"{"stock_id": "7", "quantity": 1}"#);
    assert!(sale.await.expect_success().contains(r#""remaining": "4""#));
}

#[tokio::test]
async fn pod_sidecar_survives_outage_and_drains_within_default_grace_period() {
    if !enter_network_namespace().await {
        return;
    }
    let [config_map, deployment] = render_example().await;
    let pod = &deployment["spec"]["template"]["spec"];
    let spec = &pod["initContainers"][0];
    assert_eq!(spec["envFrom"], json!([{"configMapRef": {"name": config_map["metadata"]["name"]}}]));
    let security = &spec["securityContext"];
    assert_eq!(
        format!("{}:{}", security["runAsUser"], security["runAsGroup"]),
        get_dockerfile_instruction("USER")
    );
    let mut environment = get_string_entries(&config_map["data"]);
    let memory_limit: ByteSize = as_str(&spec["resources"]["limits"]["memory"]).parse().unwrap();
    let memory_limit_bytes = memory_limit.as_u64().to_string();
    environment.extend(as_array(&spec["env"]).iter().map(|variable| {
        let value = match &variable["valueFrom"] {
            source if source["fieldRef"]["fieldPath"] == "metadata.name" => POD_NAME,
            source if source["resourceFieldRef"]["resource"] == "limits.memory" => &memory_limit_bytes,
            _ => as_str(&variable["value"]),
        };
        (as_str(&variable["name"]), value)
    }));
    let container = Container::new().await;
    container.mount(&format!("{}/redis-password", as_str(&spec["volumeMounts"][0]["mountPath"])), "sesame\n");

    let sidecar =
        container.start(&as_array(&spec["args"]).iter().map(as_str).collect::<Vec<_>>(), &environment).await;
    assert_probes_pass(spec).await;
    assert_eq!(sidecar.get_metric("lockusher_memory_limit_bytes").await.to_string(), memory_limit_bytes);
    assert!(!sidecar.is_ready().await);
    assert!(
        TcpStream::connect((POD_IP, 7600)).await.is_err(),
        "the API port accepts connections on the pod IP"
    );

    let zookeeper = ZooKeeper::start().await.unwrap();
    let redis = Redis::start_with(RedisOptions::default().password("sesame")).await.unwrap();
    let start_forwarding =
        async || (forward_port(zookeeper.address(), 2181).await, forward_port(redis.address(), 6379).await);
    let forwarders = start_forwarding().await;
    sidecar.wait_until_ready().await;
    assert_sale_at_default_address(&sidecar).await;

    drop(forwarders);
    sidecar.wait_until_not_ready().await;
    assert_probes_pass(spec).await;
    let _forwarders = start_forwarding().await;
    sidecar.wait_until_ready().await;

    // The longest drain: a holder of the longest lease never releases it.
    let acquire_start = Instant::now();
    let lease = sidecar.acquire("door").await;
    let holder = wait_for_value("the holder to be published", async || {
        let lock = sidecar.locks().inspect_lock(InspectLockRequest { name: "door".into() }).await.unwrap();
        lock.into_inner().holders.pop()
    });
    assert_eq!(holder.await.owner, POD_NAME);
    let drain_start = Instant::now();
    sidecar.terminate();
    sidecar.wait_until_not_ready().await;
    assert_probes_pass(spec).await;
    assert!(sidecar.wait_for_exit().await.success());
    let drain_duration = drain_start.elapsed();
    assert!(acquire_start.elapsed() >= to_duration(lease.ttl) && drain_duration < DEFAULT_GRACE_PERIOD);
    // The app stops first, and may use all of the default grace period.
    let grace_period = Duration::from_secs(pod["terminationGracePeriodSeconds"].as_u64().unwrap());
    assert!(DEFAULT_GRACE_PERIOD + drain_duration < grace_period, "the drain took {drain_duration:?}");
}

#[tokio::test]
async fn compose_file_is_valid_and_sidecar_serves_on_app_loopback() {
    if !enter_network_namespace().await {
        return;
    }
    let model: Value =
        serde_json::from_str(&run_tool("docker-compose", &["config", "--format", "json"]).await).unwrap();
    let service = &model["services"]["lockusher"];
    assert_eq!(service["network_mode"], "service:app");
    assert_eq!(service["command"], Value::Null);

    let (zookeeper, redis) = tokio::try_join!(ZooKeeper::start(), Redis::start()).unwrap();
    let _forwarders =
        (forward_port(zookeeper.address(), 2181).await, forward_port(redis.address(), 6379).await);
    let container = Container::new().await;
    let args: Vec<&str> = serde_json::from_str(get_dockerfile_instruction("CMD")).unwrap();
    let sidecar = container.start(&args, &get_string_entries(&service["environment"])).await;
    let memory_limit_bytes = sidecar.get_metric("lockusher_memory_limit_bytes").await.to_string();
    assert_eq!(memory_limit_bytes, service["mem_limit"].to_string().trim_matches('"'));
    sidecar.wait_until_ready().await;
    assert_sale_at_default_address(&sidecar).await;
}
