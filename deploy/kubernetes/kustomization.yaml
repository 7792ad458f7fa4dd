# Create the secret "tokenplane" and an API key first: see docs/guides/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - control-plane.yaml
  - facade.yaml
  - valkey.yaml
  - vllm.yaml
  # These need KEDA and the Prometheus Operator.
  # - keda.yaml
  # - service-monitor.yaml
configMapGenerator:
  - name: tokenplane
    files: [tokenplane.toml]
    # Under a new name, a change would restart the pods. They read it while they run.
    options: {disableNameSuffixHash: true}
images:
  - name: tokenplane
    newName: registry.example.com/tokenplane
    newTag: 0.3.0
