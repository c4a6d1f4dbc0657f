"""A CI gate: rules about metrics, judged on an evaluation."""

from fastclf.gate.verdict import Outcome, Verdict

__all__ = ["Outcome", "Verdict"]
