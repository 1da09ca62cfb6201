//! The task that turns jobs into batches. One pipeline is in flight to each primary while the next fills.

use std::{
    collections::{HashMap, VecDeque, hash_map::Entry},
    fmt::Display,
    mem,
    sync::Arc,
    task::Poll,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, future::BoxFuture, poll, stream::FuturesUnordered};
use redis::Value;
use tokio::sync::mpsc;

use super::{
    batch::{Batch, create_unavailable_error, create_unknown_outcome_error},
    job::{Job, JobClass},
    job_queue::JobQueue,
    lease_cache::LeaseGuard,
    lease_provider::{LockEvents, LockTaskProvider},
    redis::{Node, RedisError},
    scheduler::Scheduler,
    script::{self, OperationOutcome},
    sender::{BatchOutcome, Sender},
};
use crate::model::{RequestError, limits::MAX_PIPELINE_LINES};

/// The interval between two attempts for a slot.
const RETRY_INTERVAL: Duration = Duration::from_millis(20);
/// How long a batch is resent: enough for a reconnect, a slot move or a quick failover.
const RESEND_WINDOW: Duration = Duration::from_secs(5);
/// How long a drain continues to send. A pipeline that is then in flight takes at most two response timeouts.
const DRAIN_SEND_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) enum Command {
    Run(Job),
    Drain,
}

/// The batches that are sent to one primary together.
struct Pipeline {
    node: Arc<Node>,
    batches: Vec<Batch>,
    line_count: usize,
}

type CompletedPipeline = (Pipeline, Vec<BatchOutcome>);

/// A slot that has work. It has at most one batch in flight, which the script relies on.
#[derive(Default)]
struct SlotQueue {
    jobs: JobQueue,
    /// A batch with an unknown outcome, which is resent before any other.
    resend: Option<Batch>,
    retry_at: Option<Instant>,
}

pub(super) struct Batcher {
    sender: Arc<Sender>,
    scheduler: Scheduler<LockTaskProvider>,
    slots: HashMap<u16, SlotQueue>,
    /// The slots with work and no batch in flight, in round-robin order.
    waiting_slots: VecDeque<u16>,
    pipelines: FuturesUnordered<BoxFuture<'static, CompletedPipeline>>,
    busy_nodes: Vec<Arc<Node>>,
    /// Jobs with the replies that their callers have not received yet.
    applied: Vec<(Vec<Job>, Vec<Value>)>,
    last_batch_id: i64,
    /// The leases of abandoned batches, each retained until its batch can no longer apply.
    retained_leases: Vec<(Instant, Vec<Arc<LeaseGuard>>)>,
    draining_since: Option<Instant>,
}

impl Batcher {
    pub fn new(sender: Sender, scheduler: Scheduler<LockTaskProvider>) -> Self {
        Self {
            sender: Arc::new(sender),
            scheduler,
            slots: HashMap::new(),
            waiting_slots: VecDeque::new(),
            pipelines: FuturesUnordered::new(),
            busy_nodes: Vec::new(),
            applied: Vec::new(),
            last_batch_id: 0,
            retained_leases: Vec::new(),
            draining_since: None,
        }
    }

    /// Returns when a drain is complete.
    pub async fn run(mut self, inbox: &mut mpsc::UnboundedReceiver<Command>, mut lock_events: LockEvents) {
        let mut commands = Vec::new();
        let mut last_tick_at = Instant::now();
        let mut timer = Box::pin(tokio::time::sleep(Duration::ZERO));
        let mut timer_deadline = None;
        while self.draining_since.is_none() || !self.slots.is_empty() || !self.retained_leases.is_empty() {
            tokio::select! {
                Some(completed) = self.pipelines.next() => self.handle_completion(completed, Instant::now()),
                1.. = inbox.recv_many(&mut commands, MAX_PIPELINE_LINES) => {}
                Some((caller, event)) = lock_events.recv() => {
                    self.scheduler.handle_lock_event(caller, event, Instant::now());
                }
                () = &mut timer, if timer_deadline.is_some() => {
                    (last_tick_at, timer_deadline) = (Instant::now(), None);
                    self.scheduler.handle_tick(last_tick_at);
                    self.retained_leases.retain(|&(deadline, _)| deadline > last_tick_at);
                }
            }
            let now = Instant::now();
            while let Ok((caller, event)) = lock_events.try_recv() {
                self.scheduler.handle_lock_event(caller, event, now);
            }
            for command in commands.drain(..) {
                match command {
                    Command::Run(job) => self.scheduler.admit(job, now),
                    Command::Drain => {
                        self.draining_since.get_or_insert(now);
                        self.scheduler.drain(now);
                    }
                }
            }
            self.scheduler.admit_backlog(now);
            self.send_pipelines(now);
            if !self.applied.is_empty() {
                self.yield_to_pipelines().await;
                let now = Instant::now();
                for (jobs, replies) in mem::take(&mut self.applied) {
                    self.respond(jobs, replies, now);
                }
                self.send_pipelines(now);
            }

            if let Some(deadline) = self.get_next_tick(last_tick_at)
                && timer_deadline.is_none_or(|armed| deadline < armed)
            {
                timer_deadline = Some(deadline);
                timer.as_mut().reset(deadline.into());
            }
        }
    }

    fn get_next_tick(&self, last_tick_at: Instant) -> Option<Instant> {
        let has_delayed_work = !self.waiting_slots.is_empty()
            || !self.retained_leases.is_empty()
            || self.scheduler.has_ready_jobs();
        let retry_at = has_delayed_work.then(|| last_tick_at + RETRY_INTERVAL);
        self.scheduler.get_next_tick(last_tick_at).into_iter().chain(retry_at).min()
    }

    /// Writes the next pipelines to their sockets, so that Redis works while callers get their responses.
    async fn yield_to_pipelines(&mut self) {
        match poll!(self.pipelines.next()) {
            Poll::Pending => tokio::task::yield_now().await,
            Poll::Ready(Some(completed)) => self.handle_completion(completed, Instant::now()),
            Poll::Ready(None) => {}
        }
    }

    fn enqueue_ready_jobs(&mut self, now: Instant) {
        for mut job in self.scheduler.take_ready_jobs() {
            job.ready_since.get_or_insert(now);
            let queue = match self.slots.entry(job.slot) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => {
                    self.waiting_slots.push_back(job.slot);
                    entry.insert(SlotQueue::default())
                }
            };
            queue.jobs.push_back(job);
        }
    }

    fn send_pipelines(&mut self, now: Instant) {
        self.enqueue_ready_jobs(now);
        let slot_map = self.sender.redis.get_slot_map();
        let is_drain_over = self.draining_since.is_some_and(|since| now >= since + DRAIN_SEND_TIMEOUT);
        let mut pipelines: Vec<Pipeline> = Vec::new();
        for slot in self.take_waiting_slots() {
            match slot_map.get_primary(slot) {
                _ if is_drain_over => self.reject_for_shutdown(slot),
                Err(cause) if slot_map.is_outage_wait_over(now) => self.reject_for_outage(slot, &cause, now),
                Ok(node) if self.can_send(slot, node, now) => {
                    let index = pipelines.iter().position(|pipeline| Arc::ptr_eq(&pipeline.node, node));
                    let pipeline = match index {
                        Some(index) => &mut pipelines[index],
                        None => pipelines.push_mut(Pipeline {
                            node: node.clone(),
                            batches: Vec::new(),
                            line_count: 0,
                        }),
                    };
                    if let Some(batch) = self.take_batch(slot, &mut pipeline.line_count, now) {
                        pipeline.batches.push(batch);
                        continue;
                    }
                }
                _ => {}
            }
            self.requeue_slot(slot);
        }
        for mut pipeline in pipelines.into_iter().filter(|pipeline| !pipeline.batches.is_empty()) {
            self.busy_nodes.push(pipeline.node.clone());
            let sender = self.sender.clone();
            self.pipelines.push(Box::pin(async move {
                let outcomes = sender.send(&pipeline.node, &mut pipeline.batches).await;
                (pipeline, outcomes)
            }));
        }
    }

    /// Alternates between slots with and without interactive jobs, since a bulk call can occupy thousands of a
    /// cluster's slots.
    fn take_waiting_slots(&mut self) -> VecDeque<u16> {
        let mut slots = mem::take(&mut self.waiting_slots);
        if slots.len() > 1 {
            let (interactive, mut others): (VecDeque<_>, VecDeque<_>) =
                slots.drain(..).partition(|slot| self.slots[slot].jobs.has_class(JobClass::Interactive));
            for slot in interactive {
                slots.extend([slot].into_iter().chain(others.pop_front()));
            }
            slots.append(&mut others);
        }
        slots
    }

    fn can_send(&self, slot: u16, node: &Arc<Node>, now: Instant) -> bool {
        self.slots[&slot].retry_at.is_none_or(|retry_at| now >= retry_at)
            && !node.is_broken()
            && !self.busy_nodes.iter().any(|busy| Arc::ptr_eq(busy, node))
    }

    fn get_queue(&mut self, slot: u16) -> &mut SlotQueue {
        self.slots.get_mut(&slot).expect("a slot has a queue while it has work")
    }

    /// For a slot with no batch in flight: appends it to the waiting slots, or removes it if it has no work.
    fn requeue_slot(&mut self, slot: u16) {
        let queue = self.get_queue(slot);
        if queue.jobs.is_empty() && queue.resend.is_none() {
            self.slots.remove(&slot);
        } else {
            self.waiting_slots.push_back(slot);
        }
    }

    /// `line_count` is the number of lines in the pipeline, which this adds to.
    fn take_batch(&mut self, slot: u16, line_count: &mut usize, now: Instant) -> Option<Batch> {
        if let Some(batch) = self.get_queue(slot).resend.take() {
            return Some(batch);
        }
        let capacity = self.get_queue(slot).jobs.len().min(MAX_PIPELINE_LINES.saturating_sub(*line_count));
        let mut jobs = Vec::with_capacity(capacity);
        while *line_count < MAX_PIPELINE_LINES
            && let Some(job) = self.get_queue(slot).jobs.pop_front()
        {
            if job.is_cancelled() {
                continue;
            }
            if let Err(error) = job.check_queue_time(self.get_queue(slot).jobs.len(), now) {
                job.reject(error);
            } else if job.get_write_deadline().is_some_and(|deadline| deadline <= now) {
                self.scheduler.admit(job, now);
            } else {
                *line_count += job.operation.count_pipeline_lines();
                jobs.push(job);
            }
        }
        self.last_batch_id += 1;
        (!jobs.is_empty()).then(|| Batch::new(self.last_batch_id, jobs, now))
    }

    fn reject_for_shutdown(&mut self, slot: u16) {
        let queue = self.get_queue(slot);
        queue.jobs.drain().for_each(|job| job.reject(RequestError::shutting_down()));
        if let Some(batch) = queue.resend.take() {
            self.abandon_batch(batch, "the sidecar is shutting down");
        }
    }

    fn reject_for_outage(&mut self, slot: u16, cause: &RedisError, now: Instant) {
        let (queue, error) = (self.get_queue(slot), create_unavailable_error(cause));
        queue.jobs.drain().for_each(|job| job.reject(error.clone()));
        if let Some(batch) =
            queue.resend.take_if(|batch| is_resend_window_over(batch.outcome_unknown_since, now))
        {
            self.abandon_batch(batch, cause);
        }
    }

    /// Reports the batch's outcome as unknown.
    fn abandon_batch(&mut self, batch: Batch, cause: impl Display) {
        let mut leases = Vec::new();
        for mut job in batch.jobs {
            leases.append(&mut job.leases);
            let error = create_unknown_outcome_error(&job, &cause);
            job.reject(error);
        }
        self.retained_leases.push((batch.latest_deadline, leases));
    }

    fn handle_completion(&mut self, (pipeline, outcomes): CompletedPipeline, now: Instant) {
        self.busy_nodes.retain(|busy| !Arc::ptr_eq(busy, &pipeline.node));
        for (mut batch, outcome) in pipeline.batches.into_iter().zip(outcomes) {
            let slot = batch.slot;
            match outcome {
                BatchOutcome::Applied { replies, .. } => self.applied.push((batch.jobs, replies)),
                BatchOutcome::Rejected(cause)
                    if batch.has_writes && batch.outcome_unknown_since.is_none() =>
                {
                    for job in batch.jobs.extract_if(.., |job| job.operation.is_write()) {
                        job.reject(create_unavailable_error(&cause));
                    }
                    // Reads work on a Redis that rejects writes, so they are resent without them.
                    self.requeue_jobs(slot, batch.jobs, &cause, now);
                }
                BatchOutcome::Unknown(cause) if batch.has_writes => {
                    batch.outcome_unknown_since.get_or_insert(now);
                    self.retry_batch(batch, &cause, now);
                }
                BatchOutcome::Retryable(cause)
                | BatchOutcome::Rejected(cause)
                | BatchOutcome::Unknown(cause) => {
                    self.retry_batch(batch, &cause, now);
                }
            }
            self.requeue_slot(slot);
        }
    }

    fn retry_batch(&mut self, batch: Batch, cause: &RedisError, now: Instant) {
        let slot = batch.slot;
        self.get_queue(slot).retry_at = Some(now + RETRY_INTERVAL);
        if is_resend_window_over(batch.outcome_unknown_since, now) {
            self.abandon_batch(batch, cause);
            // The jobs behind it have waited as long, and would get an unknown outcome too.
            let jobs = &mut self.get_queue(slot).jobs;
            while let Some(job) = jobs.pop_front_if(|job| is_resend_window_over(job.ready_since, now)) {
                job.reject(create_unavailable_error(cause));
            }
        } else if batch.outcome_unknown_since.is_some() {
            self.get_queue(slot).resend = Some(batch);
        } else {
            self.requeue_jobs(slot, batch.jobs, cause, now);
        }
    }

    /// Returns unapplied `jobs` to the front of their queue, and rejects those that have waited too long.
    fn requeue_jobs(&mut self, slot: u16, jobs: Vec<Job>, cause: &RedisError, now: Instant) {
        for job in jobs.into_iter().rev() {
            if is_resend_window_over(job.ready_since, now) {
                job.reject(create_unavailable_error(cause));
            } else {
                self.get_queue(slot).jobs.push_front(job);
            }
        }
    }

    fn respond(&mut self, jobs: Vec<Job>, replies: Vec<Value>, now: Instant) {
        let mut replies = replies.into_iter();
        for mut job in jobs {
            match replies.next().and_then(|reply| script::parse_reply(&mut job.operation, reply)) {
                Some(OperationOutcome::Complete(result)) => job.respond(result),
                // The job is scheduled again, so that a waiter for its lock is granted in between.
                Some(OperationOutcome::CartLocksRequired | OperationOutcome::Incomplete) => {
                    (job.final_attempt_since, job.ready_since) = (None, None);
                    self.scheduler.admit(job, now);
                }
                None => {
                    let error =
                        create_unknown_outcome_error(&job, "Redis sent a reply of an unexpected form");
                    job.reject(error);
                }
            }
        }
    }
}

fn is_resend_window_over(since: Option<Instant>, now: Instant) -> bool {
    since.is_some_and(|since| now >= since + RESEND_WINDOW)
}
