"""The commands `probe autoprompt` and `probe apply`."""

from pathlib import Path
from typing import Annotated

from ...core.cli import print_json
from ...core.config import OUTPUT_GROUP, Flag
from ...core.distributed import init_distributed, is_rank_zero
from ...core.errors import InputError
from ...core.io.atomic import check_writable
from ...core.logs import get_logger
from ...core.options import JsonOption
from ..config import MultiModelArguments, SeedsOption
from ..runner import run_and_print
from .api import classify_texts, save_prompt
from .config import ApplyPromptConfig, AutoPromptConfig
from .display import print_seed_summaries
from .probe import AutoPromptProbe

logger = get_logger(__name__)


def run_autoprompt(
    models: MultiModelArguments,
    config: AutoPromptConfig,
    seeds: SeedsOption = (0,),
    out: Annotated[
        Path | None,
        Flag("Save the prompt; for facts, a file for probe lama --templates.", "FILE", group=OUTPUT_GROUP),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Search for a prompt's trigger tokens, and score the prompt on a test set.

    Example: probe autoprompt sst2 --model bert-base-cased --minutes 15 --out prompt.json
    """
    probe = AutoPromptProbe(config, seeds)
    if out:
        if len(models.models) > 1 or len(probe.seeds) > 1:
            raise InputError(
                "--out takes one model and one seed. Each result's JSON file has its prompt too."
            )
        if is_rank_zero():
            _check_new_file(out)
    results = run_and_print(probe, models, as_json=as_json)
    if not is_rank_zero():
        return
    if not as_json:
        print_seed_summaries(results)
    if out:
        _check_new_file(out)  # another process may have created it during the search
        save_prompt(results[0], out)
        logger.info(f"Saved {out}")


def run_apply(
    config: ApplyPromptConfig,
    as_json: Annotated[
        JsonOption, Flag("The output is always JSON.", name="--json", group=OUTPUT_GROUP)
    ] = False,
) -> None:
    """Classify new texts with a saved prompt, and print a JSON object for each.

    Example: probe apply prompt.json reviews.csv --model bert-base-cased
    """
    with init_distributed(config.device):
        predictions = classify_texts(config)
    if is_rank_zero():
        for row in predictions.to_dict("records"):
            print_json(row)


def _check_new_file(path: Path) -> None:
    if path.exists():
        raise InputError(f"{path} exists, and is not replaced. Choose another name.")
    check_writable(path)
