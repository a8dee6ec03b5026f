"""The `sandgym audit` command."""

from pathlib import Path

WORST_SHOWN = 3


def audit(first: Path, second: Path, /, *, tolerance: float = 1e-5) -> int:
    """Compare two gradients that learner.audit_steps wrote. Exits with 1 if they differ.

    Parameters
    ----------
    first
        An audit, such as RUN/gradients/step-000001.json.
    second
        The audit to compare with it.
    tolerance
        The largest norm of their difference that passes, as a share of the first one's norm.
    """
    from sandgym.trainer.audit import compare_audits

    difference = compare_audits(first, second)
    agree = difference.relative <= tolerance
    print(f"Norms: {difference.norms[0]:.6g} and {difference.norms[1]:.6g}")
    for name, relative in sorted(difference.by_tensor.items(), key=lambda item: -item[1])[:WORST_SHOWN]:
        print(f"  {relative:.1e}  {name}")
    print(f"They {'agree' if agree else 'DIFFER'}: by {difference.relative:.1e}, where the tolerance is {tolerance:g}")
    if not difference.has_same_tokens:
        print("They are of different tokens or rewards. For the same batch in both, train on a stored run.")
    return 0 if agree else 1
