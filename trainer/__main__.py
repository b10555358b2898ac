"""The entry point for torchrun, as in `torchrun --nproc-per-node 4 -m factlab.trainer run vw ...`."""

from ..core.distributed import report_startup_failure
from .cli import app

with report_startup_failure():
    app(prog_name="pretrain")
