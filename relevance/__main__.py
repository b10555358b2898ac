"""For torchrun, which starts modules: torchrun --nproc-per-node 4 -m factlab.relevance build ..."""

from ..core.distributed import report_startup_failure
from .cli import app

with report_startup_failure():
    app(prog_name="relevance")
