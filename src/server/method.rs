//! The RPCs of `lockusher.v1`, read from the proto descriptors.

use std::sync::OnceLock;

use prometheus_client::metrics::{counter::Counter, histogram::Histogram};
use prost::Message;
use prost_reflect::MethodDescriptor;
use prost_types::{MethodDescriptorProto, ServiceDescriptorProto};

use super::request_shape::MethodKind;
use crate::{
    model::limits::{MAX_BATCH_REQUEST_BYTES, MAX_REQUEST_BYTES},
    proto::{DESCRIPTORS, POOL},
    telemetry::METRICS,
};

/// What the layers need to know about an RPC, computed once.
pub struct Method {
    /// `/package.Service/Method`.
    pub path: String,
    /// `package.Service`.
    pub service_name: String,
    pub name: String,
    pub kind: MethodKind,
    pub is_streaming: bool,
    pub max_request_bytes: usize,
    pub call_counter: Counter,
    /// `None` for a streaming RPC.
    pub duration_histogram: Option<Histogram>,
    descriptor: OnceLock<MethodDescriptor>,
}

pub struct MethodTable(Vec<Method>);

/// The part of a `FileDescriptorSet` that declares services. Decoding only this leaves [`POOL`], which takes over
/// 1 MB, unloaded in a sidecar that gets no JSON.
#[derive(Message)]
struct ServiceFileSet {
    #[prost(message, repeated, tag = "1")]
    files: Vec<ServiceFile>,
}

#[derive(Message)]
struct ServiceFile {
    #[prost(string, tag = "2")]
    package: String,
    #[prost(message, repeated, tag = "6")]
    services: Vec<ServiceDescriptorProto>,
}

impl MethodTable {
    pub fn from_descriptors() -> Self {
        let mut methods = Vec::new();
        for file in ServiceFileSet::decode(DESCRIPTORS).expect("the build validated the protos").files {
            for service in &file.services {
                let service_name = format!("{}.{}", file.package, service.name());
                methods.extend(service.method.iter().map(|method| Method::new(&service_name, method)));
            }
        }
        Self(methods)
    }

    pub fn find_by_path(&self, path: &str) -> Option<&Method> {
        self.iter().find(|method| method.path == path)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Method> {
        self.0.iter()
    }
}

impl Method {
    fn new(service_name: &str, declaration: &MethodDescriptorProto) -> Self {
        let name = declaration.name();
        Self {
            path: format!("/{service_name}/{name}"),
            service_name: service_name.into(),
            name: name.into(),
            kind: MethodKind::from_method_name(name),
            is_streaming: declaration.server_streaming(),
            max_request_bytes: if name == "BatchStock" { MAX_BATCH_REQUEST_BYTES } else { MAX_REQUEST_BYTES },
            call_counter: METRICS.get_call_counter(name),
            duration_histogram: (!declaration.server_streaming())
                .then(|| METRICS.get_call_duration_histogram(name)),
            descriptor: OnceLock::new(),
        }
    }

    pub fn get_descriptor(&self) -> &MethodDescriptor {
        self.descriptor.get_or_init(|| {
            let service = POOL.get_service_by_name(&self.service_name);
            let method =
                service.and_then(|service| service.methods().find(|method| method.name() == self.name));
            method.expect("the table and the pool come from the same descriptors")
        })
    }
}
