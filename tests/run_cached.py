"""Run a server script, with Compare's slow measurements cached on disk.

python tests/run_cached.py CACHE_DIRECTORY SCRIPT

Tests open the same few crops in many sessions and servers. Each result is still computed by the
real models, once per model, threshold rule and crop.
"""

import hashlib
import pickle
import runpy
import sys
import threading
from pathlib import Path

from softbio.explain import methods
from softbio.ui.compare import measurements


def cache_on_disk(directory, function, create_key):
    def call_cached(*arguments, **options):
        key = pickle.dumps((function.__name__, create_key(*arguments)))
        path = directory / hashlib.sha256(key).hexdigest()
        if not path.exists():
            temporary_path = path.with_suffix(f".{threading.get_native_id()}")
            temporary_path.write_bytes(pickle.dumps(function(*arguments, **options)))
            temporary_path.replace(path)
        return pickle.loads(path.read_bytes())

    return call_cached


def create_crop_key(model, crop):
    return repr((model.name, model.rule, crop.shape, hashlib.sha256(crop.tobytes()).hexdigest()))


def create_pair_key(models, results, _):
    pairs = zip(models, results, strict=True)
    return repr([create_crop_key(model, result.crop) for model, result in pairs])


def main(cache_directory, script):
    directory = Path(cache_directory)
    methods.compute_occlusion_maps = cache_on_disk(
        directory, methods.compute_occlusion_maps, create_crop_key
    )
    measurements.measure_differences = cache_on_disk(
        directory, measurements.measure_differences, create_pair_key
    )
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
