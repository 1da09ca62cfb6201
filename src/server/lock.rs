//! `LockService`: validates requests, and passes them to the lock task and the inspector.

use std::{
    num::NonZeroU32,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{
    FutureExt, StreamExt, TryFutureExt, TryStreamExt,
    future::{self, BoxFuture},
    stream::{self, BoxStream},
};
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};

use super::{fields, peer::Peer};
use crate::{
    lock::{Hold, IdempotentRequests, Inspector, LockEvent, LockRequest, Locks, MinHold, data::ForceRelease},
    model::{Lease, LeaseId, LockName, Mode, Owner, RequestError, check_text, limits},
    proto,
    proto::lock_service_server::LockService,
};

type RpcResult<T> = Result<Response<T>, Status>;
type ResponseStream<T> = BoxStream<'static, Result<T, Status>>;

pub struct LockApi {
    pub locks: Locks,
    pub idempotent_requests: IdempotentRequests,
    pub inspector: Inspector,
    /// Applies when a request's `owner` is empty.
    pub default_owner: Owner,
    pub draining: CancellationToken,
}

impl LockApi {
    fn parse_request(
        &self,
        request: &proto::AcquireRequest,
        response_deadline: Option<Instant>,
    ) -> Result<LockRequest, RequestError> {
        let parent = Some(&*request.parent_lease_id).filter(|id| !id.is_empty());
        Ok(LockRequest {
            names: parse_names(&request.name, &request.names)?,
            mode: parse_mode(request.mode, request.permits)?,
            wait: fields::parse_duration("wait", request.wait, limits::MAX_WAIT)?,
            response_deadline,
            ttl: parse_ttl(request.ttl)?,
            owner: if request.owner.is_empty() {
                self.default_owner.clone()
            } else {
                Owner::new(&request.owner)?
            },
            parent: parent.map(|id| require_lease_id("parent_lease_id", id)).transpose()?,
        })
    }

    fn start_acquire(
        &self,
        message: proto::AcquireRequest,
        response_deadline: Option<Instant>,
        received_at: Instant,
    ) -> Result<BoxFuture<'_, RpcResult<proto::AcquireResponse>>, RequestError> {
        let mut request = self.parse_request(&message, response_deadline)?;
        request.wait.get_or_insert(limits::DEFAULT_WAIT);
        let min_hold = parse_min_hold(message.min_hold)?;
        let build_response = move |lease: Result<Lease, RequestError>| {
            Ok(proto::AcquireResponse { lease: Some(to_proto_lease(&lease?, received_at)) }.into())
        };
        let request_id = message.request_id;
        if !request_id.is_empty() {
            check_text("request_id", &request_id, limits::MAX_ID_BYTES)?;
            let lease = async move { self.idempotent_requests.acquire(&request_id, request, min_hold).await };
            return Ok(lease.map(build_response).boxed());
        }
        let min_hold = MinHold::new(&self.locks, &request, min_hold)?;
        let pending_lease = self.locks.acquire(request)?;
        Ok(match min_hold {
            None => pending_lease.map(build_response).boxed(),
            Some(min_hold) => pending_lease
                .and_then(async |lease| min_hold.start(&lease).await.map(|()| lease))
                .map(build_response)
                .boxed(),
        })
    }
}

#[tonic::async_trait]
impl LockService for LockApi {
    type HoldStream = ResponseStream<proto::HoldResponse>;
    type WatchLockStream = ResponseStream<proto::WatchLockResponse>;

    /// Not an `async fn`, whose future would reserve memory for the whole request while the call waits.
    fn acquire<'api: 'call, 'call>(
        &'api self,
        request: Request<proto::AcquireRequest>,
    ) -> BoxFuture<'call, RpcResult<proto::AcquireResponse>> {
        let received_at = Instant::now();
        let response_deadline = fields::get_response_deadline(request.metadata(), received_at);
        self.start_acquire(request.into_inner(), response_deadline, received_at)
            .unwrap_or_else(|error| future::err(error.into()).boxed())
    }

    async fn renew(&self, request: Request<proto::RenewRequest>) -> RpcResult<proto::RenewResponse> {
        let (received_at, request) = (Instant::now(), request.into_inner());
        let ttl = parse_ttl(request.ttl)?;
        let lease = self.locks.renew(require_lease_id("lease_id", &request.lease_id)?, ttl).await?;
        Ok(proto::RenewResponse { lease: Some(to_proto_lease(&lease, received_at)) }.into())
    }

    async fn release(&self, request: Request<proto::ReleaseRequest>) -> RpcResult<proto::ReleaseResponse> {
        let lease = parse_lease_id("lease_id", &request.into_inner().lease_id)?;
        let released = match lease {
            Some(lease) => self.locks.release(lease).await?,
            None => false,
        };
        Ok(proto::ReleaseResponse { released: Some(released) }.into())
    }

    async fn hold(&self, request: Request<proto::HoldRequest>) -> RpcResult<Self::HoldStream> {
        let received_at = Instant::now();
        let response_deadline = fields::get_response_deadline(request.metadata(), received_at);
        let peer = request.extensions().get().cloned();
        let proto::HoldRequest { name, mode, wait, owner, permits, names, min_hold, max_hold } =
            request.into_inner();
        let request = proto::AcquireRequest { name, mode, wait, owner, permits, names, ..Default::default() };
        let request = self.parse_request(&request, response_deadline)?;
        let min_hold = parse_min_hold(min_hold)?;
        let max_hold = parse_max_hold(max_hold, min_hold)?;
        let min_hold = MinHold::new(&self.locks, &request, min_hold)?;
        let hold = self.locks.hold(request)?;
        if let Some(max_hold) = max_hold {
            hold.revoke_after(max_hold);
        }
        let state = HoldStreamState { hold, min_hold, peer, received_at };
        let messages = stream::unfold(state, async |mut state| Some((state.next_response().await?, state)));
        Ok(messages.boxed().into())
    }

    async fn inspect_lock(
        &self,
        request: Request<proto::InspectLockRequest>,
    ) -> RpcResult<proto::InspectLockResponse> {
        Ok(self.inspector.inspect(&LockName::new(&request.into_inner().name)?).await?.into())
    }

    async fn list_locks(
        &self,
        request: Request<proto::ListLocksRequest>,
    ) -> RpcResult<proto::ListLocksResponse> {
        Ok(self.inspector.list(request.into_inner()).await?.into())
    }

    async fn watch_lock(
        &self,
        request: Request<proto::WatchLockRequest>,
    ) -> RpcResult<Self::WatchLockStream> {
        let changes = self.inspector.watch(LockName::new(&request.into_inner().name)?).await?;
        let until_drain = changes.take_until(self.draining.clone().cancelled_owned());
        let shutdown_error = stream::iter([Err(RequestError::shutting_down())]);
        Ok(until_drain.chain(shutdown_error).map_err(Status::from).boxed().into())
    }

    async fn force_release(
        &self,
        request: Request<proto::ForceReleaseRequest>,
    ) -> RpcResult<proto::ForceReleaseResponse> {
        let proto::ForceReleaseRequest { name, fencing_token, reason, requester } = request.into_inner();
        let requester = if requester.is_empty() { self.default_owner.to_string() } else { requester };
        check_text("requester", &requester, limits::MAX_OWNER_BYTES)?;
        if !reason.is_empty() {
            check_text("reason", &reason, limits::MAX_FORCE_RELEASE_REASON_BYTES)?;
        }
        let request = ForceRelease { token: fencing_token, requester, reason };
        Ok(self.inspector.force_release(&LockName::new(&name)?, &request).await?.into())
    }
}

/// The state of a `Hold` stream. It is dropped when the call or its connection ends.
struct HoldStreamState {
    hold: Hold,
    /// `None` once it has started.
    min_hold: Option<Box<MinHold>>,
    peer: Option<Arc<Peer>>,
    received_at: Instant,
}

impl HoldStreamState {
    async fn next_response(&mut self) -> Option<Result<proto::HoldResponse, Status>> {
        let (lease, at_risk) = loop {
            match self.hold.receive_event().await? {
                LockEvent::Held(lease) => break (lease, false),
                LockEvent::AtRisk(lease) => break (lease, true),
                LockEvent::Ended(error) => return Some(Err(error.into())),
                LockEvent::Contended | LockEvent::Excluded(_) => {}
            }
        };
        if let Some(min_hold) = self.min_hold.take()
            && let Err(error) = Box::pin(min_hold.start(&lease)).await
        {
            return Some(Err(error.into()));
        }
        Some(Ok(proto::HoldResponse { lease: Some(to_proto_lease(&lease, self.received_at)), at_risk }))
    }
}

impl Drop for HoldStreamState {
    /// A silent client may still be using the lock, so its lease runs until it expires.
    fn drop(&mut self) {
        if self.peer.as_ref().is_none_or(|peer| peer.is_silent()) {
            self.hold.abandon();
        }
    }
}

fn parse_names(name: &str, names: &[String]) -> Result<Arc<[LockName]>, RequestError> {
    if names.is_empty() {
        return Ok(Arc::new([LockName::new(name)?]));
    }
    if !name.is_empty() {
        return Err(RequestError::invalid("names", "is set together with name; give one or the other"));
    }
    let parse_name =
        |name: &String| check_text("names", name, limits::MAX_LOCK_NAME_BYTES).and(LockName::new(name));
    names.iter().map(parse_name).collect()
}

fn parse_mode(number: i32, permits: Option<i32>) -> Result<Mode, RequestError> {
    let Ok(mode) = proto::LockMode::try_from(number) else {
        let problem = format!("is {number}; give LOCK_MODE_EXCLUSIVE or LOCK_MODE_SHARED");
        return Err(RequestError::invalid("mode", problem));
    };
    match (mode, permits) {
        (proto::LockMode::Shared, None) => Ok(Mode::Shared),
        (proto::LockMode::Shared, Some(_)) => Err(RequestError::invalid(
            "permits",
            "is set on a shared lock, which has no permit count; omit permits or mode",
        )),
        (_, None) => Ok(Mode::Exclusive),
        (_, Some(permits)) => {
            u32::try_from(permits).ok().and_then(NonZeroU32::new).map(Mode::Semaphore).ok_or_else(|| {
                RequestError::invalid(
                    "permits",
                    format_args!("is {permits}; give 1 to {}", limits::MAX_PERMITS),
                )
            })
        }
    }
}

/// The engine enforces the maximum `ttl`, which depends on the negotiated session timeout.
fn parse_ttl(value: Option<prost_types::Duration>) -> Result<Option<Duration>, RequestError> {
    fields::parse_duration("ttl", value, Duration::MAX)
}

fn parse_min_hold(value: Option<prost_types::Duration>) -> Result<Option<Duration>, RequestError> {
    fields::parse_duration("min_hold", value, limits::MAX_HOLD_DURATION)
}

fn parse_max_hold(
    value: Option<prost_types::Duration>,
    min_hold: Option<Duration>,
) -> Result<Option<Duration>, RequestError> {
    match fields::parse_duration("max_hold", value, limits::MAX_HOLD_DURATION)? {
        Some(Duration::ZERO) => Err(RequestError::invalid("max_hold", "is zero; omit it for no limit")),
        Some(max_hold) if min_hold > Some(max_hold) => {
            Err(RequestError::invalid("min_hold", "is longer than max_hold"))
        }
        max_hold => Ok(max_hold),
    }
}

fn parse_lease_id(field: &str, text: &str) -> Result<Option<LeaseId>, RequestError> {
    check_text(field, text, limits::MAX_LEASE_ID_BYTES).map(|()| LeaseId::parse(text))
}

fn require_lease_id(field: &str, text: &str) -> Result<LeaseId, RequestError> {
    parse_lease_id(field, text)?.ok_or_else(|| fields::build_unknown_lease_error(field))
}

fn to_proto_lease(lease: &Lease, received_at: Instant) -> proto::Lease {
    let multiple_names = lease.names.iter().filter(|_| lease.names.len() > 1);
    proto::Lease {
        lease_id: lease.id.expose_secret(),
        name: lease.names[0].to_string(),
        fencing_token: lease.token,
        ttl: Some(crate::proto::to_proto_duration(lease.valid_until - lease.issued_at.max(received_at))),
        elapsed: Some(crate::proto::to_proto_duration(
            lease.issued_at.saturating_duration_since(received_at),
        )),
        fencing_tokens: multiple_names.map(|name| (name.to_string(), lease.token)).collect(),
    }
}
