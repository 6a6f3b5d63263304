site_name: hvi
theme: readthedocs
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            members_order: source
nav:
  - Home: index.md
  - Background:
      - method.md
      - choosing.md
  - Using hvi:
      - data.md
      - model.md
      - time.md
      - fitting.md
      - results.md
      - model-error.md
      - population.md
      - structure.md
      - maps.md
      - totals.md
      - report.md
  - Going further:
      - devices.md
      - scaling.md
      - chains.md
      - simulation.md
      - extending.md
  - Coming from:
      - from-numpyro.md
      - from-nonmem.md
      - from-hydrology.md
      - julia.md
  - Reference:
      - faq.md
      - limits.md
      - benchmarks.md
      - api.md
      - file-format.md
      - julia-exchange.md
      - architecture.md
