"""The tests that run in a fresh install, and what they need there."""

# The test files that do not import torch, whose builds for most Pythons take gigabytes.
CORE = "bind blocks epochs narrow_dtypes open_cache open_lifetime stream_pinned stream_conversions"
MODELS = (
    "calibrate_models cli_bench cli_calibrate cli_inspect cli_sweep export_cli inspect "
    "inspect_sizes inspect_values ort_data_loader strings"
)
# The oldest onnx cannot parse the text of this model, which has quoted dimensions.
QUOTED = 'tests/models/test_inspect_sizes.py::test_open_dimensions_get_realistic_sizes["'
# Threads, processes and pickles, which differ most between Pythons.
PROCESSES = "compatibility endings sharing"
EXTRAS = "onnx,hdf5,csv,images,plot"
TOOLS = "pytest huggingface_hub hypothesis scipy pandas safetensors polygraphy"


def check_tests(environment, source, names):
    files = [path for name in names.split() for path in source.glob(f"tests/**/test_{name}.py")]
    files = [path.relative_to(source) for path in files if "install" not in path.parts[-2:]]
    assert len(files) == len(names.split())
    options = ["-q", "--tb=short", "-m", "not stress", "-p", "install.without_torch"]
    options += ["--deselect", QUOTED]
    assert " passed" in environment.run("pytest", *options, *files, cwd=source)
