"""The commands of `probe`."""

# A target is a `Probe` subclass, whose command is generated from its `config_class` and its docstring, or a
# function for `add_command`.
COMMANDS = {
    "lama": "factlab.probes.lama.cli:run_lama",
    "fill": "factlab.probes.fill:run_fill",
    "facts": "factlab.probes.choice.custom_facts:CustomFactsProbe",
    "bear": "factlab.probes.choice.bear:BearProbe",
    "pararel": "factlab.probes.choice.pararel:ParaRelProbe",
    "qa": "factlab.probes.qa.probe:QaProbe",
    "exposure": "factlab.probes.exposure.cli:run_exposure",
    "autoprompt": "factlab.probes.autoprompt.cli:run_autoprompt",
    "apply": "factlab.probes.autoprompt.cli:run_apply",
    "glue": "factlab.probes.finetune.cli:run_glue",
    "squad": "factlab.probes.finetune.cli:run_squad",
}
