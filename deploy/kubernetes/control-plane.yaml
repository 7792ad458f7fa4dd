# Engines and facades resolve this name to every replica, and connect to each.
apiVersion: v1
kind: Service
metadata:
  name: tokenplane-control-plane
  labels:
    app: tokenplane-control-plane
spec:
  clusterIP: None
  # A replica has no engines until they find it, so they must find it before it is ready.
  publishNotReadyAddresses: true
  selector:
    app: tokenplane-control-plane
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenplane-control-plane
spec:
  replicas: 3
  # Gives the engines time to find a new replica before the next old one stops.
  minReadySeconds: 30
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      app: tokenplane-control-plane
  template:
    metadata:
      labels:
        app: tokenplane-control-plane
    spec:
      # Service links would become TOKENPLANE_* variables.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app: tokenplane-control-plane
      containers:
        - name: control-plane
          image: tokenplane
          args:
            - serve
            - --host=0.0.0.0
            - --config=/etc/tokenplane/tokenplane.toml
            - --log-format=json
            - --timeout-graceful-shutdown=30
          env:
            - name: TOKENPLANE_ENGINE_SECRET
              valueFrom: {secretKeyRef: {name: tokenplane, key: engine-secret}}
            - name: TOKENPLANE_ADMIN_SECRET
              valueFrom: {secretKeyRef: {name: tokenplane, key: admin-secret}}
            - name: STORE_PASSWORD
              valueFrom: {secretKeyRef: {name: tokenplane, key: store-password}}
            - name: TOKENPLANE_STORE
              value: redis://:$(STORE_PASSWORD)@tokenplane-valkey:6379/0
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
          # Not /ready: a rollout must not wait for an engine.
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            initialDelaySeconds: 10
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 512Mi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            # For the private unix socket.
            - {name: tmp, mountPath: /tmp}
            # With a subPath, the file would never change.
            - {name: config, mountPath: /etc/tokenplane, readOnly: true}
      volumes:
        - {name: config, configMap: {name: tokenplane}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tokenplane-control-plane
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app: tokenplane-control-plane
