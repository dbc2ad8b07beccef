"""What all recorders share: their writer, the policy's extra columns, and the columns of a transition."""

import dataclasses
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Self

import numpy as np

from rolloutd.client.on_error import ErrorPolicy
from rolloutd.client.writer import Writer
from rolloutd.columns import tagged
from rolloutd.columns.declared import Column
from rolloutd.columns.foreign import plain, to_numpy
from rolloutd.errors import ColumnError, RecordingWarning, UsageError
from rolloutd.names import shorten
from rolloutd.rllib.formats.action_scales import ACTIONS_NORMALIZED

# Rows wait this long to be sent together, because an environment's images compress well only side by side.
_LINGER = 1.0
_MAX_SPEC_BYTES = 16 << 10
_MAX_DEPTH = 64

_TYPES = {
    "rewards": Column(np.float64),
    "terminateds": Column(bool, ()),
    "truncateds": Column(bool, ()),
    "eps_id": Column(np.int64, ()),
    "t": Column(np.int64, ()),
    "new_obs_missing": Column(bool, ()),
}
_OWN_COLUMNS = frozenset(
    {*_TYPES, "obs", "actions", "new_obs", "infos", "reset_infos", "agent_id", "module_id", "env_t"}
)
IMMUTABLE = frozenset({int, float, bool, str, bytes, type(None), np.int64, np.float32, np.float64, np.bool_})


def snapshot(value: Any, depth: int = 0) -> Any:
    """A copy that stays as it is when an environment or a policy reuses its arrays and dicts."""
    if type(value) in IMMUTABLE:
        return value
    if isinstance(value, np.ndarray):
        copy = value.copy()
        if value.dtype.kind == "O" and depth < _MAX_DEPTH:
            for index in np.ndindex(value.shape):
                copy[index] = snapshot(value[index], depth + 1)
        return copy
    if depth < _MAX_DEPTH:
        if isinstance(value, Mapping):
            return {key: snapshot(item, depth + 1) for key, item in plain(value).items()}
        if isinstance(value, list | tuple):
            items = [snapshot(item, depth + 1) for item in value]
            if isinstance(value, list):
                return items
            return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, np.generic):
        return value
    try:
        array = to_numpy(value)
    except ColumnError:
        return value  # for the writer to refuse by name or, in an info, to store as its repr
    return value if array is None else array.copy()


def is_nonzero(value: Any) -> bool:
    """Whether a reward or an end flag, bare or in any library's array, says anything."""
    return bool(value if isinstance(value, int | float | np.generic) else np.any(snapshot(value)))


class Recording:
    """`spec` is the environment's spec, or its id. `options` are `info_columns`, `on_error` and those of `Writer`."""

    # Version 1's pickles have none.
    info_columns: tuple[str, ...] = ()

    def __init__(
        self,
        stream: str,
        spec: Any,
        infos: bool | Collection[Any],
        options: Mapping[str, Any],
        observation_space: Any = None,
        action_space: Any = None,
    ) -> None:
        if isinstance(infos, str) or not isinstance(infos, bool | Collection):
            raise UsageError(f"infos is True, False or a list of keys; got {shorten(infos)}")
        self.has_infos = infos is not False
        self._info_keys = None if isinstance(infos, bool) else frozenset(infos)
        options = dict(options)
        self.info_columns = _check_info_columns(options.pop("info_columns", ()))
        self.extras: dict[str, Any] = {}
        self._warned: set[str] = set()
        defaults = {"observation_space": observation_space, "action_space": action_space, "linger": _LINGER}
        merged = {
            "columns": {**_TYPES, **(options.get("columns") or {})},
            "metadata": {**_describe_spec(spec), ACTIONS_NORMALIZED: False, **(options.get("metadata") or {})},
        }
        self.writer, self.errors = ErrorPolicy.open(stream, **{**defaults, **options, **merged})

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Version 1's pickles have no `errors`."""
        vars(self).update({"errors": ErrorPolicy(state["writer"])} | state)

    def add(self, columns: Mapping[str, Any]) -> None:
        if taken := columns.keys() & {*_OWN_COLUMNS, *self.info_columns}:
            raise UsageError(f"the recorder writes {sorted(taken)} itself; give your column another name")
        self.extras.update(snapshot(columns))

    def take_extras(self) -> dict[str, Any]:
        """What `add` has been given since the last step."""
        extras, self.extras = self.extras, {}
        return extras

    def warn_once(self, problem: str) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            warnings.warn(f"stream {self.writer.stream!r}: {problem}", RecordingWarning, stacklevel=3)

    def skip(self, problem: str, samples: int, episodes: Iterable[int] = ()) -> None:
        """Tell of steps that make no rows. `episodes` are those that they belong to, where these have not ended."""
        self.errors.count(samples, episodes, problem)
        self.warn_once(problem)

    @property
    def keeps_all(self) -> bool:
        return self.has_infos and self._info_keys is None

    def keeps(self, key: Any) -> bool:
        """Whether this key of an info is to be stored, in `infos` or in a column of its own."""
        return (self.has_infos and (self._info_keys is None or key in self._info_keys)) or key in self.info_columns

    def typed_infos(self, info: Any) -> dict[str, Any]:
        """The values that an info has for `info_columns`."""
        given = plain(info) if isinstance(info, Mapping) else {}
        return {key: snapshot(given[key]) for key in self.info_columns if given.get(key) is not None}

    def check_typed_infos(self, row: Mapping[str, Any]) -> None:
        for key in self.info_columns:
            if key not in row:
                self.note_absent(key)

    def note_absent(self, key: str) -> None:
        """An info has no value for one of `info_columns`, which raises unless that column can hold None."""
        producer = self.writer._producer
        if getattr(producer.declared.get(key), "optional", False):
            return
        problem = f"a step's info has no {shorten(key)}, which info_columns names"
        if not producer.is_lenient:
            raise ColumnError(
                f"{problem}; if only some steps have it, declare it, "
                f'as in columns={{{shorten(key)}: rolloutd.Column("float64", optional=True)}}'
            )
        self.warn_once(f"{problem}, so such rows have None for it")

    def narrow(self, info: Any) -> Any:
        """The part of an info that is to be stored as JSON."""
        if self._info_keys is None or not isinstance(info, Mapping):
            return info
        return {key: value for key, value in info.items() if key in self._info_keys}


class EnvRecorder:
    """What every recorder adds to its library's wrapper class, which must come after this one among its bases."""

    _recording: Recording

    @property
    def writer(self) -> Writer:
        return self._recording.writer

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> Any:
        self.close()

    def add(self, **columns: Any) -> None:
        """Give extra columns for the next step.

        In a vector environment, each has a value for every environment, or one scalar for all. Under PettingZoo's
        parallel API, each may be a dict by agent.
        """
        try:
            self._recording.add(self._as_extras(columns))
        except Exception as error:  # noqa: BLE001
            self._recording.errors.handle(error, "the columns of a call to add() are left out")

    def _as_extras(self, columns: dict[str, Any]) -> dict[str, Any]:
        return columns

    def close(self, *, publish: bool = False, **options: Any) -> None:
        """Close the writer and the environment. With `publish`, the rows are at the output path when this returns."""
        try:
            self._recording.errors.close(publish)
        finally:
            super().close(**options)  # type: ignore[misc]


def transition(
    obs: Any, action: Any, reward: Any, new_obs: Any, terminated: Any, truncated: Any, eps_id: Any, t: Any, missing: Any
) -> dict[str, Any]:
    """The columns that all recorders write first, for one step or for a batch of steps."""
    return {
        "obs": obs,
        "actions": action,
        "rewards": reward,
        "new_obs": new_obs,
        "terminateds": terminated,
        "truncateds": truncated,
        "eps_id": eps_id,
        "t": t,
        "new_obs_missing": missing,
    }


def _check_info_columns(keys: Any) -> tuple[str, ...]:
    if isinstance(keys, str | Mapping) or not isinstance(keys, Collection) or not all(type(k) is str for k in keys):
        raise UsageError(f"info_columns is a list of an info's keys, whose types go in columns=; got {shorten(keys)}")
    if taken := _OWN_COLUMNS.intersection(keys):
        raise UsageError(
            f"the recorder writes {sorted(taken)} itself; pass that info's value to add(), by another name"
        )
    return tuple(dict.fromkeys(keys))


def _describe_spec(spec: Any) -> dict[str, Any]:
    if isinstance(spec, str):
        return {"env_id": spec}
    if not dataclasses.is_dataclass(spec):
        return {}
    fields = {field.name: getattr(spec, field.name) for field in dataclasses.fields(spec)}
    fields["additional_wrappers"] = [vars(wrapper) for wrapper in fields.get("additional_wrappers", ())]
    for bulky in ("kwargs", "additional_wrappers"):
        if len(tagged.dumps(fields.get(bulky), lambda key, value: None)) > _MAX_SPEC_BYTES:
            fields[bulky] = tagged.bounded_repr(fields[bulky])
    return {"env_id": fields.get("id"), "env_spec": fields}
