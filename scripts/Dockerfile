# From the repository's root:
#   docker build -f scripts/Dockerfile -t streamconv .
#   docker build -f scripts/Dockerfile -t streamconv --build-arg EXTRAS=gcs,s3 .
FROM python:3.12-slim AS build
ARG EXTRAS=""
COPY pyproject.toml README.md /src/
COPY streamconv /src/streamconv
COPY scripts/install-slim /src/scripts/
RUN sh /src/scripts/install-slim /opt/streamconv "$EXTRAS"

FROM python:3.12-slim
COPY --from=build /opt/streamconv /opt/streamconv
ENV PATH=/opt/streamconv/bin:$PATH
USER 65534:65534
WORKDIR /work
ENTRYPOINT ["streamconv"]
