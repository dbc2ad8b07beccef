"""A stream's write-ahead log together with its state: what is stored, under which row numbers, and what may go."""

from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from time import monotonic, time_ns

from rolloutd import names
from rolloutd.errors import ProtocolError
from rolloutd.protocol.states import check_next
from rolloutd.server.commit import entries
from rolloutd.server.commit.entries import Change, Checkpoint, Cut, Published, Stored, StreamState
from rolloutd.server.commit.payloads import IncomingBatch
from rolloutd.spool.log import START, Log
from rolloutd.spool.records import NO_PAYLOAD, Payload, Position, SegmentReader

# A producer that has been away for this much of the daemon's uptime is forgotten.
PRODUCER_LIFETIME = 7 * 24 * 3600.0


class StreamLog:
    """Every method blocks, and the caller makes one call at a time. The state never runs ahead of the disk."""

    def __init__(self, log: Log) -> None:
        self.wal = log
        self.state = StreamState()
        # For each segment, the row that each table must have published before the segment may go.
        self._needs: dict[str, dict[str, int]] = {}
        # Of the batches still in the log, this is the largest mean size of a row.
        self.largest_row = 0
        self.has_pages = False
        self._ticked = monotonic()

    def recover(self, progress: Callable[[], None] = lambda: None) -> None:
        known = START
        if (data := self.wal.read_checkpoint()) is not None:
            checkpoint = entries.decode_checkpoint(data)
            self.state, known = checkpoint.ledger, Position(checkpoint.segment, checkpoint.offset)
        for record, is_intact in self.wal.recover(known):
            progress()
            entry = entries.decode_entry(record.entry)
            # A table is unknown if every copy of its layout is damaged.
            if entry is None or (isinstance(entry, Stored | Cut | Published) and entry.table not in self.state.tables):
                with closing(SegmentReader(self.wal.path(record.position.segment))) as reader:
                    self.wal.report(reader, record)
            elif record.position < known:
                self._note(entry, record.position)
            elif isinstance(entry, StreamState):
                self.state = entry
            elif isinstance(entry, Stored) and not is_intact:
                # Its rows are counted as lost. Its producer may still send it again.
                self.state.take_rows(entry)
            else:
                self._apply(entry, record.position)

    def _apply(self, entry: Change, position: Position) -> None:
        self.state.apply(entry)
        self._note(entry, position)

    def _note(self, entry: Change | StreamState, position: Position) -> None:
        if isinstance(entry, Stored):
            self._needs.setdefault(position.segment, {})[entry.table] = entry.first_row + entry.rows
            self.largest_row = max(self.largest_row, sum(entry.buffers) // entry.rows)
            self.has_pages |= bool(entry.pages)

    def commit(self, changes: Sequence[Change], arrivals: Sequence[IncomingBatch]) -> None:
        """Store the changes and batches under one sync, and give each batch its outcome. On an error, none counts."""
        self._tick()
        accepted = self._number(arrivals)
        self._order_labels([entry for _, entry in accepted if entry.table == names.LABELS])
        records: list[tuple[Change, Payload]] = [(entry, arrival.payload or NO_PAYLOAD) for arrival, entry in accepted]
        records += [(change, NO_PAYLOAD) for change in changes]
        if not records:
            return
        encoded = [(entries.encode(entry), payload) for entry, payload in records]
        positions = self.wal.append(encoded, opening=lambda: entries.encode(self.state))
        for (entry, _), position in zip(records, positions, strict=True):
            self._apply(entry, position)
        for (arrival, _), position in zip(accepted, positions, strict=False):
            arrival.position = position

    def probe(self) -> None:
        """Raise unless the log takes a record again."""
        self.wal.append([(entries.encode(self.state), NO_PAYLOAD)], opening=lambda: entries.encode(self.state))

    def _number(self, arrivals: Sequence[IncomingBatch]) -> list[tuple[IncomingBatch, Stored]]:
        """The batches that are next in their producers' order, each with its table's next rows."""
        sequences: dict[int, int] = {}
        rows: dict[str, int] = {}
        accepted = []
        for arrival in arrivals:
            producer, table, sequence = arrival.producer, arrival.message.table, arrival.message.sequence
            state = self.state.producers.get(producer)
            if state is None:
                arrival.refusal = ProtocolError("the client sent a batch after its producer's goodbye")
                continue
            stored = sequences.get(producer, state.sequence)
            if sequence <= stored:
                arrival.refusal = None
                continue
            arrival.prepare()
            arrival.refusal = check_next(sequence, stored) or arrival.refusal
            if arrival.refusal is None:
                first_row = rows.get(table, self.state.tables[table].next_row)
                accepted.append((arrival, arrival.entry(first_row)))
                sequences[producer], rows[table] = sequence, first_row + arrival.message.rows
        return accepted

    def _order_labels(self, labels: Sequence[Stored]) -> None:
        """The label with the latest time holds. After the clock has stepped back, times go on from where it was."""
        now = time_ns()
        for entry in labels:
            if now > self.state.labelled_at:
                entry.labelled_at = now
            else:
                # Labels of equal times hold in the order of their rows.
                entry.labelled_at = entry.written_at = self.state.labelled_at + 1
                entry.delays = []

    def _tick(self) -> None:
        now = monotonic()
        self.state.clock += now - self._ticked
        self._ticked = now

    def needless_segments(self) -> list[str]:
        """The run of oldest segments whose rows are all published."""
        needless = []
        for segment in self.wal.segments:
            if any(self.state.tables[name].published < row for name, row in self._needs.get(segment, {}).items()):
                break
            needless.append(segment)
        return needless

    def checkpoint(self, connected: Collection[int]) -> None:
        """Write the state beside the log, and then delete the segments that are no longer needed."""
        self._tick()
        oldest = self.state.clock - PRODUCER_LIFETIME
        self.state.producers = {
            producer: state
            for producer, state in self.state.producers.items()
            if state.seen >= oldest or producer in connected
        }
        self.wal.write_checkpoint(entries.encode(Checkpoint(*self.wal.end, self.state)))
        for segment in self.needless_segments():
            self.wal.delete(segment)
            self._needs.pop(segment, None)
        if not self._needs:
            self.largest_row = 0
