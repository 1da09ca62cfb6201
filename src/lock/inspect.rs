//! Reads locks' holders and waiters from ZooKeeper, so that any sidecar can report on every lock.

use std::{collections::BTreeMap, sync::Arc, time::SystemTime};

use futures_util::{StreamExt, stream::BoxStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{
    data::ForceRelease,
    engine::PUBLISH_DELAY,
    holder_watch::HolderWatches,
    namespace::Namespace,
    queue::Queue,
    snapshot::{Snapshot, check_list_access, get_children},
};
use crate::{
    admission::ReadCoalescer,
    model::{LockName, Reason, RequestError, check_text, limits},
    proto::{
        ForceReleaseResponse, Holder, InspectLockResponse, ListLocksRequest, ListLocksResponse, LockSummary,
        WatchLockResponse,
    },
    telemetry::audit::{AuditedLease, log_force_release},
    zookeeper::{Observer, Query},
};

const DEFAULT_PAGE_SIZE: usize = 100;
const MAX_FORCE_RELEASE_ATTEMPTS: usize = 5;
/// How often a snapshot with an unpublished holder is read again. Short holds are never published.
const MAX_INSPECT_RETRIES: usize = 4;
/// Higher, since `NO_SUCH_HOLDER` tells the operator that the lease has ended.
const MAX_FORCE_RELEASE_RETRIES: usize = 40;
/// Each listing holds the names of all locks.
const MAX_CONCURRENT_LISTINGS: usize = 2;
/// Each snapshot holds a lock's whole queue.
const MAX_CONCURRENT_SNAPSHOTS: usize = 8;
/// How many names a listing resolves before it yields.
const NAMES_PER_STEP: usize = 1_000;

#[derive(Clone, PartialEq, Eq, Hash)]
struct PageQuery {
    prefix: String,
    page_token: String,
    page_size: usize,
}

#[derive(Clone)]
pub struct Inspector {
    observer: Observer,
    namespace: Arc<Namespace>,
    admission: Arc<Semaphore>,
    pages: Arc<ReadCoalescer<PageQuery, ListLocksResponse>>,
    /// By path and maximum number of waiters.
    snapshots: Arc<ReadCoalescer<(String, usize), Arc<Snapshot>>>,
    watches: Arc<HolderWatches>,
}

impl Inspector {
    pub(super) fn new(observer: Observer, namespace: Namespace) -> Self {
        Self {
            pages: ReadCoalescer::new(MAX_CONCURRENT_LISTINGS),
            snapshots: ReadCoalescer::new(MAX_CONCURRENT_SNAPSHOTS),
            watches: HolderWatches::new(observer.clone()),
            observer,
            namespace: Arc::new(namespace),
            admission: Arc::new(Semaphore::new(limits::MAX_INSPECTIONS)),
        }
    }

    pub async fn inspect(&self, name: &LockName) -> Result<InspectLockResponse, RequestError> {
        let _permit = self.acquire_permit()?;
        let path = self.namespace.resolve_path(name)?;
        let snapshot = self
            .read_snapshot(
                &path,
                limits::MAX_LOCK_PAGE_SIZE,
                MAX_INSPECT_RETRIES,
                Snapshot::is_fully_published,
            )
            .await?;
        Ok(snapshot.build_response(path, SystemTime::now()))
    }

    pub async fn list(&self, request: ListLocksRequest) -> Result<ListLocksResponse, RequestError> {
        let _permit = self.acquire_permit()?;
        let page_size = match usize::try_from(request.page_size) {
            Ok(0) => DEFAULT_PAGE_SIZE,
            Ok(size @ ..=limits::MAX_LOCK_PAGE_SIZE) => size,
            _ => {
                return Err(RequestError::invalid(
                    "page_size",
                    format_args!("must be 1 to {}", limits::MAX_LOCK_PAGE_SIZE),
                ));
            }
        };
        for (field, text) in [("prefix", &request.prefix), ("page_token", &request.page_token)] {
            if !text.is_empty() {
                check_text(field, text, limits::MAX_LOCK_NAME_BYTES)?;
            }
        }
        let query = PageQuery { prefix: request.prefix, page_token: request.page_token, page_size };
        let inspector = self.clone();
        self.pages.read(query, async move |query| inspector.read_page(query).await).await
    }

    async fn read_page(&self, query: PageQuery) -> Result<ListLocksResponse, RequestError> {
        let page_size = query.page_size;
        let candidates = Vec::from_iter(self.list_lock_paths(&query).await?);
        let mut locks = Vec::new();
        for chunk in candidates.chunks(page_size + 1) {
            let queries: Vec<_> = chunk.iter().map(|(_, path)| Query::Children(path.clone())).collect();
            for ((name, _), result) in chunk.iter().zip(self.observer.read_queries(&queries).await?) {
                let queue = Queue::new(get_children(&result));
                let (holding, contender_count) =
                    (queue.count_holders() as i32, queue.contenders().len() as i32);
                if contender_count > 0 {
                    locks.push(LockSummary {
                        name: name.clone(),
                        holding: Some(holding),
                        waiting: Some(contender_count - holding),
                    });
                }
            }
            if locks.len() > page_size {
                locks.truncate(page_size);
                return Ok(ListLocksResponse { next_page_token: locks[page_size - 1].name.clone(), locks });
            }
        }
        Ok(ListLocksResponse { locks, next_page_token: String::new() })
    }

    /// The path of each name that has a znode, from the start of the page on.
    async fn list_lock_paths(&self, query: &PageQuery) -> Result<BTreeMap<String, String>, RequestError> {
        self.observer.sync_with_leader().await?;
        let directories = self.namespace.list_directories();
        let queries = directories
            .iter()
            .map(|(path, _)| Query::Children(if path.is_empty() { "/" } else { path }.into()));
        let results = self.observer.read_queries(&queries.collect::<Vec<_>>()).await?;
        for ((path, _), result) in directories.iter().zip(&results) {
            // Another service may allow locks under its path without allowing a listing of it.
            if path == self.namespace.root() {
                check_list_access(path, result)?;
            }
        }
        let mut paths = BTreeMap::new();
        for ((directory, suffix), result) in directories.iter().zip(&results) {
            for children in get_children(result).chunks(NAMES_PER_STEP) {
                paths.extend(children.iter().filter_map(|child| {
                    let path = format!("{directory}/{child}{suffix}");
                    let name = self.namespace.resolve_name(&path)?;
                    (name.starts_with(&query.prefix) && name > query.page_token).then_some((name, path))
                }));
                tokio::task::yield_now().await;
            }
        }
        Ok(paths)
    }

    pub async fn watch(
        &self,
        name: LockName,
    ) -> Result<BoxStream<'static, Result<WatchLockResponse, RequestError>>, RequestError> {
        let (permit, path) = (self.acquire_permit()?, self.namespace.resolve_path(&name)?);
        self.read_snapshot(&path, 0, MAX_INSPECT_RETRIES, Snapshot::is_fully_published).await?;
        let watch = self.watches.subscribe(path, permit);
        let messages = futures_util::stream::try_unfold(watch, |mut watch| async move {
            let holders = watch.wait_for_change().await?;
            Ok(Some((WatchLockResponse { holders }, watch)))
        });
        Ok(messages.boxed())
    }

    pub async fn force_release(
        &self,
        name: &LockName,
        request: &ForceRelease,
    ) -> Result<ForceReleaseResponse, RequestError> {
        let token = request.token;
        let _permit = self.acquire_permit()?;
        let path = self.namespace.resolve_path(name)?;
        if token < 0 {
            return Err(RequestError::invalid(
                "fencing_token",
                "is negative; InspectLock shows the holder's token",
            ));
        }
        for _ in 0..MAX_FORCE_RELEASE_ATTEMPTS {
            let snapshot = self
                .read_snapshot(&path, 0, MAX_FORCE_RELEASE_RETRIES, |snapshot| {
                    !snapshot.may_publish_token(token)
                })
                .await?;
            let (znode, version, mut data) = snapshot.build_force_release(name, token)?;
            data.record_force_release(request.clone());
            if self.observer.replace_data(&format!("{path}/{znode}"), &data.encode(), version).await? {
                let holder =
                    snapshot.iter_holders(SystemTime::now()).find(|holder| holder.fencing_token == token);
                let holder = holder.map(|holder| Holder { force_release_requested: true, ..holder });
                let owner = holder.as_ref().map_or("", |holder| &holder.owner);
                let lease = AuditedLease { names: std::slice::from_ref(name), owner, token };
                log_force_release("force-release requested", &lease, &request.requester, &request.reason);
                return Ok(ForceReleaseResponse { holder });
            }
        }
        Err(RequestError::new(
            Reason::ZookeeperUnavailable,
            "the holder's znode changed during each attempt; retry the request",
        ))
    }

    /// Retries until `is_complete`, at most `max_retries` times, so that a new holder has time to be published.
    async fn read_snapshot(
        &self,
        path: &str,
        max_waiters: usize,
        max_retries: usize,
        is_complete: impl Fn(&Snapshot) -> bool,
    ) -> Result<Arc<Snapshot>, RequestError> {
        let mut delays = std::iter::repeat_n(PUBLISH_DELAY / 2, max_retries);
        loop {
            let observer = self.observer.clone();
            let read = async move |(path, max_waiters): (String, usize)| {
                observer.sync_with_leader().await?;
                let listing = observer.read_queries(&[Query::Children(path.clone())]).await?;
                Snapshot::read(&observer, &path, &listing[0], max_waiters).await.map(Arc::new)
            };
            let snapshot = self.snapshots.read((path.into(), max_waiters), read).await?;
            match delays.next().filter(|_| !is_complete(&snapshot)) {
                Some(delay) => tokio::time::sleep(delay).await,
                None => return Ok(snapshot),
            }
        }
    }

    fn acquire_permit(&self) -> Result<OwnedSemaphorePermit, RequestError> {
        self.admission.clone().try_acquire_owned().map_err(|_| {
            let limit = limits::MAX_INSPECTIONS;
            let message =
                format!("this sidecar is at its limit of {limit} concurrent inspections and watches");
            RequestError::new(Reason::LimitReached, message).with("limit", limit)
        })
    }
}
