//! The output of the Kustomize component for each kind of workload.

use serde_json::{Value, json};

use super::{as_array, as_str, parse_pod_manifest, parse_yaml_documents, render_example, run_tool};
use crate::servers::Sandbox;

pub const OPT_IN_KINDS: [&str; 4] = ["StatefulSet", "DaemonSet", "Job", "CronJob"];

/// Builds a workload of `kind` whose label `lockusher/sidecar` is `label_value`.
pub fn build_workload(kind: &str, label_value: Option<&str>, mut pod_spec: Value) -> Value {
    let is_batch = kind.ends_with("Job");
    if is_batch {
        pod_spec["restartPolicy"] = "Never".into();
    }
    let template = json!({"metadata": {"labels": {"app": "billing"}}, "spec": pod_spec});
    let spec = match kind {
        "CronJob" => json!({"schedule": "@daily", "jobTemplate": {"spec": {"template": template}}}),
        "Job" => json!({"template": template}),
        _ => json!({"selector": {"matchLabels": {"app": "billing"}}, "template": template}),
    };
    let api_version = if is_batch { "batch/v1" } else { "apps/v1" };
    let mut workload =
        json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "billing"}, "spec": spec});
    if let Some(value) = label_value {
        workload["metadata"]["labels"] = json!({"lockusher/sidecar": value});
    }
    workload
}

pub async fn apply_component(workload: &Value) -> Value {
    let directory = Sandbox::new("kustomize").unwrap();
    directory.write("workload.yaml", workload.to_string()).unwrap();
    directory.write("kustomization.yaml", "resources: [workload.yaml]\ncomponents: [sidecar]").unwrap();
    let path = directory.path().to_str().unwrap();
    run_tool("cp", &["-r", "kubernetes/sidecar", path]).await;
    parse_yaml_documents(&run_tool("kustomize", &["build", path]).await).await.remove(0)
}

fn get_pod_spec(workload: &mut Value) -> &mut Value {
    let prefix = if workload["kind"] == "CronJob" { "/spec/jobTemplate" } else { "" };
    workload.pointer_mut(&format!("{prefix}/spec/template/spec")).unwrap()
}

#[tokio::test]
async fn pod_manifest_matches_rendered_example() {
    let ([config_map, deployment], [_, pod]) = (render_example().await, parse_pod_manifest().await);
    let rendered = deployment["spec"]["template"]["spec"].to_string();
    assert_eq!(
        rendered.replace(as_str(&config_map["metadata"]["name"]), "lockusher"),
        pod["spec"].to_string()
    );
}

#[tokio::test]
async fn label_selects_workloads_and_component_changes_no_other_field() {
    let [_, pod] = parse_pod_manifest().await;
    // Only a native sidecar lets a Job complete.
    assert_eq!(pod["spec"]["initContainers"][0]["restartPolicy"], "Always");
    for kind in OPT_IN_KINDS.into_iter().chain(["Deployment"]) {
        for (label_value, expects_sidecar) in
            [(None, kind == "Deployment"), (Some("enabled"), true), (Some("disabled"), false)]
        {
            let pod_spec = json!({"containers": [{"name": "app"}], "terminationGracePeriodSeconds": 300});
            let mut expected = build_workload(kind, label_value, pod_spec);
            let rendered = apply_component(&expected).await;
            if expects_sidecar {
                for field in ["initContainers", "volumes"] {
                    get_pod_spec(&mut expected)[field] = pod["spec"][field].clone();
                }
            }
            assert_eq!(rendered, expected, "{kind} with the label value {label_value:?}");
        }
    }
}

#[tokio::test]
async fn component_preserves_containers_and_volumes_and_starts_first() {
    for kind in OPT_IN_KINDS.into_iter().chain(["Deployment"]) {
        let pod_spec = json!({
            "containers": [{"name": "app"}], "initContainers": [{"name": "migrate"}], "volumes": [{"name": "data"}],
        });
        let mut rendered = apply_component(&build_workload(kind, Some("enabled"), pod_spec)).await;
        let pod_spec = &*get_pod_spec(&mut rendered);
        let get_names =
            |field| Vec::from_iter(as_array(&pod_spec[field]).iter().map(|entry| as_str(&entry["name"])));
        assert_eq!(get_names("containers"), ["app"], "{kind}");
        assert_eq!(get_names("initContainers"), ["lockusher", "migrate"], "{kind}");
        assert_eq!(get_names("volumes"), ["lockusher-secrets", "data"], "{kind}");
    }
}
