//! Sends calls at a fixed rate, regardless of responses. A closed loop would record a long stall as one
//! slow call, which a percentile hides.

use std::time::{Duration, Instant};

use lockusher::cli::bench::{
    client::RpcClient,
    failure::Failure,
    report::{Recorder, Report},
};
use tokio::{
    task::{JoinSet, yield_now},
    time::{sleep_until, timeout},
};

/// Exceeds the default `wait` of a stock call plus its ZooKeeper timeout.
const OPEN_LOOP_TIMEOUT: Duration = Duration::from_secs(10);
/// A generator that is behind its schedule yields after this many calls, so that they are sent.
const CALLS_PER_YIELD: usize = 32;

pub struct OpenLoopResult {
    /// Its rate counts the calls that succeeded within the duration. Its latencies include failed calls, and
    /// start at each call's scheduled time.
    pub report: Report,
    /// Below `rate * duration` if the generator could not keep up.
    pub sent_count: usize,
}

/// Runs `call` with its index and a clone of `client`, `rate` times per second for `duration`.
pub async fn run_open_loop<F>(
    client: &RpcClient,
    rate: f64,
    duration: Duration,
    call: impl Fn(RpcClient, usize) -> F,
) -> OpenLoopResult
where
    F: Future<Output = Result<(), Failure>> + Send + 'static,
{
    let (start, mut tasks) = (Instant::now(), JoinSet::new());
    for index in 0.. {
        let (scheduled_at, now) = (start + Duration::from_secs_f64(index as f64 / rate), Instant::now());
        if scheduled_at.max(now) >= start + duration {
            break;
        } else if scheduled_at > now {
            sleep_until(scheduled_at.into()).await;
        } else if index % CALLS_PER_YIELD == 0 {
            yield_now().await;
        }
        let response =
            timeout(OPEN_LOOP_TIMEOUT, call(client.try_clone().expect("the client uses gRPC"), index));
        tasks.spawn(async move {
            let result = response.await.map_err(Failure::call).flatten();
            (result, scheduled_at, Instant::now())
        });
    }
    let (sent_count, mut recorder) = (tasks.len(), Recorder::new(1));
    for (result, scheduled_at, completed_at) in tasks.join_all().await {
        recorder.record_latency(completed_at - scheduled_at);
        if result.is_ok() && completed_at <= start + duration {
            recorder.counts[0] += 1.0;
        }
        recorder.outcome.record(result);
    }
    OpenLoopResult { report: recorder.build_report(duration), sent_count }
}
