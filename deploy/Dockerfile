# From the project's root:  docker build -f deploy/Dockerfile -t inferry .
# With extras:              docker build -f deploy/Dockerfile -t inferry:ray --build-arg EXTRAS=ray .

FROM python:3.11-bookworm AS build
ARG EXTRAS=""
WORKDIR /source
COPY . .
RUN python -m venv /opt/inferry \
    && /opt/inferry/bin/pip install --no-cache-dir ".${EXTRAS:+[$EXTRAS]}"

FROM python:3.11-slim-bookworm
# KubeRay's probes call wget. ONNX Runtime's StringNormalizer, in text models, needs the locale.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends locales wget \
    && localedef --inputfile en_US --charmap UTF-8 en_US.UTF-8 \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 inferry \
    && useradd --uid 10001 --gid 10001 --create-home inferry
COPY --from=build /opt/inferry /opt/inferry
# KubeRay starts Ray from a login shell, which sets PATH anew.
RUN echo "PATH=/opt/inferry/bin:\$PATH" > /etc/profile.d/inferry.sh
ENV PATH=/opt/inferry/bin:$PATH \
    HOME=/home/inferry \
    INFERRY_HOST=0.0.0.0 \
    RAY_USAGE_STATS_ENABLED=0
# By number, so that Kubernetes can tell that it isn't root.
USER 10001:10001
WORKDIR /home/inferry
EXPOSE 8000 8001 8002
ENTRYPOINT ["inferry"]
CMD ["--help"]
