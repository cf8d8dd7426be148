"""Gives Polygraphy's command line samefeed's inputs, for any model.

polygraphy run model.onnx --onnxrt --data-loader-script examples/polygraphy_data_loader_script.py

--seed, --iterations, --val-range and --input-shapes do not reach a script, so set them here.
"""

from samefeed import DataLoader


def load_data() -> DataLoader:
    # Return the loader itself: a generator around it would never get the model's metadata.
    return DataLoader(seed=7, iterations=3, val_range=(0, 1))
