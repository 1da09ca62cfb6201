# A pod with its sidecar, without Kustomize. sidecar/patch.yaml gives the reason for each setting.
# kubectl apply -f deploy/kubernetes/pod.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: lockusher
data:
  LOCKUSHER_ZK: zookeeper:2181
  LOCKUSHER_REDIS: redis://redis:6379
---
apiVersion: v1
kind: Pod
metadata:
  name: shop
spec:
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
  # 30 s for the app, which stops first, and 30 s for the sidecar's drain.
  terminationGracePeriodSeconds: 60
  initContainers:
    - name: lockusher
      image: lockusher:0.2.0
      restartPolicy: Always
      args: [serve]
      envFrom:
        - configMapRef:
            name: lockusher
      env:
        - name: LOCKUSHER_ADMIN_LISTEN
          value: 0.0.0.0:7601
        - name: LOCKUSHER_OWNER
          valueFrom:
            fieldRef:
              fieldPath: metadata.name
        - name: LOCKUSHER_MAX_MEMORY
          valueFrom:
            resourceFieldRef:
              resource: limits.memory
      ports:
        - name: lockusher-admin
          containerPort: 7601
      startupProbe:
        httpGet: {path: /healthz, port: 7601}
        periodSeconds: 1
        failureThreshold: 30
      livenessProbe:
        httpGet: {path: /healthz, port: 7601}
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 3
      resources:
        requests: {cpu: 100m, memory: 64Mi}
        limits: {memory: 256Mi}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - name: lockusher-secrets
          mountPath: /etc/lockusher
          readOnly: true
  volumes:
    - name: lockusher-secrets
      secret:
        secretName: lockusher
        optional: true
