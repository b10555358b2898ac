"""For torchrun, which starts modules: torchrun --nproc-per-node 4 -m factlab.probes glue mnli ..."""

from ..core.distributed import report_startup_failure
from .cli import app

with report_startup_failure():
    app(prog_name="probe")
