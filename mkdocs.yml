site_name: Feedline
site_description: Shuffled, resumable training batches from arrays and files.
use_directory_urls: false  # The built site opens from a folder, with no server.
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: material
  font: false  # Nothing is fetched from elsewhere.
  features: [content.code.copy, navigation.sections]

nav:
  - Start:
      - Install: index.md
      - One whole job: start/first-job.md
      - Concepts: start/concepts.md
  - How to:
      - Arrays: how-to/arrays.md
      - Tables: how-to/tables.md
      - Series: how-to/series.md
      - Images: how-to/images.md
      - Audio, video and any file: how-to/media.md
      - Text: how-to/text.md
      - Frameworks: how-to/frameworks.md
      - Check: how-to/check.md
      - Resume: how-to/resume.md
      - Go faster: how-to/go-faster.md
      - Many machines: how-to/many-machines.md
      - Migrate: how-to/migrate.md
  - Reference:
      - API: reference/api.md
      - File formats:
          - All files: reference/files.md
          - CSV: reference/csv.md
          - TFRecord: reference/tfrecord.md
          - Other formats: reference/file-formats.md
      - Steps:
          - Pipelines: reference/pipelines.md
          - Predictions: reference/predictions.md
          - Shuffling by chunks: reference/chunks.md
          - Splits and windows: reference/splits.md
          - Encoders: reference/encoders.md
          - Images: reference/images.md
          - Audio, video and any file: reference/media.md
          - Sequences: reference/sequences.md
          - Caches: reference/caches.md
      - Running:
          - Epochs and states: reference/states.md
          - Framework adapters: reference/frameworks.md
          - Workers: reference/workers.md
          - Ranks: reference/ranks.md
          - Ray: reference/ray.md
      - Findings: reference/findings.md
      - feedline check: reference/scripts.md
      - Limits: reference/limits.md
      - Changelog: reference/changelog.md
  - Internals:
      - Architecture: architecture.md
      - Stored formats: formats.md
      - Benchmarks: benchmarks.md
      - Results: results/summary.md
      - Results in detail: results/details.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.snippets:
      base_path: !relative $config_dir
      check_paths: true
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/docstrings.py]
            docstring_style: null
            filters: ["!^_"]
            heading_level: 3
            line_length: 88
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_labels: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
