use std::time::{Duration, Instant};

use futures_util::future::join_all;
use lockusher::proto::AcquireRequest;
use tokio::task::JoinSet;
use tonic::transport::{Channel, Endpoint};

use super::start_hold;
use crate::{
    servers::{Direction, Fault, Proxy},
    support::*,
};

async fn connect_through_proxy(sidecar: &Sidecar) -> (Proxy, Channel) {
    let proxy = Proxy::start(sidecar.address.parse().unwrap()).await.unwrap();
    let endpoint = Endpoint::from_shared(format!("http://{}", proxy.address())).unwrap();
    (proxy, endpoint.connect().await.unwrap())
}

/// Its lease ttl far exceeds the test timeout, so a grant proves a release and not an expiry.
async fn start_sidecar_with_long_leases(environment: &TestEnvironment) -> Sidecar {
    environment.sidecar_builder().flag("--session-timeout", "20m").start().await
}

async fn wait_for_waiter_count(sidecar: &Sidecar, count: usize) {
    wait_until("the waiters", async || sidecar.get_metric("lockusher_waiters").await == count as f64).await;
}

#[tokio::test]
async fn cancel_or_closed_connection_releases_hold_immediately() {
    let environment = TestEnvironment::new().await;
    let sidecar = start_sidecar_with_long_leases(&environment).await;
    let (proxy, channel) = connect_through_proxy(&sidecar).await;
    let (mut door, mut gate) = (start_hold(channel.clone(), "door").await, start_hold(channel, "gate").await);
    door.message().await.unwrap();
    gate.message().await.unwrap();
    drop(door);
    sidecar.acquire("door").await;
    assert_error(sidecar.try_acquire("gate").await, Reason::LockBusy);
    proxy.close_connections();
    sidecar.acquire("gate").await;
}

#[tokio::test]
async fn silent_client_keeps_lock_until_last_ttl_expires() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.sidecar_builder().flag("--session-timeout", "6s").start().await;
    let (proxy, channel) = connect_through_proxy(&sidecar).await;
    let sent = Instant::now();
    let mut stream = start_hold(channel, "door").await;
    stream.message().await.unwrap();
    // The proxy withholds the client's ping acknowledgements, and still delivers each renewal.
    proxy.inject(Fault::Hold(Direction::Requests));
    let last_expiry = async {
        let mut valid_until = sent;
        while let Ok(Some(message)) = stream.message().await {
            let lease = message.lease.unwrap();
            valid_until = sent + to_duration(lease.elapsed) + to_duration(lease.ttl);
        }
        valid_until
    };
    let next_grant = async {
        sidecar.acquire("door").await;
        Instant::now()
    };
    let (valid_until, granted) = tokio::join!(last_expiry, next_grant);
    assert!(valid_until > sent && granted >= valid_until, "granted {:?} early", valid_until - granted);
}

#[tokio::test]
async fn hold_survives_thousands_of_cancelled_waiters_on_its_connection() {
    const WAITERS: usize = 3000;
    let environment = TestEnvironment::new().await;
    let sidecar = start_sidecar_with_long_leases(&environment).await;
    let mut held = start_hold(sidecar.channel.clone(), "door").await;
    held.message().await.unwrap();
    let other = sidecar.acquire("gate").await;

    let request = AcquireRequest { name: "door".into(), wait: seconds(3600), ..Default::default() };
    let waiters = join_all((0..WAITERS).map(|_| sidecar.acquire_with(request.clone())));
    tokio::select! {
        responses = waiters => panic!("they did not wait: {:?}", responses[0]),
        () = async {
            wait_for_waiter_count(&sidecar, WAITERS).await;
            assert!(sidecar.release(&other).await, "a release does not queue behind waiters");
        } => {}
    }
    wait_for_waiter_count(&sidecar, 0).await;
    assert_error(sidecar.try_acquire("door").await, Reason::LockBusy);
}

#[tokio::test]
async fn hold_survives_request_backlog_on_its_connection_during_pause() {
    let environment = TestEnvironment::new().await;
    let sidecar = start_sidecar_with_long_leases(&environment).await;
    let mut held = start_hold(sidecar.channel.clone(), "door").await;
    held.message().await.unwrap();

    sidecar.pause();
    let calls = join_all((0..20_000).map(|_| sidecar.try_acquire("door")));
    let (results, ()) = tokio::join!(calls, async {
        tokio::time::sleep(Duration::from_secs(3)).await;
        sidecar.resume();
    });
    for result in results {
        assert_error(result, Reason::LockBusy);
    }
    assert_error(sidecar.try_acquire("door").await, Reason::LockBusy);
}

#[tokio::test]
async fn waiter_uses_at_most_5_kb() {
    let environment = TestEnvironment::new().await;
    let sidecar = start_sidecar_with_long_leases(&environment).await;
    sidecar.acquire("door").await;
    let mut calls = JoinSet::new();
    let mut measure_resident_bytes = async |waiters: usize| {
        // In steps, so that the buffers of a burst don't count.
        while calls.len() < waiters {
            for _ in 0..250 {
                let request =
                    AcquireRequest { name: "door".into(), wait: seconds(3600), ..Default::default() };
                let mut locks = sidecar.locks();
                calls.spawn(async move { locks.acquire(request).await });
            }
            wait_for_waiter_count(&sidecar, calls.len()).await;
        }
        sidecar.resident_bytes().unwrap()
    };
    let (bytes_before, bytes_after) =
        (measure_resident_bytes(1000).await, measure_resident_bytes(6000).await);
    let bytes_per_waiter = bytes_after.saturating_sub(bytes_before) / 5000;
    println!("{bytes_per_waiter} bytes per waiter");
    assert!(bytes_per_waiter <= 5000);
}

#[tokio::test]
async fn oversized_metadata_fails_only_its_own_call() {
    let environment = TestEnvironment::new().await;
    let sidecar = start_sidecar_with_long_leases(&environment).await;
    let mut held = start_hold(sidecar.channel.clone(), "door").await;
    held.message().await.unwrap();
    for byte_count in [20_000, 70_000, 900_000] {
        let mut request = tonic::Request::new(AcquireRequest { name: "gate".into(), ..Default::default() });
        request.metadata_mut().insert("baggage", "x".repeat(byte_count).parse().unwrap());
        assert_error(sidecar.locks().acquire(request).await, Reason::InvalidArgument)
            .assert_mentions("metadata");
        assert_error(sidecar.try_acquire("door").await, Reason::LockBusy);
    }
    sidecar.try_acquire("gate").await.unwrap();
}
