# The quick part of `nox -s lint`. Keep ruff's version equal to that in environments/tools.txt.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: python
        types_or: [python, pyi]
        additional_dependencies: &ruff [ruff==0.17.8]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: python
        types_or: [python, pyi]
        additional_dependencies: *ruff
