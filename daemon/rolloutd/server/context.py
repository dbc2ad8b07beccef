"""What the tasks of one stream share."""

import anyio
from msgspec.structs import replace

from rolloutd.config import Output
from rolloutd.output.destination import Destination
from rolloutd.server.commit.quota import StreamQuota
from rolloutd.server.observe.metrics import StreamMetrics
from rolloutd.server.shared import DaemonContext

# A stream may take half of its output path's threads, so that one with many hung tables leaves some to the others.
_UPLOADS_A_STREAM = 8


class StreamContext:
    def __init__(self, stream: str, shared: DaemonContext, metrics: StreamMetrics, quota: StreamQuota) -> None:
        self.stream = stream
        self.shared = shared
        self.metrics = metrics
        self.quota = quota
        self.uploads = anyio.CapacityLimiter(_UPLOADS_A_STREAM)
        self._use(self._settings())

    def reconfigure(self) -> None:
        """Replace `output` and `destination` if the daemon's settings for the stream have changed."""
        if (output := self._settings()) != self.output:
            self._use(output)

    def _settings(self) -> Output:
        output = self.shared.config.output_for(self.stream)
        return replace(output, max_file_size=min(output.max_file_size, self.quota.total.max_file_size))

    def _use(self, output: Output) -> None:
        spool = self.shared.spool
        self.output: Output = output
        self.destination = Destination(self.stream, output, spool.id, spool.log_id, self.shared.disk)
