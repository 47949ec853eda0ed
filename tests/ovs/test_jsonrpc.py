import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ovs_stt.ovs.jsonrpc import Framer, ProtocolError

pytestmark = pytest.mark.unit

seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)
TEXT = st.text('{}[]"\\ a\u00e9\u20ac\n')
VALUES = st.recursive(
    st.none() | st.integers() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)


def feed_in_pieces(framer, data, sizes):
    messages = []
    for size in sizes:
        messages += framer.feed(data[:size])
        data = data[size:]
    return messages + framer.feed(data)


@seeded
@given(st.lists(VALUES, max_size=4), st.sampled_from(["", " ", "\r\n"]), st.lists(st.integers(1, 9)))
def test_messages_come_out_whole_however_the_stream_is_cut(values, gap, sizes):
    bodies = [{"method": "echo", "params": [value], "id": 1} for value in values]
    texts = [json.dumps(body, ensure_ascii=False) for body in bodies]
    for cuts in (sizes, [1] * 500):
        messages = feed_in_pieces(Framer(), gap.join(texts).encode(), cuts)
        assert [(message.body, message.text) for message in messages] == list(zip(bodies, texts, strict=True))


@seeded
@given(st.binary() | TEXT.map(str.encode), st.integers(0, 50), st.lists(st.integers(1, 20)))
def test_a_damaged_stream_gives_messages_or_a_protocol_error(noise, place, sizes):
    good = b'{"method":"echo","params":["a"],"id":1}' * 2
    data = good[:place] + noise + good[place:]
    try:
        messages = feed_in_pieces(Framer(), data, sizes)
    except ProtocolError:
        assert noise
    else:
        assert all(message.text.encode(errors="surrogateescape") in data for message in messages)


@pytest.mark.parametrize(
    "data",
    [b"}", b"[1]", b"hello", b'{"a":}', b'{"surprise":1}', b'{"a":' * 50_000 + b"1" + b"}" * 50_000],
    ids=lambda data: data[:16].decode(),
)
def test_what_is_not_json_rpc_is_refused(data):
    with pytest.raises(ProtocolError):
        Framer().feed(data)


@pytest.mark.parametrize("end", [b"", b'"],"id":1}'], ids=["unfinished", "finished"])
def test_the_size_limit_is_for_each_message(end):
    framer = Framer(limit=100)
    assert len(framer.feed(b'{"method":"echo","params":[],"id":1}' * 10)) == 10
    with pytest.raises(ProtocolError, match="limit of 100 bytes"):
        framer.feed(b'{"method":"echo","params":["' + b"a" * 100 + end)
