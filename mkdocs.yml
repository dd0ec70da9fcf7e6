site_name: mjls_jax
theme: readthedocs
strict: true
validation:
  anchors: warn
  links:
    not_found: info  # the notebooks lie outside the manual
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_missing_types: false}
            show_root_heading: true
            show_source: false
nav:
  - Getting started: index.md
  - problems.md
  - robust.md
  - stationary.md
  - data.md
  - derivatives.md
  - tuning.md
  - sweeps.md
  - mixtures.md
  - lmdp.md
  - files.md
  - thesis.md
  - limits.md
  - benchmarks.md
  - timings.md
  - api.md
  - architecture.md
