//! Connects the lock and stock tasks to the listeners, and shuts them down in order.

use std::{io, time::Duration};

use futures_util::future::{self, OptionFuture, join};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tower::Service;

use super::{
    admin,
    call::Call,
    connection::HttpServer,
    connection_limit::ConnectionLimit,
    credentials::Credentials,
    health::HealthChecker,
    layers::json_guard::HostPolicy,
    listener::Listener,
    lock::LockApi,
    method::MethodTable,
    peer::KeepAlive,
    router::Router,
    stack::{StackState, build_stack},
    stock::StockApi,
};
use crate::{
    admission::{BUDGET, monitor_resident_size},
    config::{CredentialFileError, Ensemble, ListenAddress, SidecarConfig},
    lock::{self, IdempotentRequests},
    model::Owner,
    stock,
    telemetry::traces,
};

/// Bounds each of the two flushes after a drain: the last responses, and then the last spans.
pub const FINAL_FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum SidecarError {
    #[error(
        "--listen {0} would let anyone on the network take locks and change stock. Add --token-file or \
         --tls-client-ca, or listen on 127.0.0.1 or unix:PATH"
    )]
    UnauthenticatedPublicListener(ListenAddress),
    #[error("can't listen on {address}: {cause}. Choose another address with {flag}")]
    Bind { flag: &'static str, address: ListenAddress, cause: io::Error },
    #[error(transparent)]
    Credentials(#[from] CredentialFileError),
    #[error("can't use --otlp-endpoint: {0}")]
    Traces(String),
    #[error(transparent)]
    Locks(#[from] lock::StartError),
    #[error(transparent)]
    Stock(#[from] stock::StartError),
    #[error("the {0} task exited unexpectedly")]
    TaskExited(&'static str),
}

/// A sidecar that has bound its listeners, and has not yet connected to ZooKeeper or Redis.
pub struct BoundSidecar {
    config: SidecarConfig,
    credentials: Credentials,
    api_listener: Listener,
    admin_listener: Listener,
}

/// A running sidecar. A process has at most one.
pub struct Sidecar {
    pub address: ListenAddress,
    pub admin_address: ListenAddress,
    pub health: HealthChecker,
    server: HttpServer,
    lock_task: JoinHandle<()>,
    stock_task: Option<JoinHandle<()>>,
}

impl BoundSidecar {
    pub async fn bind(config: SidecarConfig) -> Result<Self, SidecarError> {
        let (address, access) = (&config.callers.listen, &config.callers.access);
        if address.is_public() && access.token_file.is_none() && access.tls_client_ca.is_none() {
            return Err(SidecarError::UnauthenticatedPublicListener(address.clone()));
        }
        if address.is_public() && access.tls_cert.is_none() {
            tracing::warn!("tokens and lease ids cross the network unencrypted; --tls-cert turns TLS on");
        }
        let bind_listener = async |flag, address: &ListenAddress| {
            let result = Listener::bind(address).await;
            result.map_err(|cause| SidecarError::Bind { flag, address: address.clone(), cause })
        };
        Ok(Self {
            credentials: Credentials::load(access)?,
            api_listener: bind_listener("--listen", address).await?,
            admin_listener: bind_listener("--admin-listen", &config.callers.admin_listen).await?,
            config,
        })
    }

    /// Returns without waiting for ZooKeeper or Redis.
    pub fn start(self, ensemble: &Ensemble, redis_url: Option<&str>) -> Result<Sidecar, SidecarError> {
        let Self { config, credentials, api_listener, admin_listener } = self;
        if let Some(endpoint) = &config.telemetry.otlp_endpoint {
            traces::start_exporter(endpoint).map_err(|error| SidecarError::Traces(error.to_string()))?;
        }
        BUDGET.set_limit(config.callers.max_memory);
        tokio::spawn(monitor_resident_size());
        let (locks, inspector, lock_task) = lock::start(ensemble, &config.zookeeper, &config.locks)?;
        let default_owner = config.callers.owner.unwrap_or_else(get_host_name);
        let stock = redis_url
            .map(|url| stock::start(url, &config.redis, &config.stock, locks.clone(), &default_owner));
        let (stock, stock_task) = stock.transpose()?.unzip();
        let draining = CancellationToken::new();
        let health = HealthChecker {
            locks: locks.clone(),
            stock: stock.clone(),
            stock_needs_zookeeper: config.stock.stock_lock.0.is_some(),
            draining: draining.clone(),
        };
        let idempotent_requests = IdempotentRequests::new(locks.clone());
        let lock_api = LockApi { locks, idempotent_requests, inspector, default_owner, draining };
        let router = Router::new(lock_api, StockApi::new(stock), health.clone());

        let (address, admin_address) = (api_listener.address.clone(), admin_listener.address.clone());
        let server = HttpServer::new(KeepAlive::from_session_timeout(config.zookeeper.session_timeout));
        serve_api(&server, api_listener, credentials, &health, router);
        serve_admin(&server, admin_listener, health.clone());
        Ok(Sidecar { address, admin_address, health, server, lock_task, stock_task })
    }
}

impl Sidecar {
    /// Serves until `shutdown` completes, and then drains. The listeners stay open during the drain, so that
    /// holders can call `Release`.
    pub async fn serve_until(
        self,
        shutdown: impl Future<Output = ()>,
        drain_timeout: Duration,
    ) -> Result<(), SidecarError> {
        let Self { health, server, lock_task, stock_task, .. } = self;
        tokio::select! {
            () = shutdown => {}
            _ = lock_task => return Err(SidecarError::TaskExited("lock")),
            Some(_) = OptionFuture::from(stock_task) => return Err(SidecarError::TaskExited("stock")),
        }
        tracing::info!(leases = health.locks.get_status().lease_count, "draining");
        health.draining.cancel();
        let stock_drain = OptionFuture::from(health.stock.as_ref().map(stock::Stock::drain));
        _ = tokio::time::timeout(drain_timeout, join(health.locks.drain(), stock_drain)).await;
        server.close(FINAL_FLUSH_TIMEOUT).await;
        traces::flush_spans(FINAL_FLUSH_TIMEOUT).await;
        Ok(())
    }
}

fn serve_api(
    server: &HttpServer,
    listener: Listener,
    credentials: Credentials,
    health: &HealthChecker,
    router: Router,
) {
    // With TLS, the client's certificate check defeats DNS rebinding.
    let is_plaintext_loopback = listener.address.is_loopback() && credentials.get_tls_acceptor().is_none();
    let state: &StackState = Box::leak(Box::new(StackState {
        methods: MethodTable::from_descriptors(),
        host_policy: if is_plaintext_loopback { HostPolicy::LoopbackOnly } else { HostPolicy::Any },
        credentials,
        draining: health.draining.clone(),
        stock: health.stock.clone(),
        router,
    }));
    let stack = build_stack(state);
    server.spawn_accept_loop(
        listener,
        ConnectionLimit::for_api(),
        || state.credentials.get_tls_acceptor(),
        move |request, peer| stack.clone().call(Call::new(request, &state.methods, peer)),
    );
}

fn serve_admin(server: &HttpServer, listener: Listener, health: HealthChecker) {
    server.spawn_accept_loop(
        listener,
        ConnectionLimit::for_admin(),
        || None,
        move |request, _| future::ok(admin::handle_request(&health, request.uri().path())),
    );
}

fn get_host_name() -> Owner {
    let name = nix::unistd::gethostname().unwrap_or_default();
    Owner::new(&name.to_string_lossy()).or_else(|_| Owner::new("lockusher")).expect("the fallback is valid")
}
