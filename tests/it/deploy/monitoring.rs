//! The alert rules, the dashboard, and the Prometheus Operator's resources.

use serde_json::{Value, json};

use super::{as_array, as_str, parse_yaml_documents, render_example, run_tool};
use crate::{
    servers::Sandbox,
    support::{Reason, TestEnvironment, assert_error},
};

const ALERTS: &str = include_str!("../../../deploy/monitoring/alerts.yaml");
const DASHBOARD: &str = include_str!("../../../deploy/monitoring/dashboard.json");

#[tokio::test]
async fn alert_rules_pass_promtool_lint_and_unit_tests() {
    run_tool("promtool", &["check", "rules", "--lint-fatal", "monitoring/alerts.yaml"]).await;
    run_tool("promtool", &["test", "rules", "monitoring/alerts.test.yaml"]).await;
}

#[tokio::test]
async fn every_alert_has_unit_test_and_remedy() {
    let rules = parse_yaml_documents(ALERTS).await;
    let alerts: Vec<_> =
        as_array(&rules[0]["groups"][0]["rules"]).iter().filter(|rule| rule["alert"].is_string()).collect();
    assert!(!alerts.is_empty());
    for rule in alerts {
        let alert = as_str(&rule["alert"]);
        assert!(include_str!("../../../deploy/monitoring/alerts.test.yaml").contains(alert), "{alert}");
        let has_runbook_section =
            include_str!("../../../docs/operations.md").contains(&format!("### {alert}\n"));
        assert!(has_runbook_section, "{alert} has no remedy");
    }
}

#[tokio::test]
async fn prometheus_rule_contains_exactly_the_alert_rules() {
    let rendered = parse_yaml_documents(&run_tool("monitoring/render-prometheus-rule", &[]).await).await;
    let expected = json!({
        "apiVersion": "monitoring.coreos.com/v1", "kind": "PrometheusRule", "metadata": {"name": "lockusher"},
        "spec": parse_yaml_documents(ALERTS).await[0],
    });
    assert_eq!(rendered, [expected]);
}

#[tokio::test]
async fn pod_monitor_scrapes_admin_port_as_job_that_alerts_select() {
    let monitor = parse_yaml_documents(include_str!("../../../deploy/monitoring/pod-monitor.yaml")).await;
    let endpoint = &monitor[0]["spec"]["podMetricsEndpoints"][0];
    let [_, deployment] = render_example().await;
    let sidecar = &deployment["spec"]["template"]["spec"]["initContainers"][0];
    let port = as_array(&sidecar["ports"]).iter().find(|port| port["name"] == endpoint["port"]).unwrap();
    let admin_address = format!("0.0.0.0:{}", port["containerPort"]);
    assert!(
        as_array(&sidecar["env"])
            .contains(&json!({"name": "LOCKUSHER_ADMIN_LISTEN", "value": admin_address}))
    );

    let job = as_array(&endpoint["relabelings"]).iter().find(|rule| rule["targetLabel"] == "job").unwrap();
    assert!(ALERTS.contains(&format!("up{{job={}}}", job["replacement"])), "{job}");
}

#[tokio::test]
async fn every_dashboard_query_is_valid_promql() {
    let dashboard: Value = serde_json::from_str(&DASHBOARD.replace("$__rate_interval", "1m")).unwrap();
    let targets = as_array(&dashboard["panels"]).iter().flat_map(|panel| as_array(&panel["targets"]));
    let rules: Vec<_> = targets
        .enumerate()
        .map(|(index, target)| json!({"record": format!("q{index}"), "expr": as_str(&target["expr"])}))
        .collect();
    assert!(!rules.is_empty());
    let directory = Sandbox::new("rules").unwrap();
    let file =
        directory.write("rules.yaml", json!({"groups": [{"name": "all", "rules": rules}]}).to_string());
    run_tool("promtool", &["check", "rules", file.unwrap().to_str().unwrap()]).await;
}

#[tokio::test]
async fn referenced_metrics_labels_and_reasons_exist() {
    let environment = TestEnvironment::with_redis().await;
    let sidecar = environment.start_sidecar().await;
    assert_error(sidecar.try_acquire("").await, Reason::InvalidArgument);
    let (_, page) = sidecar.get_admin_page("/metrics").await;
    let exported: Vec<_> = page.lines().filter_map(|line| line.split([' ', '{']).next()).collect();

    for source in [ALERTS, DASHBOARD] {
        let words = source.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let referenced: Vec<_> = words.filter(|word| word.starts_with("lockusher_")).collect();
        assert!(referenced.len() > 5);
        for metric in referenced {
            assert!(exported.contains(&metric), "{metric} is not in:\n{page}");
        }
    }
    for grouping in DASHBOARD.split("sum by (").skip(1) {
        let (labels, rest) = grouping.split_once(") (rate(").unwrap();
        let label = labels.split(',').next().unwrap();
        let series = format!("\n{}{{{label}=", rest.split_once('{').unwrap().0);
        assert!(page.contains(&series), "{series} is not in:\n{page}");
    }
    for matcher in ALERTS.split("reason=\"").skip(1) {
        let reason = matcher.split_once('"').unwrap().0;
        reason.parse::<Reason>().expect(reason);
    }
}
