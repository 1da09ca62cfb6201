//! A client for any transport.

use tonic::Status;

use super::{
    grpc::{GrpcConnection, ResponseStream},
    json::JsonConnection,
    rpc::Rpc,
    workload::Protocol,
};
use crate::client::{ConnectError, Connection, Connector};

/// One caller's client of a server.
pub enum RpcClient {
    Grpc(GrpcConnection),
    Json(JsonConnection),
    Tonic(Connection),
}

impl RpcClient {
    /// Opens a gRPC client on a dedicated connection.
    pub async fn connect(server: &Connector) -> Result<Self, ConnectError> {
        GrpcConnection::open(server).await.map(Self::Grpc)
    }

    /// Opens one client per caller, round-robin over `servers`. The gRPC clients of a server share a
    /// connection.
    pub async fn connect_all(
        servers: &[Connector],
        callers: usize,
        protocol: Protocol,
    ) -> Result<Vec<Self>, ConnectError> {
        let mut clients = Vec::with_capacity(callers);
        for (index, server) in servers.iter().cycle().take(callers).enumerate() {
            clients.push(match (clients.get(index % servers.len()).and_then(Self::try_clone), protocol) {
                (Some(client), _) => client,
                (None, Protocol::Grpc) => Self::connect(server).await?,
                (None, Protocol::Json) => Self::Json(JsonConnection::open(server).await?),
                (None, Protocol::Tonic) => Self::Tonic(server.connect().await?),
            });
        }
        Ok(clients)
    }

    /// Returns another client on the same connection, or `None` for HTTP/1.1, which has no multiplexing.
    pub fn try_clone(&self) -> Option<Self> {
        match self {
            Self::Grpc(connection) => Some(Self::Grpc(connection.clone())),
            Self::Json(_) => None,
            Self::Tonic(connection) => Some(Self::Tonic(connection.clone())),
        }
    }

    pub async fn call<R: Rpc>(&mut self, request: &R) -> Result<R::Response, Status> {
        match self {
            Self::Json(connection) => Box::pin(connection.call(request)).await,
            Self::Tonic(connection) => {
                Ok(Box::pin(request.clone().call_with_tonic(connection.clone())).await?.into_inner())
            }
            Self::Grpc(connection) => {
                let mut responses = connection.send(request).await?;
                let response = responses.next().await?;
                responses.read_to_end().await?;
                Ok(response)
            }
        }
    }

    /// Starts a server-streaming call. Dropping the stream cancels the call.
    pub async fn open_stream(&mut self, request: &impl Rpc) -> Result<ResponseStream, Status> {
        match self {
            Self::Json(_) | Self::Tonic(_) => {
                Err(Status::unimplemented("streaming calls require `--protocol grpc`"))
            }
            Self::Grpc(connection) => connection.send(request).await,
        }
    }
}
