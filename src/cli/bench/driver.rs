//! Runs callers in a closed loop: each sends its next request after the previous response.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::{Duration, Instant},
};

use tokio::{
    task::{JoinSet, LocalSet},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    failure::Failure,
    report::{Recorder, Report},
};

/// A call that exceeds this duration is reported as a failure.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(90);
/// The `wait` of each request. It is long enough for a queue of thousands of callers.
pub const LOCK_WAIT: prost_types::Duration = prost_types::Duration { seconds: 60, nanos: 0 };
/// Prevents a busy loop while the server is unavailable.
const FAILURE_BACKOFF: Duration = Duration::from_millis(10);

/// Awaits a `call` that is made outside the measured loop, and fails if it exceeds `duration`.
pub(super) async fn with_timeout<T>(
    duration: Duration,
    call: impl Future<Output = Result<T, impl Into<Failure>>>,
) -> Result<T, Failure> {
    let response = timeout(duration, call).await;
    response.map_err(|_| Failure::call(format_args!("no response within {duration:?}")))?.map_err(Into::into)
}

/// One client of a workload.
pub trait Caller: 'static {
    /// Executes one timed iteration of the workload, and returns its operation count.
    fn run_step(&mut self) -> impl Future<Output = Result<u64, Failure>>;
}

/// The duration, stop signal and progress of one run.
#[derive(Clone, Debug, Default)]
pub struct RunControl {
    /// The period before `duration`, in which responses are checked but not measured.
    pub warmup: Duration,
    pub duration: Duration,
    /// Stops the run early. Steps in progress complete.
    pub stop: CancellationToken,
    /// Updated by the run, for a progress bar.
    pub progress: Rc<Progress>,
}

#[derive(Debug, Default)]
pub struct Progress {
    /// The end of the warm-up. `None` during the workload's setup.
    pub start: Cell<Option<Instant>>,
    pub operations: Cell<u64>,
}

/// Runs `callers` on the current thread, so that they share state without synchronization.
pub async fn run_callers(callers: Vec<impl Caller>, control: &RunControl) -> Report {
    let start = Instant::now() + control.warmup;
    control.progress.start.set(Some(start));
    let run = Rc::new(Run {
        start,
        end: Cell::new(start + control.duration),
        recorder: RefCell::new(Recorder::new(callers.len())),
        progress: control.progress.clone(),
        stop: control.stop.child_token(),
    });

    let local_set = LocalSet::new();
    let mut tasks = JoinSet::new();
    for (caller_index, caller) in callers.into_iter().enumerate() {
        tasks.spawn_local_on(run.clone().run_caller(caller_index, caller), &local_set);
    }
    let wait_for_callers = async {
        if timeout(control.warmup + control.duration, run.stop.cancelled()).await.is_ok() {
            run.end.set(run.end.get().min(Instant::now()));
        }
        if let Err(timeout_failure) =
            with_timeout(CALL_TIMEOUT, async { Ok::<_, Failure>(tasks.join_all().await) }).await
        {
            run.record_failure(timeout_failure);
        }
    };
    local_set.run_until(wait_for_callers).await;
    run.recorder.borrow().build_report(run.end.get().saturating_duration_since(start))
}

struct Run {
    start: Instant,
    end: Cell<Instant>,
    recorder: RefCell<Recorder>,
    progress: Rc<Progress>,
    stop: CancellationToken,
}

impl Run {
    async fn run_caller(self: Rc<Self>, caller_index: usize, mut caller: impl Caller) {
        let mut sent_at = Instant::now();
        loop {
            match caller.run_step().await {
                Ok(operations) => sent_at = self.record_step(caller_index, operations, sent_at),
                Err(failure) => {
                    self.record_failure(failure);
                    sleep(FAILURE_BACKOFF).await;
                    sent_at = Instant::now();
                }
            }
            if sent_at >= self.end.get() {
                return;
            }
        }
    }

    fn record_step(&self, caller_index: usize, operations: u64, sent_at: Instant) -> Instant {
        let now = Instant::now();
        if now >= self.start {
            // Weight the step by its overlap with the measurement, so that slow steps give an accurate rate.
            // Record its full latency, because a truncated latency would hide starvation.
            let overlap = now.min(self.end.get()).saturating_duration_since(sent_at.max(self.start));
            let fraction =
                if overlap == now - sent_at { 1.0 } else { overlap.div_duration_f64(now - sent_at) };
            let mut recorder = self.recorder.borrow_mut();
            recorder.record_latency(now - sent_at);
            recorder.counts[caller_index] += operations as f64 * fraction;
            self.progress.operations.update(|sum| sum + operations);
        }
        now
    }

    fn record_failure(&self, failure: Failure) {
        if matches!(failure, Failure::Check(_)) {
            self.end.set(self.end.get().min(Instant::now()));
            self.stop.cancel();
        }
        self.recorder.borrow_mut().outcome.record(Err(failure));
    }
}
