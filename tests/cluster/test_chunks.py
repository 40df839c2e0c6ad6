import pickle

import ml_dtypes
import numpy as np
import pytest

pytest.importorskip("distributed")

from tensmith.cluster.chunks import Parcel, Sealed
from tensmith.cluster.worker_plugin import Request, Station
from tensmith.target import get_target

RNG = np.random.default_rng(0)
LAYERS = [RNG.standard_normal(1 << 19, np.float32) for _ in range(3)]


def test_any_content_comes_out_as_it_went_in():
    square = LAYERS[0][: 1 << 14].reshape(128, 128)
    arrays = [*LAYERS, square.T, square[::2], square.astype(ml_dtypes.bfloat16), np.ones(99_999, np.uint8), np.ones(0)]
    parcel = Parcel(arrays)
    sealed = Sealed([[bytes(parcel.chunks[name]) for name in part] for part in parcel.manifest])
    for got, expected in zip(pickle.loads(pickle.dumps(sealed)), arrays, strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)


def test_layers_that_only_moved_have_the_same_chunks():
    first, second = Parcel(np.concatenate(LAYERS)), Parcel(np.concatenate([LAYERS[0][:-48], *LAYERS[1:]]))
    assert sum(len(chunk) for name, chunk in second.chunks.items() if name not in first.chunks) < 1 << 20


def test_a_station_forgets_the_oldest_chunks_and_says_when_it_lacks_some():
    station, call = Station(get_target(), 8 * (3 << 20)), Parcel((lambda array, index: array[index], 5))

    def fifth(layer, is_sent):
        shared = Parcel(layer)
        chunks = {name: bytes(x) for name, x in (call.chunks | (shared.chunks if is_sent else {})).items()}
        reply = station.serve("key", Request("run", shared.manifest, call.manifest, chunks))
        return reply and pickle.loads(reply)

    try:
        assert [fifth(layer, True) for layer in LAYERS] == [layer[5] for layer in LAYERS]
        assert fifth(LAYERS[2], False) == LAYERS[2][5] and fifth(LAYERS[0], False) is None
    finally:
        station.teardown()
