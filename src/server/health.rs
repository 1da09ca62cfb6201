//! Readiness, for gRPC health checks and the admin port.

use std::{fmt::Display, time::Duration};

use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};
use tonic_health::pb::{
    HealthCheckRequest, HealthCheckResponse, health_check_response::ServingStatus, health_server::Health,
};

use crate::{
    lock::Locks,
    model::RequestError,
    proto::{lock_service_server, stock_service_server},
    stock::Stock,
};

/// A health `Watch` polls for changes, which keeps it off the path of calls.
pub const HEALTH_POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct HealthChecker {
    pub locks: Locks,
    pub stock: Option<Stock>,
    /// False with `--stock-lock none`.
    pub stock_needs_zookeeper: bool,
    pub draining: CancellationToken,
}

impl HealthChecker {
    pub fn is_zookeeper_ready(&self) -> bool {
        self.locks.get_status().is_ready
    }

    /// Returns `None` without `--redis`.
    pub fn is_redis_ready(&self) -> Option<bool> {
        self.stock.as_ref().map(|stock| stock.get_unready_cause().is_none())
    }

    /// Returns each reason why the sidecar can't serve all of its configured RPCs.
    pub fn get_unready_causes(&self) -> Vec<String> {
        if self.draining.is_cancelled() {
            return vec!["the sidecar is shutting down".into()];
        }
        let causes = [
            (!self.is_zookeeper_ready()).then(|| format_cause("ZooKeeper", self.locks.get_unready_cause())),
            self.stock
                .as_ref()
                .and_then(Stock::get_unready_cause)
                .map(|cause| format_cause("Redis", Some(cause))),
        ];
        causes.into_iter().flatten().collect()
    }

    fn get_serving_status(&self, service: &str) -> ServingStatus {
        let is_serving = match service {
            "" => self.get_unready_causes().is_empty(),
            lock_service_server::SERVICE_NAME => self.is_zookeeper_ready(),
            stock_service_server::SERVICE_NAME => {
                self.is_redis_ready() == Some(true)
                    && (self.is_zookeeper_ready() || !self.stock_needs_zookeeper)
            }
            _ => return ServingStatus::ServiceUnknown,
        };
        if is_serving && !self.draining.is_cancelled() {
            ServingStatus::Serving
        } else {
            ServingStatus::NotServing
        }
    }
}

fn format_cause(server_name: &str, cause: Option<impl Display>) -> String {
    match cause {
        Some(cause) => format!("{server_name} is not ready: {cause}"),
        None => format!("{server_name} is not ready"),
    }
}

#[tonic::async_trait]
impl Health for HealthChecker {
    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        match self.get_serving_status(&request.get_ref().service) {
            ServingStatus::ServiceUnknown => Err(Status::not_found("the sidecar has no such service")),
            status => Ok(HealthCheckResponse { status: status.into() }.into()),
        }
    }

    async fn watch(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let initial_state = (self.clone(), request.into_inner().service, None);
        let changes = stream::try_unfold(initial_state, async |(health, service, last_status)| {
            loop {
                let status = health.get_serving_status(&service);
                if last_status != Some(status) {
                    let message = HealthCheckResponse { status: status.into() };
                    return Ok(Some((message, (health, service, Some(status)))));
                }
                if health.draining.is_cancelled() {
                    return Err(RequestError::shutting_down().into());
                }
                health.draining.run_until_cancelled(tokio::time::sleep(HEALTH_POLL_INTERVAL)).await;
            }
        });
        Ok(changes.boxed().into())
    }
}
