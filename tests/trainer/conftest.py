import pytest
from safetensors.torch import load_file

from factlab.core.training.optimizer import Optimizer
from factlab.relevance import build_relevance
from factlab.trainer import pretrain as pretrain_function
from support.builders import build_tokenizer, generate_documents

SHORT_RUN_OPTIONS = {"steps": 6, "batch_size": 8, "length": 32, "learning_rate": 1e-3, "device": "cpu"}


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "corpus.txt"
    path.write_text("\n".join(generate_documents(0, 120, 40)), encoding="utf-8")
    return path


@pytest.fixture
def table(corpus):
    return build_relevance(corpus, build_tokenizer("cased"), progress=False)


@pytest.fixture
def train(corpus, bert_directory):
    """Return a function that trains the tiny BERT for a few steps."""
    defaults = SHORT_RUN_OPTIONS | {"start_from": bert_directory, "progress": False}

    def train_tiny_bert(arm="uu", text=corpus, **options):
        return pretrain_function(arm, text, **defaults | options)

    return train_tiny_bert


@pytest.fixture
def arguments(corpus, bert_directory):
    """Return the command-line flags of the run that `train` does."""
    options = {"corpus": corpus, "from": bert_directory} | SHORT_RUN_OPTIONS
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


@pytest.fixture
def weights():
    """Return a function that loads a run's final weights by the run's name."""
    return lambda run_name: load_file(f"runs/{run_name}/model/model.safetensors")


@pytest.fixture
def after_update(monkeypatch):
    """Return a function that schedules `action(optimizer)` to run once, after `update_count` updates."""

    def schedule_action(update_count, action):
        original_update, results = Optimizer.update, []

        def count_update(optimizer, *arguments):
            results.append(original_update(optimizer, *arguments))
            if len(results) == update_count:
                action(optimizer)
            return results[-1]

        monkeypatch.setattr(Optimizer, "update", count_update)

    return schedule_action
