apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template: &template
    spec:
      # No terminationGracePeriodSeconds: a patch can only overwrite it, which would shorten a longer one.
      initContainers:
        - name: lockusher
          image: lockusher:0.2.0
          # A native sidecar: it starts before the app, stops after it, and does not block a Job's completion.
          restartPolicy: Always
          args: [serve]
          envFrom:
            - configMapRef:
                name: lockusher
          env:
            # The kubelet probes the pod IP. The API stays on loopback.
            - name: LOCKUSHER_ADMIN_LISTEN
              value: 0.0.0.0:7601
            - name: LOCKUSHER_OWNER
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            # Calls get LIMIT_REACHED before the container reaches its limit.
            - name: LOCKUSHER_MAX_MEMORY
              valueFrom:
                resourceFieldRef:
                  resource: limits.memory
          ports:
            - name: lockusher-admin
              containerPort: 7601
          # Never /readyz: an outage of ZooKeeper or Redis would restart every sidecar at once.
          startupProbe:
            httpGet: {path: /healthz, port: 7601}
            periodSeconds: 1
            failureThreshold: 30
          # Tolerates 30 s of failures, because a restart ends every lease.
          livenessProbe:
            httpGet: {path: /healthz, port: 7601}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          # No CPU limit: a throttled sidecar delays the pods that wait for its locks.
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
  # A CronJob's pod template. kustomization.yaml removes the field that a workload's kind does not have.
  jobTemplate:
    spec:
      template: *template
