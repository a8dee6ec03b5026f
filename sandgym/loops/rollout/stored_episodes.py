"""The episodes of a stored run that an algorithm can learn from, by task. They stay on disk until they are drawn."""

import logging
import random
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from sandgym import plugins
from sandgym.envs.datasets.taskset import TaskSet
from sandgym.envs.task import Task
from sandgym.errors import ConfigError
from sandgym.loops.config import Config
from sandgym.records import Episode, Group, Trajectory
from sandgym.runs.folder import RunFolder, remove_secrets
from sandgym.utils.seeds import derive_seed

log = logging.getLogger(__name__)


class StoredEpisodes:
    """Indexes the run that `demonstrations` names. Episodes of tasks that are not among `tasks` are left out."""

    def __init__(self, config: Config, tasks: TaskSet) -> None:
        path = config.demonstrations.source
        try:
            self._folder = RunFolder.open(path)
        except ConfigError as error:
            raise ConfigError(f"demonstrations: give oracle, policy or a run folder; {error}") from None
        self._config = config
        self._algorithm = config.make_algorithm()
        agent = remove_secrets(config.model_dump(mode="json", include={"agent"}))["agent"]
        is_object = plugins.GIVEN_IN_PYTHON in str(agent)  # whose name does not tell what it does
        self._has_same_agent = self._folder.read_config().get("agent") == agent and not is_object

        self.tasks: dict[str, Task] = {}
        self._summaries: dict[str, dict[int, Episode]] = {}  # by task, and then by offset
        self._replay_reasons: dict[str, str] = {}  # by task
        self._index(tasks)
        if not self.tasks:
            is_compared = config.episodes_per_group > 1
            wanted = "two episodes with different rewards on one" if is_compared else "solved episode"
            advice = "run with split=train" + (" and -n 8" if is_compared else "")
            raise ConfigError(f"demonstrations: {path} has no {wanted} of these training tasks; {advice}")
        self._log_summary()

    @property
    def replayed_tasks(self) -> Collection[str]:
        """The ids of the tasks whose episodes must be played again in a sandbox."""
        return self._replay_reasons.keys()

    def choose(self, task_id: str, draw: int) -> list[Episode]:
        """Read the episodes of one draw: a random few of the task's, among which there is something to train on."""
        summaries = self._summaries[task_id]
        offsets = list(summaries)
        seed = derive_seed(self._config.seed, draw)
        count = self._config.episodes_per_group
        if count == 1:
            return [self._folder.read_episode(offsets[seed % len(offsets)])]
        random.Random(seed).shuffle(offsets)
        chosen = offsets[:count]
        for spare in offsets[count:]:
            if self._algorithm.select_episodes(Group(tuple(summaries[offset] for offset in chosen))):
                break
            chosen[-1] = spare
        return [self._folder.read_episode(offset) for offset in sorted(chosen)]

    def _index(self, tasks: TaskSet) -> None:
        candidates: defaultdict[str, dict[int, Episode]] = defaultdict(dict)
        reasons: dict[int, str] = {}  # by offset
        task = None
        for offset, episode in self._folder.locate_episodes():
            if not (task and task.id == episode.task):
                task = tasks.find_for_training(episode.task)
            if task is None or episode.reward is None:
                continue
            reason = self._explain_replay(episode, task)
            if self._config.demonstrations.replay is False and not _has_transcript(episode):
                raise ConfigError(f"demonstrations.replay: {episode.id} must be replayed, as {reason}; leave it unset")
            if reason and self._config.demonstrations.replay is not False:
                reasons[offset] = reason
            candidates[task.id][offset] = replace(
                episode, trajectory=Trajectory(), turns=(), instructions=(), patch=None, diff=None, grader_output=""
            )

        for task_id, summaries in sorted(candidates.items()):
            selected = {id(episode) for episode in self._algorithm.select_episodes(Group(tuple(summaries.values())))}
            kept = {offset: episode for offset, episode in summaries.items() if id(episode) in selected}
            if kept and (task := tasks.find_for_training(task_id)):
                self.tasks[task_id] = task
                self._summaries[task_id] = kept
                for offset in sorted(kept.keys() & reasons.keys()):
                    self._replay_reasons.setdefault(task_id, reasons[offset])

    def _explain_replay(self, episode: Episode, task: Task) -> str:
        """Say why an episode's transcript is not what this run's policy would meet. If it is, return ""."""
        if not _has_transcript(episode):
            return "no model played it"
        if self._config.demonstrations.replay:
            return "demonstrations.replay is set"
        if not self._has_same_agent:
            return "the agent or its options differ from this run's"
        if episode.task_digest != task.digest():  # older runs have none
            return "the task may have changed: its content or its path is not the recorded one"
        if len(episode.turns) > self._config.limits.turns_for(task) * len(episode.step_rewards or [0]):
            return "it took more turns than this run allows"
        return ""

    def _log_summary(self) -> None:
        count = sum(map(len, self._summaries.values()))
        log.info("%s has %d episodes to learn from, on %d tasks", self._folder.path, count, len(self.tasks))
        if self._replay_reasons:
            task_id, reason = next(iter(self._replay_reasons.items()))
            log.info(
                "those of %d tasks are replayed in sandboxes; on %s, %s", len(self._replay_reasons), task_id, reason
            )


def _has_transcript(episode: Episode) -> bool:
    return any(segment.messages for segment in episode.trajectory.segments)
