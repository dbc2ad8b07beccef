# rolloutd in a container. The settings are in docs/configuration.md.

listen:
  socket: /run/rolloutd/rolloutd.sock

spool:
  path: /var/lib/rolloutd/spool

output:
  # A folder or any fsspec URL, such as s3://bucket/rollouts.
  path: ${ROLLOUTD_OUTPUT:-/var/lib/rolloutd/data}

metrics:
  # Every address of the container, so that Prometheus and probes reach it.
  listen: 0.0.0.0:9733
