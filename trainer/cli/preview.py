"""The command `pretrain preview`."""

from dataclasses import asdict

from rich.text import Text

from ...core.cli import print_json
from ...core.logs import escape_unprintable
from ...core.options import DEFAULT_RUNS_DIRECTORY, CorpusConfig, JsonOption, RunsOption
from ...core.terminal import create_console
from ..api import preview_batch
from ..arguments import DEFAULT_EXAMPLE_COUNT, ExamplesOption, PretrainInputs, PreviewArguments
from ..config import SequenceConfig
from ..examples import PreviewExample, PreviewTarget
from ..masking_config import MaskingConfig
from .train import open_corpus

_HIGHLIGHT_STYLE, _TARGET_STYLE, _WEIGHTED_TARGET_STYLE = "bold black on yellow", "green", "bold red"


def run_preview(
    inputs: PretrainInputs,
    masking: MaskingConfig,
    sequence_config: SequenceConfig,
    corpus_config: CorpusConfig,
    examples: ExamplesOption = DEFAULT_EXAMPLE_COUNT,
    runs: RunsOption = DEFAULT_RUNS_DIRECTORY,
    as_json: JsonOption = False,
) -> None:
    """Show a few corrupted sequences with their targets and loss weights. Nothing is trained.

    Example: pretrain preview vw --corpus texts/ --tokenizer bert-base-cased --objective t5
    """
    arguments = PreviewArguments(
        **vars(inputs), **vars(masking), **vars(sequence_config), examples=examples, runs=runs
    )
    for example in preview_batch(open_corpus(arguments, corpus_config)):
        if as_json:
            print_json(asdict(example) | {"targets": [target._asdict() for target in example.targets]})
        else:
            _print_example(example)


def _print_example(example: PreviewExample) -> None:
    console = create_console()
    soft_wrap = not console.is_terminal
    # Without colors, as in a file, brackets show the highlighted tokens.
    template = "{}" if console.color_system and not console.no_color else "⟦{}⟧"
    inputs = [Text(escape_unprintable(token)) for token in example.inputs]
    for position in example.marked:
        inputs[position] = Text(
            template.format(escape_unprintable(example.inputs[position])), _HIGHLIGHT_STYLE
        )
    targets = [_format_target(target) for target in example.targets] or [Text("none")]
    for label, tokens in (("Input", inputs), ("Targets", targets)):
        console.print(Text.assemble((f"{label:8}", "bold"), Text(" ").join(tokens)), soft_wrap=soft_wrap)
    console.print(f"{example.remark}\n" if example.remark else "", soft_wrap=soft_wrap)


def _format_target(target: PreviewTarget) -> Text:
    token = escape_unprintable(target.token)
    if round(target.weight, 1) == 1:
        return Text(token, _TARGET_STYLE)
    return Text(f"{token}:{target.weight:.1f}", _WEIGHTED_TARGET_STYLE)
