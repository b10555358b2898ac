"""The settings, resume state, progress display and provenance of a search, for both task types."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, cast

from ...core.identity import describe_limit
from ...core.logs import get_logger
from ...core.result_schemas import AutoPromptProvenance, AutoPromptSettings, TableProvenance
from ...core.terminal import progress_bar
from ...core.tokenization.trigger_templates import TriggerTemplate
from ..context import EvaluationContext
from .config import AutoPromptConfig
from .frozen_model import FrozenModel
from .prompts import spell_tokens
from .search import SearchState, TriggerSearch

logger = get_logger(__name__)

_PROGRESS_TOTAL = 1000


class SearchContext:
    """The searches of one model, task and seed.

    Attributes:
        settings: The result's settings, with the requested iterations. The result itself stores the
            completed iterations, which determine its numbers with or without a time limit.
    """

    def __init__(
        self,
        model: FrozenModel,
        config: AutoPromptConfig,
        seed: int,
        evaluation_context: EvaluationContext,
        task_settings: Mapping[str, Any],
    ) -> None:
        self.model = model
        self.config = config
        self.seed = seed
        self.progress = evaluation_context.progress
        settings = {
            "seed": seed,
            **describe_limit(config.limit),
            **asdict(config.search),
            **task_settings,
            **evaluation_context.handle.describe_setup(model.precision),
        }
        self.settings = cast(AutoPromptSettings, settings)
        self._evaluation_context = evaluation_context
        self._resume_cache = evaluation_context.open_resume_cache(
            config.task, settings | {"minutes": config.minutes}
        )

    def restore_state(self, name: str) -> dict[str, Any] | None:
        """Return the state that an interrupted run saved, and add its `seconds` to the result's timing."""
        state = self._resume_cache.read_state(name) if self._resume_cache else None
        state = self._evaluation_context.distributed.broadcast_object(state)
        if state:
            self._evaluation_context.add_resumed_seconds(state["seconds"])
        return state

    def save_state(self, name: str, state: Any) -> None:
        """Save a dictionary or a dataclass that has the `seconds` spent on it."""
        if self._resume_cache:
            self._resume_cache.write_state(name, state)

    def run_search(
        self,
        name: str,
        search: TriggerSearch,
        pattern: TriggerTemplate,
        initial_triggers: list[int],
        time_limit_seconds: float,
    ) -> SearchState:
        """Run or resume `search`, saving its state under `name` after each iteration."""
        saved_state = self.restore_state(name)
        state = SearchState(**saved_state) if saved_state else SearchState(triggers=initial_triggers)
        if state.iteration and self.progress:
            logger.info(f"{name}: resuming after iteration {state.iteration:,}.")

        def compute_progress() -> float:
            """Return the progress toward the nearer of the two limits."""
            iterations = search.settings.iterations
            iteration_fraction = state.iteration / iterations if iterations else 0
            return _PROGRESS_TOTAL * min(1, max(iteration_fraction, state.seconds / time_limit_seconds))

        label = f"{self._evaluation_context.handle.name} {name}"
        reported_progress = compute_progress()
        with progress_bar(
            label, _PROGRESS_TOTAL, show=self.progress, completed=reported_progress
        ) as on_progress:

            def finish_iteration(state: SearchState) -> None:
                nonlocal reported_progress
                self.save_state(name, state)
                current_progress = compute_progress()
                on_progress(
                    current_progress - reported_progress,
                    self._format_status(state, pattern, search.objective.metric),
                )
                reported_progress = current_progress

            search.run(state, time_limit_seconds, finish_iteration)
        return state

    def describe_search(self, state: SearchState) -> dict[str, Any]:
        """Return a finished search's entry in the provenance."""
        return {
            "iterations": state.iteration,
            "seconds": round(state.seconds, 3),
            "held_out_seconds": round(state.held_out_seconds, 3),
            "chosen_at": state.best["iteration"],
            "history": [
                {**entry, "text": "".join(self._spell_triggers(entry["triggers"])).strip()}
                for entry in state.history
            ],
        }

    def build_provenance(self, data_origin: str, search: dict[str, Any]) -> AutoPromptProvenance:
        """Return the provenance that the results of all tasks have."""
        return {
            "minutes": self.config.minutes,
            **cast(TableProvenance, self.config.table_arguments),
            "max_tokens": self.model.max_tokens,
            "path": self.model.path,
            "fallback": self.model.fallback_reason,
            "data": data_origin,
            "data_sha256": self.settings["data_sha256"],
            "search": search,
        }

    def _format_status(self, state: SearchState, pattern: TriggerTemplate, metric: str) -> str:
        status = (
            f"iteration {state.iteration:,}: {pattern.fill_triggers(self._spell_triggers(state.triggers))}"
        )
        if not state.history:
            return status
        latest_score, best_score = state.history[-1]["held_out"], state.best["held_out"]
        return f"{status} (held-out {metric} {latest_score:.3f}, best {best_score:.3f})"

    def _spell_triggers(self, ids: Sequence[int]) -> list[str]:
        return [token.text for token in spell_tokens(ids, self.model.tokenizer)]
