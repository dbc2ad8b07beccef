"""A hook's arguments. They are checked in the driver, and travel in the config to runners and checkpoints."""

import os
import re
from typing import Any

from rolloutd import addresses, names
from rolloutd.client.on_error import ErrorPolicy
from rolloutd.client.private import PrivateOutput
from rolloutd.client.writer import Writer
from rolloutd.errors import UsageError
from rolloutd.rllib.recording.recorder import Recorder

# The driver's writers for `output=`, by output and stream. They write nothing. They keep the private daemon alive while
# runners restart, and publish when the script ends, since Ray kills the runners then.
_drivers_writers: dict[tuple[str, str], Writer] = {}


class HookOptions:
    """Version 1's checkpoints hold these attributes, and a function that calls `open`."""

    def __init__(
        self, stream: str | None, *, evaluation: str | None = None, infos: bool = True, **options: Any
    ) -> None:
        if not isinstance(evaluation, str | None):
            raise UsageError(
                f"evaluation is the name of a stream for evaluation's steps; got {names.shorten(evaluation)}"
            )
        if not isinstance(infos, bool):
            raise UsageError(f"infos is True or False; got {names.shorten(infos)}")
        self.stream, self.evaluation = stream, evaluation
        if not (streams := [names.check_stream(name) for name in self._streams()]):
            raise UsageError("name a stream, or one for evaluation")
        if len(streams) == 2 and names.nested(*streams):
            raise UsageError(f"one of the streams {streams} would lie inside the other; name them side by side")
        self._infos, self._options, self._address = infos, options, None

        # Runners have neither the driver's working folder nor, in a cluster that ran before it, its environment.
        if options.get("output") is not None:
            options["output"] = PrivateOutput.parse(options["output"], options.get("storage_options")).path
            self.hold_output()
        else:
            ErrorPolicy.open(streams[0], **options)[1].close()  # a writer connects only once it has samples
            chosen = options.get("address") or os.environ.get(addresses.ENVIRONMENT_VARIABLE)
            self._address = addresses.candidates(chosen)[0] if chosen else None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A restoring driver settles the address here, so that its runners get the one that it would use itself."""
        vars(self).update(state)
        self._address = self._address_here()

    def _streams(self) -> list[str]:
        return [name for name in (self.stream, self.evaluation) if name is not None]

    def wants(self, config: Any) -> bool:
        """Whether a runner has steps to record. A training runner also evaluates, if there is no other."""
        return self.evaluation is not None or not config.get("in_evaluation")

    def open(self, config: Any, runner_index: int | None) -> Recorder | None:
        """Make a runner's recorder. Returns None if the runner's steps are not wanted."""
        return Recorder(self, config, runner_index) if self.wants(config) else None

    @property
    def has_infos(self) -> bool:
        return self._infos

    def for_writer(self) -> dict[str, Any]:
        """The arguments of `ErrorPolicy.open` in this process."""
        return {**self._options, "address": self._address_here()}

    def _address_here(self) -> str | None:
        """A socket from the driver's environment may be on another host, or have ended since a checkpoint was made."""
        address, own = self._address, os.environ.get(addresses.ENVIRONMENT_VARIABLE)
        if self._options.get("address") or address is None or address == own or not os.path.isabs(address):
            return address
        if _has_ended(address) or (own and not os.path.exists(address)):
            return addresses.candidates(own)[0] if own else None
        return address

    def hold_output(self) -> None:
        """In the driver, start or join the private daemon of `output=`."""
        if (output := self._options.get("output")) is None:
            return
        for stream in self._streams():
            writer = ErrorPolicy.open(stream, **self._options)[0]
            if _drivers_writers.setdefault((output, stream), writer) is not writer:
                writer.close()

    def release_output(self) -> None:
        for stream in self._streams():
            if writer := _drivers_writers.pop((self._options.get("output", ""), stream), None):
                ErrorPolicy(writer, self._options.get("on_error", "raise")).close()


def _has_ended(socket: str) -> bool:
    """Whether no daemon will listen there again. `rolloutd run` removes its socket's folder, unless it is killed."""
    folder = os.path.dirname(socket)
    if not os.path.isdir(folder):
        return True
    if not re.fullmatch(r"rolloutd-\w{8}", os.path.basename(folder)) or not os.access(socket, os.W_OK):
        return False
    try:
        addresses.connect([socket], 1.0)[0].close()
    except ConnectionError:
        return True
    return False
