# `make docs` builds this into build/site. Any warning fails the build.
site_name: samefeed
site_dir: build/site
use_directory_urls: false  # so that the site works from the disk
strict: true
exclude_docs: requirements.txt
extra_css: [site.css]
hooks: [tools/docs_site.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Overview: index.md
  - install.md
  - Benchmark:
      - start-benchmarking.md
      - benchmarking.md
      - real-data.md
      - comparing.md
      - load.md
      - language-models.md
      - models.md
      - model-values.md
      - torch-models.md
      - export.md
  - Train:
      - start-training.md
      - datasets.md
      - files.md
      - ragged.md
      - pictures.md
      - distributed.md
      - frameworks.md
  - Calibrate:
      - start-calibrating.md
      - calibration.md
  - For every job:
      - api.md
      - random-inputs.md
      - limits.md
      - gpu.md
      - moving-over.md
      - performance.md
      - stream.md
  - Contribute:
      - development.md
      - architecture.md
      - kernels.md

theme:
  name: readthedocs
  highlightjs: false  # it would be loaded from the network
  navigation_depth: 3

markdown_extensions:
  - pymdownx.highlight: { default_lang: python, noclasses: true }
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            extensions: [tools/docs_site.py:Docstrings]
            docstring_section_style: list
            docstring_options: { warn_missing_types: false, returns_multiple_items: false, returns_named_value: false }
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
