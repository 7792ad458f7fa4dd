# A router and one engine on a single machine. See docs/guides/kubernetes.md.
#   docker compose -f deploy/compose.yaml --profile simulated up    # needs no GPU
#   docker compose -f deploy/compose.yaml --profile vllm up
name: tokenplane

x-tokenplane: &tokenplane
  image: tokenplane
  build: {context: .., dockerfile: deploy/Dockerfile}
  restart: unless-stopped
  # Longer than --timeout-graceful-shutdown, so that running answers can finish.
  stop_grace_period: 45s

x-engine-secret: &engine-secret
  TOKENPLANE_ENGINE_SECRET: ${TOKENPLANE_ENGINE_SECRET:?set it to a long random string}

services:
  router:
    <<: *tokenplane
    environment:
      <<: *engine-secret
      TOKENPLANE_ADMIN_SECRET: ${TOKENPLANE_ADMIN_SECRET:?set it to a long random string}
      TOKENPLANE_API_KEY: ${TOKENPLANE_API_KEY:?set it to a long random string}
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["router-state:/var/lib/tokenplane"]

  simulated:
    <<: *tokenplane
    profiles: [simulated]
    command: [engine, --simulated, "--control-plane=router:50051"]
    environment: *engine-secret

  vllm:
    profiles: [vllm]
    # Pin the version that you have tried.
    image: vllm/vllm-openai:latest
    entrypoint: [vllm, serve]
    command:
      - Qwen/Qwen3-8B
      - --port=8001
      - --enable-auto-tool-choice
      - --tool-call-parser=hermes
      - --reasoning-parser=qwen3
      - --enable-prompt-tokens-details
    restart: unless-stopped
    shm_size: 8gb
    volumes: ["models:/root/.cache/huggingface"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  sidecar:
    <<: *tokenplane
    profiles: [vllm]
    command: [attach, "http://vllm:8001", --name=vllm, "--control-plane=router:50051"]
    environment: *engine-secret
    # The sidecar is stopped first, so vLLM serves until its answers have finished.
    depends_on: [vllm]
    volumes: ["sidecar-state:/var/lib/tokenplane"]

volumes:
  models:
  router-state:
  sidecar-state:
