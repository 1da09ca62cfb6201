//! The proto descriptors that the sidecar serves through gRPC reflection.

use std::fs;

use prost_reflect::{DescriptorPool, FieldDescriptor, Kind};

use super::{assert_matches_golden_file, start_sidecar};
use crate::{
    servers::Sandbox,
    support::{TestEnvironment, run_grpcurl},
};

const PACKAGE: &str = "lockusher.v1";

fn format_field(field: &FieldDescriptor) -> String {
    let type_name = match field.kind() {
        Kind::Message(message) => message.full_name().into(),
        Kind::Enum(enumeration) => enumeration.full_name().into(),
        scalar => format!("{scalar:?}"),
    };
    let label = match field.containing_oneof() {
        _ if field.field_descriptor_proto().proto3_optional() => "optional ".into(),
        Some(oneof) => format!("oneof({}) ", oneof.name()),
        None if field.is_map() => "map ".into(),
        None if field.is_list() => "repeated ".into(),
        None => String::new(),
    };
    format!(
        "field {} = {}: {label}{type_name}, JSON {}",
        field.full_name(),
        field.number(),
        field.json_name()
    )
}

#[tokio::test]
async fn proto_descriptors_match_golden_file() {
    let environment = TestEnvironment::new().await;
    let sidecar = start_sidecar(environment.sidecar_builder()).await;
    let directory = Sandbox::new("descriptors").unwrap();
    let path = directory.path().join("descriptors.bin");
    run_grpcurl(["-plaintext", "-protoset-out", path.to_str().unwrap(), &sidecar.address, "describe"])
        .await
        .expect_success();
    let pool = DescriptorPool::decode(&*fs::read(path).unwrap()).unwrap();

    let mut lines = Vec::from_iter(pool.services().map(|service| format!("service {}", service.full_name())));
    for file in pool.files().filter(|file| file.package_name() == PACKAGE) {
        let options = file.file_descriptor_proto().options.clone().unwrap_or_default();
        lines.extend([
            format!("file {}: go_package {}", file.name(), options.go_package()),
            format!("file {}: java_package {}", file.name(), options.java_package()),
            format!("file {}: java_multiple_files {}", file.name(), options.java_multiple_files()),
        ]);
    }
    for service in pool.services().filter(|service| service.package_name() == PACKAGE) {
        lines.extend(service.methods().map(|method| {
            let [input, output] = [
                (method.is_client_streaming(), method.input()),
                (method.is_server_streaming(), method.output()),
            ]
            .map(|(is_stream, message)| {
                format!("{}{}", if is_stream { "stream " } else { "" }, message.full_name())
            });
            format!("rpc {}({input}) returns ({output})", method.full_name())
        }));
    }
    for message in pool.all_messages().filter(|message| message.package_name() == PACKAGE) {
        lines.push(format!("message {} in {}", message.full_name(), message.parent_file().name()));
        lines.extend(message.fields().map(|field| format_field(&field)));
    }
    for enumeration in pool.all_enums().filter(|enumeration| enumeration.package_name() == PACKAGE) {
        let name = enumeration.full_name();
        lines.extend(
            enumeration.values().map(|value| format!("enum {name}.{} = {}", value.name(), value.number())),
        );
    }
    lines.sort();
    assert_matches_golden_file("descriptors.txt", lines);
}
