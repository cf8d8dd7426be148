"""Runs guesses on the model itself, in a child process that may crash or run out of memory."""

from samefeed._models.trials.runner import Refusal, Skipped, TrialRunner

__all__ = ["Refusal", "Skipped", "TrialRunner"]
