# One local hook, so that commits are checked by the same pinned tools as CI.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and import-linter
        entry: scripts/lint
        language: script
        types_or: [python, toml]
        pass_filenames: false
