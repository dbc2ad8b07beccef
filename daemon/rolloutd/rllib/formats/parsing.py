"""A record of RLlib's, from its JSON to each policy's columns as they are written there."""

import json
import string
from collections.abc import Mapping
from typing import Any

import msgspec

from rolloutd.columns.module_ids import DEFAULT_POLICY
from rolloutd.columns.steps import AGENT, END_FLAGS, REWARDS, STEP
from rolloutd.names import shorten

SINGLE, MULTI = "SampleBatch", "MultiAgentBatch"

# Once it is parsed, a list takes some 80 bytes and a number 32, however short its text.
_MAX_CONTAINERS = 1 << 23
_MAX_VALUES = 1 << 26
# A number, a literal or an escape that is cut short consists of these characters.
_UNFINISHED = string.ascii_letters + string.digits + "+-.\\\0"
# The first of these sets of columns that a record has tells a step from a batch, since a step has one number in each.
_STEP_MARKS = (frozenset({*END_FLAGS, STEP}), frozenset({REWARDS}), frozenset({"actions"}))
_MODULE = "module_id"


def parse(text: bytes) -> Any:
    """Python's JSON, which has `NaN` and `Infinity`. Raises `ValueError` or `RecursionError`."""
    if len(text) > _MAX_CONTAINERS and (
        text.count(b"[") + text.count(b"{") > _MAX_CONTAINERS or text.count(b",") > _MAX_VALUES
    ):
        raise ValueError("it has too many values to hold in memory; write smaller batches, or pack its columns")
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeDecodeError):
        pass  # the slower parser takes more, and tells where it stops
    try:
        return json.loads(text.decode())
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start + 1} is not UTF-8; save the file as UTF-8") from error
    except json.JSONDecodeError as error:
        is_misplaced = text.strip() in (b"{", b"[") or error.msg == "Extra data"
        hint = "; each record needs one line to itself, ended by LF or CRLF" if is_misplaced else ""
        raise ValueError(f"it is not JSON ({error.msg.removesuffix(' at')} at column {error.colno}){hint}") from error


def is_cut_short(line: bytes) -> bool:
    """Whether a line is the start of a JSON object and no more. A power cut may leave zeros for the rest."""
    text = line.decode(errors="ignore").rstrip(_UNFINISHED)
    if not text.startswith("{"):
        return not line.strip(b"\0")
    try:
        parse(text.encode())
    except (ValueError, RecursionError) as error:
        cause = error.__cause__
        return isinstance(cause, json.JSONDecodeError) and (cause.pos >= len(text) or "Unterminated" in cause.msg)
    return False


def unwrapped(record: Any) -> Any:
    """Ray Data wrote a record that it could not make a table of as `{"value": record}`."""
    is_wrapped = isinstance(record, Mapping) and len(record) == 1 and isinstance(record.get("value"), Mapping)
    return record["value"] if is_wrapped else record


def type_of(record: object) -> str:
    """A record's type, which older files do not name."""
    if not isinstance(record, Mapping):
        raise ValueError(f"a record is a JSON object, on a line of its own; got {shorten(record, 40)}")
    kind = record.get("type")
    if kind is None:
        return MULTI if "policy_batches" in record else SINGLE
    if not isinstance(kind, str) or kind not in (SINGLE, MULTI):
        raise ValueError(f"its type is {shorten(kind)}, and RLlib's are {SINGLE!r} and {MULTI!r}")
    return kind


def policies_of(record: Any) -> dict[str, Mapping[str, Any]]:
    """Each policy's columns. A single-agent record has only `default_policy`, unless it is a module's step."""
    if type_of(record) == SINGLE:
        columns = {name: values for name, values in record.items() if name != "type"}
        return _step(columns) if _is_step(columns) else {DEFAULT_POLICY: columns}
    policies = record.get("policy_batches")
    if not isinstance(policies, Mapping) or not all(isinstance(batch, Mapping) for batch in policies.values()):
        raise ValueError(f"a {MULTI} has each policy's columns under 'policy_batches'; got {shorten(policies, 40)}")
    return {str(policy): columns for policy, columns in policies.items()}


def _is_step(columns: Mapping[str, Any]) -> bool:
    for marks in _STEP_MARKS:
        if present := marks.intersection(columns):
            return all(isinstance(columns[name], int | float) for name in present)
    return False


def _step(step: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """A step as a batch of one row. A single-agent step has nulls for its agent and module."""
    columns = {name: [value] for name, value in step.items() if value is not None or name not in (AGENT, _MODULE)}
    return {str(step[_MODULE]) if _MODULE in columns else DEFAULT_POLICY: columns}
