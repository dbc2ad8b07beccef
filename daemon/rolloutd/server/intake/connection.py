"""One client's conversation with the daemon.

One task reads frames and answers requests in order. Another sends acknowledgements. Only the latest of those matters,
so a client that does not read holds no memory. protocol/states.py says which message is legal when.
"""

import contextlib
from collections.abc import Awaitable, Callable
from functools import partial

import anyio
import msgspec

from rolloutd import names
from rolloutd.columns import images
from rolloutd.columns.labels import LABELS_LAYOUT
from rolloutd.columns.layout import Image
from rolloutd.errors import AccessError, Error, InDoubtError, ProtocolError
from rolloutd.formats.metadata import Run
from rolloutd.protocol import frames, messages
from rolloutd.protocol.messages import Refused, Reply, Report, Request
from rolloutd.protocol.states import ConnectionState, State
from rolloutd.server.commit import payloads
from rolloutd.server.commit.committer import Submission
from rolloutd.server.commit.entries import Left
from rolloutd.server.commit.payloads import IncomingBatch
from rolloutd.server.feed.subscriber import Subscriber
from rolloutd.server.intake import validate
from rolloutd.server.intake.access import Caller
from rolloutd.server.intake.budget import Claim
from rolloutd.server.intake.wire import SMALL, STALL_SECONDS, ClientSocket, Disconnected
from rolloutd.server.publish.row_groups import BATCH_OVERHEAD
from rolloutd.server.shared import in_thread
from rolloutd.server.stream import Stream
from rolloutd.server.streams import Streams
from rolloutd.server.waiting import Signal, background_tasks

# Clients are asked for batches of this size, because larger ones do not fit the processor's cache.
_BATCH_BYTES = 4 << 20
# A batch with pages is decoded a page at a time, so it may be as large as a row group of images.
_PAGED_BATCH_BYTES = 15 << 20
# A plain batch of this size is checked and compressed in a thread of its own. Smaller ones, and compressed ones of up
# to `_BATCH_BYTES`, are prepared by the thread that syncs their group.
_PARALLEL_BYTES = 256 << 10
# A batch of this size may take seconds to check, so it does not wait in line with ordinary ones.
_OVERSIZE_BYTES = 2 * _BATCH_BYTES
# The memory that a Python integer takes in a list.
_INT_BYTES = 40
# How long an ending connection waits to send its last acknowledgement or its refusal.
_LAST_REPLY_SECONDS = 2.0
_MEASURE_SECONDS = 0.1
# How long a client over TCP has to show its token.
_AUTHENTICATION_SECONDS = 10.0


class Connection:
    def __init__(self, wire: ClientSocket, streams: Streams, report: Callable[[], Report]) -> None:
        # Cancelled to stop reading. What has been read is still stored and answered.
        self.reading = anyio.CancelScope()
        self._wire = wire
        self._streams = streams
        self._shared = streams.shared
        self._report = report
        self._caller: Caller | None = None
        self._token = ""
        self._stream: Stream | None = None
        self._producer = 0
        self._run = b""
        self._resumes = False
        self._protocol = ConnectionState(needs_token=wire.uid is None)
        self._in_flight = 0
        self._stored = self._acknowledged = 0
        self._refusal: Refused | None = None
        self._changed = Signal()
        self._writing = anyio.Lock(fast_acquire=True)
        self._subscriber: Subscriber | None = None

    async def run(self) -> None:
        try:
            async with background_tasks() as tasks:
                tasks.start_soon(self._acknowledge)
                with self.reading, contextlib.suppress(Disconnected):
                    try:
                        await self._read()
                    except Error as error:
                        self._refusal = self._refuse(error, closing=True)
                self._refusal = self._refusal or self._fencing()
                self._detach()
                with anyio.move_on_after(_LAST_REPLY_SECONDS), contextlib.suppress(Disconnected):
                    await self._send_last_replies()
        finally:
            self._detach()

    @property
    def is_unauthenticated(self) -> bool:
        return self._protocol.state is State.UNAUTHENTICATED

    def is_abandoned(self) -> bool:
        """Whether its client has gone, or a reload has taken its token away."""
        return self._wire.has_hung_up() or bool(self._token and self._shared.guard.caller(self._token) != self._caller)

    def _fencing(self) -> Refused | None:
        """The refusal for a connection that a newer one has replaced. That is routine, so it is not logged."""
        if self._stream and self._stream.producers.get(self._producer, self.reading) is not self.reading:
            return Refused.of(ProtocolError("a newer connection has said hello as this producer"), closing=True)
        return None

    def _detach(self) -> None:
        if self._subscriber:
            self._subscriber.detach()
        if self._stream and self._stream.producers.get(self._producer) is self.reading:
            del self._stream.producers[self._producer]

    async def _send_last_replies(self) -> None:
        while self._in_flight:
            await self._changed.wait()
        await self._send_ack()
        if self._refusal:
            await self._write(self._refusal)
        if self._stream:
            await self._streams.drop_if_unused(self._stream)

    async def _acknowledge(self) -> None:
        try:
            while True:
                await self._send_ack()
                if self._stored == self._acknowledged:
                    await self._changed.wait()
        except Disconnected:
            return  # the reader still takes what the client sent before it went

    async def _send_ack(self) -> None:
        async with self._writing:
            if (stored := self._stored) > self._acknowledged:
                await self._wire.write(frames.head(messages.Ack(stored)))
                self._acknowledged = stored

    async def _write(self, reply: Reply) -> None:
        async with self._writing:
            await self._wire.write(frames.head(reply))

    def _refuse(self, error: Error, sequence: int | None = None, closing: bool = False) -> Refused:
        if self._stream:
            self._stream.metrics.note_error(f"refused {self._wire.client}: {error}")
        return self._shared.refusals.refuse(self._wire.client, error, sequence, closing)

    async def _read(self) -> None:
        with anyio.move_on_after(_AUTHENTICATION_SECONDS if self.is_unauthenticated else STALL_SECONDS) as silence:
            if self.is_unauthenticated and (tls := self._shared.guard.tls):
                await self._wire.start_tls(tls)
            frames.check_preamble(await self._wire.read_start(len(frames.PREAMBLE)))
            if self.is_unauthenticated:
                await self._reply(await self._next_frame())
        while not silence.cancelled_caught and self._protocol.state not in (State.CLOSED, State.SUBSCRIBED):
            await self._reply(await self._next_frame())
        if self._subscriber:
            async with background_tasks() as tasks:
                tasks.start_soon(self._feed, self._subscriber)
                with contextlib.suppress(Disconnected):
                    while True:
                        await self._reply(await self._next_frame())

    async def _feed(self, subscriber: Subscriber) -> None:
        try:
            with contextlib.suppress(Disconnected):
                await subscriber.run()
        except Error as error:
            self._refusal = self._refuse(error, closing=True)
        self.reading.cancel()

    async def _reply(self, reply: Reply | None) -> None:
        if reply:
            self._protocol.on_reply(reply)
            await self._write(reply)

    def _authenticate(self, token: str) -> None:
        if (caller := self._shared.guard.caller(token)) is None:
            raise AccessError("the token is not one of those in the daemon's listen.token_file; ask its operator")
        self._caller, self._token = caller, token

    async def _identify(self) -> Caller:
        if self._caller is None:
            assert self._wire.uid is not None, "a client over TCP has shown its token"
            self._caller = await in_thread(self._shared.lookups, partial(Caller.local, self._wire.uid), abandon=True)
        return self._caller

    async def _next_frame(self) -> Reply | None:
        """Read a request and return its reply. The caller sends that, so the parsed request is freed before then."""
        prefix = await self._wire.read_start(frames.PREFIX.size)
        size, body = frames.PREFIX.unpack(prefix)
        if self.is_unauthenticated and (body or size > SMALL):
            raise self._protocol.out_of_turn()  # a client without a token gets only one small read
        frames.check_sizes(size, body, self._shared.config.limits.max_frame_size)
        request = await self._read_request(size)
        if body and not isinstance(request, messages.Data):
            raise ProtocolError("the client sent a body with a message that is no batch")
        rule = self._protocol.on_request(request)
        try:
            return await self._serve(request, body)
        except Error as error:
            if rule.refusal_closes or isinstance(error, ProtocolError):
                raise
            return self._refuse(error)

    async def _read_request(self, size: int) -> Request:
        if size <= SMALL:
            return frames.parse_request(await self._wire.read(size))
        claim = Claim(size, self._shared.intake)
        try:
            return frames.parse_request(await self._wire.read_claimed(size, claim))
        finally:
            claim.release()

    async def _receive_batch(self, message: messages.Data, size: int) -> None:
        stream, layout = self._joined(), self._protocol.layouts[message.table]
        validate.check_data(message, layout)
        table = stream.log.state.tables[message.table]
        layout = images.as_stored(layout, table.current)
        while stream.committer.trouble:
            await stream.committer.changed.wait()
        plain = 0 if message.codec == "none" else frames.plain_size(message, self._shared.config.limits.max_frame_size)
        # Until its sync, a body may be held both plain and compressed.
        other_form = payloads.checking_size(message, layout) if message.pages else plain or size
        if images.codec_leaves(layout):
            other_form += payloads.encoding_size(message, layout)
        memory, shared = size + other_form + BATCH_OVERHEAD + _INT_BYTES * len(message.delays), self._shared
        claim = Claim(memory, stream.intake, shared.intake if memory <= stream.intake.limit else shared.oversize_intake)
        try:
            body = await self._wire.read_claimed(size, claim)
            arrival = IncomingBatch(self._producer, self._run, message, layout, body, table.pack(layout))
            if images.codec_leaves(layout):
                await self._encode_frames(arrival)
            elif max(size, other_form, arrival.work) > _OVERSIZE_BYTES:
                await in_thread(shared.oversize_checks, arrival.prepare)
            elif arrival.work > _BATCH_BYTES if plain else size >= _PARALLEL_BYTES:
                await shared.compressors.run(arrival.prepare)
            if self.reading.cancel_called:
                raise Disconnected  # this batch must not overtake one that was turned back
        except BaseException:
            claim.release()
            raise
        self._in_flight += 1
        stream.committer.submit(Submission(arrival, claim, self._committed, self._turned_back))

    async def _encode_frames(self, arrival: IncomingBatch) -> None:
        pool, arrival.known_frames = self._shared.frame_encoders, self._shared.known_frames
        # JPEG takes about as long as receiving the pixels, so more threads would only add their own cost.
        if any(isinstance(at.node, Image) and at.node.codec == "png" for at in images.codec_leaves(arrival.layout)):
            await pool.run(arrival.check)
            async with anyio.create_task_group() as tasks:
                for _ in range(min(pool.idle, arrival.encoding.threads) if arrival.encoding else 0):
                    tasks.start_soon(pool.run, arrival.encode)
        await pool.run(arrival.prepare)

    def _turned_back(self) -> None:
        """The spool had no room for a batch. The connection ends, and the writer sends it again on its next one."""
        self._in_flight -= 1
        self.reading.cancel()
        self._changed.notify()

    def _committed(self, arrival: IncomingBatch) -> None:
        self._in_flight -= 1
        if arrival.refusal is None:
            self._stored = max(self._stored, arrival.message.sequence)
        elif self._refusal is None or self._refusal.sequence is None:
            self._refusal = self._refuse(arrival.refusal, arrival.message.sequence, closing=True)
            self.reading.cancel()
        self._changed.notify()

    async def _serve(self, request: Request, body: int) -> Reply | None:
        match request:
            case messages.Data():
                await self._receive_batch(request, body)
                return None
            case messages.Hello():
                return await self._hello(request)
            case messages.Declare():
                return await self._declare(request)
            case messages.Status():
                # `status` must answer even when the spool's disk hangs, and then reports the last measurement.
                with anyio.move_on_after(_MEASURE_SECONDS):
                    await in_thread(self._shared.measuring, self._shared.quota.measure, abandon=True)
                return self._report()
            case messages.Dropped(samples):
                validate.check_numbers(samples)
                self._joined().metrics.dropped_samples.add(samples)
                return None
            case messages.Goodbye():
                await self._joined().committer.record(Left(self._producer))
                self._detach()
            case messages.Publish(stream):
                await self._while_connected(partial(self._publish, stream))
            case messages.Forget(stream):
                await self._while_connected(partial(self._forget, stream))
            case messages.Authenticate(token):
                self._authenticate(token)
            case messages.Subscribe():
                self._subscriber = Subscriber(self._wire, self._writing, self._streams, await self._identify())
                return await self._subscriber.subscribe(request)
            case messages.CatchUp():
                assert self._subscriber is not None, "the table allows this only after a subscription"
                await self._subscriber.catch_up()
        return messages.Done()

    async def _publish(self, stream: str | None) -> None:
        if stream is not None and stream not in self._streams.by_name:
            stream = self._streams.find(stream, (await self._identify()).user)
        await self._streams.publish(stream)

    async def _forget(self, stream: str) -> None:
        caller, admins = await self._identify(), self._shared.config.listen.admins
        is_admin = await in_thread(self._shared.lookups, partial(caller.is_among, admins), abandon=True)
        await self._streams.forget(self._streams.find(stream, caller.user), None if is_admin else caller.user)

    async def _while_connected(self, work: Callable[[], Awaitable[None]]) -> None:
        """Do `work`, which an outage can make long, and cancel it if the client disconnects."""

        async def watch() -> None:
            await self._wire.until_closed()
            tasks.cancel_scope.cancel()

        async with background_tasks() as tasks:
            tasks.start_soon(watch)
            return await work()
        raise Disconnected

    def _joined(self) -> Stream:
        assert self._stream is not None, "the table allows a producer's requests only after its hello"
        return self._stream

    async def _hello(self, hello: messages.Hello) -> messages.Welcome:
        validate.check_numbers(hello.producer, hello.acknowledged, hello.sent, hello.started_at, hello.pid)
        validate.check_metadata(hello.metadata)
        caller = await self._identify()
        run = Run(hello.producer, hello.started_at, hello.host[:255], caller.user, hello.pid, hello.metadata)
        self._run = msgspec.json.encode(run)
        self._resumes = bool(hello.sent or hello.acknowledged)
        returning = hello.producer if self._resumes else None
        stream = await self._streams.open(self._streams.name_for(hello.stream, caller.user, returning))
        stream.check_producer(hello.producer, caller.identity)
        self._stream, self._producer = stream, hello.producer
        if fenced := stream.producers.get(hello.producer):
            fenced.cancel()
        stream.producers[hello.producer] = self.reading
        try:
            stored = await stream.join(hello.producer, hello.acknowledged, hello.sent, caller.identity)
        except InDoubtError:
            self._detach()
            raise
        self._stored = self._acknowledged = stored
        config = self._shared.config
        largest = config.limits.max_frame_size
        spool_size = min(config.spool.max_size, self._shared.quota.disk_size or config.spool.max_size)
        batch_size = min(_BATCH_BYTES, largest // 2, spool_size // 32, config.max_memory // 32)
        paged_size = min(_PAGED_BATCH_BYTES, largest // 2, 4 * batch_size)
        return messages.Welcome(self._shared.spool.id, stored, batch_size, largest, stream.name, paged_size, True)

    async def _declare(self, request: messages.Declare) -> messages.Agreed:
        stream, table, proposed = self._joined(), request.table, request.layout
        evolve = request.evolve or stream.context.output.evolve
        if table == names.LABELS:
            proposed, evolve = LABELS_LAYOUT, False
        elif table != names.MAIN:
            names.check_module(table)
        known = stream.log.state.tables[table].spaces if table in stream.tables else {}
        if new := {role: space for role, space in request.spaces.items() if role not in known}:
            await in_thread(self._shared.space_checks, partial(validate.check_spaces, new))
        claim, user = partial(self._streams.claim_folder, stream), (await self._identify()).user
        layout = await stream.declarer.declare(table, proposed, request.spaces, claim, user, evolve, self._resumes)
        return messages.Agreed(layout and images.as_asked(layout, request.layout), evolve)
