# Scrapes every sidecar in its namespace, with the Prometheus Operator.
# kubectl apply -f deploy/monitoring/pod-monitor.yaml
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: lockusher
spec:
  # The port's name selects the sidecars, so their pods need no label.
  selector: {}
  podMetricsEndpoints:
    - port: lockusher-admin
      # A completed Job's pod would otherwise fire LockusherDown.
      filterRunning: true
      relabelings:
        - {targetLabel: job, replacement: lockusher}
        - {targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_name]}
