# Scrapes each replica. No facade is scraped, because its /metrics repeats that of one replica.
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: tokenplane
spec:
  selector:
    matchLabels:
      app: tokenplane-control-plane
  endpoints:
    - port: http
      path: /metrics
      interval: 15s
      authorization:
        credentials: {name: tokenplane, key: admin-secret}
