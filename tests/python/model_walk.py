"""Converts, runs, saves and loads each of transformers' causal language models, at a tiny size.

`python tests/python/model_walk.py [FAMILY...]` prints each outcome and the counts. It fails if any
result is wrong, if Octile fails other than by refusing, or if a tenth of the families do not run.
"""

import collections
import copy
import multiprocessing
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import tiny_models
from octile import convert, nn
from support import assert_near, assert_same, assert_same_bits
from tiny_models import logits

UNBUILT = "does not run at a tiny size"
MOST_PARAMETERS = 60e6
# Rounding the activations to e4m3 costs a product 2.7%, and an expert about twice that.
LAYER_ERROR, LOGITS_ERROR = 0.08, 0.15


class Outcome(NamedTuple):
    converted: str
    on_a_gpu: str = ""
    """What transformers alone makes of the saved folder."""
    on_a_cpu: str = ""
    note: str = ""


def walk(family, folder):
    torch.manual_seed(0)
    try:
        with torch.device("meta"):
            size = tiny_models.tiny_model(family).num_parameters()
        assert size < MOST_PARAMETERS, f"it has {size} parameters"
        reference = tiny_models.tiny_model(family)
        assert logits(reference).isfinite().all()
    except Exception as error:
        return Outcome(UNBUILT, note=summary(error))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = convert(copy.deepcopy(reference))
    left = [str(each.message) for each in caught if str(each.message).startswith("convert:")]
    layers = check_conversion(model, reference)
    assert layers or left, "convert did nothing and said nothing"

    converted = "in part, naming what is left" if left else "whole"
    if not layers:
        return Outcome("refused by name", note=left[0])
    model.save_pretrained(folder)
    loaded = nn.from_pretrained(
        folder, device=torch.get_default_device(), attn_implementation="eager"
    )
    loaded.set_experts_implementation("eager")
    # A file's tensors are mapped at any address, and the last bits of torch's sums depend on it.
    for weight in loaded.parameters():
        if not isinstance(weight, nn.Fp8Weight):
            weight.data = weight.data.clone()
    assert_same_bits(loaded.state_dict(), model.state_dict())
    assert_same(logits(loaded), logits(model))

    ways = tiny_models.transformers_as_on_a_gpu, tiny_models.transformers_as_on_a_cpu
    verdicts, notes = zip(
        *(read_without_octile(folder, way, reference) for way in ways), strict=True
    )
    return Outcome(converted, *verdicts, " ".join(dict.fromkeys([*left, *notes])).strip())


@torch.no_grad()
def check_conversion(model, reference):
    """Gives `reference` the values of the FP8 weights, and compares each layer and the logits."""
    layers = {}
    for name, weight in model.named_parameters():
        if isinstance(weight, nn.Fp8Weight):
            assert_near(weight, reference.get_parameter(name), 0.035)
            reference.get_parameter(name).copy_(weight)
            path = name.rpartition(".")[0]
            layers[reference.get_submodule(path)] = path
            assert tiny_models.EXPERTS not in weight.shape[-2:], f"{name} looks like a router"

    def compare(layer, args, kwargs, output):
        if output.any():
            assert_near(model.get_submodule(layers[layer])(*args, **kwargs), output, LAYER_ERROR)

    hooks = [layer.register_forward_hook(compare, with_kwargs=True) for layer in layers]
    assert_near(logits(model), logits(reference), LOGITS_ERROR)
    for hook in hooks:
        hook.remove()
    return layers


def read_without_octile(folder, way, reference):
    try:
        with way():
            actual = logits(tiny_models.load_without_octile(folder, type(reference)))
    except Exception as error:
        return ("refused by name" if "octile.nn" in str(error) else "fails"), summary(error)
    error = (actual - logits(reference)).norm() / logits(reference).norm()
    assert error < 2e-3, f"{way.__name__}: the relative error is {error:.3g}"
    return "right", ""


def summary(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:200]


def _walk_quietly(family):
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    try:
        with tempfile.TemporaryDirectory() as folder:
            return family, walk(family, folder)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[1:]
        places = " ".join(
            f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames[:2] + frames[-2:]
        )
        return family, Outcome("WRONG", note=f"{summary(error)} at {places}")


def main(families):
    counts = collections.defaultdict(collections.Counter)
    with multiprocessing.Pool(1, maxtasksperchild=40) as pool:
        for family, outcome in pool.imap(_walk_quietly, families):
            print(family, *outcome, sep=" | ", flush=True)
            for step, result in zip(Outcome._fields, outcome[:3], strict=False):
                counts[step][result] += 1
    print(f"\n{len(families)} families of transformers {transformers.__version__}")
    for step, results in counts.items():
        print(
            f"{step}:", "; ".join(f"{n} {result}" for result, n in results.most_common() if result)
        )
    return counts["converted"]["WRONG"] > 0 or counts["converted"][UNBUILT] > len(families) / 10


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)))
