# Create the secret "tokenplane" first: see docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - control-plane.yaml
  - facade.yaml
  - vllm.yaml
images:
  - name: tokenplane
    newName: registry.example.com/tokenplane
    newTag: 0.1.0
