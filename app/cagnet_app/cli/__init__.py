"""The `cagnet` command, with a module for each group of commands.

Each lists its imports in `__lazy_modules__`, so that on Python 3.15 `--help` does not wait for torch.
"""
