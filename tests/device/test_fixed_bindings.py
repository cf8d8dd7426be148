"""`bind` for a session that replays a CUDA graph. The session is a mock; the memory is real."""

from types import SimpleNamespace

import pytest
from driver import Stream
from twins import same_bytes

import samefeed as sf

pytestmark = pytest.mark.gpu

CUDA = "CUDAExecutionProvider"


class GraphSession:
    def __init__(self):
        self.set_providers()

    def set_providers(self):
        self._sess = object()

    def get_providers(self):
        return [CUDA]

    def get_provider_options(self):
        return {CUDA: {"device_id": "0", "enable_cuda_graph": "1"}}

    def get_inputs(self):
        types = {"x": "tensor(float)", "size": "tensor(int64)"}
        return [SimpleNamespace(name=name, type=kind) for name, kind in types.items()]

    get_outputs = get_overridable_initializers = staticmethod(list)

    def io_binding(self):
        inputs = {}
        return SimpleNamespace(inputs=inputs, bind_ortvalue_input=inputs.__setitem__)


def feed(batch_size=4, size=None, device="cuda", **options):
    size = sf.Field((2,), "int64", size or sf.Constant(3), batched=False, host=True)
    source = sf.Random({"x": sf.Field((5,)), "size": size})
    return sf.Feed(source, batch_size, steps=3, device=device, to="ort", **options)


def test_every_step_of_every_feed_lands_at_the_first_address():
    session, addresses = GraphSession(), set()
    for seed in (0, 1):
        twin = feed(seed=seed, device="cpu")
        for binding, batch in zip(feed(seed=seed).bind(session), twin, strict=True):
            addresses.add(address := binding.inputs["x"].data_ptr())
            same_bytes(Stream().read(address, (4, 5), "float32"), batch["x"].numpy())
    assert len(addresses) == 1


def test_another_batch_size_needs_a_new_session():
    session = GraphSession()
    first = next(feed().bind(session))
    with pytest.raises(ValueError, match=r"graph has .*\(4, 5\).* gives .*\(2, 5\).*new session"):
        next(feed(2).bind(session))
    session.set_providers()
    assert next(feed(2).bind(session)) is not first


def test_a_host_field_that_changes_is_refused():
    bindings = feed(size=sf.Integers(0, 2**40)).bind(GraphSession())
    next(bindings)
    with pytest.raises(ValueError, match="'size' is on the host and changes"):
        next(bindings)


def test_a_feed_on_the_host_is_refused():
    with pytest.raises(ValueError, match="never see a later batch from the host"):
        feed(device="cpu").bind(GraphSession())
