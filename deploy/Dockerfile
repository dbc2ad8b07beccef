# From the top of the clone: docker build -f deploy/Dockerfile -t rolloutd:local .

FROM python:3.12-slim AS build
# The drivers for object stores: any of s3, gcs and azure, with commas between, or nothing.
ARG EXTRAS=s3
WORKDIR /src
COPY pyproject.toml README.md ./
COPY daemon daemon
COPY deploy/config/container.yaml /etc/rolloutd/rolloutd.yaml
RUN python -m venv /opt/rolloutd \
    && /opt/rolloutd/bin/pip install --no-cache-dir --disable-pip-version-check ".${EXTRAS:+[$EXTRAS]}" \
    && chmod -R a+rX /opt/rolloutd /etc/rolloutd

FROM python:3.12-slim
RUN groupadd --gid 9733 rolloutd \
    && useradd --uid 9733 --gid 9733 --no-create-home --home-dir /var/lib/rolloutd --shell /usr/sbin/nologin rolloutd \
    && install -d -o rolloutd -g rolloutd -m 0755 /run/rolloutd \
    && install -d -o rolloutd -g rolloutd -m 0750 /var/lib/rolloutd \
    && install -d -o rolloutd -g rolloutd -m 0700 /var/lib/rolloutd/spool
COPY --from=build /opt/rolloutd /opt/rolloutd
COPY --from=build /etc/rolloutd /etc/rolloutd
ENV PATH=/opt/rolloutd/bin:$PATH
# A number, since Kubernetes cannot tell from a name that the user is not root.
USER 9733:9733
# Acknowledged samples are in the spool here, so it must outlive the container.
VOLUME /var/lib/rolloutd
EXPOSE 9733
# http.client and not urllib, which would go through a proxy that the environment names.
HEALTHCHECK --interval=15s --timeout=10s --start-period=1m CMD ["python", "-c", \
    "import http.client as h; c = h.HTTPConnection('127.0.0.1', 9733); c.request('GET', '/healthz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["rolloutd"]
CMD ["serve", "--config", "/etc/rolloutd/rolloutd.yaml"]
