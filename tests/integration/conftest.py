"""Each folder here needs an environment of its own, so only run.py runs its tests."""

collect_ignore_glob = ["*"]
