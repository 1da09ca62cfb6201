//! A minimal gRPC transport. The load generator competes for CPU with the sidecar that it measures, so it
//! uses `h2` directly, with no task, queue or timer per call.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use http::{
    HeaderMap, HeaderValue, Request, Uri,
    header::TE,
    uri::{Authority, PathAndQuery, Scheme},
};
use prost::Message;
use tonic::Status;

use super::rpc::{Rpc, build_headers, to_connection_error, to_protocol_error};
use crate::{
    client::{ConnectError, Connector},
    model::limits::CONNECTION_WINDOW_BYTES,
};

/// A gRPC frame starts with a 1-byte compression flag and a 4-byte length.
const FRAME_HEADER_BYTES: usize = 5;

#[derive(Clone)]
pub struct GrpcConnection {
    sender: h2::client::SendRequest<Bytes>,
    authority: Authority,
    headers: HeaderMap,
}

impl GrpcConnection {
    pub(super) async fn open(server: &Connector) -> Result<Self, ConnectError> {
        let mut headers = build_headers(server, "application/grpc")?;
        headers.insert(TE, HeaderValue::from_static("trailers"));
        let (sender, connection) = h2::client::Builder::new()
            .initial_window_size(CONNECTION_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .handshake(server.open("h2").await?)
            .await
            .map_err(|error| server.build_unreachable_error(error))?;
        tokio::spawn(connection);
        Ok(Self { sender, authority: server.address.authority(), headers })
    }

    pub(super) async fn send<R: Rpc>(&mut self, message: &R) -> Result<ResponseStream, Status> {
        let length = message.encoded_len();
        let mut frame = Vec::with_capacity(FRAME_HEADER_BYTES + length);
        frame.put_u8(0);
        frame.put_u32(length as u32);
        message.encode(&mut frame).map_err(to_protocol_error)?;

        let uri = Uri::builder().scheme(Scheme::HTTP).authority(self.authority.clone());
        let uri =
            uri.path_and_query(PathAndQuery::from_static(R::PATH)).build().map_err(to_protocol_error)?;
        let mut request = Request::post(uri).body(()).map_err(to_protocol_error)?;
        *request.headers_mut() = self.headers.clone();

        std::future::poll_fn(|context| self.sender.poll_ready(context)).await.map_err(to_connection_error)?;
        let (response, mut body) = self.sender.send_request(request, false).map_err(to_connection_error)?;
        body.send_data(frame.into(), true).map_err(to_connection_error)?;
        drop(body);
        let response = response.await.map_err(to_connection_error)?;
        match Status::from_header_map(response.headers()) {
            Some(status) => Err(status),
            None if !response.status().is_success() => Err(to_protocol_error(response.status())),
            None => Ok(ResponseStream { body: response.into_body(), buffer: BytesMut::new() }),
        }
    }
}

pub struct ResponseStream {
    body: h2::RecvStream,
    buffer: BytesMut,
}

impl ResponseStream {
    /// Reads the next message. The end of the stream is an error.
    pub async fn next<M: Message + Default>(&mut self) -> Result<M, Status> {
        loop {
            if let Some(mut length) = self.buffer.get(1..FRAME_HEADER_BYTES) {
                let end = FRAME_HEADER_BYTES + length.get_u32() as usize;
                if let Some(message) = self.buffer.get(FRAME_HEADER_BYTES..end) {
                    let message = M::decode(message).map_err(to_protocol_error);
                    self.buffer.advance(end);
                    return message;
                }
            }
            if !self.read_chunk().await? {
                self.read_to_end().await?;
                return Err(to_protocol_error("the call ended with no message"));
            }
        }
    }

    async fn read_chunk(&mut self) -> Result<bool, Status> {
        let Some(chunk) = self.body.data().await.transpose().map_err(to_connection_error)? else {
            return Ok(false);
        };
        self.body.flow_control().release_capacity(chunk.len()).map_err(to_connection_error)?;
        self.buffer.extend_from_slice(&chunk);
        Ok(true)
    }

    pub(super) async fn read_to_end(&mut self) -> Result<(), Status> {
        while self.read_chunk().await? {}
        let trailers = self.body.trailers().await.map_err(to_connection_error)?.unwrap_or_default();
        if trailers.get("grpc-status").is_some_and(|code| code == "0") {
            return Ok(());
        }
        Err(Status::from_header_map(&trailers)
            .unwrap_or_else(|| to_protocol_error("the call ended with no status")))
    }
}
