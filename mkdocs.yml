site_name: Tokenplane
site_description: A fleet of LLM engines behind one OpenAI-compatible address
site_dir: .build/site
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The default fonts are loaded from another host.
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

# Only syntax that a repository page renders too.
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

nav:
  - Introduction: index.md
  - Guides:
      - guides/vllm.md
      - guides/coding-agents.md
      - guides/keys.md
      - guides/replicas.md
      - guides/kubernetes.md
      - guides/monitoring.md
      - guides/batches.md
      - guides/routes.md
      - guides/weights.md
      - guides/prefill-decode.md
      - guides/grpc.md
      - guides/writing-an-engine.md
      - guides/simulator.md
      - guides/migration.md
  - Concepts:
      - concepts/failover.md
      - concepts/routing.md
      - concepts/overload.md
      - concepts/background.md
  - Reference:
      - reference/configuration.md
      - reference/http.md
      - reference/agent-apis.md
      - reference/grpc.md
      - reference/metrics.md
      - reference/dashboard.md
      - reference/engines.md
      - reference/model-families.md
      - reference/security.md
      - reference/limits.md
      - reference/store.md
      - reference/embedded-engine.md
  - troubleshooting.md
  - benchmarks.md
  - architecture.md
