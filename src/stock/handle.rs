//! The callers' interface to the stock task.

use std::{sync::Arc, time::Instant};

use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, watch};

use super::{
    batcher::Command,
    job::{JobClass, JobState, ResponseReceiver},
    monitor::Readiness,
    operation::{Operation, StockResponse},
    page_reads::{PageReads, create_page_reads},
    redis::Redis,
    rollback::{self, Verifier},
};
use crate::{
    admission::{BUDGET, MemoryClass, Reservation, cost},
    model::{Reason, RequestError, Template, limits::MAX_PENDING_LINES},
};

/// Each class has its own limit on pending lines, so that none can exhaust another's.
#[derive(Clone, Copy, strum::EnumCount)]
pub(super) enum AdmissionClass {
    Interactive,
    Bulk,
    Expiry,
    Listing,
    /// Writes with a `lease_id`, which the pending writes may be waiting for.
    LeaseWrite,
}

impl AdmissionClass {
    fn select(class: JobClass, is_lease_write: bool) -> Self {
        match class {
            _ if is_lease_write => Self::LeaseWrite,
            JobClass::Interactive => Self::Interactive,
            JobClass::Bulk => Self::Bulk,
            JobClass::Expiry => Self::Expiry,
        }
    }
}

/// A cheap handle to the stock task.
#[derive(Clone)]
pub struct Stock {
    commands: mpsc::UnboundedSender<Command>,
    admission: Arc<[Arc<Semaphore>; <AdmissionClass as strum::EnumCount>::COUNT]>,
    pub(super) page_reads: Arc<PageReads>,
    lock_template: Option<Arc<Template>>,
    readiness: watch::Receiver<Readiness>,
    verifier: Arc<Verifier>,
    pub(super) redis: Arc<Redis>,
}

impl Stock {
    pub(super) fn new(
        commands: mpsc::UnboundedSender<Command>,
        verifier: Arc<Verifier>,
        readiness: watch::Receiver<Readiness>,
        lock_template: Option<Template>,
    ) -> Self {
        let admission = Arc::new(std::array::from_fn(|_| Arc::new(Semaphore::new(MAX_PENDING_LINES))));
        let (page_reads, redis) = (create_page_reads(), verifier.redis.clone());
        Self {
            commands,
            admission,
            page_reads,
            lock_template: lock_template.map(Arc::new),
            readiness,
            verifier,
            redis,
        }
    }

    /// Dropping the future cancels the operation, unless it has been sent to Redis.
    pub async fn run(
        &self,
        operation: Operation,
        class: JobClass,
        deadline: Option<Instant>,
    ) -> Result<StockResponse, RequestError> {
        let lock_name = self.get_lock_name(&operation);
        // The server has reserved the memory of a caller's operation.
        let _memory = (class == JobClass::Expiry)
            .then(|| BUDGET.reserve(MemoryClass::Expiry, cost::EXPIRY_BYTES))
            .transpose()?;
        let admission_class = AdmissionClass::select(class, operation.lease.is_some());
        let permit = self.admit_lines(admission_class, operation.lines.len())?;
        let receiver = self.submit(operation, class, Instant::now(), deadline, permit);
        receive_response(receiver, lock_name).await
    }

    /// Runs `operations` concurrently, the reads after the writes. The results are in the same order. Fails,
    /// having run none, unless all can be admitted.
    pub async fn run_all(
        &self,
        operations: impl Iterator<Item = Result<Operation, RequestError>>,
        class: JobClass,
        deadline: Option<Instant>,
    ) -> Result<Vec<Result<StockResponse, RequestError>>, RequestError> {
        let operations = Vec::from_iter(operations);
        let get_writes = || operations.iter().flatten().filter(|operation| operation.is_write());
        let is_lease_write = get_writes().next().is_some() && get_writes().all(|write| write.lease.is_some());
        self.admit_and_run_all(operations, AdmissionClass::select(class, is_lease_write), class, deadline)
            .await
    }

    pub(super) async fn admit_and_run_all(
        &self,
        operations: Vec<Result<Operation, RequestError>>,
        admission_class: AdmissionClass,
        class: JobClass,
        deadline: Option<Instant>,
    ) -> Result<Vec<Result<StockResponse, RequestError>>, RequestError> {
        let arrived_at = Instant::now();
        let line_count = operations.iter().flatten().map(|operation| operation.lines.len()).sum();
        let mut permits = self.admit_lines(admission_class, line_count)?;
        let mut submit = |operation: Operation| {
            let permit = permits.split(operation.lines.len()).expect("every line has a permit");
            self.submit(operation, class, arrived_at, deadline, permit)
        };
        let (mut writes, mut reads) = (Vec::with_capacity(operations.len()), Vec::new());
        for (index, operation) in operations.into_iter().enumerate() {
            match operation {
                Ok(read) if !read.is_write() => reads.push((index, read)),
                write => writes.push(write.and_then(&mut submit)),
            }
        }
        // Not preallocated, so that a waiting call holds no memory for its results.
        let mut write_results = Vec::new();
        for receiver in writes {
            write_results.push(receive_response(receiver, None).await);
        }
        if reads.is_empty() {
            return Ok(write_results);
        }
        let reads = Vec::from_iter(
            reads.into_iter().map(|(index, read)| (index, self.get_lock_name(&read), submit(read))),
        );
        let (mut write_results, mut results) = (write_results.into_iter(), Vec::new());
        let mut memory = BUDGET.create_reservation(MemoryClass::Read);
        for (index, lock_name, receiver) in reads {
            results.extend(write_results.by_ref().take(index - results.len()));
            let result = receive_response(receiver, lock_name).await;
            results.push(result.and_then(|response| reserve_for_cart(&mut memory, response)));
        }
        results.extend(write_results);
        Ok(results)
    }

    /// Fails if `line_count` lines of `class`, without a `lease_id`, would not be admitted now.
    pub fn check_capacity(&self, class: JobClass, line_count: usize) -> Result<(), RequestError> {
        self.admit_lines(AdmissionClass::select(class, false), line_count).map(drop)
    }

    /// Resumes all items at their present counts. Returns whether there was a rollback.
    pub async fn accept_rollback(&self) -> Result<bool, RequestError> {
        let accepted = rollback::accept_rollback(&self.verifier).await.map_err(|cause| {
            let message = format!("{cause}. The call is idempotent, so retry it");
            RequestError::new(Reason::RedisUnavailable, message)
        })?;
        if accepted {
            tracing::warn!(
                "a caller accepted the Redis rollback; items are for sale at their present counts"
            );
        }
        Ok(accepted)
    }

    /// Why some Redis primary accepts no writes, if one does not.
    pub fn get_unready_cause(&self) -> Option<String> {
        self.readiness.borrow().as_ref().err().map(ToString::to_string)
    }

    /// Rejects new operations and those that wait for a lock, completes the others, releases the cached
    /// leases, and saves the checkpoints. Returns within twelve seconds.
    pub async fn drain(&self) {
        self.admission.iter().for_each(|permits| permits.close());
        _ = self.commands.send(Command::Drain);
        self.commands.closed().await;
    }

    pub(super) fn has_locks(&self) -> bool {
        self.lock_template.is_some()
    }

    /// The `lock_name` for the response to a read.
    fn get_lock_name(&self, operation: &Operation) -> Option<String> {
        let template = self.lock_template.as_ref().filter(|_| !operation.is_write())?;
        Some(template.fill(operation.get_first_stock_id()))
    }

    fn admit_lines(
        &self,
        class: AdmissionClass,
        line_count: usize,
    ) -> Result<OwnedSemaphorePermit, RequestError> {
        let permits = &self.admission[class as usize];
        permits.clone().try_acquire_many_owned(line_count as u32).map_err(|_| {
            if permits.is_closed() {
                return RequestError::shutting_down();
            }
            let message = if line_count > MAX_PENDING_LINES {
                format!("the batch has {line_count} lines, and the limit is {MAX_PENDING_LINES}; split it")
            } else {
                format!("pending stock operations are at the limit of {MAX_PENDING_LINES}; retry later")
            };
            RequestError::new(Reason::LimitReached, message).with("limit", MAX_PENDING_LINES)
        })
    }

    fn submit(
        &self,
        operation: Operation,
        class: JobClass,
        arrived_at: Instant,
        deadline: Option<Instant>,
        permit: OwnedSemaphorePermit,
    ) -> Result<ResponseReceiver, RequestError> {
        let slot = self.redis.keys.find_common_slot(&operation.lines)?;
        let (job, receiver) = JobState::create(operation, class, slot, arrived_at, deadline, permit);
        _ = self.commands.send(Command::Run(job));
        Ok(receiver)
    }
}

/// Adds the cart that a lookup returned to `memory`. The size of the request does not predict it.
fn reserve_for_cart(
    memory: &mut Reservation,
    response: StockResponse,
) -> Result<StockResponse, RequestError> {
    if let StockResponse::Lookup(lookup) = &response
        && lookup.items.len() > 1
    {
        let id_bytes: usize = lookup.items.iter().map(|line| line.stock_id.len()).sum();
        let cart_bytes = lookup.items.len() * cost::CART_LINE_BYTES + id_bytes * cost::BYTES_PER_REQUEST_BYTE;
        let byte_count = memory.get_byte_count() + cart_bytes;
        if !memory.try_resize(MemoryClass::Read, byte_count) {
            return Err(BUDGET.build_limit_error(MemoryClass::Read, byte_count));
        }
    }
    Ok(response)
}

async fn receive_response(
    receiver: Result<ResponseReceiver, RequestError>,
    lock_name: Option<String>,
) -> Result<StockResponse, RequestError> {
    let mut response = receiver?.await.map_err(|_| RequestError::shutting_down())??;
    if let (StockResponse::Get(item), Some(lock_name)) = (&mut response, lock_name) {
        item.lock_name = lock_name;
    }
    Ok(response)
}
