"""The wheel that these environments get is built without CUDA."""

import pytest

import samefeed as sf


def test_asking_for_a_gpu_names_the_cause_and_the_cure():
    source = sf.Random({"x": sf.Field(3)})
    with pytest.raises(RuntimeError, match=r"built without CUDA.*SAMEFEED_CUDA=ON pip install"):
        sf.Feed(source, device="cuda", to="dlpack")
    assert (sf.build_info()["cuda"], sf.build_info()["devices"]) == (False, [])
    assert sf.Feed(source)[0]["x"].shape == (1, 3)
