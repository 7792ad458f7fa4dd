# The store that the control planes share: keys, limits, usage, stored responses and batches.
# Inference continues while it is down. For failover, run Valkey with Sentinel instead.
apiVersion: v1
kind: Service
metadata:
  name: tokenplane-valkey
spec:
  clusterIP: None
  selector:
    app: tokenplane-valkey
  ports:
    - {name: valkey, port: 6379, targetPort: valkey}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: tokenplane-valkey
spec:
  replicas: 1
  serviceName: tokenplane-valkey
  selector:
    matchLabels:
      app: tokenplane-valkey
  template:
    metadata:
      labels:
        app: tokenplane-valkey
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsUser: 999
        fsGroup: 999
      containers:
        - name: valkey
          image: valkey/valkey:9.1
          command: [valkey-server]
          args:
            - --requirepass
            - $(STORE_PASSWORD)
            - --dir
            - /data
            # A write is on disk before it is acknowledged.
            - --appendonly
            - "yes"
            - --appendfsync
            - always
            - --save
            - ""
            # Half of the pod's memory, since rewriting the log can double it. A full store refuses
            # writes and evicts nothing, so it cannot lose a key or a revocation.
            - --maxmemory
            - 2gb
          env:
            - name: STORE_PASSWORD
              valueFrom: {secretKeyRef: {name: tokenplane, key: store-password}}
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: valkey}
            periodSeconds: 2
          resources:
            requests: {cpu: 500m, memory: 4Gi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
