# The address for clients.
apiVersion: v1
kind: Service
metadata:
  name: tokenplane
spec:
  selector:
    app: tokenplane-facade
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenplane-facade
spec:
  replicas: 2
  selector:
    matchLabels:
      app: tokenplane-facade
  template:
    metadata:
      labels:
        app: tokenplane-facade
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      # A facade's streams cannot move, so they get time to end.
      terminationGracePeriodSeconds: 320
      containers:
        - name: facade
          image: tokenplane
          args:
            - facade
            - --host=0.0.0.0
            - --config=/etc/tokenplane/tokenplane.toml
            - --control-plane=tokenplane-control-plane:50051
            - --log-format=json
            - --timeout-graceful-shutdown=300
          env:
            - name: TOKENPLANE_ADMIN_SECRET
              valueFrom: {secretKeyRef: {name: tokenplane, key: admin-secret}}
          ports:
            - {name: http, containerPort: 8000}
          # Readiness needs a control plane but no engine, so requests can scale a model from zero.
          readinessProbe:
            httpGet: {path: /healthcheck, port: http}
            periodSeconds: 5
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            initialDelaySeconds: 10
            timeoutSeconds: 5
          lifecycle:
            # Keeps accepting until the balancer has dropped the pod.
            preStop: {exec: {command: [sleep, "5"]}}
          resources:
            requests: {cpu: "1", memory: 512Mi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            # With a subPath, the file would never change.
            - {name: config, mountPath: /etc/tokenplane, readOnly: true}
      volumes:
        - {name: config, configMap: {name: tokenplane}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tokenplane-facade
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app: tokenplane-facade
