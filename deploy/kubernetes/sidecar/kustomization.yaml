# Adds the sidecar to the workloads of the kustomization that lists this directory under `components`.
# It reads its settings from the ConfigMap `lockusher`, and files from the Secret `lockusher` if there is one.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: patch.yaml
    target: &deployments
      kind: Deployment
      labelSelector: lockusher/sidecar!=disabled
  - path: patch.yaml
    target:
      kind: StatefulSet|DaemonSet|Job|CronJob
      labelSelector: lockusher/sidecar=enabled

  # patch.yaml sets the pod template at two paths, of which each kind has one.
  - patch: &remove-job-template "- {op: remove, path: /spec/jobTemplate}"
    target: *deployments
  - patch: *remove-job-template
    target:
      kind: StatefulSet|DaemonSet|Job
      labelSelector: lockusher/sidecar=enabled
  - patch: "- {op: remove, path: /spec/template}"
    target:
      kind: CronJob
      labelSelector: lockusher/sidecar=enabled
