//! Tests of the server launchers and the fault proxy, on which `lockusher dev` and all other tests depend.

use tokio::{io::AsyncWriteExt, net::TcpStream};
use zookeeper_client::{Acls, Client, CreateMode, Error, SaslOptions, TlsOptions};

use super::{Certificates, TestEnvironment, wait_until};
use crate::servers::{Direction, Fault, Proxy, Redis, RedisOptions, ZooKeeperEnsemble, ZooKeeperOptions};

async fn create_znode(client: &Client, path: &str, mode: CreateMode) -> Result<(), Error> {
    client.create(path, b"", &mode.with_acls(Acls::anyone_all())).await.map(drop)
}

#[tokio::test]
async fn drop_kills_server_and_deletes_directory() {
    let redis = Redis::start().await.unwrap();
    let (address, directory) = (redis.address(), redis.directory().to_owned());
    redis.pause();
    drop(redis);
    assert!(!directory.exists());
    assert!(TcpStream::connect(address).await.is_err());
}

#[tokio::test]
async fn startup_error_includes_server_log() {
    let error = Redis::start_with(RedisOptions::default().setting("no-such-setting", 1)).await.unwrap_err();
    assert!(error.to_string().contains("no-such-setting"), "{error}");
}

#[tokio::test]
async fn redis_restarts_with_or_without_its_data() {
    let redis = Redis::start_with(RedisOptions::default().durable().password("p@ss w/ord")).await.unwrap();
    redis.query::<()>(&["SET", "kept", "1"]).await.unwrap();
    redis.restart().await.unwrap();
    assert_eq!(redis.query::<u8>(&["DBSIZE"]).await, Ok(1));
    redis.restart_empty().await.unwrap();
    assert_eq!(redis.query::<u8>(&["DBSIZE"]).await, Ok(0));
}

#[tokio::test]
async fn zookeeper_serves_tls_and_sasl_and_restarts_with_or_without_its_data() {
    let certificates = Certificates::new();
    let options =
        ZooKeeperOptions::for_tests().tls(certificates.get_mutual_tls_files()).sasl("shop", "secret");
    let server = TestEnvironment::with_dedicated_zookeeper(options).await.zookeeper;
    let connect = async || {
        let [ca, cert, key] = [&certificates.ca, &certificates.client_cert, &certificates.client_key]
            .map(|path| std::fs::read_to_string(path).unwrap());
        let tls = TlsOptions::new().with_pem_ca(&ca).unwrap().with_pem_identity(&cert, &key).unwrap();
        let connector =
            Client::connector().with_tls(tls).with_sasl(SaslOptions::digest_md5("shop", "secret"));
        let connector = connector.with_session_timeout(super::TEST_TIMEOUT);
        connector.connect(&format!("tcp+tls://{}", server.tls_address().unwrap())).await.unwrap()
    };
    let client = connect().await;
    assert!(client.list_auth_users().await.unwrap().iter().any(|user| user.user() == "shop"));
    create_znode(&client, "/kept", CreateMode::Persistent).await.unwrap();
    server.restart().await.unwrap();
    assert!(connect().await.check_stat("/kept").await.unwrap().is_some());
    server.restart_empty().await.unwrap();
    assert!(connect().await.check_stat("/kept").await.unwrap().is_none());
}

#[tokio::test]
async fn expire_session_deletes_ephemeral_znodes() {
    let environment = TestEnvironment::new().await;
    let proxy = environment.zookeeper_proxy().await;
    let connector = Client::connector().with_session_timeout(std::time::Duration::from_secs(3));
    let client = connector.connect(&proxy.address().to_string()).await.unwrap();
    create_znode(&client, &environment.root, CreateMode::Persistent).await.unwrap();
    create_znode(&client, &environment.path("alive"), CreateMode::Ephemeral).await.unwrap();
    assert_eq!(environment.list_znodes().await, [environment.path("alive")]);
    environment.expire_session(&proxy).await;
    environment.wait_for_no_znodes().await;
}

#[tokio::test]
async fn isolated_leader_is_replaced_and_rejoins_when_healed() {
    let ensemble = ZooKeeperEnsemble::start_partitionable(ZooKeeperOptions::for_tests()).await.unwrap();
    let old_leader = ensemble.wait_for_leader().await.unwrap();
    ensemble.isolate(old_leader);
    wait_until("another leader", async || ensemble.wait_for_leader().await.unwrap() != old_leader).await;
    assert_eq!(ensemble.servers[old_leader].get_mode().await, None);
    ensemble.heal();
    ensemble.wait_until_ready().await.unwrap();
}

#[tokio::test]
async fn proxy_delivers_held_request_after_client_disconnects() {
    let redis = Redis::start().await.unwrap();
    let proxy = Proxy::start(redis.address()).await.unwrap();
    let trigger = proxy.on_request("late", Fault::Hold(Direction::Requests));
    let mut client = TcpStream::connect(proxy.address()).await.unwrap();
    client.write_all(b"INCR late\r\n").await.unwrap();
    drop(client);
    trigger.wait_for_match().await.unwrap();
    assert_eq!(redis.query::<Option<u8>>(&["GET", "late"]).await, Ok(None));
    proxy.heal();
    wait_until("the delivery", async || proxy.open_connections() == 0).await;
    assert_eq!(redis.query::<u8>(&["GET", "late"]).await, Ok(1));
}
