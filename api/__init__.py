"""factlab: measure what a language model knows, and train one that knows more.

Each name is imported on first use, so `import factlab` is instant.
"""

lazy from .core.corpus import Corpus
lazy from .core.errors import FactlabError
lazy from .core.records import Result, load_result
lazy from .probes.autoprompt import (
    apply_prompt,
    load_prompt,
    probe_autoprompt,
    probe_autoprompt_each,
    save_prompt,
)
lazy from .probes.choice import probe_bear, probe_facts, probe_mlama, probe_pararel, wrong_answers
lazy from .probes.exposure import probe_exposure
lazy from .probes.fill import probe_fill
lazy from .probes.finetune import probe_finetuned, probe_glue, probe_squad, score_squad_predictions
lazy from .probes.lama import probe_lama, probe_lama_together
lazy from .probes.qa import probe_qa
lazy from .relevance import build_relevance, load_relevance, sentence_pmi
lazy from .reports import Report, build_report, compare, list_runs
lazy from .trainer import (
    MaskingCollator,
    ProbeCallback,
    Study,
    TrainedRun,
    WeightedTrainer,
    distil,
    label_weights,
    multitask,
    pretrain,
    preview,
    shrink,
    weighted_loss,
)
lazy from .trainer.tokenizer import train_tokenizer

__all__ = [
    "Corpus",
    "FactlabError",
    "MaskingCollator",
    "ProbeCallback",
    "Report",
    "Result",
    "Study",
    "TrainedRun",
    "WeightedTrainer",
    "apply_prompt",
    "build_relevance",
    "build_report",
    "compare",
    "distil",
    "label_weights",
    "list_runs",
    "load_prompt",
    "load_relevance",
    "load_result",
    "multitask",
    "pretrain",
    "preview",
    "probe_autoprompt",
    "probe_autoprompt_each",
    "probe_bear",
    "probe_exposure",
    "probe_facts",
    "probe_fill",
    "probe_finetuned",
    "probe_glue",
    "probe_lama",
    "probe_lama_together",
    "probe_mlama",
    "probe_pararel",
    "probe_qa",
    "probe_squad",
    "save_prompt",
    "score_squad_predictions",
    "sentence_pmi",
    "shrink",
    "train_tokenizer",
    "weighted_loss",
    "wrong_answers",
]
