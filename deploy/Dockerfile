# From the repository's root: docker build -f deploy/Dockerfile -t tokenplane .
# Add --build-arg EXTRAS=kv-events,store,tracing,engine for an image that can run the embedded engine.
FROM python:3.11-slim-bookworm AS build
ARG EXTRAS=kv-events,store,tracing
WORKDIR /source
COPY pyproject.toml LICENSE README.md requirements/pins.txt ./
COPY control_plane control_plane
COPY data_plane data_plane
COPY gen gen
COPY tokenplane tokenplane
RUN python -m venv /opt/tokenplane \
    && /opt/tokenplane/bin/pip install --no-cache-dir --constraint pins.txt ".[${EXTRAS}]"

FROM python:3.11-slim-bookworm
RUN useradd --create-home --uid 10001 tokenplane \
    && install -d -o tokenplane -m 700 /var/lib/tokenplane
COPY --from=build /opt/tokenplane /opt/tokenplane
ENV PATH=/opt/tokenplane/bin:$PATH XDG_STATE_HOME=/var/lib
# The state folder, which holds the SQLite store.
VOLUME /var/lib/tokenplane
USER 10001
EXPOSE 8000 50051
ENTRYPOINT ["tokenplane"]
CMD ["serve", "--host", "0.0.0.0"]
