# The configuration of every node's daemon. The settings are in docs/configuration.md.

listen:
  socket: /run/rolloutd/rolloutd.sock

spool:
  path: /var/lib/rolloutd/spool
  max_size: 10GiB

output:
  # From the secret `rolloutd`, such as s3://bucket/rollouts. All nodes share it, and their files make one dataset.
  path: ${ROLLOUTD_OUTPUT}
  # A node that goes away takes its spool along, so little should wait there.
  max_file_age: 1m

# `auto` would count the node's CPUs, and not the pod's share of them.
workers: 4
max_memory: 256MiB

metrics:
  # Every address of the pod, so that Prometheus and the probes reach it.
  listen: 0.0.0.0:9733

log:
  format: json
