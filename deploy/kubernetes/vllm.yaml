# Engines connect out, so they need no service. A StatefulSet gives each a lasting name and volume,
# which a drain needs to outlast its pod.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: vllm
spec:
  replicas: 2
  podManagementPolicy: Parallel
  serviceName: vllm
  selector:
    matchLabels:
      app: vllm
  template:
    metadata:
      labels:
        app: vllm
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 90
      securityContext:
        fsGroup: 10001
      initContainers:
        # An init container that keeps running is stopped last, so vLLM serves until the sidecar
        # has finished or moved its streams.
        - name: vllm
          restartPolicy: Always
          # Pin the version that you have tried.
          image: vllm/vllm-openai:latest
          command: [vllm, serve]
          args:
            - Qwen/Qwen3-8B
            - --host=127.0.0.1
            - --port=8001
            # Coding agents need the parsers of the model's family. See the manual for other models.
            - --enable-auto-tool-choice
            - --tool-call-parser=hermes
            - --reasoning-parser=qwen3
            # Reports cached tokens, from which the router corrects its picture of the cache.
            - --enable-prompt-tokens-details
          # The kubelet's own HTTP probes cannot reach loopback.
          startupProbe:
            exec: &health
              command:
                - python3
                - -c
                - import urllib.request as u; u.urlopen("http://127.0.0.1:8001/health")
            timeoutSeconds: 10
            failureThreshold: 180
          livenessProbe:
            exec: *health
            timeoutSeconds: 10
            failureThreshold: 12
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
      containers:
        - name: sidecar
          image: tokenplane
          args:
            - attach
            - http://127.0.0.1:8001
            - --control-plane=tokenplane-control-plane:50051
            - --state-dir=/state
            - --ready-file=/run/tokenplane/ready
            - --log-format=json
            - --timeout-graceful-shutdown=60
            - --max-buffered-bytes=134217728
          env:
            - name: TOKENPLANE_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: TOKENPLANE_ENGINE_SECRET
              valueFrom: {secretKeyRef: {name: tokenplane, key: engine-secret}}
          readinessProbe:
            exec: {command: [test, -e, /run/tokenplane/ready]}
            periodSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 256Mi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: run, mountPath: /run/tokenplane}
      volumes:
        - {name: run, emptyDir: {}}
        - {name: shared-memory, emptyDir: {medium: Memory}}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: vllm
spec:
  maxUnavailable: 1
  # An engine that never attaches must not hold up the drain of its node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app: vllm
