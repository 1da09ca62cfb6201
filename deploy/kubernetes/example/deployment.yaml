# A placeholder for your Deployment.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop
spec:
  replicas: 2
  selector:
    matchLabels: {app: shop}
  template:
    metadata:
      labels: {app: shop}
    spec:
      # 30 s for the app, which stops first, and 30 s for the sidecar's drain. The default is 30 s for both.
      terminationGracePeriodSeconds: 60
      containers:
        - name: shop
          image: curlimages/curl:8.11.1
          command: [sh, -c, "trap exit TERM; sleep infinity & wait"]
          securityContext:
            runAsNonRoot: true
            runAsUser: 100
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
