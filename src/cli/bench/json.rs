//! Unary calls as JSON over a persistent HTTP/1.1 connection.

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Request, StatusCode, header::HOST};
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use prost_reflect::{DynamicMessage, MethodDescriptor};
use tonic::{Code, Status};

use super::rpc::{Rpc, build_headers, to_connection_error, to_protocol_error};
use crate::{
    client::{ConnectError, Connector},
    model::status::get_code_name,
    proto::POOL,
};

pub struct JsonConnection {
    sender: http1::SendRequest<Full<Bytes>>,
    headers: HeaderMap,
}

impl JsonConnection {
    pub(super) async fn open(server: &Connector) -> Result<Self, ConnectError> {
        let mut headers = build_headers(server, "application/json")?;
        let host = HeaderValue::from_str(server.address.authority().as_str());
        headers.insert(HOST, host.expect("an authority is a header value"));
        let stream = TokioIo::new(server.open("http/1.1").await?);
        let (sender, connection) =
            http1::handshake(stream).await.map_err(|error| server.build_unreachable_error(error))?;
        tokio::spawn(connection);
        Ok(Self { sender, headers })
    }

    pub(super) async fn call<R: Rpc>(&mut self, message: &R) -> Result<R::Response, Status> {
        let method = find_method(R::PATH).ok_or_else(|| Status::unimplemented(R::PATH))?;
        let mut fields = DynamicMessage::new(method.input());
        fields.transcode_from(message).map_err(to_protocol_error)?;
        let body = Full::from(serde_json::to_vec(&fields).map_err(to_protocol_error)?);
        let mut request = Request::post(R::PATH).body(body).map_err(to_protocol_error)?;
        *request.headers_mut() = self.headers.clone();

        self.sender.ready().await.map_err(to_connection_error)?;
        let (head, body) = self.sender.send_request(request).await.map_err(to_connection_error)?.into_parts();
        let body = body.collect().await.map_err(to_connection_error)?.to_bytes();
        if head.status != StatusCode::OK {
            return Err(parse_error_body(&body));
        }
        let mut json = serde_json::Deserializer::from_slice(&body);
        DynamicMessage::deserialize(method.output(), &mut json)
            .map_err(to_protocol_error)?
            .transcode_to()
            .map_err(to_protocol_error)
    }
}

fn find_method(path: &str) -> Option<MethodDescriptor> {
    let (service, name) = path.strip_prefix('/')?.split_once('/')?;
    POOL.get_service_by_name(service)?.methods().find(|method| method.name() == name)
}

fn parse_error_body(body: &[u8]) -> Status {
    #[derive(serde::Deserialize)]
    struct ErrorBody {
        code: String,
        message: String,
    }
    serde_json::from_slice(body).map_or_else(to_protocol_error, |ErrorBody { code, message }| {
        let mut codes = (1..=Code::Unauthenticated as i32).map(Code::from_i32);
        Status::new(
            codes.find(|&candidate| get_code_name(candidate) == code).unwrap_or(Code::Unknown),
            message,
        )
    })
}
