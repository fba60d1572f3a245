site_name: dubito
site_description: Where a vision model is probably wrong, and what it has never seen.
site_dir: build/manual
use_directory_urls: false
strict: true
validation:
  anchors: warn
  omitted_files: warn
theme:
  name: readthedocs
  highlightjs: false
markdown_extensions: [pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            members_order: source
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
nav:
  - Start: index.md
  - How to:
      - how-to/checkpoint.md
      - how-to/multilabel.md
      - how-to/scale.md
      - how-to/volumes.md
      - how-to/label.md
      - video.md
      - objects.md
      - training.md
      - export.md
  - Understand:
      - methods.md
      - calibration.md
      - observer.md
      - results.md
      - experiments.md
      - design.md
  - Reference:
      - commands.md
      - python.md
      - data.md
      - metrics.md
      - sampling.md
      - generative.md
      - api.md
