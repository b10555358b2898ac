import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from factlab.core.training.state import PAPER_MASKING_SETTINGS, TrainingProgress, TrainingState
from factlab.probes.lama import probe_lama


@pytest.fixture(scope="session")
def sample_result(bert_directory):
    return probe_lama(bert_directory, data="sample", protocol="paper", progress=False)


@pytest.fixture
def make_run(sample_result):
    """Return a function that writes a run with a LAMA result, by default with random ranks."""

    def write_run(name, ranks=None, *, training_settings=None, step=6, tilt=None, **columns):
        seed = list(name.encode() + bytes(bool(tilt)))
        ranks = np.random.default_rng(seed).geometric(0.3, 200) if ranks is None else ranks
        result = replace(
            sample_result,
            run=name,
            items=sample_result.items.assign(rank=pd.array(ranks, "Int64"), **columns),
            settings=sample_result.settings | ({"tilt": tilt} if tilt else {}),
            provenance=sample_result.provenance | {"fingerprint": name},
        )
        directory = Path("runs", name)
        if training_settings is not None:
            settings = (
                {"arm": name.partition("-")[0], "seed": 0, "steps": 6, "corpus": "abc"}
                | PAPER_MASKING_SETTINGS
                | training_settings
            )
            state = TrainingState(settings=settings, progress=TrainingProgress(step=step), metadata={})
            state.write(directory / ("model" if step == settings["steps"] else f"checkpoint-{step}"))
            (directory / "log.jsonl").write_text('{"step": 1, "loss": 7.0, "held_out_loss": 7.5}\n')
        if step == 6:
            result.write(directory / "results")
        return result

    return write_run


@pytest.fixture
def pdflatex():
    return shutil.which("pdflatex") or pytest.skip("needs pdflatex, with booktabs")
