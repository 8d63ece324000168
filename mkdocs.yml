site_name: pyomo_subset
strict: true
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            heading_level: 3
nav:
  - Start:
      - index.md
      - examples.md
  - Embed a regression:
      - embedding.md
      - solvers.md
      - plain-pyomo.md
      - disjunctions.md
      - surrogates.md
      - diagnostics.md
  - Compare solvers:
      - studies.md
      - runs.md
      - formulations.md
  - Select variables:
      - search.md
      - tables.md
      - criteria.md
      - glm.md
      - wide.md
      - lts.md
      - analysis.md
  - Use a fit:
      - fits.md
      - saving.md
      - plots.md
  - Other interfaces:
      - cli.md
      - sklearn.md
  - Reference:
      - api.md
      - benchmarks.md
      - algorithms.md
      - architecture.md
