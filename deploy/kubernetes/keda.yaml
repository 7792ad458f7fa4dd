# Scales the engines with their model's demand. Remove `replicas` from vllm.yaml when you use it.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: vllm
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: vllm}
  minReplicaCount: 0
  maxReplicaCount: 8
  pollingInterval: 15
  # An engine takes minutes to start, and its prefix cache goes with it.
  cooldownPeriod: 1800
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {stabilizationWindowSeconds: 600}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: sum(tokenplane_model_demand_engines{model="Qwen/Qwen3-8B"})
        # Each engine is kept at about 70% of what it can do.
        threshold: "0.7"
        activationThreshold: "0"
