site_name: checkrail
# Links to the README, docs/ and the like, so that each page's own links work here and in the repository.
docs_dir: .site
site_dir: output/site
use_directory_urls: false

nav:
  - Home: README.md
  - SuperGradients: docs/super-gradients.md
  - detectron2: docs/detectron2.md
  - LightGBM: docs/lightgbm.md
  - NeMo: docs/nemo.md
  - Troubleshooting: docs/troubleshooting.md
  - Reference:
      - The core: docs/core.md
      - Python API: docs/api.md
      - Findings: docs/findings.md
      - LightGBM's tables: docs/lightgbm-tables.md
      - The store format: docs/store-format.md
  - Benchmarks: docs/benchmarks.md
  - Changelog: CHANGELOG.md
  - Contributing: CONTRIBUTING.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, search.highlight]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # The anchors that GitHub makes.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [plugins]
          options:
            # The estimators inherit their signatures from LightGBM, which is not installed here.
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            heading_level: 3
            merge_init_into_class: true
            members: false
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
