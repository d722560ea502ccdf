"""One side of the comparison: a real vLLM engine, in a process that compare.py starts.

It checks its logits, warms up, and waits for a line on its input before it times anything. Each
result is saved at once, so that it outlasts a process that is killed.
"""

import collections
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch

from tools.engines.models import CHECK, logit_error

# Sequences, and the tokens in each prompt.
DECODES = {"decode 1": (1, 16), "decode 16": (16, 16), "decode 64": (64, 16)}
PREFILLS = {"prefill 8x512": (8, 512)}
_DECODE_STEPS = 39

Span = tuple[float, float, str]


def busy_us(spans: list[Span]) -> dict[str, float]:
    """By name, the time by which kernels keep the GPU busy. With dependent launch they overlap, and
    that time counts once, for the kernel that started first."""
    busy, covered = collections.defaultdict[str, float](float), float("-inf")
    for start, end, name in sorted(spans):
        if end > covered:
            busy[name[:100]] += end - max(start, covered)
            covered = end
    return busy


def _generate(llm: Any, prompts: list[list[int]], settings: list[dict[str, Any]]) -> Any:
    from vllm import SamplingParams

    fixed = {"temperature": 0, "ignore_eos": True, "detokenize": False}
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    sampling = [SamplingParams(**fixed, **each) for each in settings]
    return llm.generate(requests, sampling, use_tqdm=False)


def _run(llm: Any, shape: tuple[int, int], decodes: int) -> None:
    vocabulary = llm.llm_engine.model_config.get_vocab_size()
    prompts = torch.randint(vocabulary, shape, generator=torch.Generator().manual_seed(0))
    _generate(llm, prompts.tolist(), [{"max_tokens": 1 + decodes}] * len(prompts))


def _trace(llm: Any, shape: tuple[int, int], decodes: int) -> list[Span]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        _run(llm, shape, decodes)
    on_gpu = [each for each in profile.events() if each.device_type.name == "CUDA"]
    return [(each.time_range.start, each.time_range.end, each.name) for each in on_gpu]


def _measure(llm: Any, shape: tuple[int, int], decodes: int) -> dict[str, Any]:
    """A decode step is what generating adds to the prefill alone."""
    whole = busy_us(_trace(llm, shape, decodes))
    prefill = busy_us(_trace(llm, shape, 0) if decodes else [])
    kernels = {name: (whole[name] - prefill[name]) / max(decodes, 1) for name in whole | prefill}
    ranked = sorted(kernels.items(), key=lambda item: -item[1])
    return {
        "us": sum(kernels.values()),
        "kernels": {name: round(us, 1) for name, us in ranked if us >= 0.5},
    }


def _log_probabilities(llm: Any, check: dict[str, Any]) -> torch.Tensor:
    """Each sequence is made to go on with its own token, so that all arms see the same text."""
    _, steps, _ = check["logits"].shape
    ids = check["ids"].tolist()
    settings = [
        {"max_tokens": steps, "allowed_token_ids": [token], "logprob_token_ids": ids}
        for token in check["continuations"].tolist()
    ]
    results = _generate(llm, check["prompts"].tolist(), settings)
    return torch.tensor(
        [
            [[step[id_].logprob for id_ in ids] for step in each.outputs[0].logprobs]
            for each in results
        ]
    )


def main(model: Path, results: Path, options: dict[str, Any]) -> None:
    facts: dict[str, Any] = {}

    def save(**news: Any) -> None:
        facts.update(news)
        draft = results.with_suffix(".draft")
        draft.write_text(json.dumps(facts, indent=1))
        draft.replace(results)

    started = time.monotonic()
    from vllm import LLM, __version__
    from vllm.utils.flashinfer import has_flashinfer

    while not (model / CHECK).exists():  # the checkpoint's last file
        time.sleep(0.1)
    llm = LLM(str(model), **options)
    save(ready_s=time.monotonic() - started, vllm=__version__)
    save(gpu=torch.cuda.get_device_name(), flashinfer=has_flashinfer())
    check = torch.load(model / CHECK)
    save(logit_error=logit_error(_log_probabilities(llm, check), check["logits"]))
    steps = {name: (shape, _DECODE_STEPS) for name, shape in DECODES.items()}
    steps |= {name: (shape, 0) for name, shape in PREFILLS.items()}
    for step in steps.values():
        _run(llm, *step)  # whatever is compiled on first use
    save(is_warm=True)
    if sys.stdin.readline():
        save(steps={name: _measure(llm, *step) for name, step in steps.items()})


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3]))
    sys.stdout.flush()
    os._exit(0)  # nothing is gained by an orderly shutdown
