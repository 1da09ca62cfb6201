//! Validates the manifests with a real kube-apiserver and etcd on loopback. There is no kubelet, so no pod starts.

use serde_json::{Value, json};

use super::{
    as_str,
    component::{OPT_IN_KINDS, apply_component, build_workload},
    parse_pod_manifest, render_example,
};
use crate::{
    servers::{Port, Process, Sandbox},
    support::{build_program_command, run},
};

const INSTALL_HINT: &str = "Run scripts/test install";

struct Cluster {
    apiserver: Process,
    _etcd: Process,
    ports: [Port; 3],
    token: String,
}

impl Cluster {
    async fn start() -> Self {
        let ports = [(); 3].map(|()| Port::reserve().unwrap());
        let [store, peer] = [1, 2].map(|port| format!("http://{}", ports[port].address()));
        let (sandbox, mut etcd) = (Sandbox::new("etcd").unwrap(), build_program_command("etcd"));
        etcd.current_dir(sandbox.path()).args([
            format!("--listen-client-urls={store}"),
            format!("--advertise-client-urls={store}"),
            format!("--listen-peer-urls={peer}"),
            format!("--initial-advertise-peer-urls={peer}"),
            format!("--initial-cluster=default={peer}"),
        ]);
        let etcd = Process::spawn(sandbox, etcd, INSTALL_HINT).unwrap();

        let (sandbox, mut apiserver) =
            (Sandbox::new("apiserver").unwrap(), build_program_command("kube-apiserver"));
        let (key, token) = (rcgen::KeyPair::generate().unwrap(), uuid::Uuid::new_v4().to_string());
        sandbox.write("accounts.key", key.serialize_pem()).unwrap();
        sandbox.write("accounts.pub", key.public_key_pem()).unwrap();
        sandbox.write("tokens.csv", format!("{token},test,test,system:masters")).unwrap();
        apiserver.current_dir(sandbox.path()).args([
            &format!("--etcd-servers={store}"),
            &format!("--secure-port={}", ports[0].number()),
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--cert-dir=.",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-issuer=test",
            "--service-account-key-file=accounts.pub",
            "--service-account-signing-key-file=accounts.key",
        ]);
        let apiserver = Process::spawn(sandbox, apiserver, INSTALL_HINT).unwrap();
        let cluster = Self { apiserver, _etcd: etcd, ports, token };
        cluster
            .apiserver
            .wait_for_value(|| async { cluster.send_request("/readyz", &[]).await.ok() })
            .await
            .unwrap();
        cluster
    }

    /// Returns the response, including its headers.
    async fn send_request(&self, path: &str, args: &[&str]) -> Result<String, String> {
        let mut curl = build_program_command("curl");
        curl.args([
            "--silent",
            "--include",
            "--fail-with-body",
            "--noproxy",
            "*",
            "--oauth2-bearer",
            &self.token,
        ]);
        curl.arg("--cacert").arg(self.apiserver.directory().join("apiserver.crt"));
        curl.args(args).arg(format!("https://{}{path}", self.ports[0].address()));
        let output = run(curl).await;
        if output.status.success() { Ok(output.stdout) } else { Err(output.stdout) }
    }

    /// Treats a `Warning` header as an error.
    async fn create_object(&self, object: &Value) -> Result<String, String> {
        let collection = match as_str(&object["kind"]) {
            "Namespace" => "/api/v1/namespaces".into(),
            kind => {
                let version = as_str(&object["apiVersion"]);
                let prefix = if version == "v1" { "api" } else { "apis" };
                format!("/{prefix}/{version}/namespaces/shop/{}s", kind.to_lowercase())
            }
        };
        let path = format!("{collection}?fieldValidation=Strict");
        let response = self.send_request(&path, &["--json", &object.to_string()]).await?;
        if response.to_lowercase().contains("\nwarning:") { Err(response) } else { Ok(response) }
    }
}

#[tokio::test]
async fn apiserver_admits_manifests_under_restricted_policy() {
    let cluster = Cluster::start().await;
    let labels = json!({
        "pod-security.kubernetes.io/enforce": "restricted",
        "pod-security.kubernetes.io/warn": "restricted",
    });
    let namespace =
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "shop", "labels": labels}});
    let account = json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}});
    let ([config_map, deployment], [pod_config_map, pod]) =
        (render_example().await, parse_pod_manifest().await);
    for object in [&namespace, &account, &config_map, &deployment, &pod_config_map, &pod] {
        cluster.create_object(object).await.unwrap();
    }
    for kind in OPT_IN_KINDS {
        let pod_spec = json!({"containers": pod["spec"]["containers"]});
        let workload = apply_component(&build_workload(kind, Some("enabled"), pod_spec)).await;
        cluster.create_object(&workload).await.unwrap();
    }

    // Negative controls: a misspelled field, probes on a regular init container, and the root user.
    for (field, value, expected_error) in [
        ("livenesProbe", json!({}), "unknown field"),
        ("restartPolicy", Value::Null, "restartPolicy=Always"),
        ("securityContext", json!({"runAsUser": 0}), "violates PodSecurity"),
    ] {
        let mut invalid = pod.clone();
        invalid["metadata"]["name"] = "invalid".into();
        invalid["spec"]["initContainers"][0][field] = value;
        let response = cluster.create_object(&invalid).await.unwrap_err();
        assert!(response.contains(expected_error), "{response}");
    }
}
