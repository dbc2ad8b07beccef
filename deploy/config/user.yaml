# rolloutd as one user's service. The settings are in ~/.local/lib/rolloutd/current/docs/configuration.md.

spool:
  # Use a local disk that outlives a reboot. If your home folder is on the network, choose another place.
  path: ~/.local/state/rolloutd/spool

output:
  # A local folder or any fsspec URL, such as s3://bucket/rollouts. Each stream gets a folder in it.
  path: ~/rollouts

metrics:
  # Off, since the users of a machine cannot share a port. To turn it on, give a free one, as in 127.0.0.1:9734.
  listen: null
