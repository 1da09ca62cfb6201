//! What is specific to the Rust client library. clients/scenarios has the behaviour that all libraries share.

use std::time::Duration;

use futures_util::{StreamExt, future::join_all};
use lockusher::client::{Client, ConnectError, Connector, Error};

use crate::support::{Sidecar, TestEnvironment, wait_until, with_timeout};

fn create_client(sidecar: &Sidecar) -> Client {
    Client::new(&Connector::new(sidecar.address.parse().unwrap())).unwrap()
}

#[tokio::test]
async fn try_once_does_not_overtake_the_release_of_a_dropped_guard() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.start_sidecar().await;
    let client = create_client(&sidecar);
    for _ in 0..50 {
        let guard = client.lock("door").wait(Duration::ZERO).await.unwrap();
        let lease = guard.clone();
        drop(guard);
        assert!(matches!(lease.check(), Err(Error::LeaseLost(_))));
    }
}

#[tokio::test]
async fn lost_guard_keeps_the_lock_until_it_is_released() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.start_sidecar().await;
    let client = create_client(&sidecar);
    let guard = client.lock("door").await.unwrap();
    client.force_release("door", guard.fencing_token()).await.unwrap();
    with_timeout("the loss", guard.lost()).await;
    assert!(matches!(client.lock("door").wait(Duration::ZERO).await, Err(Error::LockBusy(_))));
    assert!(matches!(guard.release().await, Err(Error::LeaseLost(_))));
    sidecar.try_acquire("door").await.unwrap();
}

#[tokio::test]
async fn guard_that_outlives_its_runtime_is_lost() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.start_sidecar().await;
    let connector = Connector::new(sidecar.address.parse().unwrap());
    let acquire_on_temporary_runtime = move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async { Client::new(&connector).unwrap().lock("door").await.unwrap() })
    };
    let guard = tokio::task::spawn_blocking(acquire_on_temporary_runtime).await.unwrap();
    assert!(guard.check().unwrap_err().to_string().contains("runtime shut down"));
    sidecar.acquire("door").await;
}

#[tokio::test]
async fn reentry_has_the_name_and_token_of_its_own_lock() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.start_sidecar().await;
    let client = create_client(&sidecar);
    let parent = client.lock_all(["a", "b"]).await.unwrap();
    let child = client.lock("b").parent(&parent).await.unwrap();
    assert_eq!((child.name(), child.fencing_token()), ("b", parent.fencing_tokens()["b"]));
    assert_eq!((child.lease_id(), child.fencing_tokens().len()), (parent.lease_id(), 1));
}

#[tokio::test]
async fn unpolled_watches_keep_the_connection_and_skip_to_the_latest_holders() {
    let environment = TestEnvironment::new().await;
    let sidecar = environment.start_sidecar().await;
    let client = create_client(&sidecar);
    let guard = client.lock("door").await.unwrap();
    // h2 allows about 11,000 small unread frames on a connection. These watches get 20,000.
    let mut watches = Vec::from_iter((0..1_000).map(|_| client.watch_lock("gate")));
    join_all(watches.iter_mut().map(async |watch| watch.next().await.unwrap().unwrap())).await;
    let mut observer = create_client(&sidecar).watch_lock("gate");
    let mut wait_for_holder_count = async |count| {
        let read_changes = async { while observer.next().await.unwrap().unwrap().holders.len() != count {} };
        with_timeout("the holder count", read_changes).await;
    };
    for _ in 0..10 {
        let holder = client.lock("gate").await.unwrap();
        wait_for_holder_count(1).await;
        holder.release().await.unwrap();
        wait_for_holder_count(0).await;
    }
    let holder = client.lock("gate").await.unwrap();
    let read_changes = async {
        let mut message_count = 1;
        while watches[0].next().await.unwrap().unwrap().holders.first().map(|entry| entry.fencing_token)
            != Some(holder.fencing_token())
        {
            message_count += 1;
        }
        message_count
    };
    assert!(with_timeout("the last holder", read_changes).await < 10);
    guard.check().unwrap();
}

#[tokio::test]
async fn frozen_sidecar_fails_calls_at_the_timeout() {
    let environment = TestEnvironment::with_redis().await;
    let sidecar = environment.start_sidecar().await;
    let client = create_client(&sidecar);
    client.set_stock("hat", 5).await.unwrap();
    let limited_client = client.clone().with_timeout(Duration::from_millis(100)).with_max_attempts(2);
    sidecar.pause();

    let Err(Error::OutcomeUnknown(info)) = limited_client.decr_stock("hat", 1).wait(Duration::ZERO).await
    else {
        panic!("expected OutcomeUnknown");
    };
    let lock = limited_client.lock("door").wait(Duration::ZERO).await;
    assert!(matches!(lock, Err(Error::SidecarUnavailable(_))), "{lock:?}");
    let entries: Vec<_> = limited_client.list_stock("").collect().await;
    assert!(matches!(entries[..], [Err(Error::SidecarUnavailable(_))]), "{entries:?}");

    sidecar.resume();
    let sale = client.decr_stock("hat", 1).request_id(info.request_id.unwrap()).await.unwrap();
    assert_eq!(sale.remaining(), 4);
    wait_until("the abandoned requests to leave the queue", async || {
        sidecar.try_acquire("door").await.is_ok()
    })
    .await;
}

#[tokio::test]
async fn invalid_settings_fail_before_the_first_call() {
    let get_error = |address: &str, update: fn(&mut Connector)| {
        let mut connector = Connector::new(address.parse().unwrap());
        update(&mut connector);
        Client::new(&connector).unwrap_err()
    };
    assert!(matches!(get_error("https://localhost:1", |_| ()), ConnectError::NoCa));
    let error = get_error("unix:unused", |connector| connector.token_file = Some("missing".into()));
    assert!(matches!(error, ConnectError::File { .. }));
    let error = get_error("unix:unused", |connector| connector.client_cert = Some("missing".into()));
    assert!(matches!(error, ConnectError::InvalidSetting { .. }));
}
