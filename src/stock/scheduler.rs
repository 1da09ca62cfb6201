//! Obtains the shared locks that each write needs. A waiting job holds no lock, and a cart requests all its
//! locks at once, so waits can't form a cycle. It does no I/O and reads no clock.
//!
//! A job whose `wait` has elapsed makes a final attempt: one try-once request.

#[cfg(test)]
mod tests;

use std::{
    collections::HashMap,
    mem,
    time::{Duration, Instant},
};

use super::{
    catalog_lease::{CatalogLease, Coverage},
    job::{FINAL_ATTEMPT_TIMEOUT, Job, JobClass},
    job_queue::WaitingJobs,
    lease_cache::{LeaseCache, LeaseGuard, ReleaseOnDrop},
    lease_provider::LeaseProvider,
    lock_admission::{LockAdmission, QueueId, WaitMode},
};
use crate::{
    lock::{CallerId, LockEvent, LockRequest},
    model::{
        Lease, LeaseId, LockName, Mode, Owner, Reason, RequestError, Template,
        limits::MAX_PENDING_LOCK_REQUESTS,
    },
};

/// How long equal carts join a pending request. Its znodes must be deleted eventually, or it could deadlock
/// with a client that acquires the same locks one by one.
const CART_JOIN_WINDOW: Duration = Duration::from_secs(1);
/// How much of a final attempt may pass in the backlog. Without this bound, the first job's lock would be
/// requested just as its attempt ends, and no grant would find a job that still waits.
const MAX_FINAL_ATTEMPT_BACKLOG: Duration = Duration::from_secs(2);
/// When the lock task is at its limit, one cached lease in this many is evicted.
const LIMIT_EVICTION_DIVISOR: usize = 4;
const WAITING_TICK_INTERVAL: Duration = Duration::from_millis(10);
const IDLE_TICK_INTERVAL: Duration = Duration::from_millis(50);
/// Only finds cancelled jobs. With a short interval, the timers of a large fleet would delay its leases.
const CATALOG_TICK_INTERVAL: Duration = Duration::from_secs(1);

/// Why a job is being scheduled.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Origin {
    New,
    /// Its queue was full, and the try-once that it made instead was not granted.
    FailedTryOnce,
    /// It has reached the front of this backlog, and the queue has capacity.
    Backlog(QueueId),
    TimedOutInBacklog,
    TimedOutInRequest,
}

/// Jobs with equal specifications share one lock request.
#[derive(Clone, PartialEq, Eq, Hash)]
struct LockSpec {
    /// Sorted keys of the [`LeaseCache`].
    keys: Vec<String>,
    wait_mode: WaitMode,
    parent: Option<LeaseId>,
}

/// What happens to a granted lease after the waiting jobs have used it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Retention {
    Cache,
    Release,
}

struct PendingRequest {
    spec: LockSpec,
    queue: QueueId,
    release: ReleaseOnDrop,
    requested_at: Instant,
    retention: Retention,
    jobs: Vec<Job>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Running,
    /// The lock task rejected a request at its limit, so no lock is requested until the next tick.
    Throttled,
    Draining,
}

pub(super) struct Scheduler<P> {
    provider: P,
    /// `None` under `--stock-lock none`.
    lock_template: Option<Template>,
    owner: Owner,
    state: State,
    catalog: CatalogLease,
    /// The jobs that wait for the requested catalog lease.
    catalog_jobs: WaitingJobs,
    cache: LeaseCache,
    pending: HashMap<CallerId, PendingRequest>,
    /// The newest pending request of each specification.
    joinable: HashMap<LockSpec, CallerId>,
    admission: LockAdmission,
    ready_jobs: Vec<Job>,
}

impl<P: LeaseProvider> Scheduler<P> {
    pub fn new(provider: P, lock_template: Option<Template>, owner: Owner) -> Self {
        let (cache, pending, joinable, admission, ready_jobs) = Default::default();
        Self {
            provider,
            catalog: CatalogLease::new(lock_template.as_ref(), owner.clone()),
            catalog_jobs: WaitingJobs::default(),
            lock_template,
            owner,
            state: State::Running,
            cache,
            pending,
            joinable,
            admission,
            ready_jobs,
        }
    }

    /// Makes `job` ready, queues it, or rejects it.
    pub fn admit(&mut self, job: Job, now: Instant) {
        self.schedule_job(job, Origin::New, now);
    }

    pub fn admit_backlog(&mut self, now: Instant) {
        if self.state != State::Running || !self.admission.has_backlog() {
            return;
        }
        for queue in QueueId::list_all() {
            while let Some(job) = self.admission.pop_backlog(queue) {
                let is_too_late =
                    job.final_attempt_since.is_some_and(|since| now >= since + MAX_FINAL_ATTEMPT_BACKLOG);
                if is_too_late && self.provider.get_unready_cause().is_none() {
                    let error = create_capacity_error(&job);
                    job.reject(error);
                } else {
                    self.schedule_job(job, Origin::Backlog(queue), now);
                }
            }
        }
    }

    /// Returns the jobs that have their locks.
    pub fn take_ready_jobs(&mut self) -> impl Iterator<Item = Job> {
        self.ready_jobs.drain(..)
    }

    pub fn has_ready_jobs(&self) -> bool {
        !self.ready_jobs.is_empty()
    }

    pub fn handle_lock_event(&mut self, caller: CallerId, event: LockEvent, now: Instant) {
        if self.catalog.has_caller(caller) {
            self.catalog.handle_event(&self.provider, caller, event, now);
            if !self.catalog.is_requested() {
                self.catalog_jobs.extract_if(|_| true).into_iter().for_each(|job| self.admit(job, now));
            }
            return;
        }
        match event {
            LockEvent::Held(lease) => match self.take_pending(caller) {
                Some(request) => self.handle_grant(caller, request, &lease, now),
                None => self.cache.renew(caller, &lease),
            },
            LockEvent::AtRisk(_) | LockEvent::Excluded(_) => {}
            LockEvent::Contended => match self.pending.get_mut(&caller) {
                Some(request) => request.retention = Retention::Release,
                None => drop(self.cache.evict(caller)),
            },
            LockEvent::Ended(error) => match self.take_pending(caller) {
                Some(request) => self.handle_rejection(request, &error, now),
                None => {
                    self.cache.invalidate(caller, now);
                    self.catalog.invalidate_retired(caller, now);
                }
            },
        }
    }

    /// When [`Self::handle_tick`] must be called next, if it must.
    pub fn get_next_tick(&self, last_tick_at: Instant) -> Option<Instant> {
        let has_waiting_jobs = !self.pending.is_empty() || self.admission.has_backlog();
        let interval = if has_waiting_jobs || self.state == State::Throttled {
            WAITING_TICK_INTERVAL
        } else if !self.cache.is_empty() || self.catalog.has_retired() {
            IDLE_TICK_INTERVAL
        } else if !self.catalog_jobs.is_empty() {
            CATALOG_TICK_INTERVAL
        } else {
            return self.catalog.get_idle_deadline();
        };
        let deadline = self
            .catalog_jobs
            .get_min_deadline()
            .map(|deadline| deadline.max(last_tick_at + WAITING_TICK_INTERVAL));
        deadline.into_iter().chain([last_tick_at + interval]).min()
    }

    /// Handles the jobs whose `wait` has elapsed, and releases unused leases and requests.
    pub fn handle_tick(&mut self, now: Instant) {
        self.cache.evict_idle(now);
        self.catalog.handle_tick(now);
        let has_timed_out = |job: &mut Job| job.is_cancelled() || now >= job.get_lock_deadline();
        let from_backlog = self.admission.extract_backlog_if(has_timed_out);
        let from_catalog = self.catalog_jobs.extract_if(has_timed_out);
        let (mut from_requests, mut unused) = (Vec::new(), Vec::new());
        for (&caller, request) in &mut self.pending {
            from_requests.extend(request.jobs.extract_if(.., has_timed_out));
            let is_prefetching = request.spec.wait_mode == WaitMode::TryOnce
                && now < request.requested_at + FINAL_ATTEMPT_TIMEOUT;
            if request.jobs.is_empty() && !is_prefetching {
                unused.push(caller);
            }
        }
        for caller in unused {
            self.take_pending(caller);
        }
        for (jobs, origin) in [
            (from_catalog, Origin::New),
            (from_requests, Origin::TimedOutInRequest),
            (from_backlog, Origin::TimedOutInBacklog),
        ] {
            for job in jobs.into_iter().filter(|job| !job.is_cancelled()) {
                self.schedule_job(job, origin, now);
            }
        }
        if self.state == State::Throttled {
            self.state = State::Running;
        }
    }

    /// Rejects every job that waits for a lock, and releases the cached leases.
    pub fn drain(&mut self, now: Instant) {
        self.state = State::Draining;
        self.cache = LeaseCache::default();
        self.catalog.disable(now);
        self.joinable.clear();
        let backlog = mem::take(&mut self.admission).extract_backlog_if(|_| true);
        for job in self
            .pending
            .drain()
            .flat_map(|(_, request)| request.jobs)
            .chain(backlog)
            .chain(self.catalog_jobs.extract_if(|_| true))
        {
            job.reject(RequestError::shutting_down());
        }
    }

    fn is_open(&self, queue: QueueId) -> bool {
        self.state != State::Throttled && self.admission.is_open(queue)
    }

    fn count_keys(&self, job: &Job) -> usize {
        if self.lock_template.as_ref().is_some_and(Template::has_id) { job.operation.lines.len() } else { 1 }
    }

    fn schedule_job(&mut self, mut job: Job, origin: Origin, now: Instant) {
        job.leases.clear();
        let parent = job.operation.lease;
        let Some(template) = self.lock_template.as_ref().filter(|_| job.operation.is_write()) else {
            return match parent {
                Some(_) => job.reject(RequestError::invalid(
                    "lease_id",
                    "is set, but items have no lock under --stock-lock none",
                )),
                None => self.ready_jobs.push(job),
            };
        };
        let lines = &job.operation.lines[..self.count_keys(&job)];
        let keys = lines.iter().map(|line| if template.has_id() { line.stock_id.as_str() } else { "" });
        let coverage = match parent {
            Some(_) => Coverage::Uncovered,
            None => self.catalog.use_lease(&self.provider, keys.clone(), now),
        };
        if let Coverage::Covered(lease) = coverage {
            job.leases.push(lease);
            return self.ready_jobs.push(job);
        }
        if parent.is_none()
            && let Some(leases) = keys.clone().map(|key| self.cache.use_lease(key, now)).collect()
        {
            job.leases = leases;
            return self.ready_jobs.push(job);
        }
        let mut keys = Vec::from_iter(keys.map(String::from));
        keys.sort_unstable();

        if self.state == State::Draining {
            return job.reject(RequestError::shutting_down());
        }
        if now >= job.get_lock_deadline() {
            // A final try-once means that a free lock is never reported as busy, and the error names a holder.
            let is_too_late = job.final_attempt_since.is_some() || job.deadline.is_some_and(|end| now >= end);
            let unready_cause = self.provider.get_unready_cause();
            if is_too_late || unready_cause.is_some() {
                let error = unready_cause
                    .unwrap_or_else(|| create_timeout_error(&job, template.fill(&keys[0]), origin));
                return job.reject(error);
            }
            job.final_attempt_since = Some(now);
        }
        if matches!(coverage, Coverage::Pending) {
            return self.catalog_jobs.push(job);
        }
        let wait_mode =
            if job.final_attempt_since.is_some() { WaitMode::TryOnce } else { WaitMode::UntilGranted };
        self.join_request(job, LockSpec { keys, wait_mode, parent }, origin, now);
    }

    fn join_request(&mut self, job: Job, spec: LockSpec, origin: Origin, now: Instant) {
        let queue = QueueId::new(job.class, spec.wait_mode, spec.keys.len());
        let is_joinable = |caller: &&CallerId| {
            spec.keys.len() == 1 || now < self.pending[caller].requested_at + CART_JOIN_WINDOW
        };
        let has_capacity = spec.parent.is_some()
            || [Origin::Backlog(queue), Origin::TimedOutInRequest].contains(&origin)
            || self.is_open(queue);
        let caller = match self.joinable.get(&spec).filter(is_joinable) {
            Some(&caller) => Ok(caller),
            None if has_capacity => self.request_lease(spec, queue, now),
            None if spec.wait_mode == WaitMode::UntilGranted && origin != Origin::FailedTryOnce => {
                return self.join_request(
                    job,
                    LockSpec { wait_mode: WaitMode::TryOnce, ..spec },
                    origin,
                    now,
                );
            }
            None => return self.admission.push_backlog(queue, job),
        };
        match caller {
            Ok(caller) => {
                self.pending.get_mut(&caller).expect("a joinable request is pending").jobs.push(job)
            }
            Err(error) => job.reject(error),
        }
    }

    fn request_lease(
        &mut self,
        spec: LockSpec,
        queue: QueueId,
        now: Instant,
    ) -> Result<CallerId, RequestError> {
        let names = self
            .lock_template
            .iter()
            .flat_map(|template| spec.keys.iter().map(|key| LockName::new(&template.fill(key))));
        let (mode, retention) = match spec.parent {
            // With `lease_id`, the job re-enters the caller's exclusive lease.
            Some(_) => (Mode::Exclusive, Retention::Release),
            None => (Mode::Shared, Retention::Cache),
        };
        let (caller, release) = self.provider.request_lease(LockRequest {
            names: names.collect::<Result<_, _>>()?,
            mode,
            wait: (spec.wait_mode == WaitMode::TryOnce).then_some(Duration::ZERO),
            response_deadline: None,
            ttl: None,
            owner: self.owner.clone(),
            parent: spec.parent,
        })?;
        self.admission.add_pending_keys(queue, spec.keys.len());
        self.joinable.insert(spec.clone(), caller);
        self.pending.insert(
            caller,
            PendingRequest { spec, queue, release, requested_at: now, retention, jobs: Vec::new() },
        );
        Ok(caller)
    }

    fn take_pending(&mut self, caller: CallerId) -> Option<PendingRequest> {
        let request = self.pending.remove(&caller)?;
        self.admission.remove_pending_keys(request.queue, request.spec.keys.len());
        if self.joinable.get(&request.spec) == Some(&caller) {
            self.joinable.remove(&request.spec);
        }
        Some(request)
    }

    /// The jobs that waited get the lease even if it is contended, so that they can't starve.
    fn handle_grant(&mut self, caller: CallerId, request: PendingRequest, lease: &Lease, now: Instant) {
        let PendingRequest { mut spec, release, retention, jobs, .. } = request;
        let guard = LeaseGuard::new(caller, release, lease);
        for mut job in jobs {
            job.leases.push(guard.clone());
            self.ready_jobs.push(job);
        }
        if retention == Retention::Release {
            return;
        }
        if spec.keys.len() == 1 {
            return self.cache.insert(spec.keys.remove(0), guard, now);
        }
        // A cart's lease can only be released whole, so each of its items is prefetched into the cache.
        for key in spec.keys {
            let is_cached = self.cache.use_lease(&key, now).is_some();
            let spec = LockSpec { keys: vec![key], wait_mode: WaitMode::TryOnce, parent: None };
            let queue = QueueId::new(JobClass::Bulk, WaitMode::TryOnce, 1);
            if !is_cached && self.is_open(queue) && !self.joinable.contains_key(&spec) {
                _ = self.request_lease(spec, queue, now);
            }
        }
    }

    fn handle_rejection(&mut self, request: PendingRequest, error: &RequestError, now: Instant) {
        if error.reason == Reason::LimitReached && request.spec.parent.is_none() {
            if mem::replace(&mut self.state, State::Throttled) == State::Running {
                self.cache.evict_oldest(LIMIT_EVICTION_DIVISOR);
            }
            return request.jobs.into_iter().for_each(|job| self.admission.push_backlog(request.queue, job));
        }
        for job in request.jobs {
            let has_wait_left =
                request.spec.wait_mode == WaitMode::TryOnce && job.final_attempt_since.is_none();
            match error.reason {
                Reason::LockBusy | Reason::ZookeeperUnavailable if has_wait_left => {
                    self.schedule_job(job, Origin::FailedTryOnce, now);
                }
                // The lock may have been released between the try-once and this job's arrival.
                Reason::LockBusy if job.arrived_at > request.requested_at => self.admit(job, now),
                _ => job.reject(error.clone()),
            }
        }
    }
}

/// For a job whose `wait` elapsed while the ZooKeeper session was ready.
fn create_timeout_error(job: &Job, lock_name: String, origin: Origin) -> RequestError {
    if origin == Origin::TimedOutInBacklog {
        create_capacity_error(job)
    } else if job.final_attempt_since.is_none() {
        let message = format!("lock {lock_name:?} was not free before the call's deadline; retry the call");
        RequestError::new(Reason::LockBusy, message).with("name", lock_name)
    } else {
        let message =
            format!("ZooKeeper did not respond in time to the request for lock {lock_name:?}; retry");
        RequestError::new(Reason::ZookeeperUnavailable, message)
    }
}

fn create_capacity_error(job: &Job) -> RequestError {
    let message = format!(
        "`wait` ({:?}) elapsed: pending item-lock requests are at the limit of {MAX_PENDING_LOCK_REQUESTS}; \
         retry later, or with a longer `wait`",
        job.operation.wait
    );
    RequestError::new(Reason::LimitReached, message).with("limit", MAX_PENDING_LOCK_REQUESTS)
}
