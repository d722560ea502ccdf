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

from tools.engines.models import CHECK, MODELS, write_checkpoint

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
    prompts, continuations = torch.randint(vocabulary, (64, 16)), torch.randint(vocabulary, (64,))
    ids = torch.randperm(vocabulary)[:128]
    text = torch.cat([prompts, continuations[:, None].expand(-1, 3)], 1)
    logits = reference(text.to(reference.device)).logits[:, -4:].cpu()[..., ids]
    check = {"prompts": prompts, "continuations": continuations, "ids": ids, "logits": logits}
    torch.save(check, folder / CHECK)


class Arm:
    def __init__(self, model: Path, name: str, arguments: argparse.Namespace) -> None:
        self.model, self.name = model, name
        self._log = arguments.out / f"{model.name}_{name}.log"
        self._results = self._log.with_suffix(".json")
        for earlier in (self._log, self._results):
            earlier.unlink(missing_ok=True)
        self._options = _OPTIONS | arguments.options
        self._variables = {
            "OCTILE_PLUGINS": str(int(name == "octile")),
            "VLLM_CACHE_ROOT": str(model.with_name(self._log.stem)),  # each starts cold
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
                    [*command, str(self._results), json.dumps(self._options)],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    env=os.environ | self._variables,
                )
        return self._process

    def wait_until_ready(self) -> None:
        while self.start().poll() is None and "is_warm" not in self.results():
            time.sleep(0.1)

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def measure(self) -> None:
        self.wait_until_ready()
        self.start().communicate(b"go\n")
        if "steps" not in self.results():
            print(f"{self._log} ends:", *self._lines()[-20:], sep="\n", file=sys.stderr)

    def _lines(self) -> list[str]:
        return self._log.read_text(errors="replace").splitlines() if self._log.exists() else []

    def results(self) -> dict[str, Any]:
        """As much as it has got done."""
        saved = json.loads(self._results.read_text()) if self._results.exists() else {}
        return {"log": [line for line in self._lines() if "] Octile" in line], **saved}


def _print_steps(stock: dict[str, Any], octile: dict[str, Any]) -> None:
    ratios = []
    for name in stock:
        theirs, ours = stock[name]["us"], octile[name]["us"]
        ratios.append(theirs / ours)
        print(f"{name + ', us':18}{theirs:8.0f}{ours:10.0f}{ratios[-1]:8.2f}")
    print(f"{'geometric mean':36}{statistics.geometric_mean(ratios):8.2f}")


def report(model: str, stock: dict[str, Any], octile: dict[str, Any]) -> bool:
    """Returns whether Octile served the model, with logits at least as close as stock vLLM's."""
    title = model
    if "gpu" in stock:
        flashinfer = "with" if stock["flashinfer"] else "without"
        title += f", on {stock['gpu']}: vLLM {stock['vllm']} {flashinfer} FlashInfer"
    print(f"\n{title}")
    print(*octile["log"] or ["Octile's plugin did not load: see `octile info`"], sep="\n")
    print(f"{'':16}{'stock':>10}{'Octile':>10}{'ratio':>8}")
    ready, errors = (
        [arm.get(name, float("nan")) for arm in (stock, octile)]
        for name in ("ready_s", "logit_error")
    )
    print(f"{'ready, s':18}{ready[0]:8.0f}{ready[1]:10.0f}")
    print(f"{'logit error':18}{errors[0]:8.4f}{errors[1]:10.4f}")
    if "steps" not in stock or "steps" not in octile:
        print("An engine stopped before its steps were timed.")
        return False
    _print_steps(stock["steps"], octile["steps"])
    return any("serves linear" in line for line in octile["log"]) and errors[1] <= errors[0]


def _run(arms: list[Arm], together: bool) -> None:
    for arm in arms if together else ():
        arm.start()  # vLLM is imported while the checkpoints are written
    for model in dict.fromkeys(arm.model for arm in arms):
        _prepare(model, MODELS[model.name])
        torch.cuda.empty_cache()
    for arm in arms if together else ():
        arm.wait_until_ready()
    for arm in arms:
        arm.measure()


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
    with tempfile.TemporaryDirectory() as scratch:
        pairs = {
            name: [Arm(Path(scratch, name), side, arguments) for side in ("stock", "octile")]
            for name in arguments.models
        }
        arms = [arm for pair in pairs.values() for arm in pair]
        try:
            _run(arms, arguments.together)
        except KeyboardInterrupt:
            print("Interrupted. These are the results so far.")
        finally:
            for arm in arms:
                arm.stop()
    verdicts = [report(name, *map(Arm.results, pair)) for name, pair in pairs.items()]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
