"""Reading on Ray's workers. Import this only once Ray is asked for: it is an extra, and slow to load."""

from rolloutd.errors import UsageError

try:
    import ray.data  # noqa: F401
except ImportError as error:
    raise UsageError(f"reading on Ray needs Ray Data ({error}); run `pip install 'rolloutd[ray]'`") from error
