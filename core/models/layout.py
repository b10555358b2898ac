"""The names of files that factlab's training writes, and that loading a model looks for."""

WEIGHTS_FILE = "model.safetensors"
LOG_FILE = "log.jsonl"  # in a run's directory, from the start of training
GENERATOR_DIRECTORY = "generator"  # inside the directory of ELECTRA's discriminator
