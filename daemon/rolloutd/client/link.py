"""Which daemon a producer has, a shared or a private one: how it is reached, asked to publish and left."""

import contextlib
import math
import sys
from collections.abc import Callable

from rolloutd import addresses
from rolloutd.client import clock, control
from rolloutd.client.channel import Channel
from rolloutd.client.connecting import connect
from rolloutd.client.options import WriterOptions
from rolloutd.client.outbox import Outbox
from rolloutd.errors import Error
from rolloutd.protocol.messages import Done, Publish

# A writer that has found no daemon for this long says so. One that is started beside its daemon finds it sooner.
_NOTICE_SECONDS = 1.0
# Of what a private daemon has logged, a writer repeats this many lines.
_MAX_DAEMON_MESSAGES = 10


class DaemonLink:
    """The link to a shared daemon, which somebody else starts and stops."""

    def __init__(self, stream: str, candidates: list[str], outbox: Outbox) -> None:
        self._stream = stream
        self._candidates = candidates
        self._outbox = outbox
        self._has_given_notice = False
        self._offline_advice = f'{addresses.HOW_TO_START}, or pass output="FOLDER" to record with a private daemon'

    @property
    def has_lease(self) -> bool:
        """Whether the daemon is kept running for this producer."""
        return False

    def open(self) -> None:
        """Do what must not wait for the writer's first call."""

    def connect(self) -> tuple[Channel, str]:
        self.give_notice()
        return connect([self._outbox.address] if self._outbox.address else self._candidates, math.inf)

    def give_notice(self) -> None:
        """Say once that no daemon has been found. This is no warning, because a filter could make that raise."""
        outbox = self._outbox
        if outbox.reached or outbox.refusal:
            return
        with outbox.lock:
            if self._has_given_notice or outbox.offline_for() < _NOTICE_SECONDS:
                return
            self._has_given_notice = True
        text = f"stream {self._stream!r} is waiting for a daemon: {self.trouble()}. {self._offline_advice}"
        with contextlib.suppress(OSError, ValueError):  # a closed standard error must not end the recording
            print(f"rolloutd: {text}", file=sys.stderr, flush=True)

    def trouble(self) -> str:
        """Why the producer's samples are waiting."""
        outbox = self._outbox
        if outbox.offline_since is None:
            return f"the daemon at {outbox.address} is not keeping up"
        where = outbox.address or " or ".join(self._candidates)
        return outbox.problem if where.partition(" or ")[0] in outbox.problem else f"{outbox.problem} ({where})"

    def advice(self) -> str:
        """What the user can do about `trouble`."""
        outbox = self._outbox
        return (
            control.how_to_ask(outbox.address)
            if outbox.offline_since is None and outbox.address
            else self._offline_advice
        )

    def publish(self, deadline: clock.Deadline) -> None:
        outbox = self._outbox
        assert outbox.address is not None, "the writer has been connected"
        control.ask_until(outbox.address, Publish(outbox.stream or self._stream), Done, deadline)

    def close(self, publish: bool, deadline: clock.Deadline) -> None:
        """All of the producer's samples are acknowledged."""
        if publish and self._outbox.address:
            self.publish(deadline)

    def leave(self) -> None:
        """Let the daemon end, without waiting for it."""

    def close_descriptors(self) -> None:
        """This sends nothing to the daemon, so a forked child can use it on its parent's descriptors."""


class PrivateLink(DaemonLink):
    """The link to the daemon of `output=`. `warn` takes what that daemon has logged."""

    def __init__(self, options: WriterOptions, outbox: Outbox, warn: Callable[[str], None]) -> None:
        from rolloutd.client.private import PrivateDaemon  # loaded late, so that other writers start sooner

        assert options.output is not None
        self._daemon = PrivateDaemon(options.output)
        super().__init__(options.stream, [self._daemon.address], outbox)
        self._warn = warn
        self._offline_advice = f"The private daemon's log is {self._daemon.log_path}"

    @property
    def has_lease(self) -> bool:
        return self._daemon.has_lease

    def open(self) -> None:
        self._daemon.start()
        self._repeat_messages()

    def connect(self) -> tuple[Channel, str]:
        try:
            self._daemon.ensure_running()
        except Error as error:
            if not self._outbox.reached:
                raise
            # A daemon that has run before may start again, so this is waited out like any other outage.
            raise ConnectionError(str(error)) from None
        return super().connect()

    def give_notice(self) -> None:
        """The user has no daemon to start."""

    def publish(self, deadline: clock.Deadline) -> None:
        self._daemon.ask(Publish(self._stream), Done, deadline)

    def close(self, publish: bool, deadline: clock.Deadline) -> None:
        self._daemon.publish_and_leave(self._stream, self._outbox.resolved > 0, deadline)
        self._repeat_messages()

    def leave(self) -> None:
        self._daemon.leave()

    def close_descriptors(self) -> None:
        self._daemon.close_descriptors()

    def _repeat_messages(self) -> None:
        for message in self._daemon.take_messages()[-_MAX_DAEMON_MESSAGES:]:
            self._warn(f"the private daemon says: {message}")
