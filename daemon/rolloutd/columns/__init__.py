"""Values to and from flat buffers, and flat buffers to and from Arrow. No I/O.

Only `arrow` imports pyarrow, so a rollout process never loads it.
"""
