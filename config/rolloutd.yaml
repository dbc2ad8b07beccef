# rolloutd as a system service. Every setting is here, and all but the three paths are at their defaults.
# `rolloutd check-config FILE` checks a file and prints the effective settings.
#
# Sizes: 512MiB (binary) or 512MB (decimal). Durations: 90s, 5m, 1h30m.
# ${VARIABLE} in a value is replaced from the daemon's environment.

listen:
  # The Unix socket that writers connect to. They find this one without being told.
  socket: /run/rolloutd/rolloutd.sock
  # Who may record, in octal: the service's user and group.
  socket_mode: "0660"
  # Who may forget any stream, beside root and the service's user, such as [ops, "@wheel"].
  admins: []
  # Who may follow any stream live, beside those who may read its files. An object store's readers must be named here.
  readers: []
  # For containers and other hosts, such as 0.0.0.0:9734. It needs tokens, and off loopback a certificate and key.
  tcp: null
  # A token a line, each with an optional user's name after it, and then `read` if it may follow streams live.
  token_file: null
  tls_certificate: null
  tls_key: null

spool:
  # Acknowledged samples wait here until they are published. Use a local disk that outlives a reboot.
  path: /var/lib/rolloutd/spool
  # Intake pauses at three quarters of this. The rest is room to drain.
  max_size: 10GiB

output:
  # A local folder or any fsspec URL, such as s3://bucket/rollouts. Each stream gets a folder in it.
  path: /var/lib/rolloutd/data
  # For the URL's fsspec driver, such as {endpoint_url: "https://s3.example.com", secret: "${S3_SECRET}"}.
  storage_options: {}
  # parquet, or json for RLlib's JSON lines.
  format: parquet

  # A file is cut at whichever of these three it reaches first. A full one has exactly this many rows.
  max_num_samples_per_file: 100000
  # The file's own bytes, before its footer. Capped at an eighth of spool.max_size.
  max_file_size: 512MiB
  # Counted from the acknowledgement of the file's first sample.
  max_file_age: 5m

  # auto, lz4, zstd or none. auto is zstd for byte cells (images) and lz4 for the rest.
  compression: auto
  # The top-level columns to compress, such as [obs, new_obs]. null is every column, or in JSON those two.
  compress_columns: null
  # full or sparse. sparse stores null where new_obs is the next row's obs, and Dataset fills it in.
  new_obs: full
  # Let every writer add columns, leave some out and widen numbers, as if it had evolve=True.
  evolve: false
  # How long an object store or an output folder may make no progress before the attempt is given up and retried.
  timeout: 60s
  # Record a user's `cartpole` as <user>/cartpole.
  per_user: false
  # Delete a stream's oldest files for good, as in {max_age: 30d, max_size: 500GiB}.
  retention: off

# Overrides of `output`, by stream name or glob. Globs apply from top to bottom, then the exact name.
streams:
  # "ALE/*":
  #   new_obs: sparse
  # ALE/Pong-v5:
  #   max_num_samples_per_file: 20000

# Worker threads. auto is one for each CPU that the daemon may use, from 2 to 16.
workers: auto
# The memory for batches in flight. Writers wait while it is used up.
max_memory: 256MiB

metrics:
  # Where Prometheus scrapes. null turns it off.
  listen: 127.0.0.1:9733

log:
  # text, journal or json. auto is journal under systemd, and else text.
  format: auto
  # debug, info, warning or error.
  level: info

limits:
  # One frame from a writer, and so also the largest single sample. At most 1GiB.
  max_frame_size: 128MiB
  # Levels of nesting in a column. At most 24, since deeper Parquet cannot be read back.
  max_nesting: 16
  # Leaves of one table.
  max_columns: 1024
  # Streams of this daemon.
  max_streams: 10000
  # Tables of one stream.
  max_modules: 1024
  # Connections open at once.
  max_connections: 4096

# How long a stopping daemon waits without progress before it leaves the rest in the spool for its next start.
shutdown_timeout: 20s
