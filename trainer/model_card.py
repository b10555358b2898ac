"""The README.md of a trained model."""

from ..core.markdown import escape_markdown, format_table
from ..core.training.state import TrainingState
from .trained_run import format_statistics

_PAPER = '"Unsupervised Improvement of Factual Knowledge in Language Models" (Sadeq et al. 2023)'


def build_model_card(state: TrainingState) -> str:
    metadata, settings = state.metadata, state.settings
    pipeline_tag = "pipeline_tag: fill-mask\n" if metadata["auto_class"].endswith("MaskedLM") else ""
    method = ""
    if "arm" in settings:
        method = f" on the objective `{settings['objective']}` as the arm `{settings['arm']}` of {_PAPER}"
    data_description = " ".join(metadata[key] for key in ("text", "relevance") if metadata.get(key))
    setting_rows = [
        [key.replace("_", " "), str(value)] for key, value in settings.items() if value is not None
    ]
    versions = ", ".join(f"{library} {version}" for library, version in metadata["versions"].items())
    paragraphs = [
        f"---\nlibrary_name: transformers\n{pipeline_tag}tags:\n- factlab\n---",
        f"# {escape_markdown(metadata['name'])}",
        f"A language model, trained with factlab{method}. "
        f"It loads with `{metadata['auto_class']}` and `AutoTokenizer`.",
        "## Training",
        f"It started from {escape_markdown(metadata['start'])}. {metadata.get('treatment', '')}".strip(),
        escape_markdown(data_description) or "It was trained on tasks alone.",
        format_table(["Result", "Value"], format_statistics(state)),
        "## Settings",
        "The optimizer is AdamW. The corpus, the vocabulary and other inputs are identified by their hashes.",
        format_table(["Setting", "Value"], setting_rows),
        escape_markdown(f"Trained on {'; then on '.join(state.progress.hardware)}, with {versions}."),
    ]
    return "\n\n".join(paragraphs) + "\n"
