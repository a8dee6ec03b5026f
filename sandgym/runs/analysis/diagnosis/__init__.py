"""Saying why a run is not learning. Each check is a function of the run, and yields nothing if all is well."""

from sandgym.runs.analysis.diagnosis import episodes, learning, system
from sandgym.runs.analysis.diagnosis.evidence import Evidence, Finding
from sandgym.runs.analysis.indexed_run import IndexedRun

# What makes rewards untrue comes first, then what keeps a run from learning, and then what only slows it.
CHECKS = (
    episodes.check_tampering,
    episodes.check_broken_grading,
    episodes.check_aborts,
    system.check_logprob_drift,
    episodes.check_cut_replies,
    episodes.check_missing_commands,
    learning.check_equal_rewards,
    learning.check_entropy,
    learning.check_shaped_reward,
    learning.check_overfitting,
    system.check_waiting,
)


def diagnose_run(run: IndexedRun) -> list[Finding]:
    """List what is wrong with a run."""
    evidence = Evidence(run)
    return [finding for check in CHECKS for finding in check(evidence)]
