"""A message arrives as it was sent or not at all, and never disturbs the next."""

from hypothesis import given
from hypothesis import strategies as st

from placement.topology import DRIVER
from tests.fuzz.harness import capped, damaged_bytes, fuzzed
from tests.workers.transport.test_wire import SIXTEEN, WELL_FORMED, pair, received  # noqa: F401
from workers.transport.base import ALL_DONE, EDGE, START, START_TIMED, STOPPED
from workers.transport.wire import ENTRY, HEADER

_NUMBERS = st.sampled_from([0, 1, 3, 16, EDGE, STOPPED, DRIVER, -7, 2**63 - 1])
_ENTRIES = st.lists(st.just(ENTRY.pack(3, 16)) | st.builds(ENTRY.pack, _NUMBERS, _NUMBERS))
_HEADERS = damaged_bytes(WELL_FORMED[0]) | st.builds(
    lambda kind, source, subject, entries: b"".join(
        [HEADER.pack(kind, 1, source, subject), *entries]
    ),
    st.just(EDGE) | _NUMBERS,
    st.just(0) | _NUMBERS,
    st.just(3) | _NUMBERS,
    _ENTRIES,
)
_PAYLOADS = st.lists(st.binary(min_size=16, max_size=16) | st.binary(max_size=20), max_size=3)
LAST = (EDGE, -99, 0, 3, {3: SIXTEEN.tolist()})


def test_frames(pair):  # noqa: F811
    sender, receiver = pair

    @fuzzed(150)
    @given(_HEADERS, _PAYLOADS)
    def check(header, payloads):
        sender._outboxes[1].send_multipart([header, *payloads])
        sender.post(1, EDGE, -99, 3, {3: SIXTEEN})
        messages = []
        with capped():
            while LAST not in messages:
                arrived = received(receiver)
                assert arrived
                messages += arrived
        for kind, run, source, subject, payload in messages[:-1]:
            assert kind in (EDGE, STOPPED, START, START_TIMED, ALL_DONE) and source == 0
            entries = [ENTRY.pack(edge, len(x)) for edge, x in payload.items()]
            assert header == b"".join([HEADER.pack(kind, run, source, subject), *entries])
            assert payloads == list(map(bytes, payload.values()))

    check()
