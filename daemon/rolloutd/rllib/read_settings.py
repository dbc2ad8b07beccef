"""The settings with which each of RLlib's API stacks reads an input, or the reason why it cannot."""

import math
import re
import warnings
from collections.abc import Sequence
from typing import Any, TypeGuard

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.fs

from rolloutd.columns.images import codec_leaves
from rolloutd.columns.layout import ARROW_DTYPES, RUN_ID, WRITTEN_AT, Array, Node, walk
from rolloutd.columns.steps import DONE_FLAGS, END_FLAGS, STANDARD_FLAGS, TERMINATEDS
from rolloutd.dataset.dataset import Dataset
from rolloutd.errors import DatasetError, DatasetWarning
from rolloutd.formats.footers import open_parquet
from rolloutd.formats.registry import JSON, PARQUET
from rolloutd.rllib import releases
from rolloutd.rllib.algorithms import family, has_own_preprocessing
from rolloutd.rllib.formats.arrow_values import is_ray_column
from rolloutd.rllib.hooks import is_new_stack
from rolloutd.rllib.inputs import Input

_NEEDED = ("obs", "actions", "rewards", "new_obs", TERMINATEDS)
_SAMPLE_BATCH = re.compile(rb'"type":\s*"SampleBatch"')


class _EpisodeSteps(msgspec.Struct):
    t: int = 1


def format_for(config: Any) -> str:
    if not is_new_stack(config):
        return "json"
    return "episodes" if family(config) == "MARWIL" and config.beta else "parquet"


def for_old_stack(found: Input, is_recurrent: bool) -> dict[str, Any]:
    if not found.are_all(JSON.suffix) or not found.is_local:
        raise found.refusal("RLlib's old API stack trains from local JSON files", "--format", "json")
    first = found.places[0]
    with first.reaching() as fs, fs.open(first.path, "rb") as lines:
        record = next((line for line in lines if line.strip()), b"")
    if not _SAMPLE_BATCH.search(record):
        module = found.files[0].metadata.table if found.files else ""
        advice = "" if module else ", so with several policies add --module ID"
        problem = f"RLlib trains from the SampleBatch records of a single agent, and {first} has others{advice}"
        raise found.refusal(problem, "--format", "json", *(["--module", module] if module else []))
    if is_recurrent and b'"state_in_0"' not in record:
        raise DatasetError(
            f"RLlib's old API stack trains a recurrent model only from its recorded states, and {first} has none; "
            "leave config.api_stack(...) out to use the new API stack, which needs none"
        )
    if found.changed:
        raise _changed(found, found.changed, _NEEDED, "json")
    flags = [name for file in found.files[:1] for name in file.metadata.layout.nodes() if name in END_FLAGS]
    if len(flags) > 1 and not set(flags).isdisjoint(DONE_FLAGS):
        problem = f"the data has the flags {flags}, and RLlib may take a truncation among them for a termination"
        warnings.warn(str(found.refusal(problem, "--format", "json")), DatasetWarning, stacklevel=4)
    return {"input_": [place.path for place in found.places]}


def _changed(found: Input, changed: Sequence[str], needed: Sequence[str], kind: str) -> DatasetError:
    """The export gives each column one type. It leaves out the optional ones, or the rows that lack a needed one."""
    assert found.dataset is not None
    has_other_flags = any(name in END_FLAGS and name not in STANDARD_FLAGS for name in found.dataset.columns)
    # From other end flags, an export fills in the standard ones.
    optional = [name for name in found.optional if not (has_other_flags and name in STANDARD_FLAGS)]
    unneeded = [name for name in optional if name not in needed]
    stored = {name for file in found.files for name in file.metadata.layout.nodes()}
    kept = [name for name in found.dataset.columns if name in stored and name not in unneeded]
    return found.refusal(
        f"the columns {list(changed)} differ between the files, which RLlib would round, drop or fail on",
        *("--format", kind, *(["--columns", ",".join(kept)] if unneeded else [])),
        having=[name for name in optional if name in needed],
    )


def for_new_stack(config: Any, found: Input, is_recurrent: bool) -> dict[str, Any]:
    kind = format_for(config)
    if not found.are_all(PARQUET.suffix) or _has_a_batch_a_row(found.schema):
        problem = "RLlib's new API stack trains from Parquet with a step or an episode a row"
        raise found.refusal(problem, "--format", kind)
    if kind == "episodes" and not (found.has_episodes or is_recurrent):
        raise found.refusal("MARWIL needs whole returns, and RLlib takes each row for an episode", "--format", kind)
    offline = {
        "input_": [root.path for root in found.roots],
        "input_read_method": "read_parquet",
        "input_read_episodes": found.has_episodes or is_recurrent,
        "input_read_sample_batches": False,
    }
    if offline["input_read_episodes"]:
        offline |= _for_episodes(config, found, is_recurrent)
    else:
        offline["input_read_method_kwargs"] = _read_options(config, found) | config.input_read_method_kwargs
    if not found.is_local:
        offline["input_filesystem"] = pyarrow.fs.PyFileSystem(
            pyarrow.fs.FSSpecHandler(found.places[0].filesystem.get())
        )
    if not config.num_learners and not config.dataset_num_iters_per_learner:
        # RLlib requires a number, and its CQL fails on a local learner with 1.
        offline["dataset_num_iters_per_learner"] = 2 if family(config) == "CQL" else 1
    return offline


def _has_a_batch_a_row(schema: pa.Schema) -> bool:
    """RLlib's `DatasetWriter` writes such files."""
    lists = {field.name for field in schema if pa.types.is_list(field.type)}
    return "policy_batches" in schema.names or ("type" in schema.names and "rewards" in lists)


def _for_episodes(config: Any, found: Input, is_recurrent: bool) -> dict[str, Any]:
    from rolloutd.rllib.buffers import EachEpisodeOnce, WholeEpisodes

    releases.require_episode_decoder()
    offline, length = ({}, _mean_length(found)) if found.has_episodes else _for_sequences(config, found)
    # RLlib draws one train batch from each read, and by default reads as many episodes as it needs steps.
    episodes_a_batch = math.ceil(config.train_batch_size_per_learner / length)
    offline["input_read_batch_size"] = config.input_read_batch_size or episodes_a_batch
    # A burn-in leaves the first steps of each sequence untrained, so it needs sequences that begin anywhere.
    is_cut_in_place = is_recurrent and not getattr(config, "burnin_len", 0)
    if config.prelearner_buffer_class is None and (is_cut_in_place or format_for(config) == "episodes"):
        offline["prelearner_buffer_class"] = EachEpisodeOnce if is_cut_in_place else WholeEpisodes
    return offline


def _mean_length(found: Input) -> float:
    first = found.places[0]
    with first.reaching(), first.open() as source:
        items = open_parquet(source).read_row_group(0)[0][:64].to_pylist()
        return float(np.mean([max(msgspec.msgpack.decode(item, type=_EpisodeSteps).t, 1) for item in items]))


def _for_sequences(config: Any, found: Input) -> tuple[dict[str, Any], float]:
    """The settings that join rows into episodes, and the mean length of those."""
    from rolloutd.rllib.sequences import RowsAsEpisodes, SequenceData

    obstacles = {
        "offline_data_class": config.offline_data_class not in (None, SequenceData),
        "offline_evaluation_interval": config.offline_evaluation_interval,
    }
    if setting := next((name for name, is_set in obstacles.items() if is_set), None):
        problem = f"a recurrent module needs sequences, and with {setting} RLlib takes each row for an episode"
        raise found.refusal(problem, "--format", "episodes", "--incomplete", "keep")
    if changed := [name for name in found.changed if name in _NEEDED and name in found.optional]:
        raise _changed(found, changed, _NEEDED, "episodes")
    paths = [root.path for root in found.roots]
    dataset = found.dataset or Dataset(paths, filesystem=found.places[0].filesystem.get())
    (table,) = dataset.tables.values()
    unread = {RUN_ID, WRITTEN_AT, *found.optional}
    columns = [
        str(name)
        for name, node in table.layout.nodes().items()
        if name in _NEEDED
        or (name == "state_out" and config.prelearner_use_recorded_module_states)
        or (name not in unread and isinstance(node, Array) and node.dtype in ARROW_DTYPES)
    ]
    columns = list(config.input_read_method_kwargs.get("columns") or columns)
    offline = {"offline_data_class": SequenceData, "input_read_method_kwargs": {"columns": columns}}
    return offline, RowsAsEpisodes(dataset, columns).mean_length()


def _read_options(config: Any, found: Input) -> dict[str, Any]:
    """Only the columns that RLlib needs or can make tensors of, and the types of the byte cells among them."""
    needed = [config.input_read_schema.get(name, name) for name in _NEEDED]
    unread = {RUN_ID, WRITTEN_AT}
    if config.ignore_final_observation:
        unread.add(needed.pop(_NEEDED.index("new_obs")))
    elif any(file.metadata.sparse for file in found.files):
        raise found.refusal("the files have a sparse new_obs, which RLlib cannot fill in", "--format", "parquet")
    if changed := [name for name in found.changed if name in needed]:
        raise _changed(found, changed, needed, "parquet")
    if found.changed:
        unread.update(found.changed)
        problem = f"the columns {found.changed} differ between the files, so RLlib gets them only from an export"
        advice = found.refusal(problem, "--format", "parquet", having=found.optional)
        warnings.warn(str(advice), DatasetWarning, stacklevel=5)
    missing = [name for name in needed if name not in found.schema.names]
    if missing == [TERMINATEDS] and (flags := [name for name in found.schema.names if name in END_FLAGS]):
        raise found.refusal(f"RLlib needs the column {TERMINATEDS!r}, and the data has {flags}", "--format", "parquet")
    if missing:
        raise DatasetError(
            f"RLlib needs the columns {missing}, and the data has {found.schema.names}; "
            "if they have other names there, give those with config.offline_data(input_read_schema=...)"
        )
    nodes = found.files[0].metadata.layout.nodes() if found.files else {}
    if any(codec_leaves(file.metadata.layout) for file in found.files):
        raise found.refusal("the files have images with a codec, which RLlib cannot decode", "--format", "parquet")
    for name in needed:
        _check_column(config, found, name, nodes.get(name))
    columns = [f.name for f in found.schema if f.name in needed or (f.name not in unread and _is_numeric(f.type))]
    cells = {name: (np.dtype(node.dtype), node.shape) for name in columns if _is_cell(node := nodes.get(name))}
    return {"columns": columns} | ({"tensor_column_schema": cells} if cells else {})


def _check_column(config: Any, found: Input, name: str, node: Node | None) -> None:
    field = found.schema.field(name)
    if found.is_export and field.nullable:
        problem = f"column {name!r} is optional, and RLlib cannot train from None; export with --having {name}"
        warnings.warn(problem, DatasetWarning, stacklevel=6)
    if pa.types.is_list(field.type) and not is_ray_column(field) and not has_own_preprocessing(config):
        raise DatasetError(f"column {name!r} varies in length, which no export mends; pad it in a learner connector")
    if node is not None and not _is_cell(node) and any(map(_is_cell, walk(node))):
        flatten = [] if has_own_preprocessing(config) else ["--flatten"]
        raise found.refusal(f"column {name!r} has byte cells inside it", "--format", "parquet", *flatten)


def _is_cell(node: Node | None) -> TypeGuard[Array]:
    return isinstance(node, Array) and node.cell


def _is_numeric(kind: pa.DataType) -> bool:
    kind = getattr(kind, "storage_type", kind)
    kind = kind.value_type if pa.types.is_fixed_size_list(kind) else kind
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))
