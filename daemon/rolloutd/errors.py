"""Every error and warning that rolloutd raises. Each message names the cause and the way out."""


class Error(Exception):
    """The base of all of rolloutd's errors."""

    # A writer raises the daemon's refusal of a batch at a later call. This is then the number of samples in that batch.
    refused_samples = 0


class UsageError(Error, ValueError):
    """An argument is wrong, or a call came at the wrong time."""


class ConfigError(Error, ValueError):
    """A setting is unknown or has a value that cannot be used."""


class ColumnError(Error, ValueError):
    """A batch does not fit its table, or holds a value that cannot be stored. None of it was stored."""


class RefusedError(Error):
    """The daemon understood a request and declined it."""


class LimitError(RefusedError):
    """A request is past one of the daemon's `limits`."""


class AccessError(RefusedError):
    """This user, or this token, may not do that."""


class ProtocolError(Error):
    """The peer sent bytes that the wire protocol does not allow."""


class UnavailableError(Error, TimeoutError):
    """The daemon did not answer in time."""

    def __init__(self, message: str, unacknowledged: int = 0) -> None:
        super().__init__(message)
        self.unacknowledged = unacknowledged


class InDoubtError(Error):
    """Samples were sent, and the daemon that answers now cannot say whether they were stored."""

    def __init__(self, message: str, samples: int = 0) -> None:
        super().__init__(message)
        self.samples = samples


class InUseError(Error):
    """Another process holds the socket, the spool or the metrics port."""


class SpoolError(Error):
    """The spool cannot be opened or written."""


class StoreError(Error):
    """The output path cannot be reached, read or written."""


class DatasetError(Error):
    """Recorded data is missing, damaged or inconsistent."""


class VersionError(Error):
    """A spool or file has a format version that this release does not know."""


class DatasetWarning(UserWarning):
    """Reading goes on, but without something that is there, such as a file's torn last line."""


class RecordingWarning(UserWarning):
    """Recording goes on, but something is not stored the way it came."""
