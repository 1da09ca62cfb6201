//! Tests of the files in deploy/. They need no container daemon, image registry or kubelet.

mod apiserver;
mod component;
mod container;
mod ensemble_rebuild;
mod image;
mod monitoring;
mod sidecars;

use serde_json::Value;

use crate::support::{build_program_command, run};

/// Runs `program` in deploy/, and returns its standard output.
async fn run_tool(program: &str, args: &[&str]) -> String {
    let mut tool = build_program_command(program);
    tool.args(args).current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/deploy"));
    run(tool).await.expect_success()
}

async fn parse_yaml_documents(yaml: &str) -> Vec<Value> {
    let convert = "import json, sys, yaml; print(json.dumps(list(yaml.safe_load_all(sys.argv[1]))))";
    serde_json::from_str(&run_tool("python3", &["-c", convert, yaml]).await).unwrap()
}

/// Returns the example's ConfigMap and Deployment.
async fn render_example() -> [Value; 2] {
    parse_yaml_documents(&run_tool("kustomize", &["build", "kubernetes/example"]).await)
        .await
        .try_into()
        .unwrap()
}

/// Returns the ConfigMap and Pod of pod.yaml.
async fn parse_pod_manifest() -> [Value; 2] {
    parse_yaml_documents(include_str!("../../../deploy/kubernetes/pod.yaml")).await.try_into().unwrap()
}

fn as_array(list: &Value) -> &[Value] {
    list.as_array().unwrap_or_else(|| panic!("{list} is not an array"))
}

fn as_str(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string"))
}
