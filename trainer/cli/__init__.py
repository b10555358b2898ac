"""The command `pretrain`."""

from ...core.cli import create_app
from ...core.commands import add_command
from ..compression.cli import run_shrink
from ..study.cli import run_study
from .preview import run_preview
from .tokenizer import run_tokenizer
from .train import run_distil, run_multitask, run_pretrain

app = create_app("Train language models and their tokenizers.")
add_command(app, "run", run_pretrain)
add_command(app, "preview", run_preview)
add_command(app, "distil", run_distil)
add_command(app, "multitask", run_multitask)
add_command(app, "shrink", run_shrink)
add_command(app, "study", run_study)
add_command(app, "tokenizer", run_tokenizer)
