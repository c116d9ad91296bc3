site_name: lightning_geom
site_description: What each layer of a network does to the geometry of its data, while it trains
use_directory_urls: false # So the built site also works from a folder.
exclude_docs: |
  __pycache__/
  outputs/

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

nav:
  - Start: index.md
  - Use it:
      - monitor.md
      - report.md
      - command-line.md
      - hugging-face.md
      - tracker.md
      - audit.md
      - guides.md
  - When it speaks up:
      - findings.md
      - warnings.md
      - choices.md
  - Look up:
      - glossary.md
      - quantities.md
      - outputs.md
      - api.md
      - devices.md
      - distributed.md
      - performance.md
  - Background:
      - theory.md
      - results.md
      - architecture.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }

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
            # Options are declared once, and reach the signatures only at run time.
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            members_order: source
            filters: ["!^_", "!^on_", "!^(setup|teardown|state_key)$"]
