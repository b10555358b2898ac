"""Times a baseline on factlab's NQ-open items at its fastest settings, and prints JSON.

Imports, loading the model, a warm-up and the search for the batch size are not timed.
"""

import json
import math
import re
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx2
import typer
lazy import datasets
lazy import torch
lazy from lm_eval import evaluate, tasks
lazy from lm_eval.api.samplers import FirstNSampler
lazy from lm_eval.api.task import ConfigurableTask
lazy from lm_eval.models.huggingface import HFLM
lazy from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
lazy from yaml import safe_load

from factlab.core.models.precision import resolve_precision
from factlab.core.system import count_usable_cores
from factlab.probes.qa.protocols import NQ_OPEN

from .llama_server import run_llama_server
lazy from .gguf_export import write_gguf

type Trial = dict[str, Any]  # settings, seconds, predictions and optionally accuracy
type QaItems = list[dict[str, Any]]

_INITIAL_BATCH_SIZE = 16
_SEARCH_CHARACTERS = 16_000  # of the prompts on which batch sizes are compared
_SLOT_TOKENS = 512  # llama.cpp's context for each slot
_EXAMPLE = re.compile(r"Q: (.*)\?\nA: (.*)\n")

app = typer.Typer()


def run_fastest_trial(run_trial: Callable[[QaItems, int, float], Trial], items: QaItems) -> Trial:
    """Halve or double the batch size while that is faster on a sample, and then run all `items`.

    `run_trial(items, size, timeout)` may raise `TimeoutError` once it is slower than the best trial.
    """
    sample = items[: max(2 * _INITIAL_BATCH_SIZE, _SEARCH_CHARACTERS // len(items[0]["prompt"]))]
    best_size, best_trial = _INITIAL_BATCH_SIZE, run_trial(sample, _INITIAL_BATCH_SIZE, math.inf)
    for factor in (0.5, 2):
        with suppress(TimeoutError):
            while 1 <= (size := int(best_size * factor)) < 2 * len(sample):
                trial = run_trial(sample, size, best_trial["seconds"])
                if trial["seconds"] >= best_trial["seconds"]:
                    break
                best_size, best_trial = size, trial
        if best_size != _INITIAL_BATCH_SIZE:
            break
    return best_trial if sample == items else run_trial(items, best_size, math.inf)


def build_harness_task(items: QaItems, max_new_tokens: int) -> Any:
    """Return the harness's `nq_open` task on `items`, with the examples that each item's prompt has."""
    documents = [{"question": item["question"], "answer": item["answers"]} for item in items]
    examples_by_question = {
        item["question"]: [
            {"question": question, "answer": [answer]}
            for question, answer in _EXAMPLE.findall(item["prompt"])
        ]
        for item in items
    }

    class FixedExamplesTask(ConfigurableTask):
        def fewshot_context(self, doc: dict[str, Any], *arguments: Any, **options: Any) -> Any:
            self.sampler = FirstNSampler(examples_by_question[doc["question"]])
            return super().fewshot_context(doc, *arguments, **options)

    config = safe_load((Path(tasks.__file__).parent / "nq_open" / "nq_open.yaml").read_bytes())
    config["generation_kwargs"]["max_gen_toks"] = max_new_tokens
    dataset = datasets.Dataset.from_list(documents)
    config["custom_dataset"] = lambda **_: {"train": dataset, "validation": dataset}
    return FixedExamplesTask(config=config | {"num_fewshot": len(_EXAMPLE.findall(items[0]["prompt"]))})


@app.command("lm-eval")
def time_harness(items_path: Path, max_new_tokens: int, model: str, device: str) -> None:
    dtype = "bfloat16" if resolve_precision("auto", torch.device(device)) == "bf16" else "float32"
    harness_model = HFLM(model, device=device, dtype=dtype)
    harness_model.model.generate(torch.ones(1, 8, dtype=torch.int64, device=device), max_new_tokens=2)

    def run_trial(items: QaItems, batch_size: int, timeout: float) -> Trial:
        def check_timeout(*_arguments: Any) -> None:
            if time.perf_counter() - start_time > timeout:
                raise TimeoutError

        harness_model.batch_size_per_gpu = batch_size
        task, start_time = build_harness_task(items, max_new_tokens), time.perf_counter()
        with harness_model.model.register_forward_pre_hook(check_timeout):
            output = evaluate(harness_model, {"tasks": {"nq_open": task}}, bootstrap_iters=0)
        seconds, samples = time.perf_counter() - start_time, output["samples"]["nq_open"]
        if [sample["arguments"][0][0] for sample in samples] != [item["prompt"] for item in items]:
            raise SystemExit("The prompts of lm-evaluation-harness differ from factlab's.")
        return {
            "settings": f"{dtype}, batch size {batch_size}",
            "seconds": seconds,
            "predictions": [sample["filtered_resps"][0] for sample in samples],
            "accuracy": float(output["results"]["nq_open"]["exact_match,remove_whitespace"]),
        }

    print(json.dumps(run_fastest_trial(run_trial, json.loads(items_path.read_bytes()))))


@app.command("export")
def export_model(model: str, directory: Path) -> None:
    """Write a Llama model as f32.gguf and f16.gguf, and nothing for another architecture."""
    if AutoConfig.from_pretrained(model).model_type == "llama":
        path = directory / "f32.gguf"
        weights, tokenizer = AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)
        write_gguf(weights, tokenizer, path, pre_tokenizer="smollm")
        subprocess.run(
            ["llama-quantize", path, path.with_stem("f16"), "F16"], check=True, capture_output=True
        )


@app.command("llama.cpp")
def time_llama_cpp(items_path: Path, max_new_tokens: int, model_path: Path) -> None:
    """The warm-up leaves the shared examples in every slot's cache. No log-probabilities are requested."""
    options = {"max_tokens": max_new_tokens, "stop": NQ_OPEN.stop_strings, "samplers": ["top_k"]}

    def run_trial(items: QaItems, slot_count: int, _timeout: float) -> Trial:
        prompts = [item["prompt"] for item in items]
        flags = {
            "--threads": count_usable_cores(),
            "--parallel": slot_count,
            "--ctx-size": slot_count * _SLOT_TOKENS,
            "--cache-ram": 0,  # saving each slot's state to a second cache only costs time
        }
        with (
            run_llama_server(model_path, *(str(part) for flag in flags.items() for part in flag)) as url,
            httpx2.Client(base_url=url, timeout=None, trust_env=False) as client,
            ThreadPoolExecutor(slot_count) as executor,
        ):

            def complete_prompt(prompt: str, **overrides: int) -> str:
                response = client.post(
                    "completions", json=options | {"prompt": prompt, "top_k": 1} | overrides
                )
                return str(response.raise_for_status().json()["choices"][0]["text"]).strip()

            for slot in range(slot_count):
                complete_prompt(prompts[0].rpartition("Q:")[0], max_tokens=1, id_slot=slot)
            start_time = time.perf_counter()
            predictions = list(executor.map(complete_prompt, prompts))
            seconds = time.perf_counter() - start_time
        return {
            "settings": f"{model_path.stem}, {slot_count} slots",
            "seconds": seconds,
            "predictions": predictions,
        }

    print(json.dumps(run_fastest_trial(run_trial, json.loads(items_path.read_bytes()))))


if __name__ == "__main__":
    app()
