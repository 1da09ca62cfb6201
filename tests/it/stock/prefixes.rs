//! Two stocks in one Redis, where one key prefix extends the other.

use lockusher::proto::{RefundOutcome, RequestState};

use super::client::*;

/// The item `eu:` of prefix `stock:` has the same record keys as the cart registry of prefix `stock:eu:`.
#[tokio::test]
async fn item_named_like_longer_prefix_leaves_its_carts_intact() {
    for item_exists_first in [false, true] {
        let (environment, _sidecar, outer) = start_with_flags(&["--stock-log"], &[]).await;
        let sidecar = environment
            .sidecar_builder()
            .args(["--stock-key-prefix", "stock:eu:", "--stock-log"])
            .start()
            .await;
        let inner = StockClient::at(&sidecar);
        if item_exists_first {
            outer.set(build_set("eu:", 5)).await.unwrap();
            outer.sell("eu:", 1, "old").await.unwrap();
        }
        for item in ["hat", "cap"] {
            inner.set(build_set(item, 9)).await.unwrap();
        }
        inner.decr(build_cart(&[("hat", 1), ("cap", 2)], "a")).await.unwrap();

        assert_eq!(outer.delete("eu:").await.unwrap().deleted(), item_exists_first);
        outer.set(build_set("eu:", 5)).await.unwrap();
        assert_eq!(outer.lookup("eu:", "old").await.unwrap().state(), RequestState::NotFound);
        outer.delete("eu:").await.unwrap();

        assert_eq!(inner.refund("hat", "a").await.unwrap().outcome(), RefundOutcome::Restored);
        assert_eq!((inner.get_levels("hat").await.0, inner.get_levels("cap").await.0), (9, 9));
        assert_eq!(read_log(environment.redis(), "lockusher.v1:log:stock:eu:").await.len(), 6);
        let mut rotation_count = 0;
        for (key, member) in
            [("lockusher.v1:chores:stock:", "item:eu:"), ("lockusher.v1:chores:stock:eu:", "item:")]
        {
            let score: Option<f64> = environment.redis().query(&["ZSCORE", key, member]).await.unwrap();
            rotation_count += usize::from(score.is_some());
        }
        assert_eq!(rotation_count, 1, "exactly one schedule rotates the shared hash");
    }
}
