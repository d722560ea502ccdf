"""Times the steps of stock vLLM and of vLLM with Octile, and checks both against FP32 logits."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from tools.engines.models import MODELS, logit_error, write_checkpoint

_OPTIONS = {
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,
    "max_model_len": 1024,
    "max_num_seqs": 64,
    "max_num_batched_tokens": 4096,
    "max_logprobs": 128,
    # Little and fixed, so that several engines fit on the GPU.
    "gpu_memory_utilization": 0.1,
    "kv_cache_memory_bytes": 2**30,
    "compilation_config": {
        "cudagraph_mode": "FULL_DECODE_ONLY",
        "cudagraph_capture_sizes": [1, 16, 64],
    },
}
_WARM_UPS = ("enable_jit_warmup", "enable_flashinfer_autotune", "enable_cutedsl_warmup")


@torch.no_grad()
def _prepare(folder: Path, settings: dict[str, Any]) -> None:
    """The checkpoint, and FP32 logits of 128 tokens after a prefill and three decode steps."""
    reference, vocabulary = write_checkpoint(folder, settings, "cuda"), settings["vocab_size"]
    prompts, continuations = torch.randint(vocabulary, (64, 32)), torch.randint(vocabulary, (64,))
    ids = torch.randperm(vocabulary)[:128]
    text = torch.cat([prompts, continuations[:, None].expand(-1, 3)], 1)
    logits = reference(text.to(reference.device)).logits[:, -4:].cpu()[..., ids]
    check = {"prompts": prompts, "continuations": continuations, "ids": ids, "logits": logits}
    torch.save(check, folder / "check.pt")


class Arm:
    def __init__(self, model: Path, name: str, arguments: argparse.Namespace) -> None:
        self.model, self.name = model, name
        self._folder = model / name
        self._folder.mkdir()
        self._log = arguments.out / f"{model.name}_{name}.log"
        self._options = _OPTIONS | arguments.options
        self._variables = {
            "OCTILE_PLUGINS": str(int(name == "octile")),
            "VLLM_CACHE_ROOT": str(self._folder / "cache"),  # each starts cold
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # so that the profiler sees the worker
            "VLLM_NO_USAGE_STATS": "1",
        }
        if arguments.no_warm_up:
            self._variables["VLLM_DEEP_GEMM_WARMUP"] = "skip"
            self._options.setdefault("kernel_config", dict.fromkeys(_WARM_UPS, False))
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> subprocess.Popen[bytes]:
        if self._process is None:
            command = [sys.executable, "-m", "tools.engines.arm", str(self.model)]
            with self._log.open("w") as log:
                self._process = subprocess.Popen(
                    [*command, str(self._folder), json.dumps(self._options)],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    env=os.environ | self._variables,
                )
        return self._process

    def wait_until_ready(self) -> None:
        while self.start().poll() is None and not (self._folder / "ready").exists():
            time.sleep(0.1)

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def measure(self) -> dict[str, Any]:
        """As much as it got done."""
        self.wait_until_ready()
        self.start().communicate(b"go\n")
        lines = self._log.read_text(errors="replace").splitlines()
        result: dict[str, Any] = {"log": [line for line in lines if "] Octile" in line]}
        if (times := self._folder / "times.json").exists():
            result |= json.loads(times.read_text())
        if (logits := self._folder / "logits.pt").exists():
            expected = torch.load(self.model / "check.pt")["logits"]
            result["logit_error"] = logit_error(torch.load(logits), expected)
        else:
            print(f"{self._log} ends:", *lines[-20:], sep="\n", file=sys.stderr)
        return result


def report(model: str, stock: dict[str, Any], octile: dict[str, Any]) -> bool:
    """Returns whether Octile served the model, with logits at least as close as stock vLLM's."""
    if "steps" not in stock or "steps" not in octile:
        print(f"\n{model}: an engine failed")
        return False
    flashinfer = "with" if stock["flashinfer"] else "without"
    print(f"\n{model}, on {stock['gpu']}: vLLM {stock['vllm']} {flashinfer} FlashInfer")
    print(*octile["log"] or ["Octile's plugin did not load: see `octile info`"], sep="\n")
    print(f"{'':16}{'stock':>10}{'Octile':>10}{'ratio':>8}")
    rows = {
        f"{name}, us": (step["us"], octile["steps"][name]["us"])
        for name, step in stock["steps"].items()
    }
    for name, (theirs, ours) in rows.items():
        print(f"{name:18}{theirs:8.0f}{ours:10.0f}{theirs / ours:8.2f}")
    mean = statistics.geometric_mean(theirs / ours for theirs, ours in rows.values())
    print(f"{'geometric mean':36}{mean:8.2f}")
    print(f"{'ready, s':18}{stock['ready_s']:8.0f}{octile['ready_s']:10.0f}")
    errors = [arm.get("logit_error", float("nan")) for arm in (stock, octile)]
    print(f"{'logit error':18}{errors[0]:8.4f}{errors[1]:10.4f}")
    return any("serves linear" in line for line in octile["log"]) and errors[1] <= errors[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--out", type=Path, default=Path("build/comparison"), help="for the logs")
    parser.add_argument("--options", type=json.loads, default={}, help="for vllm.LLM, as JSON")
    parser.add_argument("--no-warm-up", action="store_true", help="skip vLLM's kernel warm-ups")
    parser.add_argument(
        "--together",
        action="store_true",
        help="start the engines side by side, which slows each start. They are still timed in turn",
    )
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    arguments.out.mkdir(parents=True, exist_ok=True)
    results: dict[str, dict[str, Any]] = {name: {} for name in arguments.models}
    with tempfile.TemporaryDirectory() as scratch:
        arms = []
        for name in results:
            _prepare(Path(scratch, name), MODELS[name])
            torch.cuda.empty_cache()
            arms += [Arm(Path(scratch, name), side, arguments) for side in ("stock", "octile")]
        try:
            for action in (Arm.start, Arm.wait_until_ready) if arguments.together else ():
                for arm in arms:
                    action(arm)
            for arm in arms:
                results[arm.model.name][arm.name] = arm.measure()
                (arguments.out / "results.json").write_text(json.dumps(results, indent=1))
        finally:
            for arm in arms:
                arm.stop()
    return int(not all([report(name, **sides) for name, sides in results.items()]))  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
